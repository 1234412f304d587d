"""Successive halving over a baseline's hyperparameters, with all its nodes in one process.

The baseline's own code aggregates. Time is modelled: a round costs the overhead that was measured
between real processes, plus the nodes' CPU time divided among the cores.
"""

import json
import math
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import NamedTuple

import numpy as np

from benchmarks.comparison.programs import run_files
from benchmarks.comparison.programs.run_files import NODE_COUNT, BaselineHyperparameters
from benchmarks.comparison.programs.trainer import TorchNodeTrainer

_REDUCTION_FACTOR = 3  # one trial in this many advances to the next rung
# After the first rung, a trial is validated whenever its time has grown by this factor.
_VALIDATION_TIME_FACTOR = 1.2

# Takes the round number and each node's weights, and returns the aggregated weights.
AggregateFunction = Callable[[int, list[list[np.ndarray]]], list[np.ndarray]]


def create_flower_aggregator(hyperparameters: BaselineHyperparameters) -> AggregateFunction:
    from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays

    from benchmarks.comparison.programs.flower_server import create_strategy

    strategy = create_strategy(hyperparameters)

    def aggregate_updates(round_number, updates):
        status = Status(Code.OK, "")
        results = [
            (None, FitRes(status, ndarrays_to_parameters(weights), 1, {})) for weights in updates
        ]
        parameters, _ = strategy.aggregate_fit(round_number, results, [])
        return parameters_to_ndarrays(parameters)

    return aggregate_updates


def create_p2pfl_aggregator(hyperparameters: BaselineHyperparameters) -> AggregateFunction:
    from benchmarks.comparison.programs.p2pfl_node import P2pflWeights, create_aggregator

    aggregator = create_aggregator(hyperparameters)
    aggregator.set_addr("search")

    def aggregate_updates(_round_number, updates):
        models = [
            P2pflWeights(weights, num_samples=1, contributors=[str(index)])
            for index, weights in enumerate(updates)
        ]
        return aggregator.aggregate(models).get_parameters()

    return aggregate_updates


_AGGREGATOR_FACTORIES = {"flower": create_flower_aggregator, "p2pfl": create_p2pfl_aggregator}


class ValidationPoint(NamedTuple):
    seconds: float
    accuracy: float


class HalvingTrial:
    """Federated training with one candidate's hyperparameters, which resumes at each rung."""

    def __init__(
        self, hyperparameters: BaselineHyperparameters, aggregate_updates: AggregateFunction
    ) -> None:
        self.hyperparameters = hyperparameters
        self.round_count = 0
        self.seconds = 0.0
        self.validations: list[ValidationPoint] = []
        self._aggregate_updates = aggregate_updates
        self._trainers = [TorchNodeTrainer(f"data{index}") for index in range(NODE_COUNT)]
        self._weights = run_files.read_initial_weights()

    @property
    def seconds_to_target(self) -> float:
        """The time to the last accuracy target, or infinity if it has not been reached."""
        target = run_files.ACCURACY_TARGETS[-1]
        times = (seconds for seconds, accuracy in self.validations if accuracy >= target)
        return next(times, math.inf)

    def train_until(
        self,
        end_seconds: float,
        overhead_seconds: float,
        core_count: int,
        validator: TorchNodeTrainer,
    ) -> None:
        """Run rounds until the modelled time is `end_seconds`, or the last target is reached."""
        next_validation_seconds = self.seconds * _VALIDATION_TIME_FACTOR or end_seconds
        while self.seconds < end_seconds and self.seconds_to_target == math.inf:
            initial_cpu_seconds = time.process_time()
            updates = [
                trainer.train_round(self._weights, self.hyperparameters)
                for trainer in self._trainers
            ]
            cpu_seconds = time.process_time() - initial_cpu_seconds
            self.seconds += overhead_seconds + cpu_seconds / min(core_count, NODE_COUNT)
            self.round_count += 1
            self._weights = self._aggregate_updates(self.round_count, updates)
            if self.seconds >= min(next_validation_seconds, end_seconds):
                accuracy = validator.measure_accuracy(self._weights)
                self.validations.append(ValidationPoint(self.seconds, accuracy))
                next_validation_seconds = self.seconds * _VALIDATION_TIME_FACTOR

    def get_sort_key(self) -> tuple[float, float]:
        """Order trials by their time to the target, then by their recent accuracy."""
        recent_accuracy = np.mean([point.accuracy for point in self.validations[-3:]])
        return self.seconds_to_target, -recent_accuracy


def main() -> None:
    run_directory = run_files.get_run_directory()
    plan = json.loads((run_directory / run_files.SEARCH_PLAN_FILE).read_text())
    create_aggregator = _AGGREGATOR_FACTORIES[plan["framework"]]
    candidates = [BaselineHyperparameters(**fields) for fields in plan["candidates"]]
    trials = [HalvingTrial(candidate, create_aggregator(candidate)) for candidate in candidates]
    validator = TorchNodeTrainer("validation")
    # The first step prepares kernels, which must not count towards a trial's time.
    TorchNodeTrainer("data0").train_round(run_files.read_initial_weights(), candidates[0])

    active_count = len(trials)
    for end_seconds in plan["rung_seconds"]:
        for trial in trials[:active_count]:
            trial.train_until(end_seconds, plan["overhead"], plan["cores"], validator)
            progress = " ".join(
                f"{seconds:.1f}s:{accuracy:.1%}" for seconds, accuracy in trial.validations[-6:]
            )
            print(trial.hyperparameters, progress, sep="\t", file=sys.stderr)
        trials[:active_count] = sorted(trials[:active_count], key=HalvingTrial.get_sort_key)
        active_count = math.ceil(active_count / _REDUCTION_FACTOR)

    ranking = [
        f"{trial.hyperparameters}: {trial.validations[-1].accuracy:.1%} "
        f"after {trial.round_count} rounds, {trial.seconds:.1f} s"
        for trial in trials
    ]
    result = {"setup": asdict(trials[0].hyperparameters), "ranking": ranking}
    (run_directory / run_files.SEARCH_RESULT_FILE).write_text(json.dumps(result))


if __name__ == "__main__":
    main()
