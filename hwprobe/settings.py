"""The `[hardware]` table of opl.toml."""

import re
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from pydantic import Field, field_validator

from opl.protocol.base_models import SettingsTable

MEGABYTE = 2**20  # bytes; the unit of Docker's and systemd's memory limits
SECONDS_PER_DAY = 86_400

_TIME_OF_DAY_PATTERN = r"\s*([01]?\d|2[0-3]):([0-5]\d)\s*"


@dataclass(frozen=True)
class QuietHours:
    """A daily interval of local time, in seconds after midnight. It may span midnight."""

    start_seconds: int
    end_seconds: int

    @classmethod
    def from_text(cls, text: str) -> "QuietHours":
        """Parse `text` such as "22:00-07:00". An empty `text` gives an empty interval."""
        if not text:
            return cls(0, 0)
        match = re.fullmatch(f"{_TIME_OF_DAY_PATTERN}-{_TIME_OF_DAY_PATTERN}", text)
        if not match:
            raise ValueError(f'expected two times of day, such as "22:00-07:00", got {text!r:.60}')
        start_hour, start_minute, end_hour, end_minute = map(int, match.groups())
        hours = cls(_to_seconds(start_hour, start_minute), _to_seconds(end_hour, end_minute))
        if hours.start_seconds == hours.end_seconds:
            raise ValueError(f"the start and the end must differ, got {text!r:.60}")
        return hours

    def compute_remaining_seconds(self, local_time: datetime) -> int:
        """Return the time from `local_time` to the interval's end, or 0 outside the interval."""
        seconds_after_midnight = _to_seconds(local_time.hour, local_time.minute) + local_time.second
        duration_seconds = (self.end_seconds - self.start_seconds) % SECONDS_PER_DAY
        elapsed_seconds = (seconds_after_midnight - self.start_seconds) % SECONDS_PER_DAY
        return max(0, duration_seconds - elapsed_seconds)


def _to_seconds(hour: int, minute: int) -> int:
    return 3600 * hour + 60 * minute


class HardwareSettings(SettingsTable):
    """Limits on opl's use of the board."""

    sysfs_root: Path = Field(
        default=Path("/sys"),
        description="The directory that is read as /sys. Point it elsewhere to emulate a board.",
    )
    throttle_celsius: float | None = Field(
        default=None,
        ge=30,
        le=120,
        description="The temperature to stay below. By default, the board's throttle point.",
    )
    memory_reserve_megabytes: int | None = Field(
        default=None,
        gt=0,
        description="Memory to leave free. By default, a tenth of the total, from 64 to 512 MB.",
    )
    cpu_share: float = Field(
        default=1.0,
        gt=0,
        le=1,
        description="The largest share of time that the worker may compute, up to 1.",
    )
    battery_floor: float = Field(
        default=20.0,
        ge=0,
        le=100,
        description="Work pauses while a discharging battery is below this percentage.",
    )
    quiet_hours: str = Field(
        default="",
        description='Local hours in which work pauses, such as "22:00-07:00". Empty for none.',
    )
    daily_cpu_minutes: float = Field(
        default=720.0,
        gt=0,
        description="CPU time that learning may take in a day, summed over the cores.",
    )
    daily_megabytes: float = Field(
        default=50_000.0,
        gt=0,
        description="Data that may be exchanged with peers in a day.",
    )

    @field_validator("quiet_hours")
    @classmethod
    def _validate_quiet_hours(cls, text: str) -> str:
        QuietHours.from_text(text)
        return text
