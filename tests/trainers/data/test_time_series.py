"""Detecting gaps in the time column of a log."""

from datetime import datetime, timedelta

import numpy as np
import pytest

from opl.trainers.data.formats.base import FileRole
from opl.trainers.data.formats.table import iter_inputs
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.tables.time_series import TimeGapDetector
from opl.trainers.data.transforms import DecodeTarget
from tests.trainers.data.sample_files import (
    build_catalog_recipe,
    read_all_samples,
    scan_catalog,
    write_file,
)

ROWS = np.arange(4000)
UNIFORM_TIMES = ROWS / 50
NOISE = np.random.default_rng(0).random(len(ROWS))
SAMPLING_PATTERNS = {
    "uniform": UNIFORM_TIMES,
    "coarse": UNIFORM_TIMES // 1,
    "coarser than a window": UNIFORM_TIMES // 10 * 10,
    "jittery and out of order": UNIFORM_TIMES + NOISE / 10,
    "stamped in bursts": ROWS // 85 * 1.7 + ROWS % 85 / 1e4,
    "at random": np.cumsum(-np.log(NOISE)) / 50,
}


def find_gap_rows(cells, window=128):
    detector = TimeGapDetector(window)
    counts = [detector.update_gap_count(str(cell)) for cell in cells]
    return (np.flatnonzero(np.diff(counts)) + 1).tolist()


@pytest.mark.parametrize("pattern", SAMPLING_PATTERNS)
def test_gaps_and_backward_jumps_are_detected_in_any_sampling_pattern(pattern):
    times = SAMPLING_PATTERNS[pattern]
    assert find_gap_rows(times) == []
    times_with_gaps = times + 100 * (ROWS >= 1500) - 500 * (ROWS >= 2700)
    assert find_gap_rows(times_with_gaps) == [1500, 2700]
    assert find_gap_rows(times_with_gaps[:1501]) == [1500]


@pytest.mark.parametrize(
    "time_format",
    ["%Y-%m-%dT%H:%M:%S.%f+01:00", "%d.%m.%Y %H:%M:%S,%f", "%m/%d/%y %I:%M:%S %p", "%H:%M:%S"],
)
def test_timestamp_formats_continue_past_midnight(time_format):
    start = datetime(2024, 2, 29, 23, 59, 50)
    times = UNIFORM_TIMES[:1500] + 600 * (ROWS[:1500] >= 1200)
    cells = [(start + timedelta(seconds=time)).strftime(time_format) for time in times]
    cells[300:303] = "", "nan", "1:x"
    assert find_gap_rows(cells) == [1200]


def test_short_recordings_that_restart_at_zero_are_separated():
    assert find_gap_rows(ROWS[:240] % 60) == [60, 120, 180]


def test_slower_sampling_rate_does_not_cause_a_gap_at_every_row():
    assert find_gap_rows([*range(500), *range(600, 60_000, 100)]) == [500, 501]


def test_index_and_predictions_split_recordings_at_the_same_gaps(data_directory, start_catalog):
    times = UNIFORM_TIMES[:600] + 100 * (ROWS[:600] >= 205) - 500 * (ROWS[:600] >= 403)
    rows = [f"2024-03-01,{time},{row},a\n" for row, time in enumerate(times)]
    path = write_file(data_directory / "log.csv", "date,time,x,label\n" + "".join(rows[:300]))
    catalog = start_catalog(path, window=16)
    before = read_all_samples(catalog)[..., 0].tolist()
    with path.open("a") as file:
        file.writelines(rows[300:])
    scan_catalog(catalog, [path])
    indexed = sorted(read_all_samples(catalog)[..., 0].tolist())
    assert {205, 403} <= {window[0] for window in indexed}
    assert not any({205, 403} & {*window[1:]} for window in indexed)
    assert all(window in indexed for window in before)
    predicted = iter_inputs(
        path, DecodeTarget(build_catalog_recipe(catalog), b""), DataOptions(), FileRole()
    )
    assert [window[:, 0].tolist() for _, window in predicted] == indexed
