"""The two source models of the adaptation benchmarks, trained once and cached as ONNX files."""

from pathlib import Path

import numpy as np

from benchmarks import harness
from opl.trainers.core.atomic_io import write_atomically
from opl.trainers.core.model import Array, Model
from opl.trainers.models.export import export_model
from opl.trainers.models.importer import import_model
from opl.trainers.models.options import RecipeOptions

_EPOCHS_BY_DATASET = {"cifar10": 17, "living10": 16}
_CIFAR_SOURCE_SAMPLE_COUNT = 16_000  # the other training images are reserved for the shifts
_SOURCE_SUBCLASS_COUNT = 3  # of the five in each class


def list_subclasses_by_class(arrays: dict[str, Array]) -> list[Array]:
    """Return the distinct `fine` labels of each class, in the order of the class indices."""
    return [np.unique(arrays["fine"][arrays["y"] == target]) for target in np.unique(arrays["y"])]


def compute_source_mask(dataset_name: str, arrays: dict[str, Array]) -> Array:
    """Return which samples of the training split `arrays` the source model is trained on."""
    if dataset_name == "cifar10":
        return np.arange(len(arrays["y"])) < _CIFAR_SOURCE_SAMPLE_COUNT
    rng = np.random.default_rng(0)
    source_subclasses = [
        rng.permutation(subclasses)[:_SOURCE_SUBCLASS_COUNT]
        for subclasses in list_subclasses_by_class(arrays)
    ]
    return np.isin(arrays["fine"], source_subclasses)


def load_source_model(dataset_name: str, data_directory: Path, cache_directory: Path) -> Model:
    """Load the source model from `cache_directory`, training it first if it is absent."""
    path = cache_directory / f"{dataset_name}.onnx"
    if not path.exists():
        cache_directory.mkdir(parents=True, exist_ok=True)
        write_atomically(path, export_model(_train_source_model(dataset_name, data_directory)))
    return import_model(path, RecipeOptions())


def _train_source_model(dataset_name: str, data_directory: Path) -> Model:
    arrays = dict(np.load(data_directory / f"{dataset_name}_train.npz"))
    mask = compute_source_mask(dataset_name, arrays)
    epochs = _EPOCHS_BY_DATASET[dataset_name]
    with harness.create_temporary_directory() as directory:
        path = directory / "source.npz"
        np.savez(path, x=arrays["x"][mask], y=arrays["y"][mask], classes=arrays["classes"])
        result = harness.train_builtin_model("resnet26", path, epochs, seed=0, thread_count=1)
    print(dataset_name, f"held out: {np.mean(list(result.held_out.values())):.1%}", result.losses)
    return result.model
