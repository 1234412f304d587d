"""One module per file format, imported when the first file of that format is read.

A format that holds one sample implements `SampleFormat`; one that holds many, `CollectionFormat`.
"""

from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import cast

from opl.protocol.errors import InvalidInputError
from opl.protocol.schema import DataKind
from opl.trainers.core.resumable import Resumable
from opl.trainers.data.encoding import detect_encoding
from opl.trainers.data.formats.base import (
    UNUSED_FILE,
    CollectionFormat,
    FileRole,
    FileScanResult,
    SampleDecoder,
    SampleFormat,
    SampleRecord,
    SourceFile,
)
from opl.trainers.data.formats.npy import compute_array_key
from opl.trainers.data.hashing import hash_to_int64
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.limits import MAX_SAMPLE_BYTES
from opl.trainers.data.paths import COLLECTION_FORMATS, get_sample_format, normalise_suffix
from opl.trainers.data.tables.parser import looks_like_numeric_table
from opl.trainers.data.transforms import DecodeTarget

_TEXT_PREVIEW_BYTES = 1 << 17
_MIN_DIGIT_FRACTION = 0.1  # of the bytes of a numeric table; prose has far fewer
# By whether the file is in a split.
_NO_LABEL_MESSAGES = (
    "file has no label; put it in a directory named after its label, list it in a manifest,"
    " or set data.label_pattern",
    "file is in a split but has no label; put it in a directory named after its label, list it in"
    " a manifest, or set data.label_pattern."
    ' If the split is a label, set data.layout = "directories"',
)


@cache
def _import_format(format_name: str) -> object:
    return import_module(f"{__name__}.{format_name}")


def get_sample_format_reader(suffix: str) -> SampleFormat:
    return cast(SampleFormat, _import_format(get_sample_format(suffix)))


def get_collection_format_reader(suffix: str) -> CollectionFormat | None:
    """Return the reader for `suffix`, or None if such a file does not hold many samples."""
    format_name = COLLECTION_FORMATS.get(normalise_suffix(suffix))
    return cast(CollectionFormat, _import_format(format_name)) if format_name else None


def read_sample_file(path: Path) -> bytes:
    """Read a file that holds one sample, after checking its size."""
    size_bytes = path.stat().st_size
    if size_bytes > MAX_SAMPLE_BYTES:
        raise InvalidInputError(
            f"sample size must be at most {MAX_SAMPLE_BYTES} bytes, got {size_bytes}"
        )
    if size_bytes == 0:
        raise InvalidInputError("file is empty")
    return path.read_bytes()


def find_collection_reader(path: Path, kind: DataKind | None) -> CollectionFormat | None:
    """Like `get_collection_format_reader`, but a `.txt` file of numbers is a table too."""
    if path.suffix.lower() == ".txt" and kind != "text" and _holds_numeric_table(path):
        return get_collection_format_reader(".csv")
    return get_collection_format_reader(path.suffix)


def _holds_numeric_table(path: Path) -> bool:
    with path.open("rb") as file:
        content = file.read(_TEXT_PREVIEW_BYTES)
    digit_count = len(content) - len(content.translate(None, b"0123456789"))
    if digit_count < _MIN_DIGIT_FRACTION * len(content):
        return False
    lines = content.decode(detect_encoding(content), "replace").splitlines(keepends=True)
    return looks_like_numeric_table(lines if len(content) < _TEXT_PREVIEW_BYTES else lines[:-1])


def may_hold_split(path: Path, role: FileRole, options: DataOptions) -> bool:
    """Return whether the file may hold samples of the split that `options` selects."""
    # The rows of a table that is in no split may each name theirs.
    is_table = COLLECTION_FORMATS.get(path.suffix.lower()) == "table"
    return options.includes_split(role.split) or (is_table and role.split is None)


def scan_file(source: SourceFile) -> Resumable[FileScanResult]:
    """Validate the whole file `source`, and locate its samples."""
    role = source.role
    options = source.options
    if role.is_unused or not may_hold_split(source.path, role, options):
        return UNUSED_FILE
    if collection_reader := find_collection_reader(source.path, options.kind):
        if role.error:
            raise InvalidInputError(role.error)
        return (yield from collection_reader.scan_file(source))
    reader = get_sample_format_reader(source.path.suffix)
    if role.error or role.label is None:
        raise InvalidInputError(role.error or _NO_LABEL_MESSAGES[role.split is not None])
    content = read_sample_file(source.path)
    schema, fingerprint = reader.inspect_sample(content, source.options)
    rate_hz = options.sample_rate if get_sample_format(source.path.suffix) == "npy" else None
    key = compute_array_key(content, schema.kind, rate_hz) if rate_hz else hash_to_int64(content)
    record = SampleRecord.from_content(content, 0, role.label, key, fingerprint or key)
    return FileScanResult(schema, str(rate_hz or ""), [record])


def create_decoder(suffix: str, layout: str, target: DecodeTarget) -> SampleDecoder:
    """Create a decoder for files with `suffix` and the `layout` that `scan_file` returned."""
    if layout and normalise_suffix(suffix) == ".npy":  # whose layout is its rate
        target = replace(target, array_rate_hz=float(layout))
    elif layout:
        collection_reader = get_collection_format_reader(suffix) or get_collection_format_reader(
            ".csv"
        )
        assert collection_reader
        return collection_reader.create_decoder(layout, target)
    reader = get_sample_format_reader(suffix)
    return SampleDecoder(lambda content: reader.decode_sample(content, target))
