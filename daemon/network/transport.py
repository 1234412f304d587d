"""WebSockets under mutual TLS, accepted from and opened to the members of a fleet."""

import asyncio
import socket
from asyncio import sslproto
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from ssl import SSLCertVerificationError, SSLContext
from typing import Any, TypeAlias
from weakref import WeakSet

import aiohttp
from aiohttp import web
from aiohttp.client_proto import ResponseHandler

from opl.daemon.config.addresses import format_address
from opl.daemon.config.credentials import NodeCredentials
from opl.daemon.network.channel import ChannelLimits, PeerChannel, WebSocket
from opl.daemon.network.connector import connect_to_any
from opl.daemon.network.interfaces import format_host
from opl.daemon.network.listener import TcpListener
from opl.daemon.network.tunnel import PacketTunnel
from opl.daemon.runtime.concurrency import BackgroundTasks, await_with_timeout
from opl.protocol import limits
from opl.protocol.errors import SessionClosedError
from opl.protocol.identity import MemberIdentity
from opl.protocol.messages import PROTOCOL_VERSION
from opl.protocol.session import SessionRole

ChannelHandler: TypeAlias = Callable[[PeerChannel], Awaitable[None]]

PRESENCE_PATH = f"/v{PROTOCOL_VERSION}/presence"
SESSION_PATH = f"/v{PROTOCOL_VERSION}/session"
MAX_PENDING_HANDSHAKES = 128  # incoming connections that are not authenticated yet

_IP_HANDSHAKE_TIMEOUT_SECONDS = 10.0
_BLUETOOTH_HANDSHAKE_TIMEOUT_SECONDS = 20.0
_SHUTDOWN_TIMEOUT_SECONDS = 2.0
_TCP_NOTSENT_LOWAT = 25  # from <linux/tcp.h>; `socket` lacks it in some builds, such as conda's

# asyncio gives each TLS connection a buffer of 256 KiB, and an idle node has one for every peer.
sslproto.SSLProtocol.max_size = limits.CHUNK_BYTES


class PeerTransport:
    """Turns connected sockets into `PeerChannel`s. Use it as an async context manager."""

    def __init__(self, credentials: NodeCredentials) -> None:
        self._credentials = credentials
        # No client resumes a TLS session, and tickets would double the size of a handshake.
        credentials.server_context.num_tickets = 0
        self._handlers: Mapping[str, ChannelHandler] = {}
        self._channels: WeakSet[PeerChannel] = WeakSet()
        self._listener = TcpListener(self.accept_stream)
        self._tcp_server = self._create_server(None)
        self._runner = web.ServerRunner(
            self._tcp_server, shutdown_timeout=_SHUTDOWN_TIMEOUT_SECONDS
        )
        self._handshake_tasks = BackgroundTasks()
        self._unauthenticated_streams: deque[socket.socket] = deque()
        self.on_heartbeat_timeout: Callable[[PeerChannel], None] = lambda _: None
        self.get_refusal: Callable[[MemberIdentity], SessionClosedError | None] = lambda _: None

    async def __aenter__(self) -> None:
        await self._runner.setup()
        self._connector = _StreamConnector(self._credentials.client_context)
        self._client = aiohttp.ClientSession(connector=self._connector)

    async def __aexit__(self, *_: object) -> None:
        await self.bind_hosts(set(), None)
        await self._handshake_tasks.close()
        detail = f"node {self._credentials.id} is stopping"
        for channel in list(self._channels):
            channel.mark_closed(SessionClosedError("gone", detail))
        await self._runner.cleanup()
        await self._client.close()

    @property
    def port(self) -> int:
        return self._listener.port

    def set_handlers(self, handlers: Mapping[str, ChannelHandler]) -> None:
        """Set the handler of each URL path. A channel is closed when its handler ends."""
        self._handlers = handlers

    def get_open_channels(self, peer_id: str) -> list[PeerChannel]:
        return [
            channel
            for channel in self._channels
            if channel.peer_id == peer_id and not channel.close_error
        ]

    def close_refused_channels(self) -> None:
        """Apply `get_refusal` to the open channels, on every link and of every role."""
        for channel in list(self._channels):
            if refusal := self.get_refusal(channel.peer_identity):
                channel.mark_closed(refusal)

    def abort_channels_on_addresses(self, local_hosts: set[str]) -> None:
        """Abort each channel whose local address is one of the removed `local_hosts`."""
        for channel in list(self._channels):
            if channel.local_host in local_hosts:
                detail = f"this node no longer has the address {channel.local_host}"
                channel.abort_connection(SessionClosedError("gone", detail))

    async def bind_hosts(self, hosts: set[str], port: int | None) -> None:
        """Listen on exactly `hosts`, as `TcpListener.bind_hosts` describes."""
        await self._listener.bind_hosts(hosts, port)

    def accept_stream(self, stream: socket.socket, tunnel: PacketTunnel | None = None) -> None:
        """Serve an incoming TCP connection, or an incoming stream of `tunnel`."""
        # The oldest is dropped, so that idle connections cannot lock a member out.
        if len(self._unauthenticated_streams) >= MAX_PENDING_HANDSHAKES:
            with suppress(OSError):
                self._unauthenticated_streams.popleft().shutdown(socket.SHUT_RDWR)
        self._unauthenticated_streams.append(stream)
        self._handshake_tasks.start_task(self._accept_handshake(stream, tunnel))

    async def connect_channel(self, host: str, port: int, path: str) -> PeerChannel:
        return await self.open_channel(await connect_to_any([host], port), path)

    async def open_channel(
        self, stream: socket.socket, path: str, tunnel: PacketTunnel | None = None
    ) -> PeerChannel:
        """Open a channel to `path` as the client, taking ownership of the connected `stream`."""
        address = tunnel.address if tunnel else _format_remote_address(stream)
        host_name = f"stream{id(stream)}"
        self._connector.streams[host_name] = stream
        try:
            websocket = await await_with_timeout(
                self._client.ws_connect(
                    f"wss://{host_name}{path}",
                    max_msg_size=limits.MAX_MESSAGE_BYTES,
                    headers={"Host": "opl"},
                ),
                _get_handshake_timeout_seconds(tunnel),
            )
        except _UntrustedCertificateError:
            raise SessionClosedError(
                "blocked", f"the node at {address} belongs to another fleet"
            ) from None
        except aiohttp.WSServerHandshakeError as error:
            raise SessionClosedError(
                "unsupported",
                f"the node at {address} does not support protocol version {PROTOCOL_VERSION} "
                f"(HTTP status {error.status})",
            ) from None
        except (aiohttp.ClientError, OSError):  # a timeout is an OSError
            raise SessionClosedError("gone", f"{address} does not answer the handshake") from None
        finally:
            if self._connector.streams.pop(host_name, None):
                stream.close()
        if websocket.get_extra_info("ssl_object") is None:
            await websocket.close()
            raise SessionClosedError("gone", f"the connection to {address} was lost")
        role = SessionRole.LEARNER if path == SESSION_PATH else None
        return await self._admit_channel(websocket, role, tunnel)

    async def _accept_handshake(self, stream: socket.socket, tunnel: PacketTunnel | None) -> None:
        with suppress(OSError):
            await asyncio.get_running_loop().connect_accepted_socket(
                self._create_server(tunnel) if tunnel else self._tcp_server,
                stream,
                ssl=self._credentials.server_context,
                ssl_handshake_timeout=_get_handshake_timeout_seconds(tunnel),
            )
        with suppress(ValueError):  # `accept_stream` has dropped it
            self._unauthenticated_streams.remove(stream)

    async def _handle_request(
        self, tunnel: PacketTunnel | None, request: web.BaseRequest
    ) -> web.StreamResponse:
        if (handler := self._handlers.get(request.path)) is None:
            raise web.HTTPNotFound
        # Weights do not compress, and trying would cost more than the rest of a training step.
        websocket = web.WebSocketResponse(max_msg_size=limits.MAX_MESSAGE_BYTES, compress=False)
        try:
            await websocket.prepare(request)
        except ConnectionError:
            return web.Response()
        if request.transport is None or websocket.get_extra_info("ssl_object") is None:
            return websocket
        _limit_send_buffers(request.transport)
        role = SessionRole.NEIGHBOUR if request.path == SESSION_PATH else None
        try:
            channel = await self._admit_channel(websocket, role, tunnel)
        except SessionClosedError:
            return websocket
        close_error = SessionClosedError("done", "")
        try:
            await handler(channel)
        except SessionClosedError as error:
            close_error = error
        finally:
            await channel.close(close_error)
        return websocket

    def _create_server(self, tunnel: PacketTunnel | None) -> web.Server:
        return web.Server(partial(self._handle_request, tunnel), access_log=None)

    async def _admit_channel(
        self, websocket: WebSocket, role: SessionRole | None, tunnel: PacketTunnel | None
    ) -> PeerChannel:
        """Return a channel on `websocket`, or close that and raise if the peer is refused."""
        channel_limits = ChannelLimits.for_connection(
            is_session=role is not None, is_bluetooth=tunnel is not None
        )
        try:
            channel = PeerChannel(
                websocket, role, tunnel, channel_limits, self.on_heartbeat_timeout
            )
        except SessionClosedError:
            await websocket.close()
            raise
        if refusal := self.get_refusal(channel.peer_identity):
            await channel.close(refusal)
            raise refusal
        self._channels.add(channel)
        return channel


class _UntrustedCertificateError(Exception):
    """The server's certificate is not from this fleet. aiohttp would wrap an `OSError`."""


class _StreamConnector(aiohttp.BaseConnector):
    """Gives aiohttp the connected sockets in `streams`, each under a unique host name."""

    def __init__(self, tls_context: SSLContext) -> None:
        super().__init__(limit=0, force_close=True)
        self._tls_context = tls_context
        self.streams: dict[str | None, socket.socket] = {}

    async def _create_connection(
        self, req: aiohttp.ClientRequest, traces: Any, timeout: Any
    ) -> ResponseHandler:
        if (stream := self.streams.pop(req.url.host, None)) is None:
            raise ConnectionResetError  # aiohttp repeats a request when the server disconnects
        try:
            transport, protocol = await self._loop.create_connection(
                self._factory, sock=stream, ssl=self._tls_context, server_hostname=""
            )
        except SSLCertVerificationError:
            raise _UntrustedCertificateError from None
        _limit_send_buffers(transport)
        return protocol


def _get_handshake_timeout_seconds(tunnel: PacketTunnel | None) -> float:
    return _BLUETOOTH_HANDSHAKE_TIMEOUT_SECONDS if tunnel else _IP_HANDSHAKE_TIMEOUT_SECONDS


def _format_remote_address(stream: socket.socket) -> str:
    try:
        address = stream.getpeername()
        return format_address(format_host(address), address[1])
    except OSError:  # the connection has been reset
        return "the peer's address"


def _limit_send_buffers(transport: asyncio.Transport) -> None:
    """Keep the buffers small, so that a writer notices a slow or stalled link."""
    transport.set_write_buffer_limits(limits.CHUNK_BYTES)
    stream = transport.get_extra_info("socket")
    with suppress(OSError):
        if stream and stream.family != socket.AF_UNIX:
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            stream.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, 2 * limits.CHUNK_BYTES)
