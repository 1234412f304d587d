"""Inferring what each column of a table holds, from its name and its first rows."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby, pairwise

import numpy as np

from opl.trainers.core.model import Array
from opl.trainers.data.categories import normalise_category
from opl.trainers.data.split_names import get_split
from opl.trainers.data.tables.clocks import is_clock, split_name_words
from opl.trainers.data.tables.layout import ColumnType
from opl.trainers.data.tables.numbers import estimate_number, is_date, is_missing, is_number
from opl.trainers.data.tables.preview import TablePreview

_TEXT_NAMES = {"text", "message", "sentence", "body", "content", "review", "title", "description"}
_TIME_UNIT = r"( ?(s|ms|us|ns|sec|secs|seconds|utc|unix|iso|local))?"
_TIME_NAME_PATTERN = re.compile(
    rf"((date ?)?time|date|.*time ?stamp|unix ?time|ts|millis|micros){_TIME_UNIT}|.* at"
)
_GROUP_NAME_PATTERN = re.compile(
    r"(subject|user|participant|person|patient|speaker|session|recording|trial|experiment"
    r"|device|sequence|series|segment|file|split|fold) ?(id|name|no|nr|number|index)?"
)
_ID_NAME_PATTERN = re.compile(
    r"|(.* )?(id|uuid|guid)|id .*|index|idx|row( ?(no|number))?|no|nr|unnamed \d+"
)
# These names mark a time or an ID only if the column's values increase.
_WEAK_TIME_NAME_PATTERN = re.compile(
    rf"(t|(time ?)?step|frame|tick|sample|epoch|elapsed.*|seconds){_TIME_UNIT}"
)
_WEAK_ID_NAME_PATTERN = re.compile(r".*(id|no|nr|number)")
_SPLIT_NAME_PATTERN = re.compile(r"(data ?)?(split|set|subset|partition|usage)( name)?")
_REMARK_NAME_PATTERN = re.compile(r"(.* )?(unit|note|comment|remark|annotation|path|url)s?")
_CALENDAR_NAMES = {"year", "month", "day", "hour", "minute", "second", "millisecond"}
_LABEL_WORD_PATTERN = re.compile(r"label|class|target|activity|gesture|species|category|name")

# The number of rows from which column types are inferred.
_MIN_INFERENCE_ROWS = 8
_MAX_INFERENCE_ROWS = 200
_MAX_INFERENCE_CELLS = 4000  # so that wide tables take no longer than narrow ones
_MAX_MIXED_CATEGORIES = 12  # in a column of numbers and words, such as 1, 2 and 3+
_MAX_SCARCE_CATEGORIES = 100  # with more, a category must occur twice on average


def get_inference_row_count(preview: TablePreview) -> int:
    row_count = max(_MAX_INFERENCE_CELLS // len(preview.dialect.names), _MIN_INFERENCE_ROWS)
    return min(row_count, _MAX_INFERENCE_ROWS)


def infer_column_types(preview: TablePreview) -> list[ColumnType]:
    """Return the type of each column, as if none held the labels."""
    row_count = get_inference_row_count(preview)
    types = []
    for column, name in enumerate(preview.dialect.names):
        cells = preview.get_cells(column)
        column_type = _infer_column_type(name, cells[:row_count])
        if column_type is ColumnType.EMPTY:
            column_type = _infer_column_type(name, cells[::-1][:row_count])
        if column_type in (ColumnType.CATEGORY, ColumnType.GROUP) and _names_splits(name, cells):
            column_type = ColumnType.SPLIT
        elif column_type is ColumnType.CATEGORY:
            column_type = _refine_category_type(name, cells)
        types.append(column_type)
    _mark_clocks(types, preview)
    _mark_proper_names(types, preview.dialect.names)
    if not preview.dialect.has_header:
        _mark_leading_groups(types, preview)
    return types


def _infer_column_type(name: str, cells: Sequence[str]) -> ColumnType:
    words = split_name_words(name)
    cells = [cell.strip() for cell in cells if not is_missing(cell)]
    if _GROUP_NAME_PATTERN.fullmatch(words):
        # The subject of an email is text.
        return ColumnType.TEXT if _are_sentences(cells) else ColumnType.GROUP
    if _ID_NAME_PATTERN.fullmatch(words):
        return ColumnType.ID
    if _TIME_NAME_PATTERN.fullmatch(words):
        return ColumnType.TIME
    if not cells:
        return ColumnType.EMPTY
    other_cells = [cell for cell in cells if not is_number(cell)]
    if 2 * len(other_cells) < len(cells):
        if _WEAK_TIME_NAME_PATTERN.fullmatch(words) and _are_increasing(cells):
            return ColumnType.TIME
        if _WEAK_ID_NAME_PATTERN.fullmatch(words) and _are_increasing(cells):
            return ColumnType.ID
        repeat_count = max(Counter(other_cells).values(), default=0)
        is_mixed = repeat_count >= max(3, len(cells) / 20)
        is_category = is_mixed and len(set(cells)) <= min(_MAX_MIXED_CATEGORIES, len(cells) / 3)
        return ColumnType.CATEGORY if is_category else ColumnType.NUMBER
    if name in _TEXT_NAMES and (len(cells) < 20 or len(set(cells)) > len(cells) / 10):
        return ColumnType.TEXT
    if _is_majority([is_date(cell) for cell in cells]):
        return ColumnType.TIME
    return ColumnType.TEXT if _are_sentences(cells) else ColumnType.CATEGORY


def _is_majority(flags: list[bool]) -> bool:
    return sum(flags) > len(flags) / 2


def _are_sentences(cells: list[str]) -> bool:
    # Chinese, Japanese and Thai are written without spaces.
    is_sentence = [
        cell.count(" ") >= 2 or (len(cell) > 10 and not cell.isascii()) for cell in cells
    ]
    return _is_majority(is_sentence) and len(set(cells)) > len(cells) / 2


def _are_increasing(cells: list[str]) -> bool:
    is_increase = np.diff(parse_values(cells)) > 0
    return len(is_increase) > 2 and bool(is_increase.mean() > 0.9)


def parse_values(cells: Sequence[str]) -> Array:
    """Return the numbers among `cells`, for inference."""
    values = np.fromiter(map(estimate_number, cells), np.float64)
    return values[np.abs(values) < 1e30]


def has_split_column(preview: TablePreview) -> bool:
    return ColumnType.SPLIT in infer_column_types(preview)


def _names_splits(name: str, cells: Sequence[str]) -> bool:
    values = {cell for cell in set(cells) if not is_missing(cell)}
    splits = set(map(get_split, values)) if len(values) < 10 else {None}
    has_split_name = bool(_SPLIT_NAME_PATTERN.fullmatch(split_name_words(name)))
    return None not in splits and len(splits) > (0 if has_split_name else 1)


def _refine_category_type(name: str, cells: Sequence[str]) -> ColumnType:
    if _REMARK_NAME_PATTERN.fullmatch(split_name_words(name)):
        return ColumnType.REMARK
    counts = Counter(cell for cell in cells if not is_missing(cell))
    max_fraction = 0.5 if len(counts) > _MAX_SCARCE_CATEGORIES else 0.8
    is_unique = len(counts) > max(_MIN_INFERENCE_ROWS, max_fraction * counts.total())
    return ColumnType.UNIQUE if is_unique else ColumnType.CATEGORY


def _mark_clocks(types: list[ColumnType], preview: TablePreview) -> None:
    is_time_ordered = any(
        column_type is ColumnType.TIME and _is_sorted(preview.get_cells(column))
        for column, column_type in enumerate(types)
    )
    names = preview.dialect.names
    # Most parts of a date hardly change within a table, so that only their names identify them.
    has_calendar = {"year", "month", "day"} <= set(names) or {"hour", "minute"} <= set(names)
    for column, name in enumerate(names):
        if types[column] is ColumnType.NUMBER:
            cells = preview.get_cells(column)
            if (has_calendar and name in _CALENDAR_NAMES) or (
                _may_be_clock(cells) and is_clock(name, parse_values(cells), is_time_ordered)
            ):
                types[column] = ColumnType.CLOCK


def _mark_proper_names(types: list[ColumnType], names: tuple[str, ...]) -> None:
    """Among several features, a column of names or addresses identifies rows, and is no text."""
    if types.count(ColumnType.NUMBER) + types.count(ColumnType.CATEGORY) > 3:
        for column, name in enumerate(names):
            if types[column] is ColumnType.TEXT and name.endswith(("name", "address")):
                types[column] = ColumnType.UNIQUE


def _is_sorted(cells: Sequence[str]) -> bool:
    keys = [(len(cell), cell) for cell in cells[:_MAX_INFERENCE_ROWS]]
    is_increase = [first < second for first, second in pairwise(keys) if first != second]
    return _are_increasing(list(cells[:_MAX_INFERENCE_ROWS])) or (
        bool(is_increase) and sum(is_increase) > 0.9 * len(is_increase)
    )


def _may_be_clock(cells: Sequence[str]) -> bool:
    """Rule out most measurements from a few rows, which keeps wide tables fast."""
    values = parse_values(cells[:16])
    steps = np.diff(values)
    return bool(min((steps > 0).sum(), (steps < 0).sum()) <= 2 or values.min() > 1e12)


def _mark_leading_groups(types: list[ColumnType], preview: TablePreview) -> None:
    """In a log without names, an integer before the clock that seldom changes is the subject."""
    clock = next(
        (index for index, kind in enumerate(types) if kind in (ColumnType.CLOCK, ColumnType.TIME)),
        0,
    )
    for column in range(min(clock, 3)):
        cells = preview.get_cells(column)
        if cells[0].strip().isdigit() and count_runs(cells) <= len(cells) / 20:
            types[column] = ColumnType.GROUP


def count_runs(cells: Sequence[str]) -> int:
    """Return the number of runs of equal values in `cells`."""
    return sum(1 for _ in groupby(cells))


def repeats_label(name: str, cells: Sequence[str], labels: Sequence[str]) -> bool:
    """Return whether the column `name` only spells `labels` again, so that using it is a leak."""
    pairs = set(zip(cells, labels, strict=True))
    if all(normalise_category(cell) == normalise_category(label) for cell, label in pairs):
        return True
    is_one_to_one = len(pairs) == len(set(cells)) == len(set(labels))
    return is_one_to_one and bool(_LABEL_WORD_PATTERN.search(name))
