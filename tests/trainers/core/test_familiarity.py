from dataclasses import replace

import numpy as np
import pytest

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.familiarity import recentre_bounds, select_probe_rows
from opl.trainers.core.model import LIMIT_ANOMALY
from opl.trainers.core.running_summary import RunningSummary
from opl.trainers.core.serialization import pack_arrays, pack_head, unpack_arrays, unpack_head
from opl.trainers.core.summary import (
    Summary,
    merge_summaries,
    pack_compact_summary,
    solve_head,
    unpack_compact_summary,
)

CELL_COUNT, CELL_WIDTH = 144, 16


def summarise_holder(features_by_label, cell_width=0, level_index=None):
    """Return the summary that a holder of these samples sends."""
    width = next(iter(features_by_label.values())).shape[1]
    running_summary = RunningSummary.create_empty(width, cell_width)
    for label, features in features_by_label.items():
        running_summary.update_label(label, features, 1)
    all_rows = {label: np.arange(len(features)) for label, features in features_by_label.items()}
    probe_rows = select_probe_rows(all_rows, width)
    probes = {label: features_by_label[label][rows] for label, rows in probe_rows.items()}
    summary = running_summary.build_summary().add_distance_moments(probes, level_index)
    return Summary.from_bytes(summary.counts, summary.to_bytes(), width)


def solve_stored_head(*summaries):
    summary = merge_summaries(summaries, summaries[0].width)
    head = summary.attach_bounds(solve_head(summary, tuple(summary.counts)))
    return unpack_head(pack_head(head), summary.width)


def compute_anomalies(head, features):
    return head.bounds.compute_anomalies(features, head.compute_logits(features).argmax(axis=1))


def compute_unknown_fraction(head, features):
    return np.mean(compute_anomalies(head, features) > LIMIT_ANOMALY)


def draw_features(label_index, count, width, seed, spread=1.0):
    """Return samples with a decaying spectrum, whose scales differ as those of photos do."""
    rng = np.random.default_rng([label_index, seed])
    centre = 1 + np.random.default_rng(label_index).normal(size=width) * 0.3
    noise = rng.normal(size=(count, width)) * 2 / np.sqrt(np.arange(1, width + 1))
    return (centre + spread * noise * rng.lognormal(0, 0.15, (count, 1))).astype(np.float32)


def draw_grids(count, seed):
    """Return grids whose cells have their own means and two channels that are nearly equal."""
    cells = np.random.default_rng([1, seed]).normal(size=(count, CELL_COUNT, CELL_WIDTH))
    cells[..., 1] = cells[..., 0] + 0.1 * cells[..., 1]
    cells += np.random.default_rng(0).normal(size=(CELL_COUNT, CELL_WIDTH)) * 3
    return cells.reshape(count, -1).astype(np.float32)


@pytest.mark.parametrize("width", [32, 600, 2100])
@pytest.mark.parametrize("count", [20, 300])
def test_false_alarm_rate_holds_with_one_label_on_each_holder(width, count):
    head = solve_stored_head(
        *(
            summarise_holder({str(index): draw_features(index, count, width, 0)})
            for index in range(3)
        )
    )
    familiar = np.concatenate([draw_features(index, 300, width, 1) for index in range(3)])
    assert (0.01 if count > 20 else 0) <= compute_unknown_fraction(head, familiar) < 0.09
    assert compute_unknown_fraction(head, 0.05 * familiar) == 1
    assert compute_unknown_fraction(head, 1e30 * familiar) == 1


def test_varied_label_is_not_marked_because_another_holder_has_a_uniform_one():
    head = solve_stored_head(
        summarise_holder({"empty": draw_features(0, 1000, 64, 0, spread=0.1)}),
        summarise_holder({"animal": draw_features(1, 60, 64, 0)}),
    )
    assert compute_unknown_fraction(head, draw_features(1, 500, 64, 1)) < 0.1


@pytest.mark.parametrize("count", [1, 2, 8])
def test_one_burst_marks_no_later_sample_but_still_ranks_them(count):
    head = solve_stored_head(summarise_holder({"a": draw_features(0, count, 64, 0, spread=0.01)}))
    near, far = (draw_features(index, 50, 64, 1, spread=0.2) for index in (0, 1))
    assert compute_unknown_fraction(head, near) == 0
    assert compute_anomalies(head, far).min() > compute_anomalies(head, near).max()


def test_compact_summary_gives_usable_bounds():
    summary = summarise_holder({"a": draw_features(0, 100, 64, 0)})
    compact = unpack_compact_summary(summary.counts, pack_compact_summary(summary, 0), 64, 0)
    head = solve_stored_head(compact)
    assert compute_unknown_fraction(head, draw_features(0, 300, 64, 1)) < 0.05
    assert compute_unknown_fraction(head, draw_features(0, 300, 64, 1, spread=4)) > 0.95


def test_level_marks_a_faint_copy_of_a_loud_label():
    features, probes = draw_features(0, 100, 600, 0), draw_features(0, 50, 600, 1)
    probes[:, -1] -= 0.6
    for level_index, expected_fraction in ((None, 0), (599, 1)):
        head = solve_stored_head(summarise_holder({"a": features}, level_index=level_index))
        assert compute_unknown_fraction(head, probes) == pytest.approx(expected_fraction, abs=0.15)


def test_grid_detects_one_cell_equally_when_split_over_holders():
    grids, normal, defective = draw_grids(60, 0), draw_grids(100, 1), draw_grids(100, 2)
    defective[:, 5 * CELL_WIDTH] += 1.5  # small against a channel, but not against the difference
    pooled = solve_stored_head(summarise_holder({"good": grids}, CELL_WIDTH))
    split = solve_stored_head(
        *(summarise_holder({"good": part}, CELL_WIDTH) for part in np.split(grids, 3))
    )
    for head in (pooled, split):
        assert compute_unknown_fraction(head, normal) < 0.12
        assert compute_unknown_fraction(head, defective) == 1
    anomalies = [compute_anomalies(head, normal) for head in (pooled, split)]
    assert np.corrcoef(anomalies)[0, 1] > 0.9999


def test_removed_grids_leave_the_cell_scatter():
    grids = draw_grids(30, 0)
    running_summary = RunningSummary.create_empty(grids.shape[1], CELL_WIDTH)
    running_summary.update_label("good", grids, 1)
    running_summary.update_label("good", grids[20:], -1)
    expected = summarise_holder({"good": grids[:20]}, CELL_WIDTH).cell_scatter
    np.testing.assert_allclose(running_summary.build_summary().cell_scatter, expected, atol=1e-2)


def test_grid_merges_with_a_summary_that_has_only_variances():
    full = summarise_holder({"good": draw_grids(30, 0)}, CELL_WIDTH)
    plain = summarise_holder({"good": draw_grids(30, 1)})
    head = solve_stored_head(full, replace(plain, distance_moments=None))
    assert compute_unknown_fraction(head, draw_grids(100, 2)) < 0.12
    assert compute_unknown_fraction(head, 2 * draw_grids(100, 2)) == 1


def test_recentred_label_accepts_its_shifted_samples():
    head = solve_stored_head(
        summarise_holder({str(index): draw_features(index, 100, 64, 0) for index in range(2)})
    )
    shifted, rows = draw_features(0, 300, 64, 1) + np.float32(1), np.zeros(200, int)
    assert (head.bounds.compute_anomalies(shifted[100:], rows) > LIMIT_ANOMALY).all()
    bounds = recentre_bounds(head.bounds, [0], [shifted[:100]])
    assert np.mean(bounds.compute_anomalies(shifted[100:], rows) > LIMIT_ANOMALY) < 0.12
    np.testing.assert_array_equal(bounds.limits[1], head.bounds.limits[1])


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("distance_moments", lambda array: array[:, 1:]),
        ("distance_moments", lambda array: array * 1e6),
        ("distance_moments", lambda array: -array),
        ("cell_scatter", lambda array: array[1:]),
        ("cell_scatter", lambda array: array * 1e6),
        ("level_index", lambda array: array + 10**6),
    ],
)
def test_invalid_summary_array_is_rejected_by_name(name, corrupt):
    summary = summarise_holder({"good": draw_grids(12, 0)}, CELL_WIDTH, level_index=0)
    arrays = unpack_arrays(summary.to_bytes())
    content = pack_arrays({**arrays, name: corrupt(arrays[name])})
    with pytest.raises(InvalidInputError, match=name):
        Summary.from_bytes(summary.counts, content, summary.width)
