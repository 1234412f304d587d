"""The fleet's log in a node's directory, which the daemon and commands both extend.

Each line has a checksum, so damage loses only that line, and reading verifies no signature.
"""

import json
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from opl.daemon.config.node_directory import NodeDirectory
from opl.protocol.fleet_log import FleetLog, SignedLogEntry
from opl.trainers.core.atomic_io import lock_file, write_atomically

_FILE_MODE = 0o640  # commands of the node's group read the fleet's settings


def read_fleet_log(directory: NodeDirectory) -> FleetLog:
    """Return the stored log, which is empty if the file is missing."""
    try:
        return parse_fleet_log(directory.fleet_log_path.read_bytes())
    except FileNotFoundError:
        return FleetLog()


def update_fleet_log(directory: NodeDirectory, update: Callable[[FleetLog], FleetLog]) -> FleetLog:
    """Replace the stored log with the result of `update`, under one lock, and return it."""
    path = directory.fleet_log_path
    if not path.exists():
        write_atomically(path, b"", mode=_FILE_MODE, ignore_umask=True)
    with lock_file(path):
        stored_log = read_fleet_log(directory)
        log = update(stored_log)
        if log != stored_log:
            write_atomically(path, format_fleet_log(log), mode=_FILE_MODE, ignore_umask=True)
        return log


def parse_fleet_log(content: bytes) -> FleetLog:
    log, entries = FleetLog(), []
    for line in content.splitlines():
        text = line.partition(b" ")[2]
        if _format_line(text) != line + b"\n":
            continue
        with suppress(ValueError, KeyError, TypeError):
            fields = json.loads(text)
            if "content" in fields:
                entries.append(SignedLogEntry.model_validate(fields))
            else:
                authority_key = bytes.fromhex(fields["authority_key"])
                log = replace(log, authority_key=authority_key, initial_mode=fields["mode"])
    return log.merge_entries(entries)


def format_fleet_log(log: FleetLog) -> bytes:
    header = json.dumps({"authority_key": log.authority_key.hex(), "mode": log.initial_mode})
    lines = header, *(entry.model_dump_json() for entry in log.entries.values())
    return b"".join(_format_line(line.encode()) for line in lines)


def _format_line(text: bytes) -> bytes:
    return b"%08x %s\n" % (zlib.crc32(text), text)
