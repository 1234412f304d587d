"""The pages and forms of the sources: the live view, the region, and the events."""

import asyncio
import itertools
import re

from aiohttp import web
from pydantic import TypeAdapter, ValidationError

from opl.daemon.api_types import SourceEvent
from opl.daemon.config import source_list
from opl.daemon.config.sources import get_source_driver
from opl.daemon.dashboard.review.context import PageRequest
from opl.daemon.dashboard.review.editing import CompletedChange
from opl.daemon.dashboard.review.store import SampleOrigin, compute_sample_id
from opl.daemon.monitors.capture_hub import EncodedSample
from opl.protocol.errors import InvalidInputError, UnavailableError
from opl.protocol.schema import DataKind, Region
from opl.trainers.data.paths import get_sample_format
from opl.trainers.data.sample_lookup import format_sample_id

_EVENTS_PER_PAGE = 30
_REGION_EDGES = ("left", "top", "right", "bottom")
_MIN_REGION_FRACTION = 0.02  # of each side
_KINDS_BY_FORMAT: dict[str, DataKind] = {"image": "image", "audio": "audio"}
_DEFAULT_NAMES_BY_DRIVER = {"alsa": "microphone", "mqtt": "sensor", "path": "files"}


async def show_sources(request: PageRequest) -> web.Response:
    service = request.service
    # A broker accepts a subscription to a topic on which nothing is published.
    silent_names = [
        name
        for name, source in service.settings.sources.items()
        if source.driver == "mqtt" and await service.capture.fetch_latest_sample(name) is None
    ]
    return await request.render_page(
        "sources.html",
        silent_names=silent_names,
        sources=service.settings.sources,
        reports=service.capture.sources,
        region=service.settings.data.region,
    )


async def add_source(request: PageRequest) -> web.Response:
    fields, service, editor = request.fields, request.service, request.editor
    url = fields.get("url", "").strip()
    try:
        driver = get_source_driver(url.lower())  # unlike a command, a page has no relative paths
    except ValueError as error:
        raise InvalidInputError(str(error)) from None
    is_audio = "audio" in fields
    name = re.sub(r"\s+", "-", fields.get("name", "").strip().lower())
    if name in service.settings.sources:
        raise InvalidInputError(f"this node already has a source called {name!r}")
    if not name:
        stem = _DEFAULT_NAMES_BY_DRIVER.get("alsa" if is_audio else driver, "camera")
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        name = next(name for name in names if name not in service.settings.sources)
    await asyncio.to_thread(
        source_list.add_source,
        service.directory,
        name,
        url,
        fields.get("password", ""),
        kind="audio" if is_audio else None,
    )
    await editor.update_settings(await editor.create_data_directory())
    return request.redirect_after(await editor.record_change(CompletedChange(f"Added {name}")))


async def remove_source(request: PageRequest) -> web.Response:
    name, editor = request.fields.get("name", ""), request.editor
    await asyncio.to_thread(source_list.remove_source, request.service.directory, name)
    await editor.update_settings({})
    return request.redirect_after(await editor.record_change(CompletedChange(f"Removed {name}")))


async def show_live_preview(request: PageRequest) -> web.Response:
    sample = await _fetch_latest_sample(request)
    response = await request.render_content_preview(sample.content, _create_origin(sample.suffix))
    response.headers["Cache-Control"] = "no-store"
    return response


async def show_held_sample(request: PageRequest) -> web.Response:
    """Hold the source's latest sample, so that the label is given to what the page shows."""
    sample = await _fetch_latest_sample(request)
    sample_id = compute_sample_id(sample.content)
    request.held_samples[sample_id] = sample
    name = request.fields["name"]
    report = request.service.capture.sources.get(name)
    return await request.render_page(
        "held_sample.html",
        source_name=name,
        sample_id=sample_id,
        kind=_create_origin(sample.suffix).kind,
        current_label=report["label"] if report else None,
    )


async def show_held_preview(request: PageRequest) -> web.Response:
    sample = _get_held_sample(request)
    return await request.render_content_preview(sample.content, _create_origin(sample.suffix))


async def label_held_sample(request: PageRequest) -> web.Response:
    sample, label = _get_held_sample(request), request.get_chosen_label()
    return request.redirect_after(await request.editor.label_content(*sample, label))


async def show_region(request: PageRequest) -> web.Response:
    return await request.render_page(
        "region.html",
        source_name=request.fields.get("name", ""),
        edges=dict(
            zip(_REGION_EDGES, request.service.settings.data.region or (0, 0, 1, 1), strict=True)
        ),
        has_region=bool(request.service.settings.data.region),
        source_count=len(request.service.settings.sources),
    )


async def save_region(request: PageRequest) -> web.Response:
    region = None
    if "clear" not in request.fields:
        texts = [request.fields.get(edge, "") for edge in _REGION_EDGES]
        try:
            left, top, right, bottom = region = TypeAdapter[Region](Region).validate_python(texts)
        except ValidationError:
            left = top = right = bottom = 0
        if min(right - left, bottom - top) < _MIN_REGION_FRACTION:
            raise InvalidInputError(
                "a region's left, top, right and bottom must be from 0 to 1, and at least "
                f"{_MIN_REGION_FRACTION} apart, got {texts!r:.80}"
            )
    is_whole_frame = region == (0, 0, 1, 1)
    return request.redirect_after(
        await request.editor.set_region(None if is_whole_frame else region)
    )


async def show_events(request: PageRequest) -> web.Response:
    service = request.service
    events = await asyncio.to_thread(service.capture.events.list_events, _EVENTS_PER_PAGE)

    def compute_snapshot_ids() -> dict[int, str]:
        snapshots = ((e["id"], service.capture.events.read_snapshot(e["id"])) for e in events)
        return {event_id: compute_sample_id(content) for event_id, content in snapshots if content}

    sample_ids = await asyncio.to_thread(compute_snapshot_ids)
    copies = await request.editor.find_samples(sample_ids.values())
    stored_labels = {format_sample_id(copy.key): copy.label for copy in copies}
    return await request.render_page(
        "events.html",
        rows=[(event, stored_labels.get(sample_ids.get(event["id"], ""))) for event in events],
        has_sources=bool(service.settings.sources),
        has_model=bool(request.list_labels()),
    )


async def show_event(request: PageRequest) -> web.Response:
    event, content = await _read_event(request)
    copies = await request.editor.find_samples([compute_sample_id(content)])
    return await request.render_page(
        "event.html",
        event=event,
        kind=_create_origin(event["snapshot"] or "").kind,
        stored_label=copies[0].label if copies else None,
    )


async def show_event_preview(request: PageRequest) -> web.Response:
    event, content = await _read_event(request)
    origin = _create_origin(event["snapshot"] or "").model_copy(update={"box": event["box"]})
    return await request.render_content_preview(content, origin)


async def label_event(request: PageRequest) -> web.Response:
    event, content = await _read_event(request)
    label = request.get_chosen_label()
    change = await request.editor.label_content(content, event["snapshot"] or "", label)
    return request.redirect_after(change)


async def _fetch_latest_sample(request: PageRequest) -> EncodedSample:
    name = request.fields.get("name", "")
    if name not in request.service.settings.sources:
        raise web.HTTPNotFound(text=f"There is no source {name!a:.40}.")
    if (sample := await request.service.capture.fetch_latest_sample(name)) is None:
        raise UnavailableError(f"source {name} has sent nothing yet")
    return sample


def _get_held_sample(request: PageRequest) -> EncodedSample:
    sample_id = request.fields.get("id", "")
    if (sample := request.held_samples.get(sample_id)) is None:
        raise web.HTTPNotFound(text=f"Sample {sample_id!a:.40} is no longer held. Reload the page.")
    return sample


async def _read_event(request: PageRequest) -> tuple[SourceEvent, bytes]:
    """Return the event that the request's `id` names, and its snapshot."""
    event_id, store = request.get_integer("id"), request.service.capture.events
    changes = await asyncio.to_thread(store.read_changes, event_id - 1, 1)
    content = await asyncio.to_thread(store.read_snapshot, event_id)
    if not (changes and content):
        raise web.HTTPNotFound(text=f"Event {event_id} has no snapshot now.")
    return changes[0]["event"], content


def _create_origin(suffix: str) -> SampleOrigin:
    kind = _KINDS_BY_FORMAT.get(get_sample_format(suffix), "series")
    return SampleOrigin(kind=kind, suffix=suffix, box=None)
