"""One runner for each framework: it launches the nodes and lists the models that they produce."""

import json
import os
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

from benchmarks import harness
from benchmarks.comparison.environments import (
    CHECKOUT_DIRECTORY,
    FrameworkEnvironment,
    measure_directory_size,
    measure_trimmed_size,
)
from benchmarks.comparison.process_group import MonitoredProcessGroup
from benchmarks.comparison.programs import run_files
from benchmarks.comparison.programs.run_files import NODE_COUNT, BaselineHyperparameters
from benchmarks.comparison.task import ComparisonTask
from opl.daemon.config.settings import StorageSettings
from opl.daemon.storage.node_store import ModelVersion, NodeStore
from opl.lab.daemons import LoopbackFleet
from opl.trainers.core.model import Model

_PROGRAMS_PACKAGE = run_files.__package__
_BASE_PORT = 9000  # each run has its own network namespace
_VERSION_POLL_INTERVAL_SECONDS = 0.5


@dataclass(frozen=True)
class ServedModelSnapshot:
    """A model that a node produced during a run."""

    seconds: float  # since the launch
    model_id: str  # equal for equal models
    load_model: Callable[[], Model]
    has_peer_contribution: bool = True


class FrameworkRunner(ABC):
    """Runs one framework's nodes on `task`, with their files in `directory`."""

    title: str
    framework: str  # selects the environment
    timeout_seconds: float  # the default duration of a run
    # The nodes must become idle this soon after the run, or idle memory is not measured.
    shutdown_timeout_seconds = 30.0

    def __init__(
        self, environment: FrameworkEnvironment, task: ComparisonTask, directory: Path
    ) -> None:
        self.environment = environment
        self.task = task
        self.directory = directory
        self._variables = {
            "PATH": f"{environment.python_path.parent}:{os.environ['PATH']}",
            "HOME": str(directory),
        }

    @abstractmethod
    def prepare_environment(self) -> int:
        """Load the framework's libraries into the page cache. Return its trimmed size in bytes."""

    @abstractmethod
    def launch_nodes(self, processes: MonitoredProcessGroup) -> None: ...

    @abstractmethod
    def list_served_models(
        self, processes: MonitoredProcessGroup
    ) -> list[list[ServedModelSnapshot]]:
        """Return the models so far, oldest first, for each node that produces models."""

    @abstractmethod
    def is_idle(self, processes: MonitoredProcessGroup) -> bool:
        """Return whether the nodes have stopped learning. Ask those that never stop to do so."""

    def poll_nodes(self) -> None:  # noqa: B027
        """Record any state that would be lost by the end of the run. Called at every sample."""

    @contextmanager
    def run_nodes(self) -> Iterator[MonitoredProcessGroup]:
        with MonitoredProcessGroup(self.directory, self._variables) as processes:
            self.launch_nodes(processes)
            yield processes

    def _run_offline(self, command: list) -> None:
        subprocess.run(
            ["unshare", "--net", *command], check=True, cwd=self.directory, env=self._variables
        )


@dataclass
class _VersionLog:
    """Every version seen in a learner's store, which lists only its last few but keeps weights."""

    store: NodeStore
    local_label_count: int
    versions: dict[int, ModelVersion] = field(default_factory=dict)

    def record_versions(self) -> None:
        self.versions.update({version.number: version for version in self.store.list_versions()})

    def list_snapshots(self, launch_time: float) -> list[ServedModelSnapshot]:
        # A promotion enters the history once its version is on disk, so the history is read first.
        history = self.store.get_history(harness.MAX_HISTORY_EVENTS)
        self.record_versions()
        promotion_times = [event["time"] for event in history if event["event"] == "promotion"]
        snapshots = []
        for number, promotion_time in enumerate(promotion_times, 1):
            model = self.versions[number].stored
            snapshots.append(
                ServedModelSnapshot(
                    seconds=promotion_time - launch_time,
                    model_id=model.id,
                    load_model=partial(self.store.load_model, model),
                    has_peer_contribution=len(model.labels) > self.local_label_count,
                )
            )
        return snapshots


class OplRunner(FrameworkRunner):
    """Five daemons, of which the first `learner_count` learn."""

    title = "opl"
    framework = "opl"
    timeout_seconds = 40
    shutdown_timeout_seconds = 120.0  # longer, since the nodes are not asked to stop
    learner_count = 1

    def __init__(
        self, environment: FrameworkEnvironment, task: ComparisonTask, directory: Path
    ) -> None:
        super().__init__(environment, task, directory)
        self._daemons = LoopbackFleet(directory)
        for index, data_path in enumerate(task.partition_paths):
            if index < self.learner_count:
                settings = {"learning.goal": list(task.goal), "model.source": "cnn"}
            else:
                settings = {"learning.enabled": False}
            self._daemons.add_node({"data.path": str(data_path), **settings}, task.fleet)
        self._version_logs: list[_VersionLog] = []
        self._last_poll_time = 0.0

    def prepare_environment(self) -> int:
        imports = "import opl.daemon.app.service, opl.daemon.worker.executor, onnx, onnxruntime"
        self._run_offline([self.environment.python_path, "-c", imports])
        return measure_directory_size(self.environment.path)

    def launch_nodes(self, processes: MonitoredProcessGroup) -> None:
        for index, daemon in enumerate(self._daemons[: self.learner_count]):
            store = processes.enter_context(closing(NodeStore(daemon.directory, StorageSettings())))
            self._version_logs.append(_VersionLog(store, len(harness.FIVE_BOARD_LABELS[index])))
        for daemon in self._daemons:
            path = daemon.directory.path
            processes.launch_process(
                path.name, self.environment.python_path, "-m", "opl.daemon.main", path
            )

    def list_served_models(
        self, processes: MonitoredProcessGroup
    ) -> list[list[ServedModelSnapshot]]:
        return [log.list_snapshots(processes.launch_time) for log in self._version_logs]

    def is_idle(self, processes: MonitoredProcessGroup) -> bool:
        return processes.process_count == NODE_COUNT  # the workers have exited

    def poll_nodes(self) -> None:
        if time.monotonic() > self._last_poll_time + _VERSION_POLL_INTERVAL_SECONDS:
            self._last_poll_time = time.monotonic()
            for log in self._version_logs:
                log.record_versions()


class OplAllLearnersRunner(OplRunner):
    title = "opl, all five learning"
    learner_count = NODE_COUNT


class BaselineRunner(FrameworkRunner):
    """Runs the modules of `programs` in a baseline's environment."""

    node_modules: tuple[str, ...]  # the modules that a node imports

    def __init__(
        self,
        environment: FrameworkEnvironment,
        task: ComparisonTask,
        directory: Path,
        hyperparameters: BaselineHyperparameters,
    ) -> None:
        super().__init__(environment, task, directory)
        self.hyperparameters = hyperparameters
        (directory / run_files.TASK_DIRECTORY).symlink_to(task.directory)
        (directory / run_files.MODELS_DIRECTORY).mkdir()
        (directory / run_files.HYPERPARAMETERS_FILE).write_text(json.dumps(asdict(hyperparameters)))
        self._variables |= {
            run_files.RUN_DIRECTORY_VARIABLE: str(directory),
            "PYTHONPATH": str(CHECKOUT_DIRECTORY),
            "OMP_NUM_THREADS": "1",  # the nodes outnumber the cores
            "FLWR_LOG_LEVEL": "ERROR",
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "1",
        }

    def prepare_environment(self) -> int:
        self.run_program("check", *self.node_modules)
        loaded_paths = json.loads((self.directory / run_files.LOADED_PATHS_FILE).read_text())
        return measure_trimmed_size(self.environment, loaded_paths)

    def list_served_models(
        self, processes: MonitoredProcessGroup
    ) -> list[list[ServedModelSnapshot]]:
        snapshots = [
            ServedModelSnapshot(
                seconds=float(path.name) - processes.launch_time,
                model_id=path.name,
                load_model=partial(self.task.load_saved_model, path),
            )
            for path in (self.directory / run_files.MODELS_DIRECTORY).iterdir()
        ]
        return [sorted(snapshots, key=lambda snapshot: snapshot.seconds)]

    def is_idle(self, processes: MonitoredProcessGroup) -> bool:
        (self.directory / run_files.IDLE_REQUEST_FILE).touch()
        return (self.directory / run_files.IDLE_CONFIRMATION_FILE).exists()

    def run_program(self, name: str, *arguments: object) -> None:
        """Run the program `name` to completion, with no network."""
        self._run_offline(self._build_program_command(name, *arguments))

    def _build_program_command(self, name: str, *arguments: object) -> list[str]:
        module = f"{_PROGRAMS_PACKAGE}.{name}"
        return [str(self.environment.python_path), "-m", module, *map(str, arguments)]


class FlowerStartClientRunner(BaselineRunner):
    title = "Flower, `start_client`"
    framework = "flower"
    timeout_seconds = 40
    node_modules = (f"{_PROGRAMS_PACKAGE}.flower_client",)

    def launch_nodes(self, processes: MonitoredProcessGroup) -> None:
        server_command = self._build_program_command("flower_server", _BASE_PORT)
        processes.launch_process("server", *server_command)
        for index in range(NODE_COUNT):
            command = self._build_program_command("flower_client", _BASE_PORT, index)
            processes.launch_process(f"node{index + 1}", *command)


class FlowerSuperLinkRunner(BaselineRunner):
    title = "Flower, SuperLink"
    framework = "flower"
    timeout_seconds = 90
    node_modules = (f"{_PROGRAMS_PACKAGE}.flower_app", "flwr.supernode.cli")

    def launch_nodes(self, processes: MonitoredProcessGroup) -> None:
        def launch_service(node_name: str, program: str, *arguments: object) -> None:
            flower_home = str(self.directory / node_name)
            processes.launch_process(
                node_name, program, "--insecure", *arguments, FLWR_HOME=flower_home
            )

        offline_option = "--disable-runtime-dependency-installation"
        launch_service("server", "flower-superlink", "--port", _BASE_PORT, offline_option)
        for index in range(NODE_COUNT):
            launch_service(
                f"node{index + 1}",
                "flower-supernode",
                f"--superlink=127.0.0.1:{_BASE_PORT}",
                f"--port={_BASE_PORT + 1 + index}",
                f"--node-config=index={index}",
            )
        submit_command = self._build_program_command("flower_submit", _BASE_PORT)
        processes.launch_process("submitter", *submit_command)


class P2pflRunner(BaselineRunner):
    title = "p2pfl"
    framework = "p2pfl"
    timeout_seconds = 60
    node_modules = (f"{_PROGRAMS_PACKAGE}.p2pfl_node",)

    def launch_nodes(self, processes: MonitoredProcessGroup) -> None:
        for index in range(NODE_COUNT):
            command = self._build_program_command("p2pfl_node", _BASE_PORT, index)
            processes.launch_process(f"node{index + 1}", *command)


FRAMEWORK_RUNNERS: dict[str, type[FrameworkRunner]] = {
    "opl": OplRunner,
    "opl-all": OplAllLearnersRunner,
    "start-client": FlowerStartClientRunner,
    "superlink": FlowerSuperLinkRunner,
    "p2pfl": P2pflRunner,
}
