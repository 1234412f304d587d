"""The decisions that span a data set's files, which a scan keeps in the index and up to date.

They are the layout, the manifests' rows, the recordings of several files and the tables' policy.
When one changes, only the files that it affects are read again.
"""

import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache
from pathlib import Path

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.resumable import Resumable
from opl.trainers.data.cache import DecodedSampleCache
from opl.trainers.data.dataset_layout import DatasetLayout, infer_dataset_layout, iter_children
from opl.trainers.data.description import describe_dataset, describe_splits
from opl.trainers.data.file_roles import ManifestStore, RoleResolver
from opl.trainers.data.formats.base import SourceFile
from opl.trainers.data.index import SampleIndex
from opl.trainers.data.inventory import DataOptions, Inventory, SkippedFile
from opl.trainers.data.limits import MAX_SKIPPED_ENTRIES
from opl.trainers.data.manifests import get_file_key, has_manifest_name, iter_entries
from opl.trainers.data.paths import (
    COLLECTION_FORMATS,
    SAMPLE_FORMATS,
    format_path,
    get_suffix,
    is_added_sample_name,
)
from opl.trainers.data.source_files import (
    ROOT_NAME,
    FileEntry,
    join_path,
    remove_nested_names,
    walk_files,
)
from opl.trainers.data.split_names import parse_split_name
from opl.trainers.data.tables.conversion import TableOpener
from opl.trainers.data.tables.layout import TableLayout
from opl.trainers.data.tables.policy import TablePolicy, decide_policy
from opl.trainers.data.tables.workspace import Workspace

# Keys of the index's metadata.
_LAYOUT_KEY = "layout"
_POLICY_KEY = "policy"
_MODEL_RATE_KEY = "model rate"
_MANIFEST_STATES_KEY = "manifests"
_EMPTY_DIRECTORIES_KEY = "empty directories"

_RECORDINGS_SQL = "CREATE TABLE IF NOT EXISTS recordings (directory BLOB PRIMARY KEY, files TEXT)"
_BELOW_SQL = "{0} = :name OR {0} > :start AND {0} < :end"
_MIN_SETTLED_FILES = 10  # with fewer, any new file may change the layout
_MAX_SEPARATE_NAMES = 200  # with more, a full scan is quicker
_parse_table_layout = lru_cache(maxsize=256)(TableLayout.model_validate_json)


class DatasetStructure:
    """For one scan: call `prepare_scan`, read the files, then `finish_scan`."""

    def __init__(
        self, root: Path, options: DataOptions, index: SampleIndex, cache: DecodedSampleCache
    ) -> None:
        self._root = root
        self._options = options
        self._index = index
        self._cache = cache
        index.connection.execute(_RECORDINGS_SQL)
        self._manifest_store = ManifestStore(index.connection)
        layout_json = index.get_metadata(_LAYOUT_KEY)
        self._has_layout = bool(layout_json)
        layout = DatasetLayout.from_json(layout_json) if layout_json else DatasetLayout()
        self._resolver = RoleResolver(root, options, layout, self._manifest_store)
        self._policy = TablePolicy.model_validate_json(index.get_metadata(_POLICY_KEY) or "{}")
        self._stale_names: set[str] = set()
        self._checked_directories: set[str] = set()
        self._may_have_empty_directories = False
        self.problem = layout.problem  # why the data set as a whole cannot be read

    @property
    def data_rate_hz(self) -> float:
        """The rate of the series as a whole after `finish_scan`, or 0 if it is unknown."""
        return self._policy.data_rate_hz

    def set_model_rate(self, rate_hz: float) -> None:
        """Have the windows of a series last as long as the model's, in this scan and later ones."""
        if rate_hz != self._get_model_rate():
            self._index.set_metadata(_MODEL_RATE_KEY, repr(rate_hz))

    def _get_model_rate(self) -> float:
        return float(self._index.get_metadata(_MODEL_RATE_KEY) or 0)

    def prepare_scan(self, names: list[str]) -> Resumable[list[str]]:
        """Follow changes to `names`, and return them with the other files to read."""
        cache = self._cache
        with closing(Workspace(cache.workspace_directory, cache.get_available_bytes)) as workspace:
            opener = TableOpener(self._options, workspace)
            if not self._has_layout or any(map(self._may_change_layout, names)):
                yield from self._update_layout(opener)
            try:
                yield from self._update_manifests(opener)
            except InvalidInputError:  # a manifest has other columns now, or is gone
                yield from self._update_layout(opener)
                try:
                    yield from self._update_manifests(opener)
                except InvalidInputError as error:
                    self.problem = str(error)
        condition = f"directory = :parent OR {_BELOW_SQL.format('directory')}"
        query = f"SELECT directory FROM recordings WHERE {condition}"
        for name in names:
            parameters = _get_range(name) | {"parent": os.fsencode(name.rpartition("/")[0])}
            for (directory,) in self._index.connection.execute(query, parameters).fetchall():
                self._check_recordings(os.fsdecode(directory))
                yield 0.0
        self._may_have_empty_directories = not all((self._root / name).is_file() for name in names)
        return remove_nested_names({*names, *self._take_stale_names()})

    def create_source_file(self, entry: FileEntry, checkpoint: str = "") -> SourceFile:
        if entry.error:
            raise InvalidInputError(entry.error)
        role = self._resolver.get_role(entry.name)
        if self._resolver.may_be_sensor_file(entry.name):
            self._check_recordings(entry.name.rpartition("/")[0], except_name=entry.name)
        if role.is_unused or role.sensor_paths:
            checkpoint = ""
        path = self._root / entry.name
        return SourceFile(
            path, role, self._options, self._policy, entry.signature, self._cache, checkpoint
        )

    def finish_scan(self) -> list[str]:
        """Return the files to read again because of those read. Call until there are none."""
        index = self._index
        if self._may_have_empty_directories or index.get_metadata(_EMPTY_DIRECTORIES_KEY):
            directories = sorted(self._iter_empty_directories())
            index.set_metadata(
                _EMPTY_DIRECTORIES_KEY, json.dumps(directories) if directories else ""
            )
        if not self._stale_names and (
            index.connection.in_transaction or index.is_inventory_stale()
        ):
            tables = self._count_table_layouts()
            self._policy = decide_policy(
                [(_parse_table_layout(text), count) for text, count in tables.items()],
                self._get_model_rate(),
            )
            index.set_metadata(_POLICY_KEY, self._policy.model_dump_json())
            for layout_json in tables:
                if not self._policy.is_applied_in(_parse_table_layout(layout_json)):
                    query = "SELECT name FROM files WHERE layout != '' AND layout = ?"
                    for (name,) in index.connection.execute(query, (layout_json,)).fetchall():
                        self._mark_stale(os.fsdecode(name))
        return self._take_stale_names()

    def describe_inventory(self, inventory: Inventory) -> Inventory:
        """Return `inventory` with what was inferred, and with the empty label directories."""
        directories = json.loads(self._index.get_metadata(_EMPTY_DIRECTORIES_KEY) or "[]")
        empty_directories = tuple(
            SkippedFile(path=format_path(self._root / name), reason="directory holds no files")
            for name in directories
        )
        table_counts = Counter(self._count_table_layouts())
        tables = [_parse_table_layout(layout_json) for layout_json, _ in table_counts.most_common()]
        layout = self._resolver.layout
        fields = {
            "skipped": (inventory.skipped + empty_directories)[:MAX_SKIPPED_ENTRIES],
            "skipped_count": inventory.skipped_count + len(directories),
            "inferred": describe_dataset(layout, tables, inventory.schema_, self._options),
        }
        if inventory.problem and (splits := describe_splits(layout, tables, self._options)):
            fields["problem"] = f"{inventory.problem}. Splits: {splits}; data.split selects one"
        return inventory.model_copy(update=fields)

    def _count_table_layouts(self) -> dict[str, int]:
        query = (
            "SELECT layout, count(*) FROM files WHERE layout != '' AND layout LIKE '{\"dialect%'"
            " GROUP BY layout"
        )
        return dict(self._index.connection.execute(query))

    def _mark_stale(self, name: str) -> None:
        self._index.invalidate_file(name)
        self._stale_names.add(name)

    def _take_stale_names(self) -> list[str]:
        names = sorted(self._stale_names)
        self._stale_names.clear()
        return names if len(names) <= _MAX_SEPARATE_NAMES else [ROOT_NAME]

    def _has_indexed_file(self, name: str) -> bool:
        """Return whether the index has a file at or below `name`."""
        query = f"SELECT 1 FROM files WHERE {_BELOW_SQL.format('name')} LIMIT 1"
        return self._index.connection.execute(query, _get_range(name)).fetchone() is not None

    def _iter_indexed_names(self) -> Iterator[str]:
        rows = self._index.connection.execute("SELECT name FROM files").fetchall()
        return (os.fsdecode(name) for (name,) in rows)

    def _may_change_layout(self, name: str) -> bool:
        """Return whether a change to `name` justifies listing the data set's directories."""
        layout = self._resolver.layout
        file_name = name.rpartition("/")[2]
        if name == ROOT_NAME or self.problem or name in layout.rules or name in layout.named_splits:
            return True
        if is_added_sample_name(file_name):
            return False
        path = self._root / name
        if self._has_indexed_file(name) and path.is_file():
            return False
        directory, rule = layout.find_rule(name)
        query = f"SELECT count(*) FROM (SELECT 1 FROM files LIMIT {_MIN_SETTLED_FILES})"
        if self._index.connection.execute(query).fetchone()[0] < _MIN_SETTLED_FILES:
            return True
        if rule.source == "unlabelled" and not (
            layout.manifests or rule.split or self._has_tables()
        ):
            return True
        child, _, inner_name = name[len(directory) :].lstrip("/").partition("/")
        child_name = join_path(directory, child)
        if self._has_appeared_or_vanished(child_name):
            if _is_structural_name(child):
                return True
            if (self._root / child_name).is_file():
                is_table = get_suffix(child) in COLLECTION_FORMATS
                return is_table and (rule.source == "directories" or not self._has_tables())
            # Beside label directories, another directory is only another label.
            is_added = any(is_added_sample_name(name) for name, _ in iter_children(path))
            return (
                not is_added
                and (len(layout.rules) > 1 or rule.source != "directories")
                and (bool(inner_name) or not get_suffix(child))
            )
        grandchild = inner_name.partition("/")[0]
        return _is_structural_name(grandchild) and self._has_appeared_or_vanished(
            join_path(child_name, grandchild)
        )

    def _has_appeared_or_vanished(self, name: str) -> bool:
        return not (self._has_indexed_file(name) and (self._root / name).exists())

    def _has_tables(self) -> bool:
        query = "SELECT 1 FROM files WHERE layout != '' LIMIT 1"
        return self._index.connection.execute(query).fetchone() is not None

    def _update_layout(self, opener: TableOpener) -> Resumable[None]:
        old_resolver = self._resolver
        layout = yield from infer_dataset_layout(self._root, opener)
        self.problem = layout.problem
        self._has_layout = True
        self._index.set_metadata(_LAYOUT_KEY, layout.to_json())
        if layout != old_resolver.layout:
            self._resolver = RoleResolver(self._root, self._options, layout, self._manifest_store)
            for name in self._iter_indexed_names():
                if self._resolver.get_name_role(name) != old_resolver.get_name_role(name):
                    self._mark_stale(name)
                yield 0.0

    def _update_manifests(self, opener: TableOpener) -> Resumable[None]:
        """Load the manifests that changed, and mark the files whose rows did."""
        old_states = json.loads(self._index.get_metadata(_MANIFEST_STATES_KEY) or "{}")
        states = {}
        changed_keys = set()
        try:
            for manifest in self._resolver.layout.manifests:
                signatures = [entry.signature for entry in walk_files(self._root, manifest.name)]
                states[manifest.name] = json.dumps([signatures, manifest])
                if states[manifest.name] != old_states.get(manifest.name):
                    try:
                        entries = list(iter_entries(self._root, manifest, opener))
                    except (InvalidInputError, OSError) as error:
                        reason = error.strerror if isinstance(error, OSError) else error
                        path = format_path(self._root / manifest.name)
                        raise InvalidInputError(f"{path}: {reason}") from error
                    changed_keys |= self._manifest_store.replace_entries(manifest.name, entries)
                    yield 0.0
            for name in old_states.keys() - states.keys():
                changed_keys |= self._manifest_store.replace_entries(name, ())
            self._index.set_metadata(_MANIFEST_STATES_KEY, json.dumps(states))
        finally:
            for name in self._iter_indexed_names() if changed_keys else ():
                if get_file_key(name) in changed_keys:
                    self._mark_stale(name)

    def _check_recordings(self, directory: str, except_name: str | None = None) -> None:
        """Mark all files of each recording in `directory` of which any file has changed."""
        if directory in self._checked_directories:
            return
        self._checked_directories.add(directory)
        connection = self._index.connection
        key = os.fsencode(directory)
        row = connection.execute(
            "SELECT files FROM recordings WHERE directory = ?", (key,)
        ).fetchone()
        old_states = json.loads(row[0]) if row else []
        states = [
            {
                entry.name: entry.signature
                for file_name in files.values()
                for entry in walk_files(self._root, join_path(directory, file_name))
            }
            for files in self._resolver.get_recordings(directory)
        ]
        if states == old_states:
            return
        connection.execute("DELETE FROM recordings WHERE directory = ?", (key,))
        if states:
            connection.execute("INSERT INTO recordings VALUES (?, ?)", (key, json.dumps(states)))
        for state in set(map(json.dumps, states)) ^ set(map(json.dumps, old_states)):
            for name in json.loads(state):
                if name != except_name and self._has_indexed_file(name):
                    self._mark_stale(name)

    def _iter_empty_directories(self) -> Iterator[str]:
        for directory, rule in self._resolver.layout.rules.items():
            if rule.source == "directories" and self._options.includes_split(rule.split):
                for name, is_directory in iter_children(self._root / directory):
                    if is_directory and not self._has_indexed_file(join_path(directory, name)):
                        yield join_path(directory, name)


def _is_structural_name(name: str) -> bool:
    """Return whether a directory or a table of this name may be a split or a manifest."""
    is_sample = SAMPLE_FORMATS.get(get_suffix(name), "text") != "text"
    return not is_sample and bool(parse_split_name(name)[0] or has_manifest_name(name))


def _get_range(name: str) -> dict[str, bytes]:
    """Return the parameters of `_BELOW_SQL` for the paths at or below `name`."""
    path = os.fsencode(name)
    # "0" follows "/" in ASCII.
    start, end = (path + b"/", path + b"0") if name else (b"", b"\xff\xff")
    return {"name": path, "start": start, "end": end}
