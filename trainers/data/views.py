"""The view of each label: its samples as of the last finished scan, with their splits and sharing.

A view is stored in file order, in segments of a few hundred samples. A segment holds the samples
from its position up to the next segment's, so a change rewrites only the segments around it.
"""

import secrets
from collections.abc import Generator, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from opl.trainers.core.model import Array
from opl.trainers.data.database import append_checksum, verify_checksum
from opl.trainers.data.hashing import hash_to_int64, sum_keys
from opl.trainers.data.index import FIRST_POSITION, LabelSamples, Position, SampleIndex
from opl.trainers.data.ledger import (
    NOT_OFFERED,
    LabelLedger,
    PrivacyLedger,
    compute_view_digest,
    find_rows,
)
from opl.trainers.data.sharing import SharingStatus, SplitName, update_shared_view
from opl.trainers.data.split import HELD_OUT, TRAIN, UNDECIDED, assign_splits, needs_rebalancing

_MEMBER_DTYPE = np.dtype([("key", "<i8"), ("held_out", "?"), ("shared", "?")])  # as stored
_SEGMENT_SAMPLES = 64  # a segment is divided at twice this size
# With more changes than one per this many samples, reading the whole label is quicker.
_SAMPLES_PER_CHANGE = 32
_PREFERRED_SAMPLES = 16

# Keys of the index's metadata.
_REMOVAL_TOKEN_KEY = "removal"
_SHARED_REMOVAL_TOKEN_KEY = "shared removal"


class ViewSummary(NamedTuple):
    """The totals of a label's view. Copies of a sample count only in `sample_count`."""

    sample_count: int = 0
    key_digest: int = 0
    split_digest: int = 0  # of the keys and their splits
    distinct_count: int = 0
    sharing: SharingStatus = SharingStatus()
    ledger_revision: int = 0


class ViewUpdate(NamedTuple):
    """A refreshed view, which must not be saved before the ledger is committed."""

    label: str
    summary: ViewSummary
    segments: dict[Position, Array]  # an empty one is deleted
    added_keys: Array
    removed_keys: Array
    has_removal: bool
    has_shared_removal: bool


def load_view_summaries(index: SampleIndex) -> dict[str, ViewSummary]:
    """Return the summary of each label that has samples, sorted by label."""
    rows = index.connection.execute("SELECT label, summary FROM views ORDER BY label")
    summaries = {label: _parse_summary(content) for label, content in rows}
    return {label: summary for label, summary in summaries.items() if summary.sample_count}


def _load_view_summary(index: SampleIndex, label: str) -> ViewSummary:
    row = index.connection.execute("SELECT summary FROM views WHERE label = ?", (label,)).fetchone()
    return _parse_summary(row[0]) if row else ViewSummary()


def _parse_summary(content: object) -> ViewSummary:
    values = np.frombuffer(verify_checksum(content), "<u8").tolist()
    return ViewSummary._make([*values[:4], SharingStatus(*values[4:-1]), values[-1]])


def _serialize_summary(summary: ViewSummary) -> bytes:
    values = [*summary[:4], *summary.sharing, summary.ledger_revision]
    return append_checksum(np.array(values, "<u8").tobytes())


def format_version(content: object) -> str:
    return f"{hash_to_int64(repr(content).encode()) % 2**64:016x}"


def get_removal_token(index: SampleIndex, shared: bool) -> str:
    """Return a value that changes when a sample is removed; if `shared`, one that was shared."""
    key = _SHARED_REMOVAL_TOKEN_KEY if shared else _REMOVAL_TOKEN_KEY
    if not index.get_metadata(key):
        index.set_metadata(key, secrets.token_hex(8))
    return index.get_metadata(key)


def select_sample_keys(index: SampleIndex, label: str, part: SplitName, shared: bool) -> Array:
    """Return the keys of `label` in the split `part`, and only the shared ones if `shared`."""
    query = "SELECT members FROM segments WHERE label = ? ORDER BY name, start"
    rows = index.connection.execute(query, (label,))
    members = np.frombuffer(b"".join([verify_checksum(row[0]) for row in rows]), _MEMBER_DTYPE)
    is_selected = members["shared"] if shared else np.ones(len(members), bool)
    if part != "all":
        is_selected = is_selected & (members["held_out"] == (part == "held_out"))
    keys: Array = members["key"][is_selected]
    if shared and _load_view_summary(index, label).distinct_count < len(members):
        keys = keys[_find_first_copies(keys)]
    return keys


def _find_first_copies(keys: Array) -> Array:
    return np.sort(np.unique(keys, return_index=True)[1])


def save_view(index: SampleIndex, update: ViewUpdate) -> None:
    """Store a refreshed view, and clear its label's stale marks."""
    connection = index.connection
    for position, members in update.segments.items():
        address = (update.label, *position)
        connection.execute(
            "DELETE FROM segments WHERE label = ? AND name = ? AND start = ?", address
        )
        if len(members):
            content = append_checksum(members.tobytes())
            connection.execute("INSERT INTO segments VALUES (?, ?, ?, ?)", (*address, content))
    summary = _serialize_summary(update.summary)
    connection.execute("REPLACE INTO views VALUES (?, ?)", (update.label, summary))
    index.clear_stale_marks(update.label)
    if update.has_removal:
        index.set_metadata(_REMOVAL_TOKEN_KEY, "")
    if update.has_shared_removal:
        index.set_metadata(_SHARED_REMOVAL_TOKEN_KEY, "")


class ViewRefresher:
    """Brings the ledger and the view of one label up to date with its `samples` in the index."""

    def __init__(self, index: SampleIndex, ledger: PrivacyLedger, samples: LabelSamples) -> None:
        self._index = index
        self._samples = samples
        self._label = samples.label
        self._ledger = LabelLedger(ledger, samples.label)
        self._summary = _load_view_summary(index, samples.label)
        self._old_segments: dict[Position, Array] = {}
        self._new_segments: dict[Position, Array] = {}

    def refresh_view(
        self, may_share: bool, is_stale: bool, progress: float
    ) -> Generator[float, None, ViewUpdate]:
        """Update the ledger, and return the view, yielding `progress` between steps.

        With `is_stale`, any sample may have changed.
        """
        ledger = self._ledger
        # The two differ after a rebuild of either file, or a crash between their commits.
        is_behind = ledger.revision != self._summary.ledger_revision
        ranges = None if is_stale or is_behind else self._find_stale_ranges()
        samples = yield from self._read_ranges(ranges or [(FIRST_POSITION, None)], progress)
        old_keys = _concatenate_members(self._old_segments)["key"]
        if ranges is None:
            ledger.convert_format1_entries(samples["key"])
            ledger.load_all_entries()
            present_keys = ledger.entries["key"][ledger.entries["is_present"]]
            removed_keys = np.setdiff1d(np.concatenate([present_keys, old_keys]), samples["key"])
        else:
            removed_keys = np.setdiff1d(old_keys, samples["key"])
            has_copy = [self._samples.has_key(key) for key in removed_keys.tolist()]
            removed_keys = removed_keys[~np.array(has_copy, bool)]
        yield progress
        added_keys = np.setdiff1d(samples["key"], old_keys)
        rows = ledger.load_entries(samples["key"])
        ledger.entries["is_present"][rows] = True
        rows = ledger.load_entries(removed_keys)
        ledger.entries["is_present"][rows] = False
        has_shared_removal = bool(ledger.entries["was_offered"][rows].any())
        self._update_splits(samples, is_whole_label=ranges is None)
        yield progress
        sharing = SharingStatus()
        if may_share:
            has_relabelled = has_shared_removal and self._index.has_any_key(removed_keys.tolist())
            preferred_keys = _find_following_keys(old_keys, removed_keys)
            sharing = update_shared_view(ledger, preferred_keys, has_relabelled)
        self._update_members(is_whole_label=ranges is None)
        for _ in ledger.save_entries():
            yield progress
        has_shared_removal |= self._summary.sharing.shared_count > 0 and not may_share
        return ViewUpdate(
            self._label,
            self._build_summary(sharing),
            self._get_changed_segments(),
            added_keys,
            removed_keys,
            is_behind or len(removed_keys) > 0 or len(samples) < len(old_keys),
            is_behind or has_shared_removal,
        )

    def _find_stale_ranges(self) -> list[tuple[Position, Position | None]] | None:
        """Return the disjoint ranges of segments that have changes, or None to read them all."""
        max_count = self._summary.sample_count // _SAMPLES_PER_CHANGE
        positions = self._index.get_stale_positions(self._label, max_count + 1)
        if len(positions) > max_count:
            return None
        ranges: list[tuple[Position, Position | None]] = []
        for position in positions:
            start = self._find_segment(position)
            row = self._index.connection.execute(
                "SELECT name, start FROM segments WHERE label = ? AND name > ?"
                " ORDER BY name, start LIMIT 1",
                (self._label, position.name),
            ).fetchone()
            if ranges and ((previous_end := ranges[-1][1]) is None or start < previous_end):
                start = ranges.pop()[0]
            ranges.append((start, Position(*row) if row else None))
        return None if ranges == [(FIRST_POSITION, None)] else ranges

    def _find_segment(self, position: Position) -> Position:
        row = self._index.connection.execute(
            "SELECT name, start FROM segments WHERE label = ? AND (name, start) <= (?, ?)"
            " ORDER BY name DESC, start DESC LIMIT 1",
            (self._label, *position),
        ).fetchone()
        return Position(*row) if row else FIRST_POSITION

    def _iter_segments(
        self, start: Position, end: Position | None
    ) -> Iterator[tuple[Position, Array]]:
        for name, offset, content in self._index.connection.execute(
            "SELECT name, start, members FROM segments WHERE label = ? AND (name, start) >= (?, ?)"
            " ORDER BY name, start",
            (self._label, *start),
        ):
            if (name, offset) == end:
                return
            yield Position(name, offset), np.frombuffer(verify_checksum(content), _MEMBER_DTYPE)

    def _read_ranges(
        self, ranges: list[tuple[Position, Position | None]], progress: float
    ) -> Generator[float, None, Array]:
        """Divide the samples in `ranges` into new segments, and return them in file order."""
        chunks = []
        for start, end in ranges:
            self._old_segments.update(self._iter_segments(start, end))
            keys_by_position: dict[Position, Array] = {}
            for position, chunk in self._samples.iter_chunks(start, end, _SEGMENT_SAMPLES):
                chunks.append(chunk)
                keys = chunk["key"]
                if not keys_by_position:
                    position = start
                elif len(chunk) < _SEGMENT_SAMPLES:
                    position, previous_keys = keys_by_position.popitem()
                    keys = np.concatenate([previous_keys, keys])
                keys_by_position[position] = keys
                yield progress
            for position, keys in keys_by_position.items():
                self._new_segments[position] = np.zeros(len(keys), _MEMBER_DTYPE)
                self._new_segments[position]["key"] = keys
        return np.concatenate(chunks)

    def _update_splits(self, samples: Array, is_whole_label: bool) -> None:
        """Assign a split to the new ones of `samples`, given the samples that they may resemble."""
        ledger = self._ledger
        state = ledger.compute_state()
        rows = ledger.load_entries(samples["key"])
        new_samples = samples[ledger.entries["split"][rows] == UNDECIDED]
        is_unbalanced = needs_rebalancing(state.present_count, state.held_out_count)
        if not (len(new_samples) or is_unbalanced):
            return
        if not is_whole_label:
            if is_unbalanced or len(new_samples) > max(
                state.present_count // _SAMPLES_PER_CHANGE, 1
            ):
                chunks = self._samples.iter_chunks(FIRST_POSITION, None, 5000)
                samples = np.concatenate([chunk for _, chunk in chunks])
                ledger.load_all_entries()
            else:
                samples = self._samples.find_context(new_samples)
        # Copies of a sample count once, both for the split and for privacy.
        samples = samples[_find_first_copies(samples["key"])]
        rows = ledger.load_entries(samples["key"])
        ledger.entries["split"][rows] = assign_splits(
            samples["key"],
            samples["fingerprint"],
            ledger.entries["split"][rows],
            state.present_count,
            state.held_out_count,
        )

    def _update_members(self, is_whole_label: bool) -> None:
        """Copy splits and sharing from the ledger, to every segment in which they may differ."""
        if not is_whole_label:
            changed_entries = self._ledger.get_changed_entries()
            keys = changed_entries["key"][changed_entries["is_present"]]
            segments: dict[Position, Array] = {}
            if len(keys) > self._summary.sample_count // _SEGMENT_SAMPLES + _SEGMENT_SAMPLES:
                segments.update(self._iter_segments(FIRST_POSITION, None))
            else:
                positions = self._samples.find_positions(keys.tolist())
                starts = set(map(self._find_segment, positions)) - self._new_segments.keys()
                for start in starts - self._old_segments.keys():
                    segments.update(islice(self._iter_segments(start, None), 1))
            for position, members in segments.items():
                if position not in self._old_segments:
                    self._old_segments[position] = members
                    self._new_segments[position] = members.copy()
        entries = self._ledger.entries
        sorted_keys = np.ascontiguousarray(entries["key"])
        for members in self._new_segments.values():
            rows = find_rows(sorted_keys, members["key"])
            loaded_entries = entries[rows[rows >= 0]]
            members["held_out"][rows >= 0] = loaded_entries["split"] == HELD_OUT
            members["shared"][rows >= 0] = loaded_entries["offered"] != NOT_OFFERED

    def _get_changed_segments(self) -> dict[Position, Array]:
        no_members = np.zeros(0, _MEMBER_DTYPE)
        segments = dict.fromkeys(self._old_segments, no_members) | self._new_segments
        return {
            position: members
            for position, members in segments.items()
            if members.tobytes() != self._old_segments.get(position, no_members).tobytes()
        }

    def _build_summary(self, sharing: SharingStatus) -> ViewSummary:
        old_totals = _compute_totals(_concatenate_members(self._old_segments))
        new_totals = _compute_totals(_concatenate_members(self._new_segments))
        sample_count, key_digest, split_digest = (
            (total + new - old) % 2**64
            for total, new, old in zip(self._summary[:3], new_totals, old_totals, strict=True)
        )
        state = self._ledger.compute_state()
        return ViewSummary(
            sample_count, key_digest, split_digest, state.present_count, sharing, state.revision
        )


def _concatenate_members(segments: dict[Position, Array]) -> Array:
    content = b"".join(members.tobytes() for members in segments.values())
    return np.frombuffer(content, _MEMBER_DTYPE)


def _compute_totals(members: Array) -> tuple[int, int, int]:
    keys, splits = members["key"], np.where(members["held_out"], HELD_OUT, TRAIN)
    return len(keys), sum_keys(keys), compute_view_digest(keys, splits)


def _find_following_keys(keys: Array, removed_keys: Array) -> Array:
    """Return the `keys` after the last removed one, which are the likeliest to be removed next."""
    removed_rows = np.flatnonzero(np.isin(keys, removed_keys))
    start = removed_rows[-1] + 1 if len(removed_rows) else len(keys)
    return keys[start : start + _PREFERRED_SAMPLES]
