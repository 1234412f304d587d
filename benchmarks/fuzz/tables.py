"""Fuzz target for tables in every container, manifests, and recordings of several files."""

import io
import zipfile
from functools import partial
from pathlib import Path

from benchmarks.fuzz import FuzzParser
from benchmarks.fuzz.data import check_file
from opl.trainers.core.model import Recipe
from opl.trainers.data.catalog import Catalog
from opl.trainers.data.inventory import DataOptions
from tests.trainers.data.sample_files import IMAGE_RECIPE, write_file, write_images
from tests.trainers.data.test_fuzz import (
    ROWS_RECIPE,
    SEED_FILES,
    SERIES_RECIPE,
    TABLE_SEED_FILES,
)

SHEET_PART = "xl/worksheets/sheet1.xml"
SENSOR_CSV = b"time,x\n" + b"".join(b"%d,%d\n" % (10 * n, n * n % 7) for n in range(16))
MANIFESTS = {
    "labels.csv": b"file,label,set\nimages/0000.png,cat,train\n0001.png,dog,test\n0002.png,,\n",
    "_classes.csv": b"filename, cat, dog\n0000.png, 1, 0\n0001.png, 0, 1\n",
    "info.labels": b'{"files": [{"path": "0000.png", "label": {"type": "label", "label": "cat"}}]}',
}


def check_sheet(catalog: Catalog, path: Path, sheet_xml: bytes) -> None:
    """Put `sheet_xml` in a valid archive, since a changed archive seldom passes its checksum."""
    stream = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(TABLE_SEED_FILES["a.xlsx"][0])) as seed,
        zipfile.ZipFile(stream, "w") as archive,
    ):
        for name in seed.namelist():
            archive.writestr(name, sheet_xml if name == SHEET_PART else seed.read(name))
    check_file(catalog, path, ROWS_RECIPE, stream.getvalue())


def create_parsers(scratch_directory: Path) -> list[FuzzParser]:
    def create_catalog(name: str) -> Catalog:
        options = DataOptions(path=scratch_directory / name / "data", window=4)
        return Catalog(options, scratch_directory / name / "catalog")

    def create_parser(name: str, file_name: str, recipe: Recipe, seed: bytes) -> FuzzParser:
        path = scratch_directory / name / "data" / file_name
        return FuzzParser(name, partial(check_file, create_catalog(name), path, recipe), [seed])

    parsers = []
    for name in (*TABLE_SEED_FILES, "rows.csv", "log.csv", "text.tsv", "a.jsonl", "a.txt"):
        seed, recipe = SEED_FILES[name]
        parsers.append(create_parser(name, f"cat/{name}", recipe, seed))
    for name, seed in MANIFESTS.items():
        write_images(scratch_directory / name / "data/images", range(3))
        parsers.append(create_parser(name, name, IMAGE_RECIPE, seed))
    write_file(scratch_directory / "sensors/data/cat/acc.csv", SENSOR_CSV)
    parsers.append(create_parser("sensors", "cat/gyro.csv", SERIES_RECIPE, SENSOR_CSV))
    with zipfile.ZipFile(io.BytesIO(TABLE_SEED_FILES["a.xlsx"][0])) as archive:
        sheet_xml = archive.read(SHEET_PART)
    check = partial(check_sheet, create_catalog("sheet"), scratch_directory / "sheet/data/a.xlsx")
    return [*parsers, FuzzParser("sheet", check, [sheet_xml])]
