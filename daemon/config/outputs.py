"""The `[mqtt]` and `[webhook]` tables. Their secrets are in the node's secrets file."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from opl.daemon.config.server_access import parse_server_url
from opl.protocol.base_models import SettingsTable
from opl.protocol.errors import InvalidInputError

MQTT_PASSWORD_SECRET = "mqtt.password"
WEBHOOK_URL_SECRET = "webhook.url"
MQTT_SCHEMES = ("mqtt", "mqtts")
WEBHOOK_SCHEMES = ("http", "https")

_CERTIFICATE_DESCRIPTION = (
    "The authority that signed the receiver's certificate, as PEM. "
    "By default, the public authorities."
)


def _validate_broker_url(url: str) -> str:
    if not url:
        return url
    try:
        parsed_url = parse_server_url(url, MQTT_SCHEMES)
    except InvalidInputError as error:
        raise ValueError(str(error)) from None
    if parsed_url.password or parsed_url.path_qs.strip("/") or parsed_url.fragment:
        raise ValueError(
            "the URL must be mqtt[s]://[USER@]HOST[:PORT], with no password and no path; "
            "`opl-cli output mqtt` asks for the password"
        )
    return url.strip()


def _validate_topic(topic: str) -> str:
    if topic and not re.fullmatch(r"[\w.-]{1,64}(/[\w.-]{1,64}){0,7}", topic):
        raise ValueError(
            f"a topic must be up to 8 levels of letters, digits, _ . and -, got {topic!r:.80}"
        )
    return topic


_Topic = Annotated[str, AfterValidator(_validate_topic)]


class MqttSettings(SettingsTable):
    """The `[mqtt]` table."""

    url: Annotated[str, AfterValidator(_validate_broker_url)] = Field(
        default="", description="The broker that receives events. `opl-cli output mqtt` sets it."
    )
    certificate: Path | None = Field(default=None, description=_CERTIFICATE_DESCRIPTION)
    topic: _Topic = Field(
        default="", description="The start of this node's topics. By default `opl/` and its ID."
    )
    discovery_prefix: _Topic = Field(
        default="homeassistant",
        description="Home Assistant's discovery prefix. If empty, nothing is sent for it.",
    )
    snapshots: bool = Field(default=False, description="Whether to send each event's snapshot.")


class WebhookSettings(SettingsTable):
    """The `[webhook]` table."""

    enabled: bool = Field(
        default=False, description="Whether to post events. `opl-cli output webhook` sets it."
    )
    certificate: Path | None = Field(default=None, description=_CERTIFICATE_DESCRIPTION)
    ends: bool = Field(default=False, description="Whether to post an event's end too.")
    snapshots: bool = Field(default=False, description="Whether to send each event's snapshot.")
