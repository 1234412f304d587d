"""Segments against the whole trunk, pruning on synthetic features, and node runners."""

import numpy as np
import pytest

from opl.protocol.errors import InvalidInputError, OplError
from opl.protocol.schema import DataSchema
from opl.trainers.core.model import Head, Model
from opl.trainers.core.resumable import run_to_completion
from opl.trainers.engines.load import load_engine
from opl.trainers.models.builtin import build_builtin_trunk
from opl.trainers.models.validation import validate_trunk
from opl.trainers.tree.batches import (
    PREDICTION_DTYPE,
    WIRE_PREDICTION_DTYPE,
    pack_predictions,
    predictions_to_dicts,
    split_by_branch,
    unpack_predictions,
)
from opl.trainers.tree.builder import TreeHeadSolver
from opl.trainers.tree.features import TreeFeatures
from opl.trainers.tree.node import TreeNode
from opl.trainers.tree.pruning import prune_taxonomy
from opl.trainers.tree.runner import TreeNodeRunner, deduplicate_weights
from opl.trainers.tree.segments import (
    add_input_upscaling,
    extract_segment,
    find_cut_points,
    select_level_cuts,
)
from opl.trainers.tree.taxonomy import LabelClustering

ENGINE = load_engine("ort", 1)
IMAGE_SCHEMA = DataSchema(kind="image", shape=(16, 16, 3))
ROWS_SCHEMA = DataSchema(kind="rows", shape=(5,))


@pytest.mark.parametrize(
    ("name", "schema"),
    [
        ("cnn", IMAGE_SCHEMA),
        ("resnet26", DataSchema(kind="image", shape=(8, 8, 3))),
        ("cnn1d", DataSchema(kind="series", shape=(16, 3))),
        ("cnn", DataSchema(kind="audio", shape=(16, 8), sample_rate=8000)),
        ("mlp", ROWS_SCHEMA),
    ],
)
def test_segments_are_valid_trunks_that_compose_to_whole_trunk(name, schema):
    trunk = build_builtin_trunk(name, schema, 0)
    rng = np.random.default_rng(0)
    dtype = np.uint8 if schema.kind == "image" else np.float32
    activations = rng.uniform(0, 255, (3, *schema.shape)).astype(dtype)
    expected = ENGINE.create_extractor(trunk)(activations)

    start = None
    for cut in select_level_cuts(find_cut_points(trunk)):
        segment = extract_segment(trunk, start, cut)
        validate_trunk(segment)
        activations = ENGINE.create_extractor(segment)(activations)
        head = Head(("a",), rng.normal(size=(1, cut.pooled_width)), np.ones(1))
        pooled_logits = head.compute_logits(cut.pool_features(activations))
        assert np.allclose(cut.unpool_head(head).compute_logits(activations), pooled_logits, 1e-3)
        start = cut
    assert np.allclose(activations, expected, 1e-3, 1e-3)

    empty_segment = extract_segment(trunk, start, start)
    validate_trunk(empty_segment)
    assert np.array_equal(ENGINE.create_extractor(empty_segment)(activations), activations)


@pytest.mark.parametrize("image_size", [(8, 8), (11, 7)])
def test_upscaling_trunk_matches_original_on_uniform_image(image_size):
    trunk = build_builtin_trunk("cnn", IMAGE_SCHEMA, 0)
    upscaling_trunk = add_input_upscaling(trunk, image_size)
    validate_trunk(upscaling_trunk)
    image = np.full((1, 16, 16, 3), (200, 30, 90), np.uint8)
    side = min(image_size)
    features = ENGINE.create_extractor(upscaling_trunk)(image[:, :side, :side])
    assert np.allclose(features, ENGINE.create_extractor(trunk)(image), atol=1e-3)
    assert add_input_upscaling(trunk, (16, 16)) is trunk


def create_head_solver(label_count, router_noise=1.0):
    """Create labels in clusters of three. The noise is `router_noise` at level 0, and 1 after."""
    rng = np.random.default_rng(1)
    targets = np.repeat(np.arange(label_count), 40)
    cluster_means = rng.normal(0, 3, (label_count // 3, 12))
    means = np.repeat(cluster_means, 3, 0) + rng.normal(0, 0.6, (label_count, 12))
    levels = [
        np.float32(means[targets] + rng.normal(0, noise, (len(targets), 12)))
        for noise in (router_noise, 1)
    ]
    labels = tuple(f"l{index:03}" for index in range(label_count))
    held_out_mask = np.arange(len(targets)) % 4 == 0
    return TreeHeadSolver(TreeFeatures(labels, targets, held_out_mask, levels))


def test_derived_taxonomy_recovers_label_clusters():
    solver = create_head_solver(9)
    taxonomy = LabelClustering(solver.get_summary()).build_taxonomy()
    expected_groups = {solver.features.labels[start : start + 3] for start in (0, 3, 6)}
    assert expected_groups <= {node.labels for node in taxonomy.iter_nodes()}


@pytest.mark.parametrize(
    ("label_count", "board_count"), [(9, 1), (9, 2), (9, 4), (9, 8), (9, 64), (90, 7)]
)
def test_pruned_tree_fits_board_count_and_keeps_every_label(label_count, board_count):
    solver = create_head_solver(label_count)
    clustering = LabelClustering(solver.get_summary())
    labels = solver.features.labels
    leaves = [TreeNode(name=label, labels=(label,)) for label in labels]
    for taxonomy in (TreeNode.from_children("all", leaves), clustering.build_taxonomy()):
        nodes = list(prune_taxonomy(taxonomy, board_count, solver, clustering).iter_nodes())
        assert min(board_count, len(list(taxonomy.iter_nodes()))) - 1 <= len(nodes) <= board_count
        assert len({node.name for node in nodes}) == len(nodes)
        leaf_labels = [label for node in nodes if not node.children for label in node.labels]
        assert sorted(leaf_labels) == list(labels)


def test_leaves_correct_routing_errors():
    solver = create_head_solver(9, router_noise=12)
    clustering = LabelClustering(solver.get_summary())
    root = solver.evaluate_tree(prune_taxonomy(clustering.build_taxonomy(), 3, solver, clustering))
    assert sum(leaf.share for leaf in root.children) == pytest.approx(1)
    assert sum(leaf.share * leaf.accuracy for leaf in root.children) > root.accuracy


def create_random_head(rng):
    return Head(("a", "b"), rng.normal(size=(2, 256)).astype(np.float32), np.zeros(2, np.float32))


def create_router_and_leaf():
    trunk = build_builtin_trunk("mlp", ROWS_SCHEMA, 0)
    end = find_cut_points(trunk)[-1]
    head = create_random_head(np.random.default_rng(0))
    router = TreeNodeRunner(ENGINE, Model(extract_segment(trunk, None, end), head))
    leaf = TreeNodeRunner(ENGINE, Model(extract_segment(trunk, end, end), head))
    return router, leaf


def test_overflowing_sample_does_not_affect_rest_of_batch():
    router, leaf = create_router_and_leaf()

    def predict_labels(batch):
        count = len(batch)
        router_output = run_to_completion(router.run_batch(batch.tobytes(), count, True, (0, 0)))
        ((_, _, features),) = split_by_branch(router_output, count)
        leaf_output = run_to_completion(leaf.run_batch(features, count, False, ()))
        return np.frombuffer(leaf_output, PREDICTION_DTYPE)["label"]

    batch = np.array([[1] * 5, [3e38] * 5], np.float32)
    assert predict_labels(batch)[0] == predict_labels(batch[:1])[0]


@pytest.mark.parametrize(
    ("content", "is_root", "branches"),
    [(b"x", True, ()), (b"x", False, ()), (bytes(20), True, (0,))],
    ids=["short samples", "short features", "short route"],
)
def test_malformed_batch_is_rejected(content, is_root, branches):
    router, _ = create_router_and_leaf()
    with pytest.raises(OplError):
        run_to_completion(router.run_batch(content, 1, is_root, branches))


def test_runners_share_equal_weights_and_keep_their_predictions():
    rng = np.random.default_rng(0)
    content = rng.normal(size=(8, 5)).astype(np.float32).tobytes()

    def classify_samples(runner):
        return run_to_completion(runner.run_batch(content, 8, True, ()))

    runners, expected_outputs = [], []
    for seed in (0, 0, 1):
        model = Model(build_builtin_trunk("mlp", ROWS_SCHEMA, seed), create_random_head(rng))
        expected_outputs.append(classify_samples(TreeNodeRunner(ENGINE, model)))
        runners.append(TreeNodeRunner(ENGINE, deduplicate_weights(model, runners), runners))
    assert [classify_samples(runner) for runner in runners] == expected_outputs
    first, second, _ = (runner.trunk.weights for runner in runners)
    assert all(first[name] is second[name] for name in first)


@pytest.mark.parametrize("records", [[], [(1000, 0.5, 0)], [(0, np.nan, 0)], [(0, 1.5, 0)]])
def test_invalid_predictions_are_rejected(records):
    with pytest.raises(InvalidInputError):
        unpack_predictions(np.array(records, WIRE_PREDICTION_DTYPE).tobytes(), 1)


def test_anomalies_are_optional_and_leave_the_released_payload_unchanged():
    predictions = np.array([(1, 0.5, 1, 2.5), (0, 1, 0, np.nan)], PREDICTION_DTYPE)
    payload, anomalies = pack_predictions(predictions)
    assert (len(payload), anomalies) == (14, (2.5, None))
    first, second = predictions_to_dicts(unpack_predictions(payload, 2, anomalies), ("a", "b"))
    assert first == {"label": "b", "score": 0.5, "unknown": True, "anomaly": 2.5}
    assert second == {"label": "a", "score": 1, "unknown": False}
    assert np.isnan(unpack_predictions(payload, 2)["anomaly"]).all()
    with pytest.raises(InvalidInputError, match="expected 2 anomaly scores, got 1"):
        unpack_predictions(payload, 2, (1.0,))
