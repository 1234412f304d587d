"""Selecting the samples of a label that peers may use: its shared view.

Any two views that were ever offered are equal, or differ by at least ten training samples. A view
therefore holds all present samples, except for a few that are withheld to reach that difference.

Training samples that were in the same earlier views form a *cell*, and have one coefficient in any
linear combination of those views. A new view that divides a cell leaves at least its smaller part
with a coefficient other than zero, as it does each sample that it is the first to train on. Their
total is the view's *separation*. If that is ten, so is the support of every combination whose
latest view it is. Only once the cells are too small for that is a view just pairwise distant.

Ten stands for the ledger's `min_samples`, which the owner of a trusted node may lower.

A ledger from a backup lacks the views that were offered since. Those held nearly all samples, so
a new view withholds samples at random to differ from them too, until ten newer samples do that.
"""

import random
from collections.abc import Iterator
from functools import cache, cached_property
from typing import Literal, NamedTuple

import numpy as np

from opl.protocol.limits import MIN_SHARED_SAMPLES
from opl.trainers.core.model import Array
from opl.trainers.data.ledger import (
    NEVER_TRAINED_CELL,
    NOT_OFFERED,
    LabelLedger,
    compute_view_digest,
    get_available_states,
)
from opl.trainers.data.split import HELD_OUT, LARGE_LABEL_SAMPLES, TRAIN

SplitName = Literal["train", "held_out", "all"]

_MAX_WITHHELD_SAMPLES = 2 * MIN_SHARED_SAMPLES
# An earlier view at this distance from the present samples is distant whatever is withheld.
_SAFE_DISTANCE = MIN_SHARED_SAMPLES + _MAX_WITHHELD_SAMPLES
_MAX_CANDIDATES = 128  # random samples that are considered for withholding
_MAX_ATTEMPTS = 50  # random orders of those


class SharingStatus(NamedTuple):
    """What a label offers. The counts are of distinct samples."""

    shared_count: int = 0
    shared_digest: int = 0
    unshared_count: int = 0
    needed_count: int = 0  # new samples with which the unshared ones will be shared


def update_shared_view(
    ledger: LabelLedger, preferred_keys: Array, has_relabelled: bool
) -> SharingStatus:
    """Add a view to `ledger` if its samples call for one and the rule allows one.

    `preferred_keys` are withheld first. `has_relabelled` means that removed samples now have
    another label. If no view is possible, the label offers nothing, and its latest view stays on
    record in case its samples return.
    """
    present_count = ledger.compute_state().present_count
    if present_count < ledger.min_samples:
        return SharingStatus(0, 0, present_count, ledger.min_samples - present_count)
    ledger.load_pending_entries()
    withheld_keys = _select_withheld_keys(ledger, preferred_keys, has_relabelled)
    if withheld_keys is not None:
        states = get_available_states(ledger.entries)
        states[np.isin(ledger.entries["key"], list(withheld_keys))] = NOT_OFFERED
        ledger.add_view(states)
    state = ledger.compute_state()
    needed_count = max(ledger.min_samples - _count_new_samples(ledger.entries), 1)
    # A view may be too small if it was made with a lower minimum.
    if _is_view_outdated(ledger.entries) or state.view_size < ledger.min_samples:
        return SharingStatus(0, 0, present_count, needed_count)
    unshared_count = present_count - state.view_size
    return SharingStatus(state.view_size, state.view_digest, unshared_count, needed_count)


def _count_new_samples(entries: Array) -> int:
    return int(np.count_nonzero(entries["is_present"] & ~entries["was_offered"]))


def _is_view_outdated(entries: Array) -> bool:
    """Return whether a sample of the latest view is absent, or has changed its split."""
    offered = entries["offered"]
    return bool(np.any((offered != NOT_OFFERED) & (offered != get_available_states(entries))))


def _select_withheld_keys(
    ledger: LabelLedger, preferred_keys: Array, has_relabelled: bool
) -> set[int] | None:
    """Return the present samples to leave out of a new view, or None to add no view."""
    entries = ledger.entries
    pending_count = np.count_nonzero(entries["offered"] != get_available_states(entries))
    if not pending_count:
        return None
    is_required = _is_view_outdated(entries)
    is_due = _count_new_samples(entries) >= ledger.min_samples
    search = _ViewSearch(ledger, preferred_keys)
    if search.is_earlier_view():
        return set()
    if is_due:
        ledger.clear_unknown_views()
    if ledger.has_unknown_views():
        if not (is_required or is_due):
            return None
        if (random_keys := search.find_random_view()) is not None:
            ledger.record_random_view(random_keys)
            return random_keys
        return search.find_earlier_view() if is_required else None
    if not (is_required or is_due or pending_count > _MAX_WITHHELD_SAMPLES):
        return search.find_separated_view(max_withheld_count=0)
    withheld_keys = None
    if has_relabelled:  # a peer can cancel those samples with the views of their new label
        withheld_keys = _ViewSearch(
            ledger, preferred_keys, counts_removed=False
        ).find_separated_view()
    if withheld_keys is None:
        withheld_keys = search.find_separated_view()
    if withheld_keys is not None or not (is_required or is_due):
        return withheld_keys

    # A small label may have a view only if it trains on its held-out samples too.
    held_out_keys = np.zeros(0, np.int64)
    if ledger.compute_state().present_count < LARGE_LABEL_SAMPLES:
        ledger.load_all_entries()
        held_out_keys = ledger.entries["key"][get_available_states(ledger.entries) == HELD_OUT]
    for find_view, moved_keys in (
        (_ViewSearch.find_separated_view, held_out_keys),
        (_ViewSearch.find_distant_view, held_out_keys[:0]),
        (_ViewSearch.find_distant_view, held_out_keys),
    ):
        _set_split(ledger, moved_keys, TRAIN)
        if (withheld_keys := find_view(_ViewSearch(ledger, preferred_keys))) is not None:
            return withheld_keys
        _set_split(ledger, moved_keys, HELD_OUT)
    return search.find_earlier_view() if is_required else None


def _set_split(ledger: LabelLedger, keys: Array, split: int) -> None:
    rows = ledger.load_entries(keys)
    ledger.entries["split"][rows] = split


class _Candidate(NamedTuple):
    """A present training sample, which could be withheld."""

    key: int
    cell: int
    is_offered: bool  # as a training sample of the latest view


class _Difference(NamedTuple):
    """The keys by which an earlier view differs from the present samples."""

    training_keys: set[int]
    all_keys: set[int]
    is_subset: bool  # its samples are all present, in the same splits


class _ViewSearch:
    """Finds the samples to withhold from a view of all present samples. None means no solution."""

    def __init__(
        self, ledger: LabelLedger, preferred_keys: Array, counts_removed: bool = True
    ) -> None:
        """Without `counts_removed`, removed samples add nothing to the separation."""
        self._ledger = ledger
        self._min_samples = ledger.min_samples
        self._preferred_keys = preferred_keys
        self._state = ledger.compute_state()
        entries = ledger.entries
        states = get_available_states(entries)
        self._digest = (
            self._state.view_digest
            + compute_view_digest(entries["key"], states)
            - compute_view_digest(entries["key"], entries["offered"])
        ) % 2**64
        is_changed = (states == TRAIN) != (entries["offered"] == TRAIN)
        self._changed_counts = _count_by_cell(entries[is_changed])
        self._ignored_counts = {}
        if not counts_removed:
            self._ignored_counts = _count_by_cell(entries[is_changed & ~entries["is_present"]])
        self._get_cell_size = cache(ledger.get_cell_size)
        train_count = self._state.present_count - self._state.held_out_count
        self._max_withheld_count = min(train_count - self._min_samples, _MAX_WITHHELD_SAMPLES)
        self._rng = random.Random(self._digest)

    def is_earlier_view(self) -> bool:
        return self._ledger.has_view(self._digest)

    def find_separated_view(
        self, max_withheld_count: int = _MAX_WITHHELD_SAMPLES
    ) -> set[int] | None:
        """Find a view whose separation is at least ten."""
        max_withheld_count = min(max_withheld_count, self._max_withheld_count)
        # Separation implies distance, but only among the training samples if splits have changed.
        needs_distance = self._state.has_split_changed
        if max_withheld_count < 0:
            return None
        is_separated = self._compute_separation(self._changed_counts) >= self._min_samples
        if is_separated and (not needs_distance or self._is_distant(set())):
            return set()
        for attempt in range(_MAX_ATTEMPTS if max_withheld_count else 0):
            candidates = self._shuffle_candidates() if attempt else self._candidates
            selections = self._iter_selections(candidates, max_withheld_count)
            keys = None
            for keys in (keys for keys, is_separated in selections if is_separated):
                if not needs_distance or self._is_distant(keys):
                    return keys
            if keys is None:
                break  # no other order has a greater separation
        return None

    def find_distant_view(self) -> set[int] | None:
        """Find a view that differs from each earlier one by ten samples.

        Ten are withheld if possible, at random, so that they seldom cancel in a combination.
        """
        min_withheld_count = min(self._max_withheld_count, self._min_samples)
        for _ in range(_MAX_ATTEMPTS if min_withheld_count >= 0 else 0):
            candidates = self._shuffle_candidates()
            for keys, _ in self._iter_selections(candidates, self._max_withheld_count):
                if len(keys) >= min_withheld_count and self._is_distant(keys):
                    return keys
        return None

    def find_random_view(self) -> set[int] | None:
        """Find a distant view that withholds ten to twenty samples, and other ones each time."""
        self._ledger.load_all_entries()
        entries = self._ledger.entries
        entries = entries[get_available_states(entries) == TRAIN]
        count = min(self._max_withheld_count, max(self._min_samples, len(entries) // 4))
        if count < self._min_samples:
            return None
        # Samples of the latest view are the likeliest to have been in the unknown ones.
        if np.count_nonzero(is_offered := entries["offered"] == TRAIN) >= count:
            entries = entries[is_offered]
        for _ in range(_MAX_ATTEMPTS):
            keys = set(random.SystemRandom().sample(entries["key"].tolist(), count))
            if self._is_distant(keys):
                return keys
        return None

    def find_earlier_view(self) -> set[int] | None:
        """Find the largest earlier view whose samples are all present."""
        subsets = [item.all_keys for item in self._differences if item.is_subset]
        subsets = [keys for keys in subsets if len(keys) < self._state.present_count]
        return min(subsets, key=len, default=None)

    def _iter_selections(
        self, candidates: list[_Candidate], max_count: int
    ) -> Iterator[tuple[set[int], bool]]:
        """Yield growing sets of keys to withhold, each with whether its view is separated.

        Candidates that increase the separation come first.
        """
        keys: set[int] = set()
        changed_counts = dict(self._changed_counts)
        separation = self._compute_separation(changed_counts)
        yield keys, separation >= self._min_samples
        for needs_gain in (True, False):
            for key, cell, is_offered in candidates:
                if len(keys) == max_count:
                    return
                old_count = changed_counts.get(cell, 0)
                new_count = old_count + (1 if is_offered else -1)
                gain = self._compute_separation({cell: new_count})
                gain -= self._compute_separation({cell: old_count})
                if key not in keys and (gain > 0 or not needs_gain):
                    keys = keys | {key}
                    changed_counts[cell] = new_count
                    separation += gain
                    yield keys, separation >= self._min_samples

    def _compute_separation(self, changed_counts: dict[int, int]) -> int:
        """Take the number of training samples that a view adds or removes, by cell."""
        return sum(
            count
            if cell == NEVER_TRAINED_CELL
            else min(count - self._ignored_counts.get(cell, 0), self._get_cell_size(cell) - count)
            for cell, count in changed_counts.items()
        )

    def _is_distant(self, withheld_keys: set[int]) -> bool:
        return all(
            len(keys ^ withheld_keys) >= self._min_samples
            for difference in self._differences
            for keys in (difference.training_keys, difference.all_keys)
        )

    def _shuffle_candidates(self) -> list[_Candidate]:
        return self._rng.sample(self._candidates, len(self._candidates))

    @cached_property
    def _candidates(self) -> list[_Candidate]:
        """The preferred samples, then others in the order of their keys, which are hashes."""
        ledger = self._ledger
        first_key = self._digest - 2**63
        ledger.load_training_entries(first_key, _MAX_CANDIDATES)
        preferred_rows = ledger.load_entries(self._preferred_keys)
        entries = ledger.entries
        is_candidate = get_available_states(entries) == TRAIN
        rows = np.flatnonzero(is_candidate)
        rows = np.roll(rows, -np.searchsorted(entries["key"][rows], first_key))[:_MAX_CANDIDATES]
        rows = np.concatenate([preferred_rows[is_candidate[preferred_rows]], rows])
        return [
            _Candidate(key, cell, offered == TRAIN)
            for key, offered, cell in dict.fromkeys(
                entries[["key", "offered", "cell"]][rows].tolist()
            )
        ]

    @cached_property
    def _differences(self) -> list[_Difference]:
        """The earlier views that could be near a new one."""
        ledger = self._ledger
        entries = ledger.entries
        entries = entries[entries["offered"] != get_available_states(entries)]
        # Each step goes one view back, from the present samples.
        keys, earlier_states = entries["key"], entries["offered"]
        is_first_offer = ~entries["was_offered"]
        view_changes = ledger.iter_view_changes()
        state_pairs: dict[int, tuple[int, int]] = {}  # by key: earlier and now, where they differ
        newer_count = 0  # training samples that no view up to this one had
        differences: list[_Difference] = []
        while True:
            rows = ledger.load_entries(keys)
            states = get_available_states(ledger.entries[rows])
            newer_count += int(np.count_nonzero(is_first_offer & (states == TRAIN)))
            if newer_count >= _SAFE_DISTANCE:
                return differences
            pairs = zip(earlier_states.tolist(), states.tolist(), strict=True)
            for key, pair in zip(keys.tolist(), pairs, strict=True):
                state_pairs[key] = pair
                if pair[0] == pair[1]:
                    del state_pairs[key]
            differences.append(_build_difference(state_pairs))
            if (changes := next(view_changes, None)) is None:
                return differences
            keys, earlier_states = changes["key"], changes["previous_state"]
            is_first_offer = changes["is_first_offer"]


def _count_by_cell(entries: Array) -> dict[int, int]:
    cells, counts = np.unique(entries["cell"], return_counts=True)
    return dict(zip(cells.tolist(), counts.tolist(), strict=True))


def _build_difference(state_pairs: dict[int, tuple[int, int]]) -> _Difference:
    return _Difference(
        {key for key, pair in state_pairs.items() if TRAIN in pair},
        {key for key, pair in state_pairs.items() if NOT_OFFERED in pair},
        all(earlier_state == NOT_OFFERED for earlier_state, _ in state_pairs.values()),
    )
