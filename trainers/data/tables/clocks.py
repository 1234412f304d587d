"""Recognising clocks and counters by their values, and the sampling rate that a clock implies."""

import re
from collections.abc import Sequence

import numpy as np

from opl.trainers.core.model import Array
from opl.trainers.data.tables.time_series import parse_timestamp

MIN_CLOCK_ROWS = 10  # fewer values increase by chance

_MIN_MONOTONIC_FRACTION = 0.9  # of the steps; the others are restarts and overflows
_MIN_REGULARITY = 0.25  # of the steps; it is 0.05 for a measurement that the table is sorted by
_MIN_CLOCK_TICKS = 3
_MIN_UNNAMED_CLOCK_TICKS = 8
_UNIX_SECONDS_RANGE = (9e8, 2.2e9)  # the years 1998 to 2039
_SPREADSHEET_DAYS_RANGE = (36_526, 55_000)  # the years 2000 to 2050
_DAY_SECONDS = 86_400.0
_USUAL_INTERVALS_SECONDS = (1, 2, 5, 10, 15, 20, 30, 60, 120, 300, 600, 900, 1800, 3600)
TIME_WORD_PATTERN = re.compile(
    r"time|zeit|temps|tiempo|elapsed|clock|epoch|millis|micros"
    r"|\b(sec(ond)?s?|ms|us|ns|minutes?|hours?|days?)\b"
)
_CLOCK_WORD_PATTERN = re.compile(
    rf"{TIME_WORD_PATTERN.pattern}|tick|count|seq|packet|frame|odometer|\b(steps?|total|cumulative)\b"
)
# The seconds in the unit that a column's name gives.
_UNIT_PATTERNS = {
    1e-9: re.compile(r"\b(ns|nsec|nanos?|nanoseconds?)\b"),
    1e-6: re.compile(r"\b([uμµ]s|usec|micros?|microseconds?)\b"),
    1e-3: re.compile(r"\b(ms|msec|millis?|milliseconds?)\b"),
    1.0: re.compile(r"\b(s|secs?|seconds?)\b"),
    60.0: re.compile(r"\b(min|minutes?)\b"),
}
_MAX_MILLISECOND_STEP = 200  # of a column named `timestamp`, which Edge Impulse defines in ms


def split_name_words(name: str) -> str:
    """Return the column name `name` with one space in place of each run of punctuation."""
    return re.sub(r"[\W_]+", " ", name).strip()


def is_clock(name: str, values: Array, is_time_ordered: bool) -> bool:
    """Return whether `values`, which are in row order, count time or rows.

    Uneven growth counts only with further evidence, because a table may be sorted by a
    measurement. `is_time_ordered` says that it is sorted by time instead.
    """
    if len(values) < MIN_CLOCK_ROWS:
        return False
    steps = np.diff(values)
    changes = np.flatnonzero(steps)
    if _get_unix_unit_seconds(values) and values.min() > 1e12:
        return True  # no measurement has this magnitude
    if len(changes) < _MIN_CLOCK_TICKS:
        return False
    changed_steps = steps[changes]
    if np.median(changed_steps) < 0:  # only an exact countdown is a clock
        return _is_mostly(np.isclose(steps, np.median(steps))) and bool(np.median(steps))
    if not _is_mostly(changed_steps > 0):
        return False
    if _CLOCK_WORD_PATTERN.search(split_name_words(name)) or _get_unix_unit_seconds(values):
        return True
    increments = changed_steps[changed_steps > 0]
    if len(changes) > len(steps) / 2:
        # A slow wave also rises in most rows, but it falls as gradually as it rises.
        decrements = -changed_steps[changed_steps < 0]
        if len(decrements) and np.median(decrements) < 2 * np.median(increments):
            return False
        return is_time_ordered or _compute_regularity(increments) >= _MIN_REGULARITY
    # A coarse clock advances by equal steps, after equal numbers of rows.
    regularity = min(_compute_regularity(increments), _compute_regularity(np.diff(changes)))
    return len(changes) >= _MIN_UNNAMED_CLOCK_TICKS and regularity >= 0.8


def _is_mostly(flags: Array) -> bool:
    return bool(flags.mean() >= _MIN_MONOTONIC_FRACTION)


def _compute_regularity(values: Array) -> float:
    """Return the ratio of the 10th to the 90th percentile of the positive `values`."""
    ordered = np.sort(values)
    margin = len(ordered) // 10
    return float(ordered[margin] / ordered[-1 - margin])


def _get_unix_unit_seconds(values: Array) -> float:
    """Return the unit in which all `values` are recent Unix times, or 0 if there is none."""
    for unit_seconds in (1.0, 1e-3, 1e-6, 1e-9):
        low, high = (limit / unit_seconds for limit in _UNIX_SECONDS_RANGE)
        if low < values.min() and values.max() < high:
            return unit_seconds
    return 0.0


def estimate_interval(times: Array) -> float:
    """Return the mean step of `times` without its gaps and restarts, or 0 if it never advances."""
    steps = np.diff(times)
    if not (steps > 0).any():
        return 0.0
    tick = np.median(steps[steps > 0])
    # A coarse clock repeats its value, so the rows before its first and last tick are left out.
    ticks = np.flatnonzero(steps > 0)
    steps = steps[ticks[0] + 1 : ticks[-1] + 1] if len(ticks) > 2 else steps
    # Readings that are stamped in bursts have many long steps, unlike a log with a gap.
    limit = 4 * max(tick, np.quantile(steps, 0.98, method="lower"))
    return max(float(steps[np.abs(steps) <= limit].mean()), 0.0)


def infer_unit_seconds(name: str, first_cell: str, times: Array) -> float:
    """Return the seconds in one unit of the time column `name`, or 0 if the unit is unknown."""
    if re.search(r":|\d[-/]\d", first_cell):  # a date or a time of day
        return 1.0
    words = split_name_words(name)
    for unit_seconds, pattern in _UNIT_PATTERNS.items():
        if pattern.search(words):
            return unit_seconds
    interval = estimate_interval(times)
    # An uptime in nanoseconds passes through the range of Unix times, in far larger steps.
    if (unit_seconds := _get_unix_unit_seconds(times)) and interval * unit_seconds <= 3600:
        return unit_seconds
    if _is_spreadsheet_date(times, interval):
        return _DAY_SECONDS
    if interval >= 1e6:
        return 1e-9
    if interval < 0.9 and (times % 1).any():
        return 1.0
    return 1e-3 if words == "timestamp" and 1 < interval <= _MAX_MILLISECOND_STEP else 0.0


def _is_spreadsheet_date(times: Array, interval: float) -> bool:
    """Return whether `times` are a spreadsheet's serial days, at a usual logging `interval`."""
    low, high = _SPREADSHEET_DAYS_RANGE
    seconds = interval * _DAY_SECONDS
    is_usual = 0 < seconds < 1 or np.isclose(seconds, _USUAL_INTERVALS_SECONDS, rtol=0.01).any()
    return bool(is_usual and low < times.min() and times.max() < high)


def estimate_rate_hz(name: str, cells: Sequence[str]) -> float:
    """Return the rows per second of the time column `name`, to three digits, or 0 if unknown."""
    times = np.array([parse_timestamp(cell)[0] for cell in cells])
    times = times[np.abs(times) < 1e30]
    if len(times) < 2:
        return 0.0
    interval_seconds = estimate_interval(times) * infer_unit_seconds(name, cells[0], times)
    return float(f"{1 / interval_seconds:.3g}") if 1e-9 < interval_seconds < 1e9 else 0.0
