"""What the handlers of the pages share: the request, the node, and the ways to respond."""

import asyncio
import time
from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast, get_args
from urllib.parse import parse_qsl, urlencode

from aiohttp import web
from multidict import MultiDict

from opl.daemon.dashboard.login import BrowserLogin
from opl.daemon.dashboard.review.collector import QueueCollector
from opl.daemon.dashboard.review.editing import CompletedChange, DashboardEditor
from opl.daemon.dashboard.review.mislabel_search import MislabelSearch
from opl.daemon.dashboard.review.rendering import create_redirect, render_html_response
from opl.daemon.dashboard.review.store import SampleOrigin
from opl.daemon.monitors.capture_hub import EncodedSample
from opl.daemon.runtime.concurrency import wait_up_to
from opl.daemon.worker.jobs import PreviewJob
from opl.protocol.errors import InvalidInputError
from opl.trainers.review.result_types import PreviewView

if TYPE_CHECKING:
    from opl.daemon.app.service import NodeService

_SCAN_WAIT_SECONDS = 2.0
# A preview's URL names its content, and a browser need not fetch it again after each tap.
_PREVIEW_HEADERS = {
    "Cache-Control": "private, max-age=600",
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'; sandbox",
}


@dataclass(frozen=True)
class PageRequest:
    """A request of a logged-in browser. `fields` are those of its form, or else of its query."""

    http_request: web.BaseRequest
    fields: MultiDict[str]
    login: BrowserLogin
    service: "NodeService"
    collector: QueueCollector
    editor: DashboardEditor
    mislabel_search: MislabelSearch
    held_samples: MutableMapping[str, EncodedSample]  # by ID, from a live view

    def get_integer(self, name: str, default: int = 0) -> int:
        text = self.fields.get(name, str(default))
        if not (text.isascii() and text.isdigit() and len(text) < 16):
            raise InvalidInputError(f"{name} must be a whole number, got {text!r:.40}")
        return int(text)

    def get_selected_ids(self) -> list[str]:
        """Return the IDs of the checked tiles, each of which may hold several."""
        if not (sample_ids := " ".join(self.fields.getall("id", [])).split()):
            raise InvalidInputError("no sample is selected")
        return sample_ids

    def get_chosen_label(self) -> str:
        """Return the label of the button that was pressed, or else the one that was typed."""
        if label := self.fields.get("label") or self.fields.get("new_label", "").strip():
            return label
        raise InvalidInputError("type the name of the new label first")

    def list_labels(self) -> list[str]:
        """Return this node's labels, its commonest first, and then those that only peers hold."""
        counts = self.service.node.dataset_monitor.inventory.labels
        version = self.service.served_model.version
        other_labels = set(version.stored.labels if version else ()) - counts.keys()
        return [*sorted(counts, key=lambda label: (-counts[label], label)), *sorted(other_labels)]

    async def wait_briefly_for_scan(self) -> None:
        """Let a page show a change that was just made, unless the scan is a long one."""
        monitor = self.service.node.dataset_monitor

        async def wait_for_scan() -> None:
            while monitor.has_pending_changes:
                await monitor.changed.get_next_event().wait()

        if "change" in self.fields:
            await wait_up_to(wait_for_scan(), _SCAN_WAIT_SECONDS)

    async def render_page(self, template_name: str, **variables: object) -> web.Response:
        url = self.http_request.rel_url
        query = urlencode([item for item in url.query.items() if item[0] != "change"])
        return await asyncio.to_thread(
            render_html_response,
            template_name,
            node_name=self.service.settings.name,
            section=url.parts[1],
            page_url=f"{url.path}?{query}",
            csrf_token=self.login.csrf_token,
            change=self.editor.changes.get(self.fields.get("change", "")),
            queued_count=self.collector.queued_count,
            labels=self.list_labels(),
            now=time.time(),
            **variables,
        )

    def redirect_after(self, change: CompletedChange) -> web.Response:
        """Go to the page that the form's `next` names, which then announces `change`."""
        path, _, query = self.fields.get("next", "").partition("?")
        if not (path.startswith("/") and path[1:].isalpha() and path.isascii()):
            path = "/review"
        parameters = urlencode([*parse_qsl(query), ("change", change.id)])
        return create_redirect(f"{path}?{parameters}")

    def get_preview_view(self) -> PreviewView:
        view = self.fields.get("view", "tile")
        if view not in get_args(PreviewView):
            raise InvalidInputError(f"view must be tile, full or sound, got {view!r:.40}")
        return cast(PreviewView, view)

    async def render_content_preview(self, content: bytes, origin: SampleOrigin) -> web.Response:
        job = PreviewJob(
            view=self.get_preview_view(), kind=origin.kind, suffix=origin.suffix, box=origin.box
        )
        return await self.render_preview(job, content)

    async def render_preview(self, job: PreviewJob, content: bytes = b"") -> web.Response:
        media_type, body = await self.service.served_model.run_preview_job(job, content)
        response = web.Response(content_type=media_type, headers=_PREVIEW_HEADERS)
        response.headers["Accept-Ranges"] = "bytes"
        try:
            start, stop, _ = self.http_request.http_range.indices(len(body))
        except ValueError:
            start = stop = 0
        if start >= stop:
            raise web.HTTPRequestRangeNotSatisfiable
        if "Range" in self.http_request.headers:  # without ranges, Safari plays no sound
            response.set_status(web.HTTPPartialContent.status_code)
            response.headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(body)}"
        response.body = body[start:stop]
        return response
