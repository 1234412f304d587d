"""Filtering of the daemon's log."""

import shutil
import subprocess
import sys

import pytest

DISCONNECT_BUS_SCRIPT = """
import asyncio, contextlib, gc, subprocess
from dbus_fast import Message
from dbus_fast.aio import MessageBus
from opl.daemon.runtime.logs import configure_logging

async def main():
    command = "dbus-daemon", "--session", "--print-address"
    server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    bus = await MessageBus(bus_address=server.stdout.readline().strip()).connect()
    server.kill()
    server.wait()
    with contextlib.suppress(OSError):
        await bus.call(Message("a.b", "/", "a.b", "C"))
    asyncio.Future().set_exception(OSError("unrelated error"))

configure_logging()
asyncio.run(main())
gc.collect()
"""


@pytest.mark.skipif(not shutil.which("dbus-daemon"), reason="needs dbus-daemon")
def test_dbus_disconnection_is_filtered_and_other_errors_are_logged():
    result = subprocess.run(
        [sys.executable, "-c", DISCONNECT_BUS_SCRIPT], capture_output=True, text=True
    )
    assert result.returncode == 0
    assert "unrelated error" in result.stderr
    assert "dbus_fast" not in result.stderr
