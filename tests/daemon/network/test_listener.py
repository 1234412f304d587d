"""The TCP listener, on loopback."""

import asyncio
import socket

from opl.daemon.network.listener import TcpListener


async def test_unbinding_as_a_connection_arrives_reports_no_error():
    loop_errors = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: loop_errors.append(context))
    listener = TcpListener(socket.socket.close)
    await listener.bind_hosts({"127.0.0.1"}, 0)
    await asyncio.sleep(0)  # the accept task starts
    with socket.socket() as client_socket:
        client_socket.setblocking(False)
        client_socket.connect_ex(("127.0.0.1", listener.port))
        # This task then resumes before the callback of the readable socket, in one iteration.
        await asyncio.sleep(0)
        await listener.bind_hosts(set(), 0)
    assert loop_errors == []
