"""A size-limited disk cache of decoded samples and their features. Losing it costs only time."""

import shutil
import sqlite3
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from opl.protocol.errors import StorageError
from opl.trainers.data.database import (
    SqliteCacheFile,
    append_checksum,
    is_corruption_error,
    verify_checksum,
)
from opl.trainers.data.feature_cache import FeatureCache

DECODER_VERSION = 1  # increment when a decoder's output changes
_SCHEMA_SQL = """
CREATE TABLE decoded (key INTEGER, recipe INTEGER, content BLOB);
CREATE UNIQUE INDEX decoded_by_key ON decoded (key, recipe);
"""
_PAGE_BYTES = 4096
_FEATURE_FRACTION = 0.25  # of the size limit


class DecodedSampleCache:
    """Decoded samples, and unpacked copies of archives that allow no random access.

    A full cache evicts only the samples of recipes that are not in use. Training visits samples
    in cycles, so further eviction would gain no hits and would wear the SD card.
    """

    def __init__(self, directory: Path, max_bytes: int) -> None:
        self._database = SqliteCacheFile(directory / "decoded.db", DECODER_VERSION, _SCHEMA_SQL)
        self._unpacked_directory = directory / "unpacked"
        self.workspace_directory = directory / "converting"  # for one table at a time
        self._max_bytes = max_bytes
        self._active_recipe_hashes: set[int] = set()  # in use by this process
        self._is_full = False
        self._is_suspended = False
        self._max_feature_bytes = int(max_bytes * _FEATURE_FRACTION)
        self.features = FeatureCache(directory / "features", self._max_feature_bytes)

    @contextmanager
    def suspend_writes(self) -> Iterator[None]:
        """Store no decoded samples, for a caller that stores their features instead."""
        self._is_suspended = True
        try:
            yield
        finally:
            self._is_suspended = False

    def get_samples(self, recipe_hash: int, keys: Iterable[int]) -> dict[int, bytes]:
        """Return the content of those of `keys` that are cached."""
        if recipe_hash not in self._active_recipe_hashes:
            self._active_recipe_hashes.add(recipe_hash)
            self._is_full = False
        samples = {}
        query = "SELECT content FROM decoded WHERE key = ? AND recipe = ?"
        with self._suppress_storage_errors():
            for key in keys:
                if row := self._database.connection.execute(query, (key, recipe_hash)).fetchone():
                    samples[key] = verify_checksum(row[0])
        return samples

    def put_samples(self, recipe_hash: int, samples: dict[int, bytes]) -> None:
        """Store `samples` by key, or none of them if the cache or the disk is full."""
        if self._is_full or self._is_suspended or not samples:
            return
        self._is_full = True  # unless space is confirmed below
        with self._suppress_storage_errors():
            try:
                self._insert_samples(recipe_hash, samples)
                self._is_full = False
            except sqlite3.OperationalError:
                self._is_full = self._evict_inactive_recipes() == 0

    def remove_samples(self, keys: Collection[int]) -> None:
        """Erase all that is derived from the samples `keys`, which no label has any more."""
        if keys:
            self.features.remove_samples(keys)
        if keys and self._database.path.exists():
            self._is_full = False
            with self._suppress_storage_errors(), self._get_write_connection() as connection:
                connection.executemany("DELETE FROM decoded WHERE key = ?", zip(keys))

    def list_keys(self, recipe_hash: int) -> list[int]:
        """Return the keys that are cached for `recipe_hash`, the least recently stored first."""
        query = "SELECT key FROM decoded WHERE recipe = ? ORDER BY rowid + 0"  # scans the index
        with self._suppress_storage_errors():
            return [key for (key,) in self._database.connection.execute(query, (recipe_hash,))]
        return []

    def retain_newest_samples(self, recipe_hash: int, sample_count: int) -> None:
        rows = [(key, recipe_hash) for key in self.list_keys(recipe_hash)[:-sample_count]]
        with self._suppress_storage_errors(), self._get_write_connection() as connection:
            connection.executemany("DELETE FROM decoded WHERE key = ? AND recipe = ?", rows)

    def get_available_bytes(self) -> int:
        """Return the size limit minus the size of the unpacked copies."""
        unpacked_bytes = sum(path.stat().st_size for path in self._unpacked_directory.glob("*"))
        return self._max_bytes - unpacked_bytes

    def get_unpacked_path(self, signature: int) -> Path:
        return self._unpacked_directory / str(signature)

    def retain_unpacked_files(self, signatures: Collection[int]) -> None:
        """Delete all other unpacked copies, and the decoded samples if they exceed the limit."""
        retained_paths = set(map(self.get_unpacked_path, signatures))
        for path in set(self._unpacked_directory.glob("*")) - retained_paths:
            path.unlink()
        database_path = self._database.path
        if database_path.exists() and database_path.stat().st_size > self._get_max_decoded_bytes():
            self._database.delete_file()

    def delete_files(self) -> None:
        self._database.delete_file()
        self.features.delete_files()
        shutil.rmtree(self._unpacked_directory, ignore_errors=True)

    def close(self) -> None:
        self._database.close()
        self.features.close()

    def _get_max_decoded_bytes(self) -> int:
        return self.get_available_bytes() - self._max_feature_bytes

    def _insert_samples(self, recipe_hash: int, samples: dict[int, bytes]) -> None:
        max_page_count = max(self._get_max_decoded_bytes() // _PAGE_BYTES, 1)
        rows = ((key, recipe_hash, append_checksum(content)) for key, content in samples.items())
        with self._get_write_connection() as connection:
            connection.execute(f"PRAGMA max_page_count = {max_page_count}")
            connection.executemany("REPLACE INTO decoded VALUES (?, ?, ?)", rows)

    def _evict_inactive_recipes(self) -> int:
        """Delete the samples of recipes that are not in use, and return their number."""
        active_hashes = ",".join(map(str, self._active_recipe_hashes))
        with self._get_write_connection() as connection:
            statement = f"DELETE FROM decoded WHERE recipe NOT IN ({active_hashes})"
            return connection.execute(statement).rowcount

    def _get_write_connection(self) -> sqlite3.Connection:
        self._database.connection.execute("PRAGMA synchronous = OFF")  # values carry checksums
        return self._database.connection

    @contextmanager
    def _suppress_storage_errors(self) -> Iterator[None]:
        """Keep a corrupt cache or a full disk from stopping the caller."""
        try:
            yield
        except (sqlite3.DatabaseError, UnicodeDecodeError, OSError, StorageError) as error:
            if is_corruption_error(error):
                self._is_full = False
                with suppress(StorageError):
                    self._database.discard_corrupt_file()
