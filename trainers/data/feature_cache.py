"""A size-limited disk cache of the features of fixed trunks, and of summaries of those features.

Each trunk has a database of features by sample key. A checkpoint is a summary with the keys of its
samples, from which the summary of any similar selection follows. Losing a file costs only time.
"""

import io
import json
import shutil
import sqlite3
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from opl.protocol.errors import StorageError
from opl.trainers.core.atomic_io import remove_temporary_files, write_atomically
from opl.trainers.core.model import Array
from opl.trainers.core.running_summary import RunningSummary, diff_keys, select_chunk_row_count
from opl.trainers.data.database import (
    SqliteCacheFile,
    append_checksum,
    is_corruption_error,
    verify_checksum,
)

_FORMAT_VERSION = 1
_SCHEMA_SQL = "CREATE TABLE features (key INTEGER PRIMARY KEY, content BLOB);"
_PAGE_BYTES = 4096
_KEY_BYTES = 8
_CHECKPOINT_FRACTION = 0.25  # of the size limit
_MAX_CHECKPOINTS = 6
_MAX_TRUNKS = 8
# Training replaces a trunk sooner than this. A trunk that was unused for as long may be evicted.
_MIN_TRUNK_LIFETIME_SECONDS = 300


@dataclass
class Checkpoint:
    """The summary of the samples `keys_by_label`, each sorted."""

    keys_by_label: Mapping[str, Array]
    summary: RunningSummary
    is_removable: bool = True  # whether the cache holds exactly the features that were summed


class FeatureCache:
    """The features and checkpoints of all trunks, in at most `max_bytes` below `directory`.

    A trunk's name is `FAMILY-WEIGHTS`. Trunks of one family differ only in their weights.
    """

    def __init__(self, directory: Path, max_bytes: int) -> None:
        self._directory = directory
        self._max_checkpoint_bytes = int(max_bytes * _CHECKPOINT_FRACTION)
        self._max_feature_bytes = max_bytes - self._max_checkpoint_bytes
        self._databases: dict[str, SqliteCacheFile] = {}
        # Changes whenever features are dropped, which a job must notice before it saves a summary.
        self.generation = 0

    def open_trunk(self, trunk_name: str, may_admit: bool) -> bool:
        """Record a use of the trunk, and return whether its features are cached.

        With `may_admit`, the first trunk of a family is admitted at once. Another one comes from
        training, and is admitted only when it has proved to be long-lived.
        """
        path = self._directory / f"{trunk_name}.db"
        with suppress(OSError):
            if path.exists() or (may_admit and self._admit_trunk(trunk_name)):
                path.touch()
                return True
        return False

    def get_features(self, trunk_name: str, keys: Iterable[int]) -> dict[int, Array]:
        """Return the features of those of `keys` that are cached."""
        features = {}
        query = f"SELECT key, content FROM features WHERE key IN ({','.join(map(str, keys))})"
        with self._suppress_storage_errors(trunk_name):
            for key, stored_value in self._get_database(trunk_name).connection.execute(query):
                content = verify_checksum(stored_value)
                if not content.startswith(_pack_key(key)):
                    raise sqlite3.DatabaseError(f"row {key} has the features of another key")
                features[key] = np.frombuffer(content, np.float32, offset=_KEY_BYTES)
        return features

    def put_features(self, trunk_name: str, features: Mapping[int, Array]) -> bool:
        """Store all of `features`, or return False if the cache or the disk is full."""
        rows = [
            (key, append_checksum(_pack_key(key) + values.astype(np.float32).tobytes()))
            for key, values in features.items()
        ]
        with self._suppress_storage_errors(trunk_name):
            try:
                self._insert_rows(trunk_name, rows)
            except sqlite3.OperationalError:
                if not self._evict_idle_trunks(trunk_name):
                    raise
                self._insert_rows(trunk_name, rows)
            return True
        return False

    def load_nearest_checkpoint(
        self, trunk_name: str, keys_by_label: Mapping[str, Array]
    ) -> Checkpoint | None:
        """Return the checkpoint that differs least from `keys_by_label`, if it saves any work."""
        nearest_path, min_distance = None, sum(map(len, keys_by_label.values()))
        for path in self._list_files(f"{trunk_name}.*.npz"):
            with _discard_unreadable_file(path):
                changes = diff_keys(_read_checkpoint_keys(path), keys_by_label)
                distance = sum(len(added) + len(removed) for _, added, removed in changes)
                if distance < min_distance:
                    nearest_path, min_distance = path, distance
        if nearest_path:
            with _discard_unreadable_file(nearest_path):
                nearest_path.touch()
                return _read_checkpoint(nearest_path)
        return None

    def save_checkpoint(self, trunk_name: str, name: str, checkpoint: Checkpoint) -> None:
        """Store `checkpoint` in place of the trunk's previous one called `name`."""
        if checkpoint.summary.scatter.nbytes > self._max_checkpoint_bytes:
            return
        with suppress(OSError):
            remove_temporary_files(self._directory)
            _write_checkpoint(self._directory / f"{trunk_name}.{name}.npz", checkpoint)
            total_bytes = 0
            for index, path in enumerate(self._list_files("*.npz")):
                total_bytes += path.stat().st_size
                if index >= _MAX_CHECKPOINTS or total_bytes > self._max_checkpoint_bytes:
                    path.unlink()

    def subtract_samples(
        self, trunk_name: str, checkpoint: Checkpoint, removed_keys: Mapping[str, Array]
    ) -> Iterator[bool]:
        """Subtract `removed_keys` from the checkpoint's summary, in chunks.

        Yield True after each. False ends the iteration, and means that the summary is unusable.
        """
        chunk_size = select_chunk_row_count(checkpoint.summary.width)
        for label, keys in removed_keys.items():
            for start in range(0, len(keys), chunk_size):
                chunk = keys[start : start + chunk_size].tolist()
                features = self.get_features(trunk_name, chunk)
                if not checkpoint.is_removable or features.keys() != set(chunk):
                    yield False
                    return
                checkpoint.summary.update_label(
                    label, np.stack([features[key] for key in chunk]), -1
                )
                yield True
        yield checkpoint.summary.is_accurate()

    def remove_samples(self, keys: Collection[int]) -> None:
        """Subtract the samples `keys` from every checkpoint, and erase their features."""
        self.generation += 1
        for path in self._list_files("*.npz"):
            with _discard_unreadable_file(path):
                self._remove_from_checkpoint(path, np.fromiter(keys, np.int64))
        for path in self._list_files("*.db"):
            with (
                self._suppress_storage_errors(path.stem),
                self._get_write_connection(path.stem) as connection,
            ):
                connection.executemany("DELETE FROM features WHERE key = ?", zip(keys))

    def delete_files(self) -> None:
        self.generation += 1
        self.close()
        shutil.rmtree(self._directory, ignore_errors=True)

    def close(self) -> None:
        while self._databases:
            self._databases.popitem()[1].close()

    def _admit_trunk(self, trunk_name: str) -> bool:
        if self._max_feature_bytes == 0:
            return False
        self._directory.mkdir(parents=True, exist_ok=True)
        if self._list_files(f"{trunk_name.partition('-')[0]}-*.db"):
            marker_path = self._directory / f"{trunk_name}.seen"
            if not marker_path.exists():
                marker_path.touch()
                for path in self._list_files("*.seen")[_MAX_TRUNKS:]:
                    path.unlink()
            if not _is_older_than_min_lifetime(marker_path):
                return False
        for path in self._list_files("*.db")[_MAX_TRUNKS - 1 :]:
            self._delete_trunk(path.stem)
        return True

    def _insert_rows(self, trunk_name: str, rows: list[tuple[int, bytes]]) -> None:
        other_paths = (path for path in self._list_files("*.db") if path.stem != trunk_name)
        max_bytes = self._max_feature_bytes - sum(path.stat().st_size for path in other_paths)
        with self._get_write_connection(trunk_name) as connection:
            connection.execute(f"PRAGMA max_page_count = {max(max_bytes // _PAGE_BYTES, 1)}")
            connection.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", rows)

    def _evict_idle_trunks(self, active_trunk_name: str) -> bool:
        idle_trunk_names = [
            path.stem
            for path in self._list_files("*.db")
            if path.stem != active_trunk_name and _is_older_than_min_lifetime(path)
        ]
        for trunk_name in idle_trunk_names:
            self._delete_trunk(trunk_name)
        return bool(idle_trunk_names)

    def _remove_from_checkpoint(self, path: Path, keys: Array) -> None:
        removed_keys, kept_keys = {}, {}
        for label, label_keys in _read_checkpoint_keys(path).items():
            is_removed = np.isin(label_keys, keys)
            if is_removed.any():
                removed_keys[label] = label_keys[is_removed]
            if not is_removed.all():
                kept_keys[label] = label_keys[~is_removed]
        if not removed_keys:
            return
        checkpoint = _read_checkpoint(path)
        path.unlink()
        if sum(map(len, removed_keys.values())) <= sum(map(len, kept_keys.values())) and all(
            self.subtract_samples(path.name.partition(".")[0], checkpoint, removed_keys)
        ):
            checkpoint.keys_by_label = kept_keys
            _write_checkpoint(path, checkpoint)

    def _delete_trunk(self, trunk_name: str) -> None:
        self.generation += 1
        for path in self._list_files(f"{trunk_name}.*.npz"):
            path.unlink(missing_ok=True)
        self._get_database(trunk_name).delete_file()
        del self._databases[trunk_name]

    def _list_files(self, pattern: str) -> list[Path]:
        """Return the files that match `pattern`, from the most recently used."""
        with suppress(OSError):
            return sorted(self._directory.glob(pattern), key=lambda path: -path.stat().st_mtime_ns)
        return []

    def _get_database(self, trunk_name: str) -> SqliteCacheFile:
        if trunk_name not in self._databases:
            path = self._directory / f"{trunk_name}.db"
            self._databases[trunk_name] = SqliteCacheFile(path, _FORMAT_VERSION, _SCHEMA_SQL)
        return self._databases[trunk_name]

    def _get_write_connection(self, trunk_name: str) -> sqlite3.Connection:
        connection = self._get_database(trunk_name).connection
        connection.execute("PRAGMA synchronous = OFF")  # values carry checksums
        connection.execute("PRAGMA secure_delete = ON")
        return connection

    @contextmanager
    def _suppress_storage_errors(self, trunk_name: str) -> Iterator[None]:
        """Keep a corrupt cache or a full disk from stopping the caller."""
        try:
            yield
        except (sqlite3.DatabaseError, UnicodeDecodeError, OSError, StorageError) as error:
            if is_corruption_error(error):
                with suppress(OSError):
                    self._delete_trunk(trunk_name)


def _pack_key(key: int) -> bytes:
    return key.to_bytes(_KEY_BYTES, "little", signed=True)


def _is_older_than_min_lifetime(path: Path) -> bool:
    return abs(time.time() - path.stat().st_mtime) > _MIN_TRUNK_LIFETIME_SECONDS


@contextmanager
def _discard_unreadable_file(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception:  # zipfile and numpy raise many types for a corrupt file
        with suppress(OSError):
            path.unlink()


def _write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    summary, keys_by_label = checkpoint.summary, checkpoint.keys_by_label
    summary.flush_rows()
    buffer = io.BytesIO()
    np.savez(
        buffer,
        counts=json.dumps({label: len(keys) for label, keys in keys_by_label.items()}).encode(),
        keys=np.concatenate(list(keys_by_label.values())),
        sums=[summary.sums[label] for label in keys_by_label],
        scatter=summary.scatter,
        accumulated_diagonal=summary.accumulated_diagonal,
        is_removable=checkpoint.is_removable,
    )
    write_atomically(path, buffer.getvalue(), sync=False)  # each array carries a checksum


def _read_checkpoint_keys(path: Path) -> dict[str, Array]:
    with path.open("rb") as file, np.load(file) as arrays:
        counts = json.loads(arrays["counts"].item())
        key_groups = np.split(arrays["keys"], np.cumsum(list(counts.values()))[:-1])
    return dict(zip(counts, key_groups, strict=True))


def _read_checkpoint(path: Path) -> Checkpoint:
    keys_by_label = _read_checkpoint_keys(path)
    with path.open("rb") as file, np.load(file) as arrays:
        summary = RunningSummary(
            arrays["scatter"],
            arrays["accumulated_diagonal"],
            counts={label: len(keys) for label, keys in keys_by_label.items()},
            sums=dict(zip(keys_by_label, arrays["sums"], strict=True)),
        )
        return Checkpoint(keys_by_label, summary, bool(arrays["is_removable"]))
