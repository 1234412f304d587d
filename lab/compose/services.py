"""The kinds of service in a Compose lab: nodes on emulated boards, and the profiles' servers."""

from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from opl.trainers.core.atomic_io import write_atomically

if TYPE_CHECKING:
    from opl.lab.partitioning import PartitionedScenario

SHARED_DIRECTORY_NAME = "shared"  # in the lab's directory, beside each service's own

# Paths inside a container. Only the volume is writable.
SERVICE_MOUNT_POINT = Path("/lab")
SHARED_MOUNT_POINT = Path("/shared")
VOLUME_MOUNT_POINT = Path("/node")

IDLE_CELSIUS = 45.0
OVERHEATED_CELSIUS = 105.0  # critical on every board

_TEMPERATURE_FILE = "class/thermal/thermal_zone0/temp"

# Import strings, by profile name, for functions that `prepare_profile_service` calls.
PROFILE_FACTORIES: dict[str, str] = {
    "enrich": "opl.lab.compose.profiles:prepare_enrichment_profile",
    "flower": "opl.lab.compose.profiles:prepare_flower_profile",
    "tree": "opl.lab.compose.profiles:prepare_tree_profile",
}


@dataclass(frozen=True)
class ContainerBoard:
    """The resource limits with which a container emulates a board."""

    name: str
    cores: float  # of the host, whose cores are several times faster than a board's
    memory_megabytes: int


# Assigned to the nodes round-robin.
CONTAINER_BOARDS = (
    ContainerBoard("Raspberry Pi 5", 1.5, 4096),
    ContainerBoard("Raspberry Pi 4", 1.0, 2048),
    ContainerBoard("Jetson Orin Nano", 2.0, 8192),
    ContainerBoard("Raspberry Pi 3", 0.5, 1024),
    ContainerBoard("Jetson Nano", 0.75, 4096),
    ContainerBoard("Raspberry Pi Zero 2 W", 0.25, 512),
    ContainerBoard("Raspberry Pi Compute Module 4", 1.0, 1024),
)


def write_sysfs(root: Path, board: ContainerBoard) -> None:
    """Create a sysfs tree at `root` with the model name of `board` and a temperature sensor."""
    device_tree_directory = root / "firmware/devicetree/base"
    device_tree_directory.mkdir(parents=True)
    (device_tree_directory / "model").write_text(f"{board.name} (emulated)")
    (root / "fs").symlink_to("/sys/fs")  # the container's real cgroups
    (root / _TEMPERATURE_FILE).parent.mkdir(parents=True)
    set_temperature(root, IDLE_CELSIUS)


def set_temperature(root: Path, celsius: float) -> None:
    """Set the sensor of the sysfs tree at `root`."""
    write_atomically(root / _TEMPERATURE_FILE, f"{round(celsius * 1000)}\n".encode(), sync=False)


@dataclass(frozen=True)
class ProfileService:
    """What a profile adds to a lab. Its service never receives the fleet's token."""

    entrypoint: list[str]  # empty if the profile has no service, and only changes the nodes
    health_command: list[str]  # succeeds once the service is ready
    node_settings: dict[str, Any] = field(default_factory=dict)
    node_board: ContainerBoard | None = None  # replaces every node's board


def prepare_profile_service(
    profile: str, directory: Path, partitioned_scenario: "PartitionedScenario"
) -> ProfileService:
    """Write the files of `profile` into `directory`, which is mounted at `SERVICE_MOUNT_POINT`."""
    prepare_profile = resolve_name(PROFILE_FACTORIES[profile])
    service: ProfileService = prepare_profile(directory, partitioned_scenario)
    return service
