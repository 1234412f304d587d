"""`PeerChannel` over a TLS WebSocket on loopback, against a peer that sends raw frames."""

import asyncio
import json
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import get_args

import aiohttp
import pytest
from aiohttp import WSMsgType, web

from opl.daemon.network.channel import ChannelLimits, PeerChannel
from opl.protocol import limits
from opl.protocol.errors import SessionClosedError
from opl.protocol.identity import FleetIdentity
from opl.protocol.messages import (
    AcceptMessage,
    CloseMessage,
    HeartbeatMessage,
    HelloMessage,
    InvitationMessage,
    ManifestMessage,
    NodeProfile,
    ShardMessage,
    ShardRequest,
)
from opl.protocol.session import SessionRole
from opl.protocol.shards import ModelManifest, ModelPartName, compute_digest
from tests.system.protocol_client import create_credentials

FLEET = FleetIdentity(bytes(range(32)))
TIMEOUT_SECONDS = 60  # only a failing test waits this long
RELAXED_LIMITS = ChannelLimits(
    heartbeat_seconds=1e9, read_timeout_seconds=TIMEOUT_SECONDS, overdue_seconds=TIMEOUT_SECONDS
)
SHARD = bytes(range(256)) * 600  # two chunks and part of a third
DIGEST = compute_digest(SHARD)
MANIFEST = ModelManifest.from_parts(dict.fromkeys(get_args(ModelPartName), SHARD), compute_digest)


@dataclass
class ChannelWithRawPeer:
    channel: PeerChannel
    peer_id: str
    peer_websocket: web.WebSocketResponse
    timeout_reports: asyncio.Queue  # the channel's `close_error` at each `on_heartbeat_timeout`

    async def send_frames(self, *frames):
        """Send each of `frames` from the peer: bytes as they are, a message as JSON."""
        for frame in frames:
            if isinstance(frame, bytes):
                await self.peer_websocket.send_bytes(frame)
            else:
                await self.peer_websocket.send_str(frame.model_dump_json())

    async def receive_frame(self):
        return await self.peer_websocket.receive(TIMEOUT_SECONDS)

    async def receive_error(self):
        """Return the error that the channel raises in place of its next message."""
        with pytest.raises(SessionClosedError) as raised:
            await self.channel.receive_message(TIMEOUT_SECONDS)
        return raised.value


@pytest.fixture
async def open_link():
    """A function that opens a channel with `role`, and with `limit_changes` to relaxed limits."""
    async with AsyncExitStack() as stack:

        async def open_channel(role=None, **limit_changes):
            accepted_websocket = asyncio.get_running_loop().create_future()
            test_finished = asyncio.Event()

            async def handle_request(request):
                websocket = web.WebSocketResponse()
                await websocket.prepare(request)
                accepted_websocket.set_result(websocket)
                await test_finished.wait()
                return websocket

            peer_credentials = create_credentials(FLEET)
            runner = web.ServerRunner(web.Server(handle_request))
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            tls_context = peer_credentials.server_context
            await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls_context).start()
            client = await stack.enter_async_context(aiohttp.ClientSession())
            websocket = await client.ws_connect(
                f"wss://127.0.0.1:{runner.addresses[0][1]}",
                ssl=create_credentials(FLEET).client_context,
            )
            timeout_reports = asyncio.Queue()
            channel = PeerChannel(
                websocket,
                role,
                None,
                replace(RELAXED_LIMITS, **limit_changes),
                lambda channel: timeout_reports.put_nowait(channel.close_error),
            )
            stack.push_async_callback(channel.close, SessionClosedError("done", ""))
            stack.callback(test_finished.set)
            return ChannelWithRawPeer(
                channel, peer_credentials.id, await accepted_websocket, timeout_reports
            )

        yield open_channel


async def start_download(open_link, **limit_changes):
    """Return a link whose channel is the neighbour, and has requested `SHARD`."""
    link = await open_link(SessionRole.NEIGHBOUR, **limit_changes)
    await link.send_frames(InvitationMessage(labels=("coat",)))
    await link.channel.expect_message(InvitationMessage, TIMEOUT_SECONDS)
    await link.channel.send_message(AcceptMessage())
    await link.send_frames(ManifestMessage(manifest=MANIFEST))
    await link.channel.expect_message(ManifestMessage, TIMEOUT_SECONDS)
    await link.channel.send_message(ShardRequest(digests=(DIGEST,)))
    return link


async def test_payload_is_announced_and_sent_in_chunks(open_link):
    link = await open_link()
    assert (link.channel.peer_id, link.channel.host) == (link.peer_id, "127.0.0.1")
    await link.channel.send_message(ShardMessage(digest=DIGEST), SHARD)
    header, *chunks = [(await link.receive_frame()).data for _ in range(4)]
    assert json.loads(header)["payload"] == len(SHARD)
    assert [len(chunk) for chunk in chunks[:2]] == [limits.CHUNK_BYTES] * 2
    assert b"".join(chunks) == SHARD
    assert link.channel.traffic.sent_bytes == len(header) + len(SHARD)


async def test_payload_is_reassembled_around_heartbeats(open_link):
    link = await start_download(open_link)
    header = ShardMessage(digest=DIGEST, payload=len(SHARD))
    await link.send_frames(header, SHARD[:1], HeartbeatMessage(), SHARD[1:])
    assert await link.channel.expect_message(ShardMessage, TIMEOUT_SECONDS) == (header, SHARD)
    assert link.channel.traffic.received_bytes > len(SHARD)


@pytest.mark.parametrize(
    ("frames", "expected_detail"),
    [
        ([bytes(60), bytes(41)], "sent 101 payload bytes, expected 100"),
        ([bytes(60), AcceptMessage()], "sent accept after 60 of 100 payload bytes"),
    ],
)
async def test_payload_of_the_wrong_length_is_a_fault(open_link, frames, expected_detail):
    link = await start_download(open_link)
    await link.send_frames(ShardMessage(digest=DIGEST, payload=100), *frames)
    error = await link.receive_error()
    assert (error.reason, str(error)) == ("fault", f"peer {link.peer_id} {expected_detail}")


async def test_disconnection_within_a_payload_is_a_lost_connection(open_link):
    link = await start_download(open_link)
    await link.send_frames(ShardMessage(digest=DIGEST, payload=100), bytes(60))
    await link.peer_websocket.close()
    error = await link.receive_error()
    assert error.reason == "gone"
    assert str(error) == f"the connection to peer {link.peer_id} at 127.0.0.1 was lost"


async def test_payload_below_the_minimum_rate_ends_the_connection(open_link):
    link = await start_download(open_link, read_timeout_seconds=0.05, min_bytes_per_second=1e6)
    await link.send_frames(ShardMessage(digest=DIGEST, payload=len(SHARD)))
    receiver = asyncio.create_task(link.receive_error())
    while not receiver.done():
        await link.send_frames(b"x")
        await asyncio.wait([receiver], timeout=0.01)
    assert receiver.result().reason == "gone"
    assert "at under 1000000 bytes a second" in str(receiver.result())


@pytest.mark.parametrize(
    ("role", "frame", "expected_detail"),
    [
        (None, bytes(7), "sent 7 payload bytes that no message announced"),
        (None, HelloMessage(port=1, payload=7), "announced 7 payload bytes outside a session"),
        (SessionRole.NEIGHBOUR, AcceptMessage(), "sent accept while the session was new"),
    ],
)
async def test_frame_that_the_state_does_not_allow_is_a_fault(
    open_link, role, frame, expected_detail
):
    link = await open_link(role)
    await link.send_frames(frame)
    error = await link.receive_error()
    assert error.reason == "fault"
    assert expected_detail in str(error)


async def test_invalid_json_is_a_fault(open_link):
    link = await open_link()
    await link.peer_websocket.send_str("{")
    assert (await link.receive_error()).reason == "fault"


async def test_expect_message_rejects_another_type(open_link):
    link = await open_link()
    await link.send_frames(NodeProfile(name="peer", run="0"))
    expected_detail = f"peer {link.peer_id} sent profile, expected hello"
    with pytest.raises(SessionClosedError, match=expected_detail) as raised:
        await link.channel.expect_message(HelloMessage, TIMEOUT_SECONDS)
    assert raised.value.reason == "fault"


async def test_receive_timeout_leaves_the_channel_open(open_link):
    link = await open_link()
    assert await link.channel.receive_message(0.001) is None
    with pytest.raises(SessionClosedError, match="sent no hello"):
        await link.channel.expect_message(HelloMessage, 0.001)
    await link.send_frames(HelloMessage(port=1))
    await link.channel.expect_message(HelloMessage, TIMEOUT_SECONDS)


async def test_close_reason_of_the_peer_is_raised_after_the_queued_messages(open_link):
    link = await open_link()
    channel_closed = asyncio.Event()
    link.channel.on_closed = channel_closed.set
    close_message = CloseMessage(reason="hot", detail="at 85 °C", retry_after=30)
    await link.send_frames(HelloMessage(port=1), close_message)
    await channel_closed.wait()
    await link.channel.expect_message(HelloMessage, TIMEOUT_SECONDS)
    error = await link.receive_error()
    assert CloseMessage.from_error(error) == close_message
    with pytest.raises(SessionClosedError, match="at 85 °C"):
        await link.channel.send_message(HelloMessage(port=1))


async def test_close_sends_the_first_recorded_error(open_link):
    link = await open_link()
    link.channel.mark_closed(SessionClosedError("yield", "the lease is over", 2))
    close_task = asyncio.create_task(link.channel.close(SessionClosedError("done", "")))
    close_message = CloseMessage.model_validate_json((await link.receive_frame()).data)
    assert close_message == CloseMessage(reason="yield", detail="the lease is over", retry_after=2)
    assert (await link.receive_frame()).type is WSMsgType.CLOSE
    await close_task


async def test_abort_sends_no_close_message(open_link):
    link = await open_link()
    link.channel.abort_connection(SessionClosedError("gone", "the link dropped"))
    assert (await link.receive_frame()).type in (WSMsgType.CLOSED, WSMsgType.ERROR)
    assert str(await link.receive_error()) == "the link dropped"


async def test_idle_channel_sends_heartbeats(open_link):
    link = await open_link(heartbeat_seconds=0.01)
    for _ in range(3):
        assert (await link.receive_frame()).json() == {"type": "heartbeat"}


async def test_heartbeat_clears_the_overdue_state(open_link):
    link = await open_link(overdue_seconds=0.2, poll_seconds=0.01)
    assert await link.timeout_reports.get() is None
    assert link.channel.is_heartbeat_overdue
    await link.send_frames(HeartbeatMessage())
    # Only a change from not overdue to overdue is reported.
    assert await asyncio.wait_for(link.timeout_reports.get(), TIMEOUT_SECONDS / 2) is None
    assert link.channel.close_error is None


async def test_read_timeout_aborts_the_connection(open_link):
    link = await open_link(overdue_seconds=0.02, read_timeout_seconds=0.1, poll_seconds=0.01)
    error = await link.receive_error()
    assert error.reason == "gone"
    assert str(error) == f"peer {link.peer_id} at 127.0.0.1 sent no frame for 0.1 s"
    reports = [link.timeout_reports.get_nowait() for _ in range(link.timeout_reports.qsize())]
    assert reports[-1] is error
    assert (await link.receive_frame()).type in (WSMsgType.CLOSED, WSMsgType.ERROR)


async def test_message_rate_over_the_limit_is_a_fault(open_link):
    link = await open_link(max_messages_per_second=10)
    await link.send_frames(*[HeartbeatMessage()] * 9, HelloMessage(port=1))
    await link.channel.expect_message(HelloMessage, TIMEOUT_SECONDS)
    await link.send_frames(*[HeartbeatMessage()] * 100)
    error = await link.receive_error()
    assert error.reason == "fault"
    assert str(error) == f"peer {link.peer_id} sent over 10 messages a second"


async def test_full_chunks_do_not_count_towards_the_rate_limit(open_link):
    link = await start_download(open_link, max_messages_per_second=3)
    chunks = [bytes(limits.CHUNK_BYTES)] * (limits.SHARD_BYTES // limits.CHUNK_BYTES)
    await link.send_frames(ShardMessage(digest=DIGEST, payload=limits.SHARD_BYTES), *chunks)
    _, payload = await link.channel.expect_message(ShardMessage, TIMEOUT_SECONDS)
    assert len(payload) == limits.SHARD_BYTES


@pytest.mark.parametrize(
    ("is_session", "is_bluetooth", "expected_limits"),
    [
        (True, False, ChannelLimits(2, read_timeout_seconds=8, overdue_seconds=4)),
        (False, False, ChannelLimits(5, read_timeout_seconds=12, overdue_seconds=7)),
        (True, True, ChannelLimits(2, read_timeout_seconds=60, overdue_seconds=60)),
    ],
)
def test_limits_depend_on_the_connection_type(is_session, is_bluetooth, expected_limits):
    actual = ChannelLimits.for_connection(is_session=is_session, is_bluetooth=is_bluetooth)
    assert actual == expected_limits
