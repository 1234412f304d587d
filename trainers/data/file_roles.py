"""Each file's label and split, which follow from its name and the data set's layout."""

import os
import re
import sqlite3
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from opl.protocol.errors import InvalidInputError
from opl.trainers.data.dataset_layout import DatasetLayout, DirectoryRule, iter_children
from opl.trainers.data.formats.base import FileRole
from opl.trainers.data.inventory import DataOptions, DatasetSplit
from opl.trainers.data.manifests import Manifest, ManifestEntry, get_file_key, score_reference
from opl.trainers.data.name_labels import get_name_label
from opl.trainers.data.paths import (
    COLLECTION_FORMATS,
    decode_label_directory,
    format_path,
    get_suffix,
    is_added_sample_name,
    is_data_suffix,
    is_documentation_name,
    validate_label,
)
from opl.trainers.data.sensor_files import find_recordings, is_sensor_file_name
from opl.trainers.data.sensor_names import is_logger_metadata, parse_sensor_name
from opl.trainers.data.source_files import join_path
from opl.trainers.data.split_names import remove_split_suffix

_UNUSED = FileRole(is_unused=True)
_SIDECAR_OWNER_SUFFIXES = ("", ".jpg", ".JPG", ".jpeg", ".png", ".wav", ".mp3", ".flac")
_MAX_RECORDING_FILES = 64
# Sensor Logger and phyphox append this to the name of a recording's directory.
_START_TIME_PATTERN = re.compile(r"(?<=.)[ _-]\d{4}-\d\d-\d\d[ _]\d\d-\d\d-\d\d$")
_SCHEMA_SQL = (
    "CREATE TABLE IF NOT EXISTS manifest_entries"
    " (manifest BLOB, key TEXT, path TEXT, label TEXT, split TEXT, error TEXT)",
    "CREATE INDEX IF NOT EXISTS manifest_entries_by_key ON manifest_entries (key)",
)


class ManifestStore:
    """The rows of a data set's manifests, by the file that they name."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        for statement in _SCHEMA_SQL:
            connection.execute(statement)

    def replace_entries(self, manifest_name: str, entries: Iterable[ManifestEntry]) -> set[str]:
        """Store `entries` as the manifest's rows, and return the keys of those that changed."""
        name = os.fsencode(manifest_name)
        query = (
            "SELECT key, path, label, split, error, rowid FROM manifest_entries WHERE manifest = ?"
        )
        row_ids = {hash(row[:-1]): row[-1] for row in self._connection.execute(query, (name,))}
        present_hashes = set()
        changed_keys = set()
        for entry in entries:
            if (entry_hash := hash(entry)) not in row_ids and entry_hash not in present_hashes:
                statement = "INSERT INTO manifest_entries VALUES (?, ?, ?, ?, ?, ?)"
                self._connection.execute(statement, (name, *entry))
                changed_keys.add(entry.key)
            present_hashes.add(entry_hash)
        for entry_hash in row_ids.keys() - present_hashes:
            condition = f"FROM manifest_entries WHERE rowid = {row_ids[entry_hash]}"
            changed_keys.update(self._connection.execute(f"SELECT key {condition}").fetchone())
            self._connection.execute(f"DELETE {condition}")
        return changed_keys

    def find_entries(self, key: str) -> list[tuple[str, ManifestEntry]]:
        """Return the entries with `key`, each with the name of its manifest."""
        query = "SELECT * FROM manifest_entries WHERE key = ?"
        rows = self._connection.execute(query, (key,))
        return [(os.fsdecode(name), ManifestEntry(*fields)) for name, *fields in rows]


class RoleResolver:
    """Finds the role of any file below `root`, at a cost that does not grow with the data set."""

    def __init__(
        self, root: Path, options: DataOptions, layout: DatasetLayout, store: ManifestStore
    ) -> None:
        self.layout = layout
        self._root = root
        self._options = options
        self._store = store
        self._manifests = {manifest.name: manifest for manifest in layout.manifests}
        self._labelling_manifests = [entry for entry in layout.manifests if entry.label_columns]
        self._recordings: dict[str, list[dict[str, str]]] = {}  # by directory
        self._is_small_directory: dict[str, bool] = {}
        self._recording_by_name: dict[str, dict[str, str]] = {}

    def get_role(self, name: str) -> FileRole:
        """Return the role of the file `name`. One file of a recording stands for all of them."""
        directory, _, file_name = name.rpartition("/")
        role = self.get_name_role(name)
        if get_suffix(name) == ".json" and self._is_sidecar(name):
            return _UNUSED
        if role.is_unused or not self.may_be_sensor_file(name):
            return role
        self.get_recordings(directory)
        if (files := self._recording_by_name.get(name)) is None:
            return role
        if file_name != min(files.values()):
            return _UNUSED
        paths = tuple((sensor, self._root / directory / files[sensor]) for sensor in sorted(files))
        return role._replace(sensor_paths=paths)

    def may_be_sensor_file(self, name: str) -> bool:
        """Return whether `name` may be part of a recording, without listing a large directory."""
        directory, _, file_name = name.rpartition("/")
        if not is_sensor_file_name(file_name):
            return False
        if directory not in self._is_small_directory:
            children = islice(iter_children(self._root / directory), _MAX_RECORDING_FILES + 1)
            self._is_small_directory[directory] = len(list(children)) <= _MAX_RECORDING_FILES
        return self._is_small_directory[directory] or bool(parse_sensor_name(file_name)[0])

    def get_recordings(self, directory: str) -> list[dict[str, str]]:
        """Return the recordings of several files in `directory`, which is listed once."""
        if directory not in self._recordings:
            is_inside_label = self.layout.find_label_directory(f"{directory}/") is not None
            recordings = find_recordings(self._root / directory, self._options, is_inside_label)
            self._recordings[directory] = recordings
            for files in recordings:
                for file_name in files.values():
                    self._recording_by_name[join_path(directory, file_name)] = files
        return self._recordings[directory]

    def _is_sidecar(self, name: str) -> bool:
        """Return whether the JSON file `name` describes an image or a sound of the same name."""
        stem = join_path(str(self._root), name)[: -len(".json")]
        return any(
            os.path.isfile(stem + suffix)  # noqa: PTH113 - a Path per test is slow
            for suffix in _SIDECAR_OWNER_SUFFIXES
        )

    def get_name_role(self, name: str) -> FileRole:
        """Return the role that `name` gives a file, apart from the files beside it."""
        try:
            return self._resolve_name(name)
        except InvalidInputError as error:
            return FileRole(split=self._find_split(name), error=str(error))

    def _resolve_name(self, name: str) -> FileRole:
        directory, _, file_name = name.rpartition("/")
        if directory and "/" not in directory and is_added_sample_name(file_name):
            return FileRole(decode_label_directory(directory))
        rule_directory, rule = self.layout.find_rule(name)
        label_directory = self.layout.find_label_directory(name)
        if name in self._manifests or self._is_description(name, label_directory):
            return _UNUSED
        split = self._find_split(name)
        entry = self._find_entry(name, split)
        split = (entry and entry.split) or split
        if entry and (entry.label or entry.error):
            return FileRole(entry.label, split, error=entry.error)
        if manifest := self._find_labelling_manifest(name, label_directory and split):
            if not is_data_suffix(get_suffix(name)):
                return FileRole(split=split)
            verb = "has no label" if entry else "is not listed"
            return FileRole(split=split, error=f"file {verb} in {format_path(manifest.name)}")
        if pattern := self._options.label_pattern:
            match = re.search(pattern, file_name)
            if not (match and match[match.re.groups and 1]):
                raise InvalidInputError(f"file name does not match data.label_pattern {pattern!r}")
            return FileRole(validate_label(match[match.re.groups and 1]), split)
        if label_directory is not None:
            if is_sensor_file_name(file_name):
                label_directory = _START_TIME_PATTERN.sub("", label_directory)
            return FileRole(decode_label_directory(label_directory), split)
        return self._apply_rule(rule, rule_directory, file_name)._replace(split=split)

    def _apply_rule(self, rule: DirectoryRule, directory: str, file_name: str) -> FileRole:
        if rule.source == "outside":
            raise InvalidInputError(
                "file is outside the split directories; move it into one, or set"
                ' data.layout = "directories" if they are all labels'
            )
        if rule.source == "own name":
            return FileRole(
                decode_label_directory(remove_split_suffix(directory.rpartition("/")[2]))
            )
        if rule.source in ("directories", "unlabelled"):
            return FileRole()
        is_table = get_suffix(file_name) in COLLECTION_FORMATS
        label = get_name_label(file_name, rule.source, is_table or get_suffix(file_name) == ".txt")
        if label is None:
            return FileRole()
        return FileRole(validate_label(label), is_label_guessed=self._options.layout is None)

    def _is_description(self, name: str, label_directory: str | None) -> bool:
        """Return whether the file `name` describes the data set or a recording."""
        directory, _, file_name = name.rpartition("/")
        if label_directory is None:
            return is_documentation_name(file_name)
        if COLLECTION_FORMATS.get(get_suffix(name)) != "table":
            return False
        own_directory = directory.rpartition("/")[2]
        # phyphox keeps a recording's device and times in `meta`.
        is_in_metadata = own_directory == "meta" != label_directory
        return is_in_metadata or is_logger_metadata(file_name.rpartition(".")[0])

    def _find_split(self, name: str) -> DatasetSplit | None:
        path = name
        while path and self.layout.named_splits:
            if split := self.layout.named_splits.get(path):
                return split
            path = path.rpartition("/")[0]
        return self.layout.find_rule(name)[1].split

    def _find_labelling_manifest(self, name: str, labelled_split: str | None) -> Manifest | None:
        """Return the manifest that must list the file `name`.

        `labelled_split` is its split if it is in a label's directory. A manifest of another split
        does not apply then, and none does if the split's own manifest agrees with the directories.
        """
        manifests = self._labelling_manifests
        if labelled_split:
            own_manifests = [own for own in self.layout.manifests if own.split == labelled_split]
            manifests = [
                manifest
                for manifest in manifests
                if manifest in own_manifests or not (own_manifests or manifest.split)
            ]
        for manifest in manifests:
            if not manifest.scope or name.startswith(f"{manifest.scope}/"):
                return manifest
        return None

    def _find_entry(self, name: str, split: DatasetSplit | None) -> ManifestEntry | None:
        """Return the manifests' entry for the file `name`, whose directory is in `split`."""
        if not self._manifests:
            return None
        entries_by_rank: dict[tuple[int, bool, bool], list[ManifestEntry]] = {}
        for manifest_name, entry in self._store.find_entries(get_file_key(name)):
            if (manifest := self._manifests.get(manifest_name)) is None:
                continue
            score = score_reference(entry.path, name, manifest.scope)
            # Files are often numbered from 1 in each split.
            is_other_split = split not in (None, "train", entry.split) and entry.split and not score
            if score >= 0 and not is_other_split:
                rank = (score, entry.split == split, bool(entry.label or entry.error))
                if len(self._manifests) == 1 and entry.split == manifest.split:
                    entry = entry._replace(split=None)  # one `test.csv` is the whole data set
                entries_by_rank.setdefault(rank, []).append(entry)
        if not entries_by_rank:
            return None
        # A file that is listed in several splits is not trained on.
        entries = sorted(
            entries_by_rank[max(entries_by_rank)],
            key=lambda entry: (entry.split in (None, "train"), entry.split or "", entry.error),
        )
        if len(labels := sorted({entry.label or "" for entry in entries})) > 1:
            error = f"manifest gives the file both labels {labels[0]!r} and {labels[1]!r}"
            return entries[0]._replace(label=None, error=error)
        return entries[0]
