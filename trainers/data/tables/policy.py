"""The decisions that hold for all tables of a data set: rows or series, and each column's type.

Each table records what it suggests on its own. The majority then decides for all of them, so that
no label drops out because its file looks different.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

from pydantic import Field

from opl.protocol.base_models import FrozenModel
from opl.trainers.data.rates import compute_rate_ratio, find_rate_problem, select_rate_hz
from opl.trainers.data.tables.layout import ColumnType, TableLayout

_MIN_CLOCK_FRACTION = 0.75  # of the tables; one label's measurement may rise steadily
_MIN_REPEATED_RECORDINGS = 3  # of each label, which suggest that a file is one take


class TablePolicy(FrozenModel):
    """What overrides a single table's inference. The default overrides nothing."""

    kind: Literal["rows", "series"] | None = None
    types: dict[str, ColumnType] = Field(default_factory=dict)  # by column name
    # Columns of merged sensors that some label's recordings lack.
    excluded_columns: tuple[str, ...] = ()
    data_rate_hz: float = 0  # of the tables as a whole
    rate_hz: float = 0  # at which a window has `data.window` steps

    def get_column_type(self, name: str, own_type: ColumnType) -> ColumnType:
        if name in self.excluded_columns:
            return ColumnType.PARTIAL
        return self.types.get(name, own_type) if own_type in _CONTESTED_TYPES else own_type

    def is_applied_in(self, layout: TableLayout) -> bool:
        """Return whether a table that was read with `layout` would be read alike now."""
        if layout.kind == "text":
            return True
        types = map(self.get_column_type, layout.dialect.names, layout.evidence.types)
        return (
            self.kind in (None, layout.kind)
            and tuple(types) == layout.types
            and layout.rate_ratio == compute_rate_ratio(layout.rate_hz, self.rate_hz)
        )


# The types that depend on a column's values, and so may differ between tables.
_CONTESTED_TYPES = {
    *(ColumnType.NUMBER, ColumnType.CLOCK, ColumnType.EMPTY),
    *(ColumnType.CATEGORY, ColumnType.STATE, ColumnType.UNIQUE),
}


def decide_policy(
    tables: Iterable[tuple[TableLayout, int]], model_rate_hz: float = 0
) -> TablePolicy:
    """Decide for `tables`, each of which is a layout and the number of files that have it."""
    numeric_tables = [table for table in tables if table[0].kind != "text"]
    if not numeric_tables:
        return TablePolicy()
    weights_by_rate: Counter[float] = Counter()
    for layout, file_count in numeric_tables:
        weights_by_rate[layout.rate_hz] += file_count * layout.evidence.weight
    data_rate_hz = select_rate_hz(weights_by_rate)
    fits_model = model_rate_hz and not find_rate_problem(data_rate_hz, model_rate_hz)
    return TablePolicy(
        data_rate_hz=data_rate_hz,
        rate_hz=model_rate_hz if fits_model else data_rate_hz,
        kind=_decide_kind(numeric_tables),
        types=_decide_types(numeric_tables),
        excluded_columns=_find_partial_columns([layout for layout, _ in numeric_tables]),
    )


def _decide_kind(tables: Sequence[tuple[TableLayout, int]]) -> Literal["rows", "series"]:
    """Each label has one vote, which its files share by their length."""
    weights: defaultdict[str, Counter[str]] = defaultdict(Counter)
    file_counts: Counter[str] = Counter()
    for layout, file_count in tables:
        evidence = layout.evidence
        weights[evidence.label][evidence.series] += file_count * evidence.weight
        file_counts[evidence.label] += file_count
    strong, weak, short = (
        sum(counts[series] / counts.total() for counts in weights.values()) / len(weights)
        for series in ("strong", "weak", "short")
    )
    # A sensor at rest records only noise, so one label in motion is enough among many takes.
    has_takes = min(file_counts.values()) >= _MIN_REPEATED_RECORDINGS and short < 0.25
    is_series = strong + weak > 0.5 or strong >= (0.2 if has_takes else 0.5)
    return "series" if is_series else "rows"


def _decide_types(tables: Sequence[tuple[TableLayout, int]]) -> dict[str, ColumnType]:
    votes: defaultdict[str, Counter[ColumnType]] = defaultdict(Counter)
    for layout, file_count in tables:
        evidence = layout.evidence
        for name, column_type in zip(layout.dialect.names, evidence.types, strict=True):
            if column_type in _CONTESTED_TYPES and column_type is not ColumnType.EMPTY:
                votes[name][column_type] += file_count * evidence.weight
    return {name: _select_type(counts) for name, counts in sorted(votes.items())}


def _select_type(votes: Counter[ColumnType]) -> ColumnType:
    numeric_count = votes[ColumnType.NUMBER] + votes[ColumnType.CLOCK]
    if 2 * numeric_count > votes.total():
        is_clock = votes[ColumnType.CLOCK] > _MIN_CLOCK_FRACTION * numeric_count
        return ColumnType.CLOCK if is_clock else ColumnType.NUMBER
    if 2 * votes[ColumnType.UNIQUE] > votes.total():
        return ColumnType.UNIQUE
    return ColumnType.STATE if votes[ColumnType.STATE] else ColumnType.CATEGORY


def _find_partial_columns(layouts: Sequence[TableLayout]) -> tuple[str, ...]:
    """Return the columns of merged recordings that some label lacks, if others remain."""
    names_by_label: defaultdict[str, set[str]] = defaultdict(set)
    for layout in layouts:
        if layout.origin.sensors:
            names_by_label[layout.evidence.label].update(
                name
                for name, own_type in zip(layout.dialect.names, layout.evidence.types, strict=True)
                if own_type is ColumnType.NUMBER
            )
    if not names_by_label or not (common_names := set.intersection(*names_by_label.values())):
        return ()
    return tuple(sorted(set.union(*names_by_label.values()) - common_names))
