import numpy as np
import pytest

from opl.trainers.core.model import Model, Recipe
from opl.trainers.engines.load import load_engine
from opl.trainers.inference import Classifier
from opl.trainers.models import networks
from opl.trainers.models.builder import TrunkBuilder
from opl.trainers.models.export import export_model
from opl.trainers.models.importer import import_model
from opl.trainers.models.options import RecipeOptions
from opl.trainers.models.patch_grid import build_patch_grid_trunk
from opl.trainers.models.validation import validate_trunk
from tests.trainers.core.test_familiarity import solve_stored_head, summarise_holder

ENGINE = load_engine("ort", 1)


def build_random_trunk(height, width):
    builder = TrunkBuilder(Recipe(kind="image", shape=(height, width, 3), mean=(128,), std=(64,)))
    feature_count = networks.build_mobilenetv3_small(builder, builder.add_input_scaling())
    return builder.build_trunk("mobilenet", feature_count)


def draw_textures(count, seed):
    return np.random.default_rng(seed).integers(96, 160, (count, 96, 96, 3), np.uint8)


@pytest.mark.parametrize(("size", "cell_count"), [((90, 140), 6 * 9), ((300, 300), 10 * 10)])
def test_grid_fits_sizes_that_no_stride_divides(size, cell_count):
    trunk = build_patch_grid_trunk(build_random_trunk(*size))
    validate_trunk(trunk)
    architecture = trunk.architecture
    assert architecture.width == cell_count * architecture.cell_width
    features = ENGINE.create_extractor(trunk)(np.zeros((1, *size, 3), np.uint8))
    assert np.square(features).mean() == pytest.approx(1, abs=0.01)


def test_small_image_has_no_grid():
    assert build_patch_grid_trunk(build_random_trunk(32, 32)) is None


def test_exported_detector_marks_a_spot_at_the_requested_false_alarm_rate(tmp_path):
    trunk = build_patch_grid_trunk(build_random_trunk(96, 96))
    features = ENGINE.create_extractor(trunk)(draw_textures(60, seed=0))
    head = solve_stored_head(summarise_holder({"good": features}, trunk.architecture.cell_width))
    path = tmp_path / "detector.onnx"
    path.write_bytes(export_model(Model(trunk, head)))
    classifier = Classifier(ENGINE, import_model(path, RecipeOptions(), None))
    normal, spotted = draw_textures(60, seed=1), draw_textures(10, seed=2)
    spotted[:, 40:56, 40:56] = 255

    def count_unknown(images):
        return sum(result["unknown"] for result in classifier.classify_batch(images))

    assert count_unknown(normal) <= 3
    assert count_unknown(spotted) == 10
    assert max(result["score"] for result in classifier.classify_batch(spotted)) < 0.5
    classifier.false_alarm_rate = 0.5
    assert 15 <= count_unknown(normal) <= 45
