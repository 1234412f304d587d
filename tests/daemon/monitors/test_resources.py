"""The resource monitor on an emulated Pi, with a real worker process."""

import asyncio
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.settings import StorageSettings
from opl.daemon.monitors.resources import DAILY_USAGE_KEY, ResourceMonitor
from opl.daemon.network.channel import TrafficCounter
from opl.daemon.network.sessions import OpenSession, SessionRegistry
from opl.daemon.runtime.concurrency import await_with_timeout, cancel_tasks
from opl.daemon.storage.node_store import NodeStore
from opl.daemon.worker.client import WorkerClient
from opl.daemon.worker.jobs import ScanJob, WorkerConfig
from opl.hwprobe.probe import HardwareProbe
from opl.hwprobe.settings import HardwareSettings
from opl.protocol.errors import UnavailableError
from opl.trainers.data.inventory import DataOptions
from tests.hwprobe.board_emulation import write_emulated_board


@pytest.fixture
async def node(tmp_path):
    """The parts that a monitor acts on, with one open session, and the running monitor."""
    board = write_emulated_board(tmp_path / "sys", "pi4")
    settings = HardwareSettings(sysfs_root=board.root)
    config = WorkerConfig(
        node_directory=tmp_path,
        data=DataOptions(path=tmp_path / "data"),
        engine="ort",
        thread_count=1,
        is_background=True,
        job_handlers={},
    )
    worker, sessions = WorkerClient(config, idle_seconds=60), SessionRegistry()
    channel = Mock(traffic=TrafficCounter())
    sessions.add_session(OpenSession(channel, "peer", "neighbour"))
    with closing(NodeStore(NodeDirectory(tmp_path), StorageSettings())) as store:
        monitor = ResourceMonitor(settings, HardwareProbe(settings), store, worker, sessions)
        task = asyncio.create_task(monitor.run())
        yield SimpleNamespace(
            board=board, worker=worker, channel=channel, store=store, monitor=monitor, task=task
        )
        await cancel_tasks([task])
        await worker.close()


async def set_temperature_and_wait(node, celsius):
    change_event = node.monitor.changed.get_next_event()
    node.board.set_temperature(celsius)
    await await_with_timeout(change_event.wait(), 60)


async def test_serious_heat_refuses_new_work_until_the_board_cools(node):
    assert node.monitor.get_refusal() is None
    await set_temperature_and_wait(node, 81)
    with pytest.raises(UnavailableError, match="81") as caught:
        node.monitor.require_accepting()
    assert caught.value.reason == "hot"
    assert caught.value.retry_after_seconds > 0

    await set_temperature_and_wait(node, 45)
    assert node.monitor.get_refusal() is None
    assert "81" in node.store.get_history(2)[0]["detail"]


async def test_critical_heat_kills_the_worker_and_ends_sessions(node):
    await node.worker.run_job(ScanJob(changed_paths=None))
    assert node.worker.is_running
    node.channel.mark_closed.assert_not_called()

    await set_temperature_and_wait(node, 90)
    assert not node.worker.is_running
    (error,) = node.channel.mark_closed.call_args.args
    assert error.reason == "hot"


async def test_daily_usage_is_saved_when_the_monitor_stops(node):
    node.channel.traffic.sent_bytes = 12_345
    reading_taken = asyncio.Event()
    node.monitor.on_reading = reading_taken.set
    await reading_taken.wait()
    assert node.store.get_state(DAILY_USAGE_KEY).bytes_moved == 0
    await cancel_tasks([node.task])
    assert node.store.get_state(DAILY_USAGE_KEY).bytes_moved == 12_345
