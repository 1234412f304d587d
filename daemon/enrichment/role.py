"""The enrichment client role: when to enrich, and how the result reaches the learner.

Enrichment runs in the background, so a slow or unreachable server never delays learning. The
learner's loop only receives one finished summary, and the reason to keep its trunk frozen.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from opl.daemon.api_types import ContextReport, Enrichment
from opl.daemon.config.roles import (
    ENRICHMENT_CREDENTIAL_FILENAME,
    MIN_CONTEXT_SAMPLES_PER_LABEL,
    EnrichmentSettings,
)
from opl.daemon.enrichment.client import (
    DrawTraffic,
    EnrichmentClient,
    ServerAccess,
    TrunkWithheldError,
)
from opl.daemon.enrichment.jobs import ContextStatus, EnrichmentStep
from opl.daemon.enrichment.spec import ENRICHMENT_HOLDER_ID
from opl.daemon.role import (
    DatasetView,
    LearnerView,
    ResourceView,
    Role,
    RoleContext,
    RoleStatus,
    RoleStoppedError,
)
from opl.daemon.runtime.backoff import Backoff
from opl.daemon.runtime.concurrency import ChangeNotifier, wait_up_to
from opl.daemon.storage.database import DatabaseDamagedError
from opl.daemon.storage.node_store import NodeStore
from opl.protocol.errors import InvalidInputError, OplError, UnavailableError, format_error
from opl.trainers.core.summary import Summary
from opl.trainers.strategies.auto import UpdateTask
from opl.trainers.strategies.interface import StoredModel, SummarySource
from opl.trainers.strategies.promotion import ModelPromoter

_logger = logging.getLogger("opl")

_INITIAL_RETRY_SECONDS = 5.0
_MAX_RETRY_SECONDS = 900.0
_MAX_OUTAGE_SECONDS = 900.0  # for which the initial trunk stays frozen while enrichment fails
_LEARNER_TIMEOUT_SECONDS = 120.0  # for which a user's request waits for the learner's loop


class _EnrichmentInputs(NamedTuple):
    """What an enrichment depends on. A field is "" while the node lacks a model or data."""

    trunk_digest: str = ""
    data_version: str = ""


class _SummaryUpdate(NamedTuple):
    trunk_digest: str
    entry: tuple[SummarySource, Summary] | None  # None deletes the stored summary


def create_role(context: RoleContext) -> "EnrichmentClientRole":
    settings = context.settings.enrichment
    server = ServerAccess(
        settings.server,
        settings.credential or context.directory.path / ENRICHMENT_CREDENTIAL_FILENAME,
        context.credentials.fleet,
        context.sessions.add_bytes_moved,
    )
    client = EnrichmentClient(
        context.settings,
        server,
        context.store.blob_store,
        context.worker,
        context.resources,
        context.dataset,
    )
    return EnrichmentClientRole(
        settings, client, context.store, context.learner, context.resources, context.dataset
    )


class EnrichmentClientRole(Role):
    """Enriches `quiet_seconds` after the trunk or the data has changed, and on request."""

    def __init__(
        self,
        settings: EnrichmentSettings,
        client: EnrichmentClient,
        store: NodeStore,
        learner: LearnerView,
        resources: ResourceView,
        dataset: DatasetView,
    ) -> None:
        self._settings = settings
        self._client = client
        self._store = store
        self._learner = learner
        self._resources = resources
        self._dataset = dataset

        self._changed = ChangeNotifier(dataset.changed)  # also fired for a new trunk or request
        self._scheduled_inputs = _EnrichmentInputs()
        self._due_at: float | None = None
        self._requests: list[asyncio.Future[Enrichment]] = []
        self._is_enriching = False
        self._is_stopped = False

        self._backoff = Backoff(_INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS)
        self._failing_since: float | None = None
        self._error_message = ""

        self._base_model: StoredModel | None = None  # as of the learner's last iteration
        self._missing_labels: frozenset[str] = frozenset()  # that the pool lacks
        self._pending_update: _SummaryUpdate | None = None  # a later one replaces it
        self._learner_synced = asyncio.Event()  # set once it has checked a head with the update

    async def run(self) -> None:
        try:
            while True:
                change_event = self._changed.get_next_event()
                delay_seconds = self._update_schedule()
                is_due = delay_seconds is not None and delay_seconds <= 0
                if self._base_model and (self._requests or is_due):
                    await self._attempt_enrichment(self._base_model)
                else:
                    await wait_up_to(change_event.wait(), delay_seconds)
        finally:
            self._is_stopped = True
            self._learner_synced.set()  # releases the requests that wait for a model
            error = UnavailableError("the node stopped or reloaded during enrichment; try again")
            self._answer_requests(list(self._requests), error)

    def get_status(self) -> RoleStatus:
        is_scheduled = self._due_at is not None and not self._error_message
        has_new_inputs = self._scheduled_inputs != self._get_inputs()
        is_busy = self._is_enriching or is_scheduled or has_new_inputs
        return RoleStatus(notice=self._error_message, is_busy=is_busy)

    def get_update_tasks(self) -> Sequence[UpdateTask]:
        return (self,)

    async def request_enrichment(self) -> Enrichment:
        """Enrich the latest samples at once, whether or not they are new and scarce."""
        await self._learner.require_updatable("enrichment")
        if self._dataset.is_ready and not self._dataset.inventory.labels:
            raise InvalidInputError(
                "the node has no samples of its own to match: data.path holds 0 labels"
            )
        if self._base_model is None:
            await wait_up_to(self._learner_synced.wait(), _LEARNER_TIMEOUT_SECONDS)
        if self._is_stopped:
            raise RoleStoppedError
        if self._base_model is None:
            raise UnavailableError(f"the node has no model yet: {self._learner.context.activity}")
        request: asyncio.Future[Enrichment] = asyncio.get_running_loop().create_future()
        self._requests.append(request)
        self._changed.notify_all()
        return await request

    async def run_if_due(self, promoter: ModelPromoter) -> bool:
        """Record the learner's model, freeze or release its trunk, and store a pending summary."""
        previous_model = self._base_model
        self._base_model = model = promoter.base_model
        if previous_model is None or previous_model.trunk != model.trunk:
            self._changed.notify_all()
        promoter.freeze_reason = await self._get_freeze_reason(model)
        update, self._pending_update = self._pending_update, None
        if update and update.trunk_digest == model.trunk:
            await promoter.set_summary(ENRICHMENT_HOLDER_ID, update.entry)
            return True
        self._learner_synced.set()
        return False

    def _get_inputs(self) -> _EnrichmentInputs:
        trunk_digest = self._base_model.trunk if self._base_model else ""
        inventory = self._dataset.inventory
        return _EnrichmentInputs(trunk_digest, inventory.version if inventory.labels else "")

    def _update_schedule(self) -> float | None:
        """Restart the quiet period if the inputs changed. Return the seconds until it ends."""
        now = time.monotonic()
        inputs = self._get_inputs()
        if inputs != self._scheduled_inputs:
            self._scheduled_inputs = inputs
            self._due_at = now + self._settings.quiet_seconds if all(inputs) else None
        return None if self._due_at is None else self._due_at - now

    async def _attempt_enrichment(self, model: StoredModel) -> None:
        requests = list(self._requests)  # a later request gets an attempt of its own
        self._is_enriching = True
        self._due_at = None
        try:
            report = await self._enrich_contexts(model, is_forced=bool(requests))
        except DatabaseDamagedError:
            raise
        except Exception as error:
            self._answer_requests(requests, error)
            await self._record_failure(error)
        else:
            self._answer_requests(requests, report)
            self._error_message = ""
            self._failing_since = None
            self._backoff.reset()
        finally:
            self._is_enriching = False

    def _answer_requests(
        self, requests: list[asyncio.Future[Enrichment]], outcome: Enrichment | Exception
    ) -> None:
        for request in requests:
            self._requests.remove(request)
            if request.cancelled():
                continue
            if isinstance(outcome, Exception):
                request.set_exception(outcome)
            else:
                request.set_result(outcome)

    async def _record_failure(self, error: Exception) -> None:
        """Report `error`, and schedule a retry if one can succeed."""
        if not isinstance(error, OplError | OSError):
            _logger.error("enrichment failed", exc_info=error)
        if not isinstance(error, TrunkWithheldError):
            now = time.monotonic()
            self._due_at = now + self._backoff.record_failure()
            if self._failing_since is None and not self._resources.get_refusal():
                self._failing_since = now
            self._learner.request_iteration()  # the outage may release the trunk for training
        message = f"cannot enrich: {format_error(error)}"
        if message != self._error_message:
            self._error_message = message
            await asyncio.to_thread(self._store.record_event, "problem", message)

    async def _enrich_contexts(self, model: StoredModel, *, is_forced: bool) -> Enrichment:
        previously_served = await asyncio.to_thread(self._store.get_served_model)
        step, traffic = await self._client.draw_samples(model, is_forced=is_forced)
        for context in step.contexts:
            if context.number in traffic:
                sent_bytes, received_bytes = traffic[context.number]
                detail = (
                    f"context {context.number}: {', '.join(context.drawn_labels)}; "
                    f"{sent_bytes} bytes up, {received_bytes} down"
                )
                await asyncio.to_thread(self._store.record_event, "enriched", detail)
        await self._publish_outcome(model, step)
        if is_forced:
            await wait_up_to(self._learner_synced.wait(), _LEARNER_TIMEOUT_SECONDS)
        return Enrichment(
            contexts=[
                _build_context_report(context, traffic.get(context.number, DrawTraffic()))
                for context in step.contexts
            ],
            lacking=sorted(step.missing_labels),
            promoted=await asyncio.to_thread(self._store.get_served_model) != previously_served,
        )

    async def _publish_outcome(self, model: StoredModel, step: EnrichmentStep) -> None:
        """Wake the learner if the draws differ from its summary, or the missing labels changed."""
        stored_source = await self._get_stored_source(model)
        update = None
        if step.draws_version != (stored_source.version if stored_source else ""):
            entry = None
            if step.draws_version:
                summary = await self._client.summarise_draws(model)
                source = SummarySource(step.draws_version, summary.counts, summary.magnitude)
                entry = source, summary
            update = _SummaryUpdate(model.trunk, entry)
        if update or step.missing_labels != self._missing_labels:
            self._pending_update = update
            self._missing_labels = step.missing_labels
            self._learner_synced.clear()
            self._learner.request_iteration()

    async def _get_stored_source(self, model: StoredModel) -> SummarySource | None:
        sources = await asyncio.to_thread(self._store.get_summary_sources, model.trunk)
        return sources.get(ENRICHMENT_HOLDER_ID)

    async def _get_freeze_reason(self, model: StoredModel) -> str:
        """Return why the trunk must not be trained, or "". Drawn samples belong to one trunk."""
        own_counts = self._dataset.inventory.labels
        total_counts = Counter[str]()
        for holder in self._learner.context.get_holders():
            total_counts.update(holder.labels)
        scarce_labels = [
            label
            for label in self._client.get_shared_labels()
            if own_counts[label] >= MIN_CONTEXT_SAMPLES_PER_LABEL
            and total_counts[label] <= self._settings.scarce
            and label not in self._missing_labels
        ]
        if scarce_labels and not self._should_wait_for_server():
            source = await self._get_stored_source(model)
            scarce_labels = [label for label in scarce_labels if source and label in source.labels]
        if scarce_labels and self._client.may_send_trunk(model):
            return f"{scarce_labels[0]} has few samples, so the trunk is frozen for enrichment"
        return ""

    def _should_wait_for_server(self) -> bool:
        """Wait through a short outage only if the trunk could not be sent after training."""
        if self._failing_since is None:
            return True
        outage_seconds = time.monotonic() - self._failing_since
        return outage_seconds < _MAX_OUTAGE_SECONDS and not self._settings.send_trained_trunk


def _build_context_report(context: ContextStatus, traffic: DrawTraffic) -> ContextReport:
    return ContextReport(
        number=context.number,
        labels=context.counts,
        state="enriched" if context.drawn_labels else context.state,
        enriched=list(context.drawn_labels),
        sent=traffic.sent_bytes,
        received=traffic.received_bytes,
    )
