"""Dividing a label's samples between the training split and the held-out split.

Near-duplicates stay in one split. They are recognised by a 64-bit fingerprint: similar images have
fingerprints that differ in few bits, and overlapping windows have equal fingerprints.
"""

from functools import cache
from hashlib import shake_128

import numpy as np

from opl.protocol.limits import MIN_SHARED_SAMPLES
from opl.trainers.core.model import Array
from opl.trainers.data.hashing import hash_to_int64

# A sample's split, as the ledger stores it.
UNDECIDED = 0
TRAIN = 1
HELD_OUT = 2

THUMBNAIL_SIZE = 16  # pixels per side

_HELD_OUT_FRACTION = 0.1
LARGE_LABEL_SAMPLES = 40  # a label of at least this size always has held-out samples
_SUBGROUP_SAMPLES = 10

# Hamming distances between near-duplicates. Frames of a burst are adjacent, and may differ more.
_MAX_ADJACENT_DISTANCE_BITS = 8
_MAX_DISTANCE_BITS = 2
_BIT_COUNTS = np.array([byte.bit_count() for byte in range(256)], np.uint8)

_MATCH_STEPS = 4  # steps that must be equal; a single step repeats by chance in coarse sensors
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # any large odd number


def needs_rebalancing(sample_count: int, held_out_count: int) -> bool:
    """Return whether removals have left one split of a label almost empty."""
    if not held_out_count:
        return sample_count >= LARGE_LABEL_SAMPLES
    return sample_count - held_out_count < min(held_out_count, MIN_SHARED_SAMPLES)


def assign_splits(
    keys: Array, fingerprints: Array, assignments: Array, sample_count: int, held_out_count: int
) -> Array:
    """Return `assignments` with no `UNDECIDED` value. Samples are distinct and in file order.

    The counts are of the whole label. The arrays may be a part of it that includes the neighbours
    of each new sample, unless it `needs_rebalancing`, the only case in which a split changes.
    """
    if held_out_count and needs_rebalancing(sample_count, held_out_count):
        assignments = np.where(assignments == HELD_OUT, UNDECIDED, assignments)
        held_out_count = 0
    is_new = assignments == UNDECIDED
    has_fingerprints = not np.array_equal(keys, fingerprints)  # a key stands for a missing one
    groups = _group_near_duplicates(fingerprints) if has_fingerprints else np.arange(len(keys))
    groups, assignments = _divide_dominant_group(groups, assignments)

    # A new sample joins the majority split of its group.
    held_out_counts = np.bincount(groups, assignments == HELD_OUT)
    train_counts = np.bincount(groups, assignments == TRAIN)
    group_splits = np.where(held_out_counts > train_counts, HELD_OUT, TRAIN)
    assignments = np.where(assignments == UNDECIDED, group_splits[groups], assignments)

    new_held_out_count = int(np.count_nonzero(is_new & (assignments == HELD_OUT)))
    selected_groups = _select_held_out_groups(
        keys,
        groups,
        is_new_group=held_out_counts + train_counts == 0,
        sample_count=sample_count,
        held_out_count=held_out_count + new_held_out_count,
        new_train_count=int(np.count_nonzero(is_new)) - new_held_out_count,
    )
    return np.where(np.isin(groups, selected_groups), HELD_OUT, assignments)


def _select_held_out_groups(
    keys: Array,
    groups: Array,
    is_new_group: Array,
    sample_count: int,
    held_out_count: int,
    new_train_count: int,
) -> list[int]:
    """Return the groups to hold out in addition to `held_out_count` samples."""
    missing_count = round(sample_count * _HELD_OUT_FRACTION) - held_out_count
    available_count = sample_count - held_out_count - MIN_SHARED_SAMPLES
    if new_train_count >= MIN_SHARED_SAMPLES and missing_count <= max(held_out_count, 3):
        # The held-out split can catch up later, so leave a batch that can be shared at once.
        available_count = new_train_count - MIN_SHARED_SAMPLES
    sizes = np.bincount(groups)
    # A group's first key is a hash, so this order is random but equal on every run.
    order = np.argsort(keys[np.unique(groups, return_index=True)[1]])
    new_groups = order[is_new_group[order]]
    selected_groups = []
    for group, size in zip(new_groups.tolist(), sizes[new_groups].tolist(), strict=True):
        if missing_count <= 0:
            break
        if size <= min(2 * missing_count, available_count):
            selected_groups.append(group)
            missing_count -= size
            available_count -= size
    if not held_out_count and not selected_groups and sample_count >= LARGE_LABEL_SAMPLES:
        has_small_new_group = len(new_groups) and sizes[new_groups].min() <= len(keys) // 2
        candidates = new_groups if has_small_new_group else order
        selected_groups.append(candidates[np.argmin(sizes[candidates])])
    return selected_groups


def _divide_dominant_group(groups: Array, assignments: Array) -> tuple[Array, Array]:
    """Divide a group that is nearly all of a large label into runs, and renumber the groups.

    Such a group is the scene of a fixed camera and not a burst, and cannot be held out whole. In
    the returned `assignments`, new samples complete a held-out run that directly precedes them.
    """
    rows = np.flatnonzero(groups == np.bincount(groups).argmax())
    if len(groups) >= LARGE_LABEL_SAMPLES and len(rows) > len(groups) * (1 - _HELD_OUT_FRACTION):
        is_new = assignments[rows] == UNDECIDED
        preceding_splits = assignments[rows[: is_new.argmax()]][::-1][:_SUBGROUP_SAMPLES]
        if run_length := int(np.cumprod(preceding_splits == HELD_OUT).sum()):
            assignments = assignments.copy()
            assignments[rows[is_new][: _SUBGROUP_SAMPLES - run_length]] = HELD_OUT
            is_new = assignments[rows] == UNDECIDED
        for part, run_rows in enumerate((rows[~is_new], rows[is_new]), 1):
            groups[run_rows] = part * len(groups) + np.arange(len(run_rows)) // _SUBGROUP_SAMPLES
    return np.unique(groups, return_inverse=True)[1], assignments


def _group_near_duplicates(fingerprints: Array) -> Array:
    """Return a group number for each of `fingerprints`, which are in file order."""
    fingerprints = np.ascontiguousarray(fingerprints).view(np.uint64)
    file_order = np.arange(len(fingerprints))
    pairs = [_find_similar_pairs(fingerprints, file_order, _MAX_ADJACENT_DISTANCE_BITS)]
    # Fingerprints that differ in two bits sort close together under some rotation.
    for shift in (1, 17, 33, 49):
        rotated = fingerprints << np.uint64(shift) | fingerprints >> np.uint64(64 - shift)
        pairs.append(_find_similar_pairs(fingerprints, np.argsort(rotated), _MAX_DISTANCE_BITS))
    return _find_connected_components(len(fingerprints), np.concatenate(pairs, axis=1))


def _find_similar_pairs(fingerprints: Array, order: Array, max_distance_bits: int) -> Array:
    """Return the index pairs (2, n) that are adjacent in `order` and have similar fingerprints."""
    differences = (fingerprints[order[1:]] ^ fingerprints[order[:-1]]).view(np.uint8)
    distances = _BIT_COUNTS[differences].reshape(-1, 8).sum(axis=1, dtype=np.uint8)
    is_similar = distances <= max_distance_bits
    return np.stack([order[:-1][is_similar], order[1:][is_similar]])


def _find_connected_components(vertex_count: int, edges: Array) -> Array:
    """Return for each vertex the lowest vertex that `edges` (2, n) connect it to."""
    roots = np.arange(vertex_count)
    while True:
        low_roots, high_roots = np.sort(roots[edges], axis=0)
        if np.array_equal(low_roots, high_roots):
            return roots
        np.minimum.at(roots, high_roots, low_roots)
        while not np.array_equal(parents := roots[roots], roots):
            roots = parents


def compute_image_fingerprint(pixels: Array) -> int:
    """Return on which side of 64 fixed hyperplanes a thumbnail of `pixels` lies.

    Exposure and noise change few of the bits.
    """
    rows, columns = (
        np.arange(THUMBNAIL_SIZE) * length // THUMBNAIL_SIZE for length in pixels.shape[:2]
    )
    channel = min(1, pixels[0, 0].size - 1)  # green, if the image has colour
    grey = pixels.reshape(*pixels.shape[:2], -1)[:, :, channel]
    thumbnail = grey[rows[:, None], columns].astype(np.float32).ravel()
    bits = _get_hyperplanes() @ (thumbnail - thumbnail.sum() / thumbnail.size) > 0
    return int.from_bytes(np.packbits(bits).tobytes(), "little", signed=True)


@cache
def _get_hyperplanes() -> Array:
    # From a hash and not from numpy's generator, whose stream may change between releases.
    noise = shake_128(b"opl looks").digest(64 * THUMBNAIL_SIZE**2)
    return np.frombuffer(noise, np.uint8).reshape(64, -1).astype(np.float32) - 127.5


class WindowOverlapDetector:
    """Finds the overlapping windows of a series that is stored as windows, in any order.

    Two windows overlap if the first steps of one occur in the other. Pass all windows to
    `record_starts`, then all again to `record_steps`, in chunks.
    """

    def __init__(self) -> None:
        self._start_hash_chunks = [np.zeros(0, np.uint64)]
        self._pairs = [np.zeros((2, 0), np.int64)]
        self._sorted_start_hashes: Array = np.zeros(0, np.uint64)
        self._start_windows: Array = np.zeros(0, np.int64)  # the first window with each hash
        self._window_count = 0

    def record_starts(self, windows: Array) -> None:
        self._start_hash_chunks.append(_hash_step_sequences(windows[:, :_MATCH_STEPS])[:, 0])

    def record_steps(self, windows: Array) -> None:
        if not self._window_count:
            self._sorted_start_hashes, self._start_windows = np.unique(
                np.concatenate(self._start_hash_chunks), return_index=True
            )
        start_hashes = self._sorted_start_hashes
        hashes = _hash_step_sequences(windows)
        indices = np.searchsorted(start_hashes, hashes).clip(max=len(start_hashes) - 1)
        rows, steps = np.nonzero((start_hashes[indices] == hashes) & (hashes != 0))
        pairs = np.stack([rows + self._window_count, self._start_windows[indices[rows, steps]]])
        self._pairs.append(np.unique(pairs, axis=1))
        self._window_count += len(windows)

    def compute_fingerprints(self) -> Array:
        """Return a fingerprint for each window, which is equal for windows that overlap."""
        roots = _find_connected_components(self._window_count, np.concatenate(self._pairs, axis=1))
        start_hashes = np.concatenate(self._start_hash_chunks)
        return np.fromiter(
            (hash_to_int64(b"%d %d" % (root, start_hashes[root])) for root in roots), np.int64
        )


def _hash_step_sequences(windows: Array) -> Array:
    """Return (windows, steps) hashes of `_MATCH_STEPS` consecutive steps, or 0 if all are equal."""
    with np.errstate(over="ignore", invalid="ignore"):
        bits = windows.astype(np.float32).reshape(*windows.shape[:2], -1).view(np.uint32)
    step_hashes = bits.astype(np.uint64) @ np.cumprod(np.full(bits.shape[2], _HASH_MULTIPLIER))
    step_hashes ^= step_hashes >> np.uint64(32)
    length = min(_MATCH_STEPS, step_hashes.shape[1])
    sequences = np.lib.stride_tricks.sliding_window_view(step_hashes, length, axis=1)
    hashes = sequences @ np.cumprod(np.full(length, _HASH_MULTIPLIER))
    return np.where((sequences == sequences[..., :1]).all(axis=2), np.uint64(0), hashes)
