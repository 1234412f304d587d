"""The worker's handlers for the jobs of the enrichment client and server."""

import shutil
from contextlib import closing
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from opl.daemon.enrichment import contexts, jobs
from opl.daemon.enrichment.context_store import ContextStore
from opl.daemon.storage.blob_store import BlobStore
from opl.daemon.worker.executor import JobExecutor
from opl.protocol.errors import DISK_RETRY_SECONDS, InvalidInputError, UnavailableError
from opl.protocol.limits import MEBIBYTE, MIN_SHARED_SAMPLES
from opl.trainers.camera.samples import crop_to_view
from opl.trainers.core.resumable import Resumable
from opl.trainers.data.samples import group_rows_by_label
from opl.trainers.enrichment.directory import MAX_DIRECTORY_BYTES, estimate_max_directory_bytes
from opl.trainers.enrichment.pool import build_encoded_pool
from opl.trainers.inference import iter_feature_batches

_DISK_SPACE_FACTOR = 2  # the free space that a build needs, in multiples of the pool's features


def handle_client_job(
    executor: JobExecutor, job: jobs.EnrichmentClientJob[Any], payload: bytes
) -> Resumable[tuple[object, bytes]]:
    """Run `job` on the context store, and commit its changes if it succeeds."""
    result: object = None
    result_payload = b""
    with closing(ContextStore(executor.directory.path)) as context_store:
        match job:
            case jobs.CreateContextsJob():
                contexts.create_contexts(executor.catalog, context_store, job)
            case jobs.SelectLatestContextsJob():
                context_store.select_latest_contexts()
            case jobs.PlanEnrichmentJob():
                planner = contexts.EnrichmentPlanner(executor, context_store, job)
                result, result_payload = yield from planner.plan_next_step(payload)
            case jobs.StoreDrawJob():
                contexts.validate_and_store_draw(context_store, job, payload)
            case jobs.SummariseDrawsJob():
                summary = yield from contexts.summarise_draws(context_store, job)
                result, result_payload = dict(summary.counts), summary.to_bytes()
            case _:
                raise TypeError(f"no handler for job class {type(job).__name__}")
        context_store.commit()
    return result, result_payload


def handle_server_job(
    executor: JobExecutor, job: jobs.BuildDirectoryJob, _payload: bytes
) -> Resumable[tuple[jobs.BuiltDirectory, bytes]]:
    """Build a cluster directory from the pool. Clients are sent the error messages."""
    trunk = executor.blob_store.read_model(job.model_id).trunk
    inventory = executor.catalog.inventory()
    recipe, width = trunk.architecture.recipe, trunk.architecture.width
    pool_samples = executor.catalog.select_samples(recipe, trunk.tokenizer, part="all", shared=True)
    sample_count = len(pool_samples.keys)
    _validate_pool_size(sample_count, len(pool_samples.labels), width)
    cache = BlobStore(executor.directory.path / jobs.DIRECTORY_CACHE_PATH)
    feature_bytes = np.dtype(np.float32).itemsize * sample_count * width
    _require_disk_space(cache, _DISK_SPACE_FACTOR * feature_bytes)

    samples = yield from crop_to_view(
        pool_samples, executor.catalog, executor.engine, trunk, shared=True
    )
    with TemporaryFile(dir=cache.directory) as file:
        extractor = executor.engine.create_extractor(trunk)
        rows = np.arange(sample_count)
        for batch in iter_feature_batches(extractor, recipe, samples.read_batch, rows):
            file.write(batch.tobytes())
            yield file.tell() / feature_bytes
        del extractor  # clustering needs its memory
        file.flush()
        features = np.asarray(np.memmap(file, np.float32, "r", shape=(sample_count, width)))
        # With a fixed seed, a directory that was evicted is rebuilt with the same digest.
        rng = np.random.default_rng(0)
        pool = yield from build_encoded_pool(features, group_rows_by_label(samples), rng)

    pin = cache.create_pin()
    built_directory = jobs.BuiltDirectory(
        directory=cache.write_blob(pool.directory.to_bytes(), pin),
        codes=cache.write_blob(pool.to_bytes(), pin),
        width=width,
        version=inventory.shared_version,
        counts=inventory.shared,
    )
    return built_directory, b""


def _validate_pool_size(sample_count: int, label_count: int, width: int) -> None:
    if not sample_count:
        raise InvalidInputError(
            f"the pool has no shared label with at least {MIN_SHARED_SAMPLES} samples"
        )
    if estimate_max_directory_bytes(label_count, width) > MAX_DIRECTORY_BYTES:
        raise InvalidInputError(
            f"a directory of {label_count} labels and {width} features would exceed "
            f"{MAX_DIRECTORY_BYTES // MEBIBYTE} MiB; list fewer labels in the server's data.share"
        )


def _require_disk_space(cache: BlobStore, required_bytes: int) -> None:
    if shutil.disk_usage(cache.directory).free < required_bytes:
        raise UnavailableError(
            f"the server's disk lacks the {required_bytes} free bytes for the pool's features",
            "disk",
            DISK_RETRY_SECONDS,
        )
