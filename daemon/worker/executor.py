"""The execution of jobs in a worker. Each job imports only the libraries that it needs."""

import hashlib
import os
from collections.abc import Callable, Hashable
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np
from cachetools import Cache, LRUCache

from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.runtime.allocator import freeze_gc_and_limit_arenas, release_free_memory
from opl.daemon.storage.blob_store import BlobStore
from opl.daemon.worker import jobs
from opl.daemon.worker.memory_budget import WorkerMemoryBudget, count_weight_bytes
from opl.protocol.errors import OplError, StorageError
from opl.protocol.limits import MAX_SESSIONS
from opl.protocol.messages import ComputeReply, GradientRequest, SummaryReply, TrainRequest
from opl.protocol.shards import ModelManifest, compute_digest
from opl.trainers.core.atomic_io import write_atomically
from opl.trainers.core.model import ImageView, Model, Trunk
from opl.trainers.core.result_cache import RequestCaches
from opl.trainers.core.resumable import Resumable
from opl.trainers.core.serialization import pack_model, unpack_architecture
from opl.trainers.data.catalog import Catalog
from opl.trainers.data.inventory import Inventory
from opl.trainers.engines.interface import Differentiator, Engine, FeatureExtractor
from opl.trainers.engines.load import load_engine
from opl.trainers.review.result_types import LikelyMislabel

if TYPE_CHECKING:
    from opl.daemon.worker.predictor import Predictor
    from opl.trainers.request_handler import RequestHandler

# What `RoleSpec.job_handler` names. It returns the job's result and the result's payload.
RoleJobHandler: TypeAlias = Callable[["JobExecutor", Any, bytes], Resumable[tuple[object, bytes]]]

_LOADING_COPIES = 3  # of a model's bytes, while it is read and unpacked
_TRAINING_COPIES = 5  # of the weights in a long job: start, current, momentum and gradients
_MAX_REQUEST_HANDLERS = 2 * MAX_SESSIONS


class _DeferredEngine:
    """The `Engine` of one request handler. With all features cached, ONNX is never imported."""

    def __init__(self, executor: "JobExecutor", trunk: Trunk) -> None:
        self.provider = executor.provider or ""
        self.gpu_bytes = executor.gpu_bytes
        self._executor = executor
        self._trunk = trunk

    def create_extractor(self, trunk: Trunk) -> FeatureExtractor:
        if trunk is self._trunk:
            return self._executor.get_extractor(trunk)
        return self._executor.engine.create_extractor(trunk)

    def create_differentiator(
        self, model: Model, blocks: tuple[str, ...], **options: Any
    ) -> Differentiator:
        return self._executor.engine.create_differentiator(model, blocks, **options)


class JobExecutor:
    """Runs jobs, and holds what they share: the catalog, the engine and the loaded models."""

    def __init__(self, config: jobs.WorkerConfig, get_budget_bytes: Callable[[], int]) -> None:
        self.config = config
        self.directory = NodeDirectory(config.node_directory)
        self.blob_store = BlobStore(self.directory.blobs_path)
        self._loaded_engine: Engine | None = None
        self._memory_budget = WorkerMemoryBudget(lambda: get_budget_bytes() - self.gpu_bytes)
        self._inventory: Inventory | None = None
        self._request_handlers: LRUCache[Hashable, RequestHandler] = LRUCache(_MAX_REQUEST_HANDLERS)
        self._request_caches = RequestCaches()
        self._validated_trunks: WeakValueDictionary[int, Trunk] = WeakValueDictionary()  # by `id`
        self._last_extractor: tuple[Trunk, FeatureExtractor] | None = None

    @property
    def provider(self) -> str | None:
        return self._loaded_engine.provider if self._loaded_engine else None

    @property
    def gpu_bytes(self) -> int:
        return self._loaded_engine.gpu_bytes if self._loaded_engine else 0

    @cached_property
    def catalog(self) -> Catalog:
        return Catalog(self.config.data, self.directory.index_path)

    @cached_property
    def engine(self) -> Engine:
        config = self.config
        engine = load_engine(config.engine, config.thread_count, config.gpu, self.get_batch_memory)
        self._loaded_engine = engine
        freeze_gc_and_limit_arenas()
        return engine

    def get_extractor(self, trunk: Trunk) -> FeatureExtractor:
        """Validate `trunk` and prepare it for inference, or reuse the previous call's session."""
        if self._last_extractor is None or self._last_extractor[0] is not trunk:
            self._last_extractor = None  # frees the old session before the new one exists
            self._validate_trunk(trunk)
            self._last_extractor = trunk, self.engine.create_extractor(trunk)
        return self._last_extractor[1]

    def get_batch_memory(self) -> int:
        """Return the bytes that one training batch may use."""
        return self._memory_budget.get_batch_bytes()

    def run_job(self, job: jobs.Job[Any], payload: bytes) -> Resumable[tuple[object, bytes]]:
        """Run `job` in slices, and return its result and the result's payload."""
        match job:
            case jobs.ScanJob():
                return (yield from self._scan_data(job)), b""
            case jobs.CreateModelJob():
                return self._create_model(job), b""
            case jobs.RebuildShardsJob():
                self._rebuild_shards(job)
            case jobs.ValidateModelJob():
                self._validate_trunk(self._load_model(job.model_id).trunk)
            case jobs.VerifyModelJob():
                self._verify_model(job)
            case jobs.AnswerRequestJob():
                return (yield from self._answer_request(job, payload))
            case jobs.PredictJob():
                return self._predictor.classify_file(job, payload), b""
            case jobs.PreviewJob():
                return self._render_preview(job, payload)
            case jobs.FindMislabelsJob():
                return (yield from self._find_mislabels(job)), b""
            case jobs.RoleJob():
                self._last_extractor = None  # the budget has no share for it
                handle_job: RoleJobHandler = resolve_name(self.config.job_handlers[job.role_name])
                return (yield from handle_job(self, job, payload))
            case _:
                raise TypeError(f"no handler for job class {type(job).__name__}")
        return None, b""

    @cached_property
    def _predictor(self) -> "Predictor":
        from opl.daemon.worker.predictor import Predictor
        from opl.trainers.camera.samples import CameraSource

        camera_source = CameraSource(self.config.data, self.directory.index_path, may_store=True)
        return Predictor(self.blob_store, self.config.thread_count, self.config.gpu, camera_source)

    def _render_preview(self, job: jobs.PreviewJob, content: bytes) -> tuple[str, bytes]:
        from opl.trainers.data.formats import read_sample_file
        from opl.trainers.review import previews

        if job.file_name is not None and self.config.data.path:
            content = read_sample_file(self.config.data.path / os.fsdecode(job.file_name))
        elif job.sample:
            # Another process scans the data, and may replace the index.
            with closing(Catalog(self.config.data, self.directory.index_path)) as catalog:
                return previews.render_collection_sample(catalog, *job.sample, job.view)
        return previews.render_file(content, job.suffix, job.kind, job.view, job.box)

    def _find_mislabels(self, job: jobs.FindMislabelsJob) -> Resumable[list[LikelyMislabel]]:
        from opl.trainers.review.mislabels import find_mislabels

        version = self.catalog.inventory().version
        request_handler = self._create_request_handler(job.model_id, False, version)
        return (yield from find_mislabels(*(yield from request_handler.open_all_samples())))

    def _scan_data(self, job: jobs.ScanJob) -> Resumable[Inventory]:
        changed_paths = None
        if job.changed_paths is not None:
            changed_paths = [Path(os.fsdecode(path)) for path in job.changed_paths]
        self.catalog.model_rate_hz = job.model_rate_hz
        self.catalog.min_shared_samples = job.min_shared_samples
        yield from self.catalog.scan_files(changed_paths)
        self._inventory = self.catalog.inventory()
        return self._inventory

    def _create_model(self, job: jobs.CreateModelJob) -> str:
        from opl.trainers.models.source import create_initial_model

        model = create_initial_model(
            job.model_settings, job.data_schema, job.seed, is_single_label=job.is_single_label
        )
        return self.blob_store.write_model(model, self.blob_store.create_pin())

    def _rebuild_shards(self, job: jobs.RebuildShardsJob) -> None:
        from opl.trainers.models.source import rebuild_initial_model

        self._memory_budget.require_capacity(_LOADING_COPIES * job.manifest.size_bytes)
        expected_digests = set(job.manifest.digests)
        pin = self.blob_store.create_pin()

        def store_shard_if_expected(shard: bytes) -> str:
            digest = compute_digest(shard)
            if digest in expected_digests:
                self.blob_store.write_blob(shard, pin)
            return digest

        # An invalid architecture is reported later, when the whole model is validated.
        with suppress(OplError, ValueError, IndexError):
            architecture = unpack_architecture(job.manifest, self.blob_store.read_blob)
            if model := rebuild_initial_model(architecture, job.seed):
                ModelManifest.from_parts(pack_model(model), store_shard_if_expected)

    def _verify_model(self, job: jobs.VerifyModelJob) -> None:
        from opl.trainers.models.verification import verify_trunk

        trunk = self._load_model(job.model_id).trunk
        self._validate_trunk(trunk)
        has_region = self.config.data.region is not None
        verify_trunk(trunk, job.data_schema, job.model_settings, job.seed, has_region=has_region)

    def _load_model(self, model_id: str) -> Model:
        """Load a model that may come from a peer. A trunk that is in use is shared with it."""
        manifest = self.blob_store.read_manifest(model_id)
        self._memory_budget.require_capacity(_LOADING_COPIES * manifest.size_bytes)
        model = self.blob_store.read_model(model_id)
        for loaded_model in self._list_loaded_models():
            trunk = loaded_model.trunk
            if (
                trunk.architecture == model.trunk.architecture
                and trunk.digest == model.trunk.digest
            ):
                return Model(trunk, model.head)
        return model

    def _validate_trunk(self, trunk: Trunk) -> None:
        if id(trunk) not in self._validated_trunks:
            from opl.trainers.engines.planner import estimate_forward_memory
            from opl.trainers.models.validation import validate_trunk

            validate_trunk(trunk)
            self._memory_budget.require_capacity(estimate_forward_memory(trunk, 1))
            self._validated_trunks[id(trunk)] = trunk

    def _answer_request(
        self, job: jobs.AnswerRequestJob, payload: bytes
    ) -> Resumable[tuple[ComputeReply, bytes]]:
        self._inventory = self._inventory or self.catalog.inventory()
        data_version = (
            self._inventory.shared_version if job.shared_only else self._inventory.version
        )
        cache_key = job.model_id, job.shared_only, job.is_private, data_version
        if cache_key not in self._request_handlers:
            self._request_handlers[cache_key] = self._create_request_handler(
                job.model_id, job.shared_only, data_version, is_private=job.is_private
            )
        request_handler = self._request_handlers[cache_key]
        self._evict_request_handlers()
        if payload or isinstance(job.request, GradientRequest | TrainRequest):
            self._last_extractor = None  # training needs the memory
            self._validate_trunk(request_handler.model.trunk)

        reserved_bytes = 0
        if not isinstance(job.request, GradientRequest):
            reserved_bytes = _TRAINING_COPIES * count_weight_bytes(request_handler.model)
        while not self._memory_budget.can_reserve(reserved_bytes):
            yield 0.0
        self._memory_budget.reserved_bytes += reserved_bytes
        try:
            batch_bytes = self.get_batch_memory()
            reply, content = yield from request_handler.handle_request(
                job.request, payload, batch_bytes
            )
            if isinstance(reply, SummaryReply):
                reply = reply.model_copy(update={"trunk": request_handler.model.trunk.digest})
                if not job.shared_only:
                    self._save_view(request_handler.view)
            return reply, content
        finally:
            self._memory_budget.reserved_bytes -= reserved_bytes
            if isinstance(job.request, TrainRequest) and not payload:
                self._request_handlers.pop(cache_key, None)  # the next round loads another model
            if reserved_bytes:
                release_free_memory()

    def _save_view(self, view: ImageView | None) -> None:
        """Store `view` for the status, if it has changed."""
        path = self.config.view_path
        with suppress(OSError, StorageError):
            if view is None:
                path.unlink(missing_ok=True)
            elif not path.exists() or path.read_bytes() != view.model_dump_json().encode():
                write_atomically(path, view.model_dump_json().encode(), sync=False)

    def _create_request_handler(
        self, model_id: str, shared_only: bool, data_version: str, *, is_private: bool = False
    ) -> "RequestHandler":
        from opl.trainers.request_handler import RequestHandler, SampleScope

        model = self._load_model(model_id)
        if shared_only:  # the node's own learner may be answered from the cache alone
            self._validate_trunk(model.trunk)
        scope = SampleScope(
            self.catalog, model.trunk, shared_only, data_version, self.catalog.cache
        )
        engine = _DeferredEngine(self, model.trunk)
        if is_private:
            from opl.trainers.private_handler import PrivateRequestHandler

            secret = hashlib.sha256(b"surrogates" + self.directory.key_path.read_bytes()).digest()
            return PrivateRequestHandler(engine, model, scope, self._request_caches, secret)
        return RequestHandler(engine, model, scope, self._request_caches, np.random.default_rng())

    def _evict_request_handlers(self) -> None:
        """Drop the least recently used until their models fit the budget, or one is left."""
        while True:
            bytes_by_trunk = {
                id(model.trunk): count_weight_bytes(model) for model in self._list_loaded_models()
            }
            self._memory_budget.model_bytes = sum(bytes_by_trunk.values())
            if len(self._request_handlers) == 1 or not self._memory_budget.is_model_share_exceeded:
                return
            self._last_extractor = None
            self._request_handlers.popitem()

    def _list_loaded_models(self) -> list[Model]:
        # `LRUCache.values` would count as a use of every entry.
        handlers = self._request_handlers
        return [Cache.__getitem__(handlers, key).model for key in handlers]
