"""The small state that a strategy stores beside its models and summaries."""

import asyncio
from collections.abc import Mapping
from typing import TypeVar

from pydantic import ConfigDict, Field

from opl.protocol.base_models import FrozenModel
from opl.trainers.core.state_key import StateKey
from opl.trainers.strategies.interface import LearnerStore

_RecordT = TypeVar("_RecordT")

_SIGNIFICANT_CHANGE_FRACTION = 0.1  # of a label's sample count
_MAX_PREVIOUS_HOLDER_RECORDS = 500


def map_stored_names(**stored_names: str) -> ConfigDict:
    """Return a model configuration that serialises each given field under its stored name."""
    return ConfigDict(
        alias_generator=lambda field_name: stored_names.get(field_name, field_name),
        validate_by_name=True,
        serialize_by_alias=True,
    )


class LabelConsistencyRecord(FrozenModel):
    """The result of comparing one holder's labels with those of the other holders."""

    model_config = map_stored_names(data_version="version", conflict="doubt")

    data_version: str
    conflict: str  # a description for the user; empty if the labels agree


class StrategyState(FrozenModel):
    """The stored state of all strategies. Trunks are named by digest, and holders by ID."""

    model_config = map_stored_names(
        solved_fingerprint="solved",
        retracted_labels="retracted",
        checked_trunks="considered",
        training_setup="trained",
        trained_label_counts="trained_on",
        lineage_trunks="lineage",
        undertrained_trunk="narrow",
        label_consistency="standing",
        encountered_versions="averaged",
    )

    # Identifies the summaries and labels of the last solved head, if that was not served.
    solved_fingerprint: str = ""
    # Holders that have withdrawn samples on which a kept version may still rest.
    withdrawing_holder_ids: frozenset[str] = frozenset()
    # The initial trunks whose trained descendants may have learned from withdrawn samples.
    contaminated_origins: frozenset[str] = frozenset()
    # Labels whose last summary was deleted deliberately, as opposed to lost by damage.
    retracted_labels: frozenset[str] = frozenset()
    # Trunks offered by peers that have been compared with the served model.
    checked_trunks: tuple[str, ...] = ()
    # The initial trunk and the blocks to which `trained_label_counts` applies.
    training_setup: str = ""
    # Each holder's sample counts when joint training with it last finished.
    trained_label_counts: dict[str, dict[str, int]] = Field(default_factory=dict)
    # The joint steps taken on this node, which rank nodes that have the same plan.
    steps: int = 0
    # For a served trunk, the trunk at which its series of partial-label rounds began.
    lineage_trunks: dict[str, str] = Field(default_factory=dict)
    # A served trunk that was trained on too few samples to start partial-label training from.
    undertrained_trunk: str = ""
    # The result of the last comparison of labels, which is shown until the next one.
    label_consistency: dict[str, LabelConsistencyRecord] = Field(default_factory=dict)
    # For the baseline strategies, each holder's data version at the last encounter.
    encountered_versions: dict[str, str] = Field(default_factory=dict)


STRATEGY_STATE_KEY = StateKey("notes", StrategyState, StrategyState())
# Set by the user's command, and cleared once nothing that was trained before is left.
RETRAIN_REQUEST_KEY = StateKey("retrain", bool, False)


class StrategyStateStore:
    """A write-through cache of the `StrategyState`. The constructor blocks."""

    def __init__(self, store: LearnerStore) -> None:
        self._store = store
        self.state = store.get_state(STRATEGY_STATE_KEY)

    async def update_state(self, **changes: object) -> None:
        new_state = self.state.model_copy(update=changes)
        if new_state != self.state:
            await asyncio.to_thread(self._store.set_state, STRATEGY_STATE_KEY, new_state)
            self.state = new_state


def merge_holder_records(
    previous: Mapping[str, _RecordT], latest: Mapping[str, _RecordT]
) -> dict[str, _RecordT]:
    """Merge records by holder ID, and evict the least recently updated beyond a fixed limit."""
    unchanged = [item for item in previous.items() if item[0] not in latest]
    return {**dict(unchanged[-_MAX_PREVIOUS_HOLDER_RECORDS:]), **latest}


def has_significant_change(
    previous_counts: Mapping[str, int],
    current_counts: Mapping[str, int],
    min_fraction: float = _SIGNIFICANT_CHANGE_FRACTION,
) -> bool:
    """Return whether a label of `current_counts` is new, or has changed by `min_fraction`."""
    for label, count in current_counts.items():
        previous_count = previous_counts.get(label, 0)
        if abs(count - previous_count) >= min_fraction * previous_count:
            return True
    return False
