"""The worker's handler for adaptation jobs: save the drift reference, and adapt to later data."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from opl.daemon.adaptation.jobs import (
    AdaptationJob,
    AdaptationResult,
    AdaptOnDriftJob,
    AdaptOnRequestJob,
    SaveDriftReferenceJob,
)
from opl.daemon.worker.executor import JobExecutor
from opl.protocol.errors import OplError
from opl.trainers.adaptation.drift import DriftReference, compute_sample_fingerprints
from opl.trainers.adaptation.outcome import MIN_ADAPTATION_SAMPLES
from opl.trainers.adaptation.subsets import (
    SampleSubset,
    extract_sample_features,
    interleave_rows,
    subsample_evenly,
)
from opl.trainers.camera.samples import crop_to_view
from opl.trainers.core.atomic_io import write_atomically
from opl.trainers.core.model import Array, Model
from opl.trainers.core.resumable import Resumable
from opl.trainers.core.serialization import unpack_arrays
from opl.trainers.data.samples import Samples
from opl.trainers.data.sharing import SplitName

_MAX_COMPARED_SAMPLES = 200  # of the new samples, against the reference
_MAX_TRAINED_SAMPLES = 500  # of the new samples; as many old ones are added


@dataclass(frozen=True)
class _DriftCheck:
    """The node's training samples, divided at the drift reference and compared with it."""

    model: Model  # from which an adaptation starts
    samples: Samples
    new_rows: Array
    old_rows: Array
    was_compared: bool = False  # false without a reference, or with too few new samples
    has_drifted: bool = False


def handle_job(
    executor: JobExecutor,
    job: SaveDriftReferenceJob | AdaptOnDriftJob | AdaptOnRequestJob,
    payload: bytes,
) -> Resumable[tuple[AdaptationResult | None, bytes]]:
    match job:
        case SaveDriftReferenceJob():
            _save_reference(executor, job, payload)
            return None, b""
        case AdaptOnDriftJob():
            return (yield from _adapt_on_drift(executor, job)), b""
        case AdaptOnRequestJob():
            return (yield from _adapt_on_request(executor, job)), b""


def _save_reference(executor: JobExecutor, job: SaveDriftReferenceJob, payload: bytes) -> None:
    model = executor.blob_store.read_model(job.model_id)
    head = model.head
    means_by_label = dict(zip(job.counts, unpack_arrays(payload)["means"], strict=True))
    zero_mean = np.zeros_like(head.weight[0])
    counts = np.array([job.counts.get(label, 0) for label in head.labels], np.float32)
    means = np.array([means_by_label.get(label, zero_mean) for label in head.labels], np.float32)
    fingerprints = compute_sample_fingerprints(_select_samples(executor, model, "all"))
    reference = DriftReference(head, fingerprints, counts, means)
    write_atomically(_get_reference_path(executor), reference.to_bytes(), sync=False)


def _adapt_on_drift(executor: JobExecutor, job: AdaptOnDriftJob) -> Resumable[AdaptationResult]:
    min_new_samples = max(job.min_new_samples, MIN_ADAPTATION_SAMPLES)
    check = yield from _check_drift(executor, job.model_id, min_new_samples)
    if not check.has_drifted:
        return AdaptationResult(new_sample_count=len(check.new_rows))
    return (yield from _adapt_to_new_samples(executor, job, check, blocks=None))


def _adapt_on_request(executor: JobExecutor, job: AdaptOnRequestJob) -> Resumable[AdaptationResult]:
    check = yield from _check_drift(executor, job.model_id, MIN_ADAPTATION_SAMPLES)
    if not check.was_compared:
        all_rows = np.arange(len(check.samples.targets))
        check = replace(check, new_rows=all_rows, old_rows=np.empty(0, all_rows.dtype))
    return (yield from _adapt_to_new_samples(executor, job, check, job.blocks))


def _check_drift(
    executor: JobExecutor, model_id: str, min_new_samples: int
) -> Resumable[_DriftCheck]:
    model = executor.blob_store.read_model(model_id)
    reference = _load_reference(executor, model)
    samples = _select_samples(executor, model, "train")  # held-out samples decide the promotion
    samples = yield from crop_to_view(
        samples, executor.catalog, executor.engine, model.trunk, shared=False
    )
    if reference:
        is_new = reference.compute_new_sample_mask(samples)
    else:
        is_new = np.ones(len(samples.targets), bool)
    check = _DriftCheck(model, samples, np.flatnonzero(is_new), np.flatnonzero(~is_new))
    if reference is None or len(check.new_rows) < min_new_samples:
        return check

    subset = SampleSubset(samples, subsample_evenly(check.new_rows, _MAX_COMPARED_SAMPLES))
    features = yield from extract_sample_features(executor.engine, model.trunk, subset)
    return replace(
        check,
        # The served head has been solved with the new samples, which hides their shift.
        model=replace(model, head=reference.head),
        was_compared=True,
        has_drifted=reference.compute_drift_score(subset, features) >= 1,
    )


def _adapt_to_new_samples(
    executor: JobExecutor, job: AdaptationJob, check: _DriftCheck, blocks: tuple[str, ...] | None
) -> Resumable[AdaptationResult]:
    from opl.trainers.adaptation.adapter import AdaptationOptions, adapt_model

    # The promotion check evaluates old and new samples alike, so both are trained on.
    new_rows = subsample_evenly(check.new_rows, _MAX_TRAINED_SAMPLES)
    old_rows = subsample_evenly(check.old_rows, len(new_rows))
    subset = SampleSubset(check.samples, interleave_rows(new_rows, old_rows))
    options = AdaptationOptions(
        job.candidate_blocks,
        blocks,
        memory_bytes=executor.get_batch_memory(),
        drift_detected=check.has_drifted,
    )
    model, outcome = yield from adapt_model(executor.engine, check.model, subset, options)
    model_id = ""
    if outcome.changed:
        model_id = executor.blob_store.write_model(model, executor.blob_store.create_pin())
    return AdaptationResult(
        new_sample_count=len(check.new_rows), outcome=outcome, model_id=model_id
    )


def _load_reference(executor: JobExecutor, model: Model) -> DriftReference | None:
    """Return None if the reference is absent, corrupt or of another feature width."""
    try:
        content = _get_reference_path(executor).read_bytes()
        return DriftReference.from_bytes(content, model.head.weight.shape[1])
    except (OplError, FileNotFoundError, KeyError):
        return None


def _select_samples(executor: JobExecutor, model: Model, split: SplitName) -> Samples:
    trunk = model.trunk
    return executor.catalog.select_samples(
        trunk.architecture.recipe,
        trunk.tokenizer,
        part=split,
        shared=False,
        labels=model.head.labels,
    )


def _get_reference_path(executor: JobExecutor) -> Path:
    return executor.directory.index_path / "drift.safetensors"
