"""A client's HTTPS requests to its server. No other module sends anything to the server."""

import asyncio
import ssl
from collections.abc import Callable, Container
from http import HTTPStatus

import aiohttp
from pydantic import ValidationError
from yarl import URL

from opl.daemon.config.addresses import parse_address
from opl.daemon.storage.blob_store import BlobPin, BlobStore
from opl.protocol.errors import InvalidInputError, UnavailableError, format_validation_error
from opl.protocol.limits import MAX_MESSAGE_BYTES, MAX_SESSION_SECONDS
from opl.protocol.messages import ShardRequest
from opl.trainers.core.model import Model
from opl.trainers.enrichment.directory import MAX_DIRECTORY_BYTES
from opl.trainers.enrichment.wire import MAX_DRAW_BYTES

_REQUEST_TIMEOUT = aiohttp.ClientTimeout(total=3600, sock_connect=10, sock_read=60)
_MAX_UPLOAD_ROUNDS = 4
_POLL_INTERVAL_SECONDS = 1.0  # the server itself holds each request for longer
_MAX_ERROR_TEXT_BYTES = 1000
_SUCCESS_STATUSES = (HTTPStatus.OK, HTTPStatus.NO_CONTENT)


class EnrichmentConnection:
    """An HTTP session with the server at `address`.

    Methods raise `UnavailableError` if the server is unreachable or fails, and
    `InvalidInputError` if it rejects a request or its reply is invalid.
    """

    def __init__(
        self, address: str, tls_context: ssl.SSLContext, on_transfer: Callable[[int], None]
    ) -> None:
        """`on_transfer` receives the size in bytes of each request's and its reply's bodies."""
        self._address = address
        self._on_transfer = on_transfer
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls_context),
            timeout=_REQUEST_TIMEOUT,
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def fetch_directory(
        self, blob_store: BlobStore, model_id: str, cached_digest: str
    ) -> bytes:
        """Return the directory for the model's trunk, or b"" if its digest is `cached_digest`.

        The trunk is uploaded if the server asks for it.
        """
        pin = blob_store.create_pin()
        headless_id = await asyncio.to_thread(_store_headless_model, blob_store, model_id, pin)
        path = f"directory/{headless_id}?have={cached_digest}"
        get_time = asyncio.get_running_loop().time
        started_at = get_time()
        upload_count = 0
        while get_time() - started_at < MAX_SESSION_SECONDS and upload_count <= _MAX_UPLOAD_ROUNDS:
            status, content = await self._send_request(
                "GET", path, None, MAX_DIRECTORY_BYTES, (HTTPStatus.ACCEPTED, HTTPStatus.CONFLICT)
            )
            if status == HTTPStatus.CONFLICT:
                upload_count += 1
                for digest in self._parse_shard_request(content, pin.digests):
                    shard = await asyncio.to_thread(blob_store.read_blob, digest)
                    await self._send_request("PUT", "shard", shard, max_reply_bytes=0)
            elif status == HTTPStatus.ACCEPTED:
                await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            else:
                return content
        raise UnavailableError(
            f"the server {self._address} sent no directory after {upload_count} uploads "
            f"and {get_time() - started_at:.0f} s"
        )

    async def fetch_samples(self, directory_digest: str, request: bytes) -> bytes | None:
        """Return the draw for `request`, or None if the directory is out of date."""
        status, content = await self._send_request(
            "POST", f"draw/{directory_digest}", request, MAX_DRAW_BYTES, (HTTPStatus.GONE,)
        )
        return None if status == HTTPStatus.GONE else content

    def _parse_shard_request(self, content: bytes, trunk_digests: set[str]) -> set[str]:
        """Allow only `trunk_digests`, because the blob store also holds summaries and heads."""
        try:
            digests = set(ShardRequest.model_validate_json(content[:MAX_MESSAGE_BYTES]).digests)
        except ValidationError as error:
            raise InvalidInputError(
                f"the server {self._address} sent an invalid shard request: "
                f"{format_validation_error(error):.200}"
            ) from None
        if other_digests := digests - trunk_digests:
            raise InvalidInputError(
                f"the server {self._address} requested blob {min(other_digests)[:12]}, "
                "which is not part of the trunk"
            )
        return digests

    async def _send_request(
        self,
        method: str,
        path: str,
        body: bytes | None,
        max_reply_bytes: int,
        other_statuses: Container[int] = (),
    ) -> tuple[int, bytes]:
        """Return the reply's status and body. Only 200, 204 and `other_statuses` are accepted."""
        host, port = parse_address(self._address)
        content = bytearray()
        try:
            url = URL.build(scheme="https", host=host, port=port).join(URL(f"/v1/{path}"))
            async with self._session.request(
                method, url, data=body, allow_redirects=False
            ) as reply:
                is_accepted = reply.status in _SUCCESS_STATUSES or reply.status in other_statuses
                max_bytes = max_reply_bytes if is_accepted else _MAX_ERROR_TEXT_BYTES
                while len(content) <= max_bytes and (chunk := await reply.content.readany()):
                    content += chunk
        except aiohttp.ClientConnectorCertificateError:
            raise InvalidInputError(
                f"the server {self._address} is not the one that granted the credential"
            ) from None
        except (aiohttp.ClientError, OSError, ValueError, asyncio.TimeoutError):
            raise UnavailableError(f"the server {self._address} does not answer") from None
        finally:
            self._on_transfer(len(body or b"") + len(content))

        if not is_accepted:
            cause = content[:max_bytes].decode(errors="replace") or f"status {reply.status}"
            message = f"the server {self._address} refused the request: {cause}"
            if reply.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                raise UnavailableError(message)
            raise InvalidInputError(message)
        if len(content) > max_bytes:
            raise InvalidInputError(
                f"the server {self._address} sent over {max_bytes} bytes in one reply"
            )
        return reply.status, bytes(content)


def _store_headless_model(blob_store: BlobStore, model_id: str, pin: BlobPin) -> str:
    """Store the model without its head, which reveals labels and mean features. Return its ID."""
    trunk = blob_store.read_model(model_id).trunk
    return blob_store.write_model(Model.with_zero_head(trunk), pin)
