"""A named lab: a directory in the checkout, and the Compose project that runs from it."""

import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, TypedDict, TypeVar

from opl.lab.compose import docker
from opl.lab.compose.docker import LabContainer
from opl.lab.compose.services import set_temperature
from opl.protocol.errors import InvalidInputError, UnavailableError
from opl.trainers.core.atomic_io import write_atomically

if TYPE_CHECKING:
    from opl.daemon.api_types import Status
    from opl.lab.scenario import Scenario

_ResultT = TypeVar("_ResultT")

_CHECKOUT_DIRECTORY = Path(__file__).resolve().parents[2]
_LAB_NAME_PATTERN = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")
_NODE_NAME_PATTERN = re.compile(r"node(\d+)")
_FLOWER_CLIENT_ARGUMENT = '--set=federation.superlink="flower"'
_MAX_CONCURRENT_DOCKER_CALLS = 8
_POLL_INTERVAL_SECONDS = 2.0  # each poll starts a process in every container
_WORLD_READABLE_UMASK = 0o022  # the containers run as another user


class ContainerNodeState(TypedDict):
    """One node's entry in the output of `compose status`."""

    node: str
    link: str  # "up", "cut", or the rate limit
    dashboard: str | None
    status: "Status | None"  # None while the node starts, or once it has stopped


class ComposeProject:
    """The lab called `name`, which need not exist yet."""

    def __init__(self, name: str) -> None:
        if not _LAB_NAME_PATTERN.fullmatch(name):
            raise InvalidInputError(
                f"a lab's name must consist of lowercase letters, digits and hyphens, got {name!r}"
            )
        if not (_CHECKOUT_DIRECTORY / "deploy/Dockerfile").exists():
            raise InvalidInputError(
                f"the lab builds its image from a checkout, and {_CHECKOUT_DIRECTORY} has no "
                "deploy/Dockerfile; run `make lab` in a checkout"
            )
        self.name = f"opl-{name}"
        self.directory = _CHECKOUT_DIRECTORY / "build/labs" / name
        self._compose_file = self.directory / "compose.json"

    @property
    def exists(self) -> bool:
        return self._compose_file.exists()

    @property
    def password(self) -> str:
        """The password of the nodes' dashboards."""
        return (self.directory / "opl_password").read_text()

    def write_files(self, scenario: "Scenario", profiles: Sequence[str]) -> None:
        """Create the lab's directory, replacing any incomplete one."""
        from opl.lab.compose.builder import ComposeProjectBuilder
        from opl.lab.partitioning import PartitionedScenario

        host_core_count = int(docker.run_docker("info", "--format", "{{.NCPU}}"))
        if self._list_container_ids():
            raise InvalidInputError(
                f"another checkout is running {self.name}; choose another name with --lab"
            )
        shutil.rmtree(self.directory, ignore_errors=True)
        # The containers' user must read the contents, so only the directory itself is private.
        self.directory.mkdir(0o700, parents=True)
        os.umask(_WORLD_READABLE_UMASK)
        builder = ComposeProjectBuilder(self.directory, self.name, host_core_count)
        with TemporaryDirectory(prefix="opl-lab-") as temporary_directory:
            partitioned_scenario = PartitionedScenario(scenario, Path(temporary_directory))
            compose_text = builder.build_compose_file(partitioned_scenario, profiles)
        self._compose_file.write_text(compose_text, "utf-8")

    def build_image(self, base_image: str | None) -> None:
        needs_flower = (self.directory / "flower").exists()
        docker.build_image(_CHECKOUT_DIRECTORY, self.name, base_image, include_flower=needs_flower)

    def start_containers(self) -> None:
        docker.run_compose(self._compose_file, self.name, "up", "--detach")

    def export_flower_keys(self) -> None:
        """Write each Flower client's public key into the directory that the SuperLink reads."""
        os.umask(_WORLD_READABLE_UMASK)
        for node in self.list_nodes():
            if _FLOWER_CLIENT_ARGUMENT in (node.inspect_data["Config"]["Cmd"] or ()):
                public_key = docker.run_docker("exec", node.id, "opl-cli", "flower", "key")
                key_path = self.directory / "flower" / f"{node.name}.pub"
                write_atomically(key_path, public_key.encode(), sync=False)

    def remove_project(self) -> None:
        """Remove the containers, network, volumes and directory, but not the image."""
        self._check_exists()
        docker.run_compose(self._compose_file, self.name, "down", "--volumes", "--remove-orphans")
        shutil.rmtree(self.directory)

    def list_nodes(self) -> list[LabContainer]:
        """Return the nodes' containers in numerical order, without the profiles' services."""
        self._check_exists()
        container_ids = self._list_container_ids()
        if not container_ids:
            raise UnavailableError(
                f"the lab {self.directory.name!r} has no containers; "
                "start them with `opl-cli compose up`"
            )
        nodes_by_number = {}
        for inspect_data in json.loads(docker.run_docker("inspect", *container_ids)):
            container = LabContainer(inspect_data, f"{self.name}_default")
            if match := _NODE_NAME_PATTERN.fullmatch(container.name):
                nodes_by_number[int(match[1])] = container
        return [nodes_by_number[number] for number in sorted(nodes_by_number)]

    def get_node(self, name: str) -> LabContainer:
        """Return the node with the name or number `name`, such as "node2" or "2"."""
        nodes = self.list_nodes()
        for node in nodes:
            if node.name in (name, f"node{name}"):
                return node
        raise InvalidInputError(
            f"the lab has no node {name!r}; its nodes are {nodes[0].name} to {nodes[-1].name}"
        )

    def set_node_temperature(self, name: str, celsius: float) -> None:
        os.umask(_WORLD_READABLE_UMASK)
        set_temperature(self.directory / self.get_node(name).name / "sys", celsius)

    def get_node_states(self) -> list[ContainerNodeState]:
        return map_concurrently(_query_node_state, self.list_nodes())

    def wait_until(
        self,
        describe_pending: Callable[[Sequence[ContainerNodeState]], list[str]],
        timeout_seconds: float,
        on_progress: Callable[[Sequence[str]], None],
    ) -> list[ContainerNodeState]:
        """Poll the nodes until `describe_pending` returns no lines, and return their states.

        Raise `UnavailableError` at the timeout, or as soon as a node's container has exited.
        """
        deadline = time.monotonic() + timeout_seconds
        while True:
            nodes = self.list_nodes()
            for node in nodes:
                if node.has_exited:
                    last_log_line = docker.get_last_log_line(node.id)
                    raise UnavailableError(f"{node.name} stopped: {last_log_line}")
            states = map_concurrently(_query_node_state, nodes)
            pending_lines = describe_pending(states)
            if not pending_lines:
                return states
            if time.monotonic() > deadline:
                raise UnavailableError(
                    f"timed out after {timeout_seconds:g} s: {'; '.join(pending_lines)}"
                )
            on_progress(pending_lines)
            time.sleep(_POLL_INTERVAL_SECONDS)

    def _list_container_ids(self) -> list[str]:
        label_filter = f"label=com.docker.compose.project={self.name}"
        return docker.run_docker("ps", "--all", "--quiet", "--filter", label_filter).split()

    def _check_exists(self) -> None:
        if not self.exists:
            raise InvalidInputError(
                f"the lab {self.directory.name!r} does not exist; "
                "create it with `opl-cli compose up`"
            )


def describe_starting_nodes(states: Sequence[ContainerNodeState]) -> list[str]:
    """Return a line for each node that does not respond yet."""
    return [f"{state['node']} is starting" for state in states if not state["status"]]


def describe_learning_nodes(states: Sequence[ContainerNodeState]) -> list[str]:
    """Return a line for each node that has yet to see all peers, learn its goal or settle."""
    lines = describe_starting_nodes(states)
    for state in states:
        if status := state["status"]:
            learned_labels = status["model"]["labels"] if status["model"] else []
            has_learned_goal = set(status["goal"]) <= set(learned_labels)
            has_all_peers = status["peers"] >= len(states) - 1
            if not (has_all_peers and has_learned_goal and status["settled"]):
                lines.append(f"{state['node']} ({status['peers']} peers): {status['activity']}")
    return lines


def map_concurrently(
    operation: Callable[[LabContainer], _ResultT], nodes: Iterable[LabContainer]
) -> list[_ResultT]:
    """Apply `operation` to `nodes` in a thread pool, and return the results in order."""
    with ThreadPoolExecutor(_MAX_CONCURRENT_DOCKER_CALLS) as pool:
        return list(pool.map(operation, nodes))


def _query_node_state(node: LabContainer) -> ContainerNodeState:
    status = None
    link = "up" if node.is_connected else "cut"
    with suppress(UnavailableError):
        status = node.run_cli_json("status")
        if rate_limit_mbps := node.get_rate_limit_mbps():
            link = f"{rate_limit_mbps:g} Mbit/s"
    return ContainerNodeState(
        node=node.name, link=link, dashboard=node.dashboard_address, status=status
    )
