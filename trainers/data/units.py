"""Finding columns that a peer measures in another unit, from the two nodes' coarse schemas.

A different range alone shows nothing, since one machine may run while another idles. A unit is
reported only if gravity or absolute zero implies it, or if the ranges differ by a known conversion
while the nodes otherwise observe the same conditions.
"""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from opl.protocol.schema import DataSchema

_GRAVITY_BY_UNIT = {"g": 1.0, "m/s²": 9.81, "mg": 1000.0}
_GRAVITY_TOLERANCE = 0.2
_AXIS_COUNT = 3
_ROUNDING_FACTOR = 4  # two spreads of equal data differ by at most this
_TEMPERATURE_TOLERANCE = 5.0  # in degrees Celsius, between two places in the same condition
_KELVIN_OFFSET = 273.15
_MAX_LISTED_COLUMNS = 6

_ACCELERATION_PATTERN = re.compile(r"acc(?!ur|um|ount|ess)|gravity|^a?_?[xyz](_axis)?$")
_ANGLE_PATTERN = re.compile(r"gyr|ang(le|ular)|rotation|roll$|pitch|yaw|heading|^[gw]_?[xyz]$")
_TEMPERATURE_PATTERN = re.compile(r"(?<!at)temp(?!o|l)")


class _Range(NamedTuple):
    """The mean is within `spread` of `centre`, and the deviation within a factor 2 of `spread`."""

    centre: float
    spread: float

    def convert_unit(self, factor: float, offset: float = 0.0) -> "_Range":
        return _Range(self.centre * factor + offset, self.spread * factor)

    def overlaps_range(self, other: "_Range", tolerance: float = 0.0) -> bool:
        return abs(self.centre - other.centre) <= self.spread + other.spread + tolerance


@dataclass(frozen=True)
class _Column:
    """A column that both nodes have. An array's column has no `name`."""

    name: str
    index: int
    local: _Range
    peer: _Range

    @property
    def log_spread_ratio(self) -> float:
        return math.log(self.peer.spread) - math.log(self.local.spread)

    def convert_local_unit(self, factor: float) -> "_Column":
        return replace(self, local=self.local.convert_unit(factor))


def describe_unit_mismatches(
    local: DataSchema, peer: DataSchema, local_labels: Collection[str], peer_labels: Collection[str]
) -> list[str]:
    """Return a sentence about the peer for each group of columns that has another unit there."""
    columns = _pair_columns(local, peer)
    has_same_labels = len(local_labels) > 1 and set(local_labels) == set(peer_labels)
    accelerations, angles, temperatures = (
        [column for column in columns if pattern.search(column.name)]
        for pattern in (_ACCELERATION_PATTERN, _ANGLE_PATTERN, _TEMPERATURE_PATTERN)
    )
    findings: list[tuple[Sequence[_Column], tuple[str, str] | None]] = []

    is_motion_array = local.kind == "series" and not (local.columns or peer.columns)
    units = _find_gravity_units(columns if is_motion_array else accelerations)
    if units and is_motion_array:
        findings.append(([column for column in columns if column.peer.centre], units))
    else:
        if not units and (has_same_labels or _have_equal_ranges(angles)):
            units = _match_conversion(accelerations, ("g", "m/s²"), _GRAVITY_BY_UNIT["m/s²"])
        findings.append((accelerations, units))
    if units:
        factor = _GRAVITY_BY_UNIT[units[1]] / _GRAVITY_BY_UNIT[units[0]]
        accelerations = [column.convert_local_unit(factor) for column in accelerations]
    if has_same_labels or _have_equal_ranges(accelerations):
        findings.append((angles, _match_conversion(angles, ("radians", "degrees"), 180 / math.pi)))

    other_columns = [column for column in columns if not _TEMPERATURE_PATTERN.search(column.name)]
    is_comparable = has_same_labels or _have_equal_ranges(other_columns)
    findings += [
        ([column], _find_temperature_units(column, is_comparable)) for column in temperatures
    ]

    sentences = [
        f"{_format_columns(group)} in {found[1]} there, and in {found[0]} here"
        for group, found in findings
        if group and found
    ]
    if has_same_labels and not sentences:
        sentences += _describe_unknown_unit(columns)
    return sentences


def _pair_columns(local: DataSchema, peer: DataSchema) -> list[_Column]:
    local_ranges, peer_ranges = _get_ranges(local), _get_ranges(peer)
    if local.columns and peer.columns:
        ranges_by_name = dict(zip(peer.columns, peer_ranges, strict=False))
        paired_ranges = [ranges_by_name.get(name) for name in local.columns]
    elif len(local_ranges) == len(peer_ranges):
        paired_ranges = peer_ranges
    else:
        return []
    names = local.columns or peer.columns or ("",) * len(local_ranges)
    return [
        _Column(name, index, local_range, peer_range)
        for index, (name, local_range, peer_range) in enumerate(
            zip(names, local_ranges, paired_ranges, strict=False)
        )
        if local_range and peer_range and local.kind == peer.kind
    ]


def _get_ranges(schema: DataSchema) -> list[_Range | None]:
    """A peer's schema may have any values, so those that no float32 column has are None."""
    return [
        _Range(centre, spread) if abs(centre) < 1e40 and 1e-50 < spread < 1e40 else None
        for centre, spread in zip(schema.centre, schema.spread, strict=False)
    ]


def _have_equal_ranges(columns: Sequence[_Column]) -> bool:
    """Return whether there are `columns`, and they show that the conditions are similar."""
    return bool(columns) and _matches_factor(columns, 1.0)


def _matches_factor(columns: Sequence[_Column], factor: float) -> bool:
    """Return whether the local ranges, times `factor`, equal the peer's up to their rounding."""
    converted = [column.convert_local_unit(factor) for column in columns]
    errors = [column.log_spread_ratio / math.log(_ROUNDING_FACTOR) for column in converted]
    return (
        all(column.local.overlaps_range(column.peer) for column in converted)
        and max(map(abs, errors)) <= 1.5
        and abs(sum(errors)) <= 0.5 * len(errors) + 1e-9
    )


def _match_conversion(
    columns: Sequence[_Column], units: tuple[str, str], factor: float
) -> tuple[str, str] | None:
    """Return the local and the peer's unit. A value in `units[1]` is `factor` times larger."""
    if columns and _matches_factor(columns, factor):
        return units
    if columns and _matches_factor(columns, 1 / factor):
        return units[1], units[0]
    return None


def _find_gravity_units(columns: Sequence[_Column]) -> tuple[str, str] | None:
    """Return the local and the peer's unit, if no one unit explains gravity on both nodes."""

    def list_possible_units(ranges: list[_Range]) -> list[str]:
        min_offset = max(abs(centre) - spread for centre, spread in ranges)
        max_magnitude = math.hypot(*(abs(centre) + 2 * spread for centre, spread in ranges))
        return [
            unit
            for unit, gravity in _GRAVITY_BY_UNIT.items()
            if min_offset <= (1 + _GRAVITY_TOLERANCE) * gravity
            and max_magnitude >= (1 - _GRAVITY_TOLERANCE) * gravity
        ]

    if len(columns) < _AXIS_COUNT and not any("acc" in column.name for column in columns):
        return None
    local_units = list_possible_units([column.local for column in columns])
    peer_units = list_possible_units([column.peer for column in columns])
    if local_units and peer_units and set(local_units).isdisjoint(peer_units):
        return local_units[0], peer_units[0]
    return None


def _find_temperature_units(column: _Column, is_comparable: bool) -> tuple[str, str] | None:
    """Fahrenheit needs `is_comparable`, since a hot machine in Celsius has similar values."""
    low, high = sorted((column.local, column.peer))
    if low.overlaps_range(high, _TEMPERATURE_TOLERANCE):
        return None
    conversions = [("Celsius", "Kelvin", 1.0, _KELVIN_OFFSET)]
    if is_comparable:
        conversions.append(("Celsius", "Fahrenheit", 1.8, 32.0))
        conversions.append(("Fahrenheit", "Kelvin", 1 / 1.8, _KELVIN_OFFSET - 32 / 1.8))
    for low_unit, high_unit, factor, offset in conversions:
        converted = low.convert_unit(factor, offset)
        has_similar_spread = abs(math.log(converted.spread / high.spread, _ROUNDING_FACTOR)) <= 1.5
        if has_similar_spread and converted.overlaps_range(high, _TEMPERATURE_TOLERANCE * factor):
            return (low_unit, high_unit) if low is column.local else (high_unit, low_unit)
    return None


def _describe_unknown_unit(columns: Sequence[_Column]) -> list[str]:
    """Report a single column whose scale differs by a unit prefix, while the others agree."""
    if len(columns) < _AXIS_COUNT:
        return []
    *others, outlier = sorted(columns, key=lambda column: abs(column.log_spread_ratio))
    factor = 1000.0 if outlier.log_spread_ratio > 0 else 0.001
    if not (_have_equal_ranges(others) and _matches_factor([outlier], factor)):
        return []
    return [f"{_format_columns([outlier])} about {factor:g} times as large there, in another unit"]


def _format_columns(columns: Sequence[_Column]) -> str:
    """Return the subject and the verb of a sentence about `columns`."""
    names = [repr(column.name) if column.name else str(column.index + 1) for column in columns]
    if len(names) == 1:
        return f"column {names[0]} seems to be"
    rest = f" and {len(names) - _MAX_LISTED_COLUMNS} more" * (len(names) > _MAX_LISTED_COLUMNS)
    return f"columns {', '.join(names[:_MAX_LISTED_COLUMNS])}{rest} seem to be"
