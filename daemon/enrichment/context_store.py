"""A client's database of contexts, with their cluster matches and the samples drawn for them."""

import json
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opl.daemon.enrichment.jobs import ContextState
from opl.protocol.errors import DamagedDataError, UnavailableError
from opl.protocol.shards import compute_digest
from opl.trainers.core.model import Array
from opl.trainers.core.serialization import pack_arrays, unpack_arrays
from opl.trainers.data.database import (
    SqliteFile,
    append_checksum,
    is_corruption_error,
    verify_checksum,
)

_DATABASE_PATH = "enrichment/contexts.db"  # relative to the node's directory

# Append-only: a released script is never edited or removed. In `contexts`, `verdict` is the
# `ContextState`, and the rows that were created together have the same `look`.
_MIGRATIONS = (
    """
CREATE TABLE seen (key INTEGER PRIMARY KEY);
CREATE TABLE contexts (
    number INTEGER PRIMARY KEY AUTOINCREMENT, look INTEGER, verdict TEXT, counts TEXT, keys TEXT
);
CREATE TABLE directories (digest TEXT PRIMARY KEY, trunk TEXT, content BLOB);
CREATE TABLE matches (
    context INTEGER, directory TEXT, arrays BLOB, draw BLOB, PRIMARY KEY (context, directory)
);
""",
)

_MAX_CONTEXTS_BY_STATE: dict[ContextState, int] = {"waiting": 100, "plentiful": 16, "wanted": 200}
# Keys of removed samples are kept in case their files return. The limit stops the table from
# growing with data that is rotated for years.
_MAX_REMOVED_SAMPLE_KEYS = 50_000


@dataclass
class ContextRecord:
    """A group of the node's samples that arrived together."""

    number: int  # assigned by the database
    state: ContextState
    counts: dict[str, int]
    sample_keys: dict[str, list[int]]  # of the samples that represent it, by label


@dataclass(frozen=True)
class ContextMatch:
    """The match of one context against one cluster directory.

    `arrays` always has `weights`. A context that is selected for enrichment adds `wish`, the
    bytes of its `SampleRequest`, and unless that is empty also `labels` and `means`.
    """

    directory_digest: str
    arrays: dict[str, Array]
    draw: bytes = b""  # the server's reply, once there is one


class ContextStore(SqliteFile):
    """Changes last only after `commit`, except those of `delete_draws`.

    Methods raise `DamagedDataError` after setting a corrupt file aside, and `StorageError`, with
    the file unchanged, for any other failure of the database.
    """

    def __init__(self, node_path: Path) -> None:
        super().__init__(node_path / _DATABASE_PATH, len(_MIGRATIONS), *_MIGRATIONS)

    def commit(self) -> None:
        with self._translate_errors():
            self.connection.commit()

    def compute_unseen_mask(self, keys: Array) -> Array:
        """Return a mask of the `keys` that are in no context. Pass the keys of all samples."""
        with self._translate_errors():
            rows = self.connection.execute("SELECT key FROM seen")
            seen_keys = np.fromiter((key for (key,) in rows), np.int64)
        removed_keys = seen_keys[~np.isin(seen_keys, keys)]
        if len(removed_keys) > _MAX_REMOVED_SAMPLE_KEYS:
            self._execute_many("DELETE FROM seen WHERE key = ?", zip(removed_keys.tolist()))
        return ~np.isin(keys, seen_keys)

    def add_contexts(self, contexts: list[ContextRecord], keys: Array) -> None:
        """Add `contexts` as one batch with the samples `keys`, and drop the oldest contexts."""
        self._execute_many("INSERT OR IGNORE INTO seen VALUES (?)", zip(np.sort(keys).tolist()))
        self._execute_query("DELETE FROM contexts WHERE verdict = 'familiar'")
        [(batch_number,)] = self._execute_query("SELECT ifnull(max(look), 0) + 1 FROM contexts")
        for context in contexts:
            counts_json = json.dumps(context.counts)
            keys_json = json.dumps(context.sample_keys)
            self._execute_query(
                "INSERT INTO contexts VALUES (NULL, ?, ?, ?, ?)",
                (batch_number, context.state, counts_json, keys_json),
            )
        self._execute_many(
            "DELETE FROM contexts WHERE number IN (SELECT number FROM contexts"
            " WHERE verdict = ? ORDER BY number DESC LIMIT -1 OFFSET ?)",
            _MAX_CONTEXTS_BY_STATE.items(),
        )

    def select_latest_contexts(self) -> None:
        """Select the latest batch, and all unmatched scarce contexts, for enrichment."""
        self._execute_query(
            "UPDATE contexts SET verdict = 'wanted'"
            " WHERE verdict = 'waiting' OR look = (SELECT max(look) FROM contexts)"
        )

    def list_contexts(self) -> list[ContextRecord]:
        """Return all contexts, oldest first."""
        rows = self._execute_query("SELECT number, verdict, counts, keys FROM contexts ORDER BY 1")
        with self._translate_errors():
            return [
                ContextRecord(number, state, _parse_json(counts_json), _parse_json(keys_json))
                for number, state, counts_json, keys_json in rows
            ]

    def get_latest_directory_digest(self, trunk_digest: str) -> str:
        """Return "" if the trunk has no stored directory."""
        rows = self._execute_query(
            "SELECT digest FROM directories WHERE trunk = ? ORDER BY rowid DESC", (trunk_digest,)
        )
        return str(rows[0][0]) if rows else ""

    def read_directory(self, directory_digest: str) -> bytes:
        rows = self._execute_query(
            "SELECT content FROM directories WHERE digest = ?", (directory_digest,)
        )
        if not rows:  # `delete_draws` may run in another process between any two queries
            raise UnavailableError(
                f"cluster directory {directory_digest[:12]} was deleted while in use; try again"
            )
        with self._translate_errors():
            return verify_checksum(rows[0][0])

    def save_directory(self, trunk_digest: str, content: bytes) -> None:
        self._execute_query(
            "REPLACE INTO directories VALUES (?, ?, ?)",
            (compute_digest(content), trunk_digest, append_checksum(content)),
        )

    def prune_directories(self, trunk_digests: Collection[str]) -> None:
        """Keep only the latest directory of each of `trunk_digests`, and older ones with draws."""
        latest_digests = set(map(self.get_latest_directory_digest, trunk_digests))
        self._execute_query(
            "DELETE FROM matches WHERE context NOT IN (SELECT number FROM contexts)"
        )
        rows = self._execute_query("SELECT directory FROM matches WHERE draw NOT NULL")
        drawn_digests = {digest for (digest,) in rows}
        for digest, trunk_digest in self._execute_query("SELECT digest, trunk FROM directories"):
            has_needed_draws = trunk_digest in trunk_digests and digest in drawn_digests
            if digest not in latest_digests and not has_needed_draws:
                self._execute_query("DELETE FROM directories WHERE digest = ?", (digest,))
                self._execute_query("DELETE FROM matches WHERE directory = ?", (digest,))

    def get_match(self, context_number: int, directory_digest: str) -> ContextMatch | None:
        return self._find_match("context = ? AND digest = ?", (context_number, directory_digest))

    def get_match_with_draw(self, context_number: int, trunk_digest: str) -> ContextMatch | None:
        return self._find_match(
            "context = ? AND trunk = ? AND draw NOT NULL", (context_number, trunk_digest)
        )

    def save_match(self, context: ContextRecord, match: ContextMatch) -> None:
        """Store `match` without a draw, and update the state of `context`."""
        self._execute_query(
            "REPLACE INTO matches VALUES (?, ?, ?, NULL)",
            (context.number, match.directory_digest, append_checksum(pack_arrays(match.arrays))),
        )
        self._execute_query(
            "UPDATE contexts SET verdict = ? WHERE number = ?", (context.state, context.number)
        )

    def save_draw(self, context_number: int, directory_digest: str, draw: bytes) -> None:
        """Store `draw`, and delete the context's matches with the trunk's other directories."""
        self._execute_query(
            "DELETE FROM matches WHERE context = :context AND directory IN"
            " (SELECT other.digest FROM directories this JOIN directories other USING (trunk)"
            "  WHERE this.digest = :digest AND other.digest != :digest)",
            {"context": context_number, "digest": directory_digest},
        )
        self._execute_query(
            "UPDATE matches SET draw = ? WHERE context = ? AND directory = ?",
            (append_checksum(draw), context_number, directory_digest),
        )

    def delete_draws(self) -> int:
        """Delete all data from the server, and return the count of contexts selected for it.

        Corrupt files that were set aside are deleted too, because they may hold drawn samples.
        """
        context_count = 0
        if self.path.exists():
            with suppress(DamagedDataError):
                self._execute_query("DELETE FROM matches")
                self._execute_query("DELETE FROM directories")
                context_count = sum(context.state == "wanted" for context in self.list_contexts())
                # In any other state, the contexts would be enriched again.
                self._execute_query("UPDATE contexts SET verdict = 'plentiful'")
                self.commit()
        for path in self.path.parent.glob(f"{self.path.name}.damaged-*"):
            path.unlink(missing_ok=True)
        return context_count

    def _find_match(self, condition: str, parameters: Sequence[object]) -> ContextMatch | None:
        rows = self._execute_query(
            "SELECT digest, arrays, draw FROM matches JOIN directories ON directory = digest"
            f" WHERE {condition}",
            parameters,
        )
        if not rows:
            return None
        digest, arrays, draw = rows[0]
        with self._translate_errors():
            return ContextMatch(
                digest,
                unpack_arrays(verify_checksum(arrays)),
                verify_checksum(draw) if draw else b"",
            )

    def _execute_query(
        self, query: str, parameters: Sequence[object] | Mapping[str, object] = ()
    ) -> list[Any]:
        with self._translate_errors():
            return self.connection.execute(query, parameters).fetchall()

    def _execute_many(self, query: str, rows: Iterable[Sequence[object]]) -> None:
        with self._translate_errors():
            self.connection.executemany(query, rows)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Wrap only this file's queries, so that another database's error cannot discard it."""
        try:
            yield
        except (sqlite3.Error, UnicodeDecodeError) as error:
            if not is_corruption_error(error):
                raise self._create_storage_error(error) from error
            self.discard_corrupt_file()
            raise DamagedDataError(
                f"{self.path} is corrupt ({error!s:.200}) and was set aside; "
                "enrichment continues with an empty database"
            ) from error


def _parse_json(stored_value: Any) -> Any:
    """Parse a column that has no checksum, or raise the error of a corrupt database."""
    try:
        return json.loads(stored_value)
    except (TypeError, ValueError):
        raise sqlite3.DatabaseError(f"stored value {stored_value!r:.80} is not JSON") from None
