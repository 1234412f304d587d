"""A model in training: its weights, optimiser state and checkpoint, and the memory it needs."""

import asyncio
from collections.abc import Sequence

import numpy as np

from opl.protocol.base_models import FrozenModel
from opl.protocol.messages import WirePrecision
from opl.trainers.core.model import Array, Model
from opl.trainers.core.optimisers import Adam, Muon
from opl.trainers.core.serialization import pack_arrays, pack_bfloat16, unpack_arrays
from opl.trainers.core.weight_vector import UpdateLayout
from opl.trainers.strategies.interface import LearnerStore, StoredModel
from opl.trainers.strategies.state import map_stored_names

_WARM_UP_STEPS = 20  # Adam's first steps are full-sized in every direction
_PARTIAL_ROUND_WARM_UP_STEPS = 4
# Averaging the weights has the effect of a decaying learning rate, without a fixed last step.
_MAX_AVERAGED_STEPS = 100
_STATISTICS_MOMENTUM = 0.5

_MIN_SCORE_GAIN = 0.002
_MIN_PATIENCE_STEPS = 300
_PATIENCE_FRACTION = 0.4  # of the steps so far, since gains become ever rarer

# The memory use of training, for the daemon and the worker together.
_BASE_MEMORY_BYTES = 200e6  # without a model
_WEIGHT_COPIES = 25
_WEIGHT_COPIES_PER_PEER = 1.5
_BYTES_PER_WEIGHT = 4


class CandidateProgress(FrozenModel):
    """What a candidate trains and how far it has come. This is part of its checkpoint."""

    model_config = map_stored_names(evaluators_digest="judges")

    origin: str  # the digest of the trunk that training descends from
    blocks: tuple[str, ...]
    steps: int = 0
    best_score: float = -1.0
    gained_at: int = 0  # the step of the last significant gain in score
    evaluators_digest: str = ""  # identifies the holders on whose samples `best_score` is measured


class CandidateModel:
    """The latest, the running average and the best-scoring weights of a model in training."""

    def __init__(
        self,
        model: Model,
        progress: CandidateProgress,
        learning_rate: float,
        *,
        is_partial_round: bool = False,
    ) -> None:
        """For the few steps of a partial-label round, use Muon and a shorter warm-up."""
        self.model = model  # as neighbours load it; each request carries the current weights
        self.progress = progress
        self.layout = UpdateLayout(model, progress.blocks)
        self.step_count = progress.steps
        self._learning_rate = learning_rate
        self._optimiser = (
            Muon(learning_rate, self.layout.get_matrix_views)
            if is_partial_round
            else Adam(learning_rate)
        )
        self._warm_up_steps = _PARTIAL_ROUND_WARM_UP_STEPS if is_partial_round else _WARM_UP_STEPS
        self._weights = self.layout.flatten_weights(model.weights)
        self._average_weights = self._weights.copy()
        self._best_weights = self._weights.copy()
        # The first steps measure BatchNorm's statistics, if the model has none, which then stay
        # frozen. No gradient flows through them, and weights do not converge if they keep moving.
        is_measured = self.layout.has_measured_statistics(model)
        self.statistics_step_count = 0 if is_measured else 2 * len(self.layout.statistic_names)

    @classmethod
    def from_checkpoint(
        cls, model: Model, content: bytes, learning_rate: float
    ) -> "CandidateModel":
        arrays = unpack_arrays(content)
        progress = CandidateProgress.model_validate_json(arrays.pop("progress").tobytes())
        candidate = cls(model, progress, learning_rate)
        candidate._weights[:] = arrays.pop("weights")
        candidate._average_weights[:] = arrays.pop("average")
        candidate._best_weights[:] = arrays.pop("best")
        candidate._optimiser.set_state(
            {name.removeprefix("adam."): array for name, array in arrays.items()}
        )
        return candidate

    def to_checkpoint(self) -> tuple[Model, bytes]:
        progress = self.progress.model_copy(update={"steps": self.step_count})
        arrays = {
            "progress": np.frombuffer(progress.model_dump_json().encode(), np.uint8),
            "weights": self._weights,
            "average": self._average_weights,
            "best": self._best_weights,
            **{f"adam.{name}": array for name, array in self._optimiser.get_state().items()},
        }
        return self.model, pack_arrays(arrays)

    @property
    def is_stalled(self) -> bool:
        """Whether early stopping applies."""
        patience = max(_MIN_PATIENCE_STEPS, _PATIENCE_FRACTION * self.step_count)
        return self.step_count - self.progress.gained_at >= patience

    def serialize_weights(self, precision: WirePrecision) -> bytes:
        return self.layout.pack_values(self._weights, precision)

    def serialize_average(self) -> bytes:
        return pack_bfloat16(self._average_weights)

    def get_latest_model(self) -> Model:
        return self.model.with_weights(self.layout.create_views(self._weights.copy()))

    def get_best_model(self) -> Model:
        return self.model.with_weights(self.layout.create_views(self._best_weights.copy()))

    def apply_gradients(self, updates: Sequence[tuple[float, Array]]) -> None:
        """Take one step on the weighted mean of `updates`, which are (share, gradient) pairs."""
        total_share = sum(share for share, _ in updates)
        updates = [(share / total_share, gradient) for share, gradient in updates]
        mean_gradient = np.zeros_like(self._weights)
        for share, gradient in updates:
            mean_gradient += np.float32(share) * gradient
        self.step_count += 1
        optimiser_step_count = max(0, self.step_count - self.statistics_step_count)
        if optimiser_step_count:
            warm_up_factor = min(1.0, optimiser_step_count / self._warm_up_steps)
            self._optimiser.learning_rate = self._learning_rate * warm_up_factor
            trained_size = self.layout.trained_size
            self._optimiser.step(self._weights[:trained_size], mean_gradient[:trained_size])
        else:
            self._update_statistics(mean_gradient, updates)
        averaged_steps = min(_MAX_AVERAGED_STEPS, 1 + optimiser_step_count / 10)
        self._average_weights += (self._weights - self._average_weights) / averaged_steps

    def record_score(self, score: float, evaluators_digest: str) -> None:
        """Record the held-out score of the averaged weights.

        Scores from different evaluators are not comparable, so a new `evaluators_digest` makes
        `score` the best one without counting as a gain.
        """
        progress = self.progress
        is_comparable = progress.evaluators_digest in ("", evaluators_digest)
        best_score = progress.best_score if is_comparable else score
        if score >= best_score:
            self._best_weights[:] = self._average_weights
        has_gained = score > best_score + _MIN_SCORE_GAIN
        self.progress = progress.model_copy(
            update={
                "best_score": max(score, best_score),
                "gained_at": self.step_count if has_gained else progress.gained_at,
                "evaluators_digest": evaluators_digest,
            }
        )

    def _update_statistics(
        self, mean_update: Array, updates: Sequence[tuple[float, Array]]
    ) -> None:
        """Move BatchNorm's statistics towards those of all the neighbours' batches together."""
        pooled_views = self.layout.create_views(mean_update)
        for share, update in updates:
            batch_views = self.layout.create_views(update)
            for mean_name, variance_name in self.layout.statistic_names:
                mean_offset = batch_views[mean_name] - pooled_views[mean_name]
                pooled_views[variance_name] += share * np.square(mean_offset)
        trained_size = self.layout.trained_size
        statistics = self._weights[trained_size:]
        statistics += _STATISTICS_MOMENTUM * (mean_update[trained_size:] - statistics)


async def count_trained_weights(
    store: LearnerStore, stored_model: StoredModel, blocks: tuple[str, ...]
) -> int:
    """Return the number of weights that training `blocks` of `stored_model` updates."""
    return UpdateLayout(await asyncio.to_thread(store.load_model, stored_model), blocks).size


def describe_memory_shortage(
    total_memory_bytes: float, weight_count: int, peer_count: int, extra_bytes: int = 0
) -> str | None:
    """Return a message for the user if training would not fit in memory, and otherwise None.

    This has to be checked in advance, since no guard can limit the daemon once training begins.
    """
    copy_count = _WEIGHT_COPIES + _WEIGHT_COPIES_PER_PEER * peer_count
    weight_bytes = copy_count * _BYTES_PER_WEIGHT * weight_count
    required_bytes = _BASE_MEMORY_BYTES + weight_bytes + extra_bytes
    if required_bytes <= total_memory_bytes:
        return None
    return (
        f"training needs about {required_bytes / 1e6:,.0f} MB of memory, and the node has "
        f"{total_memory_bytes / 1e6:,.0f} MB; name fewer blocks in learning.blocks"
    )
