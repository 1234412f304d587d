"""The data sets of the privacy benchmarks, as arrays with a training and a test split."""

import csv
import io
import wave
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.datasets import load_splits, read_spoken_digits
from benchmarks.sensors import Scenario

_SAMPLE_RATE_HZ = 8000
_CIFAR_ANIMALS = (2, 3, 4, 5, 7)
_HAR_NARROW_COLUMNS = slice(6, 14)  # three means and five deviations


def load_images(data_directory: Path) -> Scenario:
    splits = []
    for arrays in load_splits(data_directory, "cifar10"):
        mask = np.isin(arrays["y"], _CIFAR_ANIMALS)
        splits.append((arrays["x"][mask], np.searchsorted(_CIFAR_ANIMALS, arrays["y"][mask])))
    return Scenario("images", *splits)


def load_sound(data_directory: Path) -> Scenario:
    """Five spoken digits, padded to a second. One take in five is a test sample."""
    waveforms, targets, takes = [], [], []
    for path, content in read_spoken_digits(data_directory):
        digit, _, take = path.stem.split("_")
        if int(digit) % 2:
            with wave.open(io.BytesIO(content)) as file:
                values = np.frombuffer(file.readframes(_SAMPLE_RATE_HZ), "<i2")
            waveforms.append(np.pad(values, (0, _SAMPLE_RATE_HZ - len(values))))
            targets.append(int(digit) // 2)
            takes.append(int(take))
    arrays, is_test = {"x": np.array(waveforms), "y": np.array(targets)}, np.array(takes) % 5 == 0
    return Scenario.from_masks("sound", arrays, ~is_test, is_test)


def load_text(data_directory: Path) -> Scenario:
    """News headlines. Short texts are the easiest to recover."""
    with (data_directory / "agnews.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    arrays = {
        "x": np.array([row["text"].partition(" . ")[0][:200] for row in rows]),
        "y": np.unique([row["label"] for row in rows], return_inverse=True)[1],
    }
    is_test = np.arange(len(rows)) % 4 == 0
    return Scenario.from_masks("text", arrays, ~is_test, is_test)


def load_series(data_directory: Path) -> Scenario:
    splits = load_splits(data_directory, "har")
    return Scenario("series", *((part["x"].astype(np.float32), part["y"]) for part in splits))


def load_wide_rows(data_directory: Path) -> Scenario:
    return load_series(data_directory).summarise_windows()


def load_narrow_rows(data_directory: Path) -> Scenario:
    table = load_wide_rows(data_directory)
    splits = ((x[:, _HAR_NARROW_COLUMNS], y) for x, y in (table.train, table.test))
    return Scenario("rows", *splits)


def load_vibration_rows(data_directory: Path) -> Scenario:
    arrays = dict(np.load(data_directory / "cwru.npz"))
    is_test = arrays["load"] == 2
    return Scenario.from_masks("cwru", arrays, ~is_test, is_test).summarise_windows()


LOADERS: dict[str, Callable[[Path], Scenario]] = {
    "images": load_images,
    "sound": load_sound,
    "text": load_text,
    "series": load_series,
    "rows-45": load_wide_rows,
    "rows-8": load_narrow_rows,
    "rows-5": load_vibration_rows,
}


def write_samples(path: Path, samples: np.ndarray, targets: np.ndarray) -> Path:
    rate = {"sample_rate": _SAMPLE_RATE_HZ} if samples.dtype == np.int16 else {}
    np.savez(path, x=samples, y=targets, **rate)
    return path
