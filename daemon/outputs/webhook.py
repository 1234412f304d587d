"""The webhook role. Its URL is a secret, so no message holds more of it than the host."""

import asyncio
import os
import ssl
from http import HTTPStatus

import aiohttp

from opl.daemon.api_types import EventChange
from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.outputs import WEBHOOK_SCHEMES, WEBHOOK_URL_SECRET, WebhookSettings
from opl.daemon.config.secrets_file import read_secret
from opl.daemon.config.server_access import create_client_context, parse_server_url
from opl.daemon.outputs.event_queue import EventEncoder, EventQueue
from opl.daemon.outputs.output_role import OutputRole
from opl.daemon.role import Role, RoleContext
from opl.daemon.storage.node_store import NodeStore
from opl.protocol.errors import InvalidInputError, UnavailableError

_TIMEOUT_SECONDS = 30
_MAX_RETRY_SECONDS = 30.0
# With these, the receiver rejects the document itself, so that repeating it would block the queue.
_REJECTION_STATUSES = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    HTTPStatus.UNPROCESSABLE_ENTITY,
)


class WebhookReceiver:
    """The URL to which documents are posted."""

    def __init__(self, url: str, options: WebhookSettings) -> None:
        """Blocks, to read certificate files."""
        self._url = parse_server_url(url, WEBHOOK_SCHEMES)
        uses_tls = self._url.scheme == "https"
        self._tls_context = create_client_context(options.certificate) if uses_tls else None
        self.origin = str(self._url.origin())

    @classmethod
    def load(cls, directory: NodeDirectory, options: WebhookSettings) -> "WebhookReceiver":
        if not (url := read_secret(directory, WEBHOOK_URL_SECRET)):
            raise InvalidInputError("the webhook has no URL; run `opl-cli output webhook`")
        return cls(url, options)

    async def post_document(self, document: bytes) -> None:
        """Raise `InvalidInputError` if `document` is rejected, and else `UnavailableError`."""
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_TIMEOUT_SECONDS)) as session,
                session.post(
                    self._url,
                    data=document,
                    headers={"Content-Type": "application/json"},
                    allow_redirects=False,
                    ssl=self._tls_context or True,
                ) as response,
            ):
                status = response.status
        except (aiohttp.ClientError, asyncio.TimeoutError, OSError, ValueError) as error:
            cause = _describe_error(error)
            raise UnavailableError(f"cannot use the webhook at {self.origin}: {cause}") from None
        if not HTTPStatus.OK <= status < HTTPStatus.MULTIPLE_CHOICES:
            error_type = InvalidInputError if status in _REJECTION_STATUSES else UnavailableError
            raise error_type(f"the webhook at {self.origin} responded with HTTP status {status}")


def _describe_error(error: BaseException) -> str:
    """Return the cause of `error` without its text, in which aiohttp may quote the URL."""
    for cause in (error.__cause__, error):
        if isinstance(cause, ssl.SSLError):
            return f"TLS failed: {getattr(cause, 'verify_message', None) or cause.reason}"
        if isinstance(cause, OSError) and cause.errno:
            # A resolver's error numbers are negative.
            return os.strerror(cause.errno) if cause.errno > 0 else str(cause.strerror)
    if isinstance(error, aiohttp.ClientError | ValueError):
        return f"no valid HTTP response ({type(error).__name__})"
    return f"no response within {_TIMEOUT_SECONDS} s"


class WebhookRole(OutputRole):
    """Posts the events in order, each at least once."""

    def __init__(
        self,
        options: WebhookSettings,
        receiver: WebhookReceiver,
        queue: EventQueue,
        encoder: EventEncoder,
        store: NodeStore,
    ) -> None:
        super().__init__(store, _MAX_RETRY_SECONDS)
        self._options = options
        self._receiver = receiver
        self._queue = queue
        self._encoder = encoder
        self._reported_rejections: set[str] = set()

    async def deliver_events(self) -> None:
        while True:
            change = await self._queue.peek_change()
            if change["phase"] == "start" or self._options.ends:
                await self._post_change(change)
            await self._queue.acknowledge_change(change)

    async def _post_change(self, change: EventChange) -> None:
        """Post `change`. If it is rejected, repeat it without its snapshot, and then skip it."""
        if self._options.snapshots and (snapshot := await self._queue.read_snapshot(change)):
            try:
                await self._receiver.post_document(self._encoder.encode_change(change, snapshot))
                self.record_success()
                return
            except InvalidInputError as error:
                await self._report_rejection(f"a snapshot was not sent: {error}")
        try:
            await self._receiver.post_document(self._encoder.encode_change(change))
            self.record_success()
        except InvalidInputError as error:
            self.failure_message = f"an event was not sent: {error}"
            await self._report_rejection(self.failure_message)

    async def _report_rejection(self, message: str) -> None:
        if message not in self._reported_rejections:
            self._reported_rejections.add(message)
            await self.record_problem(message)


def create_role(context: RoleContext) -> Role:
    options = context.settings.webhook
    queue = EventQueue(context.capture, context.store, "webhook", "the webhook")
    receiver = WebhookReceiver.load(context.directory, options)
    encoder = EventEncoder(context.credentials.id, context.settings.name)
    return WebhookRole(options, receiver, queue, encoder, context.store)
