"""Routes the requests of a logged-in browser."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeAlias

from aiohttp import web
from cachetools import TTLCache
from multidict import MultiDict

from opl.daemon.dashboard.login import BrowserLogin
from opl.daemon.dashboard.review import queue_pages, sample_pages, source_pages
from opl.daemon.dashboard.review.collector import QueueCollector
from opl.daemon.dashboard.review.context import PageRequest
from opl.daemon.dashboard.review.editing import UNDO_SECONDS, DashboardEditor
from opl.daemon.dashboard.review.mislabel_search import MislabelSearch
from opl.daemon.monitors.capture_hub import EncodedSample
from opl.protocol.errors import OplError, format_error, to_http_status

if TYPE_CHECKING:
    from opl.daemon.app.service import NodeService

_Handler: TypeAlias = Callable[[PageRequest], Awaitable[web.Response]]

_MAX_HELD_SAMPLES = 4


async def _undo_change(request: PageRequest) -> web.Response:
    return request.redirect_after(await request.editor.undo_change(request.fields.get("id", "")))


_PAGE_HANDLERS: dict[str, _Handler] = {
    "/review": queue_pages.show_queue,
    "/review/news": queue_pages.show_news,
    "/review/sample": queue_pages.show_queued_sample,
    "/review/preview": queue_pages.show_queued_preview,
    "/sources": source_pages.show_sources,
    "/sources/live": source_pages.show_live_preview,
    "/sources/sample": source_pages.show_held_sample,
    "/sources/preview": source_pages.show_held_preview,
    "/sources/region": source_pages.show_region,
    "/events": source_pages.show_events,
    "/events/event": source_pages.show_event,
    "/events/preview": source_pages.show_event_preview,
    "/samples": sample_pages.show_samples,
    "/samples/sample": sample_pages.show_sample,
    "/samples/preview": sample_pages.show_sample_preview,
    "/labels": sample_pages.show_labels,
}
_FORM_HANDLERS: dict[str, _Handler] = {
    "/review/label": queue_pages.label_queued,
    "/review/batch": queue_pages.label_batch,
    "/review/clear": queue_pages.discard_all,
    "/sources/add": source_pages.add_source,
    "/sources/remove": source_pages.remove_source,
    "/sources/label": source_pages.label_held_sample,
    "/sources/region": source_pages.save_region,
    "/events/label": source_pages.label_event,
    "/samples/label": sample_pages.change_samples,
    "/undo": _undo_change,
}


class ReviewSite:
    """The state behind the pages. It outlives a reload."""

    def __init__(self, service: "NodeService") -> None:
        self._service = service
        self._collector = QueueCollector(service)
        self._editor = DashboardEditor(service, self._collector)
        self._mislabel_search = MislabelSearch(service)
        self._held_samples: TTLCache[str, EncodedSample] = TTLCache(_MAX_HELD_SAMPLES, UNDO_SECONDS)
        self._change_lock = asyncio.Lock()

    async def run(self) -> None:
        await self._collector.run()

    async def handle_request(
        self, http_request: web.BaseRequest, login: BrowserLogin, form: MultiDict[str] | None
    ) -> web.Response:
        """Serve a page, or with a `form`, which the caller has validated, make a change."""
        handler = (_PAGE_HANDLERS if form is None else _FORM_HANDLERS).get(http_request.path)
        if handler is None:
            raise web.HTTPNotFound
        request = PageRequest(
            http_request,
            MultiDict(http_request.query) if form is None else form,
            login,
            self._service,
            self._collector,
            self._editor,
            self._mislabel_search,
            self._held_samples,
        )
        try:
            await self._collector.load_queue()
            if form is None:
                await request.wait_briefly_for_scan()
                return await handler(request)
            async with self._change_lock:
                return await handler(request)
        except (OplError, OSError) as error:
            return web.Response(status=to_http_status(error), text=format_error(error))
