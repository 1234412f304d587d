"""Runs one framework's processes in their own network namespace, and samples their resource use."""

import mmap
import os
import subprocess
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from tests.system.namespaces import NetworkNamespace

_SAMPLE_INTERVAL_SECONDS = 0.05
_PAGEMAP_ENTRY_BYTES = 8
_RESIDENT_FILE_PAGE_FLAGS = np.uint64(1 << 63 | 1 << 61)  # in an entry of /proc/PID/pagemap


@dataclass(frozen=True)
class ResourceSample:
    """The totals of a process group since its launch, and its current memory by node name."""

    seconds: float
    sent_bytes: int  # headers included
    cpu_seconds: float
    resident_bytes: Counter[str]  # summed over a node's processes
    private_bytes: Counter[str]  # the resident bytes that no file backs


class _GroupMember(NamedTuple):
    node_name: str
    process: psutil.Process


class MonitoredProcessGroup(ExitStack):
    """The launched processes and their descendants, which are all killed on exit."""

    def __init__(self, directory: Path, variables: Mapping[str, str]) -> None:
        super().__init__()
        self.launch_time = 0.0  # of the first process, in seconds since 1970
        self.samples: list[ResourceSample] = []
        self._directory = directory
        self._variables = variables
        self._network = NetworkNamespace(self)
        self._network.run_ip_commands("link set lo up")
        self._launched_processes: dict[str, subprocess.Popen] = {}
        self._known_pids = set(psutil.pids())
        self._members: dict[int, _GroupMember] = {}
        self._cpu_seconds_by_pid: dict[int, float] = {}  # includes processes that have exited

    @property
    def process_count(self) -> int:
        return len(self._members)

    def launch_process(self, node_name: str, *command: object, **variables: str) -> None:
        self.launch_time = self.launch_time or time.time()
        with (self._directory / f"{node_name}.log").open("ab") as log:
            process = self._network.spawn_process(
                *command,
                stdout=log,
                stderr=log,
                cwd=self._directory,
                env={**self._variables, **variables},
            )
        self._launched_processes[node_name] = process
        self._members[process.pid] = _GroupMember(node_name, psutil.Process(process.pid))
        self.callback(self._kill_members)

    def sample_until(self, seconds: float, is_done: Callable[[], object] = lambda: False) -> None:
        """Take samples until `seconds` after the launch, or until `is_done` returns true."""
        while time.time() - self.launch_time < seconds and not is_done():
            time.sleep(_SAMPLE_INTERVAL_SECONDS)
            self.take_sample()

    def take_sample(self) -> ResourceSample:
        """Record and return a sample. Raise `RuntimeError` if a launched process has failed."""
        for node_name, launched_process in self._launched_processes.items():
            if exit_status := launched_process.poll():
                raise RuntimeError(
                    f"{node_name} exited with status {exit_status}\n{self.read_logs()}"
                )
        resident_bytes, private_bytes = Counter(), Counter()
        for pid, (node_name, process) in list(self._members.items()):
            try:
                memory = process.memory_info()
                cpu_times = process.cpu_times()
            except psutil.NoSuchProcess:
                del self._members[pid]
                continue
            self._cpu_seconds_by_pid[pid] = cpu_times.user + cpu_times.system
            resident_bytes[node_name] += memory.rss
            private_bytes[node_name] += memory.rss - memory.shared
        # This follows the sampling, since a child reports its parent's memory until it calls exec.
        self._add_new_children()
        device_table = Path(f"/proc/{self._network.pid}/net/dev").read_text()
        sample = ResourceSample(
            seconds=time.time() - self.launch_time,
            sent_bytes=int(device_table.partition("lo:")[2].split()[0]),
            cpu_seconds=sum(self._cpu_seconds_by_pid.values()),
            resident_bytes=resident_bytes,
            private_bytes=private_bytes,
        )
        self.samples.append(sample)
        return sample

    def get_sample_at(self, seconds: float) -> ResourceSample:
        """Return the first sample from `seconds` after the launch, or else the last sample."""
        later_samples = (sample for sample in self.samples if sample.seconds >= seconds)
        return next(later_samples, self.samples[-1])

    def measure_mapped_bytes(self) -> Counter[str]:
        """Return, by node, the file-backed bytes resident in any of its processes. This is slow."""
        pages_by_node = defaultdict(set)
        for pid, member in self._members.items():
            with suppress(FileNotFoundError, ProcessLookupError):
                pages_by_node[member.node_name].update(_read_resident_file_pages(pid))
        return Counter({name: len(pages) * mmap.PAGESIZE for name, pages in pages_by_node.items()})

    def read_logs(self) -> str:
        """Return the end of each node's log."""
        paths = sorted(self._directory.glob("*.log"))
        return "\n".join(f"{path.stem}: {path.read_text()[-1500:]}" for path in paths)

    def _add_new_children(self) -> None:
        current_pids = set(psutil.pids())
        for pid in sorted(current_pids - self._known_pids):
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(pid)
                if parent := self._members.get(process.ppid()):
                    self._members[pid] = _GroupMember(parent.node_name, process)
        self._known_pids = current_pids

    def _kill_members(self) -> None:
        self._add_new_children()
        for member in self._members.values():
            with suppress(psutil.NoSuchProcess):
                member.process.kill()


def _read_resident_file_pages(pid: int) -> Iterator[tuple[str, str, int]]:
    """Yield the device, inode and page index in the file of each resident file-backed page."""
    with Path(f"/proc/{pid}/pagemap").open("rb", buffering=0) as pagemap:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            address_range, _, file_offset, device, inode = line.split()[:5]
            if inode == "0":
                continue
            start_page, end_page = (
                int(address, 16) // mmap.PAGESIZE for address in address_range.split("-")
            )
            first_file_page = int(file_offset, 16) // mmap.PAGESIZE
            content = os.pread(
                pagemap.fileno(),
                _PAGEMAP_ENTRY_BYTES * (end_page - start_page),
                _PAGEMAP_ENTRY_BYTES * start_page,
            )
            flags = np.frombuffer(content, np.uint64) & _RESIDENT_FILE_PAGE_FLAGS
            for page_index in np.flatnonzero(flags == _RESIDENT_FILE_PAGE_FLAGS).tolist():
                yield device, inode, first_file_page + page_index
