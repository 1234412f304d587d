"""The `SampleFormat` of `.npy` files, in which programs add raw frames, windows and rows."""

import io
import sys
import warnings
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import IO

import numpy as np

from opl.protocol.errors import InvalidInputError
from opl.protocol.schema import DataKind, DataSchema
from opl.trainers.core.model import Array
from opl.trainers.data.hashing import hash_to_int64
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.split import compute_image_fingerprint
from opl.trainers.data.transforms import DecodeTarget, convert_array, infer_array_schema, to_pixels

# The header ends at the first newline after the preamble.
_PREAMBLE_BYTES = 10
_MAX_HEADER_BYTES = 10_000


@dataclass(frozen=True)
class NpyHeader:
    """The header of an array in numpy's file format."""

    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[np.generic]

    @property
    def size_bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def parse_array(self, content: bytes | memoryview) -> Array:
        """Return a read-only array over `content`, the data that follows the header."""
        if len(content) != self.size_bytes:
            raise InvalidInputError(
                f"array data has {len(content)} bytes, expected {self.size_bytes}"
            )
        if self.dtype.kind == "U":
            max_code_point = np.frombuffer(content, self.dtype.str[0] + "u4").max(initial=0)
            if max_code_point > sys.maxunicode:
                raise InvalidInputError(f"text array has invalid code point {max_code_point:#x}")
        values = np.frombuffer(content, self.dtype)
        return values.reshape(self.shape, order="F" if self.fortran_order else "C")


def read_npy_header(stream: IO[bytes]) -> NpyHeader:
    """Read and validate only the header, so that nothing is unpickled or allocated unchecked."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if np.lib.format.read_magic(stream) == (1, 0):
                header = NpyHeader(*np.lib.format.read_array_header_1_0(stream))
            else:
                header = NpyHeader(*np.lib.format.read_array_header_2_0(stream))
    except Exception as error:  # the header is parsed as Python, which fails in many ways
        raise InvalidInputError("content is not an array in numpy's format") from error
    if header.dtype.kind not in "biufUS" or not header.dtype.itemsize:
        raise InvalidInputError(
            f"an array of {header.dtype.name} is not supported; save numbers or str instead"
        )
    if min(header.shape, default=1) < 1 or len(header.shape) > 4:
        raise InvalidInputError(
            f"an array of shape {header.shape} has no samples;"
            " expected at most 4 axes and at least one value"
        )
    return header


def compute_array_key(content: bytes, kind: DataKind, rate_hz: float) -> int:
    """Hash an array's `content`. A waveform at another rate is another sample."""
    return hash_to_int64(content + (f"{rate_hz:.10g}".encode() if kind == "audio" else b""))


def inspect_sample(content: bytes, options: DataOptions) -> tuple[DataSchema, int | None]:
    array = load_array(content)
    schema = infer_array_schema(array.shape, array.dtype, options.kind, options.sample_rate or 0)
    fingerprint = compute_image_fingerprint(to_pixels(array)) if schema.kind == "image" else None
    return schema, fingerprint


def decode_sample(content: bytes, target: DecodeTarget) -> Array:
    return convert_array(load_array(content), target)


def load_array(content: bytes) -> Array:
    data_offset = content.find(b"\n", _PREAMBLE_BYTES, _MAX_HEADER_BYTES) + 1
    return _parse_header(content[:data_offset]).parse_array(memoryview(content)[data_offset:])


# All frames of a camera have the same header, and parsing it takes as long as a small model.
@lru_cache(maxsize=4)
def _parse_header(content: bytes) -> NpyHeader:
    return read_npy_header(io.BytesIO(content))
