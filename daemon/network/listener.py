"""The node's listening TCP port, on a set of local addresses that may change."""

import asyncio
import errno
import socket
from collections.abc import Callable

from opl.daemon.config.addresses import DEFAULT_PEER_PORT
from opl.daemon.config.settings import NetworkSettings
from opl.daemon.network.connector import to_socket_address
from opl.daemon.network.interfaces import InterfaceAddress
from opl.protocol.errors import OplError

# Without a free file descriptor `accept` fails, and the connection stays in the backlog.
_ACCEPT_RETRY_SECONDS = 0.1


class ListenError(OplError):
    """A listening socket cannot be bound, usually because its port is in use."""


def select_bind_hosts(settings: NetworkSettings, addresses: set[InterfaceAddress]) -> set[str]:
    """Return the hosts of `addresses` if `settings` name interfaces, otherwise the wildcards."""
    if settings.interfaces:
        return {address.host for address in addresses}
    if any(address.is_ipv6 for address in addresses):
        return {"0.0.0.0", "::"}
    return {"0.0.0.0"}


class TcpListener:
    """Accepts connections on one port of several hosts, and passes each to `on_stream`."""

    def __init__(self, on_stream: Callable[[socket.socket], None]) -> None:
        self._on_stream = on_stream
        self._accept_tasks: dict[str, asyncio.Task[None]] = {}  # by host
        self.port = 0  # set by the first successful bind

    async def bind_hosts(self, hosts: set[str], port: int | None) -> None:
        """Listen on exactly `hosts`. `port` applies only until one bind has succeeded.

        A `port` of None means the default port, or any free one if that is in use. If a host
        fails, the others are still bound before `ListenError` is raised.
        """
        removed_tasks = [self._accept_tasks.pop(host) for host in self._accept_tasks.keys() - hosts]
        if removed_tasks:
            for task in removed_tasks:
                task.cancel()
            await asyncio.wait(removed_tasks)
        last_error = None
        for host in sorted(hosts - self._accept_tasks.keys()):
            try:
                if server_socket := _create_server_socket(host, self.port or port):
                    self._start_accepting(host, server_socket)
            except ListenError as error:
                last_error = error
        if last_error:
            raise last_error

    def _start_accepting(self, host: str, server_socket: socket.socket) -> None:
        server_socket.setblocking(False)
        self.port = server_socket.getsockname()[1]
        task = asyncio.create_task(self._accept_connections(server_socket))
        task.add_done_callback(lambda _: server_socket.close())
        self._accept_tasks[host] = task

    async def _accept_connections(self, server_socket: socket.socket) -> None:
        while True:
            await _wait_until_readable(server_socket)
            try:
                stream, _ = server_socket.accept()
            except OSError:
                await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
            else:
                stream.setblocking(False)
                self._on_stream(stream)


async def _wait_until_readable(server_socket: socket.socket) -> None:
    """Unlike `loop.sock_accept`, this is safe to cancel just as a connection arrives."""
    loop = asyncio.get_running_loop()
    readable_event = asyncio.Event()
    loop.add_reader(server_socket, readable_event.set)
    try:
        await readable_event.wait()
    finally:
        loop.remove_reader(server_socket)


def _create_server_socket(host: str, port: int | None) -> socket.socket | None:
    """Return a listening socket, or None if `host` is no longer a local address."""
    bind_port = DEFAULT_PEER_PORT if port is None else port
    try:
        family, address = to_socket_address(host, bind_port)
        return socket.create_server(address, family=family)
    except socket.gaierror:
        return None
    except OSError as error:
        if error.errno in (errno.EADDRNOTAVAIL, errno.ENODEV):
            return None
        if port is None and error.errno == errno.EADDRINUSE:
            return _create_server_socket(host, 0)
        cause = errno.errorcode.get(error.errno or 0, str(error))
        raise ListenError(
            f"cannot listen on port {bind_port} of {host} ({cause}); "
            "set network.port to another port, or to 0"
        ) from None
