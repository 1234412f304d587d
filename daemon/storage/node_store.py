"""What a node has learned: model versions, summaries, checkpoints, small state and history.

Each change is one transaction, which refers only to blobs that are already on the medium. Data is
deleted only by the retention rule, or when it is confirmed to be damaged.
"""

import json
import logging
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple, TypeVar, get_args

from pydantic import TypeAdapter

from opl.daemon.api_types import Event
from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.settings import StorageSettings
from opl.daemon.runtime.accuracy_text import describe_mean_accuracies
from opl.daemon.runtime.text import format_count
from opl.daemon.storage.blob_store import BlobDamagedError, BlobPin, BlobStore
from opl.daemon.storage.contributors import ContributorRecord, ContributorStore
from opl.daemon.storage.database import DatabaseDamagedError, NodeDatabase
from opl.daemon.storage.measurements import MeasurementStore
from opl.daemon.storage.retention import select_retained_data
from opl.protocol.errors import InvalidInputError, OplError, StorageError, format_error
from opl.protocol.limits import MEBIBYTE
from opl.protocol.messages import NODE_ID_PATTERN
from opl.protocol.relay import DataAnnouncement
from opl.protocol.shards import compute_digest
from opl.protocol.text import format_list
from opl.trainers.core.accuracy import LabelAccuracy
from opl.trainers.core.atomic_io import remove_temporary_files
from opl.trainers.core.model import Model
from opl.trainers.core.state_key import StateKey
from opl.trainers.core.summary import Summary
from opl.trainers.strategies.interface import (
    CheckpointSlot,
    Promotion,
    SpilledSummary,
    StoredModel,
    SummarySource,
)
from opl.trainers.strategies.relay import decode_summary

_logger = logging.getLogger("opl")

_ValueT = TypeVar("_ValueT")

# The serial number of the board on which the node's key was made.
BOARD_SERIAL_KEY = StateKey("board", str, "")
# The wall time of each login, by the hash of its cookie, oldest first.
DASHBOARD_LOGINS_KEY = StateKey("dashboard_logins", dict[str, float], {})
# The version that a rollback holds, or 0.
_HELD_VERSION_KEY = StateKey("held", int, 0)
# The settings that the initial model was made for, and its `StoredModel` as JSON.
_INITIAL_MODEL_KEY = StateKey("initial", tuple[str, str], ("", ""))
# The data for which the initial model was last found right, from `describe_model_inputs`.
_INITIAL_INPUTS_KEY = StateKey("initial_inputs", str, "")
# The fields of a `_CheckpointDigests`, separated by spaces.
_CHECKPOINT_KEYS = {slot: StateKey(slot, str, "") for slot in get_args(CheckpointSlot)}

_STORED_MODEL_ADAPTER = TypeAdapter(StoredModel)
_SUMMARY_SOURCE_ADAPTER = TypeAdapter(SummarySource)
# Schema 3 stored each accuracy as a number.
_ACCURACIES_ADAPTER = TypeAdapter(dict[str, LabelAccuracy | float])

# A collection runs after an eighth of the quota has been written, and leaves room for twice that.
_COLLECTION_TRIGGER_FRACTION = 1 / 8
_COLLECTION_TARGET_FRACTION = 3 / 4


@dataclass(frozen=True)
class ModelVersion:
    """A model that was promoted."""

    number: int
    time: float  # seconds since 1970
    stored: StoredModel
    reason: str
    label_accuracies: dict[str, LabelAccuracy]

    @property
    def accuracies(self) -> dict[str, float]:
        """The accuracy of each label that has one."""
        entries = self.label_accuracies.items()
        return {label: entry.accuracy for label, entry in entries if entry.accuracy is not None}

    @property
    def mean_accuracy(self) -> float | None:
        return fmean(self.accuracies.values()) if self.accuracies else None


class InitialModel(NamedTuple):
    settings_key: str  # identifies the settings that the model was made for
    stored_model: StoredModel
    inputs: str  # identifies the data, or is empty if that was not recorded


class _CheckpointDigests(NamedTuple):
    model_id: str
    state: str
    trunk: str


class _SummaryRow(NamedTuple):
    source_json: str
    counts_json: str
    blob_digest: str


def build_stored_model(
    model_id: str, model: Model, origin: str, sample_count: int = 0
) -> StoredModel:
    """Describe `model`, which descends from the initial trunk with the digest `origin`."""
    trunk = model.trunk
    graph_digest = compute_digest(trunk.graph)
    labels = model.head.labels
    return StoredModel(
        model_id, trunk.architecture, labels, graph_digest, trunk.digest, origin, sample_count
    )


def _list_model_ids(stored_model: StoredModel) -> set[str]:
    return {stored_model.id, stored_model.check_model.id}


def _describe_promotion(promotion: Promotion) -> str:
    description = format_count(len(promotion.model.head.labels), "label")
    return ", ".join([description, *describe_mean_accuracies(promotion.accuracies.values())])


def _encode_accuracies(promotion: Promotion) -> str:
    return _ACCURACIES_ADAPTER.dump_json(dict(promotion.accuracies)).decode()


def _decode_accuracies(accuracies_json: str) -> dict[str, LabelAccuracy]:
    return {
        label: entry if isinstance(entry, LabelAccuracy) else LabelAccuracy(entry)
        for label, entry in _ACCURACIES_ADAPTER.validate_json(accuracies_json).items()
    }


class NodeStore:
    """The daemon's `LearnerStore`. Methods block, and `opl-cli` may use the files concurrently."""

    def __init__(self, node_directory: NodeDirectory, quotas: StorageSettings) -> None:
        self.quotas = quotas
        self.on_event: Callable[[Event], None] = lambda _: None
        node_directory.blobs_path.mkdir(exist_ok=True)
        self.blob_store = BlobStore(node_directory.blobs_path)
        self._database = NodeDatabase(node_directory.database_path)
        self.measurements = MeasurementStore(self._database)
        self.contributors = ContributorStore(self._database)

    @classmethod
    def open_and_repair(cls, node_directory: NodeDirectory, quotas: StorageSettings) -> "NodeStore":
        """Open the store, replacing a damaged database. The caller must hold the node's lock."""
        try:
            store = cls(node_directory, quotas)
        except DatabaseDamagedError as error:
            NodeDatabase.restore_backup(node_directory.database_path)
            store = cls(node_directory, quotas)
            action = "restored its backup" if store.list_versions() else "started a new one"
            store.record_event("damage", f"{error}; renamed it and {action}")
        remove_temporary_files(node_directory.path)
        remove_temporary_files(node_directory.blobs_path)
        return store

    def close(self) -> None:
        self._database.close()

    # Model versions.

    def list_versions(self) -> list[ModelVersion]:
        """Return the kept versions, newest first."""
        return self._select_versions("ORDER BY number DESC")

    def get_served_version(self) -> ModelVersion | None:
        """Return the version that a rollback holds, or else the newest."""
        versions = self._select_versions(
            "ORDER BY number = (SELECT value + 0 FROM state WHERE name = ?) DESC, number DESC "
            "LIMIT 1",
            _HELD_VERSION_KEY.name,
        )
        return versions[0] if versions else None

    def get_served_model(self) -> StoredModel | None:
        version = self.get_served_version()
        return version.stored if version else None

    def get_held_version_number(self) -> int | None:
        return self.get_state(_HELD_VERSION_KEY) or None

    def load_model(self, stored_model: StoredModel) -> Model:
        return self.blob_store.read_model(stored_model.id)

    def promote_model(self, promotion: Promotion, origin: str) -> None:
        """Add a version and its summaries in one transaction."""
        pin = self.blob_store.create_pin()
        stored_model = self._write_promoted_model(promotion, origin, pin)
        summary_rows = {
            holder_id: self._write_summary_blob(source, load_summary(), pin)
            for holder_id, (source, load_summary) in promotion.summaries.items()
        }
        self.blob_store.fsync_blobs(pin)
        with self._database.begin_transaction():
            self._database.execute_query(
                "INSERT INTO versions VALUES (NULL, ?, ?, ?, ?)",
                time.time(),
                _STORED_MODEL_ADAPTER.dump_json(stored_model).decode(),
                promotion.reason,
                _encode_accuracies(promotion),
            )
            ((number,),) = self._database.execute_query("SELECT last_insert_rowid()")
            for holder_id, row in summary_rows.items():
                self._insert_summary(stored_model.trunk, holder_id, row)
            self._apply_retention()
        self._record_model_change(
            "promotion", f"version {number}: {_describe_promotion(promotion)}; {promotion.reason}"
        )

    def list_kept_models(self) -> list[StoredModel]:
        return [version.stored for version in self.list_versions()]

    def revise_versions(self, revisions: Mapping[str, Promotion | None]) -> None:
        """Replace or delete, in one transaction, the versions with the model IDs in `revisions`."""
        versions = [version for version in self.list_versions() if version.stored.id in revisions]
        if not versions:
            return
        pin = self.blob_store.create_pin()
        stored_models = {}
        for version in versions:
            if (revision := revisions[version.stored.id]) and id(revision) not in stored_models:
                stored_models[id(revision)] = self._write_promoted_model(revision, "", pin)
        self.blob_store.fsync_blobs(pin)
        with self._database.begin_transaction():
            for version in versions:
                if (revision := revisions[version.stored.id]) is None:
                    self._delete_version(version.number)
                    continue
                stored_model = replace(stored_models[id(revision)], origin=version.stored.origin)
                reason = version.reason
                if not reason.endswith(revision.reason):
                    reason += f"; {revision.reason}"
                self._database.execute_query(
                    "UPDATE versions SET stored = ?, reason = ?, accuracies = ? WHERE number = ?",
                    _STORED_MODEL_ADAPTER.dump_json(stored_model).decode(),
                    reason,
                    _encode_accuracies(revision),
                    version.number,
                )
            if self.get_held_version_number() not in {v.number for v in self.list_versions()}:
                self._delete_state(_HELD_VERSION_KEY)
            self._apply_retention()
        newest = revisions[versions[0].stored.id]
        if newest and not newest.reason:
            event, detail = (
                "evaluation",
                f"version {versions[0].number}: {_describe_promotion(newest)}",
            )
        else:
            numbers = format_list([str(version.number) for version in reversed(versions)])
            event, detail = "revision", f"revised or deleted the kept versions {numbers}"
        self._record_model_change(event, detail)

    def erase_unused_data(self) -> None:
        self.collect_garbage(ignore_quota=True)

    def roll_back(self, version_number: int | None) -> ModelVersion:
        """Serve `version_number`, or else the one before the served, until `release_rollback`."""
        versions = self.list_versions()
        served_version = self.get_served_version()
        if version_number is None:
            served_number = served_version.number if served_version else 0
            version = next((v for v in versions if v.number < served_number), None)
            missing = f"earlier version than {served_number}" if served_number else "version"
        else:
            version = next((v for v in versions if v.number == version_number), None)
            missing = f"version {version_number}"
        if version is None:
            raise InvalidInputError(
                f"there is no {missing}; `opl-cli model list` shows the stored versions"
            )
        self.load_model(version.stored)  # raises if the version is damaged
        self.set_state(_HELD_VERSION_KEY, version.number)
        self._record_model_change("rollback", f"version {version.number} is held")
        return version

    def release_rollback(self) -> None:
        if self.get_held_version_number() is None:
            raise InvalidInputError("no rollback is active; the newest version is served")
        self._delete_state(_HELD_VERSION_KEY)
        self._record_model_change("release", "the newest version is served again")

    def delete_damaged_versions(self) -> None:
        """Fall back to the newest intact version, and drop a damaged initial model.

        Raise `StorageError`, and delete nothing further, if a blob cannot be read.
        """
        while version := self.get_served_version():
            damages = map(self.blob_store.find_model_damage, _list_model_ids(version.stored))
            if not (damage := next(filter(None, damages), "")):
                break
            with self._database.begin_transaction():
                self._delete_version(version.number)
                self._delete_state(_HELD_VERSION_KEY)
            # The backup keeps the version's row, in case its blobs are restored.
            self.record_event("damage", f"version {version.number} was dropped: {damage}")
        initial_model = self.get_initial_model()
        if initial_model and (
            damage := self.blob_store.find_model_damage(initial_model.stored_model.id)
        ):
            self._delete_state(_INITIAL_MODEL_KEY)
            self.record_event("damage", f"the initial model will be made again: {damage}")

    # The initial model, from which learning starts.

    def get_initial_model(self) -> InitialModel | None:
        settings_key, model_json = self.get_state(_INITIAL_MODEL_KEY)
        if not model_json:
            return None
        stored_model = _STORED_MODEL_ADAPTER.validate_json(model_json)
        return InitialModel(settings_key, stored_model, self.get_state(_INITIAL_INPUTS_KEY))

    def save_initial_model(self, settings_key: str, model: Model, inputs: str = "") -> StoredModel:
        pin = self.blob_store.create_pin()
        model_id = self.blob_store.write_model(model, pin)
        stored_model = build_stored_model(model_id, model, model.trunk.digest)
        self.blob_store.fsync_blobs(pin)
        model_json = _STORED_MODEL_ADAPTER.dump_json(stored_model).decode()
        with self._database.begin_transaction():
            self.set_state(_INITIAL_MODEL_KEY, (settings_key, model_json))
            self.set_initial_model_inputs(inputs)
        return stored_model

    def set_initial_model_inputs(self, inputs: str) -> None:
        self.set_state(_INITIAL_INPUTS_KEY, inputs)

    # Summaries, by trunk digest and holder.

    @property
    def max_absent_summaries(self) -> int:
        return self.quotas.summaries

    def get_summary_sources(self, trunk: str) -> dict[str, SummarySource]:
        rows = self._database.execute_query(
            "SELECT holder, source FROM summaries WHERE trunk = ? ORDER BY rowid", trunk
        )
        return {holder: _SUMMARY_SOURCE_ADAPTER.validate_json(source) for holder, source in rows}

    def list_contributors(self) -> dict[str, ContributorRecord]:
        """Return the records by node ID, with a nameless one for any other holder of a summary."""
        records = self.contributors.load_records()
        for holder, source_json in self._database.execute_query(
            "SELECT holder, source FROM summaries"
        ):
            if holder not in records and re.fullmatch(NODE_ID_PATTERN, holder):
                source = _SUMMARY_SOURCE_ADAPTER.validate_json(source_json)
                announcement = DataAnnouncement(
                    origin=holder,
                    counter=0,
                    withdrawal_counter=0,
                    data_version=source.version,
                    labels=dict(source.labels),
                    name="",
                )
                records[holder] = ContributorRecord(announcement)
        return records

    def load_summary(self, trunk: str, holder: str, width: int) -> Summary | None:
        """Return None if there is no such summary. A damaged one is deleted."""
        if (row := self._read_summary_row(trunk, holder)) is None:
            return None
        source, counts_json, content = row
        rank = source.rank if source.statement else None  # only a signed one is stored as it came
        return decode_summary(json.loads(counts_json), content, width, rank)

    def load_signed_summary(self, trunk: str, holder: str) -> tuple[SummarySource, bytes] | None:
        source, _, content = self._read_summary_row(trunk, holder) or (None, "", b"")
        return (source, content) if source and source.statement else None

    def set_summary(
        self,
        trunk: str,
        holder: str,
        entry: tuple[SummarySource, Summary] | None,
        payload: bytes = b"",
    ) -> None:
        if entry is None:
            self._database.execute_query(
                "DELETE FROM summaries WHERE trunk = ? AND holder = ?", trunk, holder
            )
            return
        pin = self.blob_store.create_pin()
        row = self._write_summary_blob(*entry, pin, payload)
        self.blob_store.fsync_blobs(pin)
        self._insert_summary(trunk, holder, row)
        self.collect_garbage_if_due()

    def spill_summary(self, source: SummarySource, summary: Summary) -> SpilledSummary:
        """Move `summary` out of memory. Its blob is pinned while the loader is referenced."""
        pin, counts, width = self.blob_store.create_pin(), summary.counts, summary.width
        self.blob_store.write_blob(summary.to_bytes(), pin)

        def load_summary() -> Summary:
            (digest,) = pin.digests
            return Summary.from_bytes(counts, self.blob_store.read_blob(digest), width)

        return source, load_summary

    def delete_stale_summaries(self, holder: str, current_version: str) -> None:
        self._database.execute_query(
            "DELETE FROM summaries WHERE holder = ? AND json_extract(source, '$.version') != ?",
            holder,
            current_version,
        )

    # Checkpoints of models in training.

    def load_checkpoint(self, slot: CheckpointSlot) -> tuple[Model, bytes] | None:
        """Return the model and its training state, or None. A damaged checkpoint is deleted."""
        if (digests := self._get_checkpoint_digests(slot)) is None:
            return None
        try:
            model = self.blob_store.read_model(digests.model_id)
            return model, self.blob_store.read_blob(digests.state)
        except BlobDamagedError as error:
            self.set_checkpoint(slot, None)
            self.record_event("damage", f"a checkpoint was dropped: {error}")
            return None

    def set_checkpoint(self, slot: CheckpointSlot, checkpoint: tuple[Model, bytes] | None) -> None:
        if checkpoint is None:
            self._delete_state(_CHECKPOINT_KEYS[slot])
            return
        model, state = checkpoint
        pin = self.blob_store.create_pin()
        digests = _CheckpointDigests(
            model_id=self.blob_store.write_model(model, pin),
            state=self.blob_store.write_blob(state, pin),
            trunk=model.trunk.digest,
        )
        self.blob_store.fsync_blobs(pin)
        with self._database.begin_transaction():
            self.set_state(_CHECKPOINT_KEYS[slot], " ".join(digests))
            self._apply_retention()
        self.collect_garbage_if_due()

    # Small state and history.

    def get_state(self, key: StateKey[_ValueT]) -> _ValueT:
        rows = self._database.execute_query("SELECT value FROM state WHERE name = ?", key.name)
        return key.decode_value(rows[0][0] if rows else None)

    def set_state(self, key: StateKey[_ValueT], value: _ValueT) -> None:
        self._database.execute_query(
            "INSERT OR REPLACE INTO state VALUES (?, ?)", key.name, key.encode_value(value)
        )

    def record_event(self, event: str, detail: str, peer: str = "") -> None:
        """Add a line to the history and the log, and call `on_event` in this thread."""
        now = time.time()
        _logger.info("%s: %s", f"{event} ({peer})" if peer else event, detail)
        # A full disk must not stop the work that is being recorded. The log has the line.
        with suppress(OplError), self._database.begin_transaction():
            self._database.execute_query(
                "INSERT INTO history VALUES (NULL, ?, ?, ?, ?)", now, event, peer, detail
            )
            self._database.execute_query(
                "DELETE FROM history WHERE number <= last_insert_rowid() - ?", self.quotas.history
            )
        self.on_event(Event(time=now, event=event, peer=peer, detail=detail))

    def get_history(self, max_events: int) -> list[Event]:
        """Return the latest `max_events`, oldest first."""
        rows = self._database.execute_query(
            "SELECT time, event, peer, detail FROM history ORDER BY number DESC LIMIT ?", max_events
        )
        return [
            Event(time=timestamp, event=event, peer=peer, detail=detail)
            for timestamp, event, peer, detail in reversed(rows)
        ]

    # Garbage collection.

    def collect_garbage_if_due(self) -> None:
        """Collect if enough has been written. A failure only postpones the collection."""
        quota_bytes = self.quotas.cache_mb * MEBIBYTE
        if self.blob_store.written_bytes <= quota_bytes * _COLLECTION_TRIGGER_FRACTION:
            return
        try:
            self.collect_garbage()
        except DatabaseDamagedError:
            raise
        except (StorageError, OSError) as error:
            _logger.warning("cannot delete unused blobs: %s", format_error(error))

    def collect_garbage(self, *, ignore_quota: bool = False) -> None:
        """Delete unreferenced blobs beyond the quota, or with `ignore_quota` all of them.

        Raise `StorageError`, and delete nothing, if the manifest of a kept model cannot be read.
        """
        quota_bytes = int(self.quotas.cache_mb * MEBIBYTE * _COLLECTION_TARGET_FRACTION)
        with self._database.begin_transaction():
            referenced_digests = self.find_referenced_digests()
            self.blob_store.collect_garbage(referenced_digests, 0 if ignore_quota else quota_bytes)

    def find_referenced_digests(self) -> set[str]:
        checkpoints = self._list_checkpoint_digests()
        model_ids = [key for model in self.list_kept_models() for key in _list_model_ids(model)]
        model_ids += [checkpoint.model_id for checkpoint in checkpoints]
        if initial_model := self.get_initial_model():
            model_ids.append(initial_model.stored_model.id)
        digests = {blob for (blob,) in self._database.execute_query("SELECT blob FROM summaries")}
        digests.update(checkpoint.state for checkpoint in checkpoints)
        for model_id in model_ids:
            with suppress(BlobDamagedError):
                digests.update([model_id], self.blob_store.read_manifest(model_id).digests)
        return digests

    def _apply_retention(self) -> None:
        trunks_by_version = {v.number: v.stored.trunk for v in self.list_versions()}
        other_trunks = [checkpoint.trunk for checkpoint in self._list_checkpoint_digests()]
        if initial_model := self.get_initial_model():
            other_trunks.append(initial_model.stored_model.trunk)
        retained = select_retained_data(
            trunks_by_version, self.quotas.versions, other_trunks, self.get_held_version_number()
        )
        for number in trunks_by_version.keys() - retained.version_numbers:
            self._delete_version(number)
        for (trunk,) in self._database.execute_query("SELECT DISTINCT trunk FROM summaries"):
            if trunk not in retained.trunks:
                self._database.execute_query("DELETE FROM summaries WHERE trunk = ?", trunk)

    def _select_versions(self, order_clause: str, *parameters: object) -> list[ModelVersion]:
        rows = self._database.execute_query(f"SELECT * FROM versions {order_clause}", *parameters)
        return [
            ModelVersion(
                number,
                timestamp,
                _STORED_MODEL_ADAPTER.validate_json(model_json),
                reason,
                _decode_accuracies(accuracies_json),
            )
            for number, timestamp, model_json, reason, accuracies_json in rows
        ]

    def _delete_version(self, number: int) -> None:
        self._database.execute_query("DELETE FROM versions WHERE number = ?", number)

    def _get_checkpoint_digests(self, slot: CheckpointSlot) -> _CheckpointDigests | None:
        text = self.get_state(_CHECKPOINT_KEYS[slot])
        return _CheckpointDigests(*text.split()) if text else None

    def _list_checkpoint_digests(self) -> list[_CheckpointDigests]:
        return list(filter(None, map(self._get_checkpoint_digests, _CHECKPOINT_KEYS)))

    def _write_promoted_model(self, promotion: Promotion, origin: str, pin: BlobPin) -> StoredModel:
        model_id = self.blob_store.write_model(promotion.model, pin)
        check_model = promotion.check_model
        return replace(
            build_stored_model(model_id, promotion.model, origin, promotion.sample_count),
            provenance=promotion.provenance,
            check_id=self.blob_store.write_model(check_model, pin) if check_model else "",
        )

    def _read_summary_row(self, trunk: str, holder: str) -> tuple[SummarySource, str, bytes] | None:
        """Return the source, the counts as JSON, and the blob. A damaged summary is deleted."""
        rows = self._database.execute_query(
            "SELECT source, counts, blob FROM summaries WHERE trunk = ? AND holder = ?",
            trunk,
            holder,
        )
        if not rows:
            return None
        source_json, counts_json, blob_digest = rows[0]
        try:
            content = self.blob_store.read_blob(blob_digest)
        except BlobDamagedError as error:
            self.set_summary(trunk, holder, None)
            self.record_event("damage", f"a summary was dropped: {error}", holder)
            return None
        return _SUMMARY_SOURCE_ADAPTER.validate_json(source_json), counts_json, content

    def _write_summary_blob(
        self, source: SummarySource, summary: Summary, pin: BlobPin, payload: bytes = b""
    ) -> _SummaryRow:
        return _SummaryRow(
            source_json=_SUMMARY_SOURCE_ADAPTER.dump_json(source).decode(),
            counts_json=json.dumps(summary.counts),
            blob_digest=self.blob_store.write_blob(
                payload if source.statement else summary.to_bytes(), pin
            ),
        )

    def _insert_summary(self, trunk: str, holder_id: str, row: _SummaryRow) -> None:
        self._database.execute_query(
            "INSERT OR REPLACE INTO summaries VALUES (?, ?, ?, ?, ?)", trunk, holder_id, *row
        )

    def _record_model_change(self, event: str, detail: str) -> None:
        self.record_event(event, detail)
        try:
            self._database.write_backup()
        except (OplError, OSError) as error:
            _logger.warning("the database's backup is out of date: %s", format_error(error))
        self.collect_garbage_if_due()

    def _delete_state(self, key: StateKey[_ValueT]) -> None:
        self._database.execute_query("DELETE FROM state WHERE name = ?", key.name)
