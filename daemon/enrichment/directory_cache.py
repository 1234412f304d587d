"""A server's cluster directories, which are built on demand and cached for the latest trunks."""

import asyncio
from collections import OrderedDict

from cachetools import LRUCache

from opl.daemon.enrichment.jobs import BuildDirectoryJob, BuiltDirectory
from opl.daemon.role import DatasetView, ResourceView, RoleStoppedError
from opl.daemon.runtime.concurrency import cancel_tasks
from opl.daemon.storage.blob_store import BlobDamagedError, BlobStore
from opl.daemon.storage.node_store import NodeStore
from opl.daemon.worker.client import WorkerClient
from opl.daemon.worker.jobs import ValidateModelJob
from opl.protocol.errors import UnavailableError
from opl.trainers.core.atomic_io import remove_temporary_files
from opl.trainers.core.state_key import StateKey
from opl.trainers.enrichment.directory import ClusterDirectory
from opl.trainers.enrichment.pool import EncodedPool
from opl.trainers.strategies.state import has_significant_change

# By model ID, least recently used first.
_DIRECTORIES_KEY = StateKey("directories", dict[str, BuiltDirectory], {})
_MAX_PENDING_BUILDS = 4


class ClusterDirectoryCache:
    """Builds one directory at a time, and keeps those of the last `max_directories` trunks."""

    def __init__(
        self,
        blob_store: BlobStore,
        max_directories: int,
        store: NodeStore,
        worker: WorkerClient,
        resources: ResourceView,
        dataset: DatasetView,
    ) -> None:
        """Blocks, to prepare `blob_store` and to read the list of its entries from `store`."""
        blob_store.directory.mkdir(parents=True, exist_ok=True)
        remove_temporary_files(blob_store.directory)
        self._blob_store = blob_store
        self._max_directories = max_directories
        self._store = store
        self._worker = worker
        self._resources = resources
        self._dataset = dataset
        # The order of use is stored, and `LRUCache` does not expose it.
        self._entries = OrderedDict(store.get_state(_DIRECTORIES_KEY))
        self._loaded_pools: LRUCache[str, EncodedPool] = LRUCache(max_directories)
        self._build_tasks: dict[str, asyncio.Task[None]] = {}
        self._build_lock = asyncio.Lock()
        self._is_closed = False

    def get_current_digest(self, model_id: str) -> str:
        """Return the digest of the model's directory, or "" if it is absent or out of date."""
        entry = self._entries.get(model_id)
        if entry is None:
            return ""
        self._entries.move_to_end(model_id)
        return entry.directory if self._is_current(entry) else ""

    async def build_directory(self, model_id: str, client_id: str, timeout_seconds: float) -> str:
        """Start or join a build, and return the digest, or "" after `timeout_seconds`.

        The build continues after a timeout. If it fails, a later call may raise its error.
        """
        task = self._build_tasks.get(model_id) or self._start_build(model_id, client_id)
        await asyncio.wait([task], timeout=timeout_seconds)
        if not task.done() or task.cancelled():
            return ""
        self._build_tasks.pop(model_id, None)
        task.result()
        return self.get_current_digest(model_id)

    async def read_directory(self, directory_digest: str) -> bytes | None:
        """Return None if the directory is damaged and must be built again."""
        return await self._read_blob(directory_digest, directory_digest)

    async def load_pool(self, directory_digest: str) -> EncodedPool | None:
        """Return None if the directory is unknown, out of date or damaged."""
        model_id = next(iter(self._list_model_ids(directory_digest)), "")
        if not self.get_current_digest(model_id):
            return None
        if directory_digest not in self._loaded_pools:
            entry = self._entries[model_id]
            content = await self.read_directory(directory_digest)
            codes = await self._read_blob(directory_digest, entry.codes)
            if content is None or codes is None:
                return None
            directory = await asyncio.to_thread(ClusterDirectory.from_bytes, content, entry.width)
            pool = await asyncio.to_thread(EncodedPool.from_bytes, directory, codes)
            self._loaded_pools[directory_digest] = pool
        return self._loaded_pools[directory_digest]

    async def close(self) -> None:
        """Cancel all builds, and refuse new ones."""
        self._is_closed = True
        await cancel_tasks(self._build_tasks.values())

    def _is_current(self, entry: BuiltDirectory) -> bool:
        inventory = self._dataset.inventory
        if not inventory.version or inventory.shared_version == entry.version:
            return True
        # A new directory makes every client draw again, so slight growth does not justify one.
        counts = inventory.shared
        has_shrunk = any(counts.get(label, 0) < count for label, count in entry.counts.items())
        has_grown = counts != entry.counts and not has_shrunk
        return has_grown and not has_significant_change(entry.counts, counts)

    def _list_model_ids(self, directory_digest: str) -> list[str]:
        return [
            model_id
            for model_id, entry in self._entries.items()
            if entry.directory == directory_digest
        ]

    def _start_build(self, model_id: str, client_id: str) -> asyncio.Task[None]:
        if self._is_closed:
            raise RoleStoppedError
        finished_ids = [other_id for other_id, task in self._build_tasks.items() if task.done()]
        pending_count = len(self._build_tasks) - len(finished_ids)
        if pending_count >= _MAX_PENDING_BUILDS:
            raise UnavailableError(
                f"the server is already building {pending_count} directories", "full"
            )
        for finished_id in finished_ids:
            self._build_tasks.pop(finished_id).exception()  # asyncio logs an unretrieved error
        task = asyncio.create_task(self._run_build(model_id, client_id))
        self._build_tasks[model_id] = task
        return task

    async def _run_build(self, model_id: str, client_id: str) -> None:
        async with self._build_lock:
            self._resources.require_accepting()
            if not self._dataset.is_ready:
                raise UnavailableError("the server is still scanning its pool", "full")
            await self._worker.run_job(ValidateModelJob(model_id=model_id))
            entry, _ = await self._worker.run_job(BuildDirectoryJob(model_id=model_id))
            self._entries[model_id] = entry
            self._entries.move_to_end(model_id)
            while len(self._entries) > self._max_directories:
                self._entries.popitem(last=False)
            await asyncio.to_thread(self._save_entries, dict(self._entries))
            sample_count = sum(entry.counts.values())
            detail = f"built from {sample_count} samples of {len(entry.counts)} labels"
            await asyncio.to_thread(self._store.record_event, "directory", detail, client_id)

    def _save_entries(self, entries: dict[str, BuiltDirectory]) -> None:
        """Store `entries`, and delete the blobs of all others. Blocks."""
        self._store.set_state(_DIRECTORIES_KEY, entries)
        referenced_digests = {
            digest for entry in entries.values() for digest in (entry.directory, entry.codes)
        }
        self._blob_store.collect_garbage(referenced_digests, quota_bytes=0)

    async def _read_blob(self, directory_digest: str, blob_digest: str) -> bytes | None:
        """Read one of a directory's blobs. If it is damaged, drop the directory and return None.

        An unreadable blob may be intact, so it raises `StorageError` and the directory is kept.
        """
        try:
            return await asyncio.to_thread(self._blob_store.read_blob, blob_digest)
        except BlobDamagedError as error:
            for model_id in self._list_model_ids(directory_digest):
                del self._entries[model_id]
            detail = f"a cluster directory will be built again: {error}"
            await asyncio.to_thread(self._store.record_event, "problem", detail)
            return None
