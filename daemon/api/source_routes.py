"""The control API's operations on sources and their events. They work with the role off, too."""

import asyncio
import math

from aiohttp import web
from pydantic_core import to_json

from opl.daemon.api_types import SourceEvent, SourceReport
from opl.daemon.app.service import NodeService
from opl.daemon.role import QueryParameter, Route
from opl.protocol.errors import InvalidInputError
from opl.trainers.data.paths import validate_label

_DEFAULT_EVENT_COUNT = 100
_MAX_PARAMETER_VALUE = 2**53


def _parse_number(request: web.Request, name: str, default: float) -> float:
    text = request.query.get(name, str(default))
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value <= _MAX_PARAMETER_VALUE:
        raise InvalidInputError(f"{name} must be a number from 0, got {text!r:.40}")
    return value


async def _list_sources(service: NodeService, _: web.Request) -> list[SourceReport]:
    """List the sources, each with its state."""
    return list(service.capture.sources.values())


async def _list_events(service: NodeService, request: web.Request) -> web.Response:
    """List the sources' events, the newest first."""
    limit = int(_parse_number(request, "limit", _DEFAULT_EVENT_COUNT))
    since = _parse_number(request, "since", 0)
    source, label = request.query.get("source", ""), request.query.get("label", "")
    label = label and validate_label(label)
    list_events = service.capture.events.list_events
    body = await asyncio.to_thread(lambda: to_json(list_events(limit, source, label, since)))
    return web.json_response(body=body)


async def _read_snapshot(service: NodeService, request: web.Request) -> web.Response:
    """Get the sample file at which an event was recognised."""
    event_id = int(_parse_number(request, "id", 0))
    content = await asyncio.to_thread(service.capture.events.read_snapshot, event_id)
    if content is None:
        raise InvalidInputError(f"no snapshot is stored for the event {event_id}")
    return web.Response(body=content)


SOURCE_ROUTES: tuple[Route[NodeService], ...] = (
    Route("GET", "/v1/sources", "list_sources", _list_sources, list[SourceReport]),
    Route(
        "GET",
        "/v1/sources/events",
        "list_events",
        _list_events,
        list[SourceEvent],
        (
            QueryParameter("limit", "The most events, by default 100.", is_optional=True),
            QueryParameter("source", "List only this source's.", is_optional=True),
            QueryParameter("label", "List only those with this label.", is_optional=True),
            QueryParameter(
                "since", "List only those that lasted until this Unix time.", is_optional=True
            ),
        ),
    ),
    Route(
        "GET",
        "/v1/sources/snapshot",
        "read_snapshot",
        _read_snapshot,
        bytes,
        (QueryParameter("id", "The event's ID."),),
        response_media_type="application/octet-stream",
    ),
)
