"""Test accuracy and CPU time of a built-in model trained on the pooled files of a data set.

    python -m benchmarks.data_learning {har,fsdd,cifar10} DATA [--model M...] [--steps N]

The samples pass through opl's file readers, so the result also checks their preprocessing.
"""

import argparse
import time
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks import harness
from benchmarks.datasets import PARTITIONERS
from opl.protocol.limits import MEBIBYTE
from opl.trainers.core.model import Model
from opl.trainers.core.optimisers import Adam
from opl.trainers.data.catalog import Catalog
from opl.trainers.engines.interface import Engine
from opl.trainers.engines.load import load_engine
from opl.trainers.fit import Fit, Practice
from opl.trainers.models.builtin import build_builtin_trunk

_MEMORY_LIMIT_BYTES = 512 * MEBIBYTE
_BATCH_SIZE = 32
_LEARNING_RATE = 1e-3


def train_model(engine: Engine, catalog: Catalog, name: str, step_count: int, seed: int) -> Model:
    """Train every block of the built-in model `name`."""
    trunk = build_builtin_trunk(name, catalog.inventory().schema_, seed)
    samples = catalog.select_samples(trunk.architecture.recipe, b"", part="train", shared=False)
    practice = Practice(
        engine,
        Model.with_zero_head(trunk, samples.labels),
        trunk.architecture.block_names,
        samples,
        shared_statistics=False,
        memory=_MEMORY_LIMIT_BYTES,
        augment=True,
        rng=np.random.default_rng(seed),
    )
    fit = Fit(practice, Adam(_LEARNING_RATE), _BATCH_SIZE)
    for _ in range(step_count):
        fit.step()
    return fit.model()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=PARTITIONERS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", nargs="+", default=["cnn1d"])
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    engine = load_engine("ort", threads=1)
    with harness.create_temporary_directory() as directory:
        dataset = PARTITIONERS[arguments.name](arguments.data, directory)
        with (
            harness.open_catalog(dataset.pooled_path) as pooled_catalog,
            harness.open_catalog(dataset.test_path) as test_catalog,
        ):
            for name, seed in product(arguments.model, range(arguments.seeds)):
                start_time = time.process_time()
                model = train_model(engine, pooled_catalog, name, arguments.steps, seed)
                seconds = time.process_time() - start_time
                accuracy = harness.evaluate_model(model, test_catalog, dataset.labels).accuracy
                print(
                    f"{name}, seed {seed}: {accuracy:.1%} after {seconds:.0f} s of CPU", flush=True
                )


if __name__ == "__main__":
    main()
