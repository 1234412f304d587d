"""The dashboard's HTTP server. A route's handler is imported on its first request."""

import asyncio
import errno
import logging
import os
from collections.abc import Callable
from ipaddress import ip_address
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from aiohttp import web
from aiohttp.http import HttpProcessingError
from yarl import URL

from opl.daemon.config.settings import DEFAULT_DASHBOARD_PORT, LOOPBACK_HOST, DashboardSettings
from opl.daemon.dashboard.auth import DashboardAuthenticator, require_tls
from opl.daemon.dashboard.login import BrowserLogin, LoginRegistry, read_form
from opl.protocol.errors import OplError, format_error, to_http_status

if TYPE_CHECKING:
    from opl.daemon.app.service import NodeService
    from opl.daemon.dashboard.review.site import ReviewSite
    from opl.daemon.dashboard.tls import TlsDetector

# The read-only pages, which show no sample. Each value is the import string of an
# `async def handler(service) -> web.Response`.
_HANDLERS_BY_PATH = {
    "/": "opl.daemon.dashboard.pages:build_overview_response",
    "/report": "opl.daemon.dashboard.pages:build_report_response",
    "/metrics": "opl.daemon.dashboard.metrics:build_metrics_response",
}
_READ_METHODS = ("GET", "HEAD")
# Every path that starts with one of these needs a login, and is served by the `ReviewSite`.
_PRIVATE_SECTIONS = ("review", "sources", "events", "samples", "labels", "undo")
_SITE_CLASS = "opl.daemon.dashboard.review.site:ReviewSite"
_LOGIN_HANDLER = "opl.daemon.dashboard.login_page:handle_login_request"
_RESPONSE_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",  # the rest is in each page's <meta>
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_LOOPBACK_BY_WILDCARD_HOST = {"0.0.0.0": LOOPBACK_HOST, "::": "::1"}
_MAX_CONNECTIONS = 64


def _should_log_record(record: logging.LogRecord) -> bool:
    """Exclude malformed requests, with which any client could flood the log."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


_logger = logging.getLogger("opl.dashboard")
_logger.addFilter(_should_log_record)


class DashboardServer:
    """Serves the pages and metrics of `service`, on the address that `apply_settings` sets."""

    def __init__(self, service: "NodeService") -> None:
        self.url: str | None = None  # None unless it is listening
        self.error_message = ""
        self._service = service
        self._settings = DashboardSettings(enabled=False)
        self._authenticator = DashboardAuthenticator("")
        self._http_server = web.Server(self._handle_request, access_log=None, logger=_logger)
        self._logins = LoginRegistry(service.store)
        self._listener: asyncio.Server | None = None
        self._tls_detector: TlsDetector | None = None
        self._site: ReviewSite | None = None
        self._has_sources = asyncio.Event()
        # The last port in use, so that an open page survives a change of settings.
        self._preferred_port = DEFAULT_DASHBOARD_PORT
        # Rendering one response at a time leaves the executor's other threads to the node.
        self._render_lock = asyncio.Lock()

    async def run(self) -> None:
        """Fill the review queue, from when the node first has a source."""
        await self._has_sources.wait()
        await (await self._get_site()).run()

    def create_login_code(self) -> str:
        return self._logins.create_code()

    async def revoke_logins(self) -> None:
        await self._logins.revoke_all()

    async def apply_settings(self, settings: DashboardSettings) -> None:
        """Restart with `settings`, unless they are in effect. A failure sets `error_message`."""
        if settings.enabled and self._service.settings.sources:
            self._has_sources.set()
        if settings == self._settings and not self.error_message:
            return
        self.close()
        self._settings = settings
        self._authenticator = DashboardAuthenticator(settings.password_hash)
        self._logins.password_hash = settings.password_hash
        self.error_message = ""
        if not settings.enabled:
            return
        try:
            if settings.password_hash:
                self._tls_detector = await asyncio.to_thread(self._create_tls_detector)
        except OSError as error:
            directory = self._service.directory
            self.error_message = (
                f"the dashboard cannot use {directory.dashboard_certificate_path} with "
                f"{directory.dashboard_key_path.name}: {format_error(error)}; "
                "delete the certificate to have a new one made"
            )
            return
        try:
            self._listener = await self._open_listener(settings)
        except OSError as error:
            self.error_message = _describe_listen_error(settings, error)
            return
        port = self._listener.sockets[0].getsockname()[1]
        host = _LOOPBACK_BY_WILDCARD_HOST.get(settings.host, settings.host)
        scheme = "http" if ip_address(host).is_loopback else "https"
        self._preferred_port = port
        self.url = str(URL.build(scheme=scheme, host=host, port=port, path="/"))

    def close(self) -> None:
        if self._listener:
            self._listener.close()
        if self._tls_detector:
            self._tls_detector.close()
        self._listener = self._tls_detector = None
        self.url = None
        for connection in self._http_server.connections:
            connection.force_close()

    def _create_tls_detector(self) -> "TlsDetector":
        from opl.daemon.dashboard.tls import TlsDetector, load_tls_context

        return TlsDetector(load_tls_context(self._service.directory), self._accept_connection)

    async def _open_listener(self, settings: DashboardSettings) -> asyncio.Server:
        """Listen on `settings.port`, or if that is None on the preferred port or a free one."""
        create_server = asyncio.get_running_loop().create_server
        detector = self._tls_detector
        create_protocol: Callable[[], asyncio.Protocol] = (
            (lambda: detector) if detector else self._accept_connection
        )
        if settings.port is not None:
            return await create_server(create_protocol, settings.host, settings.port)
        try:
            return await create_server(create_protocol, settings.host, self._preferred_port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        return await create_server(create_protocol, settings.host, 0)

    def _accept_connection(self) -> web.RequestHandler:
        """Evict the oldest connections, so that idle ones cannot exhaust the file descriptors."""
        retained_count = _MAX_CONNECTIONS - 1
        for connection in self._http_server.connections[:-retained_count]:
            connection.force_close()
        return self._http_server()

    async def _handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        require_tls(request)
        self._authenticator.validate_host(request.headers.get("Host", ""))
        # A browser sends a host's cookies to all of its ports, so each node has its own name.
        cookie_name = f"opl-{self._service.node.credentials.id[:8]}"
        try:
            login = await self._logins.find_login(request.cookies.get(cookie_name, ""))
            if request.path in ("/login", "/logout"):
                handle_login_request = await asyncio.to_thread(resolve_name, _LOGIN_HANDLER)
                response: web.Response = await handle_login_request(
                    request, self._logins, login, cookie_name
                )
            elif request.path[1:].partition("/")[0] in _PRIVATE_SECTIONS:
                response = await self._serve_private_page(request, login)
            else:
                response = await self._serve_read_only_page(request, login)
        except OplError as error:
            response = web.Response(status=to_http_status(error), text=str(error))
        for name, value in _RESPONSE_HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    async def _serve_private_page(
        self, request: web.BaseRequest, login: BrowserLogin | None
    ) -> web.Response:
        if login is None:
            raise web.HTTPSeeOther("/login")
        form = None
        if request.method == "POST":
            form = await read_form(request)
            login.validate_form(form)
        elif request.method not in _READ_METHODS:
            raise web.HTTPMethodNotAllowed(request.method, (*_READ_METHODS, "POST"))
        return await (await self._get_site()).handle_request(request, login, form)

    async def _serve_read_only_page(
        self, request: web.BaseRequest, login: BrowserLogin | None
    ) -> web.Response:
        if login is None:
            await self._authenticator.authenticate_request(
                address=request.remote or "",
                host=request.headers.get("Host", ""),
                authorization=request.headers.get("Authorization", ""),
            )
        if request.method not in _READ_METHODS:
            raise web.HTTPMethodNotAllowed(request.method, _READ_METHODS)
        if request.path not in _HANDLERS_BY_PATH:
            raise web.HTTPNotFound
        async with self._render_lock:
            if request.transport is None:  # the client disconnected while waiting for the lock
                raise web.HTTPRequestTimeout
            handler = await asyncio.to_thread(resolve_name, _HANDLERS_BY_PATH[request.path])
            response: web.Response = await handler(self._service)
        return response

    async def _get_site(self) -> "ReviewSite":
        site_class = await asyncio.to_thread(resolve_name, _SITE_CLASS)
        self._site = self._site or site_class(self._service)
        assert self._site
        return self._site


def _describe_listen_error(settings: DashboardSettings, error: OSError) -> str:
    address = f"{settings.host} port {settings.port}" if settings.port else settings.host
    # asyncio's own message repeats the address. A negative errno comes from getaddrinfo.
    cause = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
    return f"the dashboard cannot listen on {address}: {cause.lower()}"
