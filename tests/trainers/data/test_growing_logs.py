"""A log that is appended to is read from where it ended, with the result of a fresh scan."""

import json
import random
import shutil
import time
from contextlib import closing

import pytest

from opl.trainers.data import growing_logs, scanner
from opl.trainers.data.catalog import Catalog
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.tables import preview
from tests.trainers.data.sample_files import build_catalog_recipe, scan_catalog, write_file

COLUMNS = ("time", "x", "y", "label")


def generate_lines(rng, suffix):
    """Yield an endless log with changes of label, gaps, unlabelled rows and invalid rows."""
    separator = "\t" if suffix == "tsv" else ","
    if suffix != "jsonl":
        yield separator.join(COLUMNS) + "\r\n"
    seconds, label = 0, "walking"
    while True:
        seconds += rng.choice([1] * 80 + [500])
        if rng.random() < 0.02:
            label = rng.choice(["walking", "walk", "sitting", ""])
        cells = (seconds, round(rng.gauss(0, 1), 3), round(rng.gauss(5, 1), 3), label)
        line = separator.join(map(str, cells))
        if suffix == "jsonl":
            line = json.dumps(dict(zip(COLUMNS, cells, strict=True)))
        yield rng.choice([line] * 200 + ["", "restarted"]) + "\r\n"


def describe_samples(catalog):
    """Return all that a scan found, except what depends on the history of the shared view."""
    inventory = catalog.inventory()
    samples = catalog.select_samples(build_catalog_recipe(catalog), b"", part="all", shared=False)
    last_rows = list(range(len(samples.keys)))[-20:]
    return (
        inventory.model_dump(include={"schema_", "labels", "version", "skipped", "skipped_count"}),
        samples.keys.tolist(),
        samples.read_batch(last_rows).tobytes(),
    )


@pytest.fixture
def resumed_scans(monkeypatch):
    """For each file that was read, whether its scan was resumed."""
    flags = []
    scan_file = scanner.scan_file

    def record_scan(source):
        flags.append(bool(source.checkpoint))
        return scan_file(source)

    monkeypatch.setattr(scanner, "scan_file", record_scan)
    return flags


@pytest.mark.parametrize(
    ("kind", "suffix"), [("rows", "csv"), ("series", "csv"), ("series", "tsv"), ("series", "jsonl")]
)
def test_changed_log_equals_a_fresh_scan(
    data_directory, start_catalog, tmp_path, monkeypatch, resumed_scans, kind, suffix
):
    monkeypatch.setattr(preview, "_MAX_PREVIEW_LINES", 100)
    rng = random.Random(kind + suffix)
    lines = generate_lines(rng, suffix)
    content = "".join(next(lines) for _ in range(200)).encode()
    unwritten = b""
    path = write_file(data_directory / f"log.{suffix}", content)
    options = {"kind": kind, "window": 8, "columns": ["x", "y"]}
    catalog = start_catalog(**options)
    for step in range(13):
        if step % 4 < 3:
            for _ in range(4):  # a logger's buffer may end anywhere in a line
                unwritten += "".join(next(lines) for _ in range(rng.choice([1, 1, 30]))).encode()
                size = len(unwritten) - rng.choice([0, 0, 1, 2, 5, 12])
                with path.open("ab") as file:
                    file.write(unwritten[:size])
                unwritten = unwritten[size:]
                resumed_scans.clear()
                scan_catalog(catalog, [path])
                assert all(resumed_scans)
        else:
            content = path.read_bytes()
            if step == 3:  # an edit of the same length, and an append
                content = content[:3000] + content[3000:].replace(b"1", b"2", 9) + b"\r\n"
            elif step == 7:
                content = content[:-300]
            else:
                path.rename(path.with_stem("old"))
                lines = generate_lines(rng, suffix)
                content = "".join(next(lines) for _ in range(200)).encode()
            path.write_bytes(content)
            scan_catalog(catalog, [path, path.with_stem("old")])
        if step == 5:
            catalog = start_catalog(**options)
        with closing(Catalog(DataOptions(path=data_directory, **options), tmp_path / "new")) as new:
            scan_catalog(new)
            assert describe_samples(catalog) == describe_samples(new)
        shutil.rmtree(tmp_path / "new")


def test_edit_during_an_append_to_a_long_log_is_noticed_by_the_next_idle_scan(
    data_directory, start_catalog, monkeypatch, resumed_scans
):
    monkeypatch.setattr(growing_logs, "_BLOCK_BYTES", 256)
    rng = random.Random(0)
    content = "x,label\n" + "".join(f"{rng.random():.6f},cat\n" for _ in range(2100))
    path = write_file(data_directory / "log.csv", content)
    catalog = start_catalog(clock=lambda: time.time() + 60, kind="rows")
    content += "0.5,cat\n"
    path.write_text(content)
    assert scan_catalog(catalog, [path]).unverified_logs == 1
    assert scan_catalog(catalog, []).unverified_logs == 0
    assert resumed_scans == [False, True, True]

    path.write_text(content[:15_000] + content[15_000:].replace("cat", "dog", 1) + "0.6,cat\n")
    assert scan_catalog(catalog, [path]).unverified_logs == 1
    assert scan_catalog(catalog, []).labels == {"cat": 2101, "dog": 1}
    path.write_text(content + "0.6,cat\n")  # an edit alone is noticed at once
    assert scan_catalog(catalog, [path]).labels == {"cat": 2102}
