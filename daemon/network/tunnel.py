"""Byte streams between two nodes, multiplexed over small packets that arrive whole and in order.

Each stream ends in a socket, so TLS and WebSockets run over it as they do over TCP. A packet is a
16-bit header with the stream ID, and then content. A packet without content closes its stream.
"""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

from opl.daemon.runtime.concurrency import wait_up_to
from opl.protocol.errors import SessionClosedError

StreamCallback: TypeAlias = Callable[[socket.socket, "PacketTunnel"], None]

MAX_STREAMS = 8  # presence and one session in each direction, plus streams that are closing

_HEADER_BYTES = 2
_OPEN_FLAG = 0x8000  # in the header of a stream's first packet; stream IDs are below it
_SEND_BUFFER_BYTES = 8192


class PacketTunnel:
    """One side of a tunnel. `on_stream` receives each stream that the other side opens."""

    def __init__(self, address: str, *, is_initiator: bool, on_stream: StreamCallback) -> None:
        self.address = address
        self.is_closed = False
        self._on_stream = on_stream
        self._last_stream_id = int(is_initiator)  # the initiator's stream IDs are odd
        # The tunnel's end of each stream's socket pair, by stream ID, in round-robin order.
        self._sockets: dict[int, socket.socket] = {}
        self._unannounced_stream_ids: set[int] = set()
        self._rejected_stream_ids: set[int] = set()  # a closing packet is due for each
        self._wake_event = asyncio.Event()

    @property
    def stream_count(self) -> int:
        return len(self._sockets)

    def open_stream(self) -> socket.socket:
        """Return the socket of a new stream, which the other side learns of by its first packet."""
        if self.is_closed:
            raise SessionClosedError("gone", f"the Bluetooth link to {self.address} was lost")
        if self.stream_count >= MAX_STREAMS:
            raise SessionClosedError(
                "gone", f"the Bluetooth link to {self.address} has all {MAX_STREAMS} streams in use"
            )
        stream_id = (self._last_stream_id + 2) % _OPEN_FLAG
        while stream_id in self._sockets:  # the IDs have wrapped around to an open stream
            stream_id = (stream_id + 2) % _OPEN_FLAG
        self._last_stream_id = stream_id
        self._unannounced_stream_ids.add(stream_id)
        self._wake_event.set()
        return self._add_stream(stream_id)

    def pop_outgoing_packet(self, max_bytes: int) -> bytes:
        """Return the next packet to send, of at most `max_bytes`, or b"" if there is none."""
        if self._rejected_stream_ids:
            return self._rejected_stream_ids.pop().to_bytes(_HEADER_BYTES, "big")
        for stream_id, tunnel_socket in list(self._sockets.items()):
            try:
                content = tunnel_socket.recv(max_bytes - _HEADER_BYTES)
            except BlockingIOError:
                continue
            except OSError:
                content = b""
            header = stream_id
            if stream_id in self._unannounced_stream_ids:
                self._unannounced_stream_ids.remove(stream_id)
                header |= _OPEN_FLAG
            if content:
                self._sockets[stream_id] = self._sockets.pop(stream_id)  # moves it to the end
            else:
                self._remove_stream(stream_id)
            return header.to_bytes(_HEADER_BYTES, "big") + content
        return b""

    def feed_incoming_packet(self, packet: bytes) -> None:
        """Deliver `packet` to its stream. Opening an invalid stream ID closes the tunnel."""
        if self.is_closed or len(packet) < _HEADER_BYTES:
            return
        header = int.from_bytes(packet[:_HEADER_BYTES], "big")
        stream_id = header & ~_OPEN_FLAG
        content = packet[_HEADER_BYTES:]
        if header & _OPEN_FLAG and content:
            self._accept_stream(stream_id)
        if stream_id not in self._sockets:
            return
        if not content:
            self._remove_stream(stream_id)
            return
        # A stream that was closed locally stays, because its last output has yet to be sent.
        with suppress(ConnectionError):
            try:
                self._sockets[stream_id].sendall(content)
            except BlockingIOError:  # a stream that is not read must not stall the others
                self._remove_stream(stream_id)
                self._rejected_stream_ids.add(stream_id)

    async def wait_for_outgoing_data(self, timeout_seconds: float) -> None:
        """Wait until `pop_outgoing_packet` may return a packet, or for `timeout_seconds`."""
        loop = asyncio.get_running_loop()
        self._wake_event.clear()
        for tunnel_socket in self._sockets.values():
            loop.add_reader(tunnel_socket, self._wake_event.set)
        try:
            await wait_up_to(self._wake_event.wait(), timeout_seconds)
        finally:
            for tunnel_socket in self._sockets.values():
                loop.remove_reader(tunnel_socket)

    def close(self) -> None:
        self.is_closed = True
        self._wake_event.set()
        for stream_id in list(self._sockets):
            self._remove_stream(stream_id)

    def _accept_stream(self, stream_id: int) -> None:
        is_local_id = stream_id % 2 == self._last_stream_id % 2
        if is_local_id or stream_id in self._sockets:
            self.close()
        elif self.stream_count >= MAX_STREAMS:
            self._rejected_stream_ids.add(stream_id)
        else:
            self._on_stream(self._add_stream(stream_id), self)

    def _add_stream(self, stream_id: int) -> socket.socket:
        tunnel_socket, stream = socket.socketpair()
        tunnel_socket.setblocking(False)
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        self._sockets[stream_id] = tunnel_socket
        return stream

    def _remove_stream(self, stream_id: int) -> None:
        tunnel_socket = self._sockets.pop(stream_id)
        self._unannounced_stream_ids.discard(stream_id)
        asyncio.get_running_loop().remove_reader(tunnel_socket)
        tunnel_socket.close()
