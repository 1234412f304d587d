"""What a neighbour in `private` mode computes, and on which trunks."""

from dataclasses import replace

import numpy as np
import pytest

from opl.protocol import messages
from opl.protocol.errors import InvalidInputError
from opl.protocol.schema import DataSchema
from opl.trainers.core.held_out_summary import estimate_label_metrics
from opl.trainers.core.model import Head, Model
from opl.trainers.core.result_cache import RequestCaches
from opl.trainers.core.resumable import run_to_completion
from opl.trainers.core.summary import Summary, merge_summaries, solve_head
from opl.trainers.core.surrogates import draw_surrogate_rows
from opl.trainers.engines.ort import OrtEngine
from opl.trainers.models import verification
from opl.trainers.models.export import export_model
from opl.trainers.models.options import ModelSettings, RecipeOptions
from opl.trainers.models.source import load_model
from opl.trainers.private_handler import PrivateRequestHandler
from opl.trainers.request_handler import RequestHandler, SampleScope
from tests.trainers.strategies.fake_learner import create_scanned_catalog

ENGINE = OrtEngine(1)
SEED = 7
SHAPES = {"projections": (4,), "kernels": (32, 2), "cnn": (12, 12)}


def generate_samples(source, count, seed=0):
    """Return `count` samples of each of two labels, and their targets."""
    targets = np.repeat([0, 1], count)
    samples = np.random.default_rng(seed).normal(size=(2 * count, *SHAPES[source]))
    samples[count:] += 1
    if source == "cnn":
        return (100 + 20 * samples).clip(0, 255).astype(np.uint8), targets
    return samples.astype(np.float32), targets


def build_model(source, schema, seed=SEED, **options):
    return load_model(source, schema, seed=seed, options=RecipeOptions(**options))


class Neighbour:
    def __init__(self, directory, source, count):
        samples, targets = generate_samples(source, count)
        np.savez(directory / "data.npz", x=samples, y=targets)
        self.catalog = create_scanned_catalog(directory / "data.npz", directory / "index")
        self.model = build_model(source, self.catalog.inventory().schema_)

    def send_request(self, request, head=None, secret=b"secret", payload=b""):
        """Use a new handler, as after a restart. With no `secret`, it is that of a trusted node."""
        model = Model(self.model.trunk, head or self.model.head)
        arguments = ENGINE, model, SampleScope(self.catalog, model.trunk, True, ""), RequestCaches()
        if secret:
            handler = PrivateRequestHandler(*arguments, secret)
        else:
            handler = RequestHandler(*arguments, np.random.default_rng(0))
        return run_to_completion(handler.handle_request(request, payload, 1 << 28))

    def request_summary(self, labels=("0", "1"), secret=b"secret"):
        reply, content = self.send_request(messages.SummaryRequest(labels=labels), secret=secret)
        return Summary.from_bytes(reply.counts, content, self.model.trunk.architecture.width)

    def extract_features(self, label):
        trunk = self.model.trunk
        samples = SampleScope(self.catalog, trunk, True, "").select_samples("train", (label,))
        return ENGINE.create_extractor(trunk)(samples.read_batch(np.arange(len(samples.keys))))


@pytest.mark.parametrize("source", SHAPES)
def test_summary_is_repeatable_and_additive_and_spans_no_sample(tmp_path, source):
    neighbour = Neighbour(tmp_path, source, 20)
    first, second = (neighbour.request_summary((label,)) for label in "01")
    both = neighbour.request_summary()
    merged = merge_summaries((first, second), both.width)
    assert both.counts == merged.counts == {"0": 18, "1": 18}
    np.testing.assert_allclose(both.means, merged.means, atol=1e-5)
    np.testing.assert_allclose(both.scatter, merged.scatter, atol=1e-3)
    assert neighbour.request_summary(("0",)).to_bytes() == first.to_bytes()
    assert not np.allclose(neighbour.request_summary(("0",), b"other").means, first.means)

    def measure_distances_from_span(summary):
        offsets = neighbour.extract_features("0") - summary.means[0]
        basis = np.linalg.eigh(summary.compute_covariance())[1][:, -17:]
        residuals = offsets - offsets @ basis @ basis.T
        return np.linalg.norm(residuals, axis=1) / np.linalg.norm(offsets, axis=1)

    assert measure_distances_from_span(neighbour.request_summary(("0",), None)).max() < 0.01
    assert measure_distances_from_span(first).min() > 0.05


def test_no_draw_is_nearer_to_an_outlier_than_to_the_other_rows():
    rows = np.random.default_rng(0).normal(size=(12, 6))
    rows[0] = 1000
    draws = draw_surrogate_rows(rows, np.arange(12), b"secret")
    assert np.abs(draws).max() < 250


@pytest.mark.parametrize("row_count", [10, 17, 500])
def test_draws_keep_constant_columns_and_the_moments_of_others(row_count):
    rows = np.random.default_rng(0).normal(size=(row_count, 3)) * [1, 0, 1e6] + [0, 5, 1e7]
    draws = draw_surrogate_rows(rows, np.arange(row_count), b"secret").reshape(-1, 3)
    assert (np.abs(draws.mean(axis=0) - rows.mean(axis=0)) <= 0.3 * rows.std(axis=0)).all()
    np.testing.assert_allclose(draws.std(axis=0), rows.std(axis=0), rtol=0.2)


def test_evaluation_follows_from_the_held_out_summary_and_matches_new_samples(tmp_path):
    neighbour = Neighbour(tmp_path, "projections", 400)
    head = solve_head(neighbour.request_summary(), ("0", "1"))
    metrics = neighbour.send_request(messages.EvaluationRequest(), head)[0].labels
    reply, content = neighbour.send_request(
        messages.SummaryRequest(labels=head.labels, held_out=True)
    )
    assert metrics == estimate_label_metrics(head, "rows", reply.counts, content)
    samples, targets = generate_samples("projections", 1000, seed=1)
    features = ENGINE.create_extractor(neighbour.model.trunk)(samples)
    accuracy = np.mean(head.compute_logits(features).argmax(axis=1) == targets)
    assert accuracy > 0.78  # the best possible is 0.84
    assert np.mean([x.correct / x.count for x in metrics.values()]) == pytest.approx(accuracy, 0.12)
    with pytest.raises(InvalidInputError, match="wrong shape"):
        estimate_label_metrics(head, "rows", reply.counts, content[:-1])


def test_few_held_out_samples_and_training_are_not_offered(tmp_path):
    neighbour = Neighbour(tmp_path, "projections", 60)
    width = neighbour.model.trunk.architecture.width
    head = Head.create_empty(width).with_labels(("0", "1"))
    assert neighbour.send_request(messages.EvaluationRequest(), head, secret=None)[0].labels
    assert not neighbour.send_request(messages.EvaluationRequest(), head)[0].labels
    for request, payload in (
        (messages.GradientRequest(blocks=(), batch=16, shares={"0": 1}), b""),
        (messages.TrainRequest(blocks=(), batch=16, optimiser="sgd", rate=1, epochs=1), b""),
        (messages.EvaluationRequest(), bytes(4 * (width + 1))),
    ):
        with pytest.raises(InvalidInputError, match=r"privacy\.mode"):
            neighbour.send_request(request, head, payload=payload)


TABLE = DataSchema(kind="rows", shape=(2,), columns=("a", "b"), centre=(0, 8), spread=(1, 4))
IMAGES = DataSchema(kind="image", shape=(28, 28, 1))
SERIES = DataSchema(kind="series", shape=(128, 2), centre=(0, 0), spread=(1, 1))


def verify_model(model, schema, **settings):
    verification.verify_trunk(model.trunk, schema, ModelSettings(**settings), SEED)


def test_builtin_models_of_the_fleet_are_verified():
    pooled = TABLE.model_copy(update={"columns": ("b", "a"), "spread": (16, 1), "centre": (32, 0)})
    verify_model(build_model("projections", pooled), TABLE)
    verify_model(build_model("kernels", SERIES), SERIES)
    verify_model(build_model("cnn", IMAGES), IMAGES)


def change_trunk(model, **changes):
    return Model(replace(model.trunk, **changes), model.head)


def test_whatever_a_peer_chose_is_refused():
    model = build_model("cnn", IMAGES)
    weights = dict(model.trunk.weights)
    name = model.trunk.architecture.blocks[0].weights[0]
    weights[name] = weights[name] * 1.001
    architecture = model.trunk.architecture.model_copy(update={"level_index": 3})
    magnified = TABLE.model_copy(update={"spread": (1, 1e-3)})
    short = SERIES.model_copy(update={"shape": (4, 2)})
    for other, schema, cause in (
        (change_trunk(model, weights=weights), IMAGES, "trained"),
        (change_trunk(model, architecture=architecture), IMAGES, "unknown"),
        (change_trunk(model, graph=model.trunk.graph + b"\x32\x01x"), IMAGES, "unknown"),
        (build_model("cnn", IMAGES, seed=SEED + 1), IMAGES, "unknown"),
        (build_model("cnn", IMAGES, mean=(200,), std=(1,)), IMAGES, "unknown"),
        (build_model("cnn", IMAGES, size=(8,)), IMAGES, "size is 8"),
        (build_model("projections", magnified), TABLE, "divides by 0.001"),
        (build_model("kernels", short), SERIES, "size is 4"),
    ):
        with pytest.raises(InvalidInputError, match=rf"privacy\.mode.*{cause}"):
            verify_model(other, schema)


def test_centre_crop_is_refused_where_it_would_leave_the_region():
    trunk = build_model("cnn", IMAGES).trunk
    recipe = trunk.architecture.recipe.model_copy(update={"framing": "centre"})
    cropping = replace(trunk, architecture=trunk.architecture.model_copy(update={"recipe": recipe}))
    arguments = IMAGES, ModelSettings(source="cnn"), SEED
    verification.verify_trunk(cropping, *arguments)
    verification.verify_trunk(trunk, *arguments, has_region=True)
    with pytest.raises(InvalidInputError, match=r"data\.region"):
        verification.verify_trunk(cropping, *arguments, has_region=True)


def test_own_settings_and_pinned_fingerprints_admit_a_model(tmp_path, monkeypatch):
    verify_model(build_model("cnn", IMAGES, size=(8,)), IMAGES, source="cnn", size=8)
    foreign = build_model("cnn", IMAGES, seed=SEED + 1)
    path = tmp_path / "model.onnx"
    path.write_bytes(export_model(Model.with_zero_head(foreign.trunk, ("a", "b"))))
    imported = build_model(str(path), IMAGES)
    verify_model(imported, IMAGES, source=str(path))
    with pytest.raises(InvalidInputError, match=r"privacy\.mode"):
        verify_model(imported, IMAGES, source="cnn")
    fingerprints = {verification.compute_fingerprint(foreign.trunk)}
    monkeypatch.setattr(verification, "PINNED_FINGERPRINTS", fingerprints)
    verify_model(foreign, IMAGES)
