"""Building a Compose lab: its scenario, each node's data and sensors, and the Compose file."""

import json
import random
import secrets
import shutil
import socket
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tomlkit

from opl.daemon.config.settings import LOOPBACK_HOST
from opl.daemon.config.settings_file import build_settings
from opl.lab.compose.docker import DASHBOARD_PORT
from opl.lab.compose.services import (
    CONTAINER_BOARDS,
    SERVICE_MOUNT_POINT,
    SHARED_DIRECTORY_NAME,
    SHARED_MOUNT_POINT,
    VOLUME_MOUNT_POINT,
    ContainerBoard,
    prepare_profile_service,
    write_sysfs,
)
from opl.lab.partitioning import DatasetPartitioner, PartitionedScenario
from opl.lab.scenario import DEMO_SCENARIO_PATH, Scenario, ScenarioNode
from opl.protocol.certificates import FleetCertificateAuthority
from opl.protocol.errors import InvalidInputError
from opl.protocol.identity import FleetIdentity
from opl.protocol.limits import MIN_SHARED_SAMPLES

_DEFAULT_NODE_COUNT = 7
_DEMO_SETTINGS = {"model.source": "cnn", "learning.max_steps": 200}
_LABELS_PER_NODE = 2  # held, and also in the goal
_MAX_SAMPLES_PER_LABEL = 150
# Some samples are held out, and the rest must still be enough to share.
_MIN_SAMPLES_PER_LABEL = 2 * MIN_SHARED_SAMPLES

_SECRET_NAMES = ("opl_token", "opl_password")
_HOST_PORTS = range(20_000, 30_000)  # below Linux's ephemeral ports
_PROFILE_SERVER_BOARD = ContainerBoard("server", 2.0, 4096)
_CPU_SHARES_PER_CORE = 256  # a quarter of Docker's default, so other containers have priority


def build_scenario(
    scenario_path: Path | None,
    node_count: int | None,
    data_path: Path | None,
    setting_overrides: Mapping[str, Any],
) -> Scenario:
    """Return the scenario for the options of `compose up`. Without a file, generate the nodes."""
    if scenario_path and node_count:
        raise InvalidInputError(
            f"--nodes {node_count} conflicts with the scenario {scenario_path}, "
            "which lists its own nodes; give only one of them"
        )
    scenario = Scenario.from_file(scenario_path or DEMO_SCENARIO_PATH)
    scenario.validate_fully_connected_size()
    source = (data_path or scenario.data).absolute()
    if scenario_path:
        nodes = scenario.nodes
    else:
        sample_counts = DatasetPartitioner(source, seed=0).remaining_counts
        nodes = _create_ring_nodes(sample_counts, node_count or _DEFAULT_NODE_COUNT)
    defaults = {} if scenario_path or data_path else _DEMO_SETTINGS
    nodes = tuple(
        node.model_copy(update={"settings": {**defaults, **node.settings, **setting_overrides}})
        for node in nodes
    )
    return scenario.model_copy(update={"data": source, "nodes": nodes})


def _create_ring_nodes(
    sample_counts: Mapping[str, int], node_count: int
) -> tuple[ScenarioNode, ...]:
    """Return nodes that each hold two labels, and have the next node's labels as their goal."""
    usable_labels = [
        label for label, count in sample_counts.items() if count >= _MIN_SAMPLES_PER_LABEL
    ]
    if len(usable_labels) < _LABELS_PER_NODE:
        raise InvalidInputError(
            f"the lab needs {_LABELS_PER_NODE} labels with at least {_MIN_SAMPLES_PER_LABEL} "
            f"samples each, and the data has {len(usable_labels)}"
        )
    labels = usable_labels[: _LABELS_PER_NODE * node_count]

    def get_held_labels(node_index: int) -> tuple[str, ...]:
        start = _LABELS_PER_NODE * node_index
        return tuple(labels[(start + offset) % len(labels)] for offset in range(_LABELS_PER_NODE))

    holder_counts = Counter(
        label for node_index in range(node_count) for label in get_held_labels(node_index)
    )
    samples_per_label, scarcest_label = min(
        (sample_counts[label] // holder_counts[label], label) for label in labels
    )
    if samples_per_label < _MIN_SAMPLES_PER_LABEL:
        raise InvalidInputError(
            f"{sample_counts[scarcest_label]} samples of {scarcest_label!r} are too few for the "
            f"{holder_counts[scarcest_label]} nodes that would hold that label, since each needs "
            f"{_MIN_SAMPLES_PER_LABEL}; use fewer nodes or more data"
        )
    return tuple(
        ScenarioNode(
            labels=get_held_labels(node_index),
            samples=min(samples_per_label, _MAX_SAMPLES_PER_LABEL),
            settings={"learning.goal": list(get_held_labels(node_index + 1))},
        )
        for node_index in range(node_count)
    )


class ComposeProjectBuilder:
    """Fills a lab's `directory`, which has one subdirectory for each service."""

    def __init__(self, directory: Path, image: str, host_cores: int) -> None:
        self._directory = directory
        self._image = image
        self._host_core_count = host_cores
        self._free_ports = _iter_free_ports()

    def build_compose_file(
        self, partitioned_scenario: PartitionedScenario, profiles: Sequence[str]
    ) -> str:
        """Return the text of the Compose file, and write every file that it refers to."""
        self._create_subdirectory(SHARED_DIRECTORY_NAME)
        authority = FleetCertificateAuthority(FleetIdentity.generate_random())
        (self._directory / "opl_token").write_text(authority.issue_token(0, "trusted").token)
        (self._directory / "opl_password").write_text(secrets.token_hex(10))
        services = {}
        profile_settings = {}
        profile_board = None
        for name in profiles:
            directory = self._create_subdirectory(name)
            profile = prepare_profile_service(name, directory, partitioned_scenario)
            profile_settings.update(profile.node_settings)
            profile_board = profile.node_board or profile_board
            if profile.entrypoint:
                services[name] = self._build_service(name, _PROFILE_SERVER_BOARD) | {
                    "entrypoint": profile.entrypoint,
                    "healthcheck": {"test": ["CMD", *profile.health_command]},
                }
        for index, node in enumerate(partitioned_scenario.nodes):
            name = f"node{index + 1}"
            board = profile_board or CONTAINER_BOARDS[index % len(CONTAINER_BOARDS)]
            overrides = {**profile_settings, **node.setting_overrides}
            services[name] = self._build_node_service(name, board, overrides)
        project = {
            "services": services,
            "volumes": {name: {} for name in services},
            "secrets": {name: {"file": str(self._directory / name)} for name in _SECRET_NAMES},
        }
        # Compose would interpolate a dollar sign in a label or a path as a variable.
        return json.dumps(project, indent=2, ensure_ascii=False).replace("$", "$$")

    def _build_node_service(
        self, name: str, board: ContainerBoard, setting_overrides: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Write a node's sensors and data, and return its service definition."""
        directory = self._create_subdirectory(name)
        write_sysfs(directory / "sys", board)
        overrides = {
            "name": name,
            **setting_overrides,
            "hardware.sysfs_root": str(SERVICE_MOUNT_POINT / "sys"),
        }
        if partition_path := overrides.get("data.path"):
            data_name = f"data{Path(partition_path).suffix}"
            copy_partition(Path(partition_path), directory / data_name)
            overrides["data.path"] = str(SERVICE_MOUNT_POINT / data_name)
        service = self._build_service(name, board)
        model_path = Path(build_settings(overrides).model.source or "")
        if model_path.is_absolute():
            service["volumes"].append(_build_read_only_mount(model_path, model_path))
        return service | {
            "command": [
                f"--set={key}={tomlkit.item(value).as_string()}" for key, value in overrides.items()
            ],
            "secrets": list(_SECRET_NAMES),
            # A port that Docker picks changes when a link is restored, breaking an open dashboard.
            "ports": [f"{LOOPBACK_HOST}:{next(self._free_ports)}:{DASHBOARD_PORT}"],
        }

    def _build_service(self, name: str, board: ContainerBoard) -> dict[str, Any]:
        return {
            "image": self._image,
            "hostname": name,
            "restart": "on-failure:3",
            "stop_grace_period": "30s",
            "read_only": True,
            "tmpfs": ["/tmp"],
            "cap_drop": ["ALL"],
            "security_opt": ["no-new-privileges:true"],
            "cpus": min(board.cores, self._host_core_count),
            "cpu_shares": round(board.cores * _CPU_SHARES_PER_CORE),
            "mem_limit": f"{board.memory_megabytes}m",
            "memswap_limit": f"{board.memory_megabytes}m",
            "environment": ["HF_ENDPOINT"],  # without a value, it is inherited if it is set
            "volumes": [
                f"{name}:{VOLUME_MOUNT_POINT}",
                _build_read_only_mount(self._directory / name, SERVICE_MOUNT_POINT),
                _build_read_only_mount(self._directory / SHARED_DIRECTORY_NAME, SHARED_MOUNT_POINT),
            ],
        }

    def _create_subdirectory(self, name: str) -> Path:
        directory = self._directory / name
        directory.mkdir()
        return directory


def copy_partition(source_path: Path, destination_path: Path) -> None:
    """Copy a file or directory, following symbolic links, which a container could not resolve."""
    for path in filter(Path.is_file, (source_path, *source_path.rglob("*"))):
        target_path = destination_path / path.relative_to(source_path)
        target_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target_path)


def _iter_free_ports() -> Iterator[int]:
    for port in random.sample(_HOST_PORTS, len(_HOST_PORTS)):
        with socket.socket() as probe_socket:
            try:
                probe_socket.bind((LOOPBACK_HOST, port))
            except OSError:
                continue
        yield port


def _build_read_only_mount(source: Path, target: Path) -> dict[str, Any]:
    return {"type": "bind", "source": str(source), "target": str(target), "read_only": True}
