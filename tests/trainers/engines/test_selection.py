"""The selection of a target, with a clock that the computations advance."""

import numpy as np
import pytest

from opl.protocol.errors import InvalidInputError
from opl.trainers.engines.selection import Target, TargetSelector

CPU, CUDA, NATIVE = Target


class SelectorHarness:
    """Each target takes its entry of `durations` in seconds, and 5 more on its first run."""

    def __init__(self, durations):
        self.durations = durations
        self.failing_targets = set()
        self.draw_values = dict.fromkeys(durations, lambda: np.ones(100))
        self.computed_targets = []
        self.released_targets = []
        self.is_gpu_started = False
        self._seconds = 0.0
        self.selector = TargetSelector(self._start_gpu, lambda: self._seconds)

    def run_computations(self, count, key="step"):
        """Return the target of the last of `count` computations."""
        arguments = key, list(self.durations), self._compute_result, self.released_targets.append
        return [
            self.selector.run_on_fastest(*arguments, self._flatten_result) for _ in range(count)
        ][-1]

    def _flatten_result(self, target):
        return self.draw_values[target]()

    def _start_gpu(self):
        self.is_gpu_started = True

    def _compute_result(self, target):
        if target in self.failing_targets:
            raise InvalidInputError(f"{target.value} failed")
        is_compiling = target is not CPU and target not in self.computed_targets
        self._seconds += self.durations[target] + 5 * is_compiling
        self.computed_targets.append(target)
        return target


@pytest.mark.parametrize(
    ("durations", "expected"),
    [
        ({CPU: 1, CUDA: 0.1}, CUDA),
        ({CPU: 1, CUDA: 2}, CPU),
        ({CPU: 1, CUDA: 0.95}, CPU),
        ({CPU: 1, CUDA: 0.5, NATIVE: 0.2}, NATIVE),
        ({CPU: 1, CUDA: 0.2, NATIVE: 0.5}, CUDA),
        ({CUDA: 0.5, NATIVE: 0.2}, NATIVE),
    ],
)
def test_fastest_target_is_kept_and_others_are_released(durations, expected):
    harness = SelectorHarness(durations)
    harness.run_computations(3)
    assert set(harness.released_targets) == durations.keys() - {expected}
    harness.computed_targets.clear()
    harness.run_computations(4)
    assert harness.computed_targets == 4 * [expected]
    assert harness.selector.has_selected_gpu == (expected is not CPU)


def test_short_computation_does_not_start_gpu():
    harness = SelectorHarness({CPU: 0.01, CUDA: 0.001})
    assert harness.run_computations(100) is CPU
    assert not harness.is_gpu_started
    assert harness.run_computations(150) is CUDA


def test_each_key_has_own_selection():
    harness = SelectorHarness({CPU: 1, CUDA: 0.1})
    assert harness.run_computations(3, "batch") is CUDA
    harness.durations[CUDA] = 2
    assert harness.run_computations(3, "sample") is CPU
    assert harness.run_computations(1, "batch") is CUDA


@pytest.mark.parametrize("successful_count", [0, 3])
def test_cpu_takes_over_from_failing_gpu(successful_count, caplog):
    harness = SelectorHarness({CPU: 1, CUDA: 0.1})
    if successful_count:
        assert harness.run_computations(successful_count) is CUDA
    harness.failing_targets.add(CUDA)
    assert harness.run_computations(6) is CPU
    assert caplog.text.count("cuda failed") == 1


@pytest.mark.parametrize(("value", "expected"), [(1.001, CUDA), (1.1, CPU), (np.nan, CPU)])
def test_gpu_is_selected_only_if_result_matches_cpu(value, expected):
    harness = SelectorHarness({CPU: 1, CUDA: 0.1})
    harness.draw_values[CUDA] = lambda: np.full(100, value)
    assert harness.run_computations(3) is expected


def test_random_results_are_not_compared():
    harness = SelectorHarness({CPU: 1, CUDA: 0.1})
    rng = np.random.default_rng(0)
    harness.draw_values = dict.fromkeys((CPU, CUDA), lambda: rng.normal(size=100))
    assert harness.run_computations(3) is CUDA


def test_gpu_failure_is_raised_without_cpu_target():
    harness = SelectorHarness({CUDA: 0.1, NATIVE: 0.1})
    harness.failing_targets = {CUDA, NATIVE}
    with pytest.raises(InvalidInputError, match="failed"):
        harness.run_computations(1)
    harness.failing_targets = {CUDA}
    assert harness.run_computations(1) is NATIVE
