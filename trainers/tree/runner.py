"""Inference with a tree: one node on a batch, on any board, or the whole tree in one process."""

import math
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import replace

import numpy as np

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.model import Array, Model, Trunk
from opl.trainers.core.resumable import Resumable, run_to_completion
from opl.trainers.core.serialization import pack_bfloat16, unpack_bfloat16
from opl.trainers.data.transforms import DecodeTarget
from opl.trainers.engines.interface import Engine
from opl.trainers.engines.planner import estimate_forward_memory
from opl.trainers.inference import Classifier
from opl.trainers.tree.batches import BRANCH_INDEX_DTYPE, PREDICTION_DTYPE, split_by_branch
from opl.trainers.tree.node import TreeNode

TIMING_BATCH_SIZE = 4  # for every timing of a node

_CHUNK_SIZE = 16  # samples; between chunks a worker can run the batches of its other nodes
_MAX_FEATURE_MAGNITUDE = 1e30  # so that one overflowing sample cannot invalidate its batch


class TreeNodeRunner:
    """Runs the model of one tree node.

    If a runner in `loaded` has the same trunk, as siblings may, its engine session is shared.
    Pass `model` through `deduplicate_weights` first.
    """

    def __init__(
        self, engine: Engine, model: Model, loaded: "Iterable[TreeNodeRunner]" = ()
    ) -> None:
        self.trunk = model.trunk
        match = next((other for other in loaded if _is_same_trunk(other.trunk, model.trunk)), None)
        self._classifier: Classifier = (
            copy(match._classifier) if match else Classifier(engine, model)
        )
        self._classifier.head = model.head
        self._label_indices = {label: index for index, label in enumerate(model.head.labels)}
        self._sample_shape = model.trunk.architecture.recipe.shape
        self._sample_dtype = DecodeTarget(model.trunk.architecture.recipe).dtype

    def run_batch(
        self, content: bytes, sample_count: int, is_root: bool, branches: tuple[int, ...]
    ) -> Resumable[bytes]:
        """Run the node on `content`: raw samples for the root, and otherwise bfloat16 features.

        A leaf, whose `branches` is empty, returns its predictions. A router returns the branch
        index of each sample, followed by the features for its children.
        """
        if branches and len(branches) != len(self._label_indices):
            raise InvalidInputError(
                f"route must have a branch for each of the router's {len(self._label_indices)} "
                f"labels, got {len(branches)}"
            )
        batch = self._unpack_batch(content, sample_count, is_root)
        results: list[bytes] = []
        forwarded_features: list[bytes] = []
        for start in range(0, sample_count, _CHUNK_SIZE):
            if start:
                yield start / sample_count
            chunk = batch[start : start + _CHUNK_SIZE]
            with np.errstate(all="ignore"):
                if branches:
                    branch_bytes, feature_bytes = self._route_chunk(chunk, branches)
                    results.append(branch_bytes)
                    forwarded_features.append(feature_bytes)
                else:
                    results.append(self._classify_chunk(chunk))
        return b"".join(results + forwarded_features)

    def run_dummy_batch(self, sample_count: int) -> None:
        """Run the trunk on `sample_count` constant samples. A text has the maximum length."""
        self._classifier.extractor(np.ones((sample_count, *self._sample_shape), self._sample_dtype))

    def _unpack_batch(self, content: bytes, sample_count: int, is_root: bool) -> Array:
        shape = (sample_count, *self._sample_shape)
        if not is_root:
            return unpack_bfloat16(content, math.prod(shape)).reshape(shape)
        expected_bytes = math.prod(shape) * np.dtype(self._sample_dtype).itemsize
        if len(content) != expected_bytes:
            raise InvalidInputError(
                f"{sample_count} samples of shape {self._sample_shape} must be "
                f"{expected_bytes} bytes, got {len(content)}"
            )
        return np.frombuffer(content, self._sample_dtype).reshape(shape)

    def _route_chunk(self, chunk: Array, branches: tuple[int, ...]) -> tuple[bytes, bytes]:
        features = self._classifier.extractor(chunk)
        predictions = self._classifier.head.compute_logits(features).argmax(axis=1)
        limit = _MAX_FEATURE_MAGNITUDE
        if not np.abs(features).max() <= limit:  # also true for NaN
            features = np.nan_to_num(features, nan=limit).clip(-limit, limit)
        branch_indices = np.array(branches, BRANCH_INDEX_DTYPE)[predictions]
        return branch_indices.tobytes(), pack_bfloat16(features)

    def _classify_chunk(self, chunk: Array) -> bytes:
        records = [
            (
                self._label_indices[result["label"]],
                result["score"],
                result["unknown"],
                result["anomaly"],
            )
            for result in self._classifier.classify_batch(chunk)
        ]
        return np.array(records, PREDICTION_DTYPE).tobytes()


def estimate_node_memory(model: Model) -> int:
    """Return the bytes that a `TreeNodeRunner` needs for `model`."""
    return estimate_forward_memory(model.trunk, 1) + 2 * model.head.weight.nbytes


def deduplicate_weights(model: Model, loaded: Iterable[TreeNodeRunner]) -> Model:
    """Return `model` with each trunk weight replaced by an equal array of `loaded`, if any.

    Every leaf has the trunk's last layers, so this keeps one copy of them in memory.
    """
    weights = dict(model.trunk.weights)
    for runner in loaded:
        for name, loaded_weight in runner.trunk.weights.items():
            weight = weights.get(name)
            if weight is None or weight is loaded_weight:
                continue
            if weight.dtype == loaded_weight.dtype and np.array_equal(weight, loaded_weight):
                weights[name] = loaded_weight
    return replace(model, trunk=replace(model.trunk, weights=weights))


def _is_same_trunk(first: Trunk, second: Trunk) -> bool:
    """Compare two trunks whose weights have been deduplicated."""
    if replace(first, weights={}) != replace(second, weights={}):
        return False
    return all(weight is second.weights.get(name) for name, weight in first.weights.items())


class LocalTreeClassifier:
    """Runs a whole tree in one process.

    Nodes exchange the same bytes as between boards, so the predictions are the same.
    """

    def __init__(self, engine: Engine, root: TreeNode, load_model: Callable[[str], Model]) -> None:
        self._root = root
        self._runners: dict[str, TreeNodeRunner] = {}
        for node in root.iter_nodes():
            model = deduplicate_weights(load_model(node.model), self._runners.values())
            self._runners[node.model] = TreeNodeRunner(engine, model, self._runners.values())

    def classify_batch(self, batch: Array) -> Array:
        """Return an array of `PREDICTION_DTYPE`."""
        return self._run_subtree(self._root, batch.tobytes(), len(batch))

    def _run_subtree(self, node: TreeNode, content: bytes, sample_count: int) -> Array:
        runner = self._runners[node.model]
        output = run_to_completion(
            runner.run_batch(content, sample_count, node is self._root, node.branch_indices)
        )
        if not node.children:
            return np.frombuffer(output, PREDICTION_DTYPE)
        predictions = np.empty(sample_count, PREDICTION_DTYPE)
        for branch, rows, features in split_by_branch(output, sample_count):
            predictions[rows] = self._run_subtree(node.children[branch], features, len(rows))
        return predictions
