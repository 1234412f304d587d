"""Adaptation to labelled samples: diagnose the shift, fine-tune blocks and refit the head.

`adapt_model` is the entry point, and shows the whole method.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from opl.trainers.adaptation.diagnosis import (
    FeatureView,
    ShiftDiagnosis,
    compute_calibrated_losses,
    diagnose_shift,
    find_best_logit_scale,
)
from opl.trainers.adaptation.head_correction import merge_adapted_head, refit_head
from opl.trainers.adaptation.outcome import MIN_ADAPTATION_SAMPLES, AdaptationOutcome
from opl.trainers.adaptation.subsets import (
    FOLD_COUNT,
    AdaptationContext,
    SampleSubset,
    extract_sample_features,
)
from opl.trainers.core.model import Array, Model
from opl.trainers.core.optimisers import Adam
from opl.trainers.core.resumable import Resumable
from opl.trainers.data.samples import Samples
from opl.trainers.engines.interface import Engine
from opl.trainers.fit import Fit, Practice

_HEAD_LEARNING_RATE = 0.03
_BLOCK_LEARNING_RATE = 1e-3
_RENORMALISED_LEARNING_RATE = 3e-4  # if recomputed statistics have corrected most of the shift

_BATCH_SIZE = 32
_MAX_EPOCHS = 10
_PATIENCE_EPOCHS = 2
_MIN_RELATIVE_GAIN = 0.01  # of the validation loss
# If an epoch raises the validation loss by this fraction, the learning rate is too high.
_MAX_RELATIVE_REGRESSION = 0.1
_LEARNING_RATE_DIVISOR = 4
# Of the trained weights: current, gradient, Adam's two moments, average, best and one temporary.
_WEIGHT_COPY_COUNT = 7


@dataclass(frozen=True)
class AdaptationOptions:
    """The parameters of `adapt_model`."""

    candidate_blocks: tuple[str, ...] | None = None  # the blocks that may change; None means all
    blocks: tuple[str, ...] | None = None  # if set, train these and skip the diagnosis
    learning_rate: float | None = None
    memory_bytes: int = 1 << 30
    seed: int = 0
    drift_detected: bool = False  # the caller has already detected drift in the samples


def adapt_model(
    engine: Engine, model: Model, samples: Samples, options: AdaptationOptions
) -> Resumable[tuple[Model, AdaptationOutcome]]:
    """Adapt `model` to `samples`, and return the adapted model with the outcome.

    A label is ignored if the model lacks it, or if it has fewer than `FOLD_COUNT` samples.
    """
    architecture = model.trunk.architecture
    architecture.validate_blocks((*(options.blocks or ()), *(options.candidate_blocks or ())))
    samples = _select_usable_samples(model, samples)
    if len(samples.targets) < MIN_ADAPTATION_SAMPLES or len(samples.labels) < 2:
        reason = _describe_sample_shortage(samples)
        return model, AdaptationOutcome(reasons=(reason,), blocks=options.blocks or ())
    context = AdaptationContext.from_samples(engine, samples, options.memory_bytes, options.seed)

    blocks = options.blocks
    if blocks is None:
        candidate_blocks = tuple(
            name
            for name in architecture.block_names
            if options.candidate_blocks is None or name in options.candidate_blocks
        )
        diagnosis = yield from diagnose_shift(context, model, candidate_blocks)
        blocks = _select_blocks_to_train(diagnosis, candidate_blocks)
        reasons = tuple(diagnosis.evidence.values())
        if not reasons:
            reasons = (_describe_missing_evidence(diagnosis.before, options),)
    else:
        view = yield from FeatureView.from_samples(engine, model, context.validation_samples)
        diagnosis = ShiftDiagnosis(before=view, after=view, evidence={}, corrected_model=None)
        reasons = ("the blocks were selected manually",)
    is_renormalised = diagnosis.after.model.trunk is not model.trunk
    is_corrected = diagnosis.corrected_model is not None

    view_after = diagnosis.after.select_subset(context.validation_samples)
    best_model = diagnosis.corrected_model or view_after.restricted_model
    validation_features = view_after.features
    epoch_count = 0
    is_trained = False
    if blocks is not None:
        learning_rate = options.learning_rate or _get_default_learning_rate(
            blocks, is_only_renormalised=is_renormalised and not is_corrected
        )
        tuner = BlockFineTuner(context, best_model, validation_features, blocks, learning_rate)
        yield from tuner.run()
        epoch_count = tuner.epoch_count
        is_trained = tuner.has_improved
        best_model = tuner.best.model
        validation_features = tuner.best.features

    validation_head = final_head = best_model.head
    if is_corrected:
        # A few small gradient steps do not bring the head up to date with the trained block.
        view = diagnosis.after
        if is_trained:
            view = yield from FeatureView.from_samples(
                engine, best_model, context.diagnosis_samples
            )
        refit = refit_head(
            view_after.restricted_model.head, view.features, context.diagnosis_samples.targets
        )
        validation_head, final_head = refit.validation_head, refit.final_head

    adapted_model = view_after.model
    if is_trained or is_renormalised or is_corrected:
        targets = context.validation_samples.targets
        merged_final_head, merged_validation_head = (
            merge_adapted_head(
                view_after.model.head, head, validation_head, validation_features, targets
            )
            for head in (final_head, validation_head)
        )
        adapted_model = Model(best_model.trunk, merged_final_head)
        validation_model = Model(best_model.trunk, merged_validation_head)
        view_after = replace(view_after, model=validation_model, features=validation_features)

    is_changed = is_trained or bool(diagnosis.evidence)
    if is_changed:
        view_before = diagnosis.before.select_subset(context.validation_samples)
    else:
        # No sample was trained on, so all of them can measure the accuracy.
        view_before = view_after = diagnosis.before

    return adapted_model, AdaptationOutcome(
        shifts=tuple(diagnosis.evidence),
        reasons=reasons,
        changed=is_changed,
        relabelled=view_after.label_mapping,
        renormalised=is_renormalised,
        corrected=is_corrected,
        blocks=blocks or (),
        trained=is_trained,
        epochs=epoch_count,
        labels=samples.labels,
        samples=len(samples.targets),
        judged=len(view_after.features),
        accuracy_before=view_before.accuracy,
        accuracy_after=view_after.accuracy,
    )


def _select_usable_samples(model: Model, samples: Samples) -> Samples:
    label_counts = np.bincount(samples.targets, minlength=len(samples.labels))
    is_usable_label = np.isin(samples.labels, model.head.labels) & (label_counts >= FOLD_COUNT)
    return SampleSubset(samples, np.flatnonzero(is_usable_label[samples.targets]))


def _describe_sample_shortage(samples: Samples) -> str:
    reason = (
        f"adaptation needs {MIN_ADAPTATION_SAMPLES} samples of two or more of the model's labels, "
        f"with at least {FOLD_COUNT} per label, got {len(samples.targets)} usable samples"
    )
    if len(samples.labels) == 1:
        reason += f", all of the label {samples.labels[0]}"
    return reason


def _describe_missing_evidence(view: FeatureView, options: AdaptationOptions) -> str:
    sample_count = len(view.features)
    if options.drift_detected or view.has_feature_shift:
        return (
            f"the data has changed, but no correction gives a significant gain on these "
            f"{sample_count} samples; try again with more samples"
        )
    return f"no shift detected in {sample_count} samples: no correction gives a significant gain"


def _select_blocks_to_train(
    diagnosis: ShiftDiagnosis, candidate_blocks: tuple[str, ...]
) -> tuple[str, ...] | None:
    """Return the first block for an input shift and the last for a feature shift, or None."""
    first_block = candidate_blocks[:1] if "input" in diagnosis.evidence else ()
    last_block = candidate_blocks[-1:] if "feature" in diagnosis.evidence else ()
    return tuple(dict.fromkeys(first_block + last_block)) or None


def _get_default_learning_rate(blocks: tuple[str, ...], *, is_only_renormalised: bool) -> float:
    if not blocks:
        return _HEAD_LEARNING_RATE
    return _RENORMALISED_LEARNING_RATE if is_only_renormalised else _BLOCK_LEARNING_RATE


@dataclass(frozen=True)
class ValidatedModel:
    """A model with its features and its loss on the validation samples."""

    model: Model
    features: Array
    loss: float


class BlockFineTuner:
    """Trains `blocks` and the head with early stopping. `best` has the lowest validation loss.

    The head of `model` must have exactly the labels of the context's samples.
    """

    def __init__(
        self,
        context: AdaptationContext,
        model: Model,
        validation_features: Array,
        blocks: tuple[str, ...],
        learning_rate: float,
    ) -> None:
        self._context = context
        self._blocks = blocks
        self.epoch_count = 0
        # An overconfident head would spend the first epochs on reducing its logits.
        logit_scale = find_best_logit_scale(
            model.head.compute_logits(validation_features), context.validation_samples.targets
        )
        model = replace(model, head=model.head.scale_logits(logit_scale))
        self._initial = self.best = self._validate_model(model, validation_features)

        weights = model.weights
        trained_bytes = sum(weights[name].nbytes for name in model.get_trained_weight_names(blocks))
        practice = Practice(
            context.engine,
            model,
            blocks,
            context.training_samples,
            # A pretrained trunk's statistics come from other data, and its head depends on them.
            shared_statistics=model.trunk.architecture.pretrained,
            memory=context.memory_bytes - _WEIGHT_COPY_COUNT * trained_bytes,
            augment=True,
            rng=np.random.default_rng(context.seed),
        )
        self._optimiser = Adam(learning_rate)
        self._fit = Fit(practice, self._optimiser, _BATCH_SIZE)

    @property
    def has_improved(self) -> bool:
        return self.best is not self._initial

    def run(self) -> Resumable[None]:
        """Train for `_MAX_EPOCHS`, or until `_PATIENCE_EPOCHS` consecutive epochs give no gain."""
        epochs_without_gain = 0
        while self.epoch_count < _MAX_EPOCHS and epochs_without_gain < _PATIENCE_EPOCHS:
            model = yield from self._fit.run_averaged_epoch()
            features = self.best.features
            if self._blocks:
                features = yield from extract_sample_features(
                    self._context.engine, model.trunk, self._context.validation_samples
                )
            latest = self._validate_model(model, features)
            self.epoch_count += 1

            has_gained = latest.loss < self.best.loss * (1 - _MIN_RELATIVE_GAIN)
            epochs_without_gain = 0 if has_gained else epochs_without_gain + 1
            if latest.loss < self.best.loss:
                self.best = latest
            elif latest.loss > self.best.loss * (1 + _MAX_RELATIVE_REGRESSION):
                self._fit.restore_weights(self.best.model)
                self._optimiser.learning_rate /= _LEARNING_RATE_DIVISOR

    def _validate_model(self, model: Model, features: Array) -> ValidatedModel:
        logits = model.head.compute_logits(features)
        targets = self._context.validation_samples.targets
        loss = float(compute_calibrated_losses(logits, targets).mean())
        return ValidatedModel(model, features, loss if math.isfinite(loss) else math.inf)
