"""Tests of the audio front ends, and of the rates of waveform arrays."""

import numpy as np
import pytest
import soxr

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.model import Recipe
from opl.trainers.data.inputs import decode_input, read_inputs
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.sound import LEVEL_COLUMN, WEIGHT_COLUMN, convert_waveform
from tests.trainers.data.sample_files import encode_audio, encode_npy, generate_tone

WIDEBAND_RECIPE = Recipe(kind="audio", shape=(64, 128), sample_rate=16_000, front_end="wideband")


def generate_noisy_tone(frequency_hz, sample_rate, seconds=0.5):
    tone = generate_tone(frequency_hz, sample_rate, seconds)
    return (tone + np.random.default_rng(0).normal(0, 0.01, len(tone))).astype(np.float32)


def convert_wideband(waveform, sample_rate):
    return convert_waveform([waveform], sample_rate, WIDEBAND_RECIPE)


@pytest.mark.parametrize("sample_rate", [22_050, 44_100, 192_000])
def test_broadband_sound_gives_the_same_rows_at_any_rate(sample_rate):
    waveform = generate_noisy_tone(1000, sample_rate)
    expected = convert_wideband(soxr.resample(waveform, sample_rate, 16_000), 16_000)
    assert np.abs(convert_wideband(waveform, sample_rate) - expected).mean() < 0.005


@pytest.mark.parametrize(("frequency_hz", "band_index"), [(12_000, 6), (46_000, 29), (110_000, 44)])
def test_tone_above_8_khz_appears_in_its_band(frequency_hz, band_index):
    rows = convert_wideband(generate_noisy_tone(frequency_hz, 256_000), 256_000)
    high_bands = rows[25, LEVEL_COLUMN + 1 :]
    assert high_bands.argmax() == band_index
    assert high_bands.max() > 1


def test_gain_changes_only_the_level_until_the_clip_is_faint():
    waveform = generate_noisy_tone(1000, 16_000)
    loud, quiet, faint = (convert_wideband(gain * waveform, 16_000)[25] for gain in (1, 0.1, 1e-3))
    np.testing.assert_allclose(quiet[:LEVEL_COLUMN], loud[:LEVEL_COLUMN], atol=1e-3)
    assert loud[LEVEL_COLUMN] - quiet[LEVEL_COLUMN] == pytest.approx(0.5, abs=1e-3)
    assert faint[:WEIGHT_COLUMN].max() < loud[:WEIGHT_COLUMN].max() - 0.5


@pytest.mark.parametrize("event_start", [0, 30_000, 47_000, 152_000])
def test_loudest_segment_is_found_across_blocks(event_start):
    waveform = np.zeros(160_000, np.float32)
    waveform[event_start : event_start + 8000] = generate_tone(1000, 16_000)
    recipe = Recipe(kind="audio", shape=(16_000, 1), sample_rate=16_000, front_end="waveform")
    segment = convert_waveform(np.split(waveform, 20), 16_000, recipe)
    assert np.square(segment).sum() == pytest.approx(np.square(waveform).sum(), rel=1e-4)


@pytest.mark.parametrize("front_end", ["wideband", "whisper", "kaldi", "decibel", "relative"])
@pytest.mark.parametrize("length", [1, 399, 50_000])
def test_silence_of_any_length_gives_finite_rows(front_end, length):
    recipe = WIDEBAND_RECIPE.model_copy(update={"front_end": front_end})
    rows = convert_waveform([np.zeros(length, np.float32)], 44_100, recipe)
    assert (rows.shape, rows.dtype) == (recipe.shape, np.float32)
    assert np.isfinite(rows).all()


@pytest.mark.parametrize("rate_source", ["archive", "setting", "setting for .npy"])
def test_waveform_array_is_read_like_a_recording(start_catalog, data_directory, rate_source):
    waveform = generate_noisy_tone(1000, 44_100)
    label_directory = data_directory / "beep"
    label_directory.mkdir()
    options = {"sample_rate": 44_100}
    if rate_source == "archive":
        np.savez(label_directory / "clips.npz", x=[waveform], sample_rate=44_100)
        options = {"sample_rate": 8000}  # which the archive overrides
    elif rate_source == "setting":
        np.savez(label_directory / "clips.npz", x=[waveform])
    else:
        np.save(label_directory / "clip.npy", waveform)
    content = encode_audio(waveform, 44_100, "WAV", subtype="FLOAT")
    expected = decode_input(content, ".wav", WIDEBAND_RECIPE, b"")

    catalog = start_catalog(**options)
    schema = catalog.inventory().schema_
    assert (schema.kind, schema.shape[0], schema.sample_rate) == ("audio", 64, 16_000)
    samples = catalog.select_samples(WIDEBAND_RECIPE, b"", part="all", shared=False)
    np.testing.assert_array_equal(samples.read_batch(np.array([0]))[0], expected)
    (prediction_input,) = read_inputs(data_directory, WIDEBAND_RECIPE, b"", DataOptions(**options))
    np.testing.assert_array_equal(prediction_input.sample, expected)


def test_corrected_rate_is_not_served_from_the_cache(start_catalog, data_directory):
    (data_directory / "beep").mkdir()
    waveform = generate_noisy_tone(1000, 44_100)
    np.save(data_directory / "beep" / "clip.npy", waveform)
    for sample_rate in (16_000, 44_100):
        catalog = start_catalog(sample_rate=sample_rate)
        samples = catalog.select_samples(WIDEBAND_RECIPE, b"", part="all", shared=False)
        expected = convert_wideband(waveform, sample_rate)
        np.testing.assert_array_equal(samples.read_batch(np.array([0]))[0], expected)


def test_waveform_array_without_rate_is_rejected():
    with pytest.raises(InvalidInputError, match="has no sample rate"):
        decode_input(encode_npy(generate_tone(1000, 44_100)), ".npy", WIDEBAND_RECIPE, b"")


def test_short_window_with_rate_is_a_series(start_catalog, data_directory):
    windows = np.random.default_rng(0).normal(size=(4, 256))
    np.savez(data_directory / "bearing.npz", x=windows, y=[0, 0, 1, 1], sample_rate=12_000)
    schema = start_catalog().inventory().schema_
    assert (schema.kind, schema.shape, schema.rate_hz) == ("series", (256, 1), 12_000)
