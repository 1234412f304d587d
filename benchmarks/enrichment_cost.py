"""Bytes transferred and the server's sampling time for one context.

    python -m benchmarks.enrichment_cost DATA CACHE [KIND...]

Each pool is measured at its own size and ten times larger.
"""

import time
from dataclasses import replace

import numpy as np

from benchmarks.enrichment import attach_encoded_pool, create_trial
from benchmarks.enrichment_data import load_selected_features
from benchmarks.enrichment_methods import draw_server_samples
from opl.trainers.enrichment.directory import MatchHistory, match_clusters
from opl.trainers.enrichment.wire import SampleRequest

_REPEAT_COUNT = 200


def iter_requests(trial):
    """Yield the serialised `SampleRequest` of each context."""
    directory = trial.pool.directory
    history = MatchHistory(directory)
    for context in trial.sequence.contexts:
        weights = match_clusters(directory, trial.group_features_by_label(context.train_rows))
        yield SampleRequest.from_weights(weights, history.weights).to_bytes()
        history.add_context(weights, {})


def enlarge_pool(pool, factor):
    """Return a pool with `factor` copies of each sample, which share no memory."""
    directory = replace(pool.directory, sizes=pool.directory.sizes * factor)
    return replace(pool, directory=directory, codes=np.repeat(pool.codes, factor, axis=0))


def measure_draw_milliseconds(pool, request_bytes, rng):
    start_time = time.perf_counter()
    draw_server_samples(pool, request_bytes, rng)
    return 1000 * (time.perf_counter() - start_time)


def main():
    print("| Data | Pool | Directory, MB | Up, B | Down, B | Median, ms | 99th percentile, ms |")
    for kind, dataset in load_selected_features(__doc__):
        rng = np.random.default_rng(0)
        trial = create_trial(kind, dataset, seed=0, has_new_labels=False)
        trial = attach_encoded_pool(trial, pool_cache={})
        requests = list(iter_requests(trial))
        max_request_bytes = max(map(len, requests))
        for pool in (trial.pool, enlarge_pool(trial.pool, 10)):
            max_reply_bytes = max(
                len(draw_server_samples(pool, request, rng)) for request in requests
            )
            times_ms = [
                measure_draw_milliseconds(pool, request, rng)
                for request in requests * _REPEAT_COUNT
            ]
            print(
                f"| {kind} | {len(pool.codes):,} | {len(pool.directory.to_bytes()) / 1e6:.1f} "
                f"| {max_request_bytes} | {max_reply_bytes:,} "
                f"| {np.median(times_ms):.2f} | {np.percentile(times_ms, 99):.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
