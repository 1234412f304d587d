"""Sends events to Home Assistant only while it listens.

Its session ends with its connection, so the broker keeps nothing for it, and it reconnects later
than a node does. Its birth and will messages, and the broker's report that a topic has no
subscriber, tell when it listens.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

from opl.daemon.api_types import EventChange
from opl.daemon.network.mqtt import MqttClient
from opl.daemon.outputs.event_queue import EventEncoder, EventQueue, get_generation_key
from opl.daemon.outputs.mqtt_topics import OFFLINE_PAYLOAD, ONLINE_PAYLOAD, MqttTopics
from opl.daemon.runtime.concurrency import ChangeNotifier, wait_up_to
from opl.daemon.storage.node_store import NodeStore
from opl.trainers.core.state_key import StateKey

# The generation of the MQTT output in which Home Assistant has been seen, or -1.
_SEEN_GENERATION_KEY = StateKey("home assistant generation", int, -1)

# Home Assistant reconnects every 10 s, and sends its birth message 5 s after it has subscribed.
_BIRTH_TIMEOUT_SECONDS = 30.0
_DISCOVERY_DELAY_SECONDS = 3.0  # for it to apply a changed discovery document
_PROBE_INTERVAL_SECONDS = 2.0
_PROBE_PAYLOAD = "{}"  # which every entity ignores
_EVENT_INTERVAL_SECONDS = 0.05  # an event entity's state is a time, which must differ each time
# Until it has been seen, events wait only this long. A later installation would get them all.
_MAX_UNSEEN_WAIT_SECONDS = 60.0


class HomeAssistantFeed:
    """The start of each event, on a topic of its own. This outlasts a connection."""

    def __init__(
        self,
        topics: MqttTopics,
        queue: EventQueue,
        encoder: EventEncoder,
        store: NodeStore,
        should_send_images: bool,
    ) -> None:
        """Blocks, to read whether Home Assistant has been seen."""
        self._topics = topics
        self._queue = queue
        self._encoder = encoder
        self._store = store
        self._should_send_images = should_send_images
        self._generation = store.get_state(get_generation_key("mqtt"))
        self._has_been_seen = store.get_state(_SEEN_GENERATION_KEY) == self._generation
        self._lacks_subscriber = False
        self._birth_deadline = 0.0  # until which events wait for a birth message
        self._discovery_deadline = 0.0
        self._status_changed = ChangeNotifier()

    @property
    def is_away(self) -> bool:
        is_offline = self._birth_deadline == math.inf
        return is_offline or (self._has_been_seen and self._lacks_subscriber)

    def expect_birth(self) -> None:
        """Hold events after an outage, which Home Assistant has probably had too."""
        self._birth_deadline = time.monotonic() + _BIRTH_TIMEOUT_SECONDS

    def record_discovery_change(self) -> None:
        self._discovery_deadline = time.monotonic() + _DISCOVERY_DELAY_SECONDS

    async def follow_status(self, client: MqttClient, on_birth: Callable[[], None]) -> None:
        await client.subscribe_topic(self._topics.home_assistant_status)
        async for message in client.messages:
            if message.retain:  # it may be of any age
                continue
            if message.payload == ONLINE_PAYLOAD.encode():
                self._birth_deadline, self._lacks_subscriber = 0.0, False
                on_birth()
            elif message.payload == OFFLINE_PAYLOAD.encode():
                self._birth_deadline = math.inf
            else:
                continue
            self._status_changed.notify_all()
            await self._record_seen()

    async def send_events(
        self, client: MqttClient, announce_label: Callable[[str], Awaitable[None]]
    ) -> None:
        """`announce_label` must publish a discovery document that has the label as event type."""
        while True:
            change = await self._queue.peek_change()
            if change["phase"] == "start":
                await announce_label(change["event"]["label"])
                await self._send_when_listening(client, change)
            await self._queue.acknowledge_change(change)
            await asyncio.sleep(_EVENT_INTERVAL_SECONDS)

    async def _send_when_listening(self, client: MqttClient, change: EventChange) -> None:
        event, topic = change["event"], self._topics.home_assistant_event
        while True:
            await self._wait_for_deadlines()
            if self._lacks_subscriber:
                if await client.publish_message(topic, _PROBE_PAYLOAD):
                    self._lacks_subscriber = False
                    if self._has_been_seen:  # it subscribes before its automations have started
                        self.expect_birth()
                elif (
                    self._has_been_seen
                    or abs(time.time() - event["start"]) < _MAX_UNSEEN_WAIT_SECONDS
                ):
                    status_changed = self._status_changed.get_next_event()
                    await wait_up_to(status_changed.wait(), _PROBE_INTERVAL_SECONDS)
                else:
                    return
                continue
            has_image = self._should_send_images and event["snapshot"] == "jpg"
            if has_image and (image := await self._queue.read_snapshot(change)):
                await client.publish_message(self._topics.get_image_topic(event["source"]), image)
            document = self._encoder.encode_event(event, None, event_type=event["label"])
            if await client.publish_message(topic, document):
                # Another program's wildcard also matches a topic that Home Assistant ignores.
                if not (self._has_been_seen or await client.publish_message(f"{topic}-probe", "")):
                    await self._record_seen()
                return
            self._lacks_subscriber = True

    async def _wait_for_deadlines(self) -> None:
        while (deadline := max(self._birth_deadline, self._discovery_deadline)) > time.monotonic():
            timeout_seconds = None if deadline == math.inf else deadline - time.monotonic()
            await wait_up_to(self._status_changed.get_next_event().wait(), timeout_seconds)

    async def _record_seen(self) -> None:
        if not self._has_been_seen:
            self._has_been_seen = True
            await asyncio.to_thread(self._store.set_state, _SEEN_GENERATION_KEY, self._generation)
