"""Adaptation without labels, which can only recompute the BatchNorm statistics.

Samples of only a few labels also shift the statistics. Recomputing them then changes few
predictions in the first block, but greatly reduces the accuracy in later blocks.
"""

from dataclasses import dataclass

import numpy as np

from opl.protocol.errors import InvalidInputError
from opl.trainers.adaptation.normalisation import (
    MAX_STATISTICS_SAMPLES,
    has_batch_norm_statistics,
    recompute_batch_norm_statistics,
)
from opl.trainers.adaptation.outcome import MIN_ADAPTATION_SAMPLES, AdaptationOutcome
from opl.trainers.camera.samples import read_cropped_inputs
from opl.trainers.core.model import Array, Model, Trunk, compute_log_distances
from opl.trainers.core.resumable import Resumable
from opl.trainers.data.inventory import DataOptions
from opl.trainers.engines.interface import Engine

_MIN_CHANGED_FRACTION = 0.25  # of the predictions, as evidence of an input shift
_MIN_LABEL_COVERAGE = 0.7  # the perplexity of the predictions, as a fraction of the label count


@dataclass(frozen=True)
class _UnlabelledPredictions:
    label_indices: Array
    mean_log_angle: float  # from the centre of the predicted label; zero if the head has no bounds


def adapt_unlabelled(
    engine: Engine, model: Model, inputs: Array, seed: int
) -> Resumable[tuple[Model, AdaptationOutcome]]:
    """Recompute the statistics on `inputs`. Return `model` itself unless that corrects a shift."""

    def reject_adaptation(reason: str) -> tuple[Model, AdaptationOutcome]:
        return model, AdaptationOutcome(reasons=(reason,), samples=len(inputs))

    blocks = model.trunk.architecture.block_names
    if not has_batch_norm_statistics(model.trunk, blocks[:1]):
        return reject_adaptation(
            "the model's first block has no BatchNorm, so adaptation needs labels"
        )

    rows = np.random.default_rng(seed).permutation(len(inputs))
    read_batch = inputs.__getitem__
    adapted_model = yield from recompute_batch_norm_statistics(model, blocks[:1], read_batch, rows)
    before = _predict_labels(engine, model, inputs)
    after = _predict_labels(engine, adapted_model, inputs)
    changed_fraction = np.mean(before.label_indices != after.label_indices)
    frequencies = np.unique(after.label_indices, return_counts=True)[1] / len(inputs)
    perplexity = np.exp(-frequencies @ np.log(frequencies))
    covers_labels = perplexity >= _MIN_LABEL_COVERAGE * len(model.head.labels)
    if changed_fraction >= _MIN_CHANGED_FRACTION and covers_labels:
        adapted_model = yield from recompute_batch_norm_statistics(model, blocks, read_batch, rows)
        after = _predict_labels(engine, adapted_model, inputs)

    # A pretrained trunk's statistics come from other data. Its head depends on that mismatch, and
    # fails with the true statistics.
    if after.mean_log_angle > before.mean_log_angle:
        return reject_adaptation(
            "recomputed statistics would move the samples further from the model's label centres, "
            "so detecting a shift needs labels"
        )
    reason = (
        f"recomputing the statistics of {blocks[0]} changes {changed_fraction:.0%} "
        "of the predictions"
    )
    if changed_fraction < _MIN_CHANGED_FRACTION:
        return reject_adaptation(
            f"{reason}; at least {_MIN_CHANGED_FRACTION:.0%} is needed to distinguish an input "
            "shift from a change in the label distribution"
        )
    if not covers_labels:
        reason += "; later blocks are unchanged, because the samples appear to cover few labels"
    return adapted_model, AdaptationOutcome(
        shifts=("input",), reasons=(reason,), changed=True, renormalised=True, samples=len(inputs)
    )


def _predict_labels(engine: Engine, model: Model, inputs: Array) -> _UnlabelledPredictions:
    features = engine.create_extractor(model.trunk)(inputs)
    label_indices = model.head.compute_logits(features).argmax(axis=1)
    if model.head.bounds is None:
        return _UnlabelledPredictions(label_indices, 0.0)
    log_distances = compute_log_distances(features, model.head.bounds.centres[label_indices])
    return _UnlabelledPredictions(label_indices, log_distances[:, 1].mean())


def sample_unlabelled_inputs(
    engine: Engine, trunk: Trunk, options: DataOptions, seed: int
) -> Array:
    """Return up to `MAX_STATISTICS_SAMPLES` readable inputs, by reservoir sampling."""
    assert options.path
    rng = np.random.default_rng(seed)
    reservoir: list[Array] = []
    readable_count = 0
    first_error = ""
    split_options = options.model_copy(update={"split": options.split or "train"})
    for item in read_cropped_inputs(options.path, engine, trunk, split_options):
        if item.sample is None:
            location = item.path or f"row {item.row}"
            first_error = first_error or f"{location}: {item.error}"
            continue
        readable_count += 1
        if len(reservoir) < MAX_STATISTICS_SAMPLES:
            reservoir.append(item.sample)
        elif (index := rng.integers(readable_count)) < len(reservoir):
            reservoir[index] = item.sample
    if readable_count < MIN_ADAPTATION_SAMPLES:
        message = (
            f"adaptation needs {MIN_ADAPTATION_SAMPLES} readable samples, "
            f"got {readable_count} from {options.path}"
        )
        raise InvalidInputError(f"{message}; {first_error}" if first_error else message)
    return np.stack(reservoir)
