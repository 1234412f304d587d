"""Switching an output on and off, and testing its receiver. These run in the command's process."""

import asyncio
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.outputs import MQTT_PASSWORD_SECRET, WEBHOOK_URL_SECRET, MqttSettings
from opl.daemon.config.secrets_file import write_secret
from opl.daemon.config.settings import Settings
from opl.daemon.config.settings_file import update_settings_file
from opl.daemon.network.mqtt import MqttBroker, connect_broker
from opl.daemon.outputs.event_queue import EventEncoder, OutputName, get_generation_key
from opl.daemon.outputs.mqtt_publisher import RETAINED_TOPICS_KEY
from opl.daemon.outputs.mqtt_topics import MqttTopics
from opl.daemon.storage.node_store import NodeStore
from opl.trainers.core.atomic_io import write_atomically

_SECRET_KEYS = {"mqtt": MQTT_PASSWORD_SECRET, "webhook": WEBHOOK_URL_SECRET}


def list_enabled_outputs(settings: Settings) -> list[OutputName]:
    is_enabled: dict[OutputName, bool] = {
        "mqtt": bool(settings.mqtt.url),
        "webhook": settings.webhook.enabled,
    }
    return [name for name in is_enabled if is_enabled[name]]


def enable_output(
    directory: NodeDirectory,
    store: NodeStore,
    settings: Settings,
    name: OutputName,
    options: Mapping[str, Any],
    secret: str,
) -> None:
    """Write the output's `options` and `secret`. `settings` are those from before the change."""
    write_secret(directory, _SECRET_KEYS[name], secret)
    options = dict(options)
    if certificate_path := options["certificate"]:
        # A sandboxed service cannot read a file in a home directory, so the node gets a copy.
        copy_path = _get_certificate_path(directory, name)
        write_atomically(copy_path, Path(certificate_path).read_bytes())
        options["certificate"] = copy_path.name
    if name not in list_enabled_outputs(settings):
        generation_key = get_generation_key(name)
        store.set_state(generation_key, store.get_state(generation_key) + 1)
    changes = {f"{name}.{key}": value for key, value in options.items()}
    update_settings_file(directory.settings_path, changes)


def disable_output(directory: NodeDirectory, settings: Settings, name: OutputName) -> None:
    """Remove the output's settings, secret and certificate."""
    keys = type(getattr(settings, name)).model_fields
    update_settings_file(directory.settings_path, {f"{name}.{key}": None for key in keys})
    write_secret(directory, _SECRET_KEYS[name], None)
    _get_certificate_path(directory, name).unlink(missing_ok=True)


def send_mqtt_test_event(broker: MqttBroker, options: MqttSettings, encoder: EventEncoder) -> str:
    """Publish a test event, check access to Home Assistant's topics, and return the topic."""
    topics = MqttTopics.from_settings(options, encoder.node_id)

    async def send_event() -> None:
        async with connect_broker(broker) as client:
            await client.publish_message(topics.event, encoder.encode_test_event())
            if options.discovery_prefix:
                await client.subscribe_topic(topics.home_assistant_status)
                await client.publish_message(topics.discovery.removesuffix("config") + "test", "")

    asyncio.run(send_event())
    return topics.event


def clear_retained_messages(broker: MqttBroker, store: NodeStore, node_id: str) -> None:
    """Delete the node's messages from the broker, which removes its device in Home Assistant."""
    topics = store.get_state(RETAINED_TOPICS_KEY).get(node_id, [])

    async def clear_topics() -> None:
        async with connect_broker(broker) as client:
            for topic in reversed(topics):  # the discovery document is last
                await client.publish_message(topic, "", retain=True)

    asyncio.run(clear_topics())
    store.set_state(RETAINED_TOPICS_KEY, {})


def _get_certificate_path(directory: NodeDirectory, name: OutputName) -> Path:
    return directory.path / f"{name}-ca.crt"
