"""Pictures, sounds and plots of samples, from files and from collections."""

import io
import wave
from contextlib import closing
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from opl.daemon.scanning import scanned
from opl.protocol.errors import InvalidInputError
from opl.trainers.data.formats.audio import convert_npy_to_wav
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.sample_lookup import SampleLookup
from opl.trainers.review.previews import render_collection_sample, render_file


def encode_array(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def decode_pixels(preview):
    assert preview.media_type == "image/jpeg"
    return np.asarray(Image.open(io.BytesIO(preview.content))).astype(int)


def read_svg_text(preview):
    return " ".join(ElementTree.fromstring(preview.content).itertext())


def test_tile_is_cropped_to_the_box_and_the_full_view_is_not():
    pixels = np.zeros((1440, 2560, 3), np.uint8)
    pixels[1000:1440, 2000:2560] = (0, 0, 255)
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "JPEG")
    box = {"x": 2000, "y": 1000, "width": 560, "height": 440}
    tile, full = (
        decode_pixels(render_file(stream.getvalue(), "jpg", "image", view, box))
        for view in ("tile", "full")
    )
    assert (tile.shape, full.shape) == ((240, 320, 3), (576, 1024, 3))
    assert np.mean(tile[..., 2] > 200) > 0.3 > 0.08 > np.mean(full[..., 2] > 200)
    assert full[401, 900, 0] > 150  # the top of the box


def test_quiet_tone_is_audible_and_is_a_line_in_its_spectrogram():
    tone = 0.03 * np.sin(2 * np.pi * 2000 * np.arange(16_000) / 16_000)
    content = convert_npy_to_wav(encode_array(tone), 16_000)
    with wave.open(io.BytesIO(render_file(content, "wav", "audio", "sound").content)) as file:
        assert (file.getframerate(), file.getnframes()) == (16_000, 16_000)
        assert np.frombuffer(file.readframes(16_000), np.int16).max() > 25_000
    brightness = decode_pixels(render_file(content, "wav", "audio", "tile")).sum(axis=(1, 2))
    assert abs(brightness.argmax() - 120) < 4  # a quarter of the band, on a square-root scale


def test_plot_keeps_a_peak_of_one_step_and_survives_missing_values():
    series = np.zeros((5000, 2))
    series[1234, 0], series[7, 1] = 42, np.nan
    preview = render_file(encode_array(series), "npy", "series", "tile")
    assert read_svg_text(preview) == "0 to 42 0 to 0"
    assert preview.content.count(b",9.0 ") == 1


def test_text_stays_text_and_cannot_be_played():
    content = b"</text><script>alert(1)</script> \x1b&"
    assert "<script>" in read_svg_text(render_file(content, "txt", "text", "full"))
    with pytest.raises(InvalidInputError, match="cannot be played"):
        render_file(content, "txt", "text", "sound")


def render_first_sample(path, index_path):
    with closing(scanned(DataOptions(path=path), index_path)) as catalog:
        sample = SampleLookup(index_path).find_by_labels(["a"])[0]
        return render_collection_sample(catalog, sample.key, "a", "full")


@pytest.mark.parametrize(
    ("header", "row_format", "expected_text"),
    [
        ("width,depth", "{0}.5,7.{0}", "width 0.5 depth 7"),
        ("text", "the fox number {0} came by at night", "the fox number 0"),
    ],
)
def test_row_of_a_table_is_shown(tmp_path, header, row_format, expected_text):
    rows = [f"{row_format.format(7 * index % 20)},{'ab'[index % 2]}" for index in range(20)]
    (tmp_path / "data.csv").write_text("\n".join([f"{header},label", *rows, ""]))
    preview = render_first_sample(tmp_path / "data.csv", tmp_path / "index")
    assert expected_text in read_svg_text(preview)


@pytest.mark.parametrize(
    ("shape", "dtype", "media_type"),
    [((28, 28), np.uint8, "image/jpeg"), ((128, 3), np.float32, "image/svg+xml")],
)
def test_sample_of_an_archive_is_shown(tmp_path, shape, dtype, media_type):
    values = np.random.default_rng(0).uniform(0, 255, (4, *shape)).astype(dtype)
    np.savez(tmp_path / "data.npz", x=values, y=[0, 1, 0, 1], classes=["a", "b"])
    assert render_first_sample(tmp_path / "data.npz", tmp_path / "index").media_type == media_type
