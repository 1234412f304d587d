"""Reading selected samples from the cache or from the data files."""

import os
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from opl.protocol.errors import StorageError
from opl.trainers.core.model import Array
from opl.trainers.data.cache import DecodedSampleCache
from opl.trainers.data.formats import create_decoder
from opl.trainers.data.formats.base import SampleDecoder
from opl.trainers.data.frames import Frame
from opl.trainers.data.index import SampleIndex, SampleLocation
from opl.trainers.data.paths import format_path
from opl.trainers.data.source_files import compute_file_signature, join_path
from opl.trainers.data.transforms import DecodeTarget

# The cause that peers are told, since the path of a data file contains its label.
_PUBLIC_CAUSE = "a data file changed or cannot be read"


@dataclass
class SampleStore:
    """The state that a catalog shares with its loaders."""

    root: Path
    index: SampleIndex
    cache: DecodedSampleCache
    translate_errors: Callable[[], AbstractContextManager[None]]  # wraps each use of the index
    mismatched_files: set[str] = field(default_factory=set)  # files that did not match the index


class SampleLoader:
    """An implementation of `Samples` that stays valid across scans while its samples exist."""

    def __init__(
        self, store: SampleStore, target: DecodeTarget, keys_by_label: dict[str, Array]
    ) -> None:
        self.labels = tuple(keys_by_label)
        self.keys: Array = np.concatenate([np.zeros(0, np.int64), *keys_by_label.values()])
        sample_counts = [len(keys) for keys in keys_by_label.values()]
        self.targets: Array = np.repeat(np.arange(len(self.labels)), sample_counts)
        self._store = store
        self._target = target
        self._decoders: dict[tuple[str, str, bool], SampleDecoder] = {}

    def read_batch(self, rows: Array) -> Array:
        keys = self.keys[rows].tolist()
        locations = self._find_locations(self.targets[rows].tolist(), keys)
        files = {location.name: _IndexedFile(self._store, location) for location in locations}
        decoders = [self._get_decoder(location) for location in locations]
        samples = list(zip(keys, locations, decoders, strict=True))
        cacheable_keys = [
            key
            for key, location, decoder in samples
            if decoder.is_cacheable and files[location.name].is_unchanged
        ]
        cached_samples = self._store.cache.get_samples(self._target.cache_key, cacheable_keys)
        decoded_samples = {}
        shape = self._target.recipe.shape
        batch: Array = np.empty((len(keys), *shape), self._target.dtype)
        for row, (key, location, decoder) in enumerate(samples):
            if key in cached_samples:
                batch[row] = np.frombuffer(cached_samples[key], batch.dtype).reshape(shape)
            else:
                batch[row] = files[location.name].read_sample(location, decoder)
                if decoder.is_cacheable:
                    decoded_samples[key] = batch[row].tobytes()
        self._store.cache.put_samples(self._target.cache_key, decoded_samples)
        return self._target.fill_missing_values(batch)

    def read_frame(self, row: int) -> Frame:
        """Return the image at `row` before it is fitted to the recipe. Frames are not cached."""
        key = int(self.keys[row])
        (location,) = self._find_locations([int(self.targets[row])], [key])
        decoder = self._get_decoder(location, keeps_frame=True)
        pixels = _IndexedFile(self._store, location).read_sample(location, decoder)
        return Frame.from_pixels(key, pixels)

    def read_content(self, row: int) -> bytes:
        """Return the undecoded bytes of the sample at `row`, such as a line of a table."""
        (location,) = self._find_locations([int(self.targets[row])], [int(self.keys[row])])
        decoder = replace(
            self._get_decoder(location), decode=lambda content: np.frombuffer(content, np.uint8)
        )
        return _IndexedFile(self._store, location).read_sample(location, decoder).tobytes()

    def _find_locations(self, label_indices: list[int], keys: list[int]) -> list[SampleLocation]:
        locations = []
        with self._store.translate_errors():
            for label_index, key in zip(label_indices, keys, strict=True):
                label = self.labels[label_index]
                location = self._store.index.find_sample_location(label, key)
                if location is None:
                    message = f"a sample of label {label!r} was removed or changed"
                    raise StorageError(message, _PUBLIC_CAUSE)
                locations.append(location)
        return locations

    def _get_decoder(self, location: SampleLocation, keeps_frame: bool = False) -> SampleDecoder:
        name = os.fsdecode(location.name) or self._store.root.name
        suffix = name.rpartition(".")[2]
        decoder_key = (suffix, location.layout, keeps_frame)
        if decoder_key not in self._decoders:
            target = replace(self._target, keeps_frame=keeps_frame)
            with self._store.translate_errors():
                self._decoders[decoder_key] = create_decoder(suffix, location.layout, target)
        return self._decoders[decoder_key]


class _IndexedFile:
    """The current state of a data file. A mismatch with the index schedules it for a rescan."""

    def __init__(self, store: SampleStore, location: SampleLocation) -> None:
        self._store = store
        self._name = os.fsdecode(location.name)
        self._path = join_path(str(store.root), self._name)
        try:
            file_stat = os.stat(self._path)  # noqa: PTH116 - a Path per sample slows every batch
        except OSError as error:
            raise self._record_mismatch(f"cannot be read: {error.strerror}") from error
        self.is_unchanged = compute_file_signature(self._name, file_stat) == location.signature

    def read_sample(self, location: SampleLocation, decoder: SampleDecoder) -> Array:
        if not (self.is_unchanged or decoder.allows_append):
            raise self._record_mismatch("has changed since the last scan")
        path: str | Path = self._path
        if decoder.reads_unpacked_copy:
            path = self._store.cache.get_unpacked_path(location.signature)
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                content = os.pread(descriptor, location.length, location.start)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise self._record_mismatch(f"cannot be read: {error.strerror}") from error
        if zlib.crc32(content) != location.checksum:
            raise self._record_mismatch("has changed since the last scan")
        return decoder.decode(content)

    def _record_mismatch(self, reason: str) -> StorageError:
        """Schedule the file for a rescan, and return the error to raise."""
        self._store.mismatched_files.add(self._name)
        return StorageError(f"{format_path(self._path)} {reason}", _PUBLIC_CAUSE)
