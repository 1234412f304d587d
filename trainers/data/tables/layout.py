"""The layout of a table: which columns hold the features, the label and the recording."""

from enum import Enum
from functools import cached_property, lru_cache
from typing import Literal, TypeAlias

from opl.protocol.base_models import FrozenModel
from opl.protocol.errors import InvalidInputError
from opl.protocol.schema import DataKind
from opl.trainers.data.categories import CODE_LENGTH, encode_category, get_code_names
from opl.trainers.data.inventory import DatasetSplit
from opl.trainers.data.limits import MAX_WINDOW_VALUES
from opl.trainers.data.paths import validate_label
from opl.trainers.data.split_names import get_split
from opl.trainers.data.tables.numbers import is_missing, parse_number
from opl.trainers.data.tables.parser import RawTableRow, TableDialect
from opl.trainers.data.transforms import normalise_text

RowValue: TypeAlias = list[float] | str

# `none` is a valid label.
_MISSING_LABELS = {"", "n/a", "#n/a", "<na>", "nan", "null", "na", "?"}
_MISSING_CODE = (0.0,) * CODE_LENGTH

# Whether consecutive rows are time steps. A trend alone is weak evidence, since sensors drift.
SeriesEvidence = Literal["strong", "weak", "none", "short"]


class ColumnType(Enum):
    """What a column holds."""

    NUMBER = "number"
    TEXT = "text"
    CATEGORY = "category"
    STATE = "state"  # a category that changes within a recording
    UNIQUE = "unique"  # words that hardly repeat, such as names
    EMPTY = "empty"
    TIME = "time"  # by its name, or because it holds dates
    CLOCK = "clock"  # numbers that count time or rows, whatever their name
    GROUP = "group"  # a subject or a recording: no window spans two
    SPLIT = "split"
    ID = "id"
    REMARK = "remark"
    LABEL = "label"
    LABEL_COPY = "label copy"
    PARTIAL = "partial"  # of a sensor that some label's recordings lack


class TableEvidence(FrozenModel):
    """What a table suggests on its own, from which the data set's `TablePolicy` is decided."""

    label: str = ""  # of the whole file
    weight: int = 1  # the number of rows inspected, rounded to a power of two
    series: SeriesEvidence = "none"
    types: tuple[ColumnType, ...] = ()


class TableOrigin(FrozenModel):
    """How a table came from a file that is not plain UTF-8 text with one row per line."""

    is_copy: bool = False  # the rows are in a converted copy
    has_sheet_labels: bool = False  # the column `sheet` names the sheet of each row
    notes: tuple[str, ...] = ()  # for the user
    sensors: tuple[str, ...] = ()  # that were aligned by time


class TableLayout(FrozenModel):
    """How the rows of one table become samples. The index stores it as JSON.

    Columns are given as indices into `dialect.names`.
    """

    dialect: TableDialect
    kind: DataKind
    features: tuple[int, ...]  # the columns of numbers or text that form a sample
    categories: tuple[int, ...] = ()  # the categorical columns, whose codes follow the numbers
    marks: tuple[str, ...] = ()  # each feature's decimal mark, or "" if it is unknown
    label: int | None = None
    groups: tuple[int, ...] = ()  # the columns in which a change ends a recording
    clock: int | None = None  # the time column, in which a gap or a backward step ends a recording
    rate_hz: float = 0  # the rows per second according to `clock`, or 0 if that is unknown
    rate_ratio: float = 1  # the rows in one step of a window
    split: int | None = None  # the column that assigns rows to the data set's splits
    types: tuple[ColumnType, ...] = ()  # of every column
    evidence: TableEvidence = TableEvidence()
    origin: TableOrigin = TableOrigin()

    def get_window_row_count(self, step_count: int) -> int:
        """Return the rows that last as long as `step_count` steps at the windows' rate."""
        max_row_count = max(step_count, MAX_WINDOW_VALUES // max(1, len(self.columns)))
        return min(max(round(step_count * self.rate_ratio), min(step_count, 2)), max_row_count)

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The names of a sample's values."""
        names = self.dialect.names
        code_names = (name for column in self.categories for name in get_code_names(names[column]))
        return (*(names[column] for column in self.features), *code_names)

    @cached_property
    def _uses_decimal_points(self) -> bool:
        return set(self.marks) == {"."}

    def with_categories(self, names: list[str]) -> "TableLayout":
        """Return a layout that also encodes those of the columns `names` that the table has."""
        columns = [column for column, name in enumerate(self.dialect.names) if name in names]
        categories = tuple(dict.fromkeys((*self.categories, *columns)))
        return self.model_copy(update={"categories": categories})

    def parse_value(self, row: RawTableRow) -> RowValue:
        if self.kind == "text":
            return self._parse_text(row)
        values = self.parse_numbers(row)
        for column in self.categories:
            cell = row.cells[column]
            values += _MISSING_CODE if is_missing(cell) else encode_category(cell)
        return values

    def _parse_text(self, row: RawTableRow) -> str:
        text = normalise_text(" ".join(row.cells[column] for column in self.features))
        if not text:
            raise InvalidInputError("row has no text")
        return text

    def parse_numbers(self, row: RawTableRow) -> list[float]:
        """Return the features of `row`, with NaN for each missing value."""
        cells = [row.cells[column] for column in self.features]
        if self._uses_decimal_points:
            try:
                return list(map(float, cells))  # the fast path
            except ValueError:
                pass
        values = []
        for cell, decimal_mark, column in zip(cells, self.marks, self.features, strict=True):
            try:
                values.append(parse_number(cell, decimal_mark))
            except ValueError as error:
                name = self.dialect.names[column]
                raise InvalidInputError(f"{cell[:40]!r} in column {name!r} {error}") from error
        return values

    def parse_label(self, row: RawTableRow) -> str | None:
        """Return the label of `row`, or None if it is missing or there is no label column."""
        return None if self.label is None else parse_label_cell(row.cells[self.label])

    def parse_split(self, row: RawTableRow) -> DatasetSplit | None:
        """Return the split that `row` names, or None if there is no split column."""
        return None if self.split is None else _parse_split_cell(row.cells[self.split])

    def get_recording_key(self, row: RawTableRow) -> list[str]:
        return [row.cells[column].strip().casefold() for column in self.groups]


_parse_split_cell = lru_cache(maxsize=16)(get_split)


@lru_cache(maxsize=1024)
def parse_label_cell(cell: str) -> str | None:
    return None if cell.strip().casefold() in _MISSING_LABELS else validate_label(cell)
