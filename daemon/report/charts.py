"""The geometry of the accuracy and thermal charts, which templates/components.html draws as SVG.

Coordinates are percentages of the plot from its top left corner, so one drawing fits any width.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import TypeAlias

from opl.daemon.report.aggregation import TimeSeriesPoint
from opl.daemon.report.formatters import SECONDS_PER_DAY, TIME_UNITS
from opl.daemon.storage.metric_records import Heat

_PlotPoint: TypeAlias = tuple[float, float]  # x and y

_COLOUR_COUNT = 10  # the classes c0 to c9 of style.css
_BUCKETS_PER_PERCENT = 3  # of the plot's width; finer detail would only enlarge the page
_MAX_AXIS_INTERVALS = 5
_TICK_INTERVALS_SECONDS = (
    *(1, 2, 5, 10, 15, 30),
    *(60 * minutes for minutes in (1, 2, 5, 10, 15, 30)),
    *(3600 * hours for hours in (1, 2, 6, 12)),
)

_ACCURACY_AXIS_MINIMA = (0.8, 0.6, 0.2, 0.0)  # each gives round percentages at the quarters
_ACCURACY_MARGIN = 0.02  # below the lowest point
_MIN_LEARNING_SECONDS = 1.0
# Bounds on the time axis, relative to the time from the first version to the last. The upper one
# stops a long idle period from compressing the learning curve.
_MIN_TIME_AXIS_RATIO = 1.08
_MAX_TIME_AXIS_RATIO = 1.5

_MIN_THERMAL_SPAN_SECONDS = 10.0
_MIN_TEMPERATURE_RANGE_CELSIUS = 20  # so that sensor noise looks small
_TEMPERATURE_MARGIN_CELSIUS = 2
_TEMPERATURE_TICK_CELSIUS = 5  # ticks are multiples of this


@dataclass(frozen=True)
class AxisTick:
    position: float
    text: str


@dataclass(frozen=True)
class ChartLine:
    """One series of an accuracy chart. It ends at the right edge of the plot."""

    name: str
    colour_class: str  # of style.css
    path: str  # SVG path data
    last_y: float
    last_value: float


@dataclass(frozen=True)
class AccuracyChart:
    """Accuracy over time, with a line for each label or node."""

    time_ticks: list[AxisTick]
    value_ticks: list[AxisTick]
    lines: list[ChartLine]
    mean_line: ChartLine | None  # None for a single series
    omitted_line_count: int


@dataclass(frozen=True)
class ThermalBand:
    """A period in one thermal state other than nominal."""

    start: float
    width: float
    thermal_state: str


@dataclass(frozen=True)
class ThermalChart:
    """Temperature, load and thermal state over time."""

    time_ticks: list[AxisTick]
    value_ticks: list[AxisTick]  # in °C, or of the load if there is no sensor
    load_path: str  # SVG path data
    bands: list[ThermalBand]
    temperature_path: str = ""  # empty if there is no sensor
    throttle_tick: AxisTick | None = None


@dataclass(frozen=True)
class _LinearScale:
    """Maps `start` to the coordinate 0 and `end` to 100."""

    start: float
    end: float

    def __call__(self, value: float) -> float:
        return round(100 * (value - self.start) / (self.end - self.start), 2)


def build_accuracy_chart(
    series_by_name: Mapping[str, Sequence[TimeSeriesPoint]],
    mean_series: Sequence[TimeSeriesPoint],
    current_time: float = 0.0,
) -> AccuracyChart | None:
    """Lay out the chart, or return None if `mean_series` is empty.

    If there are more series than colours, those that end lowest are drawn. The time axis extends
    towards `current_time`, which is in seconds of running time.
    """
    if not mean_series:
        return None
    start_time = mean_series[0][0]
    learning_seconds = max(mean_series[-1][0] - start_time, _MIN_LEARNING_SECONDS)
    span_seconds = max(current_time - start_time, _MIN_TIME_AXIS_RATIO * learning_seconds)
    span_seconds = min(span_seconds, _MAX_TIME_AXIS_RATIO * learning_seconds)
    x_scale = _LinearScale(start_time, start_time + span_seconds)

    names_by_accuracy = sorted(series_by_name, key=lambda name: series_by_name[name][-1][1])
    drawn_names = sorted(names_by_accuracy[:_COLOUR_COUNT])
    y_scale = _build_accuracy_scale([mean_series, *(series_by_name[name] for name in drawn_names)])

    def build_line(name: str, colour_class: str, series: Sequence[TimeSeriesPoint]) -> ChartLine:
        points = _project_series(series, x_scale, y_scale)
        start_x, start_y = points[0]
        # A version is served until the next one replaces it, so the line is a step function.
        segments = "".join(f"H{x}V{y}" for x, y in points[1:])
        path = f"M{start_x} {start_y}{segments}H100"
        return ChartLine(name, colour_class, path, last_y=points[-1][1], last_value=series[-1][1])

    return AccuracyChart(
        time_ticks=_build_time_ticks(x_scale, span_seconds),
        value_ticks=_build_percentage_ticks(y_scale),
        lines=[
            build_line(name, f"c{index}", series_by_name[name])
            for index, name in enumerate(drawn_names)
        ],
        mean_line=build_line("mean", "mean", mean_series) if len(series_by_name) > 1 else None,
        omitted_line_count=len(series_by_name) - len(drawn_names),
    )


def _build_accuracy_scale(drawn_series: Sequence[Sequence[TimeSeriesPoint]]) -> _LinearScale:
    min_accuracy = min(accuracy for series in drawn_series for _, accuracy in series)
    lower_bound = max(min_accuracy - _ACCURACY_MARGIN, 0)
    axis_minimum = next(minimum for minimum in _ACCURACY_AXIS_MINIMA if minimum <= lower_bound)
    return _LinearScale(1.0, axis_minimum)


def build_thermal_chart(
    records: Sequence[Heat], *, is_live: bool = False, throttle_celsius: float | None = None
) -> ThermalChart | None:
    """Lay out the chart, or return None if `records` is empty.

    With `is_live`, the time axis counts back from the last record.
    """
    if not records:
        return None
    span_seconds = max(records[-1].at - records[0].at, _MIN_THERMAL_SPAN_SECONDS)
    start_time = records[-1].at - span_seconds if is_live else records[0].at
    x_scale = _LinearScale(start_time, start_time + span_seconds)
    time_ticks = _build_time_ticks(x_scale, span_seconds, is_live=is_live)
    bands = _build_thermal_bands(records, x_scale)

    load_scale = _LinearScale(1.0, 0.0)
    load_series = [(record.at, record.load) for record in records]
    load_points = _project_series(load_series, x_scale, load_scale)
    # A record's load covers the interval that ends at that record.
    load_segments = "".join(f"V{y}H{x}" for x, y in load_points[1:])
    load_path = f"M{load_points[0][0]} 100{load_segments}V100Z"

    temperature_series = [
        (record.at, record.temperature) for record in records if record.temperature is not None
    ]
    if not temperature_series:
        return ThermalChart(time_ticks, _build_percentage_ticks(load_scale), load_path, bands)

    temperatures = [celsius for _, celsius in temperature_series]
    if throttle_celsius:
        temperatures.append(throttle_celsius)
    tick_temperatures = _select_tick_temperatures(temperatures)
    y_scale = _LinearScale(tick_temperatures[-1], tick_temperatures[0])
    throttle_tick = None
    if throttle_celsius:
        throttle_text = f"throttles at {throttle_celsius:.0f} °C"
        throttle_tick = AxisTick(y_scale(throttle_celsius), throttle_text)
    points = _project_series(temperature_series, x_scale, y_scale)
    return ThermalChart(
        time_ticks=time_ticks,
        value_ticks=[AxisTick(y_scale(celsius), f"{celsius}°") for celsius in tick_temperatures],
        load_path=load_path,
        bands=bands,
        # The first point is repeated so that a single reading is drawn as a dot.
        temperature_path="M" + "L".join(f"{x} {y}" for x, y in (points[0], *points)),
        throttle_tick=throttle_tick,
    )


def _build_thermal_bands(records: Sequence[Heat], x_scale: _LinearScale) -> list[ThermalBand]:
    transitions = [next(group) for _, group in groupby(records, lambda record: record.thermal)]
    return [
        ThermalBand(x_scale(start.at), round(x_scale(end.at) - x_scale(start.at), 2), start.thermal)
        for start, end in pairwise([*transitions, records[-1]])
        if start.thermal != "nominal"
    ]


def _select_tick_temperatures(temperatures: Sequence[float]) -> range:
    """Return evenly spaced round values, in °C, that enclose `temperatures`."""
    maximum = max(temperatures) + _TEMPERATURE_MARGIN_CELSIUS
    minimum = min(temperatures) - _TEMPERATURE_MARGIN_CELSIUS
    minimum = min(minimum, maximum - _MIN_TEMPERATURE_RANGE_CELSIUS)
    # Rounding both ends outwards can add one interval.
    multiple = (maximum - minimum) / _TEMPERATURE_TICK_CELSIUS / (_MAX_AXIS_INTERVALS - 1)
    interval = _TEMPERATURE_TICK_CELSIUS * math.ceil(multiple)
    first_tick = interval * math.floor(minimum / interval)
    last_tick = interval * math.ceil(maximum / interval)
    return range(first_tick, last_tick + 1, interval)


def _project_series(
    series: Sequence[TimeSeriesPoint], x_scale: _LinearScale, y_scale: _LinearScale
) -> list[_PlotPoint]:
    """Convert `series` to coordinates, keeping each bucket's first, last and extreme points."""
    points = [(x_scale(timestamp), y_scale(value)) for timestamp, value in series]
    downsampled = []
    for _, group in groupby(points, lambda point: int(point[0] * _BUCKETS_PER_PERCENT)):
        bucket = list(group)
        y_values = [y for _, y in bucket]
        indices = {0, y_values.index(min(y_values)), y_values.index(max(y_values)), len(bucket) - 1}
        downsampled += [bucket[index] for index in sorted(indices)]
    return downsampled


def _build_percentage_ticks(y_scale: _LinearScale) -> list[AxisTick]:
    fractions = (y_scale.end + (y_scale.start - y_scale.end) * quarter / 4 for quarter in range(5))
    return [AxisTick(y_scale(fraction), f"{fraction:.0%}") for fraction in fractions]


def _build_time_ticks(
    x_scale: _LinearScale, span_seconds: float, *, is_live: bool = False
) -> list[AxisTick]:
    """Return ticks at round offsets from the axis's start, or with `is_live` from its end."""
    interval_seconds = _select_tick_interval(span_seconds)
    unit = next(unit for unit in TIME_UNITS if unit.size <= interval_seconds)
    ticks = []
    for offset_seconds in range(0, int(span_seconds) + 1, interval_seconds):
        text = f"{offset_seconds / unit.size:.0f} {unit.symbol}"
        if is_live:
            text = f"−{text}" if offset_seconds else "now"
            ticks.append(AxisTick(x_scale(x_scale.end - offset_seconds), text))
        else:
            ticks.append(AxisTick(x_scale(x_scale.start + offset_seconds), text))
    return ticks


def _select_tick_interval(span_seconds: float) -> int:
    """Return the shortest round interval, in seconds, that respects `_MAX_AXIS_INTERVALS`."""
    min_interval_seconds = span_seconds / _MAX_AXIS_INTERVALS
    for interval_seconds in _TICK_INTERVALS_SECONDS:
        if interval_seconds >= min_interval_seconds:
            return interval_seconds
    return math.ceil(min_interval_seconds / SECONDS_PER_DAY) * SECONDS_PER_DAY
