"""Optimisers that update flat float32 vectors in place."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

import numpy as np

from opl.trainers.core.model import Array

# Values updated together, so that every pass over a chunk stays in a 512 kB CPU cache.
_CHUNK_SIZE = 24_576


class Optimiser(Protocol):
    """A gradient descent rule. `learning_rate` may be changed between steps."""

    learning_rate: float

    def step(self, weights: Array, gradient: Array) -> None:
        """Update `weights` in place, and leave `gradient` unchanged."""

    def get_state(self) -> dict[str, Array]:
        """Return a copy of the optimiser's state, for a checkpoint."""

    def set_state(self, state: Mapping[str, Array]) -> None:
        """Restore a state that `get_state` returned."""


class _StatefulOptimiser:
    """An optimiser whose state is named arrays. Checkpoints store the arrays by these names."""

    def __init__(self, learning_rate: float) -> None:
        self.learning_rate = learning_rate
        self._state: dict[str, Array] = {}

    def get_state(self) -> dict[str, Array]:
        return {name: value.copy() for name, value in self._state.items()}

    def set_state(self, state: Mapping[str, Array]) -> None:
        self._state = {name: np.array(value) for name, value in state.items()}

    def _get_state_array(self, name: str, size: int, dtype: type = np.float32) -> Array:
        """Return the state array `name`, which is created as zeros on first use."""
        if name not in self._state:
            self._state[name] = np.zeros(size, dtype)
        return self._state[name]


class Sgd(_StatefulOptimiser):
    """Stochastic gradient descent with momentum."""

    def __init__(self, learning_rate: float, momentum: float = 0.9) -> None:
        super().__init__(learning_rate)
        self._momentum = momentum

    def step(self, weights: Array, gradient: Array) -> None:
        velocities = self._get_state_array("velocity", weights.size)
        for weight_chunk, gradient_chunk, velocity in _iter_chunks(weights, gradient, velocities):
            velocity *= self._momentum
            velocity += gradient_chunk
            weight_chunk -= np.float32(self.learning_rate) * velocity


class Adam(_StatefulOptimiser):
    """Adam (Kingma and Ba), with the published constants."""

    _MEAN_DECAY = 0.9
    _SQUARE_DECAY = 0.999
    _EPSILON = 1e-8

    def step(self, weights: Array, gradient: Array) -> None:
        step_counter = self._get_state_array("steps", 1, np.int64)
        step_counter += 1
        step_count = int(step_counter[0])
        # Both bias corrections are folded into two scalars, which saves passes over the weights.
        correction = math.sqrt(1 - self._SQUARE_DECAY**step_count)
        step_size = np.float32(self.learning_rate * correction / (1 - self._MEAN_DECAY**step_count))
        epsilon = self._EPSILON * correction
        means = self._get_state_array("mean", weights.size)
        squares = self._get_state_array("square", weights.size)
        chunks = _iter_chunks(weights, gradient, means, squares)
        for weight_chunk, gradient_chunk, mean, square in chunks:
            mean *= self._MEAN_DECAY
            mean += (1 - self._MEAN_DECAY) * gradient_chunk
            square *= self._SQUARE_DECAY
            square += (1 - self._SQUARE_DECAY) * np.square(gradient_chunk)
            weight_chunk -= step_size * mean / (np.sqrt(square) + epsilon)


class Muon(Adam):
    """Orthogonalised momentum for weight matrices (Jordan et al., 2024), and Adam for the rest.

    A matrix moves equally far along every singular direction of its gradient, so a step depends
    less on what one neighbour's samples have in common.
    """

    _MATRIX_RATE_FACTOR = 35.0  # times `learning_rate`, relative to the matrix's own scale
    # The published polynomial, whose iteration moves the singular values towards 1.
    _NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
    _NEWTON_SCHULZ_ITERATION_COUNT = 4

    def __init__(
        self, learning_rate: float, get_matrix_views: Callable[[Array], list[Array]]
    ) -> None:
        """Create an optimiser for the matrices that `get_matrix_views` selects from a vector."""
        super().__init__(learning_rate)
        self._get_matrix_views = get_matrix_views

    def step(self, weights: Array, gradient: Array) -> None:
        gradient = gradient.copy()
        velocities = self._get_state_array("velocity", weights.size)
        for matrix, matrix_gradient, velocity in zip(
            self._get_matrix_views(weights),
            self._get_matrix_views(gradient),
            self._get_matrix_views(velocities),
            strict=True,
        ):
            velocity *= self._MEAN_DECAY
            velocity += matrix_gradient
            scale = np.linalg.norm(matrix) / math.sqrt(min(matrix.shape))
            direction = self._orthogonalise_matrix(matrix_gradient + self._MEAN_DECAY * velocity)
            matrix -= self._MATRIX_RATE_FACTOR * self.learning_rate * scale * direction
            matrix_gradient[:] = 0  # excludes the matrix from the Adam step
        super().step(weights, gradient)

    def _orthogonalise_matrix(self, matrix: Array) -> Array:
        if len(matrix) > matrix.shape[1]:
            transposed: Array = self._orthogonalise_matrix(matrix.T).T
            return transposed
        linear, cubic, quintic = self._NEWTON_SCHULZ_COEFFICIENTS
        estimate: Array = matrix / (np.linalg.norm(matrix) + np.float32(1e-12))
        for _ in range(self._NEWTON_SCHULZ_ITERATION_COUNT):
            gram = estimate @ estimate.T
            estimate = linear * estimate + (cubic * gram + quintic * gram @ gram) @ estimate
        return estimate


class ProximalOptimiser:
    """Adds the gradient of FedProx's term, `mu` / 2 times the squared distance to `anchor`."""

    def __init__(self, optimiser: Optimiser, anchor: Array, mu: float) -> None:
        self.learning_rate = optimiser.learning_rate
        self._optimiser = optimiser
        self._anchor = anchor
        self._mu = np.float32(mu)

    def step(self, weights: Array, gradient: Array) -> None:
        total_gradient = weights - self._anchor
        total_gradient *= self._mu
        total_gradient += gradient
        self._optimiser.learning_rate = self.learning_rate
        self._optimiser.step(weights, total_gradient)

    def get_state(self) -> dict[str, Array]:
        return self._optimiser.get_state()

    def set_state(self, state: Mapping[str, Array]) -> None:
        self._optimiser.set_state(state)


OPTIMISERS: Mapping[str, Callable[[float], Optimiser]] = {"adam": Adam, "sgd": Sgd}


def _iter_chunks(*vectors: Array) -> Iterator[list[Array]]:
    for start in range(0, len(vectors[0]), _CHUNK_SIZE):
        yield [vector[start : start + _CHUNK_SIZE] for vector in vectors]
