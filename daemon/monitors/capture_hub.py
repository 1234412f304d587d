"""What the sources see, as a role publishes it for the API, the dashboard and other roles."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from opl.daemon.api_types import EventChange, Prediction, SourceEvent, SourceReport
from opl.daemon.runtime.concurrency import ChangeNotifier
from opl.daemon.storage.event_store import EventStore
from opl.protocol.errors import StorageError
from opl.protocol.schema import Box, SourceKind
from opl.trainers.core.model import Array

_logger = logging.getLogger(__name__)


class EncodedSample(NamedTuple):
    """The content of a sample file, and its extension without the dot."""

    content: bytes
    suffix: str


@dataclass(frozen=True)
class Observation:
    """One input of a source that passed the gate, or a periodic one of a still source."""

    source: str
    kind: SourceKind
    time: float  # seconds since 1970
    is_active: bool  # whether it has motion or sound
    prediction: Prediction | None  # None while the node has no model
    scores: Mapping[str, float]  # the probabilities of the likeliest labels
    box: Box | None  # the part that was classified, or else the largest motion
    boxes: list[Box]  # all motion
    size: tuple[int, int] | None  # a frame's height and width
    features: Array
    feature_space: str  # only `features` with equal values here are comparable
    # Encodes the input. It returns None once eight later inputs have replaced this one.
    fetch_sample: Callable[[], Awaitable[EncodedSample | None]]


class CaptureHub:
    """Lasts as long as the process, so its subscribers outlive a reload."""

    def __init__(self, events_path: Path) -> None:
        self._events_path = events_path
        self.events = EventStore(events_path)
        self.events_changed = ChangeNotifier()
        self.model_changed = ChangeNotifier()  # fires when another version may be served
        self.sources: Mapping[str, SourceReport] = {}
        self.sources_changed = ChangeNotifier()  # not for a change of `rate` alone
        # These are called on the event loop, and must return quickly.
        self.observers: set[Callable[[Observation], None]] = set()
        self.change_listeners: set[Callable[[EventChange], None]] = set()
        self.latest_sample_fetcher: Callable[[str], Awaitable[EncodedSample | None]] | None = None

    async def fetch_latest_sample(self, source_name: str) -> EncodedSample | None:
        """Return the source's newest frame or window, or None if it has none."""
        fetch_sample = self.latest_sample_fetcher
        return await fetch_sample(source_name) if fetch_sample else None

    def retain_sources(self, names: Container[str]) -> None:
        self.set_sources(report for name, report in self.sources.items() if name in names)

    def set_sources(self, reports: Iterable[SourceReport]) -> None:
        def list_states() -> list[dict[str, object]]:
            return [{**report, "rate": 0} for report in self.sources.values()]

        previous_states = list_states()
        self.sources = {report["name"]: report for report in reports}
        if list_states() != previous_states:
            self.sources_changed.notify_all()

    def publish_observation(self, observation: Observation) -> None:
        for observe in list(self.observers):
            try:
                observe(observation)
            except Exception:  # an observer's bug must not stop the events
                _logger.exception("an observer of %s failed", observation.source)

    async def start_event(self, event: SourceEvent, snapshot: bytes = b"") -> SourceEvent:
        """Store and announce the start of `event`, and return it with its `id`."""
        change = await asyncio.to_thread(self.events.add_event, event, snapshot)
        self._announce_change(change)
        return change["event"]

    async def end_event(self, event: SourceEvent) -> None:
        """Store and announce the end of `event`, which has its `id` and its `end`."""
        if change := await asyncio.to_thread(self.events.end_event, event):
            self._announce_change(change)

    async def end_abandoned_events(self) -> None:
        """End the events that a crash left open. How long they lasted is not known."""
        if await asyncio.to_thread(self._events_path.exists):
            with suppress(StorageError):
                for event in await asyncio.to_thread(self.events.list_open_events):
                    await self.end_event({**event, "end": event["start"]})

    def _announce_change(self, change: EventChange) -> None:
        self.events_changed.notify_all()
        for listen in list(self.change_listeners):
            listen(change)
