"""Results of automatic adaptation with no shift, with no labels, and with two shifts at once.

    python -m benchmarks.adapt_checks DATA CACHE

The source models and every result are stored in the directory CACHE.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from statistics import fmean

import numpy as np

from benchmarks import harness
from benchmarks.adapt_blocks import AdaptationCase, AdaptationResultCache
from opl.trainers.adaptation.adapter import AdaptationOptions, adapt_model
from opl.trainers.adaptation.normalisation import MAX_STATISTICS_SAMPLES
from opl.trainers.adaptation.subsets import SampleSubset
from opl.trainers.adaptation.unlabelled import adapt_unlabelled
from opl.trainers.core.resumable import run_to_completion
from opl.trainers.engines.load import load_engine

_TEST_SAMPLE_COUNT = 1000
_SEED_COUNT = 10
_COMBINED_SHIFT_SEED_COUNT = 5


def select_label_indices(case: AdaptationCase, label_count: int) -> np.ndarray:
    return np.random.default_rng(case.seed).permutation(len(case.shift.target.labels))[:label_count]


def run_unshifted_check(case: AdaptationCase, label_count: int) -> dict:
    """Return whether adapting to labelled samples of `label_count` labels changes the model."""
    target = case.shift.target
    rows = np.flatnonzero(np.isin(target.targets, select_label_indices(case, label_count)))
    engine = load_engine("ort", 1)
    _, outcome = run_to_completion(
        adapt_model(engine, case.model, SampleSubset(target, rows), AdaptationOptions())
    )
    return {"changed": outcome.changed}


def run_unlabelled_check(case: AdaptationCase, label_count: int) -> dict:
    """Adapt to unlabelled samples of `label_count` labels, and test on the same labels."""
    engine = load_engine("ort", 1)
    target = case.shift.target
    label_indices = select_label_indices(case, label_count)
    inputs = target.inputs[np.isin(target.targets, label_indices)][:MAX_STATISTICS_SAMPLES]
    model, outcome = run_to_completion(adapt_unlabelled(engine, case.model, inputs, case.seed))
    if not outcome.changed:
        return {"changed": False, "gain": 0.0}
    test_mask = np.isin(case.shift.test.targets, label_indices)
    gain = case.measure_accuracy(model, test_mask) - case.measure_accuracy(case.model, test_mask)
    return {"changed": True, "gain": gain}


_CHECKS: dict[str, Callable[[AdaptationCase, int], dict]] = {
    "unshifted": run_unshifted_check,
    "unlabelled": run_unlabelled_check,
}


def get_check_results(name: str, cases: Iterable[AdaptationCase], label_count: int) -> list[dict]:
    """Return the result of the check `name` for each case, running it unless it is cached."""
    return [
        case.results.get_or_compute(
            f"{case.kinds} {case.seed} {name} {label_count}",
            partial(_CHECKS[name], case, label_count),
        )
        for case in cases
    ]


def main() -> None:
    arguments = harness.create_argument_parser(__doc__, with_cache=True).parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    result_cache = AdaptationResultCache(arguments.cache / "checks.jsonl")
    create_case = partial(AdaptationCase, arguments.data, arguments.cache, result_cache)

    def iter_cases(kinds: str, seed_count: int = _SEED_COUNT) -> Iterator[AdaptationCase]:
        return (create_case(kinds, seed, _TEST_SAMPLE_COUNT) for seed in range(seed_count))

    for label_count in (10, 3):
        results = get_check_results("unshifted", iter_cases("none"), label_count)
        changed_count = sum(result["changed"] for result in results)
        print(
            f"no shift, {label_count} labels: changed {changed_count} of {len(results)}", flush=True
        )

    for kinds in ("none", "input"):
        for label_count in (10, 2):
            results = get_check_results("unlabelled", iter_cases(kinds), label_count)
            gains = [result["gain"] for result in results if result["changed"]]
            gain_range = f", by {min(gains):+.1f} to {max(gains):+.1f} points" if gains else ""
            mean_gain = fmean(result["gain"] for result in results)
            print(
                f"unlabelled, {kinds}, {label_count} labels: changed {len(gains)}{gain_range}; "
                f"mean gain {mean_gain:+.1f}"
            )

    for kinds in ("input+output", "feature+output", "input+feature"):
        result_pairs = [
            (case.get_result("source"), case.get_result("auto"))
            for case in iter_cases(kinds, _COMBINED_SHIFT_SEED_COUNT)
        ]
        accuracy_before = fmean(source["accuracy"] for source, _ in result_pairs)
        accuracy_after = fmean(adapted["accuracy"] for _, adapted in result_pairs)
        shift_counts = Counter("+".join(adapted["shifts"]) for _, adapted in result_pairs)
        print(
            f"{kinds}: from {accuracy_before:.1f}% to {accuracy_after:.1f}%; "
            f"detected {dict(shift_counts)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
