"""Runs commands from a small process, since a child's peak memory starts at its parent's size."""

import os
import subprocess
from tempfile import TemporaryFile
from typing import NamedTuple


class CommandUsage(NamedTuple):
    exit_status: int
    stderr: str
    cpu_seconds: float
    peak_memory_bytes: int


def run_command(command: list[str], working_directory: str) -> CommandUsage:
    with TemporaryFile("w+") as stderr:
        process = subprocess.Popen(
            command, cwd=working_directory, stdout=subprocess.DEVNULL, stderr=stderr
        )
        _, wait_status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(wait_status)
        stderr.seek(0)
        return CommandUsage(
            exit_status=process.returncode,
            stderr=stderr.read(),
            cpu_seconds=usage.ru_utime + usage.ru_stime,
            peak_memory_bytes=1024 * usage.ru_maxrss,
        )
