"""Fuzz target for users' tables, .npz files, images, audio and text, in indexing and `predict`."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.fuzz import FuzzParser
from opl.trainers.core.model import Recipe
from opl.trainers.data.catalog import Catalog
from opl.trainers.data.formats import get_collection_format_reader
from opl.trainers.data.inputs import decode_input, read_inputs
from opl.trainers.data.inventory import DataOptions
from tests.trainers.data.sample_files import (
    build_tokenizer,
    read_all_samples,
    scan_catalog,
    write_file,
)
from tests.trainers.data.test_fuzz import SEED_FILES

TOKENIZER_JSON = build_tokenizer()


def check_file(catalog: Catalog, path: Path, recipe: Recipe, content: bytes) -> None:
    """Write `content` to `path`, and read it both as a prediction input and through `catalog`."""
    path.unlink(missing_ok=True)
    write_file(path, content)
    for entry in read_inputs(path, recipe, TOKENIZER_JSON, DataOptions()):
        assert entry.error or entry.sample.shape == recipe.shape
    inventory = scan_catalog(catalog)
    assert inventory.labels or inventory.problem
    assert np.isfinite(read_all_samples(catalog, recipe, tokenizer_json=TOKENIZER_JSON)).all()


def check_sample_bytes(suffix: str, recipe: Recipe, content: bytes) -> None:
    sample = decode_input(content, suffix, recipe, TOKENIZER_JSON)
    assert sample.shape == recipe.shape and np.isfinite(sample).all()


def create_parsers(scratch_directory: Path) -> list[FuzzParser]:
    parsers = []
    for name, (seed, recipe) in SEED_FILES.items():
        data_directory = scratch_directory / name / "data"
        index_directory = scratch_directory / name / "catalog"
        catalog = Catalog(DataOptions(path=data_directory, window=4), index_directory)
        path = data_directory / "cat" / name
        parsers.append(FuzzParser(name, partial(check_file, catalog, path, recipe), [seed]))
        is_text_log = path.suffix == ".txt" and recipe.kind != "text"  # a table, not one sample
        if not (is_text_log or get_collection_format_reader(path.suffix)):
            check_bytes = partial(check_sample_bytes, path.suffix, recipe)
            parsers.append(FuzzParser(f"{name}-bytes", check_bytes, [seed]))
    return parsers
