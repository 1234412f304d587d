"""Tests of resampling series that were recorded at different rates."""

import numpy as np
import pytest

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.model import Recipe
from opl.trainers.data.inputs import read_inputs
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.rates import select_rate_hz
from opl.trainers.data.transforms import resample_window
from tests.trainers.data.sample_files import scan_catalog, write_file

TONE_HZ = 3.125  # 8 cycles in 128 steps at 50 Hz


def write_log(path, rate_hz, seconds=21):
    times = np.arange(seconds * rate_hz) / rate_hz
    values = np.sin(2 * np.pi * TONE_HZ * times) + times / 100
    lines = (f"{time:.5f},{value:.5f}\n" for time, value in zip(times, values, strict=True))
    write_file(path, "time_s,x\n" + "".join(lines))
    return path


def create_recipe(rate_hz):
    return Recipe(kind="series", shape=(128, 1), columns=("x",), rate_hz=rate_hz)


def assert_windows_hold_tone(windows, cycle_count):
    """A window that was too short would be mirrored, which spreads the tone's power."""
    windows = np.asarray(windows)[..., 0]
    power = np.abs(np.fft.rfft(windows - windows.mean(axis=1, keepdims=True))) ** 2
    assert (power[:, cycle_count] > 0.98 * power.sum(axis=1)).all()


def read_windows(catalog, rate_hz):
    samples = catalog.select_samples(create_recipe(rate_hz), b"", part="all", shared=False)
    return samples.read_batch(np.arange(len(samples.targets)))


@pytest.mark.parametrize(
    ("weights_by_rate", "expected_rate"),
    [
        ({}, 0),
        ({0: 9, 128: 1}, 128),
        ({100: 3, 49.8: 1}, 50),
        ({99: 1, 100: 5, 101: 1}, 100),
        ({100: 99, 50: 1}, 100),
        ({1000: 1, 1: 1}, 1000),
        ({1e-300: 1, 1e300: 2}, 1e300),
    ],
)
def test_lowest_common_rate_is_selected(weights_by_rate, expected_rate):
    assert select_rate_hz(weights_by_rate) == expected_rate


@pytest.mark.parametrize("rate_ratio", [0.5, 0.75, 2, 2.5, 8])
def test_resampled_window_equals_the_signal_at_the_other_rate(rate_ratio):
    def sample_signal(step_count):
        return np.sin(40 * (np.arange(step_count)[:, None] + 0.5) / step_count).astype(np.float32)

    window = sample_signal(round(128 * rate_ratio))
    window[20] = np.nan
    resampled = resample_window(window, 128, rate_ratio)
    assert np.abs(resampled - sample_signal(128)).mean() < 0.01


def test_downsampling_removes_frequencies_that_would_alias():
    window = np.cos(0.8 * np.pi * (np.arange(250, dtype=np.float32)[:, None] + 0.5))
    assert np.abs(resample_window(window, 125, 2)).max() < 1e-3


def test_files_at_different_rates_give_windows_of_equal_duration(data_directory, start_catalog):
    for label, rate_hz in (("a", 200), ("b", 50), ("c", 1)):
        write_log(data_directory / label / "log.csv", rate_hz, seconds=21 if rate_hz > 1 else 130)
    catalog = start_catalog(kind="series")
    inventory = catalog.inventory()
    assert inventory.schema_.rate_hz == 50
    assert inventory.labels == {"a": 14, "b": 14}
    assert "rate of 1 Hz, expected 5 to 5000 Hz" in inventory.skipped[0].reason
    assert_windows_hold_tone(read_windows(catalog, 50), cycle_count=8)


def test_windows_follow_the_rate_of_the_model(data_directory, start_catalog):
    write_log(data_directory / "a/log.csv", 100)
    catalog = start_catalog(kind="series")
    for rate_hz, window_count, cycle_count in ((25, 7, 16), (None, 7, 16), (100, 28, 4)):
        catalog.model_rate_hz = rate_hz
        scan_catalog(catalog)
        assert catalog.inventory().labels == {"a": window_count}
        assert catalog.inventory().schema_.rate_hz == 100
        assert_windows_hold_tone(read_windows(catalog, rate_hz or 25), cycle_count)
    with pytest.raises(InvalidInputError, match=r"rate of 100 Hz.*model at 2000 Hz"):
        read_windows(catalog, 2000)


@pytest.mark.parametrize("rate_hz", [20, 50, 125])
def test_prediction_inputs_are_resampled(tmp_path, rate_hz):
    path = write_log(tmp_path / "log.csv", rate_hz)
    inputs = list(read_inputs(path, create_recipe(50), b"", DataOptions()))
    assert len(inputs) == 14
    assert_windows_hold_tone([item.sample for item in inputs], cycle_count=8)


def test_arrays_at_different_rates_take_the_length_of_the_slowest(data_directory, start_catalog):
    for rate_hz, sample_count in ((100, 5), (50, 3)):
        times = np.arange(round(2.56 * rate_hz)) / rate_hz
        windows = np.sin(2 * np.pi * TONE_HZ * times + np.arange(sample_count)[:, None])
        arrays = {"x": windows[..., None], "y": np.full(sample_count, rate_hz)}
        np.savez(data_directory / f"{rate_hz}.npz", **arrays, sample_rate=rate_hz)
    catalog = start_catalog()
    schema = catalog.inventory().schema_
    assert (schema.shape, schema.rate_hz) == ((128, 1), 50)
    assert_windows_hold_tone(read_windows(catalog, 50), cycle_count=8)
