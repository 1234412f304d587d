"""How often a real node marks inputs as unknown, and the calibration error of its scores.

    python -m benchmarks.unknown_inputs DATA [--only NAME...] [--model M]

In `cifar` the node learns labels 0 to 4 of CIFAR-10, in `pets` five breeds from 20 photos each, and
in `sounds` five labels of ESC-50.
"""

import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image

from benchmarks import harness
from opl.daemon.api_types import Prediction
from opl.lab.daemons import DaemonProcess
from opl.lab.scenario import DEMO_SCENARIO_PATH

_LEARNED_LABEL_COUNT = 5
_TRAIN_IMAGES_PER_LABEL = 300
_IMAGES_PER_CATEGORY = 300
_PLANT_LABELS = ("flowers", "fruit_and_vegetables", "trees")
_CALIBRATION_BIN_COUNT = 10
_SYNTHETIC_FRAME_COUNT = 40
_SOUND_LABELS = ("chainsaw", "dog", "rain", "rooster", "sea_waves")
_SOUND_RATE_HZ = 16_000
_HISS_LEVELS_DB = (-80, -70, -60, -50, -40)  # relative to full scale


def create_out_of_distribution_images(data_directory: Path, cifar: dict) -> dict[str, np.ndarray]:
    """Return categories of images that belong to none of the learned labels."""
    living = np.load(data_directory / "living10_test.npz")
    rng = np.random.default_rng(0)
    batch_shape = (_IMAGES_PER_CATEGORY, 32, 32, 3)
    colours = rng.integers(10, 240, (_IMAGES_PER_CATEGORY, 1, 1, 3))
    images_by_category = {
        "other CIFAR-10 labels": cifar["x"][cifar["y"] >= _LEARNED_LABEL_COUNT],
        "plain frames": colours + rng.integers(0, 8, batch_shape),
        "blurred background": [
            np.array(Image.fromarray(image[:4, :4]).resize((32, 32)))
            for image in cifar["x"][:_IMAGES_PER_CATEGORY]
        ],
        "noise": rng.integers(0, 256, batch_shape),
        "clothes": np.load(DEMO_SCENARIO_PATH.with_name("test.npz"))["x"],
        "plants": living["x"][np.isin(living["classes"][living["y"]], _PLANT_LABELS)],
    }
    return {
        category: np.array(images[:_IMAGES_PER_CATEGORY], np.uint8)
        for category, images in images_by_category.items()
    }


def print_unknown_rate(category: str, predictions: list[Prediction]) -> None:
    unknown_fraction = np.mean([prediction["unknown"] for prediction in predictions])
    print(f"{category}: {unknown_fraction:.1%} of {len(predictions)} unknown", flush=True)


def print_calibration(predictions: list[Prediction], expected_labels: np.ndarray) -> None:
    """Print the expected calibration error, over bins with equal numbers of samples."""
    is_correct = expected_labels == [prediction["label"] for prediction in predictions]
    scores = np.array([prediction["score"] for prediction in predictions])
    bins = np.array_split(np.argsort(scores), _CALIBRATION_BIN_COUNT)
    error = np.mean([abs(scores[rows].mean() - is_correct[rows].mean()) for rows in bins])
    print(
        f"accuracy {is_correct.mean():.1%}, mean score {scores.mean():.1%}, "
        f"calibration error {error:.1%}"
    )


@contextmanager
def start_settled_node(data_path: Path | str, model_source: str | None) -> Iterator[DaemonProcess]:
    model_settings = {"model.source": model_source} if model_source else {}
    with harness.create_fleet("private") as daemons:
        node = daemons.add_node({"data.path": str(data_path), **model_settings})
        harness.run_until_settled(daemons)
        yield node


def extract_archive(path: Path, output_directory: Path) -> None:
    with tarfile.open(path) as archive:
        archive.extractall(output_directory, filter="data")


def measure_cifar(data_directory: Path, root: Path, model_source: str | None) -> None:
    cifar = dict(np.load(data_directory / "cifar10_test.npz"))
    rows = np.flatnonzero(cifar["y"] < _LEARNED_LABEL_COUNT)[: 2 * _IMAGES_PER_CATEGORY]
    (data_path,) = harness.partition_cifar(
        data_directory, root, [range(_LEARNED_LABEL_COUNT)], _TRAIN_IMAGES_PER_LABEL
    )
    with start_settled_node(data_path, model_source) as node:
        predictions = [node.client.predict(image) for image in cifar["x"][rows]]
        print_unknown_rate("learned labels", predictions)
        print_calibration(predictions, cifar["classes"][cifar["y"][rows]])
        for category, images in create_out_of_distribution_images(data_directory, cifar).items():
            print_unknown_rate(category, [node.client.predict(image) for image in images])


def measure_pets(data_directory: Path, root: Path, model_source: str | None) -> None:
    extract_archive(data_directory / "oxford_pets.tar", root)
    all_labels = sorted(path.name for path in (root / "train").iterdir())
    labels = all_labels[::8]
    (root / "data").mkdir()
    for label in labels:
        (root / "train" / label).rename(root / "data" / label)
    rng = np.random.default_rng(0)
    shape = (_SYNTHETIC_FRAME_COUNT, 240, 320, 3)
    colours = rng.integers(0, 248, (_SYNTHETIC_FRAME_COUNT, 1, 1, 3))
    samples_by_category = {
        "learned breeds": [path for label in labels for path in root.glob(f"test/{label}/*")],
        "plain frames": (colours + rng.integers(0, 8, shape)).astype(np.uint8),
        "noise": rng.integers(0, 256, shape, np.uint8),
        "other breeds": [
            path for label in all_labels[4::8] for path in root.glob(f"test/{label}/*")
        ],
    }
    with start_settled_node(root / "data", model_source) as node:
        for category, samples in samples_by_category.items():
            print_unknown_rate(category, [node.client.predict(sample) for sample in samples])


def measure_sounds(data_directory: Path, root: Path, model_source: str | None) -> None:
    extract_archive(data_directory / "esc50.tar", root)
    for label in _SOUND_LABELS:
        (root / "data" / label).mkdir(parents=True)
        for path in list(root.glob(f"[1-4]/{label}/*")):
            path.rename(root / "data" / label / path.name)
    test_paths = [path for label in _SOUND_LABELS for path in root.glob(f"5/{label}/*")]
    noise = np.random.default_rng(0).normal(size=5 * _SOUND_RATE_HZ)
    with start_settled_node(root / "data", model_source) as node:
        print_unknown_rate("learned sounds", [node.client.predict(path) for path in test_paths])
        for level_db in _HISS_LEVELS_DB:
            soundfile.write(root / "hiss.wav", noise * 10 ** (level_db / 20), _SOUND_RATE_HZ)
            print(f"hiss at {level_db} dB: {node.client.predict(root / 'hiss.wav')}", flush=True)


def main() -> None:
    measurements = {"pets": measure_pets, "sounds": measure_sounds, "cifar": measure_cifar}
    parser = harness.create_argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=measurements, default=measurements)
    parser.add_argument("--model")
    arguments = parser.parse_args()
    for name in arguments.only:
        with harness.create_temporary_directory() as root:
            measurements[name](arguments.data, root, arguments.model)


if __name__ == "__main__":
    main()
