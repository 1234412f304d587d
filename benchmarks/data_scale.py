"""CPU time and peak memory of a catalog scan as the data grows tenfold.

    python -m benchmarks.data_scale [--images 100000] [--rows 1000000]

Each data set is scanned at the given size and at a tenth of it.
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.process_memory import read_resident_bytes

_LABEL_COUNT = 10


def write_images(directory: Path, image_count: int) -> Path:
    """Write random PNG files, and return the path of the last one."""
    rng = np.random.default_rng(0)
    for index in range(image_count):
        path = directory / str(index % _LABEL_COUNT) / f"{index:06}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(path, compress_level=1)
    return path


def write_rows(directory: Path, row_count: int) -> Path:
    """Write a CSV file of `row_count` random rows, then one of one row, whose path is returned."""
    rng = np.random.default_rng(0)
    directory.mkdir()
    header = "a,b,c,d,e,f,g,h,label"
    for filename, file_row_count in (("all.csv", row_count), ("new.csv", 1)):
        values = rng.normal(size=(file_row_count, 8))
        table = np.c_[values, np.arange(file_row_count) % _LABEL_COUNT]
        np.savetxt(directory / filename, table, "%.4g", ",", header=header, comments="")
    return directory / "new.csv"


def measure_scan(
    title: str, data_directory: Path, index_directory: Path, changed_paths: list[Path] | None
) -> None:
    """Scan and print the cost. In a new process, it includes the imports, as a worker's does."""
    from opl.trainers.data.catalog import Catalog
    from opl.trainers.data.inventory import DataOptions

    catalog = Catalog(DataOptions(path=data_directory), index_directory)
    start_time = previous_time = time.process_time()
    max_step_seconds = 0.0
    for _ in catalog.scan_files(changed_paths):
        now = time.process_time()
        max_step_seconds = max(max_step_seconds, now - previous_time)
        previous_time = now
    sample_count = sum(catalog.inventory().labels.values())
    print(
        f"{title:>24}: {sample_count:>9,} samples, scan {previous_time - start_time:5.2f} s,"
        f" process {time.process_time():5.2f} s, longest step {max_step_seconds * 1000:4.0f} ms,"
        f" peak {read_resident_bytes() >> 20} MiB"
    )


def measure_dataset(
    name: str, write_samples: Callable[[Path, int], Path], sample_count: int
) -> None:
    """Measure the first scan, a scan after a restart, and the scan of one new file."""
    with tempfile.TemporaryDirectory() as root:
        data_directory = Path(root, "data")

        def measure_in_new_process(title: str, changed_paths: list[Path] | None = None) -> None:
            arguments = (f"{name}, {title}", data_directory, Path(root, "catalog"), changed_paths)
            context = multiprocessing.get_context("spawn")
            process = context.Process(target=measure_scan, args=arguments)
            process.start()
            process.join()

        new_path = write_samples(data_directory, sample_count)
        staged_path = new_path.rename(Path(root, "staged"))
        measure_in_new_process("first scan")
        measure_in_new_process("restart")
        staged_path.rename(new_path)
        measure_in_new_process("one new file", [new_path])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=100_000)
    parser.add_argument("--rows", type=int, default=1_000_000)
    arguments = parser.parse_args()
    for image_count in (arguments.images // 10, arguments.images):
        measure_dataset("images", write_images, image_count)
    for row_count in (arguments.rows // 10, arguments.rows):
        measure_dataset("rows", write_rows, row_count)


if __name__ == "__main__":
    main()
