"""Running a scenario on real daemons, and comparing the fleet's accuracy with two baselines.

The baselines are each learner trained alone, and one machine trained on the pooled data.
"""

import signal
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TypedDict

from opl.daemon.api_types import Status
from opl.daemon.config.settings import Settings
from opl.daemon.scanning import scanned
from opl.hwprobe.probe import HardwareProbe
from opl.lab.daemons import LoopbackFleet
from opl.lab.partitioning import DataPartition, PartitionedNode, PartitionedScenario
from opl.lab.scenario import Scenario
from opl.protocol.schema import DataSchema
from opl.trainers import standalone
from opl.trainers.core.model import Model
from opl.trainers.data.catalog import Catalog
from opl.trainers.data.inventory import DataOptions
from opl.trainers.engines.interface import Engine
from opl.trainers.engines.load import load_engine
from opl.trainers.inference import Classifier
from opl.trainers.models.options import ModelSettings
from opl.trainers.models.source import create_initial_model

ProgressCallback = Callable[[Sequence[str]], None]  # receives the lines to display


class NodeAccuracyResult(TypedDict):
    """A learner's accuracy on the test samples of its goal's labels.

    The baselines `alone` and `pooled` are None if the scenario's `epochs` is 0.
    """

    name: str
    holds: list[str]
    goal: list[str]
    alone: float | None
    together: float
    pooled: float | None


class LabResult(TypedDict):
    """The result of a scenario on real daemons."""

    nodes: list[NodeAccuracyResult]
    seconds: float  # from starting the daemons until all had finished learning
    cpu_seconds: float


@dataclass(frozen=True)
class BaselineRun:
    """A standalone training run on the data that `settings` names."""

    title: str
    settings: Settings = field(hash=False)
    goal: tuple[str, ...]
    epochs: int
    seed: int

    def train_model(
        self,
        engine: Engine,
        create_initial_model: Callable[[ModelSettings, DataSchema], Model],
        on_progress: Callable[[float], None],
    ) -> Model | None:
        """Return the trained model, or None if the run has no data."""
        data_options = self.settings.data
        if data_options.path is None:
            return None
        with closing(scanned(data_options, data_options.path.with_suffix(".index"))) as catalog:
            schema = catalog.inventory().schema_
            assert schema
            model = create_initial_model(self.settings.model, schema)
            blocks = self.settings.learning.get_trained_blocks(model.trunk.architecture)
            schedule = standalone.Schedule(blocks, self.epochs, seed=self.seed)
            return standalone.train(engine, model, catalog, schedule, on_progress).model


class BaselineRunFactory:
    """Creates baseline runs. Learners with the same goal and model share one pooled run."""

    def __init__(self, partitioned_scenario: PartitionedScenario) -> None:
        self._partitioned_scenario = partitioned_scenario
        self._pooled_runs: dict[str, BaselineRun] = {}
        self._run_count = 0

    def create_runs(self, node: PartitionedNode) -> tuple[BaselineRun, ...]:
        """Return the runs of `node` alone and pooled, or none if the scenario's `epochs` is 0."""
        if not self._partitioned_scenario.scenario.epochs:
            return ()
        settings = node.settings
        goal = self._partitioned_scenario.get_goal(node)
        key = repr((sorted(goal), settings.model, settings.learning.blocks))
        if key not in self._pooled_runs:
            partitions = [holder.partition for holder in self._partitioned_scenario.nodes]
            self._pooled_runs[key] = self._create_run(partitions, node, "with the data pooled")
        alone_run = self._create_run([node.partition], node, f"{settings.name} alone")
        return alone_run, self._pooled_runs[key]

    def _create_run(
        self, partitions: list[DataPartition], node: PartitionedNode, title: str
    ) -> BaselineRun:
        """Write the samples of `partitions` that are in the goal of `node`, for one run."""
        goal = self._partitioned_scenario.get_goal(node)
        goal_partitions = [
            {label: rows for label, rows in partition.items() if label in goal}
            for partition in partitions
        ]
        self._run_count += 1
        data_path = None
        if any(goal_partitions):
            data_path = self._partitioned_scenario.partitioner.write_partitions(
                goal_partitions, self._partitioned_scenario.root / f"baseline{self._run_count}"
            )
        data_options = node.settings.data.model_copy(update={"path": data_path})
        settings = node.settings.model_copy(update={"data": data_options})
        scenario = self._partitioned_scenario.scenario
        return BaselineRun(title, settings, goal, scenario.epochs, scenario.seed)


def build_node_result(
    partitioned_scenario: PartitionedScenario,
    node: PartitionedNode,
    fleet_accuracy: float,
    baseline_accuracies: list[float],
) -> NodeAccuracyResult:
    """Return the result of `node`. `baseline_accuracies` is in the order of `create_runs`."""
    alone_accuracy, pooled_accuracy = baseline_accuracies or (None, None)
    return NodeAccuracyResult(
        name=node.settings.name,
        holds=list(node.partition),
        goal=list(partitioned_scenario.get_goal(node)),
        alone=alone_accuracy,
        together=fleet_accuracy,
        pooled=pooled_accuracy,
    )


class LabRunner:
    """Runs a scenario on loopback daemons, with all of its files in `root`."""

    def __init__(self, scenario: Scenario, root: Path, on_progress: ProgressCallback) -> None:
        scenario.validate_fully_connected_size()
        self._scenario = scenario
        self._root = root
        self._on_progress = on_progress
        self._engine = load_engine("ort", HardwareProbe(Settings().hardware).core_count)
        self._partitioned_scenario = PartitionedScenario(scenario, root)
        self._baseline_accuracies: dict[BaselineRun, float] = {}

    def run(self) -> LabResult:
        test_catalog = scanned(DataOptions(path=self._scenario.test), self._root / "test.index")
        with closing(test_catalog), LoopbackFleet(self._root) as daemons:
            for node in self._partitioned_scenario.nodes:
                daemons.add_node(node.setting_overrides)
            started_at = time.monotonic()
            for daemon in daemons:
                daemon.start()
            daemons.wait_until_settled(self._scenario.timeout, self._report_statuses)
            seconds = time.monotonic() - started_at
            cpu_seconds = sum(daemon.get_cpu_seconds() for daemon in daemons)
            for daemon in daemons:
                daemon.send_signal(signal.SIGTERM)
            node_results = self._compare_with_baselines(daemons, test_catalog)
        return LabResult(nodes=node_results, seconds=seconds, cpu_seconds=cpu_seconds)

    def _compare_with_baselines(
        self, daemons: LoopbackFleet, test_catalog: Catalog
    ) -> list[NodeAccuracyResult]:
        run_factory = BaselineRunFactory(self._partitioned_scenario)
        results = []
        for daemon, node in zip(daemons, self._partitioned_scenario.nodes, strict=True):
            if not node.settings.learning.enabled:
                continue
            goal = self._partitioned_scenario.get_goal(node)
            accuracy = self._evaluate_model(daemon.load_served_model(), goal, test_catalog)
            baseline_accuracies = [
                self._evaluate_baseline(run, test_catalog) for run in run_factory.create_runs(node)
            ]
            results.append(
                build_node_result(self._partitioned_scenario, node, accuracy, baseline_accuracies)
            )
        return results

    def _evaluate_baseline(self, run: BaselineRun, test_catalog: Catalog) -> float:
        """Return the accuracy of `run`, which is trained only once."""

        def report_progress(fraction: float) -> None:
            self._on_progress([f"for comparison, training {run.title}: {fraction:.0%}"])

        if run not in self._baseline_accuracies:
            create_model = partial(create_initial_model, seed=self._scenario.seed)
            model = run.train_model(self._engine, create_model, report_progress)
            self._baseline_accuracies[run] = self._evaluate_model(model, run.goal, test_catalog)
        return self._baseline_accuracies[run]

    def _evaluate_model(
        self, model: Model | None, goal: tuple[str, ...], test_catalog: Catalog
    ) -> float:
        if model is None:
            return 0.0
        classifier = Classifier(self._engine, model)
        return standalone.evaluate_classifier(classifier, test_catalog, goal).accuracy

    def _report_statuses(self, statuses: Sequence[Status]) -> None:
        self._on_progress([*map(_format_status, statuses), ""])


def _format_status(status: Status) -> str:
    """Return one line with the node's label count, mean held-out accuracy and activity."""
    model = status["model"]
    description = f"{len(model['labels']) if model else 0} labels"
    if model and model["accuracy"]:
        description += f", {fmean(model['accuracy'].values()):.0%}"
    return f"{status['name']:<10} {description:<15} {status['activity']}"
