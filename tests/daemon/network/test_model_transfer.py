"""Local storage errors during a model transfer, on real transports over loopback."""

import asyncio
import shutil
from contextlib import AsyncExitStack
from typing import get_args

import pytest

from opl.daemon.network.model_transfer import fetch_model, send_model
from opl.daemon.network.transport import SESSION_PATH, PeerTransport
from opl.daemon.storage.blob_store import BlobStore
from opl.protocol.errors import DISK_RETRY_SECONDS, SessionClosedError
from opl.protocol.identity import FleetIdentity
from opl.protocol.messages import AcceptMessage, InvitationMessage, ManifestMessage
from opl.protocol.shards import ModelManifest, ModelPartName
from tests.system.protocol_client import create_credentials

FLEET = FleetIdentity(bytes(range(32)))
TIMEOUT_SECONDS = 60
PARTS = {name: name.encode() for name in get_args(ModelPartName)}


def create_blob_store(directory):
    directory.mkdir()
    return BlobStore(directory)


async def transfer_model(sender_store, receiver_store, manifest):
    """Send `manifest` from a learner to a neighbour."""

    async def serve_session(channel):
        await channel.expect_message(InvitationMessage, TIMEOUT_SECONDS)
        await channel.send_message(AcceptMessage())
        message, _ = await channel.expect_message(ManifestMessage, TIMEOUT_SECONDS)
        await fetch_model(channel, receiver_store, message.manifest, lambda _: None)

    async with AsyncExitStack() as stack:
        learner, neighbour = (PeerTransport(create_credentials(FLEET)) for _ in range(2))
        await stack.enter_async_context(learner)
        await stack.enter_async_context(neighbour)
        neighbour.set_handlers({SESSION_PATH: serve_session})
        await neighbour.bind_hosts({"127.0.0.1"}, 0)
        channel = await learner.connect_channel("127.0.0.1", neighbour.port, SESSION_PATH)
        stack.push_async_callback(channel.close, SessionClosedError("done", ""))
        await channel.send_message(InvitationMessage(labels=("coat",)))
        await channel.expect_message(AcceptMessage, TIMEOUT_SECONDS)
        await send_model(channel, sender_store, manifest)


@pytest.mark.parametrize("failing_side", ["sender", "receiver"])
async def test_storage_error_ends_the_session_without_a_local_path(tmp_path, failing_side):
    sender_store = create_blob_store(tmp_path / "sender")
    receiver_store = create_blob_store(tmp_path / "receiver")
    pin = sender_store.create_pin()
    manifest = ModelManifest.from_parts(PARTS, lambda shard: sender_store.write_blob(shard, pin))
    await asyncio.to_thread(shutil.rmtree, tmp_path / failing_side)
    with pytest.raises(SessionClosedError) as raised:
        await transfer_model(sender_store, receiver_store, manifest)
    assert (raised.value.reason, raised.value.retry_after_seconds) == ("disk", DISK_RETRY_SECONDS)
    assert str(raised.value) == "cannot use the disk: No such file or directory"
