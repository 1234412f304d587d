"""The location of each sample in the data files. The index can be rebuilt from those files."""

import os
import sqlite3
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opl.protocol.base_models import FrozenModel
from opl.protocol.schema import DataSchema
from opl.trainers.core.model import Array
from opl.trainers.data.database import SqliteCacheFile, append_checksum, verify_checksum
from opl.trainers.data.formats.base import SampleRecord
from opl.trainers.data.growing_logs import LogChecksums
from opl.trainers.data.limits import MAX_SKIPPED_ENTRIES
from opl.trainers.data.source_files import FileEntry

_FORMAT_VERSION = 3  # increment when a table changes, or how a file is divided into samples
# `notes` holds metadata, `forms` the distinct file schemas, and `look` a sample's fingerprint.
# `stale` has the first changed position in each file, and `views` and `segments` belong to `views`.
_SCHEMA_SQL = """
CREATE TABLE notes (name TEXT PRIMARY KEY, value BLOB);
CREATE TABLE forms (id INTEGER PRIMARY KEY, schema TEXT UNIQUE, samples INTEGER DEFAULT 0);
CREATE TABLE files (
    id INTEGER PRIMARY KEY, name BLOB, signature INTEGER, form INTEGER, layout TEXT,
    samples INTEGER, skips INTEGER, waiting_since REAL, checkpoint BLOB, is_unverified INTEGER
);
CREATE INDEX files_by_name ON files (name);
CREATE INDEX files_by_form ON files (form);
CREATE INDEX files_with_skips ON files (name) WHERE skips > 0;
CREATE INDEX files_with_layout ON files (signature) WHERE layout != '';
CREATE INDEX unverified_files ON files (name) WHERE is_unverified;
CREATE TABLE file_labels (file INTEGER, label TEXT, PRIMARY KEY (file, label)) WITHOUT ROWID;
CREATE TABLE skips (file INTEGER, reason TEXT);
CREATE INDEX skips_by_file ON skips (file);
CREATE TABLE samples (
    name BLOB, file INTEGER, start INTEGER, length INTEGER, label TEXT, key INTEGER, look INTEGER,
    checksum INTEGER, PRIMARY KEY (label, name, start, file)
) WITHOUT ROWID;
CREATE INDEX samples_by_key ON samples (label, key);
CREATE TABLE stale (label TEXT, name BLOB, start INTEGER, PRIMARY KEY (label, name)) WITHOUT ROWID;
CREATE TABLE views (label TEXT PRIMARY KEY, summary BLOB);
CREATE TABLE segments (label TEXT, name BLOB, start INTEGER, members BLOB);
CREATE UNIQUE INDEX segments_by_position ON segments (label, name, start);
"""
# Fingerprints that differ in at most two bits are equal in one of three parts. A sample with no
# fingerprint has its key in that column.
_FINGERPRINT_MASKS = (0x3FFFFF, 0x1FFFFF << 22, -1 << 43)
_SCHEMA_SQL += "".join(
    f"CREATE INDEX samples_by_look{part} ON samples (label, look & {mask}) WHERE look != key;"
    for part, mask in enumerate(_FINGERPRINT_MASKS)
)
_FILE_SAMPLES_SQL = (
    "label IN (SELECT label FROM file_labels WHERE file = :file)"
    " AND name = :name AND start >= :start AND file = :file"
)
_STALE_INVENTORY_KEY = "unsettled"
# Values of `signature` that no file has, for a file to read from its start, and one to verify.
_INVALID_SIGNATURE = 0
_UNVERIFIED_SIGNATURE = 1
# The context of a new sample: neighbours on each side, samples with each part of its fingerprint,
# and random samples of its label, which show whether nearly all of the label looks alike.
_NEIGHBOUR_COUNT = 12
_SIMILAR_COUNT = 8
_RANDOM_COUNT = 48
_MAX_PROBED_KEYS = 200
_FILE_DTYPE = np.dtype([("signature", "i8"), ("id", "i8")])
_SAMPLE_DTYPE = np.dtype([("key", "i8"), ("fingerprint", "i8")])


class Position(NamedTuple):
    """Where a sample starts. Samples are in file order when their positions ascend."""

    name: bytes
    start: int


FIRST_POSITION = Position(b"", 0)


class SampleLocation(NamedTuple):
    """A sample's byte range, with what is needed to verify and decode it."""

    name: bytes  # of the file, relative to the data source
    signature: int  # of the file when it was indexed
    layout: str
    start: int
    length: int
    checksum: int


class SchemaUsage(NamedTuple):
    """A distinct file schema, and the number of samples in the files that have it."""

    schema_id: int
    schema: DataSchema
    sample_count: int


@dataclass
class FileSummary:
    """The outcome of scanning one file. An unreadable file has no `schema`."""

    schema: DataSchema | None = None
    layout: str = ""
    sample_count: int = 0
    skip_count: int = 0
    skip_reasons: list[str] = field(default_factory=list)  # the first `MAX_SKIPPED_ENTRIES`
    may_be_incomplete: bool = False  # the file ends in an error, as a partly written file does


class FileCheckpoint(FrozenModel):
    """From where the scan of a file resumes, if the file is only appended to."""

    offset: int
    state: str  # of the file's format
    summary: FileSummary  # of the items before `offset`
    checksums: LogChecksums


class SampleIndex(SqliteCacheFile):
    """The files and samples of a data source. Changes are committed by the caller."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory / "index.db", _FORMAT_VERSION, _SCHEMA_SQL)

    def get_metadata(self, name: str) -> str:
        """Return the value stored under `name`, or an empty string."""
        row = self.connection.execute("SELECT value FROM notes WHERE name = ?", (name,)).fetchone()
        return verify_checksum(row[0]).decode() if row else ""

    def set_metadata(self, name: str, value: str) -> None:
        """Store `value` under `name`. An unchanged value causes no write."""
        if self.get_metadata(name) != value:
            self.connection.execute(
                "REPLACE INTO notes VALUES (?, ?)", (name, append_checksum(value.encode()))
            )

    def mark_inventory_stale(self) -> None:
        """Record that the inventory is out of date, in case the process is killed."""
        self.set_metadata(_STALE_INVENTORY_KEY, "yes")

    def is_inventory_stale(self) -> bool:
        return bool(self.get_metadata(_STALE_INVENTORY_KEY))

    def mark_inventory_current(self) -> None:
        self.set_metadata(_STALE_INVENTORY_KEY, "")

    def get_files_under(self, name: str) -> Array:
        """Return the `signature` and `id` of each file at or below `name`, sorted by signature."""
        query = "SELECT signature, id FROM files"
        bounds = []
        if name:
            query += " WHERE name = ? OR name > ? AND name < ?"
            # "0" follows "/" in ASCII.
            bounds = [os.fsencode(name + suffix) for suffix in ("", "/", "0")]
        files = np.fromiter(self.connection.execute(query, bounds), _FILE_DTYPE)
        return files[np.argsort(files["signature"])]

    def get_next_file_id(self) -> int:
        query = "SELECT ifnull(max(id), 0) + 1 FROM files"
        return int(self.connection.execute(query).fetchone()[0])

    def add_samples(self, file_id: int, name: str, samples: list[SampleRecord]) -> None:
        """Add `samples` of the file `name`, or replace those at the same positions."""
        encoded_name = os.fsencode(name)
        rows = ((encoded_name, file_id, *sample) for sample in samples)
        self.connection.executemany("REPLACE INTO samples VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
        self.connection.executemany(
            "INSERT OR IGNORE INTO file_labels VALUES (?, ?)",
            {(file_id, sample.label) for sample in samples},
        )
        self._mark_stale(encoded_name, samples)

    def remove_samples(self, file_id: int, name: str, samples: Collection[SampleRecord]) -> None:
        """Remove those of `samples` that `add_samples` has not replaced."""
        encoded_name = os.fsencode(name)
        self.connection.executemany(
            "DELETE FROM samples WHERE name = ? AND file = ? AND start = ? AND length = ?"
            " AND label = ? AND key = ? AND look = ? AND checksum = ?",
            ((encoded_name, file_id, *sample) for sample in samples),
        )
        self._mark_stale(encoded_name, samples)

    def get_file_samples(self, file_id: int, name: str, start: int) -> list[SampleRecord]:
        """Return the samples of a file from the byte `start`."""
        rows = self.connection.execute(
            f"SELECT start, length, label, key, look, checksum FROM samples"
            f" WHERE {_FILE_SAMPLES_SQL}",
            {"file": file_id, "name": os.fsencode(name), "start": start},
        )
        return list(map(SampleRecord._make, rows))

    def _mark_stale(self, name: bytes, samples: Iterable[SampleRecord]) -> None:
        starts: dict[str, int] = {}
        for sample in samples:
            starts[sample.label] = min(sample.start, starts.get(sample.label, sample.start))
        self.connection.executemany(
            "INSERT INTO stale VALUES (?, ?, ?)"
            " ON CONFLICT (label, name) DO UPDATE SET start = min(start, excluded.start)",
            ((label, name, start) for label, start in starts.items()),
        )

    def add_file(
        self,
        file_id: int,
        entry: FileEntry,
        summary: FileSummary,
        checkpoint: FileCheckpoint | None = None,
    ) -> None:
        """Add or replace a file after all its samples, which become readable with this call."""
        self._remove_file_row(file_id)
        schema_id = None
        if summary.schema is not None:
            schema_id = self._add_schema_usage(summary.schema, summary.sample_count)
        self.connection.execute(
            "INSERT INTO files VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (
                file_id,
                os.fsencode(entry.name),
                entry.signature,
                schema_id,
                summary.layout,
                summary.sample_count,
                summary.skip_count,
                entry.modified_at if summary.may_be_incomplete else None,
                append_checksum(checkpoint.model_dump_json().encode()) if checkpoint else None,
                checkpoint is not None and not checkpoint.checksums.is_verified,
            ),
        )
        self.connection.executemany(
            "INSERT INTO skips VALUES (?, ?)",
            ((file_id, reason) for reason in summary.skip_reasons),
        )

    def _add_schema_usage(self, schema: DataSchema, sample_count: int) -> int:
        """Add `sample_count` to the total of `schema`, and return the schema's ID."""
        schema_json = schema.model_dump_json()
        self.connection.execute("INSERT OR IGNORE INTO forms (schema) VALUES (?)", (schema_json,))
        (schema_id,) = self.connection.execute(
            "SELECT id FROM forms WHERE schema = ?", (schema_json,)
        ).fetchone()
        self.connection.execute(
            "UPDATE forms SET samples = samples + ? WHERE id = ?", (sample_count, schema_id)
        )
        return int(schema_id)

    def remove_file(self, file_id: int, name: str | None = None) -> None:
        """Remove a file and its samples. `name` is needed if the file itself was not added."""
        encoded_name = os.fsencode(name or "")
        query = "SELECT name FROM files WHERE id = ?"
        if row := self.connection.execute(query, (file_id,)).fetchone():
            encoded_name = row[0]
        for statement in (
            "REPLACE INTO stale SELECT label, :name, 0 FROM file_labels WHERE file = :file",
            f"DELETE FROM samples WHERE {_FILE_SAMPLES_SQL}",
            "DELETE FROM file_labels WHERE file = :file",
        ):
            self.connection.execute(statement, {"file": file_id, "name": encoded_name, "start": 0})
        self._remove_file_row(file_id)

    def _remove_file_row(self, file_id: int) -> None:
        query = "SELECT samples, form FROM files WHERE id = ?"
        if row := self.connection.execute(query, (file_id,)).fetchone():
            self.connection.execute("UPDATE forms SET samples = samples - ? WHERE id = ?", row)
            self.connection.execute("DELETE FROM skips WHERE file = ?", (file_id,))
            self.connection.execute("DELETE FROM files WHERE id = ?", (file_id,))

    def invalidate_file(self, name: str) -> None:
        """Make the next scan read all of the file `name`, even if it seems to be unchanged."""
        self.connection.execute(
            "UPDATE files SET signature = ?, checkpoint = NULL, is_unverified = 0 WHERE name = ?",
            (_INVALID_SIGNATURE, os.fsencode(name)),
        )

    def find_checkpoint(self, name: str) -> tuple[int, FileCheckpoint] | None:
        """Return the ID and the checkpoint of the file `name`, if its scan can be resumed."""
        query = "SELECT id, checkpoint FROM files WHERE name = ?"
        rows = self.connection.execute(query, (os.fsencode(name),)).fetchall()
        if len(rows) != 1 or rows[0][1] is None:  # an interrupted scan may leave two versions
            return None
        return rows[0][0], FileCheckpoint.model_validate_json(verify_checksum(rows[0][1]))

    def get_unverified_files(self) -> list[str]:
        """Return the logs that were resumed without reading all of their earlier content."""
        rows = self.connection.execute("SELECT name FROM files WHERE is_unverified")
        return [os.fsdecode(name) for (name,) in rows]

    def expire_unverified_files(self) -> None:
        """Make the next scan treat each unverified log as changed, but keep its checkpoint."""
        for name in self.get_unverified_files():
            statement = "UPDATE files SET signature = ? WHERE name = ?"
            self.connection.execute(statement, (_UNVERIFIED_SIGNATURE, os.fsencode(name)))

    def get_collection_signatures(self) -> set[int]:
        """Return the signatures of the tables and archives."""
        query = "SELECT signature FROM files WHERE layout != ''"
        return {signature for (signature,) in self.connection.execute(query)}

    def get_incomplete_files(self) -> dict[str, float]:
        """Return the modification time of each file that may be partly written."""
        query = "SELECT name, waiting_since FROM files WHERE skips > 0 AND waiting_since NOT NULL"
        rows = self.connection.execute(query)
        return {os.fsdecode(name): modified_at for name, modified_at in rows}

    def mark_file_complete(self, name: str) -> None:
        query = "UPDATE files SET waiting_since = NULL WHERE name = ?"
        self.connection.execute(query, (os.fsencode(name),))

    def get_skipped_entries(self) -> tuple[int, list[tuple[str, str]]]:
        """Return the number of unreadable files and rows, and the first names and reasons."""
        (skip_count,) = self.connection.execute(
            "SELECT total(skips) FROM files WHERE skips > 0"
        ).fetchone()
        rows = self.connection.execute(
            "SELECT name, reason FROM files JOIN skips ON file = id WHERE skips > 0"
            " ORDER BY name, skips.rowid LIMIT ?",
            (MAX_SKIPPED_ENTRIES,),
        )
        return int(skip_count), [(os.fsdecode(name), reason) for name, reason in rows]

    def get_schema_usages(self) -> list[SchemaUsage]:
        """Return the file schemas in use, in descending order of sample count."""
        query = "SELECT id, schema, samples FROM forms WHERE samples ORDER BY samples DESC, schema"
        return [
            SchemaUsage(schema_id, DataSchema.model_validate_json(schema_json), sample_count)
            for schema_id, schema_json, sample_count in self.connection.execute(query)
        ]

    def iter_files_with_schema(self, schema_id: int) -> Iterator[str]:
        query = "SELECT name FROM files WHERE form = ? ORDER BY name"
        return (os.fsdecode(name) for (name,) in self.connection.execute(query, (schema_id,)))

    def find_sample_file(self) -> str | None:
        """Return the name of any file that holds a sample."""
        query = "SELECT name FROM files WHERE id = (SELECT file FROM samples LIMIT 1)"
        row = self.connection.execute(query).fetchone()
        return os.fsdecode(row[0]) if row else None

    def get_labels(self) -> list[str]:
        return [label for (label,) in self.connection.execute("SELECT DISTINCT label FROM samples")]

    def get_stale_labels(self) -> list[str]:
        """Return the labels whose views do not match their samples."""
        return [label for (label,) in self.connection.execute("SELECT DISTINCT label FROM stale")]

    def get_stale_positions(self, label: str, max_count: int) -> list[Position]:
        """Return, in file order, from where the samples of `label` have changed in each file."""
        query = "SELECT name, start FROM stale WHERE label = ? ORDER BY name LIMIT ?"
        return list(map(Position._make, self.connection.execute(query, (label, max_count))))

    def has_any_key(self, keys: list[int]) -> bool:
        """Return whether a stale label has a sample with one of the first `keys`."""
        query = "SELECT 1 FROM samples INDEXED BY samples_by_key WHERE label = ? AND key = ?"
        pairs = product(self.get_stale_labels(), keys[:_MAX_PROBED_KEYS])
        return any(self.connection.execute(query, pair).fetchone() for pair in pairs)

    def clear_stale_marks(self, label: str) -> None:
        self.connection.execute("DELETE FROM stale WHERE label = ?", (label,))

    def find_sample_location(self, label: str, key: int) -> SampleLocation | None:
        row = self.connection.execute(
            "SELECT files.name, signature, layout, start, length, checksum FROM samples"
            " INDEXED BY samples_by_key CROSS JOIN files ON id = file"
            " WHERE label = ? AND key = ? LIMIT 1",
            (label, key),
        ).fetchone()
        return SampleLocation(*row) if row else None


class LabelSamples:
    """Queries for the samples of `label`, except those in files with an excluded schema."""

    def __init__(
        self, index: SampleIndex, label: str, excluded_schema_ids: Collection[int]
    ) -> None:
        self.label = label
        self._index = index
        self._condition = "label = ?"
        if excluded_schema_ids:
            id_list = ",".join(map(str, excluded_schema_ids))
            self._condition += f" AND (SELECT form FROM files WHERE id = file) NOT IN ({id_list})"

    def iter_chunks(
        self, start: Position, end: Position | None, chunk_size: int
    ) -> Iterator[tuple[Position, Array]]:
        """Yield each sample's `key` and `fingerprint` in file order, in at least one chunk.

        Each chunk comes with the position of its first sample.
        """
        clause = "AND (name, start) >= (?, ?)" + (" AND (name, start) < (?, ?)" if end else "")
        cursor = self._select(f"{clause} ORDER BY name, start", *start, *(end or ()))
        while True:
            rows = cursor.fetchmany(chunk_size)
            yield Position(*rows[0][:2]) if rows else start, _to_sample_array(rows)
            if len(rows) < chunk_size:
                return

    def has_key(self, key: int) -> bool:
        return self._select("AND key = ? LIMIT 1", key, index_name="key").fetchone() is not None

    def find_positions(self, keys: Iterable[int]) -> set[Position]:
        """Return the position of each copy of each of `keys`."""
        cursors = (self._select("AND key = ?", key, index_name="key") for key in keys)
        return {Position(*row[:2]) for cursor in cursors for row in cursor}

    def get_smallest_keys(self, max_key: int, max_count: int) -> list[int]:
        """Return distinct keys up to `max_key`, which are a random subset, as keys are hashes."""
        query = (
            f"SELECT DISTINCT key FROM samples INDEXED BY samples_by_key WHERE {self._condition}"
            " AND key <= ? ORDER BY key LIMIT ?"
        )
        rows = self._index.connection.execute(query, (self.label, max_key, max_count))
        return [key for (key,) in rows]

    def find_context(self, samples: Array) -> Array:
        """Return `samples` and those that could be their near-duplicates, in file order."""
        if np.array_equal(samples["key"], samples["fingerprint"]):
            return samples
        rows = set(self._select("ORDER BY key LIMIT ?", _RANDOM_COUNT, index_name="key"))
        for key, fingerprint in samples.tolist():
            position = self._select("AND key = ? LIMIT 1", key, index_name="key").fetchone()[:2]
            for operator, order in ((">=", "ASC"), ("<", "DESC")):
                clause = f"AND (name, start) {operator} (?, ?) ORDER BY name {order}, start {order}"
                rows.update(self._select(f"{clause} LIMIT ?", *position, _NEIGHBOUR_COUNT))
            for part, mask in enumerate(_FINGERPRINT_MASKS):
                clause = f"AND look != key AND look & {mask} = ? LIMIT {_SIMILAR_COUNT}"
                rows.update(self._select(clause, fingerprint & mask, index_name=f"look{part}"))
        return _to_sample_array(sorted(rows))

    def _select(self, clause: str, *parameters: object, index_name: str = "") -> sqlite3.Cursor:
        """Query the `name`, `start`, `key` and fingerprint of samples."""
        table = f"samples INDEXED BY samples_by_{index_name}" if index_name else "samples"
        query = f"SELECT name, start, key, look FROM {table} WHERE {self._condition} {clause}"
        return self._index.connection.execute(query, (self.label, *parameters))


def _to_sample_array(rows: list[tuple[bytes, int, int, int]]) -> Array:
    return np.array([row[2:] for row in rows], _SAMPLE_DTYPE)
