"""Framing between the daemon and its child processes: a JSON message and a binary payload."""

import asyncio
import struct
from collections.abc import Callable

from pydantic import BaseModel

from opl.protocol.errors import InvalidInputError

_HEADER = struct.Struct("<II")  # the sizes of the message and the payload, in bytes


def encode_frame(message: BaseModel, payload: bytes = b"") -> tuple[bytes, bytes]:
    """Return the two parts to write in order. `payload` is not copied."""
    message_json = message.model_dump_json().encode()
    return _HEADER.pack(len(message_json), len(payload)) + message_json, payload


async def read_frame(
    reader: asyncio.StreamReader, max_message_bytes: int | None = None
) -> tuple[bytes, bytes]:
    """Return the next message's JSON and payload. Raise `EOFError` if the stream ends first.

    JSON of over `max_message_bytes` raises `InvalidInputError`, and the stream is then unusable.
    """
    message_size, payload_size = _HEADER.unpack(await reader.readexactly(_HEADER.size))
    if max_message_bytes is not None and message_size > max_message_bytes:
        raise InvalidInputError(
            f"a child process's message must be at most {max_message_bytes} bytes, "
            f"got {message_size}"
        )
    return await reader.readexactly(message_size), await reader.readexactly(payload_size)


def read_frame_blocking(read_bytes: Callable[[int], bytes]) -> tuple[bytes, bytes]:
    """Like `read_frame`, with a blocking `read_bytes(max_size)` that returns b"" at the end."""

    def read_exactly(size: int) -> bytes:
        content = b""
        while len(content) < size:
            chunk = read_bytes(size - len(content))
            if not chunk:
                raise EOFError(f"stream ended after {len(content)} of {size} bytes")
            content += chunk
        return content

    message_size, payload_size = _HEADER.unpack(read_exactly(_HEADER.size))
    return read_exactly(message_size), read_exactly(payload_size)
