"""Training and evaluation on one machine's data, without a node."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, TypeVar

import numpy as np

from opl.protocol import messages
from opl.protocol.errors import InvalidInputError, StorageError
from opl.trainers.core.evaluation import EvaluationMetrics
from opl.trainers.core.model import Array, Head, Model, Trunk
from opl.trainers.core.optimisers import OPTIMISERS
from opl.trainers.core.result_cache import RequestCaches
from opl.trainers.core.resumable import run_to_completion
from opl.trainers.core.summary import Summary, solve_head
from opl.trainers.data.catalog import Catalog
from opl.trainers.data.samples import Samples
from opl.trainers.engines.interface import Engine
from opl.trainers.fit import Fit, Practice
from opl.trainers.inference import Classifier, iter_feature_batches
from opl.trainers.models.options import BUILTIN_MODELS
from opl.trainers.request_handler import ReplyWithPayload, RequestHandler, SampleScope

_WARM_UP_FRACTION = 0.03  # of the steps
_DEFAULT_LEARNING_RATES = {"adam": 2e-3, "sgd": 0.02}
_TUNING_RATE_FACTOR = 0.25  # for trained weights
_UNNORMALISED_TUNING_RATE_FACTOR = 0.05  # if no BatchNorm compensates for a large step
_MIN_GAIN_Z_SCORE = 1.64  # of a sign test, which is one-sided at 5%
_MIN_TRAINED_NORM_RATIO = 1.08
_MIN_TESTED_MATRIX_SIDE = 8
_MAX_TESTED_MATRIX_SIDE = 256

_T = TypeVar("_T")


@dataclass(frozen=True)
class Schedule:
    """The hyperparameters of `train`."""

    blocks: tuple[str, ...]  # trained along with the head
    epochs: int
    batch_size: int = 32
    optimiser: str = "adam"
    rate: float | None = None  # the peak learning rate; the default depends on `optimiser`
    seed: int = 0
    memory: int = 1 << 30  # the limit, in bytes
    # Whether a trained trunk changes only if that is significantly better on held-out samples.
    requires_gain: bool = False


@dataclass(frozen=True)
class StandaloneTrainingResult:
    """The calibrated model that `train` produced, and its measurements."""

    model: Model
    losses: list[float]  # the mean of each epoch
    samples_per_second: float  # excluding the first epoch, which also compiles and decodes
    held_out: dict[str, float]  # the accuracy on each label's held-out samples
    blocks: tuple[str, ...]  # those that differ from the initial model's
    is_solved: bool  # whether the solved head was returned in place of the trained model


def train(
    engine: Engine,
    model: Model,
    catalog: Catalog,
    schedule: Schedule,
    on_progress: Callable[[float], None] = lambda _: None,
) -> StandaloneTrainingResult:
    """Train `model` on every label of `catalog`, then calibrate it on the held-out samples.

    The learning rate has a linear warm-up and a cosine decay. Except for a new built-in model,
    the head is first solved for the initial trunk, and that model is returned if it is better.
    """
    data = _TrainingData(engine, catalog, model.trunk)
    head = model.head
    model = replace(model, head=head.with_labels(data.select_samples("train").labels))
    peak_rate = _DEFAULT_LEARNING_RATES[schedule.optimiser]
    is_new_builtin = model.trunk.architecture.name in BUILTIN_MODELS and not head.labels
    is_tuning = not schedule.blocks or (not is_new_builtin and has_trained_weights(model.trunk))
    trained_head = head if set(head.labels) == set(model.head.labels) else None
    create_head = partial(solve_head, trained_head=trained_head)
    solve_baseline = partial(_calibrate_model, engine, model, data, schedule.memory, create_head)
    if len(model.head.labels) == 1:  # an anomaly detector, whose loss has no gradient
        model, metrics = data.retry_after_changes(solve_baseline)
        return StandaloneTrainingResult(
            data.record_view(model), [], 0, metrics.accuracies, (), True
        )
    initial_version = catalog.inventory().version
    baseline = None
    if is_tuning or not is_new_builtin:
        baseline = data.retry_after_changes(solve_baseline)
        if is_tuning:
            model = baseline[0]
            has_batch_norm = bool(model.trunk.architecture.statistics)
            peak_rate *= _TUNING_RATE_FACTOR if has_batch_norm else _UNNORMALISED_TUNING_RATE_FACTOR
    model, losses, samples_per_second = _run_epochs(
        engine, model, data, schedule, schedule.rate or peak_rate, on_progress
    )
    model, metrics = data.retry_after_changes(
        partial(_calibrate_model, engine, model, data, schedule.memory)
    )
    blocks = schedule.blocks
    is_discarded = False
    if baseline:
        if catalog.inventory().version != initial_version:  # it may rest on deleted samples
            baseline = data.retry_after_changes(solve_baseline)
        requires_gain = is_tuning and (schedule.requires_gain or not blocks)
        compare = partial(_is_tuned_model_better, engine, model, baseline[0], data, requires_gain)
        if not data.retry_after_changes(compare):
            model, metrics = baseline
            blocks, is_discarded = (), True
    return StandaloneTrainingResult(
        data.record_view(model),
        losses,
        samples_per_second,
        metrics.accuracies,
        blocks,
        is_discarded,
    )


class _TrainingData:
    """The samples of `catalog`, whose files may be deleted or changed during training."""

    def __init__(self, engine: Engine, catalog: Catalog, trunk: Trunk) -> None:
        self._engine = engine
        self.scope = SampleScope(catalog, trunk, shared=False, version="")
        self.labels = tuple(catalog.inventory().labels)  # those that still have samples
        self.retry_after_changes(lambda: None)

    def select_samples(self, part: Literal["train", "held_out"]) -> Samples:
        return self.scope.select_samples(part, self.labels)

    def record_view(self, model: Model) -> Model:
        camera = self.scope.camera
        return (
            replace(model, trunk=model.trunk.with_view(camera.background.view)) if camera else model
        )

    def retry_after_changes(
        self, function: Callable[[], _T], on_change: Callable[[], None] = lambda: None
    ) -> _T:
        """Call `function`. If it fails because a file changed, scan the data and call it again."""
        catalog = self.scope.catalog
        while True:
            try:
                if self.scope.camera is None:
                    self.scope = run_to_completion(self.scope.attach_camera(self._engine))
                return function()
            except StorageError:
                version = catalog.inventory().version
                deque(catalog.scan_files(), maxlen=0)
                inventory = catalog.inventory()
                min_label_count = min(2, len(self.labels))
                self.labels = tuple(label for label in self.labels if label in inventory.labels)
                if inventory.version == version or len(self.labels) < min_label_count:
                    raise
                self.scope = replace(self.scope, camera=None)
                self.retry_after_changes(on_change)


def _run_epochs(
    engine: Engine,
    model: Model,
    data: _TrainingData,
    schedule: Schedule,
    peak_rate: float,
    on_progress: Callable[[float], None],
) -> tuple[Model, list[float], float]:
    """Return the trained model, the mean loss of each epoch, and the samples per second."""
    samples = data.select_samples("train")
    practice = Practice(
        engine,
        model,
        schedule.blocks,
        samples,
        shared_statistics=False,
        memory=schedule.memory,
        augment=True,
        rng=np.random.default_rng(schedule.seed),
    )
    optimiser = OPTIMISERS[schedule.optimiser](peak_rate)
    fit = Fit(practice, optimiser, schedule.batch_size)
    step_count = schedule.epochs * fit.steps_per_epoch
    losses = np.zeros(step_count)
    step_seconds = np.zeros(step_count)
    for step_index in range(step_count):
        start_time = time.perf_counter()
        progress = (step_index + 1) / (step_count + 1)
        optimiser.learning_rate = peak_rate * _compute_rate_factor(progress)
        losses[step_index] = data.retry_after_changes(
            fit.step, on_change=lambda: fit.set_samples(data.select_samples("train"))
        )
        step_seconds[step_index] = time.perf_counter() - start_time
        if not math.isfinite(losses[step_index]):
            raise InvalidInputError(
                f"training diverged at step {step_index + 1}; "
                f"try a learning rate below {peak_rate:g}"
            )
        on_progress(progress)
    if schedule.epochs > 1:
        step_seconds = step_seconds[fit.steps_per_epoch :]
    batch_size = min(schedule.batch_size, len(samples.targets))
    epoch_losses = losses.reshape(schedule.epochs, -1).mean(axis=1).tolist()
    return fit.model(), epoch_losses, batch_size / float(step_seconds.mean())


def has_trained_weights(trunk: Trunk) -> bool:
    """Return whether `trunk` has been trained, which an ONNX file does not declare.

    The largest singular value of a random m×n matrix is near std × (√m + √n). Training raises it.
    """
    if trunk.architecture.pretrained:
        return True
    for block in trunk.architecture.blocks:
        for weight in map(trunk.weights.__getitem__, block.weights):
            matrix = weight.reshape(len(weight), -1) if weight.ndim > 1 else weight.reshape(1, -1)
            matrix = matrix[:_MAX_TESTED_MATRIX_SIDE, :_MAX_TESTED_MATRIX_SIDE]
            if min(matrix.shape) >= _MIN_TESTED_MATRIX_SIDE:
                random_norm = matrix.std() * np.sqrt(matrix.shape).sum()
                if (
                    np.linalg.norm(matrix - matrix.mean(), 2)
                    > _MIN_TRAINED_NORM_RATIO * random_norm
                ):
                    return True
    return False


def _is_tuned_model_better(
    engine: Engine, tuned: Model, baseline: Model, data: _TrainingData, requires_gain: bool
) -> bool:
    """Compare two models on each held-out sample. Without `requires_gain`, a tie suffices."""
    samples = data.select_samples("held_out")
    rows = np.arange(len(samples.targets))
    true_labels = np.array(samples.labels)[samples.targets]

    def find_correct_rows(model: Model) -> Array:
        recipe = model.trunk.architecture.recipe
        extractor = engine.create_extractor(model.trunk)
        label_indices = [
            index
            for features in iter_feature_batches(extractor, recipe, samples.read_batch, rows)
            for index in model.head.compute_logits(features).argmax(axis=1)
        ]
        return np.flatnonzero(np.array(model.head.labels)[label_indices] == true_labels)

    tuned_rows, baseline_rows = find_correct_rows(tuned), find_correct_rows(baseline)
    gain = len(tuned_rows) - len(baseline_rows)
    if not requires_gain:
        return gain >= 0
    return gain > _MIN_GAIN_Z_SCORE * math.sqrt(len(np.setxor1d(tuned_rows, baseline_rows)))


def _compute_rate_factor(progress: float) -> float:
    return min(progress / _WARM_UP_FRACTION, (1 + math.cos(math.pi * progress)) / 2)


def _calibrate_model(
    engine: Engine,
    model: Model,
    data: _TrainingData,
    memory_bytes: int,
    create_head: Callable[[Summary, tuple[str, ...]], Head] | None = None,
) -> tuple[Model, EvaluationMetrics]:
    """Calibrate the head and its bounds, with the requests that a learner sends a neighbour.

    `create_head` replaces the model's head with one for the summary of the training samples.
    """

    def run_request(model: Model, request: messages.ComputeRequest) -> ReplyWithPayload:
        rng = np.random.default_rng(0)
        handler = RequestHandler(engine, model, data.scope, RequestCaches(), rng)
        return run_to_completion(handler.handle_request(request, b"", memory_bytes))

    summary_reply, content = run_request(model, messages.SummaryRequest(labels=data.labels))
    assert isinstance(summary_reply, messages.SummaryReply)
    summary = Summary.from_bytes(summary_reply.counts, content, model.trunk.architecture.width)
    labels = tuple(summary.counts)
    head = create_head(summary, labels) if create_head else model.head.with_labels(labels)
    model = replace(model, head=summary.attach_bounds(head))
    evaluation_reply, _ = run_request(model, messages.EvaluationRequest())
    assert isinstance(evaluation_reply, messages.EvaluationReply)
    metrics = EvaluationMetrics(evaluation_reply.labels)
    return replace(model, head=metrics.calibrate_head(model.head)), metrics


@dataclass(frozen=True)
class ConfusionMatrix:
    """The predictions of a classifier on labelled samples."""

    prediction_counts: Counter[tuple[str, str]]  # by (true label, predicted label)
    unknown_count: int  # samples reported as out of distribution

    @property
    def label_counts(self) -> Counter[str]:
        """The number of samples of each true label."""
        counts: Counter[str] = Counter()
        for (label, _), count in sorted(self.prediction_counts.items()):
            counts[label] += count
        return counts

    @property
    def accuracies(self) -> dict[str, float]:
        return {
            label: self.prediction_counts[label, label] / count
            for label, count in self.label_counts.items()
        }

    @property
    def accuracy(self) -> float:
        correct_count = sum(self.prediction_counts[label, label] for label in self.label_counts)
        return correct_count / self.prediction_counts.total()

    @property
    def confusions(self) -> list[tuple[str, str, int]]:
        """Each error as (true label, predicted label, count), the most frequent first."""
        return [
            (true_label, predicted_label, count)
            for (true_label, predicted_label), count in self.prediction_counts.most_common()
            if true_label != predicted_label
        ]


def evaluate_classifier(
    classifier: Classifier,
    catalog: Catalog,
    labels: Collection[str],
    on_progress: Callable[[float], None] = lambda _: None,
) -> ConfusionMatrix:
    """Classify every sample of `labels`. Samples of a label that the model lacks are errors."""
    recipe = classifier.recipe
    samples = catalog.select_samples(
        recipe, classifier.tokenizer, part="all", shared=False, labels=labels
    )
    sample_count = len(samples.targets)
    if not sample_count:
        raise InvalidInputError(f"the data has none of the labels {', '.join(labels)}")
    prediction_counts: Counter[tuple[str, str]] = Counter()
    unknown_count = 0
    batch_count = math.ceil(sample_count / classifier.get_batch_size())
    for rows in np.array_split(np.arange(sample_count), batch_count):
        if classifier.needs_frames:
            results = classifier.classify_frames(list(map(samples.read_frame, rows.tolist())))
        else:
            results = classifier.classify_batch(samples.read_batch(rows))
        for row, result in zip(rows, results, strict=True):
            prediction_counts[samples.labels[samples.targets[row]], result["label"]] += 1
            unknown_count += result["unknown"]
        on_progress(rows[-1] / sample_count)
    return ConfusionMatrix(prediction_counts, unknown_count)
