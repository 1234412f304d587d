"""The interface that every engine implements."""

from dataclasses import dataclass
from typing import Protocol

from opl.trainers.core.model import Array, Model, Trunk, Weights


@dataclass(frozen=True)
class BatchGradient:
    """The loss, gradients and BatchNorm statistics of one batch."""

    loss: float  # mean cross-entropy
    gradients: Weights  # of `loss`, for each trained weight
    # The batch's mean and variance at each BatchNorm of a trained block, under the names of that
    # layer's running mean and variance.
    statistics: Weights


class FeatureExtractor(Protocol):
    """A trunk prepared for inference."""

    def __call__(self, inputs: Array) -> Array:
        """Compute the trunk's features for a batch of any size."""


class Differentiator(Protocol):
    """A model prepared for training its head and some of its blocks."""

    has_prefix: bool  # whether frozen layers come first, so that `compute_prefix` is worth caching

    def compute_prefix(self, inputs: Array) -> tuple[Array, ...]:
        """Run the frozen layers below the first trained one. Each output has a row per sample."""

    def get_min_normalisation_batch_size(self, batch_size: int) -> int:
        """Return the size of the smallest micro-batch that is normalised with its own statistics.

        The result is `batch_size` if no BatchNorm uses the batch's statistics.
        """

    def compute_gradient(
        self, weights: Weights, prefix_outputs: tuple[Array, ...], targets: Array
    ) -> BatchGradient:
        """Differentiate the loss at `weights`: the trained weights and their blocks' statistics.

        `prefix_outputs` comes from `compute_prefix`, and `targets` has each sample's label index.
        """


class Engine(Protocol):
    """Prepares models for inference and for training."""

    @property
    def provider(self) -> str:
        """ONNX Runtime's name for CUDA once any computation uses it, otherwise for the CPU."""

    @property
    def gpu_bytes(self) -> int:
        """The GPU memory that the process holds, which its resident size does not include."""

    def create_extractor(self, trunk: Trunk) -> FeatureExtractor:
        """Prepare `trunk` for inference."""

    def create_differentiator(
        self,
        model: Model,
        blocks: tuple[str, ...],
        *,
        shared_statistics: bool,
        memory_limit_bytes: int,
    ) -> Differentiator:
        """Prepare `model` for training `blocks`. Batches are split to fit `memory_limit_bytes`.

        With `shared_statistics`, BatchNorm normalises with the mean and variance among the
        weights, as joint steps require. Otherwise it uses the batch's statistics.
        """
