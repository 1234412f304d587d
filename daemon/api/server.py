"""Serves the core's and the roles' routes on the node's Unix socket."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cache, partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

from aiohttp import hdrs, web

from opl.daemon.api.body_budget import BodyBudget
from opl.daemon.api.openapi import build_openapi_document
from opl.daemon.api.routes import CORE_ROUTES
from opl.daemon.api_types import Failure
from opl.daemon.app.service import NodeService
from opl.daemon.role import RoleSpec, RoleStoppedError, Route
from opl.hwprobe.cgroups import read_total_memory_bytes
from opl.protocol.errors import (
    OplError,
    StorageError,
    UnavailableError,
    format_error,
    to_http_status,
)
from opl.protocol.limits import MEBIBYTE

_logger = logging.getLogger("opl")

_SOCKET_MODE = 0o660
_SHUTDOWN_TIMEOUT_SECONDS = 0.2
_ROLE_RETRY_SECONDS = 0.1


@asynccontextmanager
async def serve_control_api(service: NodeService) -> AsyncIterator[None]:
    """Answer on `control.sock` for the duration of the block."""
    body_budget = BodyBudget(await asyncio.to_thread(read_total_memory_bytes))
    runner = web.AppRunner(
        _create_application(service, body_budget),
        access_log=None,
        handler_cancellation=True,
        shutdown_timeout=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    async with AsyncExitStack() as stack:
        socket_path = Path(stack.enter_context(service.directory.open_socket_address()))
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        try:
            await asyncio.to_thread(socket_path.unlink, missing_ok=True)  # left by a killed daemon
            await web.UnixSite(runner, socket_path).start()
        except OSError as error:
            raise StorageError(
                f"cannot make a socket in {service.directory.path}: {error.strerror}"
            ) from None
        stack.push_async_callback(asyncio.to_thread, socket_path.unlink, missing_ok=True)
        await asyncio.to_thread(socket_path.chmod, _SOCKET_MODE)
        yield


def _create_application(service: NodeService, body_budget: BodyBudget) -> web.Application:
    specs_and_routes: list[tuple[RoleSpec | None, Route[Any]]] = [
        *((None, route) for route in CORE_ROUTES),
        *((spec, route) for spec in service.role_specs for route in spec.routes),
    ]
    get_document = cache(lambda: build_openapi_document([route for _, route in specs_and_routes]))

    async def serve_document(_: web.Request) -> web.Response:
        return web.json_response(await asyncio.to_thread(get_document))

    application = web.Application(client_max_size=body_budget.max_body_bytes)
    application.router.add_get("/v1/openapi.json", serve_document)
    for spec, route in specs_and_routes:
        handler = partial(_handle_request, service, body_budget, spec, route)
        application.router.add_route(route.method, route.path, handler)
    return application


async def _handle_request(
    service: NodeService,
    body_budget: BodyBudget,
    spec: RoleSpec | None,
    route: Route[Any],
    request: web.Request,
) -> web.StreamResponse:
    for parameter in route.parameters:
        if parameter.is_required and parameter.name not in request.query:
            message = f"{route.path} needs the query parameter `{parameter.name}`"
            return _build_error_response(HTTPStatus.BAD_REQUEST, message)
    if (request.content_length or 0) > body_budget.max_body_bytes:
        message = (
            f"a sample is at most {body_budget.max_body_bytes // MEBIBYTE} MiB on this machine, "
            f"got {request.content_length} bytes"
        )
        return _build_error_response(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
    body_bytes = request.content_length or 0
    if request.body_exists and (not body_bytes or hdrs.CONTENT_ENCODING in request.headers):
        body_bytes = body_budget.max_body_bytes  # its size is unknown until it has been read
    try:
        async with body_budget.reserve_bytes(body_bytes):
            # aiohttp keeps a connection's last request, and with it the body that it has read.
            return await _call_handler(service, spec, route, request.clone())
    except UnavailableError as error:
        return _build_error_response(to_http_status(error), str(error))


async def _call_handler(
    service: NodeService, spec: RoleSpec | None, route: Route[Any], request: web.Request
) -> web.StreamResponse:
    try:
        if spec is None:
            result = await route.handler(service, request)
        else:
            result = await _call_role_handler(service, spec, route, request)
    except web.HTTPException:
        raise
    except (OplError, OSError) as error:
        return _build_error_response(to_http_status(error), format_error(error))
    except Exception as error:
        _logger.error("%s %s failed", route.method, route.path, exc_info=error)
        message = f"internal error in {route.path}: {error!r:.300}; the log has the traceback"
        return _build_error_response(to_http_status(error), message)
    return result if isinstance(result, web.StreamResponse) else web.json_response(result)


async def _call_role_handler(
    service: NodeService, spec: RoleSpec, route: Route[Any], request: web.Request
) -> object:
    while True:
        try:
            return await route.handler(await service.get_role(spec), request)
        except RoleStoppedError:
            await asyncio.sleep(_ROLE_RETRY_SECONDS)


def _build_error_response(status: HTTPStatus, message: str) -> web.Response:
    return web.json_response(Failure(error=message), status=status)
