"""Published protocols, for comparison with `auto`.

They learn from one encounter at a time. As published, they serve each result without the promotion
check, and so can make a good model worse.
"""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from opl.protocol.limits import MEBIBYTE
from opl.protocol.messages import GradientRequest, TrainRequest
from opl.trainers.core.model import Array, Model
from opl.trainers.core.serialization import pack_bfloat16
from opl.trainers.core.weight_vector import UpdateLayout
from opl.trainers.strategies.candidate import count_trained_weights, describe_memory_shortage
from opl.trainers.strategies.interface import (
    LOCAL_HOLDER_ID,
    DataHolder,
    LearnerContext,
    Promotion,
    StoredModel,
    StrategyPause,
)
from opl.trainers.strategies.peer_group import (
    NeighbourClient,
    PeerGroup,
    get_goal_holders,
    get_goal_label_counts,
    validate_update_scale,
)
from opl.trainers.strategies.state import StrategyStateStore, merge_holder_records

_AVERAGING_EPOCHS = 10
_AVERAGING_BATCH_SIZE = 32
_AVERAGING_LEARNING_RATE = 0.01

# The values of OppCL's authors.
_MIN_LABEL_SIMILARITY = 0.2
_OPPCL_ROUNDS = 6
_OPPCL_BATCH_SIZE = 50
_SIMILARITY_WEIGHT_EXPONENT = 7.0  # lambda: the preference for updates on the missing labels
_DECAY_SLOPE = 7.0  # kappa
_MOMENTUM_GAIN = 6.0

# phi: the distance from the initial weights at which the learning rate has halved. The authors'
# 0.96 is for a pretrained start.
_DECAY_DISTANCE = 2.0
_MAX_UPDATE_TABLE_BYTES = 64 * MEBIBYTE  # each entry is as large as the model


class PairwiseStrategy(ABC):
    """Runs one encounter with each eligible holder, and again if it returns or its data changes."""

    max_retained_bytes = 0  # the memory that the strategy may hold between encounters

    def __init__(self, learner: LearnerContext, initial_model: StoredModel) -> None:
        self._learner = learner
        self._initial_model = initial_model
        self._blocks = learner.options.get_trained_blocks(initial_model.architecture)
        self._state_store = StrategyStateStore(learner.store)
        # These trunks have no summaries, so `auto` must not recognise their origin.
        self._origin = f"{learner.options.strategy} {initial_model.trunk}"
        self._present_holder_ids: set[str] = set()
        self._trained_weight_count = 0  # counted before the first encounter

    async def run_iteration(self) -> StrategyPause | None:
        await self._forget_departed_holders()
        encountered_versions = self._state_store.state.encountered_versions
        due_holders = [
            holder
            for holder in get_goal_holders(self._learner)
            if encountered_versions.get(holder.id) != holder.data_version
            and self.is_eligible(holder)
        ]
        if not due_holders:
            return StrategyPause(
                "idle: every eligible node in range has been used", is_settled=True
            )
        if shortage := await self._describe_memory_shortage():
            return StrategyPause(f"idle: {shortage}", is_settled=True)
        holder = max(due_holders, key=lambda due_holder: due_holder.is_available)
        if not holder.is_available:
            return StrategyPause(f"waiting for {holder.name} to accept", is_settled=False)
        if promotion := await self.run_encounter(holder):
            await asyncio.to_thread(self._learner.store.promote_model, promotion, self._origin)
            await self._state_store.update_state(
                encountered_versions=merge_holder_records(
                    encountered_versions, {holder.id: holder.data_version}
                )
            )
        return None

    async def close(self) -> None:  # noqa: B027
        """Do nothing, since an unfinished encounter is abandoned."""

    def is_eligible(self, holder: DataHolder) -> bool:
        return True

    @abstractmethod
    async def run_encounter(self, holder: DataHolder) -> Promotion | None:
        """Return the model to serve, or None if the encounter had no result."""

    async def _describe_memory_shortage(self) -> str | None:
        if not self._trained_weight_count:
            self._trained_weight_count = await count_trained_weights(
                self._learner.store, self._initial_model, self._blocks
            )
        return describe_memory_shortage(
            self._learner.total_memory_bytes,
            self._trained_weight_count,
            peer_count=1,
            extra_bytes=self.max_retained_bytes,
        )

    async def _load_current_model(self, new_labels: Iterable[str]) -> Model:
        """Return the model to continue from, with head rows for `new_labels` too."""
        store = self._learner.store
        served_model = await asyncio.to_thread(store.get_served_model)
        labels = set(new_labels)
        if served_model and served_model.origin in (self._origin, self._initial_model.trunk):
            model = await asyncio.to_thread(store.load_model, served_model)
            labels.update(filter(self._learner.options.is_goal_label, model.head.labels))
        else:
            model = await asyncio.to_thread(store.load_model, self._initial_model)
        return replace(model, head=model.head.with_labels(tuple(sorted(labels))))

    async def _forget_departed_holders(self) -> None:
        """Delete the records of holders that have left, so that a return is a new encounter."""
        present_ids = {holder.id for holder in self._learner.get_holders()}
        departed_ids = self._present_holder_ids - present_ids
        self._present_holder_ids = present_ids
        encountered_versions = {
            holder_id: data_version
            for holder_id, data_version in self._state_store.state.encountered_versions.items()
            if holder_id not in departed_ids
        }
        await self._state_store.update_state(encountered_versions=encountered_versions)


class AveragingStrategy(PairwiseStrategy):
    """Yu et al., Prototyping Opportunistic Learning, 2022.

    The neighbour trains the model for ten epochs, and the result is averaged with the learner's.
    """

    async def run_encounter(self, holder: DataHolder) -> Promotion | None:
        self._learner.set_activity(
            f"{holder.name} is training the model for {_AVERAGING_EPOCHS} epochs"
        )
        async with PeerGroup(self._learner) as peer_group:
            await peer_group.invite_holders([holder])
            models = await peer_group.map_members(self._train_and_average)
        if not models:
            return None
        (model,) = models.values()
        return Promotion(model, f"averaged with {holder.name}", {}, {})

    async def _train_and_average(self, neighbour: NeighbourClient) -> Model:
        model = await self._load_current_model(neighbour.labels)
        layout = UpdateLayout(model, self._blocks)
        weights = layout.flatten_weights(model.weights)
        request = TrainRequest(
            blocks=self._blocks,
            batch=_AVERAGING_BATCH_SIZE,
            optimiser="sgd",
            rate=self._learner.options.rate or _AVERAGING_LEARNING_RATE,
            epochs=_AVERAGING_EPOCHS,
        )
        update = await neighbour.request_update(model, request, b"", layout.size)
        validate_update_scale(update, weights)
        return model.with_weights(layout.create_views(weights + update / 2))


class GreedyOppclStrategy(PairwiseStrategy):
    """OppCL: Lee et al., Opportunistic Federated Learning, 2021.

    An encounter has a few rounds of one SGD step on the neighbour's data and one on the learner's.
    """

    default_learning_rate = 0.01  # tuned for `cnn` on CIFAR-10

    def __init__(self, learner: LearnerContext, initial_model: StoredModel) -> None:
        super().__init__(learner, initial_model)
        self._learning_rate = learner.options.rate or self.default_learning_rate
        self._decay_factor = 1.0

    def is_eligible(self, holder: DataHolder) -> bool:
        if holder.id == LOCAL_HOLDER_ID:
            return False
        goal_counts = dict.fromkeys(self._get_goal_labels(), 1)
        # One shared label of five gives exactly the threshold, so allow for rounding.
        return compute_label_similarity(goal_counts, holder.labels) >= _MIN_LABEL_SIMILARITY - 1e-9

    async def run_encounter(self, holder: DataHolder) -> Promotion | None:
        self._learner.set_activity(f"taking SGD steps with {holder.name}")
        local_holders = self._get_local_holders()
        labels = set(get_goal_label_counts(self._learner, holder))
        for local_holder in local_holders:
            labels.update(get_goal_label_counts(self._learner, local_holder))
        model = await self._load_current_model(labels)
        layout = UpdateLayout(model, self._blocks)
        weights = layout.flatten_weights(model.weights)  # updated in place
        initial_weights = await asyncio.to_thread(self._load_initial_weights, model, layout)
        request_step = partial(self._request_sgd_step, model, layout, weights)
        round_count = 0
        async with (
            PeerGroup(self._learner) as remote_group,
            PeerGroup(self._learner) as local_group,
        ):
            await remote_group.invite_holders([holder])
            await local_group.invite_holders(local_holders)
            while round_count < _OPPCL_ROUNDS:
                remote_updates = await remote_group.map_members(request_step)
                if not remote_updates:
                    break
                ((neighbour, update),) = remote_updates.items()
                weights += self.compute_remote_step(model, frozenset(neighbour.labels), update)
                for update in (await local_group.map_members(request_step)).values():
                    weights += update
                round_count += 1
                distance = float(np.linalg.norm(weights - initial_weights))
                self._decay_factor = min(self._decay_factor, _compute_decay_factor(distance))
        if not round_count:
            return None
        trained_model = model.with_weights(layout.create_views(weights))
        return Promotion(trained_model, f"{round_count} rounds with {holder.name}", {}, {})

    def compute_remote_step(self, model: Model, labels: frozenset[str], update: Array) -> Array:
        """Return the weight change for the `update` of a neighbour that holds `labels`."""
        return update

    def _get_local_holders(self) -> list[DataHolder]:
        """Return the learner itself if it holds a goal label, and otherwise an empty list."""
        holders = get_goal_holders(self._learner)
        return [holder for holder in holders if holder.id == LOCAL_HOLDER_ID]

    def _get_goal_labels(self) -> set[str]:
        options = self._learner.options
        held_labels = (label for holder in self._learner.get_holders() for label in holder.labels)
        return set(filter(options.is_goal_label, options.goal or held_labels))

    def _load_initial_weights(self, model: Model, layout: UpdateLayout) -> Array:
        initial_model = self._learner.store.load_model(self._initial_model)
        initial_head = initial_model.head.with_labels(model.head.labels)
        return layout.flatten_weights(Model(initial_model.trunk, initial_head).weights)

    async def _request_sgd_step(
        self, model: Model, layout: UpdateLayout, weights: Array, member: NeighbourClient
    ) -> Array:
        """Return the change of `weights` from one SGD step on the samples of `member`."""
        sample_count = sum(member.labels.values())
        shares = {label: count / sample_count for label, count in member.labels.items()}
        request = GradientRequest(blocks=self._blocks, batch=_OPPCL_BATCH_SIZE, shares=shares)
        gradient = await member.request_update(model, request, pack_bfloat16(weights), layout.size)
        # A batch of a few labels has the wrong BatchNorm statistics for the whole goal.
        gradient[layout.trained_size :] = 0
        update: Array = np.float32(-self._learning_rate * self._decay_factor) * gradient
        validate_update_scale(update, weights)
        return update


class MomentumOppclStrategy(GreedyOppclStrategy):
    """OppCL whose remote step combines the latest update of every label set encountered."""

    default_learning_rate = 0.003  # tuned for `cnn` on CIFAR-10
    max_retained_bytes = _MAX_UPDATE_TABLE_BYTES

    def __init__(self, learner: LearnerContext, initial_model: StoredModel) -> None:
        super().__init__(learner, initial_model)
        self._update_table = OppclUpdateTable()
        self._table_model: Model | None = None  # determines the layout of the table's updates

    def compute_remote_step(self, model: Model, labels: frozenset[str], update: Array) -> Array:
        if self._table_model and self._table_model.head.labels != model.head.labels:
            converter = partial(self._convert_update, self._table_model, model)
            self._update_table.convert_updates(converter)
        self._table_model = model
        self._update_table.add_update(labels, update)
        local_labels = {label for holder in self._get_local_holders() for label in holder.labels}
        goal_labels = self._get_goal_labels().union(model.head.labels)
        return self._update_table.compute_step(goal_labels - local_labels or goal_labels)

    def _convert_update(self, old_model: Model, new_model: Model, update: Array) -> Array:
        """Return `update` in the layout of `new_model`, with zeros for the rows of new labels."""
        old_views = UpdateLayout(old_model, self._blocks).create_views(update)
        change = old_model.with_weights(old_views)
        change = Model(change.trunk, change.head.with_labels(new_model.head.labels))
        return UpdateLayout(new_model, self._blocks).flatten_weights(change.weights)


class OppclUpdateTable:
    """The latest update for each maximal label set, within a fixed memory budget."""

    def __init__(self) -> None:
        self._updates: dict[frozenset[str], Array] = {}  # least recently updated first

    def add_update(self, labels: frozenset[str], update: Array) -> None:
        """Average `update` into the supersets of `labels`, or else let it replace the subsets."""
        if supersets := [label_set for label_set in self._updates if label_set > labels]:
            for label_set in supersets:
                self._updates[label_set] = (self._updates.pop(label_set) + update) / 2
            return
        entries = [entry for entry in self._updates.items() if not entry[0] <= labels]
        entries.append((labels, update))
        max_entry_count = max(1, _MAX_UPDATE_TABLE_BYTES // update.nbytes)
        self._updates = dict(entries[-max_entry_count:])

    def convert_updates(self, converter: Callable[[Array], Array]) -> None:
        self._updates = {labels: converter(update) for labels, update in self._updates.items()}

    def compute_step(self, missing_labels: Collection[str]) -> Array:
        """Return a weighted sum of the updates that favours those on `missing_labels`."""
        missing_counts = dict.fromkeys(missing_labels, 1)
        weights = []
        for labels in self._updates:
            similarity = compute_label_similarity(missing_counts, dict.fromkeys(labels, 1))
            weights.append(math.exp(-_SIMILARITY_WEIGHT_EXPONENT * (1 - similarity)))
        scale = _MOMENTUM_GAIN / (len(weights) * sum(weights))
        terms = zip(weights, self._updates.values(), strict=True)
        return np.asarray(sum(np.float32(scale * weight) * update for weight, update in terms))


def compute_label_similarity(
    first_counts: Mapping[str, int], second_counts: Mapping[str, int]
) -> float:
    """Return the overlap of two label distributions, from 0 to 1."""
    first_total = sum(first_counts.values())
    second_total = sum(second_counts.values())
    return sum(
        min(first_counts[label] / first_total, second_counts[label] / second_total)
        for label in sorted(first_counts.keys() & second_counts.keys())
    )


def _compute_decay_factor(distance: float) -> float:
    """Return a sigmoid that falls from 1 to 0 as `distance` passes `_DECAY_DISTANCE`."""
    return (1 + math.tanh(_DECAY_SLOPE * (_DECAY_DISTANCE - distance) / 2)) / 2
