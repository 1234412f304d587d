"""Keeps the node's inventory in step with its data files, which only the worker reads."""

import asyncio
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import TypeAlias

import psutil
from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver

from opl.daemon.monitors.resources import ResourceMonitor
from opl.daemon.runtime.concurrency import ChangeNotifier, await_to_completion, wait_up_to
from opl.daemon.storage.node_store import NodeStore
from opl.daemon.worker.client import WorkerClient
from opl.daemon.worker.jobs import ScanJob
from opl.protocol.errors import OplError
from opl.trainers.core.state_key import StateKey
from opl.trainers.data.inventory import Inventory
from opl.trainers.data.paths import is_ignored_name

_FileId: TypeAlias = tuple[int, int]  # device and inode

# Stored, so that the order of a program's arrays holds while the data is being read or is missing.
_COLUMNS_KEY = StateKey("columns", tuple[str, ...], ())

# Unlike a missing source, a node without `data.path` has versions, which withdraw earlier samples.
_NO_DATA_INVENTORY = Inventory(version="no data", shared_version="no data")

# A burst of file events is scanned together: after a pause in it, or else after the maximum delay.
_DEBOUNCE_SECONDS = 0.05
_MAX_DEBOUNCE_SECONDS = 0.5
_RESCAN_SECONDS = 2.0  # for a partly written file, or after a failure
_MOUNT_CHECK_SECONDS = 5.0  # a mount or a replaced directory sends no event
_LOG_CHECK_SECONDS = 10.0  # without a change, after which the whole of a grown log is checked
_FULL_SCAN_SECONDS = 3600.0  # in case an event was lost
_UNWATCHED_SCAN_SECONDS = 60.0  # if inotify is unavailable, or misses other hosts' writes
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "fuse.", "9p", "ceph", "virtiofs")  # prefixes
_MAX_CHANGED_PATHS = 2000  # with more, a full scan is quicker
_WATCHED_EVENTS = [
    events.FileCreatedEvent,
    events.FileModifiedEvent,
    events.FileDeletedEvent,
    events.FileMovedEvent,
    events.DirCreatedEvent,
    events.DirDeletedEvent,
    events.DirMovedEvent,
]


class DatasetMonitor:
    """Holds the `inventory` of the data at `path`, and has it scanned after each change."""

    def __init__(
        self,
        path: Path | None,
        store: NodeStore,
        worker: WorkerClient,
        resource_monitor: ResourceMonitor,
        min_shared_samples: int | None = None,
    ) -> None:
        """Blocks, to read the stored column order."""
        self._min_shared_samples = min_shared_samples
        self.changed = ChangeNotifier()  # fires after each scan
        self.pending_changed = ChangeNotifier()  # fires when `has_pending_changes` becomes true
        self.inventory = Inventory() if path else _NO_DATA_INVENTORY
        self.is_ready = path is None  # whether `inventory` is the result of a complete scan
        self.progress = 0.0  # of the current scan
        self.columns = store.get_state(_COLUMNS_KEY) if path else ()
        self.error_message = ""
        self._path = path
        self._store = store
        self._worker = worker
        self._resource_monitor = resource_monitor
        self._observer: BaseObserver | None = None
        self._watched_id: _FileId | None = None
        self._is_fully_watched = False
        self._changed_paths: set[bytes] = set()
        self._needs_full_scan = path is not None
        self._model_rate_hz: float | None = None
        self._is_scanning = False
        self._wake_event = asyncio.Event()
        self._urgent_event = asyncio.Event()  # set by a change that is known to be complete

    @property
    def has_pending_changes(self) -> bool:
        """Whether a known change is not in `inventory` yet."""
        return self._is_scanning or self._needs_full_scan or bool(self._changed_paths)

    @property
    def is_initial_scan_running(self) -> bool:
        return not self.is_ready and self.is_updating

    @property
    def is_updating(self) -> bool:
        """Whether a change is pending, and nothing keeps it from being scanned."""
        is_blocked = self.error_message or self._resource_monitor.decision.should_stop
        return self.has_pending_changes and not is_blocked

    def inherit_inventory(self, previous: "DatasetMonitor") -> None:
        """Start from what `previous` found under the same data settings, until the first scan."""
        self.inventory = previous.inventory
        self.is_ready = previous.is_ready

    def mark_changed(self, *paths: Path) -> None:
        """Have `paths`, which are completely written, scanned without delay."""
        self._record_changes(*paths)
        self._urgent_event.set()

    def set_model_rate(self, rate_hz: float) -> None:
        """Have a series cut into windows that last as long as those of a model at `rate_hz`."""
        schema = self.inventory.schema_
        if schema is None or rate_hz == self._model_rate_hz:
            return
        self._model_rate_hz = rate_hz
        if schema.rate_hz and self._path:
            self.mark_changed(self._path)

    def _record_changes(self, *paths: Path) -> None:
        self._notify_pending_change()
        if not self._needs_full_scan:
            self._changed_paths.update(map(os.fsencode, paths))
            self._needs_full_scan = len(self._changed_paths) > _MAX_CHANGED_PATHS
        self._wake_event.set()

    def _notify_pending_change(self) -> None:
        """Call before recording a change. Waiters resume only after the caller has recorded it."""
        if not self.has_pending_changes:
            self.pending_changed.notify_all()

    async def run(self) -> None:
        if (path := self._path) is None:
            return
        get_time = asyncio.get_running_loop().time
        next_full_scan_at = next_log_check_at = get_time()
        try:
            while True:
                self._wake_event.clear()
                self._urgent_event.clear()
                file_id = await asyncio.to_thread(_read_file_id, path)  # a network mount can hang
                if file_id != self._watched_id or get_time() >= next_full_scan_at:
                    self._notify_pending_change()
                    self._needs_full_scan = True
                    # A cancellation would not stop the thread that starts the observer.
                    await await_to_completion(self._start_watching(path, file_id))
                    is_unwatched = file_id is not None and not self._is_fully_watched
                    interval = _UNWATCHED_SCAN_SECONDS if is_unwatched else _FULL_SCAN_SECONDS
                    next_full_scan_at = get_time() + interval
                is_log_check_due = (
                    self.inventory.unverified_logs and get_time() >= next_log_check_at
                )
                is_scan_due = self.has_pending_changes or self.inventory.waiting or is_log_check_due
                if is_scan_due and not self._resource_monitor.decision.should_stop:
                    await self._scan_changes()
                    next_log_check_at = get_time() + _LOG_CHECK_SECONDS
                    # A source that vanished during the scan may be back before the next check.
                    if self.inventory.problem and file_id != await asyncio.to_thread(
                        _read_file_id, path
                    ):
                        continue
                await self._wait_for_change()
        finally:
            await self._stop_watching()

    async def _wait_for_change(self) -> None:
        needs_rescan = self.inventory.waiting or self.error_message
        timeout_seconds = _RESCAN_SECONDS if needs_rescan else _MOUNT_CHECK_SECONDS
        await wait_up_to(self._wake_event.wait(), timeout_seconds)
        for _ in range(round(_MAX_DEBOUNCE_SECONDS / _DEBOUNCE_SECONDS)):
            if self._urgent_event.is_set() or not self._wake_event.is_set():
                return
            self._wake_event.clear()
            await wait_up_to(self._urgent_event.wait(), _DEBOUNCE_SECONDS)

    async def _scan_changes(self) -> None:
        self._notify_pending_change()
        changed_paths = None if self._needs_full_scan else tuple(self._changed_paths)
        job = ScanJob(
            changed_paths=changed_paths,
            model_rate_hz=self._model_rate_hz,
            min_shared_samples=self._min_shared_samples,
        )
        self._changed_paths = set()
        self._needs_full_scan = False
        self._is_scanning = True
        try:
            self.inventory, _ = await self._worker.run_job(job, on_progress=self._set_progress)
            self.is_ready = True
            self.error_message = ""
            schema = self.inventory.schema_
            if schema and schema.columns != self.columns:
                await asyncio.to_thread(self._store.set_state, _COLUMNS_KEY, schema.columns)
                self.columns = schema.columns
        except OplError as error:
            self._needs_full_scan = True
            self.error_message = f"the data could not be read: {error}"
        finally:
            self._is_scanning = False
            self.changed.notify_all()

    def _set_progress(self, fraction: float) -> None:
        self.progress = fraction

    async def _start_watching(self, path: Path, file_id: _FileId | None) -> None:
        if self._observer and file_id == self._watched_id:
            return
        await self._stop_watching()
        self._watched_id = file_id
        if file_id is None:
            return
        with suppress(OSError):  # such as at the limit of inotify watches
            targets = await asyncio.to_thread(_find_watch_targets, path)
            forwarders = [
                _ChangeForwarder(alias, target, self._record_changes, self._restart_watching)
                for alias, target in targets.items()
            ]
            self._observer = await asyncio.to_thread(_start_observer, forwarders)
            self._is_fully_watched = not await asyncio.to_thread(
                _has_network_path, targets.values()
            )

    def _restart_watching(self) -> None:
        self._watched_id = None
        self._wake_event.set()

    async def _stop_watching(self) -> None:
        observer, self._observer = self._observer, None
        self._is_fully_watched = False
        if observer:
            await asyncio.to_thread(observer.stop)


class _ChangeForwarder(events.FileSystemEventHandler):
    """Passes the changes under `target` to the event loop, as paths under its link `alias`."""

    def __init__(
        self,
        alias: Path,
        target: Path,
        on_change: Callable[..., None],
        on_new_link: Callable[[], None],
    ) -> None:
        self.target = target
        self._alias = alias
        self._on_change = on_change
        self._on_new_link = on_new_link
        self._loop = asyncio.get_running_loop()

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        paths = [Path(os.fsdecode(path)) for path in (event.src_path, event.dest_path) if path]
        if paths := [path for path in paths if path.is_relative_to(self.target)]:
            data_paths = (self._alias / path.relative_to(self.target) for path in paths)
            self._loop.call_soon_threadsafe(self._on_change, *data_paths)
            if os.path.islink(paths[-1]) and os.path.isdir(paths[-1]):  # noqa: PTH112, PTH114
                self._loop.call_soon_threadsafe(self._on_new_link)


def _find_watch_targets(root: Path) -> dict[Path, Path]:
    """Return the real path of `root` and of each linked directory in it, by the link's path."""
    targets: dict[Path, Path] = {}
    pending_paths = [root]
    while pending_paths:
        alias = pending_paths.pop()
        if (target := alias.resolve()) in targets.values():
            continue
        targets[alias] = target
        for parent, directory_names, _ in os.walk(alias):
            paths = (Path(parent, name) for name in directory_names if not is_ignored_name(name))
            pending_paths += filter(Path.is_symlink, paths)
    return targets


def _start_observer(forwarders: list[_ChangeForwarder]) -> BaseObserver:
    observer = Observer()
    try:
        for forwarder in forwarders:
            is_directory = forwarder.target.is_dir()
            watched_path = forwarder.target if is_directory else forwarder.target.parent
            observer.schedule(
                forwarder, str(watched_path), recursive=is_directory, event_filter=_WATCHED_EVENTS
            )
        observer.start()
    except OSError:
        observer.stop()  # releases the earlier watches
        raise
    return observer


def _has_network_path(paths: Iterable[Path]) -> bool:
    return any(
        path.is_relative_to(partition.mountpoint)
        for path, partition in product(paths, psutil.disk_partitions(all=True))
        if partition.fstype.startswith(_NETWORK_FILE_SYSTEMS)
    )


def _read_file_id(path: Path) -> _FileId | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_dev, stat.st_ino
