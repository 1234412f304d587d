"""The `CollectionFormat` of `.npz` files.

Samples are in the array `x`, labels in `y`, and optionally the names of the labels in `classes`.
The array `sample_rate` holds the rate in Hz of waveforms or series.
"""

import struct
import zipfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np

from opl.protocol.base_models import FrozenModel
from opl.protocol.errors import InvalidInputError, OplError
from opl.protocol.limits import MAX_LABELS, MEBIBYTE
from opl.protocol.schema import DataKind
from opl.trainers.core.model import Array
from opl.trainers.core.resumable import Resumable
from opl.trainers.data.formats.base import (
    FileRole,
    FileScanResult,
    SampleDecoder,
    SampleRecord,
    ScanItem,
    SourceFile,
)
from opl.trainers.data.formats.npy import NpyHeader, compute_array_key, read_npy_header
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.limits import MAX_SAMPLE_BYTES
from opl.trainers.data.paths import validate_label
from opl.trainers.data.split import WindowOverlapDetector, compute_image_fingerprint
from opl.trainers.data.transforms import DecodeTarget, convert_array, infer_array_schema, to_pixels

_MAX_CHUNK_BYTES = MEBIBYTE // 2
_MAX_CHUNK_ROWS = 256
_RATE_ARRAY_NAMES = ("sample_rate", "samplerate", "sampling_rate", "rate", "sr", "fs")
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and extra fields


class NpzArchive:
    """Reads the arrays of an `.npz` file in chunks. Array names are case-insensitive."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._open_zip() as archive:
            self._members = {
                member.filename.removesuffix(".npy").lower(): member
                for member in archive.infolist()
            }

    def __contains__(self, name: str) -> bool:
        return name in self._members

    def read_header(self, name: str) -> NpyHeader:
        with self._open_array(name) as (_, header):
            return header

    def read_array(self, name: str) -> Array:
        with self._open_array(name) as (stream, header):
            if header.size_bytes > MAX_SAMPLE_BYTES:
                advice = "; save it with numpy.ascontiguousarray" if header.fortran_order else ""
                raise InvalidInputError(
                    f"array {name} has {header.size_bytes} bytes, and at most {MAX_SAMPLE_BYTES}"
                    f" can be read at once{advice}"
                )
            return header.parse_array(stream.read(header.size_bytes))

    def iter_chunks(self, name: str) -> Iterator[Array]:
        """Yield chunks of consecutive rows of the array `name`, in C order."""
        with self._open_array(name) as (stream, header):
            row_count, *row_shape = header.shape
            row_bytes = header.size_bytes // row_count
            if row_bytes > MAX_SAMPLE_BYTES:
                raise InvalidInputError(
                    f"one sample of array {name} must have at most {MAX_SAMPLE_BYTES} bytes,"
                    f" got {row_bytes} for shape {tuple(row_shape)}"
                )
            chunk_rows = max(1, min(_MAX_CHUNK_BYTES // row_bytes, _MAX_CHUNK_ROWS))
            fortran_array = self.read_array(name) if header.fortran_order else None
            for start in range(0, row_count, chunk_rows):
                if fortran_array is not None:
                    yield np.ascontiguousarray(fortran_array[start : start + chunk_rows])
                else:
                    chunk_shape = (min(chunk_rows, row_count - start), *row_shape)
                    chunk_header = replace(header, shape=chunk_shape)
                    yield chunk_header.parse_array(stream.read(chunk_header.size_bytes))

    def find_data_offset(self, name: str) -> int | None:
        """Return the file offset of the rows, or None if compressed or in Fortran order."""
        member = self._members[name]
        with self._open_array(name) as (stream, header), self._path.open("rb") as file:
            if header.fortran_order or member.compress_type != zipfile.ZIP_STORED:
                return None
            file.seek(member.header_offset)
            lengths: tuple[int, int] = _ZIP_LOCAL_HEADER.unpack(file.read(_ZIP_LOCAL_HEADER.size))
            return file.tell() + sum(lengths) + stream.tell()

    @contextmanager
    def _open_array(self, name: str) -> Iterator[tuple[IO[bytes], NpyHeader]]:
        if name not in self:
            raise InvalidInputError(
                f"archive has no array named {name}; expected x, y and optionally classes"
            )
        with self._open_zip() as archive, archive.open(self._members[name]) as stream:
            yield stream, read_npy_header(stream)

    @contextmanager
    def _open_zip(self) -> Iterator[zipfile.ZipFile]:
        with self._path.open("rb") as file:
            try:
                with zipfile.ZipFile(file) as archive:
                    yield archive
            except OplError:
                raise
            except Exception as error:  # zipfile and each decompressor have their own types
                raise InvalidInputError(f".npz file is incomplete or damaged: {error}") from error


class _NpzLayout(FrozenModel):
    shape: tuple[int, ...]  # of one sample
    dtype: str
    unpacked: bool  # samples are read from an unpacked copy in the cache
    rate_hz: float = 0


def scan_file(source: SourceFile) -> Resumable[FileScanResult]:
    archive = NpzArchive(source.path)
    yield 0.0
    header = _read_samples_header(archive)
    rate_hz = _read_rate(archive, source.options)
    schema = infer_array_schema(header.shape[1:], header.dtype, source.options.kind, rate_hz)
    labels, label_indices = _read_labels(archive, header.shape[0], source.role.label)
    data_offset = archive.find_data_offset("x")
    must_unpack = data_offset is None
    if must_unpack and header.size_bytes > source.cache.get_available_bytes():
        raise InvalidInputError(
            f"array x unpacks to {header.size_bytes // MEBIBYTE + 1} MiB, which exceeds the free"
            " cache space; raise data.cache_mb, or save it uncompressed with numpy.savez"
        )
    layout = _NpzLayout(
        shape=header.shape[1:], dtype=header.dtype.str, unpacked=must_unpack, rate_hz=rate_hz
    )
    items = _iter_scan_items(archive, source, schema.kind, labels, label_indices, data_offset)
    return FileScanResult(schema, layout.model_dump_json(), items)


def create_decoder(layout_json: str, target: DecodeTarget) -> SampleDecoder:
    layout = _NpzLayout.model_validate_json(layout_json)
    header = NpyHeader(layout.shape, fortran_order=False, dtype=np.dtype(layout.dtype))
    target = replace(target, array_rate_hz=layout.rate_hz)
    recipe = target.recipe
    is_resized = recipe.kind == "image" and layout.shape[:2] != recipe.shape[:2]
    return SampleDecoder(
        lambda content: convert_array(header.parse_array(content), target),
        is_cacheable=is_resized or recipe.kind in ("text", "audio"),
        reads_unpacked_copy=layout.unpacked,
    )


def iter_inputs(
    path: Path, target: DecodeTarget, options: DataOptions, role: FileRole
) -> Iterator[tuple[int, Array | str]]:
    archive = NpzArchive(path)
    header = _read_samples_header(archive)
    rate_hz = _read_rate(archive, options)
    target = replace(target, array_rate_hz=rate_hz)
    target.validate_schema(
        infer_array_schema(header.shape[1:], header.dtype, target.recipe.kind, rate_hz)
    )
    samples = (chunk[row, ...] for chunk in archive.iter_chunks("x") for row in range(len(chunk)))
    for row, sample in enumerate(samples):
        try:
            yield row, convert_array(sample, target)
        except InvalidInputError as error:
            yield row, str(error)


def _read_samples_header(archive: NpzArchive) -> NpyHeader:
    header = archive.read_header("x")
    if not header.shape:
        raise InvalidInputError("array x is a scalar, expected one sample per row")
    return header


def _read_rate(archive: NpzArchive, options: DataOptions) -> float:
    """Return the archive's rate in Hz, or else that of `options`, or else 0."""
    name = next((name for name in _RATE_ARRAY_NAMES if name in archive), None)
    if name is None:
        return options.sample_rate or 0
    rates = np.unique(archive.read_array(name))
    if len(rates) != 1 or rates.dtype.kind not in "iuf" or not 0 < rates[0] < np.inf:
        raise InvalidInputError(
            f"array {name} must hold one positive rate in Hz, got {rates.tolist()!r:.80}"
        )
    return float(rates[0])


def _read_labels(
    archive: NpzArchive, sample_count: int, directory_label: str | None
) -> tuple[list[str], Array]:
    """Return the labels, and each sample's index into them."""
    if "y" not in archive and directory_label is not None:
        return [directory_label], np.broadcast_to(0, sample_count)
    y = archive.read_array("y")
    if _is_one_hot(y):
        y = y.argmax(axis=1)
    if y.shape not in ((sample_count,), (sample_count, 1)):
        raise InvalidInputError(
            f"array y has shape {y.shape}, expected one label for each of {sample_count} samples"
        )
    values, label_indices = np.unique(y.ravel(), return_inverse=True)
    if len(values) > MAX_LABELS:
        raise InvalidInputError(f"array y must have at most {MAX_LABELS} labels, got {len(values)}")
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        missing_count = np.count_nonzero(~np.isfinite(y))
        raise InvalidInputError(
            f"array y has missing values in {missing_count} rows; give each sample a label"
        )
    if "classes" in archive and values.dtype.kind in "biuf":
        classes = archive.read_array("classes").ravel()
        if values.min() < 0 or values.max() >= len(classes) or (values % 1).any():
            raise InvalidInputError(
                f"array y must hold integer indices from 0 to {len(classes) - 1} into classes,"
                f" got values from {values.min()} to {values.max()}"
            )
        values = classes[values.astype(np.int64)]
    texts = (
        value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
        for value in values
    )
    return [validate_label(text) for text in texts], label_indices


def _is_one_hot(y: Array) -> bool:
    if y.ndim != 2 or y.shape[1] <= 1:
        return False
    return bool(np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all())


def _iter_scan_items(
    archive: NpzArchive,
    source: SourceFile,
    kind: DataKind,
    labels: list[str],
    label_indices: Array,
    data_offset: int | None,
) -> Iterator[ScanItem]:
    """Yield the samples of `x`. Without a `data_offset`, also unpack them into the cache."""
    rate_hz = _read_rate(archive, source.options)
    if kind == "series":
        window_fingerprints = yield from _compute_window_fingerprints(archive)
    with ExitStack() as stack:
        if data_offset is None:
            unpacked_path = source.cache.get_unpacked_path(source.signature)
            unpacked_path.parent.mkdir(exist_ok=True)
            unpacked_file = stack.enter_context(unpacked_path.open("wb"))
        row = 0
        for chunk in archive.iter_chunks("x"):
            if data_offset is None:
                unpacked_file.write(chunk.tobytes())
            # The extra axis keeps a string an array, whose bytes include the padding.
            for sample in chunk[:, None]:
                content = sample.tobytes()
                key = compute_array_key(content, kind, rate_hz)
                if kind == "image":
                    fingerprint = compute_image_fingerprint(to_pixels(sample[0])) or key
                elif kind == "series":
                    fingerprint = int(window_fingerprints[row])
                else:
                    fingerprint = key
                start = (data_offset or 0) + row * len(content)
                label = labels[label_indices[row]]
                yield SampleRecord.from_content(content, start, label, key, fingerprint)
                row += 1
            yield row / len(label_indices)


def _compute_window_fingerprints(archive: NpzArchive) -> Generator[float, None, Array]:
    detector = WindowOverlapDetector()
    for record_chunk in (detector.record_starts, detector.record_steps):
        for chunk in archive.iter_chunks("x"):
            record_chunk(chunk)
            yield 0.0
    return detector.compute_fingerprints()
