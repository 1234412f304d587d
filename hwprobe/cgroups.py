"""The memory and CPU limits that Docker or systemd put on this process. psutil ignores them."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

from opl.hwprobe.sysfs import read_int, read_text

_UNLIMITED_BYTES = 2**60  # version 1 represents "no limit" as a number near 2**63
_V2_CONTROLLER = ""  # version 2 has one hierarchy, which /proc/self/cgroup lists with no controller


@dataclass(frozen=True)
class _CgroupMemoryLayout:
    limit_filenames: tuple[str, ...]
    usage_filename: str
    page_cache_keys: tuple[str, ...]  # in memory.stat; they exclude tmpfs, which is not reclaimable


_MEMORY_LAYOUTS_BY_CONTROLLER = {
    _V2_CONTROLLER: _CgroupMemoryLayout(
        # Above memory.high the kernel stalls the whole cgroup, including the daemon.
        limit_filenames=("memory.max", "memory.high"),
        usage_filename="memory.current",
        page_cache_keys=("active_file", "inactive_file"),
    ),
    "memory": _CgroupMemoryLayout(
        limit_filenames=("memory.limit_in_bytes",),
        usage_filename="memory.usage_in_bytes",
        page_cache_keys=("total_active_file", "total_inactive_file"),
    ),
}


@dataclass(frozen=True)
class CgroupMemoryLimit:
    """One memory limit of one cgroup."""

    total_bytes: int
    usage_path: Path
    stat_path: Path
    page_cache_keys: tuple[str, ...]

    def read_available_bytes(self) -> int:
        """Return the bytes left under the limit, including the reclaimable page cache."""
        tokens = read_text(self.stat_path).split()
        page_cache_bytes = sum(
            int(value)
            for key, value in zip(tokens[::2], tokens[1::2], strict=False)
            if key in self.page_cache_keys and value.isdecimal()
        )
        used_bytes = max(0, (read_int(self.usage_path) or 0) - page_cache_bytes)
        return max(0, self.total_bytes - used_bytes)


class CgroupHierarchy:
    """The cgroups of a process and their ancestors, in both versions of the hierarchy."""

    def __init__(self, sysfs_root: Path, membership_file: Path) -> None:
        self._mount_point = sysfs_root / "fs/cgroup"
        self._paths_by_controller: dict[str, str] = {}
        for line in read_text(membership_file).splitlines():  # ID:CONTROLLERS:PATH
            controllers, _, path = line.partition(":")[2].partition(":")
            self._paths_by_controller.update(dict.fromkeys(controllers.split(","), path))

    def read_memory_limits(self) -> list[CgroupMemoryLimit]:
        limits = []
        for controller, layout in _MEMORY_LAYOUTS_BY_CONTROLLER.items():
            for directory in self._list_directories(controller):
                for filename in layout.limit_filenames:
                    limit_bytes = read_int(directory / filename)
                    if limit_bytes is not None and 0 < limit_bytes < _UNLIMITED_BYTES:
                        limit = CgroupMemoryLimit(
                            total_bytes=limit_bytes,
                            usage_path=directory / layout.usage_filename,
                            stat_path=directory / "memory.stat",
                            page_cache_keys=layout.page_cache_keys,
                        )
                        limits.append(limit)
        return limits

    def read_cpu_quotas(self) -> list[float]:
        """Return each CPU quota that applies, in cores."""
        quotas_and_periods = []
        for directory in self._list_directories(_V2_CONTROLLER):
            quota, _, period = read_text(directory / "cpu.max").partition(" ")
            quotas_and_periods.append((quota, period))
        for directory in self._list_directories("cpu"):
            quota = read_text(directory / "cpu.cfs_quota_us")
            period = read_text(directory / "cpu.cfs_period_us")
            quotas_and_periods.append((quota, period))
        # A cgroup without a quota has "max" or -1.
        return [
            int(quota) / int(period)
            for quota, period in quotas_and_periods
            if quota.isdecimal() and period.isdecimal() and int(period)
        ]

    def _list_directories(self, controller: str) -> list[Path]:
        """Return the directories of the process's cgroup and of its ancestors."""
        # The root is included: a container sees its own cgroup there, whatever its path is.
        root = self._mount_point / controller
        own_path = PurePosixPath(self._paths_by_controller.get(controller, "").lstrip("/"))
        return [root / path for path in (own_path, *own_path.parents) if ".." not in path.parts]


@cache
def read_total_memory_bytes() -> int:
    """Return the machine's memory, or this process's tightest cgroup limit if that is lower."""
    limits = CgroupHierarchy(Path("/sys"), Path("/proc/self/cgroup")).read_memory_limits()
    return min([psutil.virtual_memory().total, *(limit.total_bytes for limit in limits)])
