"""The enrichment server role: an HTTPS service for clients that hold one of its credentials.

`docs/development/protocol.md` specifies the requests and their statuses.
"""

import asyncio
import errno
import logging
import ssl
from contextlib import AsyncExitStack
from http import HTTPStatus

import numpy as np
from aiohttp import web
from aiohttp.typedefs import Handler
from cachetools import LRUCache
from pydantic import ValidationError

from opl.daemon.config.addresses import parse_address
from opl.daemon.enrichment.credentials import create_server_tls_context
from opl.daemon.enrichment.directory_cache import ClusterDirectoryCache
from opl.daemon.enrichment.jobs import DIRECTORY_CACHE_PATH
from opl.daemon.network.listener import ListenError
from opl.daemon.network.model_transfer import check_disk_space
from opl.daemon.role import Role, RoleContext, RoleStatus
from opl.daemon.storage.blob_store import BlobPin, BlobStore
from opl.daemon.storage.node_store import NodeStore
from opl.protocol.errors import (
    InvalidInputError,
    OplError,
    SessionClosedError,
    StorageError,
    format_error,
    format_validation_error,
    to_http_status,
    to_session_error,
)
from opl.protocol.identity import extract_node_id
from opl.protocol.limits import SHARD_BYTES
from opl.protocol.messages import ShardRequest
from opl.protocol.shards import compute_digest
from opl.trainers.enrichment.wire import SampleRequest

_logger = logging.getLogger("opl")

_DIGEST_PATTERN = "[0-9a-f]{64}"
_MAX_CONCURRENT_UPLOADS = 8  # of trunks
_BUILD_WAIT_SECONDS = 20.0  # after which the client is told to ask again
_SHUTDOWN_TIMEOUT_SECONDS = 1.0


def create_role(context: RoleContext) -> "EnrichmentServerRole":
    settings = context.settings
    cache = ClusterDirectoryCache(
        BlobStore(context.directory.path / DIRECTORY_CACHE_PATH),
        settings.enrichment.directories,
        context.store,
        context.worker,
        context.resources,
        context.dataset,
    )
    return EnrichmentServerRole(
        settings.enrichment.listen,
        create_server_tls_context(context.directory),
        frozenset(settings.network.blocked),
        context.store,
        cache,
    )


class EnrichmentServerRole(Role):
    """Receives trunks, and serves their cluster directories and draws from the pool."""

    def __init__(
        self,
        address: str,
        tls_context: ssl.SSLContext,
        blocked_client_ids: frozenset[str],
        store: NodeStore,
        cache: ClusterDirectoryCache,
    ) -> None:
        self._address = address
        self._tls_context = tls_context
        self._blocked_client_ids = blocked_client_ids
        self._store = store
        self._cache = cache
        # By model ID. A pin lists the blobs that may be uploaded, and keeps them until the build.
        self._upload_pins: LRUCache[str, BlobPin] = LRUCache(_MAX_CONCURRENT_UPLOADS)
        self._rng = np.random.default_rng()
        self._is_listening = False

    async def run(self) -> None:
        runner = web.AppRunner(
            self._create_application(),
            access_log=None,
            shutdown_timeout=_SHUTDOWN_TIMEOUT_SECONDS,
            auto_decompress=False,
        )
        async with AsyncExitStack() as stack:
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            stack.push_async_callback(self._cache.close)  # releases the requests that await a build
            await self._start_listening(runner)
            await asyncio.Event().wait()

    def get_status(self) -> RoleStatus:
        if not self._is_listening:
            return RoleStatus(is_starting=True)
        return RoleStatus(activity=f"serving its data as a pool at {self._address}")

    def _create_application(self) -> web.Application:
        application = web.Application(
            client_max_size=SHARD_BYTES + 1,
            middlewares=[_translate_errors, self._reject_blocked_client],
        )
        router = application.router
        router.add_get(
            f"/v1/directory/{{model:{_DIGEST_PATTERN}}}", self._get_directory, allow_head=False
        )
        router.add_put("/v1/shard", self._store_shard)
        router.add_post(f"/v1/draw/{{directory:{_DIGEST_PATTERN}}}", self._draw_samples)
        return application

    async def _start_listening(self, runner: web.AppRunner) -> None:
        host, port = parse_address(self._address)
        try:
            await web.TCPSite(runner, host, port, ssl_context=self._tls_context).start()
        except OSError as error:
            cause = errno.errorcode.get(error.errno or 0, format_error(error))
            raise ListenError(
                f"cannot listen on {self._address} ({cause}); "
                "set enrichment.listen to another address"
            ) from None
        self._is_listening = True

    @web.middleware
    async def _reject_blocked_client(
        self, request: web.Request, handler: Handler
    ) -> web.StreamResponse:
        client_id = _get_client_id(request)
        if client_id in self._blocked_client_ids:
            text = f"the credential {client_id} is blocked"
            return web.Response(status=HTTPStatus.FORBIDDEN, text=text)
        return await handler(request)

    async def _get_directory(self, request: web.Request) -> web.Response:
        model_id = request.match_info["model"]
        digest = self._cache.get_current_digest(model_id)
        if not digest:
            new_pin = self._store.blob_store.create_pin([model_id])
            pin = self._upload_pins.setdefault(model_id, new_pin)
            if missing_digests := await asyncio.to_thread(self._find_missing_blobs, model_id, pin):
                shard_request = ShardRequest(digests=missing_digests)
                return web.json_response(
                    text=shard_request.model_dump_json(), status=HTTPStatus.CONFLICT
                )
            client_id = _get_client_id(request)
            digest = await self._cache.build_directory(model_id, client_id, _BUILD_WAIT_SECONDS)
            if not digest:
                return web.Response(status=HTTPStatus.ACCEPTED)
            self._upload_pins.pop(model_id, None)
        if request.query.get("have") == digest:
            return web.Response(status=HTTPStatus.NO_CONTENT)
        content = await self._cache.read_directory(digest)
        if content is None:
            return web.Response(status=HTTPStatus.ACCEPTED)
        return web.Response(body=content)

    async def _store_shard(self, request: web.Request) -> web.Response:
        content = await request.read()
        digest = compute_digest(content)
        pin = next((pin for pin in self._upload_pins.values() if digest in pin.digests), None)
        if pin is None:
            raise InvalidInputError(f"shard {digest[:12]} was not requested")
        await asyncio.to_thread(self._store.blob_store.write_blob, content, pin)
        await asyncio.to_thread(self._store.collect_garbage_if_due)
        return web.Response(status=HTTPStatus.NO_CONTENT)

    async def _draw_samples(self, request: web.Request) -> web.Response:
        pool = await self._cache.load_pool(request.match_info["directory"])
        if pool is None:
            return web.Response(status=HTTPStatus.GONE)
        sample_request = SampleRequest.from_bytes(await request.read(), pool.directory)
        return web.Response(body=pool.draw_samples(sample_request, self._rng).tobytes())

    def _find_missing_blobs(self, model_id: str, pin: BlobPin) -> tuple[str, ...]:
        """Return the digests to upload next: first the manifest's, then its shards'. Blocks."""
        blob_store = self._store.blob_store
        missing_digests = blob_store.find_missing([model_id])
        if not missing_digests:
            try:
                shard_digests = blob_store.read_manifest(model_id).digests
            except ValidationError as error:
                raise InvalidInputError(
                    f"manifest {model_id[:12]} is invalid: {format_validation_error(error):.200}"
                ) from None
            pin.digests.update(shard_digests)
            missing_digests = blob_store.find_missing(shard_digests)
        check_disk_space(blob_store, len(missing_digests))
        return missing_digests


@web.middleware
async def _translate_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPException:
        raise
    except Exception as error:
        return create_error_response(error)


def create_error_response(error: Exception) -> web.Response:
    """Return the response that reports `error` to a client. Local paths go only to the log."""
    status = to_http_status(error)
    if not isinstance(error, OplError | OSError):
        _logger.error("an enrichment request failed", exc_info=error)
        return web.Response(status=status, text="internal error; see the server's log")
    if isinstance(error, StorageError | OSError):
        _logger.warning("cannot answer an enrichment request: %s", format_error(error))
    if status < HTTPStatus.INTERNAL_SERVER_ERROR:
        status = HTTPStatus.UNPROCESSABLE_ENTITY
    return web.Response(status=status, text=str(to_session_error(error)))


def _get_client_id(request: web.Request) -> str:
    ssl_object = request.get_extra_info("ssl_object")
    if ssl_object is None:
        raise SessionClosedError("gone", "the connection to the client was lost")
    return extract_node_id(ssl_object.getpeercert(binary_form=True))
