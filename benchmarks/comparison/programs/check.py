"""Checks `trainer` against opl, and lists the files that it and the given modules load."""

import importlib
import json
import sys
from pathlib import Path

import numpy as np

from benchmarks.comparison.programs import run_files
from benchmarks.comparison.programs.trainer import TorchNodeTrainer, augment_images, to_tensors


def check_against_reference(trainer: TorchNodeTrainer, weights: list[np.ndarray]) -> None:
    reference = run_files.read_arrays("reference")
    images = augment_images(reference["images"], np.random.default_rng(0))
    np.testing.assert_array_equal(
        images, reference["augmented"], "the augmented images differ from opl's"
    )
    *trunk_weights, _, head_bias = weights
    tensors = to_tensors([*trunk_weights, reference["head"], head_bias])
    np.testing.assert_allclose(
        trainer.compute_logits(tensors, images),
        reference["logits"],
        rtol=1e-3,
        atol=1e-2,
        err_msg="the logits differ from opl's",
    )


def list_loaded_paths() -> list[str]:
    """Return the names of this process's memory mappings, and the files of its modules."""
    mappings = Path("/proc/self/maps").read_text().splitlines()
    mapped_paths = [line.split(maxsplit=5)[-1] for line in mappings]
    module_paths = [vars(module).get("__file__") for module in list(sys.modules.values()) if module]
    return [*mapped_paths, *filter(None, module_paths)]


def main() -> None:
    for module_name in sys.argv[1:]:
        importlib.import_module(module_name)
    trainer = TorchNodeTrainer("data0")
    weights = run_files.read_initial_weights()
    check_against_reference(trainer, weights)
    # A training step loads further libraries.
    trainer.train_round(weights, run_files.BaselineHyperparameters("", 1, 32, 0.01))
    output_path = run_files.get_run_directory() / run_files.LOADED_PATHS_FILE
    output_path.write_text(json.dumps(list_loaded_paths()))


if __name__ == "__main__":
    main()
