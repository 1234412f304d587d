"""Measures time to accuracy, traffic, memory and installed size of opl, Flower and p2pfl.

    python -m benchmarks.comparison DATA_DIRECTORY CACHE_DIRECTORY [--only NAME ...] [--seeds N]
        [--cap SECONDS] [--search]

Each framework runs the five-board scenario. Needs root and micromamba.
"""

import argparse
import math
import sys
from functools import cache, partial
from pathlib import Path
from tempfile import mkdtemp

from benchmarks import harness
from benchmarks.comparison import search
from benchmarks.comparison.environments import build_environment
from benchmarks.comparison.frameworks import FRAMEWORK_RUNNERS, BaselineRunner, FrameworkRunner
from benchmarks.comparison.measurement import FrameworkRunResult, measure_run
from benchmarks.comparison.programs.run_files import ACCURACY_TARGETS, BaselineHyperparameters
from benchmarks.comparison.scorer import AccuracyScorer
from benchmarks.comparison.table import ComparisonColumn, format_comparison_table
from benchmarks.comparison.task import ComparisonTask
from tests.system import namespaces

# A further seed runs for this multiple of the time that the first took to reach the last target.
_REPEAT_DURATION_FACTOR = 1.6


class FrameworkComparison:
    """Runs frameworks by name. Each task and each environment is built once."""

    def __init__(self, data_directory: Path, cache_directory: Path, root: Path) -> None:
        self._data_directory = data_directory
        self._root = root
        self._get_task = cache(self._create_task)
        self._get_environment = cache(partial(build_environment, cache_directory))

    def create_runner(
        self, name: str, seed: int, hyperparameters: BaselineHyperparameters | None = None
    ) -> FrameworkRunner:
        """Return a runner in a new directory. A baseline defaults to its tuned hyperparameters."""
        runner_class = FRAMEWORK_RUNNERS[name]
        environment = self._get_environment(runner_class.framework)
        task = self._get_task(seed)
        directory = Path(mkdtemp(dir=self._root))
        if not issubclass(runner_class, BaselineRunner):
            return runner_class(environment, task, directory)
        hyperparameters = hyperparameters or search.load_best_hyperparameters(name)
        return runner_class(environment, task, directory, hyperparameters)

    def prepare_column(self, name: str) -> ComparisonColumn:
        """Build and warm up the framework's environment, and return its column with no results."""
        runner = self.create_runner(name, 0)
        configuration = runner.hyperparameters if isinstance(runner, BaselineRunner) else "default"
        return ComparisonColumn(
            title=runner.title,
            configuration=str(configuration),
            installed_bytes=runner.environment.installed_bytes,
            trimmed_bytes=runner.prepare_environment(),
        )

    def run_framework(
        self, name: str, seed: int, duration_seconds: float, *, measure_idle: bool
    ) -> FrameworkRunResult:
        runner = self.create_runner(name, seed)
        scorer = AccuracyScorer(self._data_directory / "cifar10_test.npz", runner.task.goal)
        result = measure_run(runner, scorer, duration_seconds, measure_idle=measure_idle)
        print(f"{name}, seed {seed}: {result.costs_by_target}", file=sys.stderr, flush=True)
        return result

    def _create_task(self, seed: int) -> ComparisonTask:
        return ComparisonTask.create_partitions(
            self._data_directory, self._root / f"task{seed}", seed
        )


def compare_frameworks(comparison: FrameworkComparison, arguments: argparse.Namespace) -> str:
    """Run each framework once, then opl and the fastest baseline on the other seeds."""
    columns = {name: comparison.prepare_column(name) for name in arguments.only}
    durations = {name: arguments.cap or FRAMEWORK_RUNNERS[name].timeout_seconds for name in columns}
    for name, column in columns.items():
        column.results.append(
            comparison.run_framework(name, 0, durations[name], measure_idle=not arguments.cap)
        )

    def get_seconds_to_last_target(name: str) -> float:
        cost = columns[name].results[0].costs_by_target[ACCURACY_TARGETS[-1]]
        return cost.seconds if cost else math.inf

    opl_names = [name for name in columns if name not in search.SEARCH_PLANS]
    baseline_names = [name for name in columns if name in search.SEARCH_PLANS]
    baseline_names.sort(key=get_seconds_to_last_target)
    for seed in range(1, arguments.seeds):
        for name in opl_names[:1] + baseline_names[:1]:
            needed_seconds = _REPEAT_DURATION_FACTOR * get_seconds_to_last_target(name)
            duration_seconds = min(durations[name], max(needed_seconds, durations[name] / 2))
            columns[name].results.append(
                comparison.run_framework(name, seed, duration_seconds, measure_idle=False)
            )
    return format_comparison_table(list(columns.values()))


def tune_baselines(comparison: FrameworkComparison, names: list[str]) -> None:
    for name in names:
        if name in search.SEARCH_PLANS:
            runner = comparison.create_runner(
                name, search.SEARCH_SEED, search.OVERHEAD_HYPERPARAMETERS
            )
            search.search_hyperparameters(name, runner)
            print(f"{name}: {search.load_best_hyperparameters(name)}")


def main() -> None:
    parser = harness.create_argument_parser(__doc__)
    parser.add_argument("cache", type=Path, help="the directory for the frameworks' environments")
    parser.add_argument(
        "--only", nargs="+", choices=FRAMEWORK_RUNNERS, default=list(FRAMEWORK_RUNNERS)
    )
    parser.add_argument(
        "--seeds", type=int, default=1, help="the number of runs of opl and the fastest baseline"
    )
    parser.add_argument(
        "--cap", type=float, help="the seconds that every run lasts; idle memory is not measured"
    )
    parser.add_argument(
        "--search", action="store_true", help="tune the baselines instead of comparing them"
    )
    arguments = parser.parse_args()
    if missing_prerequisites := namespaces.describe_missing_prerequisites("micromamba"):
        parser.error(f"this benchmark {missing_prerequisites}")
    arguments.cache.mkdir(parents=True, exist_ok=True)
    with harness.create_temporary_directory() as root:
        comparison = FrameworkComparison(arguments.data, arguments.cache.resolve(), root)
        if arguments.search:
            tune_baselines(comparison, arguments.only)
        else:
            print(compare_frameworks(comparison, arguments))


if __name__ == "__main__":
    main()
