"""The changes that the pages make to the node's samples and settings, and their undo."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from opl.daemon.app.sample_editor import SampleSelection
from opl.daemon.config.settings_file import update_settings_file
from opl.daemon.dashboard.review.collector import QueueCollector
from opl.daemon.dashboard.review.store import compute_sample_id
from opl.daemon.runtime.concurrency import BackgroundTasks
from opl.daemon.runtime.text import format_count
from opl.protocol.errors import InvalidInputError, OplError
from opl.protocol.limits import MEBIBYTE
from opl.protocol.schema import Region
from opl.protocol.text import format_list
from opl.trainers.data.paths import validate_label
from opl.trainers.data.sample_lookup import IndexedSample, SampleLookup, parse_sample_id

if TYPE_CHECKING:
    from opl.daemon.app.service import NodeService

UNDO_SECONDS = 600

_MAX_UNDO_COUNT = 20
_MAX_LISTED_LABELS = 3
_MAX_DELETED_BYTES = 32 * MEBIBYTE  # in memory, for all the deletions that can be undone
_DATA_DIRECTORY_NAME = "samples"

_UndoStep = Callable[[], Awaitable[object]]


@dataclass
class CompletedChange:
    """A change, which a page announces. It can be undone if it has `undo_steps`."""

    message: str
    undo_steps: list[_UndoStep] = field(default_factory=list)  # run from last to first
    reviewed_ids: list[str] = field(default_factory=list)  # whose queue files it keeps
    deleted_bytes: int = 0
    id: str = field(default_factory=lambda: secrets.token_hex(6))


class DashboardEditor:
    """Makes the changes. The caller runs one at a time."""

    def __init__(self, service: "NodeService", collector: QueueCollector) -> None:
        self.changes: dict[str, CompletedChange] = {}  # by ID, oldest first
        self._service = service
        self._collector = collector
        self._expiry_tasks = BackgroundTasks()

    async def label_queued(self, labels_by_id: Mapping[str, str]) -> CompletedChange:
        """Move samples from the queue to the data. After a failure, the rest stay queued."""
        labels = {sample_id: validate_label(label) for sample_id, label in labels_by_id.items()}
        if not (samples := list(filter(None, map(self._collector.get_sample, labels)))):
            raise _create_stale_selection_error()
        change = CompletedChange("")
        previous_labels: dict[str, str | None] = {}
        change.undo_steps = [
            partial(self._collector.restore_samples, change.reviewed_ids),
            partial(self._restore_labels, previous_labels),
        ]
        try:
            # Files are named in the order of recording, by which a burst is recognised.
            for sample in sorted(samples, key=lambda sample: sample.candidate.time):
                sample_id, suffix = sample.candidate.id, sample.origin.suffix
                if content := await self._collector.read_content(sample_id):
                    previous_labels |= await self._add_sample(labels[sample_id], content, suffix)
                    change.reviewed_ids.append(sample_id)
        finally:
            given_labels = {sample_id: labels[sample_id] for sample_id in change.reviewed_ids}
            await self._collector.mark_reviewed(given_labels)
            change.message = _describe_labelling(len(given_labels), given_labels.values())
            await self.record_change(change)
        return change

    async def discard_queued(self, sample_ids: Collection[str]) -> CompletedChange:
        if not (queued_ids := list(filter(self._collector.get_sample, set(sample_ids)))):
            raise _create_stale_selection_error()
        await self._collector.mark_reviewed(dict.fromkeys(queued_ids))
        message = f"Discarded {format_count(len(queued_ids), 'sample')}"
        undo_step = partial(self._collector.restore_samples, queued_ids)
        return await self.record_change(CompletedChange(message, [undo_step], queued_ids))

    async def label_content(self, content: bytes, suffix: str, label: str) -> CompletedChange:
        label = validate_label(label)
        undo_step = partial(self._restore_labels, await self._add_sample(label, content, suffix))
        return await self.record_change(
            CompletedChange(_describe_labelling(1, [label]), [undo_step])
        )

    async def relabel_samples(self, sample_ids: Sequence[str], label: str) -> CompletedChange:
        label = validate_label(label)
        editor = self._service.node.sample_editor
        edits = await editor.change_samples(SampleSelection(ids=tuple(sample_ids)), label)
        previous_labels = {edit["id"]: edit["previous_label"] for edit in edits}
        message = _describe_labelling(len(previous_labels), [label])
        undo_step = partial(self._restore_labels, previous_labels)
        return await self.record_change(CompletedChange(message, [undo_step]))

    async def delete_samples(self, sample_ids: Sequence[str]) -> CompletedChange:
        editor = self._service.node.sample_editor
        deleted = await editor.delete_restorably(sample_ids, _MAX_DELETED_BYTES)
        change = CompletedChange(
            f"Deleted {format_count(len(set(sample_ids)), 'sample')}",
            [lambda: self._service.node.sample_editor.restore_samples(deleted)],
            deleted_bytes=sum(len(content or b"") for content in deleted.values()),
        )
        return await self.record_change(change)

    async def set_region(self, region: Region | None) -> CompletedChange:
        def create_update(value: Region | None) -> _UndoStep:
            return partial(self.update_settings, {"data.region": list(value) if value else None})

        undo_step = create_update(self._service.settings.data.region)
        await create_update(region)()
        message = "Saved the region" if region else "The whole frame is used"
        return await self.record_change(CompletedChange(message, [undo_step]))

    async def undo_change(self, change_id: str) -> CompletedChange:
        change = self.changes.get(change_id)
        if change is None or not change.undo_steps:
            raise InvalidInputError(
                f"change {change_id!r:.20} is already undone, or is not one of the last "
                f"{_MAX_UNDO_COUNT} within {UNDO_SECONDS // 60} minutes"
            )
        while change.undo_steps:
            await change.undo_steps[-1]()
            change.undo_steps.pop()
        del self.changes[change_id]
        return await self.record_change(CompletedChange(f"Undone: {change.message}"))

    async def record_change(self, change: CompletedChange) -> CompletedChange:
        self.changes[change.id] = change
        self._expiry_tasks.start_task(self._expire_later(change.id))
        while (
            len(self.changes) > _MAX_UNDO_COUNT
            or sum(other.deleted_bytes for other in self.changes.values()) > _MAX_DELETED_BYTES
        ):
            await self._expire_change(next(iter(self.changes)))
        return change

    async def update_settings(self, changes: Mapping[str, object]) -> None:
        """Write `changes`, and return once they and any others in the file apply."""
        service = self._service
        if changes:
            await asyncio.to_thread(update_settings_file, service.directory.settings_path, changes)
        await service.request_reload().wait()
        if service.settings_error:
            raise InvalidInputError(service.settings_error)

    async def create_data_directory(self) -> dict[str, str]:
        """Return the settings that give the node a new data directory, if it has no `data.path`."""
        if self._service.settings.data.path:
            return {}
        path = self._service.directory.path / _DATA_DIRECTORY_NAME
        await asyncio.to_thread(path.mkdir, exist_ok=True)
        return {"data.path": _DATA_DIRECTORY_NAME}

    async def find_samples(self, sample_ids: Collection[str]) -> list[IndexedSample]:
        """Return the copies that the last scan found."""
        keys = list(map(parse_sample_id, sample_ids))
        if not self._service.node.dataset_monitor.inventory.labels:
            return []
        lookup = SampleLookup(self._service.directory.index_path)
        return await asyncio.to_thread(lookup.find_by_keys, keys)

    async def _add_sample(self, label: str, content: bytes, suffix: str) -> dict[str, str | None]:
        """Return the sample's ID with its previous label, which is None if it is new."""
        if settings_changes := await self.create_data_directory():
            await self.update_settings(settings_changes)
        sample_id = compute_sample_id(content)
        copies = await self.find_samples([sample_id])
        previous_label = copies[0].label if copies else None
        if previous_label != label:
            await self._service.node.sample_editor.add_sample(label, content, suffix)
        return {sample_id: previous_label}

    async def _restore_labels(self, previous_labels: Mapping[str, str | None]) -> None:
        for label in set(previous_labels.values()):
            ids = tuple(key for key, value in previous_labels.items() if value == label)
            await self._service.node.sample_editor.change_samples(SampleSelection(ids=ids), label)

    async def _expire_later(self, change_id: str) -> None:
        await asyncio.sleep(UNDO_SECONDS)
        await self._expire_change(change_id)

    async def _expire_change(self, change_id: str) -> None:
        if (change := self.changes.pop(change_id, None)) and change.reviewed_ids:
            with suppress(OplError, OSError):  # the quota or the next start deletes the files
                await self._collector.delete_reviewed(change.reviewed_ids)


def _describe_labelling(sample_count: int, labels: Iterable[str]) -> str:
    names = format_list(sorted(set(labels)), _MAX_LISTED_LABELS)
    return f"Labelled {format_count(sample_count, 'sample')} as {names}"


def _create_stale_selection_error() -> InvalidInputError:
    return InvalidInputError("none of the selected samples is in the queue now; reload the page")
