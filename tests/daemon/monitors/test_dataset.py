"""The dataset monitor: a source that is briefly unreachable, and changes that are marked."""

import asyncio
import os
from types import SimpleNamespace

from opl.daemon.monitors import dataset
from opl.daemon.runtime.concurrency import await_with_timeout, cancel_tasks
from opl.trainers.data.inventory import Inventory


async def test_source_that_was_missing_only_during_a_scan_is_scanned_again(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "_MOUNT_CHECK_SECONDS", 1.0)
    mount_path, moved_path = tmp_path / "mount", tmp_path / "moved"
    data_path = mount_path / "data"
    data_path.mkdir(parents=True)

    async def run_job(job, on_progress):
        if not monitor.is_ready:
            mount_path.rename(moved_path)
            asyncio.get_running_loop().call_later(0.5, moved_path.rename, mount_path)
        is_present = data_path.exists()
        return Inventory(labels={"coat": 1}) if is_present else Inventory(problem="missing"), b""

    async def wait_for_labels():
        while not monitor.inventory.labels:
            await monitor.changed.get_next_event().wait()

    monitor = dataset.DatasetMonitor(
        data_path,
        SimpleNamespace(get_state=lambda key: ()),
        SimpleNamespace(run_job=run_job),
        SimpleNamespace(decision=SimpleNamespace(should_stop=False)),
    )
    task = asyncio.create_task(monitor.run())
    try:
        await await_with_timeout(wait_for_labels(), 5)
    finally:
        await cancel_tasks([task])
    assert monitor.inventory.labels == {"coat": 1}


async def test_marked_change_is_scanned_without_debounce_and_is_pending_until_then(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(dataset, "_DEBOUNCE_SECONDS", 600)
    monkeypatch.setattr(dataset, "_MAX_DEBOUNCE_SECONDS", 6000)
    pending_flags = []

    async def run_job(job, on_progress):
        await asyncio.sleep(0)
        pending_flags.append(monitor.has_pending_changes)
        return Inventory(), b""

    monitor = dataset.DatasetMonitor(
        tmp_path,
        SimpleNamespace(get_state=lambda key: ()),
        SimpleNamespace(run_job=run_job),
        SimpleNamespace(decision=SimpleNamespace(should_stop=False)),
    )
    task = asyncio.create_task(monitor.run())
    try:
        await await_with_timeout(monitor.changed.get_next_event().wait(), 30)
        assert not monitor.has_pending_changes
        pending_event = monitor.pending_changed.get_next_event()
        monitor.mark_changed(tmp_path / "cat/1.png")
        assert monitor.has_pending_changes
        assert pending_event.is_set()
        await await_with_timeout(monitor.changed.get_next_event().wait(), 30)
    finally:
        await cancel_tasks([task])
    assert pending_flags == [True, True]
    assert not monitor.has_pending_changes


async def test_changes_in_linked_directories_are_scanned(tmp_path):
    for name in ("real", "cats", "dogs"):
        (tmp_path / name).mkdir()
    data_path = tmp_path / "data"
    data_path.symlink_to(tmp_path / "real")
    (data_path / "cat").symlink_to(tmp_path / "cats")
    (tmp_path / "cats/cycle").symlink_to(data_path)
    jobs = asyncio.Queue()

    async def run_job(job, on_progress):
        jobs.put_nowait(job)
        return Inventory(), b""

    async def wait_for_scan(path):
        """A `path` of None stands for a full scan."""
        while True:
            paths = (await await_with_timeout(jobs.get(), 20)).changed_paths
            if paths is None if path is None else os.fsencode(path) in (paths or ()):
                return

    monitor = dataset.DatasetMonitor(
        data_path,
        SimpleNamespace(get_state=lambda key: ()),
        SimpleNamespace(run_job=run_job),
        SimpleNamespace(decision=SimpleNamespace(should_stop=False)),
    )
    task = asyncio.create_task(monitor.run())
    try:
        await wait_for_scan(None)
        (tmp_path / "cats/1.png").touch()
        await wait_for_scan(data_path / "cat/1.png")
        (data_path / "dog").symlink_to(tmp_path / "dogs")
        await wait_for_scan(None)
        (tmp_path / "dogs/2.png").touch()
        await wait_for_scan(data_path / "dog/2.png")
    finally:
        await cancel_tasks([task])
