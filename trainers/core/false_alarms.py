"""Converts between a false-alarm rate and the anomaly score above which an input is unknown."""

from statistics import NormalDist

from opl.trainers.core.model import LIMIT_ANOMALY, Head

_STANDARD_NORMAL = NormalDist()
_DETECTOR_FALSE_ALARM_RATE = 0.01  # the default for a single label, where `unknown` is an alarm


def has_fitted_bounds(head: Head) -> bool:
    return bool(head.bounds and head.bounds.axes is not None)


def compute_tail_probability(anomaly: float) -> float:
    return _STANDARD_NORMAL.cdf(-anomaly)


def get_default_false_alarm_rate(head: Head) -> float:
    is_detector = len(head.labels) == 1 and has_fitted_bounds(head)
    return _DETECTOR_FALSE_ALARM_RATE if is_detector else compute_tail_probability(LIMIT_ANOMALY)


def compute_anomaly_threshold(head: Head, false_alarm_rate: float | None) -> float:
    """Return the threshold for `false_alarm_rate`, or for the default rate if that is None."""
    return -_STANDARD_NORMAL.inv_cdf(false_alarm_rate or get_default_false_alarm_rate(head))
