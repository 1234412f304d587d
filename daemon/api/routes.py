"""The control API's core operations. Each handler's docstring is its OpenAPI summary."""

import asyncio
import json

from aiohttp import web
from pydantic import ValidationError
from pydantic_core import to_json

from opl.daemon.api.source_routes import SOURCE_ROUTES
from opl.daemon.api_types import (
    Added,
    Event,
    FleetNodeReport,
    LoginCode,
    PeerReport,
    Prediction,
    SampleChange,
    SampleReport,
    SessionReport,
    Status,
)
from opl.daemon.app.fleet_reports import build_fleet_reports
from opl.daemon.app.peer_reports import build_absent_contributor_reports, build_peer_reports
from opl.daemon.app.sample_editor import SampleSelection
from opl.daemon.app.service import NodeService
from opl.daemon.app.status import build_status
from opl.daemon.role import QueryParameter, RequestBody, Route
from opl.daemon.storage.metric_records import NodeRecords
from opl.protocol.errors import InvalidInputError, UnavailableError
from opl.protocol.schema import DataKind
from opl.trainers.data.paths import normalise_suffix

_MAX_UNREAD_EVENTS = 1000
_JSON_LINES = "application/x-ndjson"
_FORMAT_PARAMETER = QueryParameter(
    "format", "The body's file extension, such as jpg, png, wav, flac, txt or npy."
)
_RATE_PARAMETER = QueryParameter(
    "sample_rate", "The rate in Hz of a waveform in the format npy.", is_optional=True
)
_SAMPLE_BODY = RequestBody("One sample, as the bytes of a file.")
_SELECTION_BODY = RequestBody("Which samples.", "opl.daemon.app.sample_editor:SampleSelection")


async def _get_status(service: NodeService, _: web.Request) -> Status:
    """Get what the node is doing."""
    return build_status(service)


async def _list_peers(service: NodeService, _: web.Request) -> list[PeerReport]:
    """List the nodes in range."""
    return build_peer_reports(service.node)


async def _list_all_peers(service: NodeService, _: web.Request) -> list[PeerReport]:
    """List the nodes in range, and then every other node whose data this one has heard of."""
    return [*build_peer_reports(service.node), *build_absent_contributor_reports(service.node)]


async def _get_fleet_status(service: NodeService, _: web.Request) -> list[FleetNodeReport]:
    """List the last status of each of the fleet's nodes, in range or not."""
    return await build_fleet_reports(service.node.network.status_registry)


async def _list_sessions(service: NodeService, _: web.Request) -> list[SessionReport]:
    """List the open sessions, on either side."""
    return service.node.sessions.build_reports()


async def _get_records(service: NodeService, _: web.Request) -> web.Response:
    """Get the timings, accuracies and temperatures that a report is made from."""
    return await _encode_json(await service.recorder.get_records())


async def _get_recent_records(service: NodeService, _: web.Request) -> web.Response:
    """Get only the latest accuracies and temperatures."""
    return await _encode_json(await service.recorder.get_records(recent=True, timings=False))


async def _encode_json(value: object) -> web.Response:
    return web.json_response(body=await asyncio.to_thread(to_json, value))


async def _stream_events(service: NodeService, request: web.Request) -> web.StreamResponse:
    """Stream each new line of history and each source's events, as one JSON object a line."""
    queue: asyncio.Queue[Event] = asyncio.Queue(_MAX_UNREAD_EVENTS)
    response = web.StreamResponse(headers={"Content-Type": _JSON_LINES})
    service.event_queues.add(queue)
    try:
        await response.prepare(request)
        while True:
            await response.write(json.dumps(await queue.get()).encode() + b"\n")
    finally:
        service.event_queues.discard(queue)


async def _classify_sample(service: NodeService, request: web.Request) -> Prediction:
    """Classify the one sample in the body."""
    return await service.classify_file(*await _read_sample(service, request))


async def _add_sample(service: NodeService, request: web.Request) -> Added:
    """Store the body as a labelled sample, or move a known one to the label. This is durable."""
    content, suffix = await _read_sample(service, request)
    return await service.node.sample_editor.add_sample(request.query["label"], content, suffix)


async def _read_sample(service: NodeService, request: web.Request) -> tuple[bytes, str]:
    """Return the body and its format. A waveform array becomes a WAV file, which holds its rate."""
    content, suffix = await request.read(), request.query["format"]
    rate_text = request.query.get("sample_rate")
    if normalise_suffix(suffix) != ".npy":
        if rate_text is not None:
            raise InvalidInputError(f"sample_rate is only for the format npy, got {suffix!r:.80}")
        return content, suffix
    if rate_text is not None:
        try:
            rate_hz = float(rate_text)
        except ValueError:
            raise InvalidInputError(
                f"sample_rate must be a number, got {rate_text!r:.80}"
            ) from None
    elif service.settings.data.sample_rate and _get_data_kind(service) == "audio":
        rate_hz = service.settings.data.sample_rate
    else:
        return content, suffix
    return await asyncio.to_thread(_convert_array_to_wav, content, rate_hz), "wav"


def _get_data_kind(service: NodeService) -> DataKind | None:
    """Return the kind of the node's model, or else that of its data, or else its setting."""
    if version := service.served_model.version:
        return version.stored.architecture.recipe.kind
    schema = service.node.dataset_monitor.inventory.schema_
    return schema.kind if schema else service.settings.data.kind


def _convert_array_to_wav(content: bytes, rate_hz: float) -> bytes:
    from opl.trainers.data.formats.audio import convert_npy_to_wav  # few nodes need its libraries

    return convert_npy_to_wav(content, rate_hz)


async def _list_samples(service: NodeService, request: web.Request) -> web.Response:
    """List the node's samples with their IDs."""
    labels = request.query.getall("label", [])
    return await _encode_json(await service.node.sample_editor.list_samples(labels))


async def _relabel_samples(service: NodeService, request: web.Request) -> web.Response:
    """Give the selected samples another label, and move their files to its directory."""
    return await _change_samples(service, request, request.query["label"])


async def _delete_samples(service: NodeService, request: web.Request) -> web.Response:
    """Delete the selected samples, and remove their files. A table or archive is left as it is."""
    return await _change_samples(service, request, None)


async def _change_samples(
    service: NodeService, request: web.Request, new_label: str | None
) -> web.Response:
    try:
        selection = await asyncio.to_thread(
            SampleSelection.model_validate_json, await request.read()
        )
    except ValidationError as error:
        detail = error.errors()[0]
        location = ".".join(map(str, ("body", *detail["loc"])))
        raise InvalidInputError(f"{location:.80} is not valid: {detail['msg']}") from None
    return await _encode_json(await service.node.sample_editor.change_samples(selection, new_label))


async def _create_login_code(service: NodeService, _: web.Request) -> LoginCode:
    """Create a code that logs one browser in to the dashboard, at /login?code=CODE."""
    return LoginCode(code=service.dashboard.create_login_code())


async def _revoke_logins(service: NodeService, _: web.Request) -> Status:
    """Log every browser out of the dashboard."""
    await service.dashboard.revoke_logins()
    return build_status(service)


async def _reload_settings(service: NodeService, _: web.Request) -> Status:
    """Apply changed settings now."""
    earlier_role_errors = service.node.get_role_errors()
    await service.request_reload().wait()
    if service.settings_error:
        raise InvalidInputError(service.settings_error)
    node = service.node
    await node.wait_until_roles_run()
    if role_errors := node.get_role_errors() - earlier_role_errors:
        raise UnavailableError(f"the new settings apply, but {min(role_errors)}")
    return build_status(service)


CORE_ROUTES: tuple[Route[NodeService], ...] = (
    Route("GET", "/v1/status", "status", _get_status, Status),
    Route("GET", "/v1/peers", "peers", _list_peers, list[PeerReport]),
    Route("GET", "/v1/peers/all", "all_peers", _list_all_peers, list[PeerReport]),
    Route("GET", "/v1/fleet/status", "fleet_status", _get_fleet_status, list[FleetNodeReport]),
    Route("GET", "/v1/sessions", "sessions", _list_sessions, list[SessionReport]),
    Route("GET", "/v1/records", "records", _get_records, NodeRecords),
    Route("GET", "/v1/records/recent", "recent", _get_recent_records, NodeRecords),
    Route("GET", "/v1/events", "events", _stream_events, Event, response_media_type=_JSON_LINES),
    Route(
        "POST",
        "/v1/predict",
        "predict",
        _classify_sample,
        Prediction,
        (_FORMAT_PARAMETER, _RATE_PARAMETER),
        _SAMPLE_BODY,
    ),
    Route(
        "POST",
        "/v1/samples",
        "add",
        _add_sample,
        Added,
        (_FORMAT_PARAMETER, QueryParameter("label", "The sample's label."), _RATE_PARAMETER),
        _SAMPLE_BODY,
    ),
    Route(
        "GET",
        "/v1/samples",
        "list_samples",
        _list_samples,
        list[SampleReport],
        (QueryParameter("label", "List only these labels.", is_list=True),),
    ),
    Route(
        "POST",
        "/v1/samples/relabel",
        "relabel_samples",
        _relabel_samples,
        list[SampleChange],
        (QueryParameter("label", "The new label."),),
        _SELECTION_BODY,
    ),
    Route(
        "POST",
        "/v1/samples/delete",
        "delete_samples",
        _delete_samples,
        list[SampleChange],
        (),
        _SELECTION_BODY,
    ),
    *SOURCE_ROUTES,
    Route("POST", "/v1/dashboard/login", "create_login_code", _create_login_code, LoginCode),
    Route("POST", "/v1/dashboard/logout", "revoke_logins", _revoke_logins, Status),
    Route("POST", "/v1/reload", "reload", _reload_settings, Status),
)
