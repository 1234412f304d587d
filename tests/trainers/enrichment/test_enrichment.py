"""The cluster directory, the draw and its summary, on a synthetic pool with known means."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opl.protocol.errors import InvalidInputError, OplError
from opl.trainers.core.model import MAX_FULL_SCATTER_WIDTH
from opl.trainers.core.resumable import run_to_completion
from opl.trainers.core.serialization import pack_arrays, unpack_arrays
from opl.trainers.core.summary import Summary, solve_head
from opl.trainers.enrichment.directory import (
    CLUSTERS_PER_LABEL,
    ClusterDirectory,
    MatchHistory,
    estimate_max_directory_bytes,
    match_clusters,
)
from opl.trainers.enrichment.pool import EncodedPool, build_encoded_pool
from opl.trainers.enrichment.replay import EnrichedContext, compute_shrinkage_means
from opl.trainers.enrichment.wire import (
    MAX_REQUEST_LABELS,
    SAMPLES_PER_LABEL,
    SampleRequest,
    parse_draw,
)

WIDTH = 24
TRUE_MEANS = np.random.default_rng(0).normal(0, 3, (16, 3, WIDTH))  # by label and context
FUZZ_SETTINGS = settings(max_examples=60, deadline=None, derandomize=True)


def generate_samples(label, context, count, seed=1):
    noise = np.random.default_rng([seed, label, context]).normal(size=(count, WIDTH))
    return np.float32(TRUE_MEANS[label, context] + noise)


def generate_node_features(context):
    return {str(label): generate_samples(label, context, 5) for label in range(2)}


def build_pool(groups):
    """Build a pool in which `groups[0]` has the label "0", and so on."""
    ends = np.cumsum([len(group) for group in groups])
    rows = {str(label): np.arange(end - len(groups[label]), end) for label, end in enumerate(ends)}
    features = np.concatenate(groups)
    return run_to_completion(build_encoded_pool(features, rows, np.random.default_rng(0)))


@cache
def get_pool():
    """Return a pool with two labels, each in three contexts."""
    groups = [
        np.vstack([generate_samples(label, context, 150, seed=0) for context in range(3)])
        for label in range(2)
    ]
    return build_pool(groups)


def create_request(features, earlier_context=None):
    directory = get_pool().directory
    history_weights = np.zeros_like(directory.sizes)
    if earlier_context is not None:
        history_weights = match_clusters(directory, generate_node_features(earlier_context))
    return SampleRequest.from_weights(match_clusters(directory, features), history_weights)


def draw_samples(request):
    return get_pool().draw_samples(request, np.random.default_rng(0))


def summarise_draw(directory, request, draw, features):
    means = compute_shrinkage_means(directory, request, features, "rows")
    return EnrichedContext(directory, request, draw, means).to_summary()


def test_weights_concentrate_on_clusters_of_matching_context():
    directory = get_pool().directory
    features = {"1": generate_samples(1, 2, 5), "absent": generate_samples(0, 0, 5)}
    weights = match_clusters(directory, features)
    distances = np.linalg.norm(directory.centres[1][:, None] - TRUE_MEANS[1], axis=2)
    cluster_contexts = distances.argmin(axis=1)
    assert not weights[0].any()
    assert weights[1, cluster_contexts == 2].sum() == pytest.approx(1, abs=0.01)


def test_only_unseen_context_or_label_is_new():
    directory = get_pool().directory

    def match_samples(label, context, count=5, seed=1):
        features = {str(label): generate_samples(label, context, count, seed)}
        return match_clusters(directory, features)

    history = MatchHistory(directory)
    history.add_context(match_samples(label=0, context=0, count=40, seed=5), {"0": 40})
    assert not history.is_new_context(match_samples(label=0, context=0))
    assert history.is_new_context(match_samples(label=0, context=1))
    assert history.is_new_context(match_samples(label=1, context=0))


@pytest.mark.parametrize("earlier_context", [None, 1])
def test_draw_prefers_distant_samples_and_weights_remove_bias(earlier_context):
    pool = get_pool()
    directory = pool.directory
    request = create_request(generate_node_features(0), earlier_context)
    rng = np.random.default_rng(0)
    draws = np.stack([pool.draw_samples(request, rng)[0] for _ in range(400)])
    clusters = np.repeat(np.arange(CLUSTERS_PER_LABEL), directory.sizes[0].astype(int))
    probabilities = (request.weights[0] / directory.sizes[0].clip(1))[clusters]
    direction = TRUE_MEANS[0, 0] - TRUE_MEANS[:2, 1].mean(axis=0)

    def measure_distances(codes):
        offsets = directory.decode_offsets(codes)
        if earlier_context is None:
            return np.square(offsets).sum(1)
        return offsets @ direction / np.linalg.norm(direction)

    true_mean = probabilities @ measure_distances(pool.codes[: len(clusters)])
    distances = measure_distances(draws["code"].reshape(draws.size, -1))
    weights = draws["weight"].astype(float)
    weighted_mean = np.average(distances, weights=weights.ravel())
    assert weights.sum(axis=1).mean() == pytest.approx(1, abs=0.01)
    assert distances.mean() - true_mean > 2 * abs(weighted_mean - true_mean)


def test_cluster_sample_counts_are_proportional_to_weight_times_radius():
    radii = np.zeros_like(get_pool().radii)
    radii[0, :2] = 300, 100
    weights = np.zeros_like(radii)
    weights[0, :2] = 0.4, 0.8
    request = SampleRequest.from_weights(weights, np.zeros_like(weights))
    draw = replace(get_pool(), radii=radii).draw_samples(request, np.random.default_rng(0))
    assert np.bincount(draw["cluster"][0]).tolist() == [15, 10]


def test_request_and_draw_stay_within_size_limits_for_wide_features():
    rng = np.random.default_rng(0)
    pool = build_pool([np.float32(rng.normal(size=(200, 160))) for _ in range(MAX_REQUEST_LABELS)])
    for label_count in range(1, MAX_REQUEST_LABELS + 1):
        is_requested = np.arange(MAX_REQUEST_LABELS) < label_count
        weights = pool.directory.sizes * is_requested[:, None]
        request = SampleRequest.from_weights(weights, pool.directory.sizes)
        assert len(request.to_bytes()) <= 600
        assert pool.draw_samples(request, rng).nbytes <= 13_500


def test_summary_estimates_context_means_and_covariance():
    features = generate_node_features(2)
    request = create_request(features)
    summary = summarise_draw(get_pool().directory, request, draw_samples(request), features)
    node_means = np.stack([group.mean(axis=0) for group in features.values()])
    node_error = np.abs(node_means - TRUE_MEANS[:2, 2]).mean()
    assert np.abs(summary.means - TRUE_MEANS[:2, 2]).mean() < node_error / 2
    assert summary.compute_covariance().diagonal().mean() == pytest.approx(1, abs=0.15)
    assert np.linalg.eigvalsh(summary.compute_covariance()).min() > 0.2


def test_unrelated_pool_does_not_bias_means():
    features = {"0": generate_samples(8, 0, 5), "1": generate_samples(9, 0, 5)}
    request = create_request(features)
    means = compute_shrinkage_means(get_pool().directory, request, features, "rows")
    assert np.abs(means - TRUE_MEANS[8:10, 0]).mean() < 0.5


def test_correlated_windows_shift_means_less_than_independent_samples():
    true_mean = TRUE_MEANS[0, 0]
    noise = np.float32(generate_samples(0, 0, 5, seed=2) - true_mean) / 10
    features = {"0": generate_samples(0, 0, 1) + noise}
    request = create_request(features)

    def measure_error(kind):
        means = compute_shrinkage_means(get_pool().directory, request, features, kind)
        return np.abs(means - true_mean).mean()

    assert measure_error("series") < measure_error("rows") / 2


@pytest.mark.parametrize(
    ("width", "count", "deviation"), [(1, 10, 1), (5, 30, 0), (MAX_FULL_SCATTER_WIDTH + 1, 40, 1)]
)
def test_round_trip_with_narrow_constant_and_wide_features(width, count, deviation):
    rng = np.random.default_rng(0)
    groups = [
        np.float32(9 * label + deviation * rng.normal(size=(count, width))) for label in range(2)
    ]
    pool = build_pool(groups)
    directory_bytes = pool.directory.to_bytes()
    assert len(directory_bytes) <= estimate_max_directory_bytes(2, width)

    directory = ClusterDirectory.from_bytes(directory_bytes, width)
    pool = EncodedPool.from_bytes(directory, pool.to_bytes())
    features = {str(label): group[:3] for label, group in enumerate(groups)}
    request = SampleRequest.from_weights(match_clusters(directory, features), directory.sizes)
    draw = parse_draw(pool.draw_samples(request, rng).tobytes(), request, directory)
    summary = summarise_draw(directory, request, draw, features)
    head = solve_head(Summary.from_bytes(summary.counts, summary.to_bytes(), width), ("0", "1"))
    assert [set(head.compute_logits(group).argmax(axis=1)) for group in groups] == [{0}, {1}]


def corrupt_bytes(content):
    """Return a strategy that overwrites up to four bytes of `content`, and may truncate it."""
    edit_strategy = st.tuples(st.integers(0, len(content) - 1), st.integers(0, 255))

    def apply_edits(edits, truncated_bytes):
        edited = bytearray(content)
        for index, value in edits:
            edited[index] = value
        return bytes(edited[: len(content) - truncated_bytes])

    truncation_strategy = st.sampled_from([0, 0, 0, 1, 3, len(content)])
    return st.builds(apply_edits, st.lists(edit_strategy, max_size=4), truncation_strategy)


@FUZZ_SETTINGS
@given(st.data())
def test_corrupt_request_is_rejected_or_gives_valid_draw(data):
    directory = get_pool().directory
    valid_request = create_request(generate_node_features(0), earlier_context=1)
    content = data.draw(corrupt_bytes(valid_request.to_bytes()))
    try:
        request = SampleRequest.from_bytes(content, directory)
    except InvalidInputError:
        return
    draw = parse_draw(draw_samples(request).tobytes(), request, directory)
    assert draw.shape == (len(request.label_indices), SAMPLES_PER_LABEL)


@FUZZ_SETTINGS
@given(st.data())
def test_corrupt_draw_is_rejected_or_gives_finite_summary(data):
    directory = get_pool().directory
    features = generate_node_features(0)
    request = create_request(features)
    content = data.draw(corrupt_bytes(draw_samples(request).tobytes()))
    try:
        draw = parse_draw(content, request, directory)
    except InvalidInputError:
        return
    assert np.isfinite(summarise_draw(directory, request, draw, features).scatter).all()


@pytest.mark.parametrize("name", ["labels", "within", "sizes", "centres", "axes", "deviations"])
def test_directory_with_missing_truncated_or_invalid_array_is_rejected(name):
    arrays = unpack_arrays(get_pool().directory.to_bytes())
    array = arrays.pop(name)
    invalid_array = array[::-1] if array.dtype == np.uint8 else array * np.float32(-1e20)
    for replacement in ({}, {name: array[:-1]}, {name: invalid_array}):
        with pytest.raises(OplError):
            ClusterDirectory.from_bytes(pack_arrays(arrays | replacement), WIDTH)


def test_directory_with_repeated_label_is_rejected():
    directory = replace(get_pool().directory, labels=("0", "0"))
    with pytest.raises(InvalidInputError, match="repeats the label '0'"):
        ClusterDirectory.from_bytes(directory.to_bytes(), WIDTH)
