"""Searches for each baseline's fastest hyperparameters, and stores them in setups.json.

The search uses partitions that no compared run uses, and never reads the test file.
"""

import json
import os
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path

from benchmarks.comparison.frameworks import BaselineRunner
from benchmarks.comparison.programs import run_files
from benchmarks.comparison.programs.run_files import BaselineHyperparameters

SEARCH_SEED = 100
# One step on one sample, so that the cost of a round is all overhead.
OVERHEAD_HYPERPARAMETERS = BaselineHyperparameters("FedAdam", 1, 1, 0.01, {"eta": 0.001})
_OVERHEAD_TIMEOUT_SECONDS = 600.0
_RESULTS_PATH = Path(__file__).with_name("setups.json")

_LocalWork = tuple[int, int]  # the steps per round and the batch size


@dataclass(frozen=True)
class SearchPlan:
    """The candidates for one baseline, and the budgets of successive halving."""

    candidates: list[BaselineHyperparameters]
    rung_seconds: tuple[float, ...]  # the modelled time at which each rung ends
    overhead_round_count: int  # real rounds from which the overhead is measured
    sleep_seconds: float = 0.0  # for which the baseline sleeps in each round


def _build_adaptive_grid(
    strategies: list[str], server_rates: list[float], local_work: list[_LocalWork]
) -> list[BaselineHyperparameters]:
    return [
        BaselineHyperparameters(strategy, *work, 0.02, {"eta": server_rate})
        for strategy, server_rate, work in product(strategies, server_rates, local_work)
    ]


def _build_momentum_grid(
    momentum: float, rates: list[float], local_work: list[_LocalWork]
) -> list[BaselineHyperparameters]:
    return [
        BaselineHyperparameters("FedAvgM", *work, rate, {"server_momentum": momentum})
        for rate, work in product(rates, local_work)
    ]


def _build_fedavg_grid(
    rates: list[float], work: _LocalWork, proximal_weights: list[float]
) -> list[BaselineHyperparameters]:
    return [
        BaselineHyperparameters("FedAvg", *work, rate, proximal=proximal_weight)
        for rate, proximal_weight in product(rates, proximal_weights)
    ]


# A baseline with more overhead per round is tried with more local steps.
SEARCH_PLANS = {
    "start-client": SearchPlan(
        candidates=[
            *_build_adaptive_grid(
                ["FedAdam"], [0.001, 0.002, 0.004], [(1, 16), (1, 32), (1, 64), (3, 16)]
            ),
            *_build_adaptive_grid(["FedYogi"], [0.002, 0.004], [(1, 32)]),
            *_build_adaptive_grid(["FedAdagrad"], [0.003, 0.01], [(1, 32)]),
            *_build_momentum_grid(0.9, [0.01, 0.03], [(1, 32), (3, 16)]),
            *_build_fedavg_grid([0.01, 0.04], (3, 16), [0.0]),
            *_build_fedavg_grid([0.02], (8, 16), [0.0, 1.0]),
        ],
        rung_seconds=(1.2, 3.6, 14),
        overhead_round_count=40,
    ),
    "superlink": SearchPlan(
        candidates=[
            *_build_adaptive_grid(["FedAdam"], [0.003, 0.01], [(10, 16)]),
            *_build_momentum_grid(0.6, [0.005, 0.02], [(20, 16)]),
            *_build_fedavg_grid([0.005, 0.02], (20, 16), [0.0, 1.0]),
            *_build_fedavg_grid([0.01], (60, 16), [0.0]),
        ],
        rung_seconds=(25, 75),
        overhead_round_count=1,
        sleep_seconds=3.0,  # two poll intervals of 3 s, each half elapsed on average
    ),
    "p2pfl": SearchPlan(
        candidates=[
            *_build_adaptive_grid(["FedAdam"], [0.001, 0.002], [(1, 32), (1, 64), (4, 16)]),
            *_build_adaptive_grid(["FedYogi", "FedAdagrad"], [0.002], [(1, 64)]),
            *_build_fedavg_grid([0.02], (8, 16), [0.0]),
        ],
        rung_seconds=(2.5, 7, 20),
        overhead_round_count=15,
        sleep_seconds=0.02,
    ),
}


def load_best_hyperparameters(name: str) -> BaselineHyperparameters:
    return BaselineHyperparameters(**json.loads(_RESULTS_PATH.read_text())[name]["setup"])


def search_hyperparameters(name: str, runner: BaselineRunner) -> None:
    """Replace the stored result for `name`. `runner` must use `OVERHEAD_HYPERPARAMETERS`."""
    plan = SEARCH_PLANS[name]
    core_count = len(os.sched_getaffinity(0))
    round_cpu_seconds = _measure_round_cpu_seconds(runner, plan.overhead_round_count)
    overhead_seconds = plan.sleep_seconds + round_cpu_seconds / core_count
    cost_model = {"overhead": round(overhead_seconds, 3), "cores": core_count}
    request = {**asdict(plan), **cost_model, "framework": runner.framework}
    (runner.directory / run_files.SEARCH_PLAN_FILE).write_text(json.dumps(request))
    runner.run_program("halving")
    search_result = json.loads((runner.directory / run_files.SEARCH_RESULT_FILE).read_text())
    results = json.loads(_RESULTS_PATH.read_text())
    results[name] = cost_model | search_result
    _RESULTS_PATH.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")


def _measure_round_cpu_seconds(runner: BaselineRunner, round_count: int) -> float:
    """Return the CPU time of all processes per round, which varies less than wall time does."""
    with runner.run_nodes() as processes:
        processes.sample_until(
            _OVERHEAD_TIMEOUT_SECONDS,
            lambda: len(runner.list_served_models(processes)[0]) > round_count,
        )
        (snapshots,) = runner.list_served_models(processes)
    if len(snapshots) <= round_count:
        raise TimeoutError(
            f"{runner.title} completed {len(snapshots)} rounds in {_OVERHEAD_TIMEOUT_SECONDS:g} s, "
            f"expected {round_count + 1}"
        )
    first_sample = processes.get_sample_at(snapshots[0].seconds)
    last_sample = processes.get_sample_at(snapshots[-1].seconds)
    return (last_sample.cpu_seconds - first_sample.cpu_seconds) / (len(snapshots) - 1)
