"""Rendering one screen of `opl-cli top` to fit the terminal.

Every cell is a `Text`, so that names and labels from peers are never parsed as markup.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any, TypedDict

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from opl.cli.output import SHORT_ID_LENGTH, format_label_counts
from opl.daemon.report import formatters
from opl.daemon.runtime.text import escape_control_characters

if TYPE_CHECKING:
    from opl.daemon.api_types import PeerReport, SessionReport, Status

_STATE_COLOURS = {
    **dict.fromkeys(("nominal", "learning", "working", "accepting"), "green"),
    **dict.fromkeys(("fair", "paused", "refusing"), "yellow"),
    **dict.fromkeys(("serious", "critical", "blocked"), "red"),
    "serving": "cyan",
}
_SPARKLINE_LEVELS = "▁▂▃▄▅▆▇█"
_SPARKLINE_CELL_SECONDS = 5
_MIN_TEMPERATURE_SPAN_CELSIUS = 10  # between a sparkline's lowest and highest level
_MAX_ACCURACY_HISTORY = 24  # model versions
_MAX_NOTICES = 2
_SECTION_OVERHEAD_LINES = 2  # a blank line and the column names

# Widths are in terminal cells.
_MIN_SPARKLINE_WIDTH = 10
_MAX_SPARKLINE_WIDTH = 60
_SPARKLINE_CAPTION_WIDTH = 47  # the text on both sides of a sparkline in the header
_ACCURACY_BAR_WIDTH = 16
_NARROW_TERMINAL_WIDTH = 72
_NARROW_COLUMN_COUNT = 4  # table columns shown when the terminal is narrower than that


class TopSnapshot(TypedDict):
    """The data of one screen. `top --json` prints it."""

    status: "Status"
    peers: "list[PeerReport]"
    sessions: "list[SessionReport]"
    scores: list[dict[str, Any]]
    heat: list[dict[str, Any]]


@dataclass(frozen=True)
class _ScreenSection:
    columns: Sequence[str]  # a name that ends in `>` is right-aligned
    rows: Sequence[Sequence[Text]]
    empty_message: str


def render_screen(snapshot: TopSnapshot, width: int, height: int) -> RenderableType:
    """Render `snapshot` within `width` cells and `height` lines, omitting rows as needed."""
    sparkline_width = min(_MAX_SPARKLINE_WIDTH, width - _SPARKLINE_CAPTION_WIDTH)
    header = _render_header(snapshot, max(_MIN_SPARKLINE_WIDTH, sparkline_width))
    sections = _build_sections(snapshot)
    row_limits = _allocate_lines(
        height - len(header) - _SECTION_OVERHEAD_LINES * len(sections),
        [len(section.rows) for section in sections],
    )
    lines: list[RenderableType] = list(header)
    for section, row_limit in zip(sections, row_limits, strict=True):
        lines += [Text(), _render_section(section, row_limit, width)]
    return Group(*lines)


def _render_header(snapshot: TopSnapshot, sparkline_width: int) -> list[Text]:
    status = snapshot["status"]
    heat_records = _resample_heat_records(snapshot["heat"], sparkline_width)
    thermal_state = status["thermal"]
    temperature = f"{formatters.format_temperature(status['temperature'])}, {thermal_state}"
    temperatures = [record.get("temperature") for record in heat_records]
    load = f"{snapshot['heat'][-1]['load']:.0%}"
    if status["duty"] < 1:
        load += f", limit {status['duty']:.0%}"
    period = formatters.format_age(sparkline_width * _SPARKLINE_CELL_SECONDS)
    lines = [
        _join_cells(
            _render_text(status["name"], "bold"),
            _render_state(formatters.describe_node_state(status, snapshot["sessions"])),
            _render_text(status["dashboard"] or "", "dim"),
        ),
        _join_cells(_render_text("activity", "dim"), _render_text(status["activity"])),
        _join_cells(_render_text("model   ", "dim"), _render_text(_describe_model(status))),
        _join_cells(
            _render_text("thermal ", "dim"),
            _render_text(f"{temperature:<19}", _STATE_COLOURS[thermal_state]),
            _render_text(_format_sparkline(_normalise_temperatures(temperatures)), "yellow"),
        ),
        _join_cells(
            _render_text("load    ", "dim"),
            _render_text(f"{load:<19}"),
            _render_text(_format_sparkline(record.get("load") for record in heat_records), "green"),
            _render_text(f"last {period}", "dim"),
        ),
    ]
    for notice in status["notices"][:_MAX_NOTICES]:
        lines.append(_join_cells(_render_text("notice  ", "yellow"), _render_text(notice)))
    return lines


def _describe_model(status: "Status") -> str:
    model = status["model"]
    if not model:
        return "none yet"
    description = f"{model['name']}, version {model['version']}"
    if model["accuracy"]:
        description += f", {fmean(model['accuracy'].values()):.1%} mean accuracy"
    return description


def _resample_heat_records(
    records: Sequence[dict[str, Any]], cell_count: int
) -> list[dict[str, Any]]:
    """Return one record for each sparkline cell, oldest first.

    A record covers the time since the previous one. A cell before the first record is empty.
    """
    resampled = []
    index = len(records) - 1
    for cells_from_end in range(cell_count):
        cell_time = records[-1]["at"] - cells_from_end * _SPARKLINE_CELL_SECONDS
        while index and records[index - 1]["at"] >= cell_time:
            index -= 1
        resampled.append(records[index] if cell_time >= records[0]["at"] else {})
    return resampled[::-1]


def _normalise_temperatures(temperatures: Sequence[float | None]) -> list[float | None]:
    """Scale `temperatures` to between 0 and 1."""
    measured = [celsius for celsius in temperatures if celsius is not None]
    minimum = min(measured, default=0.0)
    span = max(max(measured, default=0.0) - minimum, _MIN_TEMPERATURE_SPAN_CELSIUS)
    return [None if celsius is None else (celsius - minimum) / span for celsius in temperatures]


def _build_sections(snapshot: TopSnapshot) -> list[_ScreenSection]:
    return [
        _ScreenSection(
            ("label", "accuracy", "", "by version"),
            _build_label_rows(snapshot),
            "No label is learned yet.",
        ),
        _ScreenSection(
            ("session", "role", "activity", "age>", "requests>", "sent>", "received>"),
            [_build_session_row(session) for session in snapshot["sessions"]],
            "No sessions are open.",
        ),
        _ScreenSection(
            ("peer", "via", "state", "labels"),
            [_build_peer_row(peer) for peer in snapshot["peers"]],
            "No peers are in range.",
        ),
    ]


def _build_label_rows(snapshot: TopSnapshot) -> list[Sequence[Text]]:
    """Return a row for each label, least accurate first, so truncation keeps the weak labels."""
    model = snapshot["status"]["model"]
    learned_labels = model["labels"] if model else []
    accuracies = model["accuracy"] if model else {}
    histories: dict[str, list[float]] = {}
    for score in snapshot["scores"]:
        histories.setdefault(score["label"], []).append(score["accuracy"])

    def build_row(label: str) -> Sequence[Text]:
        accuracy = accuracies.get(label)
        if accuracy is None:
            state = "not scored" if label in learned_labels else "not learned"
            return _render_text(label), _render_text(state, "dim"), Text(), Text()
        history = histories.get(label, [])[-_MAX_ACCURACY_HISTORY:]
        return (
            _render_text(label),
            _render_accuracy_bar(accuracy),
            _render_text(f"{accuracy:4.0%}"),
            _render_text(_format_sparkline(history), "cyan"),
        )

    labels = {*learned_labels, *snapshot["status"]["goal"]}
    sorted_labels = sorted(labels, key=lambda label: (accuracies.get(label, -1), label))
    return [build_row(label) for label in sorted_labels]


def _build_session_row(session: "SessionReport") -> Sequence[Text]:
    return [_render_text(cell) for cell in formatters.format_session_row(session)]


def _build_peer_row(peer: "PeerReport") -> Sequence[Text]:
    return (
        _render_text(peer["name"] or peer["id"][:SHORT_ID_LENGTH]),
        _render_text("+".join(peer["via"])),
        _render_state(formatters.describe_peer_state(peer)),
        _render_text(format_label_counts(peer["labels"])),
    )


def _allocate_lines(line_count: int, row_counts: Sequence[int]) -> list[int]:
    """Divide `line_count` equally, passing what a short section leaves to the longer ones."""
    row_limits = [0] * len(row_counts)
    indices_by_length = sorted(range(len(row_counts)), key=row_counts.__getitem__)
    for allocated_count, index in enumerate(indices_by_length):
        equal_share = line_count // (len(row_counts) - allocated_count)
        row_limits[index] = min(row_counts[index], max(1, equal_share))
        line_count -= row_limits[index]
    return row_limits


def _render_section(section: _ScreenSection, row_limit: int, width: int) -> RenderableType:
    if not section.rows:
        return _render_text(section.empty_message, "dim")
    columns = list(section.columns)
    if row_limit < len(section.rows):
        columns[0] += f" {row_limit}/{len(section.rows)}"
    if width < _NARROW_TERMINAL_WIDTH:
        columns = columns[:_NARROW_COLUMN_COUNT]
    return _render_table(columns, section.rows[:row_limit], width)


def _render_table(columns: Sequence[str], rows: Sequence[Sequence[Text]], width: int) -> Table:
    """Render a table whose last column, if left-aligned, takes the remaining width."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    max_column_width = max(_ACCURACY_BAR_WIDTH, width // 5)
    for number, name in enumerate(columns, 1):
        if name.endswith(">"):
            table.add_column(name[:-1], justify="right", no_wrap=True, max_width=max_column_width)
        elif number < len(columns):
            table.add_column(name, no_wrap=True, max_width=max_column_width)
        else:
            table.expand = True
            table.add_column(name, no_wrap=True, ratio=1)
    for row in rows:
        table.add_row(*row[: len(columns)])
    return table


def _render_accuracy_bar(accuracy: float) -> Text:
    filled_width = round(_ACCURACY_BAR_WIDTH * accuracy)
    empty_width = _ACCURACY_BAR_WIDTH - filled_width
    return _render_text("━" * filled_width, "green") + _render_text("─" * empty_width, "dim")


def _format_sparkline(fractions: Iterable[float | None]) -> str:
    top_level = len(_SPARKLINE_LEVELS) - 1
    return "".join(
        " " if fraction is None else _SPARKLINE_LEVELS[round(top_level * fraction)]
        for fraction in fractions
    )


def _render_state(state: str) -> Text:
    return _render_text(state, _STATE_COLOURS.get(state, ""))


def _render_text(text: str, style: str = "") -> Text:
    return Text(escape_control_characters(text), style, no_wrap=True, overflow="ellipsis")


def _join_cells(*cells: Text) -> Text:
    return _render_text("  ").join(cells)
