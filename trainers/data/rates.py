"""Choosing one rate for series that were recorded at several. The daemon imports this.

A rate of 0 is unknown. Such a series is taken to have the model's rate.
"""

import math
from collections.abc import Mapping

_RATE_TOLERANCE = 1.03  # closer rates are equal, because a rate is measured from uneven times
_NOMINAL_RATE_TOLERANCE = 0.015
_MIN_WEIGHT_FRACTION = 0.05  # less data than this does not lower the rate of all the rest
_MAX_UPSAMPLING_FACTOR = 10
_MAX_DOWNSAMPLING_FACTOR = 100


def select_rate_hz(weights_by_rate: Mapping[float, int]) -> float:
    """Return the lowest rate with a fair part of the weight, or 0 if no rate is known.

    An upsampled series lacks the high frequencies of the others, and a model would learn that
    difference in place of the labels. Downsampling leaves no such trace.
    """
    rates = sorted(filter(None, weights_by_rate))
    total_weight = sum(weights_by_rate[rate] for rate in rates)

    def find_quantile(candidates: list[float], fraction: float) -> float:
        cumulative_weight = 0
        for rate in candidates:
            cumulative_weight += weights_by_rate[rate]
            if cumulative_weight >= fraction * total_weight:
                return rate
        return 0.0

    median_rate = find_quantile(rates[::-1], 0.5)
    rates = [rate for rate in rates if rate * _MAX_UPSAMPLING_FACTOR >= median_rate]
    lowest_rate = find_quantile(rates, _MIN_WEIGHT_FRACTION)
    equal_rates = [rate for rate in rates if compute_rate_ratio(rate, lowest_rate) == 1]
    return _round_to_nominal_rate(max(equal_rates, key=weights_by_rate.__getitem__, default=0.0))


def compute_rate_ratio(data_rate_hz: float, model_rate_hz: float) -> float:
    """Return the data's steps per step of the model, which is 1 if no resampling is needed."""
    if not (data_rate_hz and model_rate_hz):
        return 1.0
    ratio = data_rate_hz / model_rate_hz
    return 1.0 if 1 / _RATE_TOLERANCE <= ratio <= _RATE_TOLERANCE else ratio


def find_rate_problem(data_rate_hz: float, model_rate_hz: float) -> str:
    """Return why the data is too far from the model's rate to resample, or an empty string."""
    ratio = compute_rate_ratio(data_rate_hz, model_rate_hz)
    if 1 / _MAX_UPSAMPLING_FACTOR <= ratio <= _MAX_DOWNSAMPLING_FACTOR:
        return ""
    return (
        f"series has a rate of {data_rate_hz:g} Hz, expected"
        f" {model_rate_hz / _MAX_UPSAMPLING_FACTOR:g} to"
        f" {model_rate_hz * _MAX_DOWNSAMPLING_FACTOR:g} Hz for a model at {model_rate_hz:g} Hz"
    )


def _round_to_nominal_rate(rate_hz: float) -> float:
    """Turn 49.8 into 50, so that a new measurement does not change the model. Keep 128."""
    if not rate_hz:
        return 0.0
    step = 10.0 ** math.floor(math.log10(rate_hz)) / 2
    nominal_rate = float(f"{round(rate_hz / step) * step:.2g}")
    return nominal_rate if abs(nominal_rate / rate_hz - 1) <= _NOMINAL_RATE_TOLERANCE else rate_hz
