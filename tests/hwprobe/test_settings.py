"""Validation of the `[hardware]` table."""

import pytest
from pydantic import ValidationError

from opl.hwprobe.settings import HardwareSettings
from opl.protocol.errors import format_validation_error


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("quiet_hours", "night"),
        ("quiet_hours", "22:00"),
        ("quiet_hours", "25:00-07:00"),
        ("quiet_hours", "22:60-07:00"),
        ("quiet_hours", "07:00-7:00"),
        ("cpu_share", 0),
        ("cpu_share", 50),
        ("battery_floor", 101),
        ("throttle_celsius", 80_000),
        ("daily_megabytes", float("nan")),
        ("daily_cpu_minutes", -1),
        ("cpu_shares", 1),
    ],
)
def test_invalid_setting_error_names_the_key(key, value):
    with pytest.raises(ValidationError) as caught:
        HardwareSettings(**{key: value})
    assert format_validation_error(caught.value).startswith(f"{key}: ")
