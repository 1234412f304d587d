"""Many mock peers in one process. Each has its own key and profile, and refuses invitations."""

from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from aiohttp import web

from opl.protocol.messages import CloseMessage, HeartbeatMessage, NodeProfile
from tests.system.protocol_client import create_credentials


@asynccontextmanager
async def serve_mock_peers(fleet, labels_by_peer):
    """Serve one peer for each name in `labels_by_peer`, and yield their addresses."""
    async with AsyncExitStack() as stack:
        addresses = []
        for name, labels in labels_by_peer.items():
            profile = NodeProfile(
                name=name, run="0", accepting=True, labels=labels, data_version="1"
            )
            server = web.Server(partial(_handle_request, profile))
            runner = web.ServerRunner(server, shutdown_timeout=0.01)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            tls_context = create_credentials(fleet).server_context
            await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls_context).start()
            addresses.append(f"127.0.0.1:{runner.addresses[0][1]}")
        yield addresses


async def _handle_request(profile, request):
    websocket = web.WebSocketResponse()
    await websocket.prepare(request)
    replies_by_type = {
        "hello": profile,
        "invite": CloseMessage(reason="full", retry_after=600),
        "heartbeat": HeartbeatMessage(),
    }
    async for frame in websocket:
        if reply := replies_by_type.get(frame.json()["type"]):
            await websocket.send_str(reply.model_dump_json())
    return websocket
