"""The review queue's samples on disk: one file for each, written once and never synchronised.

A file holds a line of JSON, the features and the sample. A power failure may damage the newest
files, which are then dropped.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from pydantic import Field

from opl.protocol.base_models import FrozenModel
from opl.protocol.schema import Box, DataKind
from opl.trainers.core.atomic_io import OWNER_ONLY_MODE, write_atomically
from opl.trainers.data.hashing import hash_to_int64
from opl.trainers.data.sample_lookup import format_sample_id
from opl.trainers.review.queue import ReviewCandidate

_QUEUED_SUFFIX = ".queued"
_REVIEWED_SUFFIX = ".reviewed"  # kept for an undo
_BLOCK_BYTES = 4096
_MAX_HEADER_BYTES = 16_384
_SECONDS_PER_DAY = 86_400


class SampleOrigin(FrozenModel):
    """What a page needs to show a sample that has no label yet."""

    kind: DataKind
    suffix: str
    box: Box | None


class _FileHeader(FrozenModel):
    origin: SampleOrigin
    source: str
    time: float
    feature_space: str
    width: int = Field(ge=1)
    norm: float
    scores: dict[str, float]
    is_unknown: bool
    queue_novelty: float


@dataclass(frozen=True)
class QueuedSample:
    candidate: ReviewCandidate
    origin: SampleOrigin
    size_bytes: int  # on disk


def compute_sample_id(content: bytes) -> str:
    """Return the ID that `content` has in the queue, and among the node's samples."""
    return format_sample_id(hash_to_int64(content))


def encode_file(candidate: ReviewCandidate, origin: SampleOrigin, content: bytes) -> bytes:
    header = _FileHeader(
        origin=origin,
        source=candidate.source,
        time=candidate.time,
        feature_space=candidate.feature_space,
        width=len(candidate.direction),
        norm=candidate.norm,
        scores=dict(candidate.scores),
        is_unknown=candidate.is_unknown,
        queue_novelty=candidate.queue_novelty,
    )
    direction = candidate.direction.astype(np.float16).tobytes()
    return header.model_dump_json().encode() + b"\n" + direction + content


def round_to_blocks(size_bytes: int) -> int:
    return -(-size_bytes // _BLOCK_BYTES) * _BLOCK_BYTES


class WriteBudget:
    """Limits writes to one quota a day, and to one quota at once."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._used_bytes = 0.0
        self._updated_at = clock()

    def get_available_bytes(self, quota_bytes: int) -> float:
        now = self._clock()
        refill_bytes = quota_bytes * (now - self._updated_at) / _SECONDS_PER_DAY
        self._used_bytes = max(0.0, self._used_bytes - refill_bytes)
        self._updated_at = now
        return quota_bytes - self._used_bytes

    def record_write(self, size_bytes: int) -> None:
        self._used_bytes += size_bytes

    def refund_write(self, size_bytes: int) -> None:
        self._used_bytes = max(0.0, self._used_bytes - size_bytes)


class QueueStore:
    """The files in `directory`. All methods block."""

    def __init__(self, directory: Path) -> None:
        self.queued: dict[str, QueuedSample] = {}
        self.reviewed: dict[str, QueuedSample] = {}  # oldest first
        self._directory = directory

    @property
    def total_bytes(self) -> int:
        return sum(s.size_bytes for s in (*self.queued.values(), *self.reviewed.values()))

    def load_files(self) -> None:
        """Read the queued samples' headers, and delete every other file."""
        for path in self._directory.glob("*"):
            try:
                if path.suffix != _QUEUED_SUFFIX:
                    raise ValueError(f"{path} is not queued")
                with path.open("rb") as file:
                    candidate, origin = _read_header(path.stem, file)
                size_bytes = round_to_blocks(path.stat().st_size)
                self.queued[path.stem] = QueuedSample(candidate, origin, size_bytes)
            except ValueError:
                path.unlink()

    def write_sample(self, sample: QueuedSample, file_content: bytes) -> None:
        self._directory.mkdir(0o700, exist_ok=True)
        path = self._get_path(sample.candidate.id, _QUEUED_SUFFIX)
        write_atomically(path, file_content, mode=OWNER_ONLY_MODE, sync=False)
        self.queued[sample.candidate.id] = sample

    def read_content(self, sample_id: str) -> bytes | None:
        """Return None if the queued sample's file is missing or damaged."""
        with (
            suppress(FileNotFoundError, ValueError),
            self._get_path(sample_id, _QUEUED_SUFFIX).open("rb") as file,
        ):
            _read_header(sample_id, file)
            content = file.read()
            return content if compute_sample_id(content) == sample_id else None
        return None

    def mark_reviewed(self, sample_id: str) -> None:
        self._rename_file(sample_id, _QUEUED_SUFFIX, _REVIEWED_SUFFIX)
        self.reviewed[sample_id] = self.queued.pop(sample_id)

    def mark_queued(self, sample_id: str) -> None:
        self._rename_file(sample_id, _REVIEWED_SUFFIX, _QUEUED_SUFFIX)
        self.queued[sample_id] = self.reviewed.pop(sample_id)

    def delete_sample(self, sample_id: str) -> None:
        for samples, suffix in ((self.queued, _QUEUED_SUFFIX), (self.reviewed, _REVIEWED_SUFFIX)):
            if sample_id in samples:
                self._get_path(sample_id, suffix).unlink(missing_ok=True)
                del samples[sample_id]

    def _rename_file(self, sample_id: str, suffix: str, new_suffix: str) -> None:
        with suppress(FileNotFoundError):  # `read_content` reports it
            self._get_path(sample_id, suffix).replace(self._get_path(sample_id, new_suffix))

    def _get_path(self, sample_id: str, suffix: str) -> Path:
        return self._directory / f"{sample_id}{suffix}"


def _read_header(sample_id: str, file: BinaryIO) -> tuple[ReviewCandidate, SampleOrigin]:
    """Read up to the sample's content, or raise `ValueError`."""
    header = _FileHeader.model_validate_json(file.readline(_MAX_HEADER_BYTES))
    direction = np.frombuffer(file.read(2 * header.width), np.float16, header.width)
    if not np.isfinite(direction).all():
        raise ValueError(f"the features of queued sample {sample_id} are not finite")
    candidate = ReviewCandidate(
        sample_id,
        header.source,
        header.time,
        header.feature_space,
        direction.astype(np.float32),
        header.norm,
        header.scores,
        header.is_unknown,
        header.queue_novelty,
    )
    return candidate, header.origin
