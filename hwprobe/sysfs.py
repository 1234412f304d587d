"""Reads sysfs attributes, any of which may be missing, unreadable or failing."""

import os
from pathlib import Path

MAX_ATTRIBUTE_BYTES = 8192  # above the longest attribute in use, a cgroup's memory.stat


def read_text(path: Path) -> str:
    """Return the attribute's text, or "" if it cannot be read."""
    # Python's buffered files are several times slower, and turn the EAGAIN of a sleeping
    # Jetson zone into a TypeError. O_NONBLOCK keeps an attribute from stalling the caller.
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            content = os.read(descriptor, MAX_ATTRIBUTE_BYTES)
        finally:
            os.close(descriptor)
    except OSError:
        return ""
    return content.decode(errors="replace").strip("\0 \t\n")


def read_int(path: Path, base: int = 10) -> int | None:
    """Return the attribute's integer value, or None if it has none."""
    try:
        return int(read_text(path), base)
    except ValueError:
        return None


def find_paths(directory: Path, pattern: str) -> list[Path]:
    """Return the sorted paths that match `pattern`, or none if a device vanishes meanwhile."""
    try:
        return sorted(directory.glob(pattern))
    except OSError:
        return []
