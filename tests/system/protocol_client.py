"""A learner that implements the wire protocol independently of the daemon, and can violate it."""

import asyncio
import json
import tempfile
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp

from opl.daemon.config.credentials import NodeCredentials, join_fleet
from opl.daemon.config.node_directory import NodeDirectory
from opl.protocol.certificates import FleetCertificateAuthority
from opl.protocol.limits import SESSION_HEARTBEAT_SECONDS
from opl.protocol.schema import DataSchema
from opl.protocol.shards import ModelManifest, compute_digest
from opl.trainers.core.model import Model
from opl.trainers.core.serialization import pack_model
from opl.trainers.models.options import RecipeOptions
from opl.trainers.models.source import load_model

CHUNK_BYTES = 65536


def create_credentials(fleet):
    """Return the credentials of a new member of `fleet`."""
    with tempfile.TemporaryDirectory() as path:
        directory = NodeDirectory(Path(path))
        join_fleet(directory, FleetCertificateAuthority(fleet).issue_token(0, "trusted"))
        return NodeCredentials.load(directory)


def build_test_model(labels, name="cnn", seed=1, image_size=None):
    """Return the untrained built-in model `name`, for 28×28 greyscale images of `labels`."""
    schema = DataSchema(kind="image", shape=(28, 28, 1))
    model = load_model(name, schema, seed=seed, options=RecipeOptions(size=image_size))
    return Model(model.trunk, model.head.with_labels(tuple(sorted(labels))))


def split_into_shards(model):
    """Return the manifest of `model` as JSON fields, and its shards by digest."""
    shards = {}

    def store_shard(content):
        digest = compute_digest(content)
        shards[digest] = content
        return digest

    manifest = ModelManifest.from_parts(pack_model(model), store_shard)
    return manifest.model_dump(mode="json"), shards


class RawProtocolClient:
    """Sends and receives messages as dicts without validating them, and sends heartbeats."""

    def __init__(self, websocket):
        self.websocket = websocket
        self.heartbeat_task = asyncio.create_task(self._send_heartbeats())

    async def _send_heartbeats(self):
        with suppress(ConnectionError):
            while True:
                await asyncio.sleep(SESSION_HEARTBEAT_SECONDS)
                await self.send_message("heartbeat")

    async def send_message(self, message_type, content=b"", **fields):
        await self.websocket.send_json({"type": message_type, "payload": len(content), **fields})
        for offset in range(0, len(content), CHUNK_BYTES):
            await self.websocket.send_bytes(content[offset : offset + CHUNK_BYTES])

    async def receive_message(self):
        """Return the next message, with its payload under "content".

        A closed connection is returned as a message of type "disconnected".
        """
        message = None
        while message is None or len(message["content"]) < message["payload"]:
            frame = await self.websocket.receive()
            if frame.type is aiohttp.WSMsgType.BINARY:
                message["content"] += frame.data
            elif frame.type is not aiohttp.WSMsgType.TEXT:
                return {"type": "disconnected", "code": self.websocket.close_code}
            elif (fields := json.loads(frame.data))["type"] != "heartbeat":
                message = {**fields, "content": b""}
        return message

    async def send_request(self, message_type, content=b"", **fields):
        await self.send_message(message_type, content, **fields)
        return await self.receive_message()

    async def upload_model(self, model):
        """Send `model`, and return the digests that the neighbour requested."""
        manifest, shards = split_into_shards(model)
        reply = await self.send_request("load", manifest=manifest)
        requested_digests = []
        while reply["digests"]:
            for digest in reply["digests"]:
                held_bytes = reply["held"].get(digest, 0)
                await self.send_message("shard", shards[digest][held_bytes:], digest=digest)
            requested_digests += reply["digests"]
            reply = await self.receive_message()
        return requested_digests


@asynccontextmanager
async def connect_client(port, tls_context, path="session"):
    """Yield a `RawProtocolClient` that is connected to `port` on loopback."""
    async with (
        aiohttp.ClientSession() as http_session,
        http_session.ws_connect(f"wss://127.0.0.1:{port}/v1/{path}", ssl=tls_context) as websocket,
    ):
        client = RawProtocolClient(websocket)
        try:
            yield client
        finally:
            client.heartbeat_task.cancel()


@asynccontextmanager
async def open_session(port, fleet, labels):
    """Yield the client of a new member of `fleet`, whose invitation has been accepted."""
    async with connect_client(port, create_credentials(fleet).client_context) as client:
        assert (await client.send_request("invite", labels=labels))["type"] == "accept"
        yield client
