"""The framing between the daemon and its child processes."""

import asyncio

import pytest
from pydantic import RootModel

from opl.daemon.runtime.ipc import encode_frame, read_frame
from opl.protocol.errors import InvalidInputError


async def test_size_limit_applies_to_message_and_not_to_payload():
    reader = asyncio.StreamReader()
    for text in ("abc", "abcd"):
        reader.feed_data(b"".join(encode_frame(RootModel[str](text), bytes(100))))
    assert await read_frame(reader, max_message_bytes=5) == (b'"abc"', bytes(100))
    with pytest.raises(InvalidInputError, match="at most 5 bytes, got 6"):
        await read_frame(reader, max_message_bytes=5)
