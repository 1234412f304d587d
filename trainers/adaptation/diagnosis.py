"""Shift diagnosis from forward passes alone, with the corrections that need no gradients.

Three corrections are tried. Each one that gives a significant gain is evidence of a shift:
recomputed BatchNorm statistics of an input shift, a permutation of the labels of an output shift,
and a refitted head of an input or a feature shift.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from opl.protocol.messages import LOGIT_SCALES
from opl.trainers.adaptation import normalisation
from opl.trainers.adaptation.head_correction import refit_head
from opl.trainers.adaptation.outcome import SHIFT_TYPES, ShiftType
from opl.trainers.adaptation.subsets import AdaptationContext, SampleSubset, extract_sample_features
from opl.trainers.core.evaluation import MAX_SAMPLE_LOSS
from opl.trainers.core.model import Array, Model
from opl.trainers.core.resumable import Resumable
from opl.trainers.data.samples import Samples, group_rows_by_label
from opl.trainers.engines.interface import Engine

_MIN_GAIN_Z_SCORE = 2.5
_MIN_RELATIVE_GAIN = 0.05  # of the loss; almost any head can be improved slightly
_LOSS_FLOOR = 0.5  # a relative gain on a smaller loss changes almost no prediction

# The fraction of a refit's gain that an offset shared by all labels explains. A fraction between
# the two limits is evidence of both shifts.
_MIN_INPUT_SHIFT_FRACTION = 0.3
_MAX_FEATURE_SHIFT_FRACTION = 0.6

# The mean features have shifted if their squared offset exceeds this multiple of the sampling
# noise plus this fraction of the within-label variance. The fraction allows for centres that were
# estimated from few samples.
_SAMPLING_NOISE_FACTOR = 3.0
_MIN_SHIFT_VARIANCE_FRACTION = 0.1

_MIN_PERMUTATION_Z_SCORE = 3.0  # high, because the permutation is the best of many
# Correct predictions after a permutation over those before. Merely similar labels stay below it.
_MIN_PERMUTATION_GAIN_RATIO = 3.0


@dataclass(frozen=True)
class FeatureView:
    """A model, a set of samples, and the features that the model extracts from them."""

    model: Model
    samples: Samples
    features: Array
    label_mapping: dict[str, str] = field(default_factory=dict)  # applied to the head: old to new

    @classmethod
    def from_samples(
        cls, engine: Engine, model: Model, samples: Samples
    ) -> Resumable["FeatureView"]:
        features = yield from extract_sample_features(engine, model.trunk, samples)
        return cls(model, samples, features)

    @property
    def restricted_model(self) -> Model:
        """The model with only the labels of the samples, in their order."""
        return replace(self.model, head=self.model.head.with_labels(self.samples.labels))

    @property
    def accuracy(self) -> float:
        return compute_accuracy(*self.compute_logits_and_targets(all_labels=True))

    @property
    def losses(self) -> Array:
        return compute_calibrated_losses(*self.compute_logits_and_targets(all_labels=True))

    @property
    def has_feature_shift(self) -> bool:
        """Whether the features are offset significantly from the head's label centres."""
        bounds = self.restricted_model.head.bounds
        if bounds is None:
            return False
        offsets = self.features - bounds.centres[self.samples.targets]
        groups = [offsets[rows] for rows in group_rows_by_label(self.samples).values()]
        scatter = sum(len(group) * group.var(axis=0).sum() for group in groups)
        degrees_of_freedom = len(offsets) - len(groups)
        threshold = _SAMPLING_NOISE_FACTOR / len(offsets) + _MIN_SHIFT_VARIANCE_FRACTION
        squared_shift = np.square(offsets.mean(axis=0)).sum()
        return bool(squared_shift * degrees_of_freedom > threshold * scatter)

    def select_subset(self, subset: SampleSubset) -> "FeatureView":
        """Return the view of `subset`, which is either `self.samples` or a subset of them."""
        if subset is self.samples:
            return self
        return replace(self, samples=subset, features=self.features[subset.rows])

    def compute_logits_and_targets(self, *, all_labels: bool) -> tuple[Array, Array]:
        """Score all labels of the model if `all_labels` is set, otherwise those of the samples."""
        if not all_labels:
            return self.restricted_model.head.compute_logits(self.features), self.samples.targets
        head = self.model.head
        head_rows = np.array([head.labels.index(label) for label in self.samples.labels])
        return head.compute_logits(self.features), head_rows[self.samples.targets]

    def match_labels(self) -> "FeatureView":
        """Return a view whose head has its labels permuted to match the samples."""
        head, labels = self.model.head, self.samples.labels
        permutation = find_label_permutation(*self.compute_logits_and_targets(all_labels=False))
        mapping = {labels[old]: labels[new] for new, old in enumerate(permutation) if old != new}
        renamed_labels = tuple(mapping.get(label, label) for label in head.labels)
        permuted_head = replace(head, labels=renamed_labels).with_labels(head.labels)
        return replace(self, model=replace(self.model, head=permuted_head), label_mapping=mapping)


@dataclass(frozen=True)
class ShiftDiagnosis:
    """The detected shifts, each with a description of its evidence, and their corrections."""

    before: FeatureView
    after: FeatureView  # with recomputed statistics and permuted labels, if those give a gain
    evidence: dict[ShiftType, str]
    corrected_model: Model | None  # with a refitted head for the samples' labels, if that gains


def diagnose_shift(
    context: AdaptationContext, model: Model, candidate_blocks: tuple[str, ...]
) -> Resumable[ShiftDiagnosis]:
    """Classify the shift. Only the statistics of `candidate_blocks` may be recomputed."""
    samples = context.diagnosis_samples
    before = yield from FeatureView.from_samples(context.engine, model, samples)

    # The statistics of later blocks depend on the labels, so they need samples of every label.
    has_all_labels = len(samples.labels) == len(model.head.labels)
    blocks = candidate_blocks if has_all_labels else candidate_blocks[:1]
    renormalised = None
    if normalisation.has_batch_norm_statistics(model.trunk, blocks):
        renormalised_model = yield from renormalise_on_balanced_samples(context, model, blocks)
        view = yield from FeatureView.from_samples(context.engine, renormalised_model, samples)
        renormalised = view.match_labels()

    diagnosis = _evaluate_corrections(before, renormalised, _MIN_GAIN_Z_SCORE)
    if not diagnosis.evidence and before.has_feature_shift:
        # With few samples a gain is seldom significant, but a shift in the mean features can
        # still be detected. It then replaces the significance test.
        return _evaluate_corrections(before, renormalised, min_z_score=0.0)
    return diagnosis


def renormalise_on_balanced_samples(
    context: AdaptationContext, model: Model, blocks: tuple[str, ...]
) -> Resumable[Model]:
    """Recompute the BatchNorm statistics of `blocks` on equally many samples of each label."""
    samples = context.diagnosis_samples
    rng = np.random.default_rng(context.seed)
    groups = group_rows_by_label(samples).values()
    sample_count = min(len(samples.targets), normalisation.MAX_STATISTICS_SAMPLES)
    samples_per_label = math.ceil(sample_count / len(groups))
    balanced_groups = [np.resize(rng.permutation(group), samples_per_label) for group in groups]
    rows = rng.permutation(np.concatenate(balanced_groups))
    return (
        yield from normalisation.recompute_batch_norm_statistics(
            model, blocks, samples.read_batch, rows
        )
    )


def _evaluate_corrections(
    before: FeatureView, renormalised: FeatureView | None, min_z_score: float
) -> ShiftDiagnosis:
    """Apply each correction whose gain is at least `min_z_score` standard errors."""
    view = before.match_labels()
    evidence: dict[ShiftType, str] = {}
    if renormalised and _is_significant_gain(view.losses, renormalised.losses, min_z_score):
        evidence["input"] = (
            f"recomputing the normalisation statistics changes accuracy from {view.accuracy:.0%} "
            f"to {renormalised.accuracy:.0%}"
        )
        view = renormalised

    corrected_model, refit_evidence = _evaluate_head_refit(view, min_z_score)
    unpermuted = replace(view, model=replace(view.model, head=before.model.head))
    if view.label_mapping and corrected_model and "feature" in refit_evidence:
        # Shifted features can resemble another label by chance, which explains little of the gain.
        permutation_gain = view.accuracy - unpermuted.accuracy
        refit_gain = replace(view, model=corrected_model).accuracy - view.accuracy
        if permutation_gain < refit_gain:
            view = replace(view, label_mapping={})
    if view.label_mapping:
        evidence["output"] = (
            f"exchanging {len(view.label_mapping)} labels changes accuracy from "
            f"{unpermuted.accuracy:.0%} to {view.accuracy:.0%}"
        )

    evidence = refit_evidence | evidence
    ordered_evidence = {shift: evidence[shift] for shift in SHIFT_TYPES if shift in evidence}
    return ShiftDiagnosis(before, view, ordered_evidence, corrected_model)


def _evaluate_head_refit(
    view: FeatureView, min_z_score: float
) -> tuple[Model | None, dict[ShiftType, str]]:
    """Return the model with a refitted head and the evidence, if the gain is significant.

    An input shift offsets the features of all labels equally. A feature shift offsets each label
    differently.
    """
    logits, targets = view.compute_logits_and_targets(all_labels=False)
    refit = refit_head(view.restricted_model.head, view.features, targets)
    original_losses = compute_calibrated_losses(logits, targets)
    refit_losses = compute_calibrated_losses(refit.out_of_fold_logits, targets)
    if not _is_significant_gain(original_losses, refit_losses, min_z_score):
        return None, {}

    if view.model.trunk.architecture.recipe.kind == "text":
        shared_fraction = 0.0  # text passes through no sensor, so it has no input shift
    else:
        recentred_losses = compute_calibrated_losses(refit.recentred_logits, targets)
        shared_gain = np.mean(original_losses - recentred_losses)
        total_gain = np.mean(original_losses - refit_losses)
        shared_fraction = float(np.clip(shared_gain / total_gain, 0, 1))

    effect = (
        f"correcting the head changes accuracy from {compute_accuracy(logits, targets):.0%} to "
        f"{compute_accuracy(refit.out_of_fold_logits, targets):.0%}"
    )
    evidence: dict[ShiftType, str] = {}
    if shared_fraction > _MIN_INPUT_SHIFT_FRACTION:
        evidence["input"] = (
            f"{effect}; a feature offset shared by all labels explains "
            f"{shared_fraction:.0%} of the gain"
        )
    if shared_fraction < _MAX_FEATURE_SHIFT_FRACTION:
        evidence["feature"] = (
            f"{effect}; label-specific changes explain {1 - shared_fraction:.0%} of the gain"
        )
    return replace(view.model, head=refit.validation_head), evidence


def find_label_permutation(logits: Array, targets: Array) -> Array:
    """Return, for each true label, the index of the label that the model predicts for it.

    A label maps to itself unless its cycle of the permutation gives a significant gain.
    """
    label_count = logits.shape[1]
    predictions = logits.argmax(axis=1)
    confusion = np.zeros((label_count, label_count))
    np.add.at(confusion, (targets, predictions), 1)
    permutation = _match_labels_greedily(confusion)
    for cycle in _find_cycles(permutation):
        in_cycle = np.isin(targets, cycle)
        correct_before = predictions[in_cycle] == targets[in_cycle]
        correct_after = predictions[in_cycle] == permutation[targets[in_cycle]]
        gains = correct_after.astype(float) - correct_before
        if (
            correct_after.sum() < _MIN_PERMUTATION_GAIN_RATIO * correct_before.sum()
            or compute_z_score(gains) < _MIN_PERMUTATION_Z_SCORE
        ):
            permutation[cycle] = cycle
    return permutation


def _match_labels_greedily(confusion: Array) -> Array:
    """Pair each label with a prediction, highest rate first. A tie maps a label to itself."""
    label_count = len(confusion)
    rates = confusion / confusion.sum(axis=1, keepdims=True) + 1e-9 * np.eye(label_count)
    permutation = np.arange(label_count)
    for _ in range(label_count):
        label, prediction = np.unravel_index(rates.argmax(), rates.shape)
        permutation[label] = prediction
        rates[label] = rates[:, prediction] = -1
    return permutation


def _find_cycles(permutation: Array) -> list[list[int]]:
    """Return the cycles of `permutation`, without its fixed points."""
    cycles = []
    unvisited = set(np.flatnonzero(permutation != np.arange(len(permutation))).tolist())
    while unvisited:
        cycle = [unvisited.pop()]
        while (successor := int(permutation[cycle[-1]])) in unvisited:
            unvisited.remove(successor)
            cycle.append(successor)
        cycles.append(cycle)
    return cycles


def compute_accuracy(logits: Array, targets: Array) -> float:
    return float(np.mean(logits.argmax(axis=1) == targets))


def compute_calibrated_losses(logits: Array, targets: Array) -> Array:
    """Return each sample's cross-entropy at the best logit scale, so confidence has no effect."""
    return _compute_cross_entropies(find_best_logit_scale(logits, targets) * logits, targets)


def find_best_logit_scale(logits: Array, targets: Array) -> float:
    """Return the member of `LOGIT_SCALES` that minimises the cross-entropy."""
    return min(
        LOGIT_SCALES, key=lambda scale: _compute_cross_entropies(scale * logits, targets).sum()
    )


def compute_z_score(gains: Array) -> float:
    """Return the mean of the paired `gains`, in standard errors."""
    return float(gains.mean() * np.sqrt(len(gains)) / (gains.std() + 1e-9))


def _is_significant_gain(old_losses: Array, new_losses: Array, min_z_score: float) -> bool:
    """Return whether the loss falls by `min_z_score` standard errors and `_MIN_RELATIVE_GAIN`."""
    gains = old_losses - new_losses
    min_gain = _MIN_RELATIVE_GAIN * max(old_losses.mean(), _LOSS_FLOOR)
    return bool(np.mean(gains) >= min_gain) and compute_z_score(gains) >= min_z_score


def _compute_cross_entropies(logits: Array, targets: Array) -> Array:
    margins = logits - logits.max(axis=1, keepdims=True)
    losses: Array = np.log(np.exp(margins).sum(axis=1)) - margins[np.arange(len(targets)), targets]
    return losses.clip(0, MAX_SAMPLE_LOSS)
