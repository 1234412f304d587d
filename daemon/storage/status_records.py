"""The status records that a node holds, their ages, and the file that keeps them over a restart."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from opl.protocol.base_models import FrozenModel
from opl.protocol.errors import InvalidInputError
from opl.protocol.fleet_status import MAX_AGE_SECONDS, StatusAge, StatusDocument
from opl.protocol.messages import SignedDocument
from opl.trainers.core.atomic_io import write_atomically

_BOOT_ID_PATH = Path("/proc/sys/kernel/random/boot_id")


def read_uptime_seconds() -> float:
    """Return the time since boot, which cannot be set, and counts while a laptop sleeps."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


@dataclass
class StatusRecord:
    """A verified status, with times by `read_uptime_seconds`."""

    document: SignedDocument
    content: StatusDocument
    signed_at: float
    last_contact_at: float
    is_age_minimum: bool = False

    @classmethod
    def from_age(
        cls, document: SignedDocument, content: StatusDocument, age: StatusAge, now: float
    ) -> "StatusRecord":
        signed_at = now - age.seconds
        last_contact_at = min(now, signed_at + age.contact_delay_seconds)
        return cls(document, content, signed_at, last_contact_at, age.is_minimum)

    def compute_age(self, now: float) -> StatusAge:
        seconds, delay_seconds = (
            min(max(0, round(timestamp - self.signed_at)), MAX_AGE_SECONDS)
            for timestamp in (now, self.last_contact_at)
        )
        return StatusAge(seconds, delay_seconds, self.is_age_minimum)

    def merge_age(self, age: StatusAge, now: float) -> None:
        """Take over what another holder of the same record knows better."""
        delay_seconds = max(self.last_contact_at - self.signed_at, age.contact_delay_seconds)
        if self.is_age_minimum:
            self.signed_at = min(self.signed_at, now - age.seconds)
            self.is_age_minimum = age.is_minimum
        self.last_contact_at = min(now, self.signed_at + delay_seconds)


class _StatusFile(FrozenModel):
    fleet_tag: str
    boot_id: str
    saved_at: float  # by `read_uptime_seconds`
    records: list[tuple[SignedDocument, StatusAge]]


def load_status_records(path: Path, fleet_tag: str) -> dict[str, StatusRecord]:
    """Return the records by the ID of their subject. Peers replace those of a damaged file."""
    records = {}
    with suppress(FileNotFoundError, ValidationError, InvalidInputError):
        stored = _StatusFile.model_validate_json(path.read_bytes())
        is_same_boot = stored.boot_id == _BOOT_ID_PATH.read_text()
        saved_at = stored.saved_at if is_same_boot else read_uptime_seconds()
        for document, age in stored.records if stored.fleet_tag == fleet_tag else ():
            content = StatusDocument.from_signed(document)
            records[content.node] = record = StatusRecord.from_age(document, content, age, saved_at)
            record.is_age_minimum |= not is_same_boot
    return records


def save_status_records(path: Path, fleet_tag: str, records: Iterable[StatusRecord]) -> None:
    now = read_uptime_seconds()
    stored = _StatusFile(
        fleet_tag=fleet_tag,
        boot_id=_BOOT_ID_PATH.read_text(),
        saved_at=now,
        records=[(record.document, record.compute_age(now)) for record in records],
    )
    write_atomically(path, stored.model_dump_json().encode())
