"""Messages with payloads over one WebSocket, with heartbeats, timeouts and rate limits."""

import asyncio
import io
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

from aiohttp import ClientError, ClientWebSocketResponse, WSMessage, WSMsgType, web

from opl.daemon.network.interfaces import format_host
from opl.daemon.network.tunnel import PacketTunnel
from opl.daemon.runtime.concurrency import cancel_tasks
from opl.protocol import limits
from opl.protocol.errors import InvalidInputError, SessionClosedError
from opl.protocol.identity import CertificateFields, MemberIdentity
from opl.protocol.messages import CloseMessage, HeartbeatMessage, WireMessage
from opl.protocol.parser import parse_message
from opl.protocol.session import SessionRole, SessionStateMachine

WebSocket: TypeAlias = ClientWebSocketResponse | web.WebSocketResponse
_MessageT = TypeVar("_MessageT", bound=WireMessage)

_HEARTBEAT_FRAME = '{"type":"heartbeat"}'
_HEARTBEAT_GRACE_SECONDS = 2.0  # by which a heartbeat may be late before it is overdue
_CLOSE_TIMEOUT_SECONDS = 1.0  # for the `close` message to be sent or read
_MAX_BUFFERED_BYTES = 4 * limits.CHUNK_BYTES  # in the send buffers ahead of a frame
_RETRANSMISSION_ROUND_TRIPS = 3  # that TCP takes to replace a lost packet
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # struct linger: enabled, with a timeout of 0
# From struct tcp_info: last_data_recv (milliseconds), rtt (microseconds) and data_segs_in.
_TCP_INFO = struct.Struct("52xI12xI80xI")


@dataclass
class TrafficCounter:
    """The sizes of a channel's frames, without WebSocket and TLS overhead."""

    sent_bytes: int = 0
    received_bytes: int = 0

    @property
    def total_bytes(self) -> int:
        return self.sent_bytes + self.received_bytes


@dataclass(frozen=True)
class ChannelLimits:
    """The intervals, timeouts and rates that a channel enforces."""

    heartbeat_seconds: float
    read_timeout_seconds: float
    overdue_seconds: float  # the silence after which the heartbeat is overdue
    poll_seconds: float = 1.0  # between checks of the socket while a frame is late
    max_messages_per_second: int = limits.MAX_MESSAGES_PER_SECOND
    min_bytes_per_second: float = limits.MIN_BYTES_PER_SECOND

    @classmethod
    def for_connection(cls, *, is_session: bool, is_bluetooth: bool) -> "ChannelLimits":
        """Return the protocol's limits for a session or a presence connection."""
        if is_session:
            heartbeat_seconds = limits.SESSION_HEARTBEAT_SECONDS
            timeout_seconds = limits.SESSION_READ_TIMEOUT_SECONDS
        else:
            heartbeat_seconds = limits.PRESENCE_HEARTBEAT_SECONDS
            timeout_seconds = limits.PRESENCE_READ_TIMEOUT_SECONDS
        overdue_seconds = heartbeat_seconds + _HEARTBEAT_GRACE_SECONDS
        if is_bluetooth:
            timeout_seconds = overdue_seconds = limits.BLUETOOTH_READ_TIMEOUT_SECONDS
        return cls(heartbeat_seconds, timeout_seconds, overdue_seconds)


class _TcpStatistics(NamedTuple):
    idle_seconds: float  # since the stream last advanced
    packet_count: int  # received so far, in any order
    round_trip_seconds: float


class PeerChannel:
    """A connection to an authenticated peer: a session if it has a `role`, otherwise presence.

    In a session, each message in either direction is validated by a `SessionStateMachine`.
    `on_heartbeat_timeout` is called when a heartbeat becomes overdue, and again if the read
    timeout ends the connection.
    """

    def __init__(
        self,
        websocket: WebSocket,
        role: SessionRole | None,
        tunnel: PacketTunnel | None,
        channel_limits: ChannelLimits,
        on_heartbeat_timeout: Callable[["PeerChannel"], None],
    ) -> None:
        self._websocket = websocket
        self._socket = websocket.get_extra_info("socket")
        self._role = role
        self._limits = channel_limits
        self._on_heartbeat_timeout = on_heartbeat_timeout
        self._loop = asyncio.get_running_loop()
        self._state_machine = SessionStateMachine()
        # None wakes the receiver, for a timeout or a close.
        self._inbox: asyncio.Queue[tuple[WireMessage, bytes] | None] = asyncio.Queue(2)
        self._rate_window_second = 0
        self._rate_window_frame_count = 0

        self.peer_identity = _read_peer_identity(websocket)
        self.peer_id = self.peer_identity.node_id
        self.tunnel = tunnel
        self.host = tunnel.address if tunnel else format_host(websocket.get_extra_info("peername"))
        self.local_host: str = "" if tunnel else websocket.get_extra_info("sockname")[0]
        self.is_heartbeat_overdue = False
        self.last_frame_at = self._loop.time()  # when the last complete frame arrived
        self.traffic = TrafficCounter()
        self.close_error: SessionClosedError | None = None
        self.on_closed: Callable[[], object] = lambda: None

        self._reader_task = asyncio.create_task(self._read_messages())
        self._heartbeat_task = asyncio.create_task(self._send_heartbeats())

    @property
    def is_session(self) -> bool:
        return self._role is not None

    @property
    def is_bluetooth(self) -> bool:
        return self.tunnel is not None

    @property
    def read_timeout_seconds(self) -> float:
        return self._limits.read_timeout_seconds

    async def send_message(self, message: WireMessage, payload: bytes = b"") -> None:
        """Send `message` as a text frame, followed by `payload` in binary frames."""
        if self.close_error:
            raise self.close_error
        if payload:
            message = message.model_copy(update={"payload": len(payload)})
        if self._role:
            self._state_machine.apply_message(self._role, message)
        await self._write_frame(message.model_dump_json())
        for offset in range(0, len(payload), limits.CHUNK_BYTES):
            await self._write_frame(payload[offset : offset + limits.CHUNK_BYTES])

    async def receive_message(self, timeout_seconds: float) -> tuple[WireMessage, bytes] | None:
        """Return the next message and its payload, or None after at most `timeout_seconds`.

        A closed channel returns the messages that it has queued, and then raises `close_error`.
        """
        if self.close_error and self._inbox.empty():
            raise self.close_error
        timer = self._loop.call_later(timeout_seconds, self._wake_receiver)
        try:
            received = await self._inbox.get()
        finally:
            timer.cancel()
        if received is None and self.close_error:
            raise self.close_error
        return received

    async def expect_message(
        self, message_type: type[_MessageT], timeout_seconds: float
    ) -> tuple[_MessageT, bytes]:
        """Return the next message and its payload. A timeout or another type is a fault."""
        deadline = self._loop.time() + timeout_seconds
        while (received := await self.receive_message(deadline - self._loop.time())) is None:
            if self._loop.time() >= deadline:
                raise self._create_fault(
                    f"sent no {message_type.get_wire_type()} in {timeout_seconds:.0f} s"
                )
        message, payload = received
        if not isinstance(message, message_type):
            raise self._create_fault(
                f"sent {message.get_wire_type()}, expected {message_type.get_wire_type()}"
            )
        return message, payload

    def get_idle_seconds(self) -> float:
        """Return the seconds since TCP delivered a byte, even one of an incomplete frame."""
        return self._read_tcp_statistics().idle_seconds

    def mark_closed(self, error: SessionClosedError) -> None:
        """Make sends and receives raise `error`. The channel's owner must still call `close`."""
        if self.close_error is None:
            self.close_error = error
            self._wake_receiver()
            self.on_closed()

    def abort_connection(self, error: SessionClosedError) -> None:
        """Reset the connection, without a `close` message and without sending queued data."""
        self.mark_closed(error)
        with suppress(OSError):
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self._shut_down_socket()

    async def close(self, error: SessionClosedError) -> None:
        """Send `close_error`, or else `error`, if the peer is reachable, and disconnect."""
        self.on_closed = lambda: None
        self.mark_closed(error)
        timer = self._loop.call_later(_CLOSE_TIMEOUT_SECONDS, self._shut_down_socket)
        try:
            await cancel_tasks([self._reader_task, self._heartbeat_task])
            close_message = CloseMessage.from_error(self.close_error or error)
            with suppress(SessionClosedError):
                await self._write_frame(close_message.model_dump_json())
            await self._websocket.close()
        except BaseException:
            self._shut_down_socket()
            raise
        finally:
            timer.cancel()

    async def _send_heartbeats(self) -> None:
        interval_seconds = self._limits.heartbeat_seconds
        with suppress(SessionClosedError):
            while True:
                # Aligned to multiples of the interval, all channels share one wake-up.
                await asyncio.sleep(interval_seconds - self._loop.time() % interval_seconds)
                await self._write_frame(_HEARTBEAT_FRAME)

    async def _write_frame(self, frame: str | bytes) -> None:
        transfer_seconds = (len(frame) + _MAX_BUFFERED_BYTES) / self._limits.min_bytes_per_second
        timeout_seconds = self.read_timeout_seconds + transfer_seconds
        timer = self._loop.call_later(timeout_seconds, self._shut_down_socket)
        try:
            if isinstance(frame, str):
                await self._websocket.send_str(frame)
            else:
                await self._websocket.send_bytes(frame)
        except (OSError, ClientError):
            # The peer may have sent a `close` message that the reader has yet to parse.
            await asyncio.wait([self._reader_task], timeout=_CLOSE_TIMEOUT_SECONDS)
            raise self.close_error or self._create_connection_lost_error() from None
        finally:
            timer.cancel()
        self.traffic.sent_bytes += len(frame)

    async def _read_messages(self) -> None:
        try:
            while True:
                frame = await self._read_frame()
                if isinstance(frame, bytes):
                    raise self._create_fault(
                        f"sent {len(frame)} payload bytes that no message announced"
                    )
                if (message := _parse_text_frame(frame)) is None:
                    continue
                if self._role:
                    self._state_machine.apply_message(self._role.opposite, message)
                elif message.payload:
                    raise self._create_fault(
                        f"announced {message.payload} payload bytes outside a session"
                    )
                await self._inbox.put((message, await self._read_payload(message.payload)))
        except SessionClosedError as error:
            self.mark_closed(error)
            if error.reason == "gone":
                self._shut_down_socket()

    async def _read_payload(self, expected_bytes: int) -> bytes:
        min_rate = self._limits.min_bytes_per_second
        rate_enforced_at = self._loop.time() + self.read_timeout_seconds
        payload = io.BytesIO()
        received_bytes = 0
        while received_bytes < expected_bytes:
            frame = await self._read_frame()
            if isinstance(frame, bytes):
                received_bytes += payload.write(frame)
            elif message := _parse_text_frame(frame):
                raise self._create_fault(
                    f"sent {message.get_wire_type()} "
                    f"after {received_bytes} of {expected_bytes} payload bytes"
                )
            if received_bytes < (self._loop.time() - rate_enforced_at) * min_rate:
                raise SessionClosedError(
                    "gone",
                    f"peer {self.peer_id} sent a payload of {expected_bytes} bytes "
                    f"at under {min_rate:.0f} bytes a second",
                )
        if received_bytes > expected_bytes:
            raise self._create_fault(
                f"sent {received_bytes} payload bytes, expected {expected_bytes}"
            )
        return payload.getvalue()  # shares the buffer, so the payload is not copied again

    async def _read_frame(self) -> str | bytes:
        """Return the content of the next text or binary frame."""
        frame = await self._wait_for_frame()
        if frame.type is WSMsgType.ERROR and not isinstance(frame.data, OSError):
            raise self._create_fault(f"sent an invalid frame: {frame.data}")
        if frame.type not in (WSMsgType.TEXT, WSMsgType.BINARY):
            raise self._create_connection_lost_error()
        content: str | bytes = frame.data
        self.traffic.received_bytes += len(content)
        self.last_frame_at = self._loop.time()
        if len(content) < limits.CHUNK_BYTES:  # a fast link carries full chunks at any rate
            self._enforce_rate_limit()
        return content

    def _enforce_rate_limit(self) -> None:
        current_second = int(self.last_frame_at)
        if current_second != self._rate_window_second:
            self._rate_window_second = current_second
            self._rate_window_frame_count = 0
        self._rate_window_frame_count += 1
        max_frame_count = self._limits.max_messages_per_second
        if self._rate_window_frame_count > max_frame_count:
            raise self._create_fault(f"sent over {max_frame_count} messages a second")

    async def _wait_for_frame(self) -> WSMessage:
        """Return the next frame, or abort the connection after the read timeout.

        On a slow link one frame takes longer than that timeout, so any TCP packet restarts it.
        """
        poll_seconds = self._limits.poll_seconds
        overdue_seconds = self._limits.overdue_seconds
        max_frame_seconds = limits.CHUNK_BYTES / self._limits.min_bytes_per_second
        last_packet_at = self._loop.time()
        frame_deadline = last_packet_at + self.read_timeout_seconds + max_frame_seconds
        previous_packet_count = None
        wait_seconds = overdue_seconds - poll_seconds
        while wait_seconds > 0:
            with suppress(asyncio.TimeoutError):  # aiohttp's; not the built-in one in Python 3.10
                frame = await self._websocket.receive(wait_seconds)
                self.is_heartbeat_overdue = False
                return frame

            now = self._loop.time()
            statistics = self._read_tcp_statistics()
            if previous_packet_count in (None, statistics.packet_count):
                last_packet_at = max(last_packet_at, now - statistics.idle_seconds)
            else:
                last_packet_at = now  # packets that arrive out of order do not reset the idle time
            previous_packet_count = statistics.packet_count
            retransmission_seconds = min(
                _RETRANSMISSION_ROUND_TRIPS * statistics.round_trip_seconds,
                self.read_timeout_seconds,
            )
            silent_seconds = now - last_packet_at - retransmission_seconds
            wait_seconds = min(
                poll_seconds, self.read_timeout_seconds - silent_seconds, frame_deadline - now
            )
            was_overdue = self.is_heartbeat_overdue
            self.is_heartbeat_overdue = silent_seconds >= overdue_seconds
            if self.is_heartbeat_overdue and not was_overdue and wait_seconds > 0:
                self._on_heartbeat_timeout(self)

        error = SessionClosedError(
            "gone",
            f"peer {self.peer_id} at {self.host} sent no frame for {self.read_timeout_seconds:g} s",
        )
        self.abort_connection(error)
        self._on_heartbeat_timeout(self)
        raise error

    def _read_tcp_statistics(self) -> _TcpStatistics:
        """Return the kernel's statistics. A tunnel or a closed socket counts as timed out."""
        try:
            tcp_info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            idle_milliseconds, round_trip_microseconds, packet_count = _TCP_INFO.unpack(tcp_info)
        except (OSError, struct.error):
            return _TcpStatistics(self.read_timeout_seconds, 0, 0.0)
        return _TcpStatistics(idle_milliseconds / 1e3, packet_count, round_trip_microseconds / 1e6)

    def _wake_receiver(self) -> None:
        if self._inbox.empty():
            self._inbox.put_nowait(None)

    def _shut_down_socket(self) -> None:
        """Fail any write that is blocked because the peer does not read."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _create_fault(self, description: str) -> SessionClosedError:
        return SessionClosedError("fault", f"peer {self.peer_id} {description}")

    def _create_connection_lost_error(self) -> SessionClosedError:
        return SessionClosedError(
            "gone", f"the connection to peer {self.peer_id} at {self.host} was lost"
        )


def _read_peer_identity(websocket: WebSocket) -> MemberIdentity:
    """Return what the peer's certificate states. The TLS handshake has verified its chain."""
    certificate_der = websocket.get_extra_info("ssl_object").getpeercert(binary_form=True)
    try:
        return MemberIdentity.from_certificate(CertificateFields.from_der(certificate_der))
    except InvalidInputError as error:
        raise SessionClosedError("fault", str(error)) from None


def _parse_text_frame(text: str) -> WireMessage | None:
    """Return the message, or None for a heartbeat. Raise the error that a `close` reports.

    Those two are valid at any time, even between the frames of a payload.
    """
    message = parse_message(text)
    if isinstance(message, CloseMessage):
        raise message.to_error()
    return None if isinstance(message, HeartbeatMessage) else message
