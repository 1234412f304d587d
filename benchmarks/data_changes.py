"""Measures the cost of one change to the data, as CPU time and bytes written, by the data's size.

python -m benchmarks.data_changes [--sizes N...] [--rows N] [--node]
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
from PIL import Image

from benchmarks import harness
from opl.trainers.core.model import Recipe
from opl.trainers.data.catalog import Catalog
from opl.trainers.data.inventory import DataOptions

LABELS = ("cat", "dog")
REPETITIONS = 30
LOG_KINDS = ("rows", "series")


def measure_scans(name: str, catalog: Catalog, change: Callable[[int], Sequence[Path]]) -> None:
    """Print the mean cost of the scan after each call of `change`, which returns its paths."""
    process = psutil.Process()
    cpu_seconds, written_bytes = [], []
    for index in range(REPETITIONS):
        paths = change(index)
        start_bytes, start_seconds = process.io_counters().write_chars, time.process_time()
        list(catalog.scan_files(paths))
        cpu_seconds.append(time.process_time() - start_seconds)
        written_bytes.append(process.io_counters().write_chars - start_bytes)
    print(
        f"{name}: {1000 * statistics.mean(cpu_seconds):.1f} ms,"
        f" {statistics.mean(written_bytes) / 1024:.0f} KiB",
        flush=True,
    )


def open_scanned_catalog(name: str, options: DataOptions, directory: Path) -> Catalog:
    catalog = Catalog(options, directory / "index")
    start_seconds = time.process_time()
    list(catalog.scan_files())
    scan_seconds = time.process_time() - start_seconds
    schema = catalog.inventory().schema_
    assert schema is not None
    recipe = Recipe(kind=schema.kind, shape=schema.shape, columns=schema.columns)
    start_seconds = time.process_time()
    catalog.select_samples(recipe, b"", part="train", shared=True)
    selection_ms = 1000 * (time.process_time() - start_seconds)
    print(f"{name}: first scan {scan_seconds:.1f} s, selection {selection_ms:.1f} ms", flush=True)
    return catalog


def measure_photos(photo_count: int, directory: Path) -> None:
    rng = np.random.default_rng(0)
    root = directory / "data"
    for label in LABELS:
        (root / label).mkdir(parents=True)

    def write_photo(index: int) -> Path:
        path = root / LABELS[index % 2] / f"{index:06}.png"
        Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).save(path)
        return path

    paths = [write_photo(index) for index in range(photo_count)]

    def delete_photo(_: int) -> list[Path]:
        path = paths.pop(rng.integers(len(paths)))
        path.unlink()
        return [path]

    def move_photo(_: int) -> list[Path]:
        path = paths.pop(rng.integers(len(paths)))
        return [path, path.rename(root / LABELS[path.parent.name == LABELS[0]] / path.name)]

    name = f"{photo_count} photos"
    with closing(open_scanned_catalog(name, DataOptions(path=root), directory)) as catalog:
        measure_scans(f"{name}, added", catalog, lambda index: [write_photo(photo_count + index)])
        measure_scans(f"{name}, moved", catalog, move_photo)
        measure_scans(f"{name}, deleted", catalog, delete_photo)


def append_rows(path: Path, first_row: int, row_count: int) -> list[Path]:
    """Append to a 1 Hz log of three sensors, whose label changes every hour."""
    values = np.random.default_rng(first_row).normal(size=(row_count, 3))
    with path.open("a") as file:
        file.write("" if first_row else "timestamp,x,y,z,label\n")
        file.writelines(
            f"{1_700_000_000 + row},{x:.4f},{y:.4f},{z:.4f},{LABELS[row // 3600 % 2]}\n"
            for row, (x, y, z) in enumerate(values.tolist(), first_row)
        )
    return [path]


def measure_log(kind: str, row_count: int, directory: Path) -> None:
    (path,) = append_rows(directory / "log.csv", 0, row_count)
    options = DataOptions.model_validate({"path": path, "kind": kind})
    name = f"{row_count} rows as {kind}"
    with closing(open_scanned_catalog(name, options, directory)) as catalog:
        measure_scans(
            f"{name}, appended", catalog, lambda index: append_rows(path, row_count + index, 1)
        )


def measure_node_log(kind: str, row_count: int) -> None:
    """Print the CPU time of a daemon and its worker for each row, with learning off."""
    with harness.create_fleet() as daemons:
        (path,) = append_rows(daemons.root / "log.csv", 0, row_count)
        settings = {"data.path": str(path), "data.kind": kind, "learning.enabled": False}
        node = daemons.add_node(settings)
        harness.run_until_settled(daemons)
        daemon = psutil.Process(node.process.pid)
        processes = [daemon, *daemon.children()]
        start_seconds = sum(sum(process.cpu_times()[:2]) for process in processes)
        for index in range(REPETITIONS):
            append_rows(path, row_count + index, 1)
            time.sleep(1)
        seconds = sum(sum(process.cpu_times()[:2]) for process in processes) - start_seconds
        print(f"{row_count} rows as {kind}, through a node: {1000 * seconds / REPETITIONS:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="*", default=[1000, 10_000, 100_000])
    parser.add_argument("--rows", type=int, default=604_800, help="of the log; 0 skips it")
    parser.add_argument("--node", action="store_true", help="append through a real node instead")
    arguments = parser.parse_args()
    for photo_count in arguments.sizes:
        with TemporaryDirectory() as directory:
            measure_photos(photo_count, Path(directory))
    for kind in LOG_KINDS if arguments.rows else ():
        if arguments.node:
            measure_node_log(kind, arguments.rows)
        else:
            with TemporaryDirectory() as directory:
                measure_log(kind, arguments.rows, Path(directory))


if __name__ == "__main__":
    main()
