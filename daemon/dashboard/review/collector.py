"""Fills the review queue from the sources' observations, within its quotas."""

import asyncio
import logging
import math
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from cachetools import LRUCache

from opl.daemon.dashboard.review.store import (
    QueuedSample,
    QueueStore,
    SampleOrigin,
    WriteBudget,
    compute_sample_id,
    encode_file,
    round_to_blocks,
)
from opl.daemon.monitors.capture_hub import Observation
from opl.daemon.runtime.concurrency import await_to_completion
from opl.protocol.errors import OplError, format_error
from opl.protocol.limits import MEBIBYTE
from opl.trainers.core.serialization import unpack_head
from opl.trainers.review.queue import (
    ReviewCandidate,
    ReviewGroup,
    ReviewQueue,
    normalise_features,
)

if TYPE_CHECKING:
    from opl.daemon.app.service import NodeService

_logger = logging.getLogger("opl")

_ResultT = TypeVar("_ResultT")

MAX_QUEUED_SAMPLES = 1000

_OBSERVATION_INTERVAL_SECONDS = 0.4  # for each source
_ERROR_PAUSE_SECONDS = 10.0
_MAX_BATCH_COUNT = 4


class ReviewBatch(NamedTuple):
    """The groups of one page. They and their suggestions stay the same while a person works."""

    id: str
    groups: list[ReviewGroup]
    admitted_count: int  # the collector's, when the batch was created


class QueueCollector:
    """Owns the queue and its files. Each operation runs in a thread, one at a time."""

    def __init__(self, service: "NodeService", write_budget: WriteBudget | None = None) -> None:
        self.error_message = ""
        self.admitted_count = 0  # since the daemon started
        self.batches = LRUCache[str, ReviewBatch](_MAX_BATCH_COUNT)  # by ID
        self._service = service
        self._queue = ReviewQueue()
        self._store = QueueStore(service.directory.queue_path)
        self._write_budget = write_budget or WriteBudget()
        self._lock = asyncio.Lock()
        self._is_loaded = False
        self._scoring_model_id = ""
        self._last_size_bytes = 1  # of a file, as an estimate of the next one's
        self._latest_observations: dict[str, Observation] = {}  # by source
        self._has_observations = asyncio.Event()

    @property
    def queued_count(self) -> int:
        return len(self._store.queued)

    @property
    def quota_bytes(self) -> int:
        return self._service.settings.dashboard.queue_mb * MEBIBYTE

    def get_sample(self, sample_id: str) -> QueuedSample | None:
        return self._store.queued.get(sample_id)

    async def run(self) -> None:
        observers = self._service.capture.observers
        observers.add(self._record_observation)
        try:
            while True:
                await self._has_observations.wait()
                self._has_observations.clear()
                try:
                    for source in list(self._latest_observations):
                        await self.offer_observation(self._latest_observations.pop(source))
                except Exception as error:  # a fault here must not stop the node
                    if not isinstance(error, OplError | OSError):
                        _logger.error("the review queue failed", exc_info=error)
                    self.error_message = f"New samples cannot be queued: {format_error(error)}"
                    await asyncio.sleep(_ERROR_PAUSE_SECONDS)
                await asyncio.sleep(_OBSERVATION_INTERVAL_SECONDS)
        finally:
            observers.discard(self._record_observation)

    async def offer_observation(self, observation: Observation) -> None:
        """Store the observation's sample, if it is worth it and the quotas allow it."""
        admission = await self._run_locked(lambda: self._evaluate_observation(observation))
        if admission and (sample := await observation.fetch_sample()):
            origin = SampleOrigin(
                kind=observation.kind,
                suffix=sample.suffix,
                box=observation.box,
            )
            await self._run_locked(lambda: self._store_sample(*admission, origin, sample.content))

    async def load_queue(self) -> None:
        if not self._is_loaded:
            await self._run_locked(lambda: None)

    async def create_batch(self) -> ReviewBatch:
        groups = await self._run_locked(self._queue.build_groups)
        batch = ReviewBatch(secrets.token_hex(4), groups, self.admitted_count)
        self.batches[batch.id] = batch
        return batch

    async def list_sample_ids(self) -> list[str]:
        return await self._run_locked(lambda: list(self._store.queued))

    async def read_content(self, sample_id: str) -> bytes | None:
        """Return None if the sample is not queued. A damaged one leaves the queue."""

        def read_or_drop() -> bytes | None:
            if (sample := self.get_sample(sample_id)) is None:
                return None
            if (content := self._store.read_content(sample_id)) is None:
                self._evict_candidates([sample.candidate])
            return content

        return await self._run_locked(read_or_drop)

    async def mark_reviewed(self, labels_by_id: Mapping[str, str | None]) -> None:
        """Take out labelled or discarded samples. Their files stay, for `restore_samples`."""

        def mark_samples() -> None:
            for sample in filter(None, map(self.get_sample, labels_by_id)):
                self._store.mark_reviewed(sample.candidate.id)
                self._queue.mark_reviewed([sample.candidate], labels_by_id[sample.candidate.id])
                # A person who reviews must not have to wait a day for more samples.
                self._write_budget.refund_write(sample.size_bytes)

        await self._run_locked(mark_samples)

    async def restore_samples(self, sample_ids: Iterable[str]) -> None:
        """Put reviewed samples back, unless the quota has needed their space."""

        def mark_samples_queued() -> None:
            for sample_id in sample_ids:
                if sample := self._store.reviewed.get(sample_id):
                    self._store.mark_queued(sample_id)
                    self._queue.add_candidate(sample.candidate)
            self._scoring_model_id = ""

        await self._run_locked(mark_samples_queued)

    async def delete_reviewed(self, sample_ids: Iterable[str]) -> None:
        def delete_samples() -> None:
            for sample_id in self._store.reviewed.keys() & sample_ids:
                self._store.delete_sample(sample_id)

        await self._run_locked(delete_samples)

    def _record_observation(self, observation: Observation) -> None:
        if self._service.settings.dashboard.enabled:
            self._latest_observations[observation.source] = observation
            self._has_observations.set()

    async def _run_locked(self, operation: Callable[[], _ResultT]) -> _ResultT:
        def prepare_and_run() -> _ResultT:
            if not self._is_loaded:
                self._store.load_files()
                for sample in self._store.queued.values():
                    self._queue.add_candidate(sample.candidate)
                self._is_loaded = True
            self._update_predictions()
            self._evict_to_fit(0, math.inf)  # the quota may have been lowered
            return operation()

        async with self._lock:
            self._queue.label_counts = self._count_label_samples()
            return await await_to_completion(asyncio.to_thread(prepare_and_run))

    def _count_label_samples(self) -> dict[str, int]:
        """Return this node's sample counts, and its peers' for the labels that it lacks."""
        node = self._service.node
        peer_counts: Counter[str] = Counter()
        for holder in node.learner_context.get_holders():
            peer_counts.update(holder.labels)
        return {**peer_counts, **node.dataset_monitor.inventory.labels}

    def _update_predictions(self) -> None:
        version = self._service.served_model.version
        if version is None or version.stored.id == self._scoring_model_id:
            return
        model, blob_store = version.stored, self._service.store.blob_store
        self._scoring_model_id = model.id
        with suppress(OplError):  # the earlier predictions stay, and the status has the cause
            content = blob_store.read_manifest(model.id).assemble_part("head", blob_store.read_blob)
            head = unpack_head(content, model.architecture.width)
            settings = self._service.settings
            head = head.with_labels(tuple(filter(settings.learning.is_goal_label, head.labels)))
            self._queue.update_predictions(model.trunk, head, settings.prediction.false_alarm_rate)

    def _evaluate_observation(
        self, observation: Observation
    ) -> tuple[ReviewCandidate, float] | None:
        """Return the observation's candidate, which has no ID yet, and its value."""
        if self._write_budget.get_available_bytes(self.quota_bytes) < self._last_size_bytes:
            return None
        candidate = ReviewCandidate(
            "",
            observation.source,
            observation.time,
            observation.feature_space,
            *normalise_features(observation.features),
            observation.scores,
            is_unknown=bool(observation.prediction and observation.prediction["unknown"]),
        )
        is_admitted, value = self._queue.evaluate_admission(candidate)
        if is_admitted and self._select_evictions(self._last_size_bytes, value) is not None:
            return candidate, value
        return None

    def _store_sample(
        self, candidate: ReviewCandidate, value: float, origin: SampleOrigin, content: bytes
    ) -> None:
        candidate.id = compute_sample_id(content)
        file_content = encode_file(candidate, origin, content)
        size_bytes = round_to_blocks(len(file_content))
        self._last_size_bytes = min(size_bytes, self.quota_bytes // 2) or 1
        is_known = candidate.id in self._store.queued or candidate.id in self._store.reviewed
        if is_known or self._write_budget.get_available_bytes(self.quota_bytes) < size_bytes:
            return
        if self._evict_to_fit(size_bytes, value):
            self._store.write_sample(QueuedSample(candidate, origin, size_bytes), file_content)
            self._write_budget.record_write(size_bytes)
            self._queue.add_candidate(candidate)
            self.admitted_count += 1
            self.error_message = ""

    def _evict_to_fit(self, size_bytes: int, value: float) -> bool:
        """Evict what a new file of `value` may replace, and return whether it then fits."""
        if (evictions := self._select_evictions(size_bytes, value)) is None:
            return False
        self._evict_candidates(evictions)
        excess_bytes = self._store.total_bytes + size_bytes - self.quota_bytes
        for sample_id, sample in list(self._store.reviewed.items()):
            if excess_bytes > 0:
                self._store.delete_sample(sample_id)
                excess_bytes -= sample.size_bytes
        return True

    def _select_evictions(self, size_bytes: int, value: float) -> list[ReviewCandidate] | None:
        """Return None if a file of `size_bytes` would not fit. With 0, there is no new file."""
        queued = self._store.queued
        excess_count = len(queued) + bool(size_bytes) - MAX_QUEUED_SAMPLES
        excess_bytes = sum(s.size_bytes for s in queued.values()) + size_bytes - self.quota_bytes
        evictions: list[ReviewCandidate] = []
        if excess_count <= 0 and excess_bytes <= 0:
            return evictions
        for candidate in self._queue.list_replaceable(value, time.time()):
            evictions.append(candidate)
            excess_bytes -= queued[candidate.id].size_bytes
            if len(evictions) >= excess_count and excess_bytes <= 0:
                return evictions
        return None

    def _evict_candidates(self, candidates: list[ReviewCandidate]) -> None:
        for candidate in candidates:
            self._store.delete_sample(candidate.id)
            self._queue.remove_candidates([candidate])
