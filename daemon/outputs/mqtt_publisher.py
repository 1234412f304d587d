"""The MQTT role: events, each source's state, availability, and Home Assistant's discovery."""

import asyncio
from contextlib import suppress
from functools import partial

import aiomqtt

from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.outputs import MQTT_PASSWORD_SECRET, MqttSettings
from opl.daemon.config.secrets_file import read_secret
from opl.daemon.config.settings import Settings
from opl.daemon.config.sources import SourceSettings
from opl.daemon.monitors.capture_hub import CaptureHub
from opl.daemon.network.mqtt import MqttBroker, MqttClient, connect_broker
from opl.daemon.outputs.event_queue import EventEncoder, EventQueue
from opl.daemon.outputs.home_assistant import HomeAssistantFeed
from opl.daemon.outputs.mqtt_topics import (
    OFFLINE_PAYLOAD,
    ONLINE_PAYLOAD,
    DiscoveryEncoder,
    MqttTopics,
    encode_source_state,
)
from opl.daemon.outputs.output_role import OutputRole
from opl.daemon.role import Role, RoleContext, RoleStatus
from opl.daemon.runtime.concurrency import ChangeNotifier, run_concurrently, wait_up_to
from opl.daemon.storage.node_store import NodeStore
from opl.trainers.core.state_key import StateKey
from opl.trainers.streams.agreement import ANOMALY_LABEL

# The topics at which the broker retains a message, by node ID, since a directory may be cloned.
RETAINED_TOPICS_KEY = StateKey("mqtt retained topics", dict[str, list[str]], {})

_MAX_RETRY_SECONDS = 10.0
# After an outage, events wait this long for the broker's other clients to subscribe again.
_RESUBSCRIPTION_DELAY_SECONDS = 15.0
_LABEL_POLL_SECONDS = 5.0
_OFFLINE_TIMEOUT_SECONDS = 1.0


def load_broker(directory: NodeDirectory, options: MqttSettings) -> MqttBroker:
    password = read_secret(directory, MQTT_PASSWORD_SECRET)
    return MqttBroker.from_url(options.url, password, options.certificate)


class MqttPublisherRole(OutputRole):
    """Keeps one connection to the broker, and publishes each event on it at least once."""

    def __init__(
        self,
        settings: Settings,
        node_id: str,
        broker: MqttBroker,
        hub: CaptureHub,
        store: NodeStore,
    ) -> None:
        """Blocks, to read the cursors and the stored state."""
        super().__init__(store, _MAX_RETRY_SECONDS)
        options = settings.mqtt
        self._settings = settings
        self._node_id = node_id
        self._broker = broker
        self._hub = hub
        self._topics = MqttTopics.from_settings(options, node_id)
        self._encoder = EventEncoder(node_id, settings.name)
        self._discovery_encoder = DiscoveryEncoder(self._topics, node_id, settings.name)
        self._queue = EventQueue(hub, store, "mqtt", "the MQTT broker")
        self._home_assistant = None
        if options.discovery_prefix:
            queue = EventQueue(hub, store, "mqtt", "Home Assistant")
            self._home_assistant = HomeAssistantFeed(
                self._topics, queue, self._encoder, store, options.snapshots
            )
        self._state_changed = ChangeNotifier(hub.events_changed, hub.sources_changed)
        self._event_labels = {ANOMALY_LABEL}  # a queued event's label may have left the model
        self._retained_lock = asyncio.Lock()
        self._retained_topics = store.get_state(RETAINED_TOPICS_KEY).get(node_id, [])
        self._retained_payloads: dict[str, str] = {}  # as published on this connection
        self._last_discovery_document = ""

    def get_status(self) -> RoleStatus:
        if not self.failure_message and self._home_assistant and self._home_assistant.is_away:
            return RoleStatus(notice="Home Assistant is not listening, so its events are queued")
        return super().get_status()

    async def deliver_events(self) -> None:
        will = aiomqtt.Will(self._topics.status, OFFLINE_PAYLOAD, qos=1, retain=True)
        async with connect_broker(self._broker, f"opl-{self._node_id}", will) as client:
            try:
                await self._use_connection(client, is_after_outage=bool(self.failure_message))
            finally:
                # The broker discards the will when a client disconnects in order.
                with suppress(aiomqtt.MqttError):
                    publishing = client.publish(will.topic, will.payload, qos=1, retain=True)
                    await wait_up_to(publishing, _OFFLINE_TIMEOUT_SECONDS)

    async def _use_connection(self, client: MqttClient, is_after_outage: bool) -> None:
        self._retained_payloads.clear()
        await self._publish_retained(client)
        coroutines = [self._follow_state(client), self._send_events(client, is_after_outage)]
        if feed := self._home_assistant:
            if is_after_outage:
                feed.expect_birth()
            coroutines.append(feed.follow_status(client, self._request_republication))
            coroutines.append(feed.send_events(client, partial(self._announce_label, client)))
        else:
            coroutines.append(_raise_on_disconnection(client))
        await run_concurrently(*coroutines)

    async def _send_events(self, client: MqttClient, is_after_outage: bool) -> None:
        if is_after_outage:
            await asyncio.sleep(_RESUBSCRIPTION_DELAY_SECONDS)
            if await self._queue.is_empty():  # otherwise the broker may still refuse the event
                self.record_success()
        while True:
            change = await self._queue.peek_change()
            should_send_snapshot = self._settings.mqtt.snapshots
            snapshot = await self._queue.read_snapshot(change) if should_send_snapshot else None
            document = self._encoder.encode_change(change, snapshot)
            await client.publish_message(self._topics.event, document)
            self.record_success()
            await self._queue.acknowledge_change(change)

    async def _follow_state(self, client: MqttClient) -> None:
        while True:
            state_changed = self._state_changed.get_next_event()
            await self._publish_retained(client)
            await wait_up_to(state_changed.wait(), _LABEL_POLL_SECONDS)

    def _request_republication(self) -> None:
        self._retained_payloads.clear()
        self._state_changed.notify_all()

    async def _announce_label(self, client: MqttClient, label: str) -> None:
        self._event_labels.add(label)
        await self._publish_retained(client)

    async def _publish_retained(self, client: MqttClient) -> None:
        """Publish the retained messages that have changed, and clear those that no longer apply."""
        async with self._retained_lock:
            payloads = await asyncio.to_thread(self._build_retained_payloads, {*self._event_labels})
            if list(payloads) != self._retained_topics:
                for topic in set(self._retained_topics) - payloads.keys():
                    with suppress(aiomqtt.MqttError):  # the broker may no longer allow that topic
                        await client.publish_message(topic, "", retain=True)
                self._retained_topics = list(payloads)
                stored_topics = {self._node_id: self._retained_topics}
                await asyncio.to_thread(self._store.set_state, RETAINED_TOPICS_KEY, stored_topics)
            for topic, payload in payloads.items():
                if self._retained_payloads.get(topic) != payload:
                    await client.publish_message(topic, payload, retain=True)
                    self._retained_payloads[topic] = payload
            document = payloads.get(self._topics.discovery, "")
            if self._home_assistant and document != self._last_discovery_document:
                self._last_discovery_document = document
                self._home_assistant.record_discovery_change()

    def _build_retained_payloads(self, event_labels: set[str]) -> dict[str, str]:
        """Blocks, to read the open events and the served model's labels."""
        settings, reports = self._settings, self._hub.sources
        open_events = self._hub.events.list_open_events()
        label_by_source = {event["source"]: event["label"] for event in open_events}
        payloads = {
            self._topics.get_source_topic(name): encode_source_state(
                reports.get(name), label_by_source.get(name)
            )
            for name in settings.sources
        }
        payloads[self._topics.status] = ONLINE_PAYLOAD
        if self._home_assistant:
            model = self._store.get_served_model()
            labels = set(filter(settings.learning.is_goal_label, model.labels if model else ()))
            labels = labels - set(settings.events.background) | event_labels
            has_image_by_source = {
                name: settings.mqtt.snapshots and _has_images(source)
                for name, source in settings.sources.items()
            }
            payloads[self._topics.discovery] = self._discovery_encoder.encode_document(
                has_image_by_source, labels
            )
        return payloads


def _has_images(source: SourceSettings) -> bool:
    """Return whether `source` may give images. This must be known before it has connected."""
    return source.kind == "image" if source.kind else source.driver not in ("alsa", "mqtt")


async def _raise_on_disconnection(client: MqttClient) -> None:
    async for _ in client.messages:
        pass


def create_role(context: RoleContext) -> Role:
    broker = load_broker(context.directory, context.settings.mqtt)
    return MqttPublisherRole(
        context.settings, context.credentials.id, broker, context.capture, context.store
    )
