"""The catalog of a node's data: scanning the files, the inventory, and selecting samples."""

import os
import sqlite3
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError

from opl.protocol.errors import DamagedDataError, InvalidInputError, StorageError
from opl.protocol.limits import MAX_LABELS, MEBIBYTE, MIN_SHARED_SAMPLES
from opl.trainers.core.model import Recipe
from opl.trainers.data.cache import DecodedSampleCache
from opl.trainers.data.database import is_corruption_error
from opl.trainers.data.dataset_structure import DatasetStructure
from opl.trainers.data.index import SampleIndex
from opl.trainers.data.inventory import DataOptions, Inventory
from opl.trainers.data.inventory_builder import (
    build_inventory,
    has_unreadable_data,
    refresh_views,
    select_schema,
)
from opl.trainers.data.ledger import PrivacyLedger
from opl.trainers.data.loader import SampleLoader, SampleStore
from opl.trainers.data.overrides import SampleOverrides
from opl.trainers.data.paths import format_path
from opl.trainers.data.scanner import FileScanner
from opl.trainers.data.sharing import SplitName
from opl.trainers.data.source_files import (
    ROOT_NAME,
    find_source_problem,
    is_empty_directory,
    iter_relative_names,
    remove_nested_names,
)
from opl.trainers.data.source_identity import SourceIdentity
from opl.trainers.data.transforms import DecodeTarget
from opl.trainers.data.views import format_version, load_view_summaries, select_sample_keys

_YIELD_INTERVAL_SECONDS = 0.02  # of work between two yields of a scan
_INCOMPLETE_FILE_SECONDS = 5  # an unreadable file that is younger may be partly written
_FILE_PROGRESS_FRACTION = 0.95  # of a scan's progress; the rest is for refreshing the views
_MAX_SCAN_PASSES = 4  # a file is read again if those after it change how all are read

# Keys of the index's metadata.
_INVENTORY_KEY = "inventory"
_INVENTORY_OPTIONS_KEY = "settings"
_INDEX_OPTIONS_KEY = "reading"
_OVERRIDE_REVISION_KEY = "overrides"
_MIN_SHARED_KEY = "min shared"

# A stored value does not parse, rows conflict, or another job closed the index during a scan.
_INCONSISTENT_INDEX_ERRORS = (ValidationError, sqlite3.IntegrityError, sqlite3.ProgrammingError)


class _DamagedIndexError(DamagedDataError):
    def __init__(self) -> None:
        super().__init__("the data index was damaged; the next scan rebuilds it")


class Catalog:
    """An index of the data at `options.path`, which is only read.

    The index, the privacy ledger and the cache are stored in `directory`.
    """

    def __init__(
        self, options: DataOptions, directory: Path, clock: Callable[[], float] = time.time
    ) -> None:
        self._options = options
        self._clock = clock
        self._root = Path(os.path.abspath(options.path or directory))  # noqa: PTH100 - keeps links
        self._index = SampleIndex(directory)
        self._ledger = PrivacyLedger(directory)
        self._overrides = SampleOverrides(directory)
        self._identity = SourceIdentity(self._root, directory)
        self._cache = DecodedSampleCache(directory, options.cache_mb * MEBIBYTE)
        self._store = SampleStore(self._root, self._index, self._cache, self._translate_errors)
        self._pending_names: set[str] = set()  # changes that no finished scan has covered
        self.model_rate_hz: float | None = None  # for later scans; None keeps the stored rate
        self.min_shared_samples: int | None = None  # likewise
        self._verifies_logs = False  # in the current scan
        self._is_full_scan = False
        # The stored inventory and the index are valid only for the options that produced them.
        self._inventory_options_json = options.model_copy(update={"path": None}).model_dump_json()
        self._index_options_json = options.model_dump_json(
            exclude={"path", "share", "view", "region"}
        )

    @property
    def options(self) -> DataOptions:
        return self._options

    def read_index_state(self) -> tuple[int, ...] | None:
        """Return a value that changes with the index, or None while a scan is writing it."""
        return self._index.read_file_state()

    @property
    def cache(self) -> DecodedSampleCache:
        return self._cache

    def scan_files(self, changed_paths: Collection[Path] | None = None) -> Iterator[float]:
        """Scan `changed_paths`, or all files if it is None, and yield progress from 0 to 1.

        Run one scan at a time. Other jobs may use the catalog between the yields. A scan of all
        files, or of none, also checks all the earlier content of the logs that have grown.
        """
        if self._options.path is None:
            return
        self._verifies_logs = not changed_paths
        self._is_full_scan = changed_paths is None
        if changed_paths is None:
            self._pending_names.add(ROOT_NAME)
        else:
            self._pending_names.update(iter_relative_names(self._root, changed_paths))
        progress = 0.0
        next_yield_time = time.monotonic() + _YIELD_INTERVAL_SECONDS
        for fraction in self._scan_or_rebuild():
            if time.monotonic() >= next_yield_time:
                progress = max(progress, fraction)
                yield progress
                next_yield_time = time.monotonic() + _YIELD_INTERVAL_SECONDS
        yield 1.0

    def inventory(self) -> Inventory:
        """Return the inventory of the last finished scan, by this process or another."""
        if self._options.path is None:
            return Inventory()
        with self._translate_errors():
            if self._index.get_metadata(_INVENTORY_OPTIONS_KEY) != self._inventory_options_json:
                return Inventory()
            return Inventory.model_validate_json(self._index.get_metadata(_INVENTORY_KEY))

    def get_label_versions(self, shared: bool) -> dict[str, str]:
        """Return a value for each label that changes exactly when its samples or their splits do.

        With `shared`, it covers only the shared samples, and the labels that have some.
        """
        inventory = self.inventory()
        if not (labels := inventory.shared if shared else inventory.labels):
            return {}
        with self._translate_errors():
            return {
                label: format_version(view.sharing.shared_digest if shared else view.split_digest)
                for label, view in load_view_summaries(self._index).items()
                if label in labels
            }

    def select_samples(
        self,
        recipe: Recipe,
        tokenizer: bytes,
        *,
        part: SplitName,
        shared: bool,
        labels: Collection[str] | None = None,
    ) -> SampleLoader:
        """Select the samples of `labels` in the split `part`, and only shared ones if `shared`.

        The `labels` of the result are those that have samples in the selection, sorted.
        """
        inventory = self.inventory()
        schema = inventory.schema_
        target = DecodeTarget(recipe, tokenizer, schema.columns if schema else ())
        if schema:
            target.validate_schema(schema)
        keys_by_label = {}
        with self._translate_errors():
            for label in inventory.shared if shared else inventory.labels:
                if labels is None or label in labels:
                    keys = select_sample_keys(self._index, label, part, shared)
                    if len(keys):
                        keys_by_label[label] = keys
        return SampleLoader(self._store, target, keys_by_label)

    def close(self) -> None:
        self._index.close()
        self._ledger.close()
        self._overrides.close()
        self._cache.close()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Raise database failures as `StorageError`, and discard the index if it is damaged."""
        try:
            yield
        except (sqlite3.DatabaseError, OSError, ValidationError, UnicodeDecodeError) as error:
            if not (isinstance(error, _INCONSISTENT_INDEX_ERRORS) or is_corruption_error(error)):
                raise StorageError(f"cannot use {self._index.path.parent}: {error}") from error
            self._index.discard_corrupt_file()
            raise _DamagedIndexError from error

    def _scan_or_rebuild(self) -> Iterator[float]:
        try:
            yield from self._run_scan()
        except _DamagedIndexError:
            yield from self._run_scan()

    def _run_scan(self) -> Iterator[float]:
        with self._translate_errors():
            try:
                if not (self._identity.has_record() or self._ledger.path.exists()):
                    self._identity.record_identity()  # a new node has no sample to lose
                if problem := self._find_source_problem():
                    self._commit_inventory(Inventory(problem=problem))
                    return
                self._prepare_index()
                self._apply_min_shared_samples()
                structure = DatasetStructure(self._root, self._options, self._index, self._cache)
                if self.model_rate_hz is not None:
                    structure.set_model_rate(self.model_rate_hz)
                names = yield from structure.prepare_scan(self._get_names_to_scan())
                if structure.problem:
                    self._index.mark_inventory_stale()
                    self._commit_inventory(Inventory(problem=structure.problem))
                    return
                for _ in range(_MAX_SCAN_PASSES):
                    yield from self._read_files(structure, names)
                    if not (names := structure.finish_scan()):
                        break
                self._finish_files()
                if self._index.is_inventory_stale() or not self.inventory().labels:
                    for fraction in self._refresh_inventory(structure):
                        yield _FILE_PROGRESS_FRACTION + (1 - _FILE_PROGRESS_FRACTION) * fraction
                self._pending_names.clear()
            finally:
                self._index.rollback()
                self._ledger.rollback()

    def _read_files(self, structure: DatasetStructure, names: list[str]) -> Iterator[float]:
        self._pending_names.update(names)
        scanner = FileScanner(
            self._root, structure, self._index, self._cache, self._overrides, self._verifies_logs
        )
        for position, name in enumerate(names):
            for fraction in scanner.update_index(name):
                yield _FILE_PROGRESS_FRACTION * (position + fraction) / len(names)

    def _find_source_problem(self) -> str:
        """Return an empty string if the source is usable, or its samples were all deleted."""
        problem = self._identity.describe_unmounted_directory() or find_source_problem(self._root)
        is_emptied = problem and is_empty_directory(self._root) and self._identity.matches_source()
        return "" if is_emptied else problem

    def _matches_index_options(self) -> bool:
        return self._index.get_metadata(_INDEX_OPTIONS_KEY) == self._index_options_json

    def _prepare_index(self) -> None:
        """Reset an unusable index, and invalidate the files that failed to match it on reading."""
        if self._is_full_scan and not self._index.check_integrity():
            self._index.discard_corrupt_file()
        if not self._matches_index_options():
            self._index.delete_file()
            self._cache.delete_files()
            self._index.set_metadata(_INDEX_OPTIONS_KEY, self._index_options_json)
        if self._verifies_logs:
            self._pending_names.update(self._index.get_unverified_files())
            self._index.expire_unverified_files()
        mismatched_files = self._store.mismatched_files
        applied_revision = int(self._index.get_metadata(_OVERRIDE_REVISION_KEY) or 0)
        for revision, name in self._overrides.list_changed_files(applied_revision):
            mismatched_files.add(name)
            self._index.set_metadata(_OVERRIDE_REVISION_KEY, str(revision))
        self._pending_names |= mismatched_files
        while mismatched_files:
            self._index.invalidate_file(mismatched_files.pop())

    def _apply_min_shared_samples(self) -> None:
        stored_count = int(self._index.get_metadata(_MIN_SHARED_KEY) or MIN_SHARED_SAMPLES)
        self._ledger.min_samples = self.min_shared_samples or stored_count
        if self._ledger.min_samples != stored_count:
            self._index.set_metadata(_MIN_SHARED_KEY, str(self._ledger.min_samples))
            self._index.mark_inventory_stale()

    def _get_names_to_scan(self) -> list[str]:
        if not self.inventory().labels:
            return [ROOT_NAME]
        return remove_nested_names({*self._pending_names, *self._index.get_incomplete_files()})

    def _finish_files(self) -> None:
        if not self._matches_index_options():
            raise _DamagedIndexError  # another job discarded the index between two yields
        for name, modified_at in self._index.get_incomplete_files().items():
            if abs(self._clock() - modified_at) > _INCOMPLETE_FILE_SECONDS:
                self._index.mark_file_complete(name)
        if self._index.connection.in_transaction:
            self._index.mark_inventory_stale()
            if self._is_full_scan:  # a smaller scan is cheaper to repeat than to commit twice
                self._index.connection.commit()

    def _refresh_inventory(self, structure: DatasetStructure) -> Iterator[float]:
        previous_inventory = self.inventory()
        self._cache.retain_unpacked_files(self._index.get_collection_signatures())
        try:
            usages = self._index.get_schema_usages()
            selection = select_schema(usages, self._options.kind, structure.data_rate_hz)
            self._validate_label_count(previous_inventory)
        except InvalidInputError as error:
            problem = f"cannot use {format_path(self._root)}: {error}"
            self._commit_inventory(Inventory(problem=problem))
            return
        yield from refresh_views(self._store, self._ledger, selection, self._options.share)
        self._index.mark_inventory_current()
        inventory = build_inventory(self._store, selection, previous_inventory)
        if view_json := self._options.model_dump_json(include={"view", "region"}).strip("{}"):
            # These settings change the features, so summaries must be computed again.
            versions = inventory.model_dump(include={"version", "shared_version"})
            inventory = inventory.model_copy(
                update={name: format_version((old, view_json)) for name, old in versions.items()}
            )
        if inventory.labels:
            self._identity.record_identity(self._index.find_sample_file() or ROOT_NAME)
        elif has_unreadable_data(self._store, inventory) or not self._identity.matches_source():
            inventory = inventory.model_copy(update={"version": "", "shared_version": ""})
        self._commit_inventory(structure.describe_inventory(inventory))

    def _validate_label_count(self, previous_inventory: Inventory) -> None:
        # Listing the labels reads the whole index, so check an upper bound first.
        if len(self._index.get_stale_labels()) + len(previous_inventory.labels) <= MAX_LABELS:
            return
        label_count = len(self._index.get_labels())
        if label_count > MAX_LABELS:
            raise InvalidInputError(
                f"the data must have at most {MAX_LABELS} labels, got {label_count}"
            )

    def _commit_inventory(self, inventory: Inventory) -> None:
        self._index.set_metadata(_INVENTORY_OPTIONS_KEY, self._inventory_options_json)
        self._index.set_metadata(_INVENTORY_KEY, inventory.model_dump_json())
        self._index.connection.commit()
