"""Dividing a log into recordings at gaps in its time column, and a recording into windows."""

import math
import re
from collections.abc import Iterable, Iterator
from datetime import date
from functools import lru_cache
from itertools import islice
from typing import TypeAlias, TypeVar

_Step = TypeVar("_Step")
GapDetectorState: TypeAlias = tuple[str, float, list[float], int, float, int]

# No window spans two segments, so whole segments can be held out. That costs one window in eight.
SEGMENT_LENGTH_WINDOWS = 4
_GAP_FACTOR = 4  # times the longest regular interval, so that coarse or uneven times cause no gap
_SECONDS_PER_DAY = 86_400
_MAX_TIMESTAMP_LENGTH = 64  # characters
_ISO_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d")
_TIME_OF_DAY_PATTERN = re.compile(r"(\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))? ?([ap]m)?", re.IGNORECASE)


def compute_min_recording_length(window_length: int) -> int:
    """Return the number of rows that a recording needs to yield one window."""
    return max(window_length // 4, 2)


def iter_window_segments(
    recording: Iterable[_Step], window_length: int, min_length: int, is_continuation: bool = False
) -> Iterator[list[list[_Step]]]:
    """Yield the windows of each segment of `recording`, which overlap by half.

    Segments are counted from the start, so appending to a log preserves its existing windows.
    With `is_continuation`, `recording` starts at a segment other than its first. A recording
    of less than a window, but of at least `min_length` rows, is one short window.
    """
    steps = iter(recording)
    is_first = not is_continuation
    while segment := list(islice(steps, SEGMENT_LENGTH_WINDOWS * window_length)):
        starts = range(0, len(segment) - window_length + 1, max(1, window_length // 2))
        if starts:
            yield [segment[start : start + window_length] for start in starts]
        elif is_first and len(segment) >= min_length:
            yield [segment]  # such as one short gesture
        is_first = False


class TimeGapDetector:
    """Counts the gaps and backward jumps in a time column.

    Each interval is compared only with earlier ones, so appending to a log preserves its gaps.
    """

    def __init__(self, window_length: int) -> None:
        self._window_length = window_length
        self._min_recording_length = compute_min_recording_length(window_length)
        self._last_cell = ""
        self._last_time = math.nan
        self._regular_intervals: list[float] = []  # up to `window_length` of them
        self._gap_threshold = math.inf
        self._rows_since_gap = 0
        self._gap_count = 0

    def get_state(self) -> GapDetectorState:
        """Return the state in constant time: the intervals are not copied, as they only grow."""
        intervals = self._regular_intervals
        return (
            self._last_cell,
            self._last_time,
            intervals,
            len(intervals),
            self._gap_threshold,
            self._rows_since_gap,
        )

    def set_state(self, state: GapDetectorState) -> None:
        self._last_cell, self._last_time, intervals, interval_count = state[:4]
        self._regular_intervals = intervals[:interval_count]
        self._gap_threshold, self._rows_since_gap = state[4:]

    def update_gap_count(self, cell: str) -> int:
        """Take the next row's time `cell`, and return the number of gaps so far.

        A missing or unreadable time is not a gap.
        """
        interval = 0.0 if cell == self._last_cell else self._advance_time(cell)
        self._rows_since_gap += 1
        threshold = self._gap_threshold
        if (
            interval < 0
            and threshold == math.inf
            and self._rows_since_gap > self._min_recording_length
        ):
            threshold = self._estimate_threshold()  # a backward jump is never the sampling interval
        if abs(interval) > threshold:
            if self._rows_since_gap < self._min_recording_length:  # the sampling rate has changed
                self._reset_threshold(math.inf)
            self._gap_count += 1
            self._rows_since_gap = 0
        else:
            self._regular_intervals.append(interval)
            if len(self._regular_intervals) == self._window_length:
                self._reset_threshold(self._estimate_threshold())
        return self._gap_count

    def _reset_threshold(self, threshold: float) -> None:
        self._gap_threshold = threshold
        self._regular_intervals = []

    def _estimate_threshold(self) -> float:
        max_interval = max(self._regular_intervals, default=0)
        if max_interval <= 0:  # a coarse clock may not have advanced in these rows
            return self._gap_threshold
        return max(sum(self._regular_intervals) / 4, _GAP_FACTOR * max_interval)

    def _advance_time(self, cell: str) -> float:
        """Return the interval from the last readable time to `cell`, or 0 if it is unknown."""
        self._last_cell = cell
        time, wraps_at_midnight = parse_timestamp(cell)
        if not math.isfinite(time):
            return 0
        interval = time - self._last_time
        self._last_time = time
        if math.isnan(interval):
            return 0
        if wraps_at_midnight:
            return (interval + _SECONDS_PER_DAY / 2) % _SECONDS_PER_DAY - _SECONDS_PER_DAY / 2
        return interval


def parse_timestamp(cell: str) -> tuple[float, bool]:
    """Return the time in `cell` or NaN, and whether it is a time of day that wraps at midnight."""
    text = cell[:_MAX_TIMESTAMP_LENGTH].strip().replace(",", ".")
    if ":" not in text:
        try:
            return float(text), False
        except ValueError:
            return _parse_date_seconds(text), False
    match = _TIME_OF_DAY_PATTERN.search(text)
    if match is None:
        return math.nan, True
    hours, minutes, seconds, meridiem = match.groups()
    hour = int(hours)
    if meridiem:
        hour = hour % 12 + (12 if meridiem.lower() == "pm" else 0)
    time_of_day = 3600 * hour + 60 * int(minutes) + float(seconds or 0)
    date_seconds = _parse_date_seconds(text[: match.start()])
    if math.isnan(date_seconds):
        return time_of_day, True
    return date_seconds + time_of_day, False


@lru_cache(maxsize=4)
def _parse_date_seconds(text: str) -> float:
    """Return the start of a year-first date, or NaN. In other orders the month is ambiguous."""
    match = _ISO_DATE_PATTERN.match(text.replace("/", "-"))
    try:
        return date.fromisoformat(match[0]).toordinal() * _SECONDS_PER_DAY if match else math.nan
    except ValueError:
        return math.nan
