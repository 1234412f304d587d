"""Partitions public data sets among five nodes in users' file formats.

    python -m benchmarks.datasets NAME DATA OUTPUT

The directory DATA contains `cifar10_{train,test}.npz`, `har_{train,test}.npz` (with `subject`),
`fsdd.tar.xz`, `agnews.csv`, `esc50.tar` and `oxford_pets.tar`.
"""

import argparse
import csv
import tarfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

from opl.trainers.core.model import Array

_NODE_COUNT = 5
_TRAIN_SAMPLES_PER_LABEL = 300  # on each node, for CIFAR-10 and AG News
_AGNEWS_TEST_SAMPLES_PER_LABEL = 500
_FSDD_TEST_TAKE_COUNT = 5  # the authors define takes 0 to 4 as the test set
_HAR_SAMPLE_RATE_HZ = 50
_HAR_COLUMNS = [
    f"{sensor}_{axis}" for sensor in ("body_acc", "body_gyro", "total_acc") for axis in "xyz"
]
# Each node's camera: gain per colour channel, blur radius in pixels, and exposure.
_CAMERAS = (
    ((1.15, 1.0, 0.85), 0.0, 1.0),
    ((0.85, 1.0, 1.15), 0.4, 0.8),
    ((0.9, 1.15, 0.9), 0.7, 1.15),
    ((1.1, 0.88, 1.1), 0.3, 1.3),
    ((1.0, 1.0, 1.0), 0.55, 0.65),
)


@dataclass(frozen=True)
class PartitionedDataset:
    """Paths that are valid values of `data.path`. No node holds a sample of the test set."""

    node_paths: tuple[Path, ...]
    pooled_path: Path  # the samples of all nodes together
    test_path: Path
    labels: tuple[str, ...]


def load_splits(data_directory: Path, name: str) -> Iterator[dict[str, Array]]:
    """Yield the arrays of the training split, then those of the test split."""
    for split in ("train", "test"):
        yield dict(np.load(data_directory / f"{name}_{split}.npz"))


def read_spoken_digits(data_directory: Path) -> Iterator[tuple[Path, bytes]]:
    """Yield the path and content of each WAV file. The file's stem is DIGIT_SPEAKER_TAKE."""
    with tarfile.open(data_directory / "fsdd.tar.xz") as archive:
        for member in archive:
            if member.name.endswith(".wav") and (file := archive.extractfile(member)):
                yield Path(member.name), file.read()


def reconstruct_recordings(arrays: dict[str, Array], subject: int, target: int) -> Iterator[Array]:
    """Join UCI HAR's shuffled windows, which overlap by half, into the original recordings."""
    windows = arrays["x"][(arrays["subject"] == subject) & (arrays["y"] == target)]
    overlap = windows.shape[1] // 2
    # Match on total acceleration, which is the raw signal. The other columns are filtered.
    row_by_first_half = {window[:overlap, 6:].tobytes(): row for row, window in enumerate(windows)}
    next_rows = [row_by_first_half.get(window[overlap:, 6:].tobytes()) for window in windows]
    for first_row in sorted(set(range(len(windows))) - set(next_rows)):
        segments = [windows[first_row]]
        row = next_rows[first_row]
        while row is not None:
            segments.append(windows[row, overlap:])
            row = next_rows[row]
        yield np.concatenate(segments)


def partition_cifar10(
    data_directory: Path, output_directory: Path, *, should_simulate_cameras: bool = False
) -> PartitionedDataset:
    """Write labels 0 to 4 as directories of PNG files.

    With `should_simulate_cameras`, each node has its own camera, and the test images cycle through
    all cameras.
    """
    train, test = load_splits(data_directory, "cifar10")
    dataset = _create_layout(output_directory, train["classes"][:5].tolist(), suffix="")

    def save_image(
        images: Array, row: int, camera_index: int, label: str, directories: list[Path]
    ) -> None:
        if should_simulate_cameras:
            image = _simulate_camera(images[row], camera_index)
        else:
            image = Image.fromarray(images[row])
        for directory in directories:
            (directory / label).mkdir(parents=True, exist_ok=True)
            image.save(directory / label / f"{row:05}.png")

    for target, label in enumerate(dataset.labels):
        rows = np.flatnonzero(train["y"] == target)
        for shard_index, node_index in enumerate(_list_holders(target, len(dataset.labels))):
            directories = [dataset.node_paths[node_index], dataset.pooled_path]
            for row in _slice_shard(rows, shard_index):
                save_image(train["x"], row, node_index, label, directories)
        for index, row in enumerate(np.flatnonzero(test["y"] == target)):
            save_image(test["x"], row, index % _NODE_COUNT, label, [dataset.test_path])
    return dataset


def partition_har(data_directory: Path, output_directory: Path) -> PartitionedDataset:
    """Write six activities as CSV, one row per time step. The test set has other subjects."""
    train, test = load_splits(data_directory, "har")
    labels = [name.lower() for name in train["classes"]]
    dataset = _create_layout(output_directory, labels, suffix=".csv")
    pairs_by_node: list[list[tuple[int, int]]] = [[] for _ in range(_NODE_COUNT)]
    for target in range(len(labels)):
        holders = _list_holders(target, len(labels))
        for index, subject in enumerate(np.unique(train["subject"])):
            pairs_by_node[holders[index % len(holders)]].append((subject, target))

    for path, pairs in zip(dataset.node_paths, pairs_by_node, strict=True):
        _write_har_csv(path, train, pairs)
    _write_har_csv(dataset.pooled_path, train, (pair for pairs in pairs_by_node for pair in pairs))
    _write_har_csv(dataset.test_path, test, set(zip(test["subject"], test["y"], strict=True)))
    return dataset


def partition_fsdd(data_directory: Path, output_directory: Path) -> PartitionedDataset:
    """Write ten spoken digits as directories of WAV files."""
    dataset = _create_layout(output_directory, [str(digit) for digit in range(10)], suffix="")
    for path, content in read_spoken_digits(data_directory):
        digit, _, take = path.stem.split("_")
        if int(take) < _FSDD_TEST_TAKE_COUNT:
            directories = [dataset.test_path]
        else:
            (node_index,) = _list_holders(int(digit), len(dataset.labels))
            directories = [dataset.node_paths[node_index], dataset.pooled_path]
        for directory in directories:
            (directory / digit).mkdir(parents=True, exist_ok=True)
            (directory / digit / path.name).write_bytes(content)
    return dataset


def partition_agnews(data_directory: Path, output_directory: Path) -> PartitionedDataset:
    """Write four news topics as CSV, without duplicate texts."""
    with (data_directory / "agnews.csv").open(encoding="utf-8", newline="") as file:
        topic_by_text = {row["text"]: row["label"] for row in csv.DictReader(file)}
    topics = sorted(set(topic_by_text.values()))
    dataset = _create_layout(output_directory, [topic.lower() for topic in topics], suffix=".csv")
    rows_by_path: dict[Path, list[tuple[str, str]]] = defaultdict(list)
    for target, topic in enumerate(topics):
        rows = [(text, label) for text, label in topic_by_text.items() if label == topic]
        rows_by_path[dataset.test_path].extend(rows[:_AGNEWS_TEST_SAMPLES_PER_LABEL])
        train_rows = rows[_AGNEWS_TEST_SAMPLES_PER_LABEL:]
        for shard_index, node_index in enumerate(_list_holders(target, len(topics))):
            for path in (dataset.node_paths[node_index], dataset.pooled_path):
                rows_by_path[path].extend(_slice_shard(train_rows, shard_index))
    for path, rows in rows_by_path.items():
        _write_csv(path, ["text", "label"], rows)
    return dataset


def partition_archive(
    data_directory: Path, output_directory: Path, *, archive_name: str, test_split: str
) -> PartitionedDataset:
    """Write the files SPLIT/LABEL/NAME of an archive. Each node gets every fifth label."""
    with tarfile.open(data_directory / archive_name) as archive:
        members = [member for member in archive if member.isfile()]
        labels = sorted({Path(member.name).parent.name for member in members})
        dataset = _create_layout(output_directory, [label.lower() for label in labels], suffix="")
        for member in members:
            split, label, name = Path(member.name).parts[-3:]
            node_path = dataset.node_paths[labels.index(label) % _NODE_COUNT]
            directories = (
                [dataset.test_path] if split == test_split else [node_path, dataset.pooled_path]
            )
            content = archive.extractfile(member).read()
            for directory in directories:
                (directory / label).mkdir(parents=True, exist_ok=True)
                (directory / label / name).write_bytes(content)
    return dataset


PARTITIONERS: dict[str, Callable[[Path, Path], PartitionedDataset]] = {
    "cifar10": partition_cifar10,
    "cifar10-cameras": partial(partition_cifar10, should_simulate_cameras=True),
    "har": partition_har,
    "fsdd": partition_fsdd,
    "agnews": partition_agnews,
    "oxford_pets": partial(partition_archive, archive_name="oxford_pets.tar", test_split="test"),
    **{
        f"esc50-{fold}": partial(partition_archive, archive_name="esc50.tar", test_split=fold)
        for fold in "12345"
    },
}


def _create_layout(directory: Path, labels: Sequence[str], suffix: str) -> PartitionedDataset:
    directory.mkdir(parents=True, exist_ok=True)
    return PartitionedDataset(
        node_paths=tuple(directory / f"node{index}{suffix}" for index in range(_NODE_COUNT)),
        pooled_path=directory / f"pooled{suffix}",
        test_path=directory / f"test{suffix}",
        labels=tuple(labels),
    )


def _list_holders(target: int, label_count: int) -> list[int]:
    """Return the indices of the nodes that hold the label with index `target`.

    Labels are assigned round-robin in pairs: five as (0,1), (2,3), (4,0), (1,2) and (3,4).
    """
    return [slot // 2 for slot in range(target, 2 * _NODE_COUNT, label_count)]


def _slice_shard(rows, shard_index: int):
    """Return one holder's part of the training `rows` of a label."""
    start = shard_index * _TRAIN_SAMPLES_PER_LABEL
    return rows[start : start + _TRAIN_SAMPLES_PER_LABEL]


def _simulate_camera(pixels: Array, camera_index: int) -> Image.Image:
    channel_gains, blur_radius, exposure = _CAMERAS[camera_index]
    exposed = (pixels * np.array(channel_gains) * exposure).round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(exposed).filter(ImageFilter.GaussianBlur(blur_radius))


def _write_har_csv(path: Path, arrays: dict[str, Array], pairs: Iterable[tuple[int, int]]) -> None:
    """Write the recordings of each (subject, target) in `pairs`."""
    rows = (
        row for subject, target in sorted(pairs) for row in _iter_har_rows(arrays, subject, target)
    )
    _write_csv(path, ["time", "subject", "recording", *_HAR_COLUMNS, "label"], rows)


def _iter_har_rows(arrays: dict[str, Array], subject: int, target: int) -> Iterator[list[object]]:
    label = arrays["classes"][target]
    for recording_index, recording in enumerate(reconstruct_recordings(arrays, subject, target)):
        for step, values in enumerate(recording.tolist()):
            readings = (f"{value:.4g}" for value in values)
            yield [f"{step / _HAR_SAMPLE_RATE_HZ:.2f}", subject, recording_index, *readings, label]


def _write_csv(path: Path, header: list[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=PARTITIONERS)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    print(PARTITIONERS[arguments.name](arguments.data, arguments.output))


if __name__ == "__main__":
    main()
