"""The privacy ledger: each sample's split, and the history of each label's shared view.

The ledger is durable, and survives a rebuild of the index. An update reads and writes only the
entries that it concerns. `sharing` decides what is offered.
"""

import sqlite3
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from opl.protocol.base_models import FrozenModel
from opl.protocol.limits import MIN_SHARED_SAMPLES
from opl.trainers.core.model import Array
from opl.trainers.data.database import (
    SqliteFile,
    append_checksum,
    is_corruption_error,
    verify_checksum,
)
from opl.trainers.data.hashing import hash_to_int64, sum_keys
from opl.trainers.data.split import HELD_OUT, TRAIN

NOT_OFFERED = 0  # a sample's state in a view is this, `TRAIN` or `HELD_OUT`
NEVER_TRAINED_CELL = 0

# Append-only: a released script is never edited or removed.
_MIGRATIONS = (
    "CREATE TABLE labels (label TEXT PRIMARY KEY, entries BLOB);",
    # A row of `format1_labels` is converted, and deleted, when its label is next updated.
    """
    ALTER TABLE labels RENAME TO format1_labels;
    CREATE TABLE labels (id INTEGER PRIMARY KEY, label TEXT UNIQUE, state BLOB);
    CREATE TABLE entries (
        label INTEGER, key INTEGER, split INTEGER, is_present INTEGER, offered INTEGER,
        was_offered INTEGER, cell INTEGER, PRIMARY KEY (label, key)
    ) WITHOUT ROWID;
    CREATE INDEX pending_entries ON entries (label) WHERE split * is_present != offered;
    CREATE TABLE cells (label INTEGER, id INTEGER, size INTEGER, PRIMARY KEY (label, id))
        WITHOUT ROWID;
    CREATE TABLE views (
        label INTEGER, number INTEGER, digest INTEGER, changes BLOB, PRIMARY KEY (label, number)
    );
    CREATE INDEX views_by_digest ON views (label, digest);
    """,
    # The labels that may have offered views which this file lacks, because it is from a backup.
    "CREATE TABLE unknown_views (label TEXT PRIMARY KEY, has_random_view INTEGER DEFAULT 0);",
)
_INSERT_UNKNOWN_VIEWS = "REPLACE INTO unknown_views (label)"
_ALL_LABELS = ""  # in `unknown_views`, until a scan has found the labels
_ENTRY_DTYPE = np.dtype(
    [
        ("key", "i8"),
        ("split", "u1"),
        ("is_present", "?"),
        ("offered", "u1"),  # the state in the latest view
        ("was_offered", "?"),  # in any view
        ("cell", "i8"),  # equal for samples that were training samples of the same views
    ]
)
# The stored layouts of a sample whose state a view changed, and of an entry of format 1.
_CHANGE_DTYPE = np.dtype([("key", "<i8"), ("previous_state", "u1"), ("is_first_offer", "?")])
_FORMAT1_DTYPE = np.dtype([("key", "<i8"), ("split", "u1"), ("block", "<i4")])
_SELECT_ENTRIES = "SELECT key, split, is_present, offered, was_offered, cell FROM entries"
_QUERY_KEYS = 900  # per statement; old versions of SQLite allow 999 parameters
_WRITE_CHUNK_ENTRIES = 5000


class LabelState(FrozenModel):
    """The totals of a label's entries."""

    revision: int = 0  # incremented by each change, so that an index can tell that it is behind
    present_count: int = 0
    held_out_count: int = 0  # of the present samples
    view_number: int = 0  # of the latest view
    view_size: int = 0
    view_digest: int = 0
    has_split_changed: bool = False  # for any sample that had been offered


def compute_view_digest(keys: Array, states: Array) -> int:
    """Return a hash of the `keys` and their `states`, which is additive modulo 2**64."""
    return sum_keys(np.concatenate([keys[states == TRAIN], keys[states == HELD_OUT].byteswap()]))


def get_available_states(entries: Array) -> Array:
    """Return the state of each of `entries` in a view of all present samples."""
    states: Array = entries["split"] * entries["is_present"]
    return states


class PrivacyLedger(SqliteFile):
    """The ledger of all labels. Changes are committed by the caller."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory / "ledger.db", len(_MIGRATIONS), *_MIGRATIONS)
        self.min_samples = MIN_SHARED_SAMPLES  # in a view, and in the difference of two views

    def discard_corrupt_file(self) -> None:
        """Set the file aside. Its replacement knows that views have been offered."""
        super().discard_corrupt_file()
        self.mark_views_unknown()
        self.close()

    @contextmanager
    def discard_on_corruption(self) -> Iterator[sqlite3.Connection]:
        try:
            yield self.connection
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            if is_corruption_error(error):
                self.discard_corrupt_file()
            raise

    def continues_ledger(self, earlier: "PrivacyLedger") -> bool:
        """Return whether this ledger is intact, and has every view of `earlier`."""
        query = "SELECT labels.label, number, digest FROM views JOIN labels ON id = views.label"
        if not self.check_integrity():
            return False
        views = set(self.connection.execute(query))
        if not views.issuperset(earlier.connection.execute(query)):
            return False
        labels = {label for label, _, _ in views}
        query = "SELECT label FROM format1_labels"
        labels.update(label for (label,) in self.connection.execute(query))
        return all(label in labels for (label,) in earlier.connection.execute(query))

    def mark_views_unknown(self) -> None:
        """Record that any label may have offered views since the last one here, and commit."""
        with self.connection:
            self.connection.execute(f"{_INSERT_UNKNOWN_VIEWS} VALUES (?)", (_ALL_LABELS,))

    def resolve_unknown_views(self, present_labels: Collection[str]) -> None:
        """Limit `mark_views_unknown` to the ledger's labels and the first scan's."""
        with self.discard_on_corruption() as connection:
            query = "SELECT 1 FROM unknown_views WHERE label = ?"
            if present_labels and connection.execute(query, (_ALL_LABELS,)).fetchone():
                connection.execute("DELETE FROM unknown_views")
                for table in ("labels", "format1_labels"):
                    connection.execute(f"{_INSERT_UNKNOWN_VIEWS} SELECT label FROM {table}")
                connection.executemany(f"{_INSERT_UNKNOWN_VIEWS} VALUES (?)", zip(present_labels))


class LabelLedger:
    """The ledger of one label. Load entries, change them in `entries`, then `save_entries`.

    `entries` is sorted by key, so each load invalidates earlier row indices.
    """

    def __init__(self, ledger: PrivacyLedger, label: str) -> None:
        self.min_samples = ledger.min_samples
        self._ledger = ledger
        self._label = label
        rows = self._execute("SELECT id, state FROM labels WHERE label = ?", label)
        self._state = LabelState()
        if rows:
            self._id = rows[0][0]
            with ledger.discard_on_corruption():
                self._state = LabelState.model_validate_json(verify_checksum(rows[0][1]))
        else:
            self._id = self._execute("SELECT ifnull(max(id), 0) + 1 FROM labels")[0][0]
        self._is_fully_loaded = not rows
        self._view_number = self._state.view_number
        self.entries: Array = np.zeros(0, _ENTRY_DTYPE)
        self._stored_entries = self.entries.copy()

    @property
    def revision(self) -> int:
        return self._state.revision

    def compute_state(self) -> LabelState:
        """Return the totals, including the changes that are not saved."""
        state, new, old = self._state, self.entries, self._stored_entries
        new_totals, old_totals = _compute_totals(new), _compute_totals(old)
        totals = {
            name: (getattr(state, name) + new_totals[name] - old_totals[name]) % 2**64
            for name in new_totals
        }
        has_split_changed = bool(np.any(old["was_offered"] & (old["split"] != new["split"])))
        return LabelState(
            **totals,
            revision=state.revision,
            view_number=self._view_number,
            has_split_changed=state.has_split_changed or has_split_changed,
        )

    def load_entries(self, keys: Array) -> Array:
        """Return the row of each of `keys` in `entries`. An unknown key gets an absent entry."""
        missing_keys = np.unique(keys[find_rows(self.entries["key"], keys) < 0])
        if len(missing_keys):
            loaded = np.zeros(len(missing_keys), _ENTRY_DTYPE)
            loaded["key"] = missing_keys
            for start in range(0, 0 if self._is_fully_loaded else len(loaded), _QUERY_KEYS):
                chunk = missing_keys[start : start + _QUERY_KEYS].tolist()
                found = self._query_entries(f"AND key IN ({','.join('?' * len(chunk))})", *chunk)
                loaded[np.searchsorted(missing_keys, found["key"])] = found
            self._merge_entries(loaded)
        return np.searchsorted(self.entries["key"], keys)

    def load_all_entries(self) -> None:
        """Load every entry, and verify them against the label's totals."""
        if not self._is_fully_loaded:
            entries = self._query_entries("")
            with self._ledger.discard_on_corruption():
                for name, total in _compute_totals(entries).items():
                    if total != getattr(self._state, name):
                        raise sqlite3.DatabaseError(f"the ledger's entries do not match its {name}")
            self._merge_entries(entries)
            self._is_fully_loaded = True

    def load_pending_entries(self) -> None:
        """Load each entry whose state in the latest view is not its available state."""
        if not self._is_fully_loaded:
            condition = "AND split * is_present != offered"
            self._merge_entries(self._query_entries(condition, index_name="pending_entries"))

    def load_training_entries(self, first_key: int, count: int) -> None:
        """Load up to `count` present training entries, in cyclic key order from `first_key`."""
        for operator in (">=", "<"):
            condition = f"AND key {operator} ? AND split = {TRAIN} AND is_present LIMIT ?"
            entries = self._query_entries(condition, first_key, count)
            self._merge_entries(entries)
            count -= len(entries)

    def get_cell_size(self, cell: int) -> int:
        rows = self._execute("SELECT size FROM cells WHERE label = ? AND id = ?", self._id, cell)
        return rows[0][0] if rows else 0

    def has_unknown_views(self) -> bool:
        return bool(self._execute("SELECT 1 FROM unknown_views WHERE label = ?", self._label))

    def record_random_view(self, withheld_keys: Collection[int]) -> None:
        """Call before adding a view that lacks `withheld_keys`, which then never count as new."""
        is_withheld = np.isin(self.entries["key"], list(withheld_keys))
        self._divide_cells(is_withheld & (self.entries["cell"] == NEVER_TRAINED_CELL))
        self.entries["was_offered"] |= is_withheld
        self._execute("UPDATE unknown_views SET has_random_view = 1 WHERE label = ?", self._label)

    def clear_unknown_views(self) -> None:
        """Call for ten new samples. Those that follow a random view are in no unknown one."""
        self._execute("DELETE FROM unknown_views WHERE label = ? AND has_random_view", self._label)

    def has_view(self, digest: int) -> bool:
        query = "SELECT 1 FROM views WHERE label = ? AND digest = ? LIMIT 1"
        return bool(self._execute(query, self._id, _to_signed(digest)))

    def iter_view_changes(self) -> Iterator[Array]:
        """Yield what each view changed, from the latest to the second."""
        query = "SELECT changes FROM views WHERE label = ? AND number = ?"
        for number in range(self._view_number, 1, -1):
            rows = self._execute(query, self._id, number)
            with self._ledger.discard_on_corruption():
                content = verify_checksum(rows[0][0] if rows else None)
            yield np.frombuffer(content, _CHANGE_DTYPE)

    def add_view(self, states: Array) -> None:
        """Record a view with `states` for `entries`, and the latest view's for all others."""
        entries = self.entries
        self._view_number += 1
        is_changed = states != entries["offered"]
        is_changed &= self._view_number > 1  # the view before the first is empty
        changes = np.zeros(np.count_nonzero(is_changed), _CHANGE_DTYPE)
        changes["key"] = entries["key"][is_changed]
        changes["previous_state"] = entries["offered"][is_changed]
        changes["is_first_offer"] = ~entries["was_offered"][is_changed]
        self._divide_cells((states == TRAIN) != (entries["offered"] == TRAIN))
        entries["offered"] = states
        entries["was_offered"] |= states != NOT_OFFERED
        self._execute(
            "INSERT INTO views VALUES (?, ?, ?, ?)",
            self._id,
            self._view_number,
            _to_signed(self.compute_state().view_digest),
            append_checksum(changes.tobytes()),
        )

    def get_changed_entries(self) -> Array:
        changed_entries: Array = self.entries[self.entries != self._stored_entries]
        return changed_entries

    def save_entries(self) -> Iterator[None]:
        """Write the changed entries and the totals, and yield between chunks."""
        changed_entries = self.get_changed_entries()
        if not len(changed_entries):
            return
        for start in range(0, len(changed_entries), _WRITE_CHUNK_ENTRIES):
            statement = f"REPLACE INTO entries VALUES ({self._id}, ?, ?, ?, ?, ?, ?)"
            self._execute_many(
                statement, changed_entries[start : start + _WRITE_CHUNK_ENTRIES].tolist()
            )
            yield
        self._state = self.compute_state().model_copy(update={"revision": self.revision + 1})
        self._stored_entries = self.entries.copy()
        content = append_checksum(self._state.model_dump_json().encode())
        self._execute("REPLACE INTO labels VALUES (?, ?, ?)", self._id, self._label, content)

    def convert_format1_entries(self, present_keys: Array) -> None:
        """Load what format 1 stored of the label, which shared only whole blocks of samples.

        Each block becomes a cell. The views are all blocks, then those with no absent sample.
        """
        rows = self._execute("SELECT entries FROM format1_labels WHERE label = ?", self._label)
        if not rows:
            return
        with self._ledger.discard_on_corruption():
            stored = np.frombuffer(verify_checksum(rows[0][0]), _FORMAT1_DTYPE)
        self._execute("DELETE FROM format1_labels WHERE label = ?", self._label)
        self.load_entries(stored["key"])  # both are sorted by key
        entries, blocks = self.entries, stored["block"]  # 0: never shared; -1: no longer shared
        entries["split"] = stored["split"]
        entries["is_present"] = np.isin(stored["key"], present_keys)
        is_complete = (blocks > 0) & ~np.isin(blocks, blocks[~entries["is_present"]])
        for is_offered in (blocks > 0, is_complete):
            states = entries["split"] * is_offered
            if np.any(states != entries["offered"]):
                self.add_view(states)
        entries["was_offered"] = blocks != 0
        entries["cell"] = np.where(entries["split"] == TRAIN, blocks, NEVER_TRAINED_CELL)
        self._execute("DELETE FROM cells WHERE label = ?", self._id)
        cells, sizes = np.unique(entries["cell"], return_counts=True)
        self._add_cell_sizes(cells, sizes)

    def _divide_cells(self, is_moved: Array) -> None:
        """Move the entries in the mask `is_moved` to one new cell for each of their cells."""
        cells, rows, sizes = np.unique(
            self.entries["cell"][is_moved], return_inverse=True, return_counts=True
        )
        new_cells = np.array(
            [hash_to_int64(b"%d %d" % (cell, self._view_number)) for cell in cells], np.int64
        )
        self.entries["cell"][is_moved] = new_cells[rows]
        self._add_cell_sizes(np.concatenate([cells, new_cells]), np.concatenate([-sizes, sizes]))

    def _add_cell_sizes(self, cells: Array, increments: Array) -> None:
        is_stored = cells != NEVER_TRAINED_CELL
        self._execute_many(
            f"INSERT INTO cells VALUES ({self._id}, ?, ?)"
            " ON CONFLICT (label, id) DO UPDATE SET size = size + excluded.size",
            zip(cells[is_stored].tolist(), increments[is_stored].tolist(), strict=True),
        )
        statement = f"DELETE FROM cells WHERE label = {self._id} AND id = ? AND size = 0"
        self._execute_many(statement, zip(cells.tolist()))

    def _merge_entries(self, loaded: Array) -> None:
        loaded = loaded[find_rows(self.entries["key"], loaded["key"]) < 0]
        loaded = loaded[np.argsort(loaded["key"])]
        rows = np.searchsorted(self.entries["key"], loaded["key"])
        self.entries = np.insert(self.entries, rows, loaded)
        self._stored_entries = np.insert(self._stored_entries, rows, loaded)

    def _query_entries(self, condition: str, *parameters: int, index_name: str = "") -> Array:
        index_clause = f"INDEXED BY {index_name}" if index_name else ""
        query = f"{_SELECT_ENTRIES} {index_clause} WHERE label = ? {condition}"
        with self._ledger.discard_on_corruption() as connection:
            return np.fromiter(connection.execute(query, (self._id, *parameters)), _ENTRY_DTYPE)

    def _execute(self, statement: str, *parameters: object) -> list[tuple[int, ...]]:
        with self._ledger.discard_on_corruption() as connection:
            return connection.execute(statement, parameters).fetchall()

    def _execute_many(self, statement: str, rows: Iterable[tuple[int, ...]]) -> None:
        with self._ledger.discard_on_corruption() as connection:
            connection.executemany(statement, rows)


def find_rows(sorted_keys: Array, keys: Array) -> Array:
    """Return the index of each of `keys` in `sorted_keys`, or -1 if it is absent."""
    if not len(sorted_keys):
        return np.full(len(keys), -1)
    rows = np.searchsorted(sorted_keys, keys).clip(max=len(sorted_keys) - 1)
    return np.where(sorted_keys[rows] == keys, rows, -1)


def _compute_totals(entries: Array) -> dict[str, int]:
    return {
        "present_count": int(np.count_nonzero(entries["is_present"])),
        "held_out_count": int(np.count_nonzero(get_available_states(entries) == HELD_OUT)),
        "view_size": int(np.count_nonzero(entries["offered"])),
        "view_digest": compute_view_digest(entries["key"], entries["offered"]),
    }


def _to_signed(digest: int) -> int:
    return digest - 2**63
