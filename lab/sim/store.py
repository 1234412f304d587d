"""A simulated node's store."""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import TypeVar
from weakref import WeakValueDictionary

from opl.daemon.api_types import Event
from opl.daemon.config.settings import StorageSettings
from opl.daemon.storage.node_store import build_stored_model
from opl.daemon.storage.retention import select_retained_data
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

_ValueT = TypeVar("_ValueT")


@dataclass(frozen=True)
class _SummaryContent:
    summary: Summary
    payload: bytes  # empty unless the summary can be relayed


# Relay gives every node a copy of every summary. This keeps one, by its statement and its rank.
_shared_contents: WeakValueDictionary[tuple[str, int | None], _SummaryContent] = (
    WeakValueDictionary()
)


class InMemoryLearnerStore:
    """A `LearnerStore` that has the daemon's retention rule, and writes nothing to disk."""

    def __init__(
        self, initial_model: Model, quotas: StorageSettings, on_promotion: Callable[[Model], None]
    ) -> None:
        self.initial_model = build_stored_model(
            "initial", initial_model, initial_model.trunk.digest
        )
        self.history: deque[Event] = deque(maxlen=quotas.history)
        self.max_absent_summaries = quotas.summaries
        self._max_versions = quotas.versions
        self._on_promotion = on_promotion
        self._served_version_number = 0  # until the first promotion
        self._model_ids = map(str, count())
        self._versions: dict[int, StoredModel] = {}
        self._models_by_id = {self.initial_model.id: initial_model}
        # By trunk digest, and then by holder ID.
        self._summaries: dict[str, dict[str, tuple[SummarySource, _SummaryContent]]] = {}
        self._encoded_state: dict[str, str] = {}
        self._checkpoints: dict[CheckpointSlot, tuple[Model, bytes]] = {}

    def get_served_model(self) -> StoredModel | None:
        return self._versions.get(self._served_version_number)

    def load_model(self, stored_model: StoredModel) -> Model:
        return self._models_by_id[stored_model.id]

    def promote_model(self, promotion: Promotion, origin: str) -> None:
        number = self._served_version_number + 1
        version = self._add_model(promotion, origin)
        self._served_version_number = number
        self._versions[number] = version
        for holder, (source, load_summary) in promotion.summaries.items():
            self.set_summary(version.trunk, holder, (source, load_summary()))
        self._apply_retention()
        self.record_event("promotion", f"version {number}: {promotion.reason}")
        self._on_promotion(promotion.model)

    def list_kept_models(self) -> list[StoredModel]:
        return list(reversed(self._versions.values()))

    def revise_versions(self, revisions: Mapping[str, Promotion | None]) -> None:
        for number, version in list(self._versions.items()):
            if revision := revisions.get(version.id):
                self._versions[number] = self._add_model(revision, version.origin)
            elif version.id in revisions:
                del self._versions[number]
        self._apply_retention()

    def erase_unused_data(self) -> None:
        """Do nothing, since retention leaves no unused data in memory."""

    def get_summary_sources(self, trunk: str) -> dict[str, SummarySource]:
        return {holder: source for holder, (source, _) in self._summaries.get(trunk, {}).items()}

    def load_summary(self, trunk: str, holder: str, width: int) -> Summary | None:
        _, content = self._summaries.get(trunk, {}).get(holder, (None, None))
        return content.summary if content else None

    def load_signed_summary(self, trunk: str, holder: str) -> tuple[SummarySource, bytes] | None:
        source, content = self._summaries.get(trunk, {}).get(holder, (None, None))
        return (source, content.payload) if source and content and source.statement else None

    def set_summary(
        self,
        trunk: str,
        holder: str,
        entry: tuple[SummarySource, Summary] | None,
        payload: bytes = b"",
    ) -> None:
        entries = self._summaries.setdefault(trunk, {})
        entries.pop(holder, None)  # so that the entries stay oldest first
        if entry:
            source, summary = entry
            content = _SummaryContent(summary, payload)
            if source.statement:
                content = _shared_contents.setdefault(
                    (source.statement.content, source.rank), content
                )
            entries[holder] = source, content

    def spill_summary(self, source: SummarySource, summary: Summary) -> SpilledSummary:
        return source, lambda: summary

    def delete_stale_summaries(self, holder: str, current_version: str) -> None:
        for entries in self._summaries.values():
            if holder in entries and entries[holder][0].version != current_version:
                del entries[holder]

    def get_state(self, key: StateKey[_ValueT]) -> _ValueT:
        return key.decode_value(self._encoded_state.get(key.name))

    def set_state(self, key: StateKey[_ValueT], value: _ValueT) -> None:
        self._encoded_state[key.name] = key.encode_value(value)

    def load_checkpoint(self, slot: CheckpointSlot) -> tuple[Model, bytes] | None:
        return self._checkpoints.get(slot)

    def set_checkpoint(self, slot: CheckpointSlot, checkpoint: tuple[Model, bytes] | None) -> None:
        if checkpoint is None:
            self._checkpoints.pop(slot, None)
        else:
            self._checkpoints[slot] = checkpoint

    def record_event(self, event: str, detail: str, peer: str = "") -> None:
        now = asyncio.get_running_loop().time()
        self.history.append(Event(time=now, event=event, peer=peer, detail=detail))

    def _add_model(self, promotion: Promotion, origin: str) -> StoredModel:
        model_id, check_id = next(self._model_ids), ""
        self._models_by_id[model_id] = promotion.model
        if promotion.check_model:
            check_id = next(self._model_ids)
            self._models_by_id[check_id] = promotion.check_model
        stored_model = build_stored_model(model_id, promotion.model, origin, promotion.sample_count)
        return replace(stored_model, provenance=promotion.provenance, check_id=check_id)

    def _apply_retention(self) -> None:
        trunks_by_version = {number: version.trunk for number, version in self._versions.items()}
        other_trunks = [model.trunk.digest for model, _ in self._checkpoints.values()]
        other_trunks.append(self.initial_model.trunk)
        retained = select_retained_data(trunks_by_version, self._max_versions, other_trunks)
        for number in self._versions.keys() - retained.version_numbers:
            del self._versions[number]
        kept_models = (self.initial_model, *self._versions.values())
        kept_ids = {key for model in kept_models for key in (model.id, model.check_id)}
        for model_id in self._models_by_id.keys() - kept_ids:
            del self._models_by_id[model_id]
        for trunk in self._summaries.keys() - retained.trunks:
            del self._summaries[trunk]
