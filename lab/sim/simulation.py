"""Simulating a whole scenario and its baselines, in a pool of processes."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, TypedDict, TypeVar

from opl.daemon.config.settings import Settings
from opl.daemon.scanning import scanned
from opl.lab.comparison import (
    BaselineRun,
    BaselineRunFactory,
    NodeAccuracyResult,
    ProgressCallback,
    build_node_result,
)
from opl.lab.daemons import set_parent_death_signal
from opl.lab.partitioning import PartitionedNode, PartitionedScenario
from opl.lab.scenario import Scenario
from opl.lab.sim.backend import SimulatedNode, SimulationBackend, compute_accuracy
from opl.lab.sim.contact_schedule import build_contact_schedule
from opl.lab.sim.job import SimulationJob, run_simulation_job
from opl.lab.sim.learner import LearnerOutcome
from opl.protocol.errors import WorkerExitError
from opl.trainers.data.inventory import DataOptions, Inventory

_JobT = TypeVar("_JobT")
_ResultT = TypeVar("_ResultT")

# The iteration order of a set of labels, and the thread count of a sum, would change the rounding.
_DETERMINISTIC_ENVIRONMENT = {"PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1"}


class SimulatedLearnerResult(NodeAccuracyResult):
    """One learner's entry in a `SimulationResult`."""

    curve: list[tuple[float, float]]  # the time and accuracy of each model that it served
    sessions: int  # with peers
    bytes: int  # sent and received
    settled: bool


class SimulationResult(TypedDict):
    """The output of `opl-cli sim`."""

    nodes: list[SimulatedLearnerResult]
    seconds: float  # simulated
    contacts: int


@dataclass(frozen=True)
class _BackendConfig:
    """The arguments from which each worker process creates its `SimulationBackend`."""

    root: Path
    feature_directory: Path
    test_path: Path
    seed: int


class _DataScanJob(NamedTuple):
    data_options: DataOptions
    index_path: Path


class Simulation:
    """Simulates a scenario, with all of its files in `root`."""

    def __init__(
        self,
        scenario: Scenario,
        root: Path,
        on_progress: ProgressCallback,
        process_count: int,
        feature_directory: Path | None = None,
    ) -> None:
        """Give `feature_directory` to keep a pretrained trunk's features for later runs."""
        self._scenario = scenario
        self._root = root
        self._on_progress = on_progress
        self._process_count = process_count
        self._backend_config = _BackendConfig(
            root, feature_directory or root / "features", scenario.test, scenario.seed
        )
        self.contacts = build_contact_schedule(scenario)
        self.partitioned_scenario = PartitionedScenario(scenario, root)

    def run(self) -> tuple[SimulationResult, list[LearnerOutcome]]:
        """Return the result, and each learner's outcome in the same order as its nodes."""
        learners = [
            node for node in self.partitioned_scenario.nodes if node.settings.learning.enabled
        ]
        with _open_process_pool(self._process_count) as pool:
            outcomes = self._simulate_learners(pool, self._create_nodes(pool))
            baseline_accuracies = self._evaluate_baselines(pool, learners)
        node_results = [
            self._build_learner_result(node, outcome, accuracies)
            for node, outcome, accuracies in zip(
                learners, outcomes, baseline_accuracies, strict=True
            )
        ]
        seconds = max((outcome.duration_seconds for outcome in outcomes), default=0.0)
        result = SimulationResult(nodes=node_results, seconds=seconds, contacts=len(self.contacts))
        return result, outcomes

    def _create_nodes(self, pool: ProcessPoolExecutor) -> list[SimulatedNode]:
        """Scan the test data and each node's data, and return the nodes with their inventories."""
        nodes = self.partitioned_scenario.nodes
        node_settings = [_disable_sample_cache(node) for node in nodes]
        scan_jobs = [
            _DataScanJob(settings.data, self._root / f"data{number}.index")
            for number, settings in enumerate(node_settings, 1)
        ]
        test_job = _DataScanJob(DataOptions(path=self._scenario.test), self._root / "test.index")
        _, *inventories = self._run_jobs(
            pool, "reading the data", _scan_data, [test_job, *scan_jobs]
        )
        return [
            SimulatedNode(
                index=index,
                settings=node_settings[index],
                goal=self.partitioned_scenario.get_goal(node),
                inventory=inventories[index],
                index_path=scan_jobs[index].index_path,
                gflops=node.scenario_node.gflops or self._scenario.sim.gflops,
                mbps=node.scenario_node.mbps or self._scenario.sim.mbps,
            )
            for index, node in enumerate(nodes)
        ]

    def _simulate_learners(
        self, pool: ProcessPoolExecutor, nodes: Sequence[SimulatedNode]
    ) -> list[LearnerOutcome]:
        learners = [node for node in nodes if node.settings.learning.enabled]
        groups = [learners]
        if not (self._scenario.sim.share_models or self._can_relay(pool, learners)):
            groups = [[node] for node in learners]
        jobs = [
            SimulationJob.from_scenario(group, nodes, self.contacts, self._scenario)
            for group in groups
            if group
        ]
        simulate_group = partial(_simulate_group, self._backend_config)
        group_outcomes = self._run_jobs(pool, "simulating", simulate_group, jobs)
        return [outcome for outcomes in group_outcomes for outcome in outcomes]

    def _can_relay(self, pool: ProcessPoolExecutor, learners: Sequence[SimulatedNode]) -> bool:
        """Return whether the learners keep a common trunk, and so pass on its summaries."""
        node = next((node for node in learners if node.inventory.schema_), None)
        if node is None or sum(learner.settings.learning.relay for learner in learners) < 2:
            return False
        if self._scenario.sim.contacts == "all":
            return False  # every summary comes from its origin
        return pool.submit(_has_frozen_trunk, self._backend_config, node).result()

    def _evaluate_baselines(
        self, pool: ProcessPoolExecutor, learners: Sequence[PartitionedNode]
    ) -> list[list[float]]:
        """Return the accuracies of each learner's baseline runs."""
        run_factory = BaselineRunFactory(self.partitioned_scenario)
        learner_runs = [run_factory.create_runs(node) for node in learners]
        distinct_runs = list(dict.fromkeys(run for runs in learner_runs for run in runs))
        evaluate_run = partial(_evaluate_baseline, self._backend_config)
        accuracies = self._run_jobs(pool, "training to compare", evaluate_run, distinct_runs)
        accuracies_by_run = dict(zip(distinct_runs, accuracies, strict=True))
        return [[accuracies_by_run[run] for run in runs] for runs in learner_runs]

    def _build_learner_result(
        self, node: PartitionedNode, outcome: LearnerOutcome, baseline_accuracies: list[float]
    ) -> SimulatedLearnerResult:
        timings = outcome.records.timings
        return SimulatedLearnerResult(
            **build_node_result(
                self.partitioned_scenario, node, outcome.get_accuracy(), baseline_accuracies
            ),
            curve=outcome.accuracy_curve,
            sessions=sum(timing.count for timing in timings if timing.step == "connect"),
            bytes=sum(timing.sent + timing.received for timing in timings),
            settled=outcome.is_settled,
        )

    def _run_jobs(
        self,
        pool: ProcessPoolExecutor,
        activity: str,
        run_job: Callable[[_JobT], _ResultT],
        jobs: Sequence[_JobT],
    ) -> list[_ResultT]:
        """Return the results of `jobs` in order, and report their progress as `activity`."""
        futures = [pool.submit(run_job, job) for job in jobs]
        results: list[_ResultT] = []
        for future in futures:
            self._on_progress([f"{activity}: {len(results)} of {len(jobs)} done"])
            results.append(future.result())
        return results


def _disable_sample_cache(node: PartitionedNode) -> Settings:
    """Return the settings of `node` without a sample cache: a thousand would fill the disk."""
    if not node.partition:
        return node.settings
    data_options = node.settings.data.model_copy(update={"cache_mb": 0})
    return node.settings.model_copy(update={"data": data_options})


@contextmanager
def _open_process_pool(process_count: int) -> Iterator[ProcessPoolExecutor]:
    """Yield a pool whose processes are killed if the block raises."""
    os.environ.update(_DETERMINISTIC_ENVIRONMENT)
    unrelated_processes = set(multiprocessing.active_children())
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(process_count, context, initializer=_initialise_process) as pool:
        try:
            yield pool
        except BrokenProcessPool:
            raise WorkerExitError(
                f"one of the simulation's {process_count} processes was killed; try fewer --cores"
            ) from None
        except BaseException:
            for process in set(multiprocessing.active_children()) - unrelated_processes:
                process.kill()
            raise


# The functions below run in the pool's processes.


def _initialise_process() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    set_parent_death_signal()


@cache
def _get_backend(config: _BackendConfig) -> SimulationBackend:
    return SimulationBackend(config.root, config.feature_directory, config.test_path, config.seed)


def _scan_data(job: _DataScanJob) -> Inventory:
    if job.data_options.path is None:
        return Inventory()
    with closing(scanned(job.data_options, job.index_path)) as catalog:
        return catalog.inventory()


def _has_frozen_trunk(config: _BackendConfig, node: SimulatedNode) -> bool:
    assert node.inventory.schema_
    model = _get_backend(config).get_initial_model(node.settings.model, node.inventory.schema_)
    options = node.settings.learning
    return not (options.max_steps and options.get_trained_blocks(model.trunk.architecture))


def _simulate_group(config: _BackendConfig, job: SimulationJob) -> list[LearnerOutcome]:
    return run_simulation_job(_get_backend(config), job)


def _evaluate_baseline(config: _BackendConfig, run: BaselineRun) -> float:
    backend = _get_backend(config)
    model = run.train_model(backend.engine, backend.get_initial_model, lambda _: None)
    if model is None:
        return 0.0
    return compute_accuracy(backend.count_correct_predictions(model, run.goal))
