"""The settings that a fleet's owner may set for every node.

The list has no setting that selects what a node reads, shares or connects to.
"""

from typing import Literal, NamedTuple

FLEET_SETTING_KEYS = (
    "privacy.*",
    "model.source",
    "learning.goal",
    "learning.retired",
    "learning.blocks",
    "learning.max_steps",
    "learning.relay",
    "prediction.false_alarm_rate",
    "adaptation.automatic",
    "hardware.throttle_celsius",
    "hardware.cpu_share",
    "hardware.battery_floor",
    "hardware.quiet_hours",
    "hardware.daily_cpu_minutes",
    "hardware.daily_megabytes",
)


class FleetSettingReport(NamedTuple):
    """One of the fleet's settings, and its effect on this node."""

    key: str
    value: object
    state: Literal["applied", "overridden", "invalid"]
    detail: str = ""


def is_fleet_setting(key: str) -> bool:
    return key in FLEET_SETTING_KEYS or f"{key.partition('.')[0]}.*" in FLEET_SETTING_KEYS
