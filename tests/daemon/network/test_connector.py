"""Connection racing and retries, against ports on loopback that the tests bind."""

import asyncio
import errno
import socket

import pytest

from opl.daemon.network import connector
from opl.daemon.network.connector import PortClosedError, connect_to_any, discard_attempt
from opl.protocol.errors import SessionClosedError


@pytest.fixture
def port():
    """A port that listens on 127.0.0.1, and is bound without listening on 127.0.0.2."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as closed_socket:
        port = server.getsockname()[1]
        closed_socket.bind(("127.0.0.2", port))
        yield port


@pytest.fixture
def attempts(monkeypatch):
    """A queue with a future for each connection attempt, whose outcome the test decides."""
    queue = asyncio.Queue()

    async def start_connection(*_, **__):
        future = asyncio.get_running_loop().create_future()
        queue.put_nowait(future)
        return await future

    monkeypatch.setattr(connector, "start_connection", start_connection)
    return queue


async def test_refusing_host_falls_back_to_the_next(port):
    with await connect_to_any(["127.0.0.2", "127.0.0.1"], port) as stream:
        assert stream.getpeername() == ("127.0.0.1", port)


@pytest.mark.parametrize("retry_interval_seconds", [None, 0.01])
async def test_closed_port_is_reported_with_its_address(port, retry_interval_seconds):
    with pytest.raises(PortClosedError, match=f"127.0.0.2:{port} does not answer"):
        await connect_to_any(["127.0.0.2"], port, retry_interval_seconds)


async def test_link_local_host_on_a_removed_interface_is_skipped(port):
    with await connect_to_any(["fe80::1%removed0", "127.0.0.1"], port) as stream:
        assert stream.getpeername() == ("127.0.0.1", port)
    with pytest.raises(SessionClosedError, match=r"fe80::1%removed0.*no local interface"):
        await connect_to_any(["fe80::1%removed0"], port)


async def test_retries_are_bounded_and_keep_the_first_attempt_open(attempts):
    task = asyncio.create_task(connect_to_any(["127.0.0.1"], 1, retry_interval_seconds=0.005))
    first_attempt, *retries = [await attempts.get() for _ in range(7)]
    assert all(retry.cancelled() for retry in retries[:3])
    with socket.socket() as stream:
        first_attempt.set_result(stream)
        assert await task is stream
    assert all(retry.cancelled() for retry in retries)


async def test_failed_retry_does_not_shorten_the_interval(attempts):
    task = asyncio.create_task(connect_to_any(["127.0.0.1"], 1, retry_interval_seconds=0.1))
    await attempts.get()
    (await attempts.get()).set_exception(OSError(errno.ENETUNREACH, "unreachable"))
    get_time = asyncio.get_running_loop().time
    failed_at = get_time()
    retry = await attempts.get()
    assert get_time() - failed_at > 0.05
    with socket.socket() as stream:
        retry.set_result(stream)
        assert await task is stream


async def test_discarding_a_finished_attempt_closes_its_socket(port):
    attempt = asyncio.create_task(connect_to_any(["127.0.0.1"], port))
    stream = await attempt
    discard_attempt(attempt)
    await asyncio.sleep(0)
    assert stream.fileno() == -1
