"""Offsets the process's wall clock by the number of seconds in the file named by `CLOCK_FILE`."""

import os
import threading
import time
from pathlib import Path

import time_machine

_POLL_INTERVAL_SECONDS = 0.2


def apply_clock_offsets(offset_path: Path) -> None:
    """Poll `offset_path` forever, and move the clock whenever its value changes."""
    get_real_time = time_machine.escape_hatch.time.time
    applied_offset_seconds = None
    with time_machine.travel(time.time()) as clock:
        while True:
            offset_seconds = int(offset_path.read_text())
            if offset_seconds != applied_offset_seconds:
                applied_offset_seconds = offset_seconds
                clock.move_to(get_real_time() + offset_seconds)
            time.sleep(_POLL_INTERVAL_SECONDS)


threading.Thread(
    target=apply_clock_offsets, args=(Path(os.environ["CLOCK_FILE"]),), daemon=True
).start()
