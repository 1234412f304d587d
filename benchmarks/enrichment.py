"""Final accuracy and forgetting over five contexts with five samples per label.

    python -m benchmarks.enrichment DATA CACHE [KIND...]

Compares opl's enrichment with tuned baselines and with ablations. The directory CACHE stores the
extracted features.
"""

from dataclasses import replace

import numpy as np

from benchmarks.enrichment_contexts import CONTEXT_COUNT, partition_contexts
from benchmarks.enrichment_data import load_selected_features
from benchmarks.enrichment_methods import (
    ABLATIONS,
    METHODS,
    EnrichmentTrial,
    count_samples_by_label,
)
from opl.trainers.core.resumable import run_to_completion
from opl.trainers.enrichment.directory import MAX_MATCHED_SAMPLES, MatchHistory, match_clusters
from opl.trainers.enrichment.pool import build_encoded_pool

_SEED_COUNT = 5
_TUNING_SEED_COUNT = 3


def create_trial(kind, dataset, seed, *, has_new_labels, is_tuning=False):
    """Create a trial without an encoded pool, which only opl's methods need."""
    sequence = partition_contexts(
        kind, dataset, seed, has_new_labels=has_new_labels, is_tuning=is_tuning
    )
    return EnrichmentTrial(kind, dataset, sequence, seed)


def attach_encoded_pool(trial, pool_cache):
    """Return `trial` with its encoded pool. Trials with the same pool rows share `pool_cache`'s."""
    key = trial.sequence.pool_rows.tobytes()
    if key not in pool_cache:
        rows_by_label = trial.group_rows_by_label(trial.sequence.pool_rows)
        pool_cache[key] = run_to_completion(
            build_encoded_pool(trial.dataset.features, rows_by_label, np.random.default_rng(0))
        )
    return replace(trial, pool=pool_cache[key])


def compute_context_accuracies(trial, head, context_count=CONTEXT_COUNT):
    """Return the test accuracy of `head` on each of the first `context_count`, in percent."""
    accuracies = []
    for context in trial.sequence.contexts[:context_count]:
        logits = head.compute_logits(trial.dataset.features[context.test_rows])
        predicted_labels = np.array(head.labels)[logits.argmax(axis=1)]
        is_correct = predicted_labels == trial.dataset.labels[context.test_rows]
        accuracies.append(100 * is_correct.mean())
    return accuracies


def compute_final_accuracy(method, trial):
    *_, build_final_head = method(trial)
    return np.mean(compute_context_accuracies(trial, build_final_head()))


def compute_accuracy_and_forgetting(method, trial):
    """Return the final accuracy, and the earlier contexts' mean drop from their best accuracy."""
    accuracies_by_stage = [
        compute_context_accuracies(trial, build_head(), context_count)
        for context_count, build_head in enumerate(method(trial), 1)
    ]
    final_accuracies = accuracies_by_stage[-1]
    accuracy_drops = [
        max(stage[index] for stage in accuracies_by_stage[index:]) - final_accuracies[index]
        for index in range(len(accuracies_by_stage) - 1)
    ]
    return np.mean(final_accuracies), np.mean(accuracy_drops)


def select_best_candidate(candidates, tuning_trials):
    if len(candidates) == 1:
        return candidates[0]
    return max(
        candidates,
        key=lambda method: sum(compute_final_accuracy(method, trial) for trial in tuning_trials),
    )


def detect_new_contexts(trial):
    """Yield, for each context, whether it and the next context are detected as new.

    The history has many samples of the context, and each query has five per label.
    """
    directory = trial.pool.directory
    contexts = trial.sequence.contexts
    rng = np.random.default_rng(trial.seed)
    for context, next_context in zip(contexts, contexts[1:] + contexts[:1], strict=True):
        shuffled_features = trial.group_features_by_label(rng.permutation(context.test_rows))
        past_features = {
            label: features[:MAX_MATCHED_SAMPLES] for label, features in shuffled_features.items()
        }
        history = MatchHistory(directory)
        history.add_context(
            match_clusters(directory, past_features), count_samples_by_label(past_features)
        )
        queries = map(trial.group_features_by_label, (context.train_rows, next_context.train_rows))
        yield [history.is_new_context(match_clusters(directory, query)) for query in queries]


def compare_methods(kind, dataset, has_new_labels, pool_cache):
    tuning_trials = [
        create_trial(kind, dataset, seed, has_new_labels=has_new_labels, is_tuning=True)
        for seed in range(_TUNING_SEED_COUNT)
    ]
    trials = [
        create_trial(kind, dataset, seed, has_new_labels=has_new_labels)
        for seed in range(_SEED_COUNT)
    ]
    trials = [attach_encoded_pool(trial, pool_cache) for trial in trials]

    print(f"\n{kind}: {'new labels' if has_new_labels else 'all labels'} in each context")
    for name, candidates in METHODS.items():
        method = select_best_candidate(candidates, tuning_trials)
        results = [compute_accuracy_and_forgetting(method, trial) for trial in trials]
        accuracies, forgetting = np.transpose(results)
        print(
            f"  {name:34} {accuracies.mean():4.1f} ± {accuracies.std(ddof=1):3.1f}, "
            f"forgetting {forgetting.mean():4.1f}",
            getattr(method, "keywords", ""),
        )
    for name, method in ABLATIONS.items():
        accuracy = np.mean([compute_final_accuracy(method, trial) for trial in trials])
        print(f"  {name:34} {accuracy:4.1f}", flush=True)

    detections = [pair for trial in trials for pair in detect_new_contexts(trial)]
    same_context_count, other_context_count = np.sum(detections, axis=0)
    print(
        f"  Detected as new, of {len(detections)}: {same_context_count} of the same context, "
        f"{other_context_count} of another",
        flush=True,
    )


def main():
    for kind, dataset in load_selected_features(__doc__):
        pool_cache = {}
        for has_new_labels in (False, True):
            compare_methods(kind, dataset, has_new_labels, pool_cache)


if __name__ == "__main__":
    main()
