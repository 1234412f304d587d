"""CPU time and peak memory of scanning large tables in each container, and a large manifest.

python -m benchmarks.table_exports [--rows 200000] [NAME...]
"""

import argparse
import json
import math
import resource
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

from opl.trainers.data.catalog import Catalog
from opl.trainers.data.inventory import DataOptions
from tests.trainers.data.sample_files import encode_workbook, format_table, write_file

HEADER = ["time", "x", "y", "z"]
SENSORS = ("Accelerometer", "Gyroscope", "Magnetometer")
ROWS_PER_FILE = 200  # of the many small tables
ROWS_PER_LISTED_FILE = 10


def iter_rows(row_count: int) -> Iterator[list[float]]:
    for row in range(row_count):
        yield [row / 100, *(round(math.sin(row / period), 4) for period in (3.1, 5.3, 7.7))]


def write_csv(root: Path, row_count: int) -> None:
    write_file(root / "walk/log.csv", format_table([HEADER, *iter_rows(row_count)]))


def write_workbook(root: Path, row_count: int) -> None:
    write_file(root / "walk/log.xlsx", encode_workbook({"Log": [HEADER, *iter_rows(row_count)]}))


def write_json(root: Path, row_count: int) -> None:
    records = [dict(zip(HEADER, row, strict=True)) for row in iter_rows(row_count)]
    write_file(root / "walk/log.json", json.dumps({"data": records}))


def write_sensors(root: Path, row_count: int) -> None:
    for sensor in SENSORS:
        write_file(root / f"walk/{sensor}.csv", format_table([HEADER, *iter_rows(row_count // 3)]))


def write_small_tables(root: Path, row_count: int) -> None:
    content = format_table([HEADER, *iter_rows(ROWS_PER_FILE)])
    for index in range(row_count // ROWS_PER_FILE):
        write_file(root / f"walk/{index}.csv", content)


def write_manifest(root: Path, row_count: int) -> None:
    rows = [[f"{index}.txt", index % 7] for index in range(row_count // ROWS_PER_LISTED_FILE)]
    for name, _ in rows:
        write_file(root / f"files/{name}", f"the text of the file named {name}")
    write_file(root / "labels.csv", format_table([["file", "label"], *rows]))


WRITERS: dict[str, Callable[[Path, int], None]] = {
    "csv": write_csv,
    "xlsx": write_workbook,
    "json": write_json,
    "sensors": write_sensors,
    "small-tables": write_small_tables,
    "manifest": write_manifest,
}


def measure_scans(directory: Path) -> str:
    """Scan all of the data, and then again after one file has changed."""
    root = directory / "data"
    with closing(Catalog(DataOptions(path=root), directory / "index")) as catalog:
        changed_path = max(path for path in root.glob("*/*"))
        cpu_seconds = []
        for changed_paths in (None, [changed_path]):
            changed_path.touch()
            start_seconds = time.process_time()
            for _ in catalog.scan_files(changed_paths):
                pass
            cpu_seconds.append(time.process_time() - start_seconds)
        sample_count = sum(catalog.inventory().labels.values())
    peak_mebibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return (
        f"{sample_count} samples in {cpu_seconds[0]:.1f} CPU s, one changed file in"
        f" {cpu_seconds[1]:.3f} CPU s, peak {peak_mebibytes:.0f} MiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(WRITERS))
    parser.add_argument("--rows", type=int, default=200_000)
    arguments = parser.parse_args()
    for name in arguments.names or WRITERS:
        with TemporaryDirectory(prefix="opl-") as directory:
            # Separate processes keep the writer's memory out of the peak.
            with ProcessPoolExecutor(1, get_context("fork")) as pool:
                pool.submit(WRITERS[name], Path(directory, "data"), arguments.rows).result()
            with ProcessPoolExecutor(1, get_context("fork")) as pool:
                print(f"{name}: {pool.submit(measure_scans, Path(directory)).result()}", flush=True)


if __name__ == "__main__":
    main()
