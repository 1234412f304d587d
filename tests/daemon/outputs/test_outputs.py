"""The output roles in this process, with a real mosquitto and a real HTTP server."""

import asyncio
import json
import socket
import time
from base64 import b64decode
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from jinja2 import Template

from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.secrets_file import write_secret
from opl.daemon.config.settings_file import build_settings
from opl.daemon.monitors.capture_hub import CaptureHub
from opl.daemon.network.mqtt import MqttBroker, connect_broker
from opl.daemon.outputs import home_assistant, mqtt_publisher, output_role, webhook
from opl.daemon.outputs.event_queue import get_generation_key
from opl.daemon.runtime.concurrency import cancel_tasks
from opl.daemon.storage.node_creation import create_node
from opl.daemon.storage.node_store import NodeStore
from opl.protocol.errors import UnavailableError
from opl.protocol.identity import FleetIdentity
from tests.mosquitto import Mosquitto, requires_mosquitto

JPEG = b"\xff\xd8 picture"
MARKUP_LABEL = "a/+#{{ 1 }}'"
HOME_ASSISTANT_TOPIC = "opl/ID/homeassistant/event"


class OutputNode:
    """The parts of a node that the roles use."""

    def __init__(self, directory):
        self.directory = directory
        self.store = NodeStore(directory, build_settings({}).storage)
        self.hub = CaptureHub(directory.path / "events.db")

    def close(self):
        self.store.close()
        self.hub.events.close()

    @asynccontextmanager
    async def run_role(self, module, **changes):
        changes = {key.replace("__", "."): value for key, value in changes.items()}
        settings = build_settings({"sources.door.url": "/dev/video0", **changes})
        role = module.create_role(
            SimpleNamespace(
                settings=settings,
                directory=self.directory,
                credentials=SimpleNamespace(id="ID"),
                store=self.store,
                capture=self.hub,
            )
        )
        task = asyncio.create_task(role.run())
        try:
            yield role
        finally:
            assert not task.done(), task.exception()
            await cancel_tasks([task])

    async def add_event(self, label, is_open=False):
        fields = {"score": 0.9, "unknown": False, "anomaly": 0.0, "box": None, "boxes": []}
        event = {"source": "door", "label": label, "start": time.time(), "snapshot": "jpg"}
        event = await self.hub.start_event(event | fields, JPEG)
        if not is_open:
            await self.hub.end_event(event | {"end": time.time()})

    def get_problems(self):
        return [line["detail"] for line in self.store.get_history(99) if line["event"] == "problem"]


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(output_role, "_INITIAL_RETRY_SECONDS", 0.02)
    monkeypatch.setattr(mqtt_publisher, "_RESUBSCRIPTION_DELAY_SECONDS", 0)
    monkeypatch.setattr(home_assistant, "_DISCOVERY_DELAY_SECONDS", 0)
    monkeypatch.setattr(home_assistant, "_PROBE_INTERVAL_SECONDS", 0.02)
    directory = NodeDirectory(tmp_path / "node")
    create_node(directory, {}, FleetIdentity.generate_random())
    with closing(OutputNode(directory)) as output_node:
        yield output_node


async def wait_until(condition):
    deadline = time.monotonic() + 25
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the last value was {value!r}"
        await asyncio.sleep(0.01)
    return value


@asynccontextmanager
async def subscribe(server, topic_filter):
    """Yield a client, and the growing list of the (topic, payload) pairs that it receives."""
    messages = []

    async def collect_messages():
        async for message in client.messages:
            messages.append((str(message.topic), message.payload))

    async with connect_broker(MqttBroker.from_url(server.url)) as client:
        await client.subscribe_topic(topic_filter)
        task = asyncio.create_task(collect_messages())
        try:
            yield client, messages
        finally:
            await cancel_tasks([task])


def parse_documents(messages, topic):
    return [json.loads(payload) for name, payload in messages if name == topic and payload[2:]]


def list_labels(messages, topic):
    return [document["label"] for document in parse_documents(messages, topic)]


@requires_mosquitto
async def test_entities_follow_an_event_whose_label_stays_text(node, tmp_path):
    with Mosquitto(tmp_path) as server:
        async with subscribe(server, "#") as (_, messages):
            async with node.run_role(mqtt_publisher, mqtt__url=server.url, name="a/#"):
                node.hub.set_sources([{"name": "door", "state": "running", "label": MARKUP_LABEL}])
                await node.add_event(MARKUP_LABEL, is_open=True)
                await wait_until(lambda: list_labels(messages, HOME_ASSISTANT_TOPIC))
                await wait_until(lambda: list_labels(messages, "opl/ID/event"))
                await wait_until(lambda: node.hub.events.get_cursor("Home Assistant 0"))
                # A wildcard subscriber is not taken for Home Assistant.
                assert node.store.get_state(home_assistant._SEEN_GENERATION_KEY) == -1
            await wait_until(lambda: messages[-1] == ("opl/ID/status", b"offline"))
    assert not any(JPEG in payload or b"snapshot_base64" in payload for _, payload in messages)
    discovery_topic = "homeassistant/device/opl_ID/config"
    assert {topic for topic, _ in messages} == {
        *(discovery_topic, HOME_ASSISTANT_TOPIC, f"{HOME_ASSISTANT_TOPIC}-probe"),
        *("opl/ID/status", "opl/ID/event", "opl/ID/source/door"),
    }
    last_payloads = {topic: payload.decode() for topic, payload in messages}
    components = json.loads(last_payloads[discovery_topic])["components"].values()
    states = {}
    for component in filter(lambda entry: "value_template" in entry, components):
        value = last_payloads[component["state_topic"]]
        template = Template(component["value_template"])
        states[component["name"]] = template.render(value=value, value_json=json.loads(value))
    assert json.loads(states.pop("door event"))["event_type"] == MARKUP_LABEL
    assert states == {
        "door label": MARKUP_LABEL,
        "door connected": "ON",
        f"door {MARKUP_LABEL}": "ON",
        "door unknown": "OFF",
    }


@requires_mosquitto
async def test_events_wait_for_the_broker_and_then_for_home_assistant(node, tmp_path):
    with Mosquitto(tmp_path) as server:
        options = {"mqtt__url": server.url, "mqtt__snapshots": True}
        await node.add_event("before set-up")
        async with node.run_role(mqtt_publisher, **options) as role:
            async with subscribe(server, "opl/ID/#") as (client, messages):
                await node.add_event("a")
                assert await wait_until(lambda: list_labels(messages, HOME_ASSISTANT_TOPIC)) == [
                    "a"
                ]
                assert ("opl/ID/homeassistant/image/door", JPEG) in messages

                # After its will, it gets nothing, although its topic has another subscriber.
                await client.publish_message("homeassistant/status", "offline")
                await wait_until(lambda: "Home Assistant" in role.get_status().notice)
                await node.add_event("b")
                await wait_until(lambda: list_labels(messages, "opl/ID/event") == [*"aabb"])
                assert list_labels(messages, HOME_ASSISTANT_TOPIC) == ["a"]
                start, end, *_ = parse_documents(messages, "opl/ID/event")
                assert b64decode(start["snapshot_base64"]) == JPEG and end["phase"] == "end"
                await wait_until(lambda: node.hub.events.get_cursor("the MQTT broker 0") == 6)
            server.stop()
            await node.add_event("c")
            await wait_until(lambda: "events are queued" in role.get_status().notice)

        server.start()
        async with (
            subscribe(server, "opl/ID/event") as (client, messages),
            node.run_role(mqtt_publisher, **options) as role,
        ):
            await wait_until(lambda: list_labels(messages, "opl/ID/event") == [*"cc"])
            await wait_until(lambda: "Home Assistant" in role.get_status().notice)
            await client.subscribe_topic(HOME_ASSISTANT_TOPIC)
            await wait_until(lambda: not role.get_status().notice)
            assert not list_labels(messages, HOME_ASSISTANT_TOPIC)
            await client.publish_message("homeassistant/status", "online")
            await wait_until(lambda: list_labels(messages, HOME_ASSISTANT_TOPIC) == [*"bc"])


@requires_mosquitto
async def test_refused_event_stays_queued_and_is_reported_once(node, tmp_path):
    acl = "topic readwrite opl/ID/status\ntopic readwrite opl/ID/source/#\n"
    with Mosquitto(tmp_path, acl=acl) as server:
        options = {"mqtt__url": server.url, "mqtt__discovery_prefix": ""}
        async with (
            subscribe(server, "opl/ID/status") as (_, messages),
            node.run_role(mqtt_publisher, **options),
        ):
            await node.add_event("a")
            await wait_until(lambda: messages.count(("opl/ID/status", b"offline")) >= 3)
    (problem,) = node.get_problems()
    assert "publishing to opl/ID/event was refused" in problem
    assert node.hub.events.get_cursor("the MQTT broker 0") == 0


@pytest.fixture
async def receiver(node):
    """A webhook whose `get_status` gives the HTTP status for a document."""
    state = SimpleNamespace(documents=[], get_status=lambda _: 200)

    async def handle_request(request):
        assert request.path_qs == "/hook/secret?key=secret"
        document = await request.json()
        if (status := state.get_status(document)) == 200:
            state.documents.append(document)
        return web.Response(status=status, headers={"Location": "/elsewhere"})

    async with RawTestServer(handle_request) as server:
        write_secret(node.directory, "webhook.url", str(server.make_url("/hook/secret?key=secret")))
        yield state


async def test_webhook_gets_the_newest_events_in_order_after_a_restart(node, receiver):
    node.hub.events.quotas = build_settings({"events.history": 10}).events
    receiver.get_status = lambda _: 307
    async with node.run_role(webhook) as role:
        for index in range(13):
            await node.add_event(str(index))
        assert "HTTP status 307" in await wait_until(lambda: role.get_status().notice)
    receiver.get_status = lambda _: 200
    async with node.run_role(webhook):
        await wait_until(lambda: len(receiver.documents) == 10)
    assert [document["label"] for document in receiver.documents] == [*map(str, range(3, 13))]
    assert not any("snapshot_base64" in document for document in receiver.documents)
    assert "the webhook missed" in str(node.get_problems())
    assert "secret" not in str(node.get_problems())

    await node.add_event("while off")
    node.store.set_state(get_generation_key("webhook"), 1)
    receiver.documents.clear()
    async with node.run_role(webhook, webhook__ends=True):
        await node.add_event("a")
        await wait_until(lambda: len(receiver.documents) == 2)
    phases = [(document["label"], document["phase"]) for document in receiver.documents]
    assert phases == [("a", "start"), ("a", "end")]


async def test_silent_webhook_is_reported_as_unavailable(monkeypatch):
    monkeypatch.setattr(webhook, "_TIMEOUT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        receiver = webhook.WebhookReceiver(url, build_settings({}).webhook)
        with pytest.raises(UnavailableError, match="no response within"):
            await receiver.post_document(b"{}")


async def test_rejected_document_does_not_block_the_webhook(node, receiver):
    def get_status(document):
        if document["label"] == "large" and "snapshot_base64" in document:
            return 413
        return 400 if document["label"] == "invalid" else 200

    receiver.get_status = get_status
    async with node.run_role(webhook, webhook__snapshots=True):
        for label in ("large", "invalid", "last"):
            await node.add_event(label)
        await wait_until(lambda: len(receiver.documents) == 2)
    large, last = receiver.documents
    assert (large["label"], large["snapshot"]) == ("large", None)
    assert b64decode(last["snapshot_base64"]) == JPEG
    assert "an event was not sent" in str(node.get_problems())
