"""The real computation in one process of a simulation, and the estimate of its cost on a board."""

import math
import pickle
from collections.abc import Collection, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np
from cachetools import LRUCache

from opl.daemon.config.settings import Settings
from opl.lab.sim.engine import FeatureCachingEngine
from opl.protocol.errors import InvalidInputError, translate_to_session_errors
from opl.protocol.limits import MEBIBYTE
from opl.protocol.messages import (
    ComputeRequest,
    EvaluationRequest,
    GradientRequest,
    SummaryRequest,
    TrainRequest,
)
from opl.protocol.schema import DataSchema
from opl.protocol.shards import compute_digest
from opl.protocol.text import format_list
from opl.trainers.core.model import Array, Model, Trunk
from opl.trainers.core.result_cache import RequestCaches
from opl.trainers.core.resumable import run_to_completion
from opl.trainers.data.catalog import Catalog
from opl.trainers.data.inventory import DataOptions, Inventory
from opl.trainers.engines.trace import trace_trunk
from opl.trainers.inference import iter_feature_batches
from opl.trainers.models.options import ModelSettings
from opl.trainers.models.source import create_initial_model
from opl.trainers.request_handler import (
    ReplyWithPayload,
    RequestHandler,
    SampleScope,
    compute_view_count,
)

_PASSES_PER_GRADIENT = 3  # forward, and backward to both the inputs and the weights
_HELD_OUT_FRACTION = 0.1

_MAX_OPEN_CATALOGS = 32
_MAX_CACHED_INITIAL_MODELS = 8
_RESULT_CACHE_BYTES = 96 * MEBIBYTE  # for each kind of result
_TEST_FEATURE_CACHE_BYTES = 128 * MEBIBYTE
_BATCH_MEMORY_BYTES = 256 * MEBIBYTE


@dataclass(frozen=True)
class SimulatedNode:
    """The constant description of a node."""

    index: int  # in the scenario
    settings: Settings
    goal: tuple[str, ...]
    inventory: Inventory
    index_path: Path  # the index of its scanned data
    gflops: float
    mbps: float


class SimulationBackend:
    """Answers requests and evaluates models.

    No cache changes a result, so it does not matter which process simulates which learner.
    """

    def __init__(self, root: Path, feature_directory: Path, test_path: Path, seed: int) -> None:
        self.engine = FeatureCachingEngine(feature_directory)
        self.test_catalog = Catalog(DataOptions(path=test_path), root / "test.index")
        self._summary_directory = root / "summaries"
        self._seed = seed
        self._catalogs: LRUCache[int, Catalog] = LRUCache(_MAX_OPEN_CATALOGS)
        self._initial_models: LRUCache[Hashable, Model] = LRUCache(_MAX_CACHED_INITIAL_MODELS)
        self._common_trunk_digests: set[str] = set()  # of initial trunks that several learners use
        self._request_caches = RequestCaches(_RESULT_CACHE_BYTES, _RESULT_CACHE_BYTES)
        self._flops_by_graph: dict[bytes, float] = {}
        self._test_features: LRUCache[Hashable, Array] = LRUCache(
            _TEST_FEATURE_CACHE_BYTES,
            getsizeof=lambda features: min(features.nbytes, _TEST_FEATURE_CACHE_BYTES),
        )

    def get_initial_model(self, settings: ModelSettings, schema: DataSchema) -> Model:
        key = (settings, schema)
        if key in self._initial_models:
            model = self._initial_models[key]
            self._common_trunk_digests.add(model.trunk.digest)
            return model
        model = create_initial_model(settings, schema, self._seed)
        self._initial_models[key] = model
        if model.trunk.architecture.pretrained:
            self.engine.frozen_trunk_digests.add(model.trunk.digest)
        return model

    def get_forward_flops(self, trunk: Trunk) -> float:
        """Return `count_forward_flops(trunk)`, which is cached for each graph."""
        if trunk.graph not in self._flops_by_graph:
            self._flops_by_graph[trunk.graph] = count_forward_flops(trunk)
        return self._flops_by_graph[trunk.graph]

    def create_request_handler(
        self, node: SimulatedNode, model: Model, shared: bool, rng: np.random.Generator
    ) -> RequestHandler:
        """Return a handler for the samples of `node`, or with `shared` only for the shared ones."""
        if node.index not in self._catalogs:
            if len(self._catalogs) == _MAX_OPEN_CATALOGS:
                _, evicted_catalog = self._catalogs.popitem()
                evicted_catalog.close()  # it reopens if a request handler still uses it
            self._catalogs[node.index] = Catalog(node.settings.data, node.index_path)
        data_version = _get_data_version(node, shared)
        scope = SampleScope(self._catalogs[node.index], model.trunk, shared, data_version)
        return RequestHandler(self.engine, model, scope, self._request_caches, rng)

    def handle_request(
        self,
        node: SimulatedNode,
        shared: bool,
        request_handler: RequestHandler,
        request: ComputeRequest,
        payload: bytes,
    ) -> ReplyWithPayload:
        """Return the reply, or raise the `SessionClosedError` that a daemon would send.

        A summary for a trunk that several learners use is computed once, and cached on disk for
        all processes. A failure of that cache is the host's, so it ends the simulation.
        """
        trunk_digest = request_handler.model.trunk.digest
        is_common_trunk = trunk_digest in self._common_trunk_digests
        if not (is_common_trunk and isinstance(request, SummaryRequest)):
            return _compute_reply(request_handler, request, payload)
        data_version = _get_data_version(node, shared)
        key = (node.index, data_version, trunk_digest, request.model_dump_json(), payload)
        cache_path = self._summary_directory / compute_digest(repr(key).encode())
        with suppress(FileNotFoundError):
            cached_reply: ReplyWithPayload = pickle.loads(cache_path.read_bytes())
            return cached_reply
        reply = _compute_reply(request_handler, request, payload)
        self._summary_directory.mkdir(exist_ok=True)
        with NamedTemporaryFile(dir=self._summary_directory, delete=False) as temporary_file:
            pickle.dump(reply, temporary_file)
        Path(temporary_file.name).rename(cache_path)
        return reply

    def count_correct_predictions(
        self, model: Model, goal: Collection[str]
    ) -> dict[str, tuple[int, int]]:
        """Return the correct and total counts for each label of `goal` in the test data."""
        sample_counts = self.test_catalog.inventory().labels
        counts = {label: (0, sample_counts[label]) for label in goal if label in sample_counts}
        if not counts:
            raise InvalidInputError(
                f"the test data has none of the goal's labels: {format_list(list(goal))}"
            )
        for label_index, label in enumerate(model.head.labels):
            if label in counts:
                features = self._get_test_features(model.trunk, label)
                predictions = model.head.compute_logits(features).argmax(axis=1)
                counts[label] = (int((predictions == label_index).sum()), len(predictions))
        return counts

    def _get_test_features(self, trunk: Trunk, label: str) -> Array:
        key = (trunk.digest, label)
        if key not in self._test_features:
            recipe = trunk.architecture.recipe
            extractor = self.engine.create_extractor(trunk)
            samples = self.test_catalog.select_samples(
                recipe, trunk.tokenizer, part="all", shared=False, labels=[label]
            )
            rows = np.arange(len(samples.targets))
            batches = iter_feature_batches(extractor, recipe, samples.read_batch, rows)
            self._test_features[key] = np.concatenate(list(batches))
        return self._test_features[key]


def _compute_reply(
    request_handler: RequestHandler, request: ComputeRequest, payload: bytes
) -> ReplyWithPayload:
    with translate_to_session_errors():
        return run_to_completion(
            request_handler.handle_request(request, payload, _BATCH_MEMORY_BYTES)
        )


def _get_data_version(node: SimulatedNode, shared: bool) -> str:
    return node.inventory.shared_version if shared else node.inventory.version


def compute_accuracy(prediction_counts: Mapping[str, tuple[int, int]]) -> float:
    """Return the overall accuracy for a result of `count_correct_predictions`."""
    correct_counts, sample_counts = zip(*prediction_counts.values(), strict=True)
    accuracy: float = sum(correct_counts) / sum(sample_counts)
    return accuracy


def count_forward_flops(trunk: Trunk) -> float:
    """Count the operations of one sample's convolutions and matrix products."""
    trace = trace_trunk(trunk, 1)
    product_count = trunk.architecture.width  # so that every model has a nonzero cost
    for node in trace.graph.nodes:
        if node.op_type == "Conv":
            kernel_size = math.prod(trace[node.input[1]].shape[1:])
            product_count += trace[node.output[0]].size * kernel_size
        elif node.op_type in ("MatMul", "Gemm"):
            product_count += trace[node.output[0]].size * trace[node.input[0]].shape[-1]
    return 2.0 * product_count


def estimate_forward_passes(
    request: ComputeRequest, sample_counts: Mapping[str, int], head_labels: tuple[str, ...]
) -> float:
    """Return the cost of `request`, in forward passes of one sample."""
    sample_count = sum(sample_counts.get(label, 0) for label in head_labels)
    match request:
        case SummaryRequest():
            fraction = _HELD_OUT_FRACTION if request.held_out else 1 - _HELD_OUT_FRACTION
            training_counts = [fraction * sample_counts.get(label, 0) for label in request.labels]
            if request.varied:
                return sum(count * compute_view_count(count) for count in training_counts)
            return sum(training_counts)
        case EvaluationRequest():
            return _HELD_OUT_FRACTION * sample_count
        case GradientRequest():
            return request.batch * (_PASSES_PER_GRADIENT if request.blocks else 1)
        case TrainRequest():
            training_count = (1 - _HELD_OUT_FRACTION) * sample_count
            processed_count = min(request.steps * request.batch, request.epochs * training_count)
            if request.blocks:
                return _PASSES_PER_GRADIENT * processed_count
            # A frozen trunk processes each sample once, and its features are cached.
            return min(processed_count, training_count)
