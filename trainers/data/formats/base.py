"""The interface between the catalog and the file formats."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

from opl.protocol.schema import DataSchema
from opl.trainers.core.model import Array
from opl.trainers.core.resumable import Resumable
from opl.trainers.data.inventory import DataOptions, DatasetSplit
from opl.trainers.data.transforms import DecodeTarget

if TYPE_CHECKING:
    from opl.trainers.data.cache import DecodedSampleCache
    from opl.trainers.data.tables.policy import TablePolicy


class FileRole(NamedTuple):
    """What a file's position in the data set says about it."""

    label: str | None = None  # unless the file has its own labels
    split: DatasetSplit | None = None
    is_label_guessed: bool = False  # from the file's name
    is_unused: bool = False  # such as a manifest, or a sensor that is read along with another
    error: str = ""  # why the file cannot be used
    sensor_paths: tuple[tuple[str, Path], ...] = ()  # of its recording, with each sensor's name


@dataclass(frozen=True)
class SourceFile:
    """A file to scan, with the context that its format may need."""

    path: Path
    role: FileRole
    options: DataOptions
    policy: "TablePolicy"
    signature: int
    cache: "DecodedSampleCache"
    checkpoint: str = ""  # the state of a `ScanCheckpoint` to resume from


class SampleRecord(NamedTuple):
    """One sample of a file, as the index stores it."""

    start: int  # the sample's byte range in its file
    length: int
    label: str
    key: int  # a hash of the sample's content
    fingerprint: int  # identifies near-duplicates; see `split`
    checksum: int  # CRC-32 of the byte range

    @staticmethod
    def from_content(
        content: bytes, start: int, label: str, key: int, fingerprint: int
    ) -> "SampleRecord":
        return SampleRecord(start, len(content), label, key, fingerprint, zlib.crc32(content))


class ScanCheckpoint(NamedTuple):
    """A point in a scan whose earlier items stay the same if the file is appended to.

    A scan that resumes from the state yields exactly the later items.
    """

    offset: int  # earlier samples start before this byte, and later ones do not
    serialize_state: Callable[[], str]  # called only for the last checkpoint of a scan


# A sample, a checkpoint, the reason for skipping a part of the file, or progress from 0 to 1.
ScanItem: TypeAlias = SampleRecord | ScanCheckpoint | str | float


@dataclass(frozen=True)
class FileScanResult:
    """The schema of a file's samples, and the samples, which may be read lazily."""

    schema: DataSchema | None  # None for a file that is not used
    layout: str  # what the format needs to decode one sample without the rest of the file
    items: Iterable[ScanItem]


UNUSED_FILE = FileScanResult(None, "", ())


@dataclass(frozen=True)
class SampleDecoder:
    """A function from a sample's byte range to the model's input, and how to read that range."""

    decode: Callable[[bytes], Array]
    is_cacheable: bool = True  # decoding is slow enough to justify caching
    reads_unpacked_copy: bool = False  # the range refers to the cache's copy of the file
    allows_append: bool = False  # samples stay readable while a logger appends to the file


class SampleFormat(Protocol):
    """A format whose files hold one sample."""

    def inspect_sample(self, content: bytes, options: DataOptions) -> tuple[DataSchema, int | None]:
        """Validate the sample, and return its schema and its fingerprint, if it has one."""

    def decode_sample(self, content: bytes, target: DecodeTarget) -> Array: ...


class CollectionFormat(Protocol):
    """A format whose files hold many samples."""

    def scan_file(self, source: SourceFile) -> Resumable[FileScanResult]: ...

    def create_decoder(self, layout_json: str, target: DecodeTarget) -> SampleDecoder: ...

    def iter_inputs(
        self, path: Path, target: DecodeTarget, options: DataOptions, role: FileRole
    ) -> Iterator[tuple[int, Array | str]]:
        """Yield the index of each sample's first row, with its array or an error message."""
