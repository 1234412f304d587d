"""The review queue's pages and forms."""

from dataclasses import dataclass, replace

from aiohttp import web
from multidict import MultiDict

from opl.daemon.dashboard.review.collector import MAX_QUEUED_SAMPLES, QueueCollector, ReviewBatch
from opl.daemon.dashboard.review.context import PageRequest
from opl.daemon.dashboard.review.store import QueuedSample
from opl.protocol.errors import InvalidInputError
from opl.trainers.review.queue import ReviewCandidate, ReviewGroup


@dataclass(frozen=True)
class _QueueTile:
    sample: QueuedSample  # the one that is shown
    ids: list[str]  # of it and of its stored near-duplicates
    seen_count: int


@dataclass(frozen=True)
class _GroupCard:
    index: int  # in its batch
    group: ReviewGroup
    tiles: list[_QueueTile]
    suggested_label: str | None


async def show_queue(request: PageRequest) -> web.Response:
    """Show what is left of the request's `batch`, or else a new one."""
    collector = request.collector
    batch = collector.batches.get(request.fields.get("batch", ""))
    if batch is None or not (cards := _list_cards(collector, batch)):
        batch = await collector.create_batch()
        cards = _list_cards(collector, batch)
    return await request.render_page(
        "queue.html",
        batch=batch,
        cards=cards,
        new_count=collector.admitted_count - batch.admitted_count,
        is_full=collector.queued_count >= MAX_QUEUED_SAMPLES,
        is_off=not collector.quota_bytes,
        error_message=collector.error_message,
        sources=list(request.service.capture.sources.values()),
        has_sources=bool(request.service.settings.sources),
    )


async def show_news(request: PageRequest) -> web.Response:
    """Count the samples that arrived after a page was shown. Its groups must not move."""
    admitted_count = request.get_integer("admitted")
    new_count = max(0, request.collector.admitted_count - admitted_count)
    return await request.render_page(
        "queue_news.html", admitted_count=admitted_count, new_count=new_count
    )


async def show_queued_sample(request: PageRequest) -> web.Response:
    sample_ids = request.get_selected_ids()
    sample = _get_queued_sample(request, sample_ids[0])
    return await request.render_page(
        "queued_sample.html",
        sample=sample,
        sample_ids=sample_ids,
        batch_id=request.fields.get("batch", ""),
    )


async def show_queued_preview(request: PageRequest) -> web.Response:
    sample = _get_queued_sample(request, request.fields.get("id", ""))
    if (content := await request.collector.read_content(sample.candidate.id)) is None:
        raise web.HTTPNotFound(text=f"Queued sample {sample.candidate.id} was damaged.")
    return await request.render_content_preview(content, sample.origin)


async def label_queued(request: PageRequest) -> web.Response:
    sample_ids, editor = request.get_selected_ids(), request.editor
    if "discard" in request.fields:
        return request.redirect_after(await editor.discard_queued(sample_ids))
    labels_by_id = dict.fromkeys(sample_ids, request.get_chosen_label())
    return request.redirect_after(await editor.label_queued(labels_by_id))


async def label_batch(request: PageRequest) -> web.Response:
    """Apply one group's button, or confirm every suggestion. Field names are GROUP.FIELD."""
    fields_by_group: dict[str, MultiDict[str]] = {}
    for name, value in request.fields.items():
        group_name, _, field_name = name.rpartition(".")
        if value.strip():
            fields_by_group.setdefault(group_name, MultiDict()).add(field_name, value)
    if "confirm" in request.fields:
        labels_by_id = {
            sample_id: fields["suggestion"]
            for fields in fields_by_group.values()
            if "suggestion" in fields
            for sample_id in " ".join(fields.getall("id", [])).split()
        }
        change = await request.editor.label_queued(labels_by_id)
        return replace(request, fields=MultiDict()).redirect_after(change)
    # The Enter key presses no group's button.
    for deciding_names in ({"label", "discard", "add"}, {"new_label"}):
        for fields in fields_by_group.values():
            if deciding_names & set(fields):
                fields["next"] = request.fields.get("next", "")
                return await label_queued(replace(request, fields=fields))
    raise InvalidInputError("type the name of the new label first")


async def discard_all(request: PageRequest) -> web.Response:
    sample_ids = await request.collector.list_sample_ids()
    return request.redirect_after(await request.editor.discard_queued(sample_ids))


def _list_cards(collector: QueueCollector, batch: ReviewBatch) -> list[_GroupCard]:
    cards = []
    for index, group in enumerate(batch.groups):
        tiles = [
            _QueueTile(sample, [member.id for member in tile], _count_seen(tile))
            for tile in group.tiles
            if (sample := collector.get_sample(tile[0].id))
        ]
        # What was left out of a group is unlike the rest, for which the suggestion was made.
        is_whole = len(tiles) == len(group.tiles)
        if tiles:
            cards.append(_GroupCard(index, group, tiles, group.suggestion if is_whole else None))
    return cards


def _get_queued_sample(request: PageRequest, sample_id: str) -> QueuedSample:
    if (sample := request.collector.get_sample(sample_id)) is None:
        raise web.HTTPNotFound(text=f"Sample {sample_id!a:.40} is not in the queue now.")
    return sample


def _count_seen(tile: list[ReviewCandidate]) -> int:
    return sum(1 + candidate.dropped_copy_count for candidate in tile)
