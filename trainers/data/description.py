"""Telling the user what was inferred about a data set."""

from collections.abc import Iterator, Sequence

from opl.protocol.schema import DataSchema
from opl.protocol.text import format_list
from opl.trainers.data.categories import split_columns
from opl.trainers.data.dataset_layout import DatasetLayout
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.paths import format_path
from opl.trainers.data.tables.layout import ColumnType, TableLayout

_LABEL_SOURCES = {
    "directories": "directory names",
    "own name": "directory names",
    "dotted": "file names, up to the first dot",
    "numbered": "file names, without any number",
    "whole": "file names",
}
_UNUSED_REASONS = {
    ColumnType.TIME: "time",
    ColumnType.CLOCK: "clock or counter",
    ColumnType.GROUP: "subject or recording",
    ColumnType.SPLIT: "split",
    ColumnType.ID: "identifier",
    ColumnType.UNIQUE: "identifier",
    ColumnType.REMARK: "remark",
    ColumnType.TEXT: "text",
    ColumnType.LABEL_COPY: "repeats the label",
    ColumnType.PARTIAL: "some labels lack it",
}
_MAX_LISTED_COLUMNS = 40


def describe_dataset(
    layout: DatasetLayout,
    tables: list[TableLayout],
    schema: DataSchema | None,
    options: DataOptions,
) -> dict[str, str]:
    """Return a line of text for each topic. `tables` has the most common layout first."""
    if schema is None:
        return {}
    layouts = [table for table in tables if table.kind == schema.kind]
    topics = {
        "labels": _describe_labels(layout, layouts, options),
        "splits": describe_splits(layout, layouts, options),
    }
    if layouts:
        used_names, categorical_names = split_columns(schema.columns)
        if schema.kind == "text":
            used_names = list(layouts[0].columns)
        columns = used_names + [f"{name} (categorical)" for name in categorical_names]
        unused_columns = dict(_iter_unused_columns(layouts, {*used_names, *categorical_names}))
        topics |= {
            "tables": "; ".join(dict.fromkeys(_iter_table_notes(layouts)).keys())[:500],
            "columns": format_list(columns, _MAX_LISTED_COLUMNS),
            "unused columns": _join_items(
                [f"{name} ({why})" for name, why in unused_columns.items()]
            ),
            "rate": _describe_rates(layouts) if schema.kind == "series" else "",
        }
    return {topic: format_path(text) for topic, text in topics.items() if text}


def _join_items(items: Sequence[str]) -> str:
    unique_items = list(dict.fromkeys(items))
    return format_list(unique_items, _MAX_LISTED_COLUMNS) if items else ""


def _describe_labels(layout: DatasetLayout, tables: list[TableLayout], options: DataOptions) -> str:
    sources = [
        f"column {table.dialect.names[table.label]!r}"
        for table in tables
        if table.label is not None
    ]
    if not tables or len(sources) < len(tables):
        manifest_names = [manifest.name for manifest in layout.manifests if manifest.label_columns]
        if manifest_names:
            sources += [f"the manifest {name}" for name in manifest_names]
        elif options.label_pattern:
            sources.append("file names, by data.label_pattern")
        elif options.path and options.path.is_file():
            sources.append("the file")
        else:
            # The innermost rules apply to the samples, and the others only wrap them.
            parents = {directory.rpartition("/")[0] for directory in layout.rules if directory}
            sources += [
                _LABEL_SOURCES[rule.source]
                for directory, rule in layout.rules.items()
                if directory not in parents and rule.source in _LABEL_SOURCES
            ]
    return f"from {_join_items(sources)}" if sources else ""


def describe_splits(layout: DatasetLayout, tables: list[TableLayout], options: DataOptions) -> str:
    names = [
        f"{directory}/"
        for directory, rule in layout.rules.items()
        if rule.split and layout.find_rule(directory)[1].split is None
    ]
    names += layout.named_splits
    for manifest in layout.manifests if not names else ():
        if manifest.split_column:
            names.append(f"column {manifest.split_column!r} of {manifest.name}")
        elif manifest.split and len(layout.manifests) > 1:
            names.append(manifest.name)
    names += [
        f"column {table.dialect.names[table.split]!r}"
        for table in tables
        if table.split is not None
    ]
    if not names:
        return ""
    selection = "all are" if options.split == "all" else f"only {options.split or 'train'} is"
    return format_path(f"{format_list(list(dict.fromkeys(names)), 6)}; {selection} read")


def _iter_table_notes(layouts: list[TableLayout]) -> Iterator[str]:
    yield {"series": "each row is a time step"}.get(layouts[0].kind, "each row is a sample")
    for layout in layouts:
        if not layout.dialect.has_header:
            yield "no header"
        if layout.origin.sensors:
            yield f"sensors aligned by time: {format_list(layout.origin.sensors)}"
        yield from layout.origin.notes


def _iter_unused_columns(
    layouts: list[TableLayout], used_names: set[str]
) -> Iterator[tuple[str, str]]:
    for layout in layouts:
        for column, (name, column_type) in enumerate(
            zip(layout.dialect.names, layout.types, strict=True)
        ):
            is_generated = layout.origin.sensors and column < 2
            if name not in used_names and column != layout.label and not is_generated:
                reason = _UNUSED_REASONS.get(column_type, "not selected")
                if column_type is ColumnType.CATEGORY and layout.kind == "series":
                    reason = "constant in each recording"
                yield name or f"column {column + 1}", reason


def _describe_rates(layouts: list[TableLayout]) -> str:
    rates_hz = sorted({layout.rate_hz for layout in layouts} - {0})
    if not rates_hz:
        return "unknown, without a time column of a known unit"
    return f"{rates_hz[0]:g}{f' to {rates_hz[-1]:g}' if len(rates_hz) > 1 else ''} Hz"
