"""One enrichment of a client: alternate between its worker and the server until all is drawn."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from opl.daemon.config.settings import Settings
from opl.daemon.enrichment import jobs
from opl.daemon.enrichment.connection import EnrichmentConnection
from opl.daemon.enrichment.credentials import create_client_tls_context
from opl.daemon.role import DatasetView, ResourceView
from opl.daemon.storage.blob_store import BlobStore
from opl.daemon.worker.client import WorkerClient
from opl.daemon.worker.jobs import ResultT
from opl.protocol.errors import InvalidInputError, UnavailableError
from opl.protocol.identity import FleetParameters
from opl.trainers.core.summary import Summary
from opl.trainers.strategies.interface import StoredModel

_MAX_DIRECTORY_FETCHES = 3  # in one enrichment; a pool that changes faster is tried again later


class TrunkWithheldError(InvalidInputError):
    """The server needs a trunk that the settings do not allow to be sent."""

    def __init__(self) -> None:
        super().__init__(
            "the served trunk has been trained on the fleet's data, so it is not sent; "
            "set enrichment.send_trained_trunk=true to allow that"
        )


class DrawTraffic(NamedTuple):
    sent_bytes: int = 0
    received_bytes: int = 0


@dataclass(frozen=True)
class ServerAccess:
    """All that is needed to connect to the server."""

    address: str
    credential_path: Path
    own_fleet: FleetParameters
    on_transfer: Callable[[int], None]

    async def open_connection(self) -> EnrichmentConnection:
        tls_context = await asyncio.to_thread(
            create_client_tls_context, self.credential_path, self.own_fleet
        )
        return EnrichmentConnection(self.address, tls_context, self.on_transfer)


class EnrichmentClient:
    """Decides what the server may be told, and draws samples into the context store."""

    def __init__(
        self,
        settings: Settings,
        server: ServerAccess,
        blob_store: BlobStore,
        worker: WorkerClient,
        resources: ResourceView,
        dataset: DatasetView,
    ) -> None:
        self._settings = settings
        self._server = server
        self._blob_store = blob_store
        self._worker = worker
        self._resources = resources
        self._dataset = dataset

    def get_shared_labels(self) -> tuple[str, ...]:
        """Return the goal's labels that `data.share` allows. A request reveals its labels."""
        allowed_labels = self._settings.data.share
        return tuple(
            label
            for label in self._dataset.inventory.labels
            if self._settings.learning.is_goal_label(label)
            and (allowed_labels is None or label in allowed_labels)
        )

    def may_send_trunk(self, model: StoredModel) -> bool:
        return model.trunk == model.origin or self._settings.enrichment.send_trained_trunk

    async def draw_samples(
        self, model: StoredModel, *, is_forced: bool
    ) -> tuple[jobs.EnrichmentStep, dict[int, DrawTraffic]]:
        """Create contexts, and draw for those that are new and scarce.

        If `is_forced`, draw for the latest contexts in any case. Return the final step, and the
        traffic of each draw by context number.
        """
        await self._create_contexts(model, is_forced)
        traffic: dict[int, DrawTraffic] = {}
        step, request = await self._plan_step(model, is_forced, None)
        if step.is_final:
            return step, traffic
        if not self.may_send_trunk(model):
            raise TrunkWithheldError

        fetch_count = 0
        async with aclosing(await self._server.open_connection()) as connection:
            while not step.is_final:
                draw = None
                if step.next_request == "draw":
                    draw = await connection.fetch_samples(step.directory_digest, request)
                if draw:
                    await self._store_draw(model, step, draw)
                    traffic[step.context_number] = DrawTraffic(len(request), len(draw))
                    directory = b"" if fetch_count else None
                elif fetch_count < _MAX_DIRECTORY_FETCHES:
                    fetch_count += 1
                    directory = await connection.fetch_directory(
                        self._blob_store, model.id, step.directory_digest
                    )
                else:
                    raise UnavailableError(
                        f"the directory of the server {self._server.address} keeps changing: "
                        f"it was out of date after each of {fetch_count} downloads"
                    )
                step, request = await self._plan_step(model, is_forced, directory)
        return step, traffic

    async def summarise_draws(self, model: StoredModel) -> Summary:
        """Return one summary of all samples that were drawn for the trunk of `model`."""
        width = model.architecture.width
        counts, content = await self._run_job(
            jobs.SummariseDrawsJob(trunk_digest=model.trunk, width=width)
        )
        return await asyncio.to_thread(Summary.from_bytes, counts, content, width)

    async def _create_contexts(self, model: StoredModel, is_forced: bool) -> None:
        enrichment = self._settings.enrichment
        if is_forced or enrichment.automatic:
            job = jobs.CreateContextsJob(
                recipe=model.architecture.recipe,
                labels=self.get_shared_labels(),
                max_scarce_samples=enrichment.scarce,
            )
            await self._run_job(job)
        if is_forced:
            await self._run_job(jobs.SelectLatestContextsJob())

    async def _plan_step(
        self, model: StoredModel, is_forced: bool, directory: bytes | None
    ) -> tuple[jobs.EnrichmentStep, bytes]:
        """`directory` is a new one, b"" if the stored one is current, or None if not fetched."""
        job = jobs.PlanEnrichmentJob(
            model_id=model.id,
            trunk_digest=model.trunk,
            initial_trunk_digest=model.origin,
            width=model.architecture.width,
            shared_labels=self.get_shared_labels(),
            is_directory_current=directory is not None,
            needs_current_directory=is_forced,
        )
        return await self._run_job(job, directory or b"")

    async def _store_draw(self, model: StoredModel, step: jobs.EnrichmentStep, draw: bytes) -> None:
        job = jobs.StoreDrawJob(
            context_number=step.context_number,
            directory_digest=step.directory_digest,
            width=model.architecture.width,
        )
        await self._run_job(job, draw)

    async def _run_job(
        self, job: jobs.EnrichmentClientJob[ResultT], payload: bytes = b""
    ) -> tuple[ResultT, bytes]:
        self._resources.require_accepting()
        return await self._worker.run_job(job, payload)
