"""The accuracy that a summary alone predicts for new samples."""

import numpy as np
import pytest

from opl.trainers.core.evaluation import forecast_label_metrics
from opl.trainers.core.summary import SummaryAccumulator, solve_head

LABELS = ("a", "b", "c", "d")


@pytest.mark.parametrize(("width", "sample_count"), [(16, 100), (256, 10), (256, 40)])
def test_forecast_is_close_to_the_accuracy_on_new_samples(width, sample_count):
    rng = np.random.default_rng(0)
    means = 3 * np.eye(len(LABELS), width)
    accumulator = SummaryAccumulator(width)
    for label, mean in zip(LABELS, means, strict=True):
        accumulator.add_samples(label, np.float32(mean + rng.normal(size=(sample_count, width))))
    summary = accumulator.build_summary()
    head = solve_head(summary, LABELS)
    targets = np.arange(2000) % len(LABELS)
    logits = head.compute_logits(np.float32(means[targets] + rng.normal(size=(2000, width))))

    forecast = forecast_label_metrics(summary, head, None).values()
    forecast_accuracy = np.mean([metrics.correct / metrics.count for metrics in forecast])
    assert forecast_accuracy == pytest.approx(np.mean(logits.argmax(axis=1) == targets), abs=0.1)
