"""Which samples the review queue admits, folds, groups and replaces."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from opl.trainers.core.model import Head
from opl.trainers.review.queue import (
    MAX_TILES_PER_GROUP,
    ReviewCandidate,
    ReviewQueue,
    normalise_features,
)

WIDTH = 64
CENTRES = np.eye(WIDTH, dtype=np.float32)
_ids = itertools.count()


def create_candidate(
    cluster, noise=0.04, scores=None, time=0.0, space="trunk", offset=0.0, source=""
):
    number = next(_ids)
    features = CENTRES[cluster] + offset + noise * np.random.default_rng(number).normal(size=WIDTH)
    return ReviewCandidate(
        f"{cluster}-{number}",
        source or str(number),
        time,
        space,
        *normalise_features(features),
        scores or {},
    )


def offer_candidate(queue, candidate):
    is_admitted = queue.evaluate_admission(candidate).is_admitted
    if is_admitted:
        queue.add_candidate(candidate)
    return is_admitted


def list_group_ids(group):
    return [candidate.id for tile in group.tiles for candidate in tile]


def test_groups_hold_one_cluster_each_even_if_all_features_share_an_offset():
    for offset in (0.0, 0.5):
        queue = ReviewQueue()
        for index in range(60):
            assert offer_candidate(queue, create_candidate(index % 3, offset=offset))
        groups = queue.build_groups(3)
        assert [len(group.tiles) for group in groups] == [MAX_TILES_PER_GROUP] * 3
        clusters = [{sample_id[0] for sample_id in list_group_ids(group)} for group in groups]
        assert sorted(map(tuple, clusters)) == [("0",), ("1",), ("2",)]


def test_less_similar_samples_are_grouped_only_within_one_burst():
    for last_time, expected_tile_counts in ((1, [1, 1, 2]), (60, [1, 1, 1, 1])):
        queue = ReviewQueue()
        first, second = 0.7 * CENTRES[10:12]
        for cluster, offset, time in ((0, first, 0), (0, second, last_time), (1, 0, 9), (2, 0, 20)):
            queue.add_candidate(create_candidate(cluster, 0, time=time, offset=offset, source="a"))
        assert sorted(len(group.tiles) for group in queue.build_groups()) == expected_tile_counts


def test_still_scene_is_folded_into_one_tile_that_counts_its_frames():
    queue = ReviewQueue()
    assert sum(offer_candidate(queue, create_candidate(0, noise=1e-4)) for _ in range(50)) == 5
    ((tile,),) = [group.tiles for group in queue.build_groups(5)]
    assert sum(1 + candidate.dropped_copy_count for candidate in tile) == 50


def test_reviewed_scene_returns_only_while_its_label_lacks_samples():
    for label, count, is_expected in (("shut", 5, True), ("shut", 10, False), (None, 0, False)):
        queue = ReviewQueue()
        queue.mark_reviewed([create_candidate(0, noise=1e-4)], label)
        queue.label_counts = {"shut": count}
        assert offer_candidate(queue, create_candidate(0, noise=1e-4)) == is_expected


def test_sure_prediction_is_admitted_only_if_it_is_unlike_the_reviewed_samples():
    queue = ReviewQueue()
    queue.label_counts = {"cat": 50, "dog": 50}
    queue.mark_reviewed([create_candidate(cluster, noise=0) for cluster in (0, 1, 2)], "cat")
    sure, unsure = {"cat": 0.99, "dog": 0.01}, {"cat": 0.5, "dog": 0.5}
    assert not offer_candidate(queue, create_candidate(0, 0, sure, offset=CENTRES[10]))
    assert offer_candidate(queue, create_candidate(1, 0, unsure, offset=CENTRES[11]))
    assert offer_candidate(queue, create_candidate(5, scores=sure))
    assert {group.reason for group in queue.build_groups(5)} == {"uncertain", "varied"}


def test_new_head_changes_the_suggestions_of_its_own_trunk_only():
    queue = ReviewQueue()
    own, other = create_candidate(1), create_candidate(1, space="other", scores={"gone": 1.0})
    queue.add_candidate(own)
    queue.add_candidate(other)
    queue.update_predictions("trunk", Head(("cat", "dog"), 9 * CENTRES[:2], np.zeros(2)))
    assert (own.predicted_label, other.predicted_label) == ("dog", None)


def test_old_and_sure_candidates_are_replaced_first():
    queue = ReviewQueue()
    queue.label_counts = {"cat": 50}
    now = 100 * 86_400
    old = create_candidate(0, time=0)
    sure = create_candidate(1, time=now, scores={"cat": 1.0})
    for candidate in (create_candidate(2, time=now), sure, old):
        queue.add_candidate(candidate)
    assert [candidate.id for candidate in queue.list_replaceable(1.0, now)] == [old.id, sure.id]


def test_wide_features_keep_their_cosine():
    first, noise = np.random.default_rng(0).normal(size=(2, 30_000))
    first_direction, _ = normalise_features(first)
    second_direction, _ = normalise_features(first + noise)
    assert len(first_direction) <= 2048
    assert abs(first_direction.astype(float) @ second_direction - 0.5**0.5) < 0.05


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("ooolrd"), st.integers(0, 3)), max_size=30))
def test_every_queued_candidate_is_in_exactly_one_group(steps):
    queue, expected_ids, reviewed = ReviewQueue(), set(), []
    for action, number in steps:
        if action == "o":
            candidate = create_candidate(number, 0.04 * (number % 2), space=str(number // 3))
            expected_ids |= {candidate.id} if offer_candidate(queue, candidate) else set()
        elif action == "r" and reviewed:
            expected_ids.add(reviewed[-1].id)
            queue.add_candidate(reviewed.pop())
        elif groups := queue.build_groups(1):
            tile = groups[0].tiles[0]
            queue.mark_reviewed(tile, "cat" if action == "l" else None)
            expected_ids -= {candidate.id for candidate in tile}
            reviewed += tile
        grouped_ids = [i for group in queue.build_groups(99) for i in list_group_ids(group)]
        assert sorted(grouped_ids) == sorted(expected_ids)
