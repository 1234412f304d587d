"""Fuzz target for the image and audio decoders alone, which is faster than through a catalog."""

from functools import partial
from pathlib import Path

from benchmarks.fuzz import FuzzParser
from benchmarks.fuzz.data import check_sample_bytes
from opl.trainers.core.model import Recipe
from opl.trainers.data.formats import get_sample_format_reader
from opl.trainers.data.inventory import DataOptions
from tests.trainers.data.test_fuzz import SEED_FILES


def check_media_bytes(suffix: str, recipe: Recipe, content: bytes) -> None:
    get_sample_format_reader(suffix).inspect_sample(content, DataOptions())
    check_sample_bytes(suffix, recipe, content)


def create_parsers(scratch_directory: Path) -> list[FuzzParser]:
    return [
        FuzzParser(name, partial(check_media_bytes, Path(name).suffix, recipe), [seed])
        for name, (seed, recipe) in SEED_FILES.items()
        if recipe.kind in ("image", "audio") and not name.endswith(".npz")
    ]
