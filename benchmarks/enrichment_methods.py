"""The methods that the enrichment benchmark compares on a sequence of contexts.

A method takes an `EnrichmentTrial`. After each context it yields a function that builds its head,
so that a caller pays only for the heads that it evaluates.
"""

from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from benchmarks.enrichment_contexts import ContextSequence
from benchmarks.enrichment_data import DatasetFeatures
from opl.trainers.core.model import Head
from opl.trainers.core.summary import Summary, SummaryAccumulator, merge_summaries, solve_head
from opl.trainers.enrichment.directory import MATCH_TEMPERATURE, MatchHistory, match_clusters
from opl.trainers.enrichment.pool import EncodedPool
from opl.trainers.enrichment.replay import (
    DRAWN_COVARIANCE_FRACTION,
    EnrichedContext,
    compute_shrinkage_means,
)
from opl.trainers.enrichment.wire import SAMPLES_PER_LABEL, SampleRequest, parse_draw

_SHRINKAGES = (0.01, 0.05, 0.2, 0.5, 0.8, 0.95, 1.0)
_LARGE_SAMPLE_COUNT = 10**8  # makes the shrinkage that `solve_head` adds negligible


@dataclass(frozen=True)
class EnrichmentTrial:
    """One seeded sequence of contexts, with the server's pool unless it is for tuning."""

    kind: str
    dataset: DatasetFeatures
    sequence: ContextSequence
    seed: int
    pool: EncodedPool | None = None

    def group_rows_by_label(self, rows):
        labels = self.dataset.labels[rows]
        return {str(label): rows[labels == label] for label in np.unique(labels)}

    def group_features_by_label(self, rows):
        return {
            label: self.dataset.features[label_rows]
            for label, label_rows in self.group_rows_by_label(rows).items()
        }

    def compute_summary(self, rows):
        accumulator = SummaryAccumulator(self.dataset.features.shape[1])
        for label, features in self.group_features_by_label(rows).items():
            accumulator.add_samples(label, features)
        return accumulator.build_summary()

    def iter_cumulative_rows(self):
        """Yield, for each context, the device's training rows up to and including it."""
        train_rows = [context.train_rows for context in self.sequence.contexts]
        for context_count in range(1, len(train_rows) + 1):
            yield np.concatenate(train_rows[:context_count])


def fine_tune_with_replay(trial, learning_rate, step_count):
    """Continue training the head with Adam, on standardised features of all samples so far."""
    weight_by_label = {}
    for rows in trial.iter_cumulative_rows():
        labels, targets = np.unique(trial.dataset.labels[rows], return_inverse=True)
        features = trial.dataset.features[rows]
        centre = features.mean(axis=0)
        scale = (features - centre).std()
        # The last column is constant, so that its weight is the bias.
        inputs = np.pad((features - centre) / scale, ((0, 0), (0, 1)), constant_values=1)
        weight = np.stack([weight_by_label.get(label, 0 * inputs[0]) for label in labels])
        _train_softmax_regression(weight, inputs, targets, learning_rate, step_count)
        weight_by_label = dict(zip(labels, weight, strict=True))
        head_weight = weight[:, :-1] / scale
        yield partial(Head, tuple(labels), head_weight, weight[:, -1] - head_weight @ centre)


def _train_softmax_regression(weight, inputs, targets, learning_rate, step_count):
    """Update `weight` in place with full-batch Adam steps."""
    one_hot_targets = np.eye(len(weight), dtype=np.float32)[targets]
    first_moment = second_moment = 0
    for step in range(1, step_count + 1):
        logits = inputs @ weight.T
        exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
        probabilities = exponentials / exponentials.sum(axis=1, keepdims=True)
        gradient = (probabilities - one_hot_targets).T @ inputs / len(inputs)
        first_moment = 0.9 * first_moment + 0.1 * gradient
        second_moment = 0.999 * second_moment + 0.001 * gradient**2
        denominator = np.sqrt(second_moment / (1 - 0.999**step)) + 1e-8
        weight -= learning_rate * first_moment / (1 - 0.9**step) / denominator


def fit_few_shot(trial, shrinkage):
    """Solve the head from the device's own samples."""
    for rows in trial.iter_cumulative_rows():
        yield partial(_solve_head_with_shrinkage, trial, rows, rows, shrinkage)


def fit_with_random_samples(trial, shrinkage, repeat_count, should_match_labels):
    """Add as many random samples of the pool as opl draws, as unquantised features.

    Each of the device's own samples counts `repeat_count` times.
    """
    rng = np.random.default_rng(trial.seed)
    labels = trial.dataset.labels
    pool_rows = trial.sequence.pool_rows
    drawn_rows = []
    for context, rows in zip(trial.sequence.contexts, trial.iter_cumulative_rows(), strict=True):
        for label in np.unique(labels[context.train_rows]):
            candidates = pool_rows[labels[pool_rows] == label] if should_match_labels else pool_rows
            drawn_rows.append(rng.choice(candidates, SAMPLES_PER_LABEL, replace=False))
        all_rows = np.concatenate([rows] * repeat_count + drawn_rows)
        yield partial(_solve_head_with_shrinkage, trial, all_rows, rows, shrinkage)


def _solve_head_with_shrinkage(trial, rows, device_rows, shrinkage):
    """Solve opl's head from `rows` for the labels of `device_rows`, with a fixed `shrinkage`."""
    summary = trial.compute_summary(rows)
    covariance = summary.compute_covariance()
    mean_variance = covariance.diagonal().mean()
    covariance *= 1 - shrinkage
    covariance[np.diag_indices_from(covariance)] += shrinkage * mean_variance
    counts = dict.fromkeys(summary.counts, _LARGE_SAMPLE_COUNT)
    regularised = Summary.from_covariance(counts, summary.means, covariance)
    return solve_head(regularised, tuple(trial.group_rows_by_label(device_rows)))


def fit_with_enrichment(
    trial,
    temperature=MATCH_TEMPERATURE,
    drawn_fraction=DRAWN_COVARIANCE_FRACTION,
    should_use_history=True,
    should_skip_known_contexts=False,
):
    """Run opl's client and server algorithms, serialising the messages between them."""
    rng = np.random.default_rng(trial.seed)
    directory = trial.pool.directory
    history = MatchHistory(directory)
    summaries = []
    for context, rows in zip(trial.sequence.contexts, trial.iter_cumulative_rows(), strict=True):
        features_by_label = trial.group_features_by_label(context.train_rows)
        weights = match_clusters(directory, features_by_label, temperature)
        if not should_skip_known_contexts or history.is_new_context(weights):
            past_weights = history.weights if should_use_history else np.zeros_like(history.weights)
            request = SampleRequest.from_weights(weights, past_weights)
            reply_bytes = draw_server_samples(trial.pool, request.to_bytes(), rng)
            draw = parse_draw(reply_bytes, request, directory)
            means = compute_shrinkage_means(directory, request, features_by_label, trial.kind)
            enriched = EnrichedContext(directory, request, draw, means)
            summaries.append(enriched.to_summary(drawn_fraction=drawn_fraction))
            history.add_context(weights, count_samples_by_label(features_by_label))
        yield partial(_solve_merged_head, trial, rows, list(summaries))


def fit_without_server(trial):
    """Solve the head as a node without enrichment does."""
    for rows in trial.iter_cumulative_rows():
        yield partial(_solve_merged_head, trial, rows, [])


def count_samples_by_label(features_by_label):
    return {label: len(features) for label, features in features_by_label.items()}


def draw_server_samples(pool, request_bytes, rng):
    """Return the server's serialised reply to a serialised `SampleRequest`."""
    return pool.draw_samples(SampleRequest.from_bytes(request_bytes, pool.directory), rng).tobytes()


def _solve_merged_head(trial, rows, enriched_summaries):
    feature_width = trial.dataset.features.shape[1]
    summary = merge_summaries([trial.compute_summary(rows), *enriched_summaries], feature_width)
    return solve_head(summary, tuple(summary.counts))


def _build_grid(method, **choices):
    """Bind `method` to each combination of the keyword values in `choices`."""
    return [
        partial(method, **dict(zip(choices, values, strict=True)))
        for values in product(*choices.values())
    ]


_RANDOM_SAMPLE_CHOICES = {"shrinkage": _SHRINKAGES[:-1], "repeat_count": (1, 4, 16)}
# Each method's candidates. The one that is best in the tuning trials is reported.
METHODS = {
    "Fine-tuning with replay": _build_grid(
        fine_tune_with_replay, learning_rate=(1e-4, 1e-3, 1e-2), step_count=(10, 50, 200)
    ),
    "Few-shot closed-form head": _build_grid(fit_few_shot, shrinkage=_SHRINKAGES),
    "Random samples": _build_grid(
        fit_with_random_samples, **_RANDOM_SAMPLE_CHOICES, should_match_labels=[False]
    ),
    "Random samples of the same labels": _build_grid(
        fit_with_random_samples, **_RANDOM_SAMPLE_CHOICES, should_match_labels=[True]
    ),
    "opl": [fit_with_enrichment],
}
ABLATIONS = {
    "opl without matching": partial(fit_with_enrichment, temperature=1e6),
    "opl without the past term": partial(fit_with_enrichment, should_use_history=False),
    "opl without drawn samples": partial(fit_with_enrichment, drawn_fraction=0.0),
    "opl on new contexts only": partial(fit_with_enrichment, should_skip_known_contexts=True),
    "A node with no server": fit_without_server,
}
