"""The pages and forms of the node's labelled samples, and of its labels."""

import asyncio
import os
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

from opl.daemon.api_types import AccuracyReport
from opl.daemon.app.status import build_status
from opl.daemon.config.privacy import get_min_shared_samples
from opl.daemon.dashboard.review.context import PageRequest
from opl.daemon.runtime.accuracy_text import describe_basis, format_interval
from opl.daemon.worker.jobs import PreviewJob
from opl.trainers.data.paths import format_path
from opl.trainers.data.sample_lookup import IndexedSample, SampleLookup, format_sample_id

_SAMPLES_PER_PAGE = 36
_MAX_SHOWN_MISLABELS = 6


@dataclass(frozen=True)
class _SampleTile:
    id: str
    label: str
    suggested_label: str = ""


@dataclass(frozen=True)
class _LabelRow:
    name: str
    sample_count: int  # on this node
    peer_count: int  # of the peers in range that offer it
    report: AccuracyReport | None
    shared_count: int
    needed_count: int  # new samples with which the unshared ones will be shared
    is_shareable: bool


async def show_samples(request: PageRequest) -> web.Response:
    service = request.service
    inventory = service.node.dataset_monitor.inventory
    selected_label = request.fields.get("label", "")
    labels = [label for label in inventory.labels if selected_label in ("", label)]
    sample_count = sum(inventory.labels[label] for label in labels)
    page_count = max(1, -(-sample_count // _SAMPLES_PER_PAGE))
    page_number = min(max(request.get_integer("page", 1), 1), page_count)
    samples: list[IndexedSample] = []
    mislabels: list[_SampleTile] = []
    is_searching = False
    if labels:
        lookup = SampleLookup(service.directory.index_path)
        offset = (page_number - 1) * _SAMPLES_PER_PAGE
        samples = await asyncio.to_thread(lookup.list_newest, labels, offset, _SAMPLES_PER_PAGE)
    if labels and page_number == 1:
        found, is_searching = await request.mislabel_search.get_mislabels()
        found = [mislabel for mislabel in found if mislabel.label in labels]
        # An earlier search's result may include samples that have been corrected since.
        copies = await asyncio.to_thread(lookup.find_copies, [mislabel[:2] for mislabel in found])
        current_pairs = {copy[:2] for copy in copies}
        mislabels = [
            _SampleTile(format_sample_id(key), label, suggested_label)
            for key, label, suggested_label in found
            if (key, label) in current_pairs
        ][:_MAX_SHOWN_MISLABELS]
    mislabel_ids = {tile.id for tile in mislabels}
    tiles = (_SampleTile(format_sample_id(sample.key), sample.label) for sample in samples)
    return await request.render_page(
        "samples.html",
        tiles=[tile for tile in tiles if tile.id not in mislabel_ids],
        mislabels=mislabels,
        is_searching=is_searching,
        kind=inventory.schema_.kind if inventory.schema_ else None,
        label_counts=inventory.labels,
        selected_label=selected_label,
        sample_count=sample_count,
        page_number=page_number,
        page_count=page_count,
    )


async def show_sample(request: PageRequest) -> web.Response:
    sample = await _find_sample(request)
    schema = request.service.node.dataset_monitor.inventory.schema_
    return await request.render_page(
        "sample.html",
        sample_id=format_sample_id(sample.key),
        label=sample.label,
        file_name=format_path(sample.name),
        kind=schema.kind if schema else None,
    )


async def show_sample_preview(request: PageRequest) -> web.Response:
    sample = await _find_sample(request)
    schema = request.service.node.dataset_monitor.inventory.schema_
    job = PreviewJob(
        view=request.get_preview_view(),
        kind=schema.kind if schema else "image",
        suffix=Path(format_path(sample.name)).suffix,
        sample=(sample.key, sample.label),
        file_name=None if sample.is_in_collection else os.fsencode(sample.name),
    )
    return await request.render_preview(job)


async def change_samples(request: PageRequest) -> web.Response:
    sample_ids, editor = request.get_selected_ids(), request.editor
    if "discard" in request.fields:
        return request.redirect_after(await editor.delete_samples(sample_ids))
    label = request.get_chosen_label()
    return request.redirect_after(await editor.relabel_samples(sample_ids, label))


async def show_labels(request: PageRequest) -> web.Response:
    status = build_status(request.service)
    data, peers = status["data"], request.service.node.peer_registry.peers.values()
    reports = status["model"]["accuracy_details"] if status["model"] else {}
    learned_labels = status["model"]["labels"] if status["model"] else []
    share = request.service.settings.data.share
    rows = [
        _LabelRow(
            name=label,
            sample_count=data["labels"].get(label, 0),
            peer_count=sum(label in peer.profile.labels for peer in peers),
            report=reports.get(label),
            shared_count=data["shared"].get(label, 0),
            needed_count=data["needed"].get(label, 0),
            is_shareable=share is None or label in share,
        )
        for label in sorted({*data["labels"], *learned_labels})
    ]
    return await request.render_page(
        "labels.html",
        rows=rows,
        peer_count=status["peers"],
        min_shared_count=get_min_shared_samples(request.service.settings),
        background_labels=request.service.settings.events.background,
        describe_basis=describe_basis,
        format_interval=format_interval,
    )


async def _find_sample(request: PageRequest) -> IndexedSample:
    sample_id = request.fields.get("id", "")
    if not (copies := await request.editor.find_samples([sample_id])):
        raise web.HTTPNotFound(text=f"This node has no sample {sample_id} now.")
    return copies[0]
