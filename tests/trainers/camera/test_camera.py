"""Choosing a view from a node's samples, and cropping samples and new frames to it."""

import io
import shutil

import numpy as np
import onnx
import pytest
from PIL import Image
from pydantic import ValidationError

from opl.protocol import messages
from opl.trainers.camera.samples import CameraSource
from opl.trainers.core.model import ImageView, Model, Recipe
from opl.trainers.core.result_cache import RequestCaches
from opl.trainers.core.resumable import run_to_completion
from opl.trainers.core.summary import Summary, merge_summaries, solve_head
from opl.trainers.data.catalog import Catalog
from opl.trainers.data.hashing import hash_to_int64
from opl.trainers.data.inputs import decode_input, read_inputs
from opl.trainers.data.inventory import DataOptions
from opl.trainers.engines.ort import OrtEngine
from opl.trainers.inference import Classifier
from opl.trainers.models.export import export_model, restore_exported_model
from opl.trainers.request_handler import RequestHandler, SampleScope
from tests.trainers.camera.scenes import (
    COLOURS,
    MISLEADING_TINTS,
    Scene,
    build_colour_trunk,
    contains_object,
    write_frames,
)

ENGINE = OrtEngine(1)
TRUNK = build_colour_trunk()
UNTRAINED_MODEL = Model.with_zero_head(TRUNK, tuple(COLOURS))
POSITION = (150, 70)
OTHER_TINT = (220, 220, 40)


class CameraNode:
    """The data, the index and the requests of one node, without its daemon."""

    def __init__(self, directory, **options):
        self.data_directory = directory / "data"
        self.data_directory.mkdir(parents=True, exist_ok=True)
        self.index_directory = directory / "index"
        self.options = DataOptions(path=self.data_directory, **options)
        self.catalog = Catalog(self.options, self.index_directory)

    def scan_scope(self, shared=False):
        list(self.catalog.scan_files())
        scope = SampleScope(self.catalog, TRUNK, shared, "", self.catalog.cache)
        return run_to_completion(scope.attach_camera(ENGINE))

    def get_background(self, shared=False):
        return self.scan_scope(shared).camera.background

    def compute_summary(self):
        rng = np.random.default_rng(0)
        handler = RequestHandler(ENGINE, UNTRAINED_MODEL, self.scan_scope(), RequestCaches(), rng)
        request = messages.SummaryRequest(labels=tuple(self.catalog.inventory().labels))
        reply, content = run_to_completion(handler.handle_request(request, b"", 1 << 28))
        return Summary.from_bytes(reply.counts, content, TRUNK.architecture.width)

    def create_classifier(self, model=UNTRAINED_MODEL):
        list(self.catalog.scan_files())
        source = CameraSource(self.options, self.index_directory, may_store=True)
        return Classifier(ENGINE, model, source)


@pytest.fixture
def node(tmp_path):
    return CameraNode(tmp_path / "node")


def solve_model(*nodes):
    summary = merge_summaries((node.compute_summary() for node in nodes), TRUNK.architecture.width)
    return Model(TRUNK, solve_head(summary, tuple(summary.counts)))


def classify_frame(classifier, content):
    return classifier.classify_file(content, ".jpg", ())


def find_red_box(classifier, scene):
    return classify_frame(classifier, scene.render_frame((COLOURS["red"], POSITION)))["box"]


def test_camera_recognises_label_that_only_another_camera_holds(tmp_path):
    scenes = {label: Scene(seed, MISLEADING_TINTS[label]) for seed, label in enumerate(COLOURS)}
    nodes = {label: CameraNode(tmp_path / label) for label in scenes}
    for label, scene in scenes.items():
        scene.write_objects(nodes[label].data_directory, [label], 20)
    model = solve_model(*nodes.values())
    for held_label, other_label in (("red", "blue"), ("blue", "red")):
        frame = scenes[held_label].render_frame((COLOURS[other_label], POSITION))
        result = classify_frame(nodes[held_label].create_classifier(model), frame)
        assert result["label"] == other_label
        assert contains_object(result["box"], POSITION)


def test_empty_frame_has_no_box_and_gets_the_empty_label_of_another_camera(node, tmp_path):
    scene, other_scene = Scene(0), Scene(1, OTHER_TINT)
    scene.write_objects(node.data_directory)
    other_node = CameraNode(tmp_path / "other")
    other_scene.write_objects(other_node.data_directory)
    write_frames(
        other_node.data_directory / "empty", [other_scene.render_frame() for _ in range(10)]
    )
    assert other_node.get_background().view == ImageView(subject="foreground")
    result = classify_frame(
        node.create_classifier(solve_model(node, other_node)), scene.render_frame()
    )
    assert (result["label"], result["box"]) == ("empty", None)


def test_ordinary_photos_are_classified_whole(node):
    for index, label in enumerate(tuple(COLOURS) * 8):
        Scene(index).write_objects(node.data_directory, [label], 1)
    assert node.get_background().view == ImageView()
    classifier = node.create_classifier()
    assert not any(find_red_box(classifier, Scene(100 + index)) for index in range(4))


def test_scene_state_selects_its_region_despite_other_objects(node, monkeypatch):
    scene = Scene(0)

    def render_state(is_open):
        passer_by = (COLOURS["red"], (int(scene.rng.integers(80)), scene.draw_position()[1]))
        return scene.render_frame(passer_by, *[(COLOURS["blue"], POSITION)] * is_open)

    for label in ("open", "closed"):
        write_frames(
            node.data_directory / label, [render_state(label == "open") for _ in range(12)]
        )
    classifier = node.create_classifier(solve_model(node))
    results = [classify_frame(classifier, render_state(is_open)) for is_open in (True, False) * 3]
    assert [result["label"] for result in results] == ["open", "closed"] * 3
    assert node.get_background().view.subject == "frame"
    assert results[0]["box"]["x"] > 120

    view = node.get_background().view
    for shift, is_kept in ((0.02, True), (0.3, False)):
        region = tuple(np.subtract(view.region, (shift, 0, shift, 0)).tolist())
        monkeypatch.setattr(
            "opl.trainers.camera.background.find_scene_region", lambda *_, x=region: x
        )
        while hash_to_int64(content := render_state(True)) < 0:  # keeps the smallest key
            pass
        write_frames(node.data_directory / "open", [content])
        assert node.get_background().view.region == (view.region if is_kept else region)


def test_objects_in_separate_parts_of_the_frame_are_no_scene_state(node):
    scene = Scene(0)
    for label, y in (("red", 20), ("blue", 120)):
        frames = [scene.render_frame((COLOURS[label], (x, y))) for x in range(0, 216, 18)]
        write_frames(node.data_directory / label, frames)
    assert node.get_background().view == ImageView(subject="foreground")


@pytest.mark.parametrize("has_samples", [True, False])
def test_recent_frames_are_the_background_of_a_moved_or_new_camera(node, has_samples):
    if has_samples:
        Scene(0).write_objects(node.data_directory)
    scene = Scene(1, (30, 30, 200))
    for _ in range(6):  # each by a new process, as when a trap triggers seldom
        classify_frame(node.create_classifier(), scene.render_object("red"))
    classifier = node.create_classifier()
    assert contains_object(find_red_box(classifier, scene), POSITION)
    # An object that stays does not become background.
    assert all(contains_object(find_red_box(classifier, scene), POSITION) for _ in range(30))


def test_features_depend_only_on_current_samples(node, tmp_path):
    scene = Scene(0)
    scene.write_objects(node.data_directory, count=6)
    classifier = node.create_classifier(solve_model(node))
    deleted_key = next(iter(node.get_background().layers))
    paths = sorted(node.data_directory.glob("*/*"))
    frames = read_inputs(node.data_directory, TRUNK.architecture.recipe, b"", node.options, True)
    paths[[item.frame.key for item in frames].index(deleted_key)].unlink()
    new_node = CameraNode(tmp_path / "new")
    shutil.copytree(node.data_directory, new_node.data_directory, dirs_exist_ok=True)

    def read_all_crops(node):
        scope = node.scan_scope()
        samples = scope.select_samples("all", tuple(COLOURS))
        return samples.read_batch(np.argsort(samples.keys))

    assert np.array_equal(read_all_crops(node), read_all_crops(new_node))
    assert deleted_key not in node.get_background().layers
    classify_frame(classifier, scene.render_frame())
    assert deleted_key not in classifier.camera._background.layers
    rows = node.catalog.cache._database.connection.execute("SELECT key FROM decoded")
    assert (deleted_key,) not in rows.fetchall()


def test_full_background_is_kept_until_a_frame_is_deleted_or_the_samples_have_grown(node):
    scene = Scene(0)
    scene.write_objects(node.data_directory, count=26)
    background = node.get_background()
    while hash_to_int64(content := scene.render_object("red")) > max(background.layers):
        pass
    write_frames(node.data_directory / "red", [content])
    restarted_node = CameraNode(node.data_directory.parent)
    assert restarted_node.get_background().variant == background.variant

    paths = {hash_to_int64(path.read_bytes()): path for path in node.data_directory.glob("*/*")}
    paths.pop(min(background.layers)).unlink()
    assert list(node.get_background().layers) == sorted(paths)[:48]

    scene.write_objects(node.data_directory, count=60)
    keys = sorted(hash_to_int64(path.read_bytes()) for path in node.data_directory.rglob("*.jpg"))
    assert list(node.get_background().layers) == keys[:48]


def test_private_samples_are_not_in_the_background_of_shared_ones(tmp_path):
    node = CameraNode(tmp_path, share=("red",))
    Scene(0).write_objects(node.data_directory)
    shared_keys = node.scan_scope().select_samples("all", ("red",)).keys
    assert set(node.get_background(shared=True).layers) == set(shared_keys.tolist())


def test_settings_fix_the_view_and_change_the_data_version(tmp_path):
    scene = Scene(0)
    scene.write_objects(tmp_path / "data")
    frame = scene.render_frame((COLOURS["red"], POSITION), (COLOURS["blue"], (30, 100)))
    left_half = (0, 0, 0.5, 1)
    boxes, versions = [], set()
    for options in (
        {"view": "frame"},
        {"region": left_half},
        {"view": "foreground", "region": left_half},
    ):
        node = CameraNode(tmp_path, **options)
        boxes.append(classify_frame(node.create_classifier(), frame)["box"])
        versions.add(node.catalog.inventory().shared_version)
    assert boxes[:2] == [None, {"x": 0, "y": 0, "width": 128, "height": 192}]
    assert contains_object(boxes[2], (30, 100))
    assert len(versions) == 3


@pytest.mark.parametrize("region", [(0, 0, 640, 480), (0.5, 0, 0.5, 1), (-0.1, 0, 1, 1)])
def test_invalid_region_is_refused(region):
    with pytest.raises(ValidationError, match="fractions from 0 to 1"):
        DataOptions(region=region)


def test_box_is_in_the_pixels_of_the_upright_original(node):
    scene = Scene(0)
    scene.write_objects(node.data_directory)
    image = Image.open(io.BytesIO(scene.render_frame((COLOURS["red"], POSITION))))
    exif = Image.Exif()
    exif[0x0112] = 8
    content = io.BytesIO()
    image.resize((1024, 768)).transpose(Image.Transpose.ROTATE_270).save(content, "JPEG", exif=exif)
    box = classify_frame(node.create_classifier(), content.getvalue())["box"]
    assert contains_object({name: value / 4 for name, value in box.items()}, POSITION)


def test_exported_model_states_its_view_and_takes_the_background_from_its_inputs(node, tmp_path):
    scene = Scene(0)
    scene.write_objects(node.data_directory)
    model = solve_model(node)
    proto = onnx.load_from_string(
        export_model(Model(TRUNK.with_view(node.get_background().view), model.head))
    )
    assert (
        "background" in {entry.key: entry.value for entry in proto.metadata_props}["preprocessing"]
    )
    classifier = Classifier(ENGINE, restore_exported_model(proto))
    test_directory = Scene(1, OTHER_TINT).write_objects(tmp_path / "test", count=5)
    inputs = read_inputs(
        test_directory, classifier.recipe, b"", DataOptions(), classifier.needs_frames
    )
    results = [result for _, result in classifier.classify_inputs(inputs)]
    assert [result["label"] for result in results] == ["blue"] * 5 + ["red"] * 5
    assert all(result["box"] for result in results)


@pytest.mark.parametrize(("framing", "is_edge_visible"), [("whole", True), ("centre", False)])
def test_only_a_released_recipe_hides_the_edge_of_a_wide_frame(framing, is_edge_visible):
    pixels = np.zeros((54, 96, 3), np.uint8)
    pixels[:, :16] = 255
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "PNG")
    recipe = Recipe(kind="image", shape=(32, 32, 3), framing=framing)
    assert decode_input(content.getvalue(), ".png", recipe, b"").any() == is_edge_visible
    assert ("framing" in recipe.model_dump_json()) == is_edge_visible
