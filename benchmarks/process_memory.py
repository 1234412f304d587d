"""Reads a process's resident memory. Imports are minimal, so they do not inflate the figure."""

import re
from pathlib import Path


def read_resident_bytes(field: str = "VmHWM", pid: int | str = "self") -> int:
    """Return `field` of /proc/PID/status: `VmHWM` is the peak, and `VmRSS` the current size.

    Raise `OSError` if the process has exited.
    """
    path = Path(f"/proc/{pid}/status")
    match = re.search(rf"{field}:\s*(\d+)", path.read_text())
    if match is None:  # a zombie has a status file without the memory fields
        raise ProcessLookupError(f"{path} has no field {field!r}")
    return 1024 * int(match[1])
