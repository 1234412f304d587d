"""Accuracy and CPU time of adapting resnet26 to 30 seeded shifts.

    python -m benchmarks.adapt_blocks DATA CACHE [--seeds N] [--again auto|all]

Compares training each block, full fine-tuning and automatic block selection. The source models
and every result are stored in the directory CACHE, so a run can be stopped and resumed.
"""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks import harness
from benchmarks.adapt_shifts import TEST_SAMPLE_COUNT, ShiftedDataset, generate_shift
from benchmarks.adapt_sources import load_source_model
from opl.trainers.adaptation.adapter import AdaptationOptions, adapt_model
from opl.trainers.adaptation.diagnosis import compute_accuracy, renormalise_on_balanced_samples
from opl.trainers.adaptation.subsets import AdaptationContext
from opl.trainers.core.model import Model
from opl.trainers.core.resumable import run_to_completion
from opl.trainers.engines.load import load_engine

SHIFT_KINDS = ("input", "feature", "output")
# The blocks that each variant trains together with the head.
BLOCK_VARIANTS = {"block1": ("block1",), "block2": ("block2",), "block3": ("block3",), "head": ()}
FIXED_VARIANTS = {**BLOCK_VARIANTS, "full": ("block1", "block2", "block3")}

_LEARNING_RATES = (3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1, 1.0)
_TUNING_SEEDS = (100, 105)
_TUNING_TEST_SAMPLE_COUNT = 1000
_REPEATED_VARIANTS = {"all": ("auto", *FIXED_VARIANTS), "auto": ("auto",), None: ()}  # by --again


class AdaptationResultCache:
    """Results in an append-only JSON Lines file, with keys of the form "KINDS SEED VARIANT ...".

    The stored results of `repeated_variants` are ignored, except those of the tuning seeds.
    """

    def __init__(self, path: Path, repeated_variants: tuple[str, ...] = ()) -> None:
        self._path = path
        self._results = {}
        lines = path.read_text().splitlines() if path.exists() else []
        for key, result in map(json.loads, lines):
            _, seed, variant, *_ = key.split()
            if variant not in repeated_variants or int(seed) in _TUNING_SEEDS:
                self._results[key] = result

    def get_or_compute(self, key: str, compute: Callable[[], dict]) -> dict:
        if key not in self._results:
            self._results[key] = compute()
            with self._path.open("a") as file:
                print(json.dumps([key, self._results[key]]), file=file)
        return self._results[key]


@dataclass
class AdaptationCase:
    """One seeded shift and its source model, which are loaded only if a result is not cached."""

    data_directory: Path
    cache_directory: Path
    results: AdaptationResultCache
    kinds: str
    seed: int
    test_count: int = TEST_SAMPLE_COUNT

    def __post_init__(self) -> None:
        self._test_features = {}

    @cached_property
    def shift(self) -> ShiftedDataset:
        return generate_shift(self.data_directory, self.kinds, self.seed, self.test_count)

    @cached_property
    def model(self) -> Model:
        return load_source_model(self.shift.source_name, self.data_directory, self.cache_directory)

    def get_result(self, variant: str, learning_rate: float | None = None) -> dict:
        """Return the result of `variant`: "source", "auto" or a key of `FIXED_VARIANTS`."""
        key = f"{self.kinds} {self.seed} {variant} {learning_rate}"
        return self.results.get_or_compute(key, lambda: self._run_variant(variant, learning_rate))

    def measure_accuracy(self, model: Model, rows=slice(None)) -> float:
        """Return the accuracy of `model` on the test samples at `rows`, in percent."""
        test = self.shift.test
        targets = test.targets[rows]
        key = model.trunk.digest, len(targets)
        if key not in self._test_features:
            extract_features = load_engine("ort", 1).create_extractor(model.trunk)
            self._test_features[key] = extract_features(test.inputs[rows])
        logits = model.head.with_labels(test.labels).compute_logits(self._test_features[key])
        return 100 * compute_accuracy(logits, targets)

    def _run_variant(self, variant: str, learning_rate: float | None) -> dict:
        model = self.model
        target = self.shift.target
        if variant == "source":
            return {"accuracy": self.measure_accuracy(model), "detail": self.shift.description}
        engine = load_engine("ort", 1)  # a new engine, so that the time includes compilation
        start_time = time.process_time()
        if variant != "auto" and "input" in self.kinds:
            # The published scripts update the BatchNorm statistics of frozen blocks too.
            context = AdaptationContext.from_samples(engine, target, 0, self.seed)
            model = run_to_completion(
                renormalise_on_balanced_samples(context, model, FIXED_VARIANTS["full"])
            )
        options = AdaptationOptions(
            blocks=FIXED_VARIANTS.get(variant), learning_rate=learning_rate, seed=self.seed
        )
        model, outcome = run_to_completion(adapt_model(engine, model, target, options))
        seconds = time.process_time() - start_time
        outcome_fields = outcome.model_dump(include={"shifts", "blocks", "epochs", "changed"})
        return {"accuracy": self.measure_accuracy(model), "seconds": seconds, **outcome_fields}


def tune_learning_rate(cases: list[AdaptationCase], variant: str) -> float:
    """Return a local optimum in `_LEARNING_RATES`, found by hill climbing on the mean accuracy."""
    if variant == "head":
        initial_rate = 3e-2
    elif cases[0].kinds == "output":
        initial_rate = 3e-3
    else:
        initial_rate = 1e-3
    best_index = _LEARNING_RATES.index(initial_rate)
    accuracy_by_index: dict[int, float] = {}
    while True:
        untried_indices = [
            index
            for index in (best_index - 1, best_index, best_index + 1)
            if 0 <= index < len(_LEARNING_RATES) and index not in accuracy_by_index
        ]
        if not untried_indices:
            return _LEARNING_RATES[best_index]
        for index in untried_indices:
            accuracy_by_index[index] = fmean(
                case.get_result(variant, _LEARNING_RATES[index])["accuracy"] for case in cases
            )
        best_index = max(accuracy_by_index, key=accuracy_by_index.get)


def print_mean_table(rows_by_kind: dict[str, list[dict]], field: str, unit: str) -> None:
    """Print the mean of `field` for each kind and variant. A row maps variants to results."""
    variants = [variant for variant, result in rows_by_kind["all"][0].items() if field in result]
    print(f"\n{unit:8}", *(f"{variant:>7}" for variant in variants))
    for kind, rows in rows_by_kind.items():
        means = [fmean(row[variant][field] for row in rows) for variant in variants]
        print(f"{kind:8}", *(f"{mean:7.2f}" for mean in means))


def print_summary(rows_by_kind: dict[str, list[dict]]) -> None:
    print_mean_table(rows_by_kind, "accuracy", "%")
    print_mean_table(rows_by_kind, "seconds", "CPU s")
    print()
    for kind, rows in rows_by_kind.items():
        accuracy_gaps = [
            max(row[variant]["accuracy"] for variant in BLOCK_VARIANTS) - row["auto"]["accuracy"]
            for row in rows
        ]
        near_best_count = sum(gap <= 1 + 1e-9 for gap in accuracy_gaps)
        auto_seconds = [row["auto"]["seconds"] for row in rows]
        full_seconds = [row["full"]["seconds"] for row in rows]
        total_saving = 1 - sum(auto_seconds) / sum(full_seconds)
        mean_saving = 1 - fmean(np.divide(auto_seconds, full_seconds))
        print(
            f"{kind}: within 1 point of the best block in {near_best_count} of {len(rows)}; "
            f"saves {total_saving:.1%} of full fine-tuning's CPU time, "
            f"or {mean_saving:.1%} as the mean over shifts"
        )


def main() -> None:
    parser = harness.create_argument_parser(__doc__, with_cache=True)
    parser.add_argument("--kinds", nargs="+", default=SHIFT_KINDS, choices=SHIFT_KINDS)
    parser.add_argument("--seeds", type=int, default=10, help="number of shifts of each kind")
    parser.add_argument(
        "--again", choices=("auto", "all"), help="variants to run again; tuning is not repeated"
    )
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    results = AdaptationResultCache(
        arguments.cache / "results.jsonl", _REPEATED_VARIANTS[arguments.again]
    )
    create_case = partial(AdaptationCase, arguments.data, arguments.cache, results)
    rows_by_kind = {kind: [] for kind in arguments.kinds}

    learning_rates = {}
    for kind in rows_by_kind:
        cases = [create_case(kind, seed, _TUNING_TEST_SAMPLE_COUNT) for seed in _TUNING_SEEDS]
        learning_rates[kind] = {
            variant: tune_learning_rate(cases, variant) for variant in FIXED_VARIANTS
        }
        print(kind, "learning rates:", learning_rates[kind], flush=True)

    for seed in range(arguments.seeds):
        for kind, rows in rows_by_kind.items():
            case = create_case(kind, seed)
            row = {
                variant: case.get_result(variant, learning_rates[kind].get(variant))
                for variant in ("source", *FIXED_VARIANTS, "auto")
            }
            rows.append(row)
            accuracies = " ".join(f"{variant} {row[variant]['accuracy']:.1f}" for variant in row)
            detected_shifts = "+".join(row["auto"]["shifts"]) or "none"
            description = row["source"]["detail"]
            print(f"  {description}: {accuracies}; detected {detected_shifts}", flush=True)

    if arguments.seeds:
        all_rows = [row for rows in rows_by_kind.values() for row in rows]
        print_summary({**rows_by_kind, "all": all_rows})


if __name__ == "__main__":
    main()
