"""Finding a table's header and separator, and splitting the table into rows of cells."""

import csv
import io
import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice, pairwise
from typing import IO, NamedTuple

from opl.protocol.base_models import FrozenModel
from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import MAX_COLUMNS
from opl.trainers.data.encoding import create_encoding_error
from opl.trainers.data.limits import (
    MAX_COLUMN_NAME_LENGTH,
    MAX_EMPTY_LINES,
    MAX_LINE_LENGTH,
    MAX_TABLE_COLUMNS,
)
from opl.trainers.data.paths import SAMPLE_FORMATS, get_suffix
from opl.trainers.data.tables.numbers import estimate_number, is_date, is_missing, is_number
from opl.trainers.data.transforms import normalise_column_name

NO_ROWS_MESSAGE = "table holds no rows"

_JSON_LINES_SEPARATOR = ""
_SEPARATORS = "\t;|,"  # the comma is last because numbers and sentences contain it too
_HEADER_SEARCH_ROWS = 100  # enough to read past a title
_MAX_HEADER_CANDIDATES = 5
_MIN_REGULAR_ROW_FRACTION = 0.25
_MIN_SPACED_ROW_FRACTION = 0.8  # higher, because spaces occur in any text
_MIN_TEXT_TABLE_ROWS = 8
_MAX_COMPARED_ROWS = 20  # below a row that may be a header


class TableDialect(FrozenModel):
    """The syntax of a table. `separator` is empty for JSON Lines."""

    separator: str
    names: tuple[str, ...] = ()  # of the columns
    has_header: bool = True  # otherwise the names are `column 1`, `column 2` and so on


class TableHeader(NamedTuple):
    """The dialect of a table, and where its data starts."""

    dialect: TableDialect
    line_count: int  # before the first row of data


class RawTableRow(NamedTuple):
    """The cells of one row as text. An invalid row has an `error` and no cells."""

    line_number: int  # of its last line, from 1
    content: bytes  # all bytes since the previous row, so that the rows cover the file
    cells: list[str]
    error: str = ""


def iter_lines(stream: IO[bytes]) -> Iterator[str]:
    """Yield the UTF-8 lines of `stream` with their line endings, then close it."""
    with io.TextIOWrapper(stream, encoding="utf-8", newline="") as text_stream:
        try:
            while line := text_stream.readline(MAX_LINE_LENGTH + 1):
                if len(line) > MAX_LINE_LENGTH:
                    raise InvalidInputError(
                        f"table has a line of more than {MAX_LINE_LENGTH} characters"
                    )
                yield line
        except UnicodeDecodeError as error:
            raise create_encoding_error("table") from error


def iter_data_rows(
    lines: Iterable[str], dialect: TableDialect, line_offset: int = 0
) -> Iterator[RawTableRow]:
    """Yield the rows in `lines`, which follow `line_offset` lines of header.

    Each row has a cell for each column, or an error.
    """
    tracker = _LineTracker(lines, line_offset)
    if dialect.separator == _JSON_LINES_SEPARATOR:
        return _iter_json_rows(tracker, dialect.names)
    return _iter_delimited_rows(tracker, dialect)


class _LineTracker:
    """Supplies lines to a parser, and records those consumed since the last row."""

    def __init__(self, lines: Iterable[str], line_offset: int) -> None:
        self._lines = lines
        self._consumed_lines: list[str] = []
        self._line_number = line_offset

    def __iter__(self) -> Iterator[str]:
        for line in self._lines:
            self._consumed_lines.append(line)
            self._line_number += 1
            if len(self._consumed_lines) > MAX_EMPTY_LINES:
                raise InvalidInputError(
                    f"table has more than {MAX_EMPTY_LINES} consecutive empty lines"
                )
            # A power cut leaves NUL bytes in a log, and concatenated files contain BOMs.
            yield line.replace("\0", "").strip("\x1a\ufeff")

    def finish_row(self, cells: list[str], error: str = "") -> RawTableRow:
        content = "".join(self._consumed_lines).encode()
        self._consumed_lines.clear()
        return RawTableRow(self._line_number, content, cells, error)


def _iter_delimited_rows(tracker: _LineTracker, dialect: TableDialect) -> Iterator[RawTableRow]:
    """Yield the rows that are not empty. Without `dialect.names`, any width is valid."""
    reader = csv.reader(tracker, delimiter=dialect.separator, skipinitialspace=True, strict=True)
    names = dialect.names
    width = len(names)
    while True:
        try:
            for cells in reader:
                # A logger that restarts writes its header again.
                if not any(map(str.strip, cells)) or (names and _is_header(cells, names)):
                    continue
                if names and (len(cells) < width or any(map(str.strip, cells[width:]))):
                    yield tracker.finish_row([], f"row has {len(cells)} cells, expected {width}")
                else:
                    yield tracker.finish_row(cells)
            return
        except csv.Error as error:
            message = f"row has a misplaced quotation mark or an overlong cell ({error})"
            yield tracker.finish_row([], message)


def _is_header(cells: list[str], names: tuple[str, ...]) -> bool:
    return (
        normalise_column_name(cells[0]) == names[0]
        and tuple(map(normalise_column_name, cells))[: len(names)] == names
    )


def _iter_json_rows(tracker: _LineTracker, names: tuple[str, ...]) -> Iterator[RawTableRow]:
    for line in tracker:
        if line.strip():
            try:
                cells = _parse_json_cells(line)
            except InvalidInputError as error:
                yield tracker.finish_row([], str(error))
            else:
                yield tracker.finish_row([cells.get(name, "") for name in names])


def _parse_json_cells(line: str) -> dict[str, str]:
    try:
        value = json.loads(line, parse_float=str, parse_int=str, parse_constant=str)
        if not isinstance(value, dict):
            raise ValueError(f"got {line.strip()!r:.40}")
        cells = flatten_record(value)
        "".join((*cells, *cells.values())).encode()  # rejects lone surrogates, which JSON allows
    except (ValueError, RecursionError) as error:
        reason = error.msg if isinstance(error, json.JSONDecodeError) else error
        raise InvalidInputError(f"each line must be one whole JSON object: {reason}") from error
    return cells


def flatten_record(record: object, format_value: Callable[[object], str] = str) -> dict[str, str]:
    """Return an object's values as text. Nested values have names like `accel.x` or `levels.0`."""
    values = islice(_flatten_json(record, ""), MAX_TABLE_COLUMNS + 1)
    cells = {name: "" if value is None else format_value(value) for name, value in values}
    if len(cells) > MAX_TABLE_COLUMNS:
        raise InvalidInputError(
            f"row has more than {MAX_TABLE_COLUMNS} values; the limit is {MAX_COLUMNS} features"
        )
    return cells


def _flatten_json(value: object, name: str) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict | list):
        children = value.items() if isinstance(value, dict) else enumerate(value)
        for key, child in children:
            child_name = normalise_column_name(str(key))
            yield from _flatten_json(child, f"{name}.{child_name}" if name else child_name)
    else:
        yield name, value


def find_header(
    lines: list[str], is_json_lines: bool, expected_names: Collection[str]
) -> TableHeader:
    """Find the header in the first `lines` of a file, below any title.

    A row that holds one of `expected_names` is preferred.
    """
    if lines and "\0" in lines[0]:
        raise create_encoding_error("table")
    if is_json_lines:
        header = _find_json_header(lines)
    else:
        header = _find_delimited_header(lines, expected_names)
    names = header.dialect.names
    if len(names) > MAX_TABLE_COLUMNS:
        raise InvalidInputError(f"table has {len(names)} columns; the limit is {MAX_COLUMNS}")
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise InvalidInputError(
                f"line {header.line_count}: two columns are named {name[:40]!r}; rename one"
            )
        if len(name) > MAX_COLUMN_NAME_LENGTH:
            raise InvalidInputError(
                f"column name {name[:40]!r}… must have at most {MAX_COLUMN_NAME_LENGTH}"
                f" characters, got {len(name)}"
            )
    return header


def _find_json_header(lines: list[str]) -> TableHeader:
    cells_by_name: dict[str, str] = {}
    first_error = ""
    for line_number, line in enumerate(lines, 1):
        try:
            cells_by_name |= _parse_json_cells(line.lstrip("\ufeff"))
        except InvalidInputError as error:
            first_error = first_error or f"line {line_number}: {error}"
    if not cells_by_name:
        raise InvalidInputError(first_error or NO_ROWS_MESSAGE)
    dialect = TableDialect(separator=_JSON_LINES_SEPARATOR, names=tuple(cells_by_name))
    return TableHeader(dialect, line_count=0)


def _find_delimited_header(lines: list[str], expected_names: Collection[str]) -> TableHeader:
    separator = _detect_separator(lines)
    rows = [row for row in _split_first_rows(lines, separator) if row.cells]
    if not rows:
        raise InvalidInputError(NO_ROWS_MESSAGE)
    candidates = _find_full_rows(rows)
    named_rows = (
        row
        for row in candidates[:_MAX_HEADER_CANDIDATES]
        if any(normalise_column_name(cell) in expected_names for cell in row.cells)
        and not _is_data_row(row, rows, expected_names)
    )
    header_row = next(named_rows, candidates[0])
    cells = header_row.cells
    if _is_data_row(header_row, rows, expected_names):
        width = len(cells)
        first_index = next(
            index
            for index, row in enumerate(rows)
            if len(row.cells) == width and _is_data_row(row, rows, expected_names)
        )
        cells = _find_unaligned_header(rows, first_index)
        if not cells:
            return _create_default_header(rows[first_index:], separator)
        header_row = rows[first_index - 1]
    elif cells[0] == "#" and separator == " ":  # as numpy.savetxt writes it
        cells = cells[1:]
    names = [normalise_column_name(cell) for cell in cells]
    while len(names) > 1 and not names[-1]:
        names.pop()
    dialect = TableDialect(separator=separator, names=tuple(names))
    return TableHeader(dialect, header_row.line_number)


def _find_unaligned_header(rows: list[RawTableRow], first_index: int) -> list[str]:
    """Return the header above the first data row if it omits the row names, as R's does."""
    if first_index:
        cells = rows[first_index - 1].cells
        row_names = [row.cells[0] for row in rows[first_index:]]
        has_width = len(cells) == len(rows[first_index].cells) - 1 and all(map(str.strip, cells))
        if has_width and len(cells) > 1 and len(set(row_names)) == len(row_names):
            return ["", *cells]
    return []


def _create_default_header(data_rows: list[RawTableRow], separator: str) -> TableHeader:
    width = len(data_rows[0].cells)
    while width > 1 and not any("".join(row.cells[width - 1 :]).strip() for row in data_rows):
        width -= 1
    names = tuple(f"column {number}" for number in range(1, width + 1))
    line_count = data_rows[0].line_number - len(data_rows[0].content.splitlines())
    return TableHeader(TableDialect(separator=separator, names=names, has_header=False), line_count)


def _is_data_row(
    row: RawTableRow, rows: list[RawTableRow], expected_names: Collection[str]
) -> bool:
    """Return whether `row` resembles the `rows` below it, and so cannot be their header."""
    if _is_file_name(row.cells[0]):
        return True
    lower_rows = [
        other.cells
        for other in rows
        if other.line_number > row.line_number
        and len(other.cells) == len(row.cells)
        and other.cells != row.cells
    ]
    numbers = []
    single_words = []
    has_repeated_word = has_name_above_values = False
    for column, cell in enumerate(row.cells):
        if _is_value(cell):
            numbers.append(estimate_number(cell))
        elif not is_missing(cell):
            lower_cells = [cells[column] for cells in lower_rows if not is_missing(cells[column])]
            compared_cells = lower_cells[:_MAX_COMPARED_ROWS]
            if 2 * sum(map(_is_value, compared_cells)) > len(compared_cells):
                has_name_above_values = True
            elif cell in lower_cells:
                has_repeated_word = True
            else:
                single_words.append(normalise_column_name(cell))
    if has_name_above_values:  # unless it is one faulty value among others
        return has_repeated_word and bool(numbers)
    if not set(single_words).isdisjoint(expected_names) and not has_repeated_word:
        return False
    if not numbers:
        return has_repeated_word and len(row.cells) > 1
    # Columns may be named by their index or by a wavelength.
    steps = {second - first for first, second in pairwise(numbers)}
    if has_repeated_word or len(numbers) < 2 or not all(step > 0 for step in steps):
        return True
    is_numbered = len(steps) == 1 and (numbers[0] == 0 or len(numbers) > 4)
    return not (is_numbered or (single_words and len(numbers) > 4))


def _is_file_name(cell: str) -> bool:
    return get_suffix(cell.strip()) in SAMPLE_FORMATS


def _is_value(cell: str) -> bool:
    """Return whether `cell` is a number or a date, and not a name such as `No` or `On`."""
    return cell.lstrip("+-.,($€£¥− ")[:1].isdigit() and (is_number(cell) or is_date(cell))


def _split_first_rows(lines: list[str], separator: str) -> list[RawTableRow]:
    rows = iter_data_rows(lines, TableDialect(separator=separator))
    return list(islice(rows, _HEADER_SEARCH_ROWS))


def _detect_separator(lines: list[str]) -> str:
    regularities = {
        separator: _compute_regularity(_split_first_rows(lines, separator))
        for separator in _SEPARATORS
    }
    separator = max(regularities, key=regularities.__getitem__)
    if regularities[separator] >= _MIN_REGULAR_ROW_FRACTION:
        return separator
    return " " if _is_separated_by_spaces(lines) else ","


def _is_separated_by_spaces(lines: list[str]) -> bool:
    rows = _split_first_rows(lines, " ")
    value_rows = [
        row
        for row in rows[1:]
        if 2 * sum(map(_is_value, row.cells)) >= len(row.cells) or _is_file_name(row.cells[0])
    ]
    is_regular = _compute_regularity(value_rows) * len(value_rows) >= _MIN_SPACED_ROW_FRACTION * (
        len(rows) - 1
    )
    return bool(value_rows) and is_regular and any(len(row.cells) > 1 for row in rows[:1])


def _compute_regularity(rows: list[RawTableRow]) -> float:
    """Return the fraction of `rows` that have the most common width above one cell."""
    width_counts = Counter(len(row.cells) for row in rows if any(row.cells[1:]))
    return max(width_counts.values(), default=0) / max(len(rows), 1)


def _find_full_rows(rows: list[RawTableRow]) -> list[RawTableRow]:
    """Return those of `rows` that have at least the median number of filled cells."""
    filled_counts = [sum(1 for cell in row.cells if cell.strip()) for row in rows]
    median_count = sorted(filled_counts)[len(rows) // 2]
    full_rows = []
    for row, filled_count in zip(rows, filled_counts, strict=True):
        if filled_count > 1 and not row.cells[0].strip():
            filled_count += 1  # pandas leaves the name of the first column empty
        if filled_count >= median_count:
            full_rows.append(row)
    return full_rows


def looks_like_numeric_table(lines: list[str]) -> bool:
    """Return whether `lines`, the first of a text file, are rows of mostly numbers."""
    rows = _split_first_rows(lines, _detect_separator(lines))[-_MAX_COMPARED_ROWS:]
    widths = [
        len(row.cells) for row in rows if 2 * sum(map(_is_value, row.cells)) >= len(row.cells)
    ]
    return max(Counter(filter(None, widths)).values(), default=0) >= max(
        _MIN_TEXT_TABLE_ROWS, _MIN_SPACED_ROW_FRACTION * len(rows)
    )
