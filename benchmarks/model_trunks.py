"""Accuracy, CPU time and memory of trunks, with a head solved from a summary.

    python -m benchmarks.model_trunks TRAIN TEST SOURCE[@SIZE]... [--labels LABEL,...]

TRAIN and TEST are data in any format that opl reads. Each trunk is measured on one thread, in its
own process.
"""

import argparse
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from opl.trainers.core.summary import SummaryAccumulator, solve_head
from opl.trainers.data.catalog import Catalog
from opl.trainers.data.inventory import DataOptions
from opl.trainers.engines.load import load_engine
from opl.trainers.models.options import RecipeOptions
from opl.trainers.models.source import load_model

_BATCH_SIZE = 32


def scan_catalog(data_path, index_directory):
    catalog = Catalog(DataOptions(path=data_path), index_directory)
    for _ in catalog.scan_files():
        pass
    return catalog


def solve_head_from_features(features, labels):
    accumulator = SummaryAccumulator(features.shape[1])
    for label in np.unique(labels):
        accumulator.add_samples(str(label), features[labels == label])
    summary = accumulator.build_summary()
    return solve_head(summary, tuple(summary.counts))


def measure_trunk(candidate, arguments, index_root):
    """Return the table row of `candidate`, which has the form SOURCE[@SIZE]."""
    source, _, size = candidate.partition("@")
    train_catalog = scan_catalog(arguments.train, index_root / "train")
    test_catalog = scan_catalog(arguments.test, index_root / "test")
    options = RecipeOptions(size=int(size) if size else None)
    trunk = load_model(source, train_catalog.inventory().schema_, seed=0, options=options).trunk
    extract = load_engine("ort", 1).create_extractor(trunk)
    seconds_per_sample = []  # one element for each batch

    def extract_features_and_labels(catalog, max_sample_count):
        samples = catalog.select_samples(
            trunk.architecture.recipe,
            trunk.tokenizer,
            part="all",
            shared=False,
            labels=arguments.labels,
        )
        rows = np.argsort(samples.keys)[:max_sample_count]
        feature_batches = []
        for start in range(0, len(rows), _BATCH_SIZE):
            batch = samples.read_batch(rows[start : start + _BATCH_SIZE])
            start_time = time.process_time()
            feature_batches.append(extract(batch))
            seconds_per_sample.append((time.process_time() - start_time) / len(batch))
        return np.concatenate(feature_batches), np.array(samples.labels)[samples.targets[rows]]

    train_features, train_labels = extract_features_and_labels(
        train_catalog, arguments.train_samples
    )
    test_features, test_labels = extract_features_and_labels(test_catalog, arguments.test_samples)
    peak_mebibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    head = solve_head_from_features(train_features, train_labels)
    predicted_labels = np.array(head.labels)[head.compute_logits(test_features).argmax(axis=1)]
    accuracy = np.mean(predicted_labels == test_labels)
    weight_megabytes = sum(weight.nbytes for weight in trunk.weights.values()) / 1e6
    return (
        f"| {candidate} | {accuracy:.1%} | {1000 * np.median(seconds_per_sample):.2f} "
        f"| {weight_megabytes:.1f} | {peak_mebibytes:.0f} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("candidates", nargs="+")
    parser.add_argument("--labels", type=lambda text: text.split(","))
    parser.add_argument("--train-samples", type=int, default=3000)
    parser.add_argument("--test-samples", type=int, default=2000)
    arguments = parser.parse_args()
    print("| Trunk | Accuracy | CPU ms per sample | Weights, MB | Peak MiB |")
    print("|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as index_root:
        for candidate in arguments.candidates:
            with ProcessPoolExecutor(1, get_context("spawn")) as executor:
                future = executor.submit(measure_trunk, candidate, arguments, Path(index_root))
                print(future.result(), flush=True)


if __name__ == "__main__":
    main()
