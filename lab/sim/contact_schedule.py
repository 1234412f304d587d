"""Contacts of nodes that move about a square, looked at once a second."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from itertools import chain, islice
from math import isfinite
from pathlib import Path

import numpy as np

from opl.lab.scenario import MAX_DURATION_SECONDS, SimulationSettings
from opl.protocol.errors import OplError
from opl.protocol.schema import normalise_label
from opl.trainers.core.model import Array
from opl.trainers.data.tables.numbers import detect_decimal_marks, parse_number_candidates
from opl.trainers.data.tables.parser import find_header, iter_data_rows, iter_lines

# When which two nodes are in range of each other.


# Times are seconds. Nodes are numbered from 0, in the scenario's order.
CONTACT_DTYPE = np.dtype([("start", "f8"), ("end", "f8"), ("a", "i4"), ("b", "i4")])
MAX_CONTACTS = 2_000_000


def merge_contacts(start: Array, end: Array, a: Array, b: Array) -> Array:
    """In order of their starts. Those of one pair that touch or overlap become one."""
    contacts = np.empty(len(start), CONTACT_DTYPE)
    contacts["start"], contacts["end"] = start, end
    contacts["a"], contacts["b"] = np.minimum(a, b), np.maximum(a, b)
    lasting = contacts[contacts["end"] > contacts["start"]]
    joined = np.fromiter(_joined(np.sort(lasting, order=["a", "b", "start"])), CONTACT_DTYPE)
    return np.sort(joined, order=["start", "a", "b"])


def create_permanent_contacts(node_count: int) -> Array:
    a, b = np.triu_indices(node_count, 1)
    return merge_contacts(np.zeros(len(a)), np.full(len(a), np.inf), a, b)


def _joined(contacts: Array) -> Iterator[tuple[float, float, int, int]]:
    last = None
    for start, end, a, b in (contact.item() for contact in contacts):
        if last and last[2:] == (a, b) and start <= last[1]:
            start, end = last[0], max(end, last[1])
        elif last:
            yield last
        last = start, end, a, b
    if last:
        yield last


# Contacts from a user's table, with the columns start, end, a and b.


_COLUMNS = ("start", "end", "a", "b")
_HEAD_LINES = 200
_DATE = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:")

_Row = tuple[int, str, str, int, int]  # its line, its times as written, and its nodes


def read_contact_trace(path: Path, node_names: Sequence[str]) -> Array:
    """A node is given by its name, or by its place in the scenario. The first start becomes 0."""
    try:
        return _contacts(*_rows(path, _node_finder(node_names)))
    except OplError as error:
        raise OplError(f"{path}: {error}") from None


def _rows(path: Path, node: Callable[[str, int], int]) -> tuple[list[_Row], str]:
    """And the separator."""
    lines = iter_lines(path.open("rb"))
    head = list(islice(lines, _HEAD_LINES))
    dialect, skipped = find_header(head, is_json_lines=False, expected_names=_COLUMNS)
    if missing := [name for name in _COLUMNS if name not in dialect.names]:
        raise OplError(f"it has no column {missing[0]}; a trace needs {', '.join(_COLUMNS)}")
    columns = [dialect.names.index(name) for name in _COLUMNS]
    rows: list[_Row] = []
    for row in iter_data_rows(chain(head[skipped:], lines), dialect, skipped):
        if row.error:
            raise OplError(f"line {row.line_number} {row.error}")
        if len(rows) == MAX_CONTACTS:
            raise OplError(f"it has more than {MAX_CONTACTS} contacts")
        start, end, a, b = (row.cells[column].strip() for column in columns)
        rows.append(
            (row.line_number, start, end, node(a, row.line_number), node(b, row.line_number))
        )
    if not rows:
        raise OplError("it has no contacts")
    return rows, dialect.separator


def _contacts(rows: list[_Row], separator: str) -> Array:
    marks = detect_decimal_marks(cell for row in rows for cell in row[1:3])
    if not marks and separator == ",":
        marks = {"."}
    mark = marks.pop() if len(marks) == 1 else ""
    times = np.array([[_seconds(cell, mark, row[0]) for cell in row[1:3]] for row in rows])
    times -= times[:, 0].min()
    lines, a, b = np.array([(row[0], *row[3:]) for row in rows]).T
    for wrong, problem in (
        (times[:, 1] < times[:, 0], "the contact ends before it starts"),
        (a == b, "a node meets itself"),
        (
            times[:, 1] > MAX_DURATION_SECONDS,
            "it is over a year after the first start; give seconds",
        ),
    ):
        if wrong.any():
            raise OplError(f"line {lines[wrong.argmax()]}: {problem}")
    return merge_contacts(times[:, 0], times[:, 1], a, b)


def _seconds(cell: str, mark: str, line: int) -> float:
    if _DATE.match(cell):
        with suppress(ValueError):
            moment = datetime.fromisoformat(cell.replace("Z", "+00:00"))
            return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
    spellings = parse_number_candidates(cell) if any(map(str.isdigit, cell)) else {}
    values = [spellings[mark]] if mark in spellings else sorted(set(spellings.values()))
    if len(values) == 1 and isfinite(values[0]):
        return values[0]
    if len(values) > 1:
        problem = f"could be {values[0]:g} or {values[1]:g}; save the file with commas between"
        raise OplError(f"line {line}: {cell!r} {problem} its cells and a decimal point")
    raise OplError(
        f"line {line}: {cell[:40]!r} is neither seconds nor a time such as 2025-01-31 14:05:00"
    )


def _node_finder(names: Sequence[str]) -> Callable[[str, int], int]:
    named = {normalise_label(name): number for number, name in enumerate(names)}
    if len(named) < len(names):
        raise OplError("two nodes of the scenario have the same name, so a trace cannot tell them")
    known = {str(number + 1): number for number in range(len(names))} | named

    def find(cell: str, line: int) -> int:
        with suppress(KeyError, ValueError):
            return known[normalise_label(cell)]
        raise OplError(
            f"line {line}: the scenario has no node {cell[:40]!r};"
            f" write a name such as {names[0]}, or a number from 1 to {len(names)}"
        )

    return find


MAX_NODE_SECONDS = 200_000_000  # a thousand nodes for two days
_POSITIONS_AT_ONCE = 1 << 18
_MOST_PAIRS = 20 * _POSITIONS_AT_ONCE  # forty nodes in range of each, on average
_LEGS_AT_ONCE = 64
_SPEEDS = (0.5, 1.5)  # times the mean. With speeds near 0, a fleet would slow down for ever.
_LEVY_EXPONENT = 1.5  # the share of legs longer than l falls as l to this power
_SHORTEST_LEG = 0.02  # of the side
_CROWDED = "the nodes meet too often; raise sim.side, or lower sim.range or sim.duration"

# Places are complex numbers. A walk gives the ends of its next legs, from where it stands.
MobilityModel = Callable[[complex, float, np.random.Generator], Array]


def generate_mobility_contacts(settings: SimulationSettings, node_count: int, seed: int) -> Array:
    if node_count * settings.duration > MAX_NODE_SECONDS:
        raise OplError(
            f"sim.duration can be at most {MAX_NODE_SECONDS // node_count} for {node_count} nodes"
        )
    walk = _waypoints if settings.contacts == "waypoint" else _levy_flights
    stride = max(1, _POSITIONS_AT_ONCE // node_count)
    tracks = [
        _track(settings, walk, np.random.default_rng([seed, n]), stride) for n in range(node_count)
    ]
    found, count = [], 0
    for first, places in zip(
        range(0, settings.duration, stride), zip(*tracks, strict=True), strict=True
    ):
        second, a, b = _in_range(np.stack(places, axis=1), settings.range)
        found.append(_runs(first + second, a, b))
        if (count := count + found[-1].shape[1]) > MAX_CONTACTS:
            raise OplError(_CROWDED)
    return merge_contacts(*np.concatenate(found, axis=1))


def _waypoints(_: complex, side: float, rng: np.random.Generator) -> Array:
    return side * (rng.random(_LEGS_AT_ONCE) + 1j * rng.random(_LEGS_AT_ONCE))


def _levy_flights(start: complex, side: float, rng: np.random.Generator) -> Array:
    lengths = side * np.minimum(_SHORTEST_LEG * (1 + rng.pareto(_LEVY_EXPONENT, _LEGS_AT_ONCE)), 1)
    ends: Array = start + np.cumsum(lengths * np.exp(2j * np.pi * rng.random(_LEGS_AT_ONCE)))
    return ends


def _track(
    plan: SimulationSettings, walk: MobilityModel, rng: np.random.Generator, stride: int
) -> Iterator[Array]:
    """One node's place at each second, `stride` seconds at a time."""
    times, places = np.zeros(1), _waypoints(0, plan.side, rng)[:1]
    for first in range(0, plan.duration, stride):
        seconds = np.arange(first, min(first + stride, plan.duration))
        passed = max(0, int(np.searchsorted(times, first)) - 1)
        all_times, all_places = [times[passed:]], [places[passed:]]
        while all_times[-1][-1] < seconds[-1]:
            ends = walk(all_places[-1][-1], plan.side, rng)
            lengths = np.abs(np.diff(ends, prepend=all_places[-1][-1]))
            moving = np.maximum(1, lengths / (plan.speed * rng.uniform(*_SPEEDS, len(ends))))
            spans = np.stack([moving, rng.uniform(0, plan.pause, len(ends))], axis=1)
            all_times.append(all_times[-1][-1] + spans.cumsum())
            all_places.append(ends.repeat(2))
        times, places = np.concatenate(all_times), np.concatenate(all_places)
        # Folding the plane onto the square makes a flight bounce off its walls.
        folded = np.abs(np.interp(seconds, times, places).view(float) % (2 * plan.side) - plan.side)
        yield (plan.side - folded).view(complex)


def _in_range(places: Array, reach: float) -> Array:
    """Rows of second, node and later node, from places by second and node."""
    order = np.argsort(places.real, axis=1)
    places = np.take_along_axis(places, order, axis=1)
    found, count = [np.zeros((3, 0), int)], 0
    for step in range(1, places.shape[1]):
        offsets = places[:, step:] - places[:, :-step]
        if offsets.real.min() > reach:
            break
        second, rank = np.nonzero(np.abs(offsets) <= reach)
        if (count := count + len(second)) > _MOST_PAIRS:
            raise OplError(_CROWDED)
        pair = np.sort([order[second, rank], order[second, rank + step]], axis=0)
        found.append(np.vstack([second, pair]))
    return np.concatenate(found, axis=1)


def _runs(second: Array, a: Array, b: Array) -> Array:
    """Rows of start, end and the two nodes, for each pair's seconds in a row."""
    order = np.lexsort((second, b, a))
    second, a, b = second[order], a[order], b[order]
    first = np.ones(len(second), bool)
    first[1:] = (np.diff(second) != 1) | (np.diff(a) != 0) | (np.diff(b) != 0)
    return np.stack([second[first], second[np.roll(first, -1)] + 1, a[first], b[first]])
