"""Compares `train` with its defaults to the head alone, on imported classifiers and few photos.

    python -m benchmarks.train_defaults DATA_DIRECTORY MODEL.onnx...

`benchmarks/timm_exports.py` writes the models. Each task has a few similar breeds of
oxford_pets.tar, with 24 training images a label, and is scored on their test images.
"""

import tarfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from benchmarks import harness
from opl.trainers import standalone
from opl.trainers.engines.load import load_engine
from opl.trainers.models.options import RecipeOptions
from opl.trainers.models.source import load_model

_TASKS = (
    ("abyssinian", "bengal", "egyptian_mau"),
    ("american_bulldog", "beagle", "boxer", "staffordshire_bull_terrier"),
)
_TRAINING_IMAGE_COUNT = 24
_EPOCH_COUNT = 20


def extract_task(archive_path: Path, labels: Sequence[str], output_directory: Path) -> None:
    counts: Counter[str] = Counter()
    with tarfile.open(archive_path) as archive:
        for member in archive:
            split, label, _ = member.name.split("/")
            counts[label] += split == "train"
            if label in labels and (split == "test" or counts[label] <= _TRAINING_IMAGE_COUNT):
                archive.extract(member, output_directory, filter="data")


def measure_model(model_path: Path, task_directory: Path, labels: Sequence[str]) -> list[str]:
    """Return the test accuracy of the head alone, of the defaults, and of `--blocks all`."""
    cells = []
    with (
        harness.open_catalog(task_directory / "train") as catalog,
        harness.open_catalog(task_directory / "test") as test_catalog,
    ):
        schema = catalog.inventory().schema_
        model = load_model(str(model_path), schema, seed=0, options=RecipeOptions())
        all_blocks = model.trunk.architecture.block_names
        for blocks, requires_gain in (((), False), (all_blocks, True), (all_blocks, False)):
            schedule = standalone.Schedule(blocks, _EPOCH_COUNT, requires_gain=requires_gain)
            result = standalone.train(load_engine("ort", 1), model, catalog, schedule)
            accuracy = harness.evaluate_model(result.model, test_catalog, labels).accuracy
            cells.append(f"{accuracy:.1%}{' (solved head)' if result.is_solved else ''}")
    return cells


def main() -> None:
    parser = harness.create_argument_parser(__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="pretrained ONNX classifiers")
    arguments = parser.parse_args()
    print("| Model | Labels | Head alone | Defaults | `--blocks all` |\n|---|---|---|---|---|")
    for labels in _TASKS:
        with harness.create_temporary_directory() as task_directory:
            extract_task(arguments.data / "oxford_pets.tar", labels, task_directory)
            for model_path in arguments.models:
                cells = measure_model(model_path, task_directory, labels)
                print(f"| {model_path.stem} | {len(labels)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
