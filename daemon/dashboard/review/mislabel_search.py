"""Runs the search for mislabelled samples when a page asks for it, and keeps its result."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING

from opl.daemon.worker.jobs import FindMislabelsJob
from opl.protocol.errors import OplError
from opl.trainers.review.result_types import LikelyMislabel

if TYPE_CHECKING:
    from opl.daemon.app.service import NodeService

_WAIT_SECONDS = 1.0


class MislabelSearch:
    def __init__(self, service: "NodeService") -> None:
        self._service = service
        self._mislabels: list[LikelyMislabel] = []
        self._searched_state: tuple[str, str] | None = None  # the data's version, and the trunk
        self._task: asyncio.Task[None] | None = None

    async def get_mislabels(self) -> tuple[list[LikelyMislabel], bool]:
        """Return the latest result, and whether a search for a newer one is still running."""
        inventory = self._service.node.dataset_monitor.inventory
        version = self._service.served_model.version
        if version is None or len(inventory.labels) < 2:
            return [], False
        state = inventory.version, version.stored.trunk
        if state != self._searched_state and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._search_samples(version.stored.id, state))
        assert self._task
        _, pending_tasks = await asyncio.wait([self._task], timeout=_WAIT_SECONDS)
        return self._mislabels, bool(pending_tasks)

    async def _search_samples(self, model_id: str, state: tuple[str, str]) -> None:
        with suppress(OplError):  # as while a guard pauses the node; the next page tries again
            job = FindMislabelsJob(model_id=model_id)
            self._mislabels, _ = await self._service.node.worker.run_job(job)
            self._searched_state = state
