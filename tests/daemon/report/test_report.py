"""The report: aggregation, formatting, charts, the HTML and CSV outputs, and loading records."""

import csv
import io
import json
import re
from dataclasses import asdict, replace
from unittest.mock import Mock

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from opl.cli.main import cli
from opl.daemon.client import Client, ResponseTimeoutError
from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.report import aggregation, formatters
from opl.daemon.report.charts import build_accuracy_chart, build_thermal_chart
from opl.daemon.report.csv_export import write_csv_files
from opl.daemon.report.html_report import render_report
from opl.daemon.report.record_loader import load_records, load_saved_records
from opl.daemon.storage.metric_records import Heat, NodeRecords, Score, StepTotals, Timing
from opl.protocol.errors import InvalidInputError

LEARNER = NodeRecords(
    id="a",
    name="garden",
    device="Pi 5",
    timings=[
        Timing(1.0, "b", "shed", "learner", "connect", "nominal", 2, 0.05, sent=10, received=10),
        Timing(1.0, "b", "shed", "learner", "epoch", "nominal", 10, 95.0, sent=100, received=5000),
    ],
    scores=[Score(1.0, 1, "cat", 0.5), Score(9.0, 2, "cat", 0.9), Score(9.0, 2, "dog", 0.7)],
    heat=[Heat(0.0, 50.0, "nominal", duty=1.0, load=0.0), Heat(9.0, 79.0, "fair", 0.5, load=0.5)],
)
NEIGHBOUR = NodeRecords(
    id="b",
    name="shed",
    device="Pi 4",
    timings=[
        Timing(1.0, "a", "garden", "neighbour", "epoch", "serious", 4, 60.0, 2000, 40),
        Timing(2.0, "a", "garden", "neighbour", "epoch", "nominal", 6, 30.0, 3000, 60),
    ],
)


def serialise_records(*nodes):
    return json.dumps([asdict(node) for node in nodes])


def read_csv_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_epoch_counts_for_the_device_and_thermal_state_that_computed_it():
    rows = aggregation.aggregate_by_device([LEARNER, NEIGHBOUR, replace(NEIGHBOUR, id="c")])
    assert [(row.name, row.thermal, row.costs["epoch"]) for row in rows] == [
        ("Pi 4", "nominal", StepTotals(12, 60.0, 6000, 120)),
        ("Pi 4", "serious", StepTotals(8, 120.0, 4000, 80)),
        ("Pi 5", "nominal", StepTotals()),
    ]
    assert (rows[2].total.sent, rows[2].total.received) == (110, 5010)


def test_fleet_accuracy_is_the_mean_of_each_nodes_latest_accuracy():
    assert aggregation.compute_mean_accuracy(LEARNER.scores) == [(1.0, 0.5), (9.0, 0.8)]
    node_series = [[(1, 0.5), (4, 1.0)], [(2, 0.25)]]
    assert aggregation.compute_fleet_accuracy(node_series) == [(1, 0.5), (2, 0.375), (4, 0.625)]


def test_long_idle_period_is_trimmed_from_thermal_records():
    month_later = Heat(3e6, 40.0, "nominal", duty=1.0, load=0.0)
    assert aggregation.trim_idle_readings([*LEARNER.heat, month_later]) == LEARNER.heat


@pytest.mark.parametrize(
    ("format_value", "value", "expected_text"),
    [
        (formatters.format_duration, 0.00042, "0.42 ms"),
        (formatters.format_duration, 0.0315, "31.5 ms"),
        (formatters.format_duration, 1.0, "1 s"),
        (formatters.format_duration, 95, "95 s"),
        (formatters.format_duration, 131, "2.18 min"),
        (formatters.format_duration, 7200, "2 h"),
        (formatters.format_duration, 1e6, "11.6 d"),
        (formatters.format_size, 0, "0 B"),
        (formatters.format_size, 1234, "1.23 kB"),
        (formatters.format_size, 5e8, "500 MB"),
        (formatters.format_time_ago, -9, ""),
        (formatters.format_time_ago, 1, "just now"),
        (formatters.format_time_ago, 119, "119 s ago"),
        (formatters.format_time_ago, 7300, "2 h ago"),
    ],
)
def test_unit_is_selected_by_magnitude(format_value, value, expected_text):
    assert format_value(value) == expected_text


@settings(max_examples=80, derandomize=True, deadline=None)
@given(
    readings=st.lists(
        st.tuples(st.floats(0, 1e12), st.floats(0, 1), st.floats(-1000, 1000)), min_size=1
    ),
    is_live=st.booleans(),
)
def test_chart_coordinates_stay_within_the_plot(readings, is_live):
    readings.sort()
    series = [(timestamp, fraction) for timestamp, fraction, _ in readings]
    records = [Heat(timestamp, celsius, "fair", 1, load) for timestamp, load, celsius in readings]
    accuracy_chart = build_accuracy_chart({"a": series, "b": series}, series)
    thermal_chart = build_thermal_chart(records, is_live=is_live)

    paths = [accuracy_chart.mean_line.path, thermal_chart.load_path, thermal_chart.temperature_path]
    ticks = [
        tick
        for chart in (accuracy_chart, thermal_chart)
        for tick in (*chart.time_ticks, *chart.value_ticks)
    ]
    coordinates = [float(number) for path in paths for number in re.findall(r"[-\d.]+", path)]
    coordinates += [tick.position for tick in ticks]
    assert all(0 <= coordinate <= 100 for coordinate in coordinates)
    assert len(ticks) <= 26


def test_downsampling_preserves_a_peak():
    records = [
        Heat(timestamp, 90.0 if timestamp == 7777 else 50.0, "nominal", duty=1, load=0)
        for timestamp in range(20_000)
    ]
    path = build_thermal_chart(records).temperature_path
    assert path.count("L") < 1000
    assert len({point.split()[1] for point in path.split("L")}) == 2


def test_page_size_is_bounded_for_a_thousand_nodes():
    page = render_report([replace(LEARNER, id=str(index)) for index in range(1000)])
    assert "× 2,000" in page
    assert "details of 988 more nodes" in page
    assert len(page) < 200_000


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "＝1", "\t=1", "a\r\n=1"])
def test_formula_is_escaped_in_every_csv_file(tmp_path, name):
    timings = [replace(NEIGHBOUR.timings[0], name=name, peer=name)]
    node = NodeRecords(name, name, name, timings, [Score(1.0, 1, name, 0.5)], LEARNER.heat)
    for path in write_csv_files([node], tmp_path):
        cells = [cell for row in read_csv_rows(path) for cell in row.values()]
        assert any(cell.endswith(name[-1]) for cell in cells)
        assert all(cell.isprintable() for cell in cells)
        assert not any(cell.strip().startswith(tuple("=+-@＝")) for cell in cells)


def test_report_command_merges_saved_records(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # PowerShell redirects output as UTF-16.
    (tmp_path / "one.json").write_text(serialise_records(LEARNER), "utf-16")
    standard_input = f"{serialise_records(NEIGHBOUR)}\n{serialise_records(LEARNER)}\n"
    result = CliRunner().invoke(cli, ["report", "one.json", "-", "--csv", "csv"], standard_input)
    assert re.search(r"Pi 4 +serious .* 15 s", result.output)
    assert "2 nodes" in (tmp_path / "report.html").read_text("utf-8")
    device_rows = read_csv_rows(tmp_path / "csv/devices.csv")
    epoch_means = [(row["thermal"], row["mean"]) for row in device_rows if row["step"] == "epoch"]
    assert epoch_means == [("nominal", "5.0"), ("serious", "15.0")]
    assert len(read_csv_rows(tmp_path / "csv/scores.csv")) == 3

    json_output = CliRunner().invoke(cli, ["report", "one.json", "--json"]).stdout_bytes
    assert load_saved_records(io.BytesIO(json_output), "") == [LEARNER]
    result = CliRunner().invoke(cli, ["report", "one.json", "--out", "one.json"])
    assert "not an .html file" in str(result.exception)


def test_records_are_read_from_the_store_when_the_daemon_times_out(tmp_path, monkeypatch):
    NodeDirectory(tmp_path).settings_path.write_text('name = "shed"\n')
    monkeypatch.setattr(Client, "records", Mock(side_effect=ResponseTimeoutError("timed out")))
    assert [node.name for node in load_records(tmp_path)] == ["shed"]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        pytest.param("", "x.json contains no records", id="empty"),
        pytest.param("<html>", "Expecting value", id="html"),
        pytest.param("[" * 100_000, "x.json is not output of", id="deeply-nested"),
        pytest.param('{"id": "a"}', "name: Field required", id="status"),
        pytest.param(
            serialise_records(LEARNER).replace("0.9", "NaN"), "scores.1.accuracy", id="nan"
        ),
        pytest.param(
            serialise_records(LEARNER).replace("95.0", "1e400"), "timings.1.seconds", id="infinite"
        ),
    ],
)
def test_invalid_records_file_is_rejected_with_the_cause(content, expected_message):
    with pytest.raises(InvalidInputError, match=expected_message):
        load_saved_records(io.BytesIO(content.encode()), "x.json")
