"""A node's MQTT topics, and its retained messages: its sources' states and its discovery document.

No label or node name goes into a topic or a template. A source's name, which does, is validated.
"""

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from opl.daemon.api_types import SourceReport
from opl.daemon.config.outputs import MqttSettings

ONLINE_PAYLOAD = "online"
OFFLINE_PAYLOAD = "offline"

_MAX_LABEL_SENSORS = 50  # for each source; a model with more labels gets none


@dataclass(frozen=True)
class MqttTopics:
    base: str
    status: str
    event: str
    discovery: str
    home_assistant_status: str
    home_assistant_event: str

    @classmethod
    def from_settings(cls, options: MqttSettings, node_id: str) -> "MqttTopics":
        base = options.topic or f"opl/{node_id}"
        return cls(
            base=base,
            status=f"{base}/status",
            event=f"{base}/event",
            discovery=f"{options.discovery_prefix}/device/opl_{node_id}/config",
            home_assistant_status=f"{options.discovery_prefix}/status",
            home_assistant_event=f"{base}/homeassistant/event",
        )

    def get_source_topic(self, source_name: str) -> str:
        return f"{self.base}/source/{source_name}"

    def get_image_topic(self, source_name: str) -> str:
        return f"{self.base}/homeassistant/image/{source_name}"


def encode_source_state(report: SourceReport | None, event_label: str | None) -> str:
    """Return a source's state. `event_label` is the label of its open event, if it has one."""
    state = {
        "state": report["state"] if report else "connecting",
        "label": report["label"] if report else None,
        "event": event_label,
        "event_key": _compute_label_key(event_label) if event_label else None,
    }
    return json.dumps(state)


class DiscoveryEncoder:
    """Writes the document from which Home Assistant creates one device and its entities."""

    def __init__(self, topics: MqttTopics, node_id: str, node_name: str) -> None:
        """Blocks, to read the installed version."""
        self._topics = topics
        self._device_id = f"opl_{node_id}"
        self._node_name = node_name
        self._version = version("opl")

    def encode_document(
        self, has_image_by_source: Mapping[str, bool], labels: Collection[str]
    ) -> str:
        components: dict[str, dict[str, Any]] = {
            "online": {
                "platform": "binary_sensor",
                "name": "Online",
                "device_class": "connectivity",
                "entity_category": "diagnostic",
                "state_topic": self._topics.status,
                "payload_on": ONLINE_PAYLOAD,
                "payload_off": OFFLINE_PAYLOAD,
            }
        }
        for source_name, has_image in has_image_by_source.items():
            source_components = self._build_source_components(
                source_name, has_image, sorted(labels)
            )
            components |= {
                f"{source_name}-{key}": value for key, value in source_components.items()
            }
        for key, component in components.items():
            component["unique_id"] = f"{self._device_id}_{key}"
        document = {
            "device": {
                "identifiers": [self._device_id],
                "name": self._node_name,
                "manufacturer": "opl",
                "sw_version": self._version,
            },
            "origin": {"name": "opl", "sw_version": self._version},
            "qos": 1,
            "components": components,
        }
        return json.dumps(document)

    def _build_source_components(
        self, source_name: str, has_image: bool, labels: list[str]
    ) -> dict[str, dict[str, Any]]:
        state_topic = self._topics.get_source_topic(source_name)
        is_running = "value_json.state == 'running'"
        is_own_event = f"value_json.get('source') == '{source_name}'"
        while_running = {
            "state_topic": state_topic,
            "availability_mode": "all",
            "availability": [
                {"topic": self._topics.status},
                {
                    "topic": state_topic,
                    "value_template": _build_template(is_running, ONLINE_PAYLOAD, OFFLINE_PAYLOAD),
                },
            ],
        }
        components: dict[str, dict[str, Any]] = {
            # Without availability, so that a restart of the node does not trigger automations.
            "event": {
                "platform": "event",
                "name": f"{source_name} event",
                "event_types": labels,
                "state_topic": self._topics.home_assistant_event,
                "value_template": f"{{{{ value if {is_own_event} else '' }}}}",
            },
            "label": {
                "platform": "sensor",
                "name": f"{source_name} label",
                "value_template": "{{ value_json.label }}",
                **while_running,
            },
            "connected": {
                "platform": "binary_sensor",
                "name": f"{source_name} connected",
                "device_class": "connectivity",
                "entity_category": "diagnostic",
                "state_topic": state_topic,
                "value_template": _build_template(is_running, "ON", "OFF"),
                "availability_topic": self._topics.status,
            },
        }
        if has_image:
            components["snapshot"] = {
                "platform": "image",
                "name": f"{source_name} snapshot",
                "image_topic": self._topics.get_image_topic(source_name),
                "content_type": "image/jpeg",
            }
        for label in labels if len(labels) <= _MAX_LABEL_SENSORS else ():
            label_key = _compute_label_key(label)
            components[label_key] = {
                "platform": "binary_sensor",
                "name": f"{source_name} {label}",
                "device_class": "occupancy",
                "value_template": _build_template(
                    f"value_json.event_key == '{label_key}'", "ON", "OFF"
                ),
                **while_running,
            }
        return components


def _build_template(condition: str, true_payload: str, false_payload: str) -> str:
    return f"{{{{ '{true_payload}' if {condition} else '{false_payload}' }}}}"


def _compute_label_key(label: str) -> str:
    return hashlib.sha256(label.encode(errors="replace")).hexdigest()[:12]
