"""Renders a sample for a browser: a picture with its box, a sound, a spectrogram or a plot."""

import io
import textwrap
import wave
from html import escape
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from opl.protocol.errors import InvalidInputError
from opl.protocol.schema import Box, DataKind, DataSchema
from opl.trainers.core.model import Array, Recipe
from opl.trainers.data.catalog import Catalog
from opl.trainers.data.encoding import detect_encoding
from opl.trainers.data.formats.npy import load_array
from opl.trainers.data.image_transforms import convert_to_image
from opl.trainers.data.inputs import decode_frame
from opl.trainers.data.paths import get_sample_format
from opl.trainers.review.result_types import PreviewView

_SIZES = {"tile": (320, 240), "full": (1024, 768)}
_JPEG_QUALITY = 80
_BOX_COLOUR = (255, 214, 10)
_CROP_MARGIN_FACTOR = 1.6  # a tile shows this many times the box
_MIN_CROP_FRACTION = 0.3  # of the frame's width
_MAX_SOUND_SECONDS = 30
_MAX_GAIN = 30  # a quiet recording is amplified, since a phone's speaker is weak
_FFT_SECONDS = 0.032
_SPECTROGRAM_RANGE_DECIBELS = 70
_SPECTROGRAM_COLOURS = np.array([(12, 16, 38), (88, 28, 120), (222, 73, 84), (253, 231, 140)])
_PLOT_COLOURS = ("#2f74e0", "#e8833a", "#1fa37a", "#d6478f", "#8a5cf0", "#c9a312")
_PLOT_WIDTH, _PLOT_HEIGHT = 240, 180
_MAX_TEXT_LINES = {"tile": 7, "full": 14}
_MAX_TEXT_BYTES = 4096


class SamplePreview(NamedTuple):
    media_type: str
    content: bytes


def render_file(
    content: bytes, suffix: str, kind: DataKind, view: PreviewView, box: Box | None = None
) -> SamplePreview:
    """Render the `content` of a file of one sample."""
    format_name = get_sample_format(suffix)
    if format_name == "audio":
        return _render_sound(*_decode_sound(content), view)
    if view == "sound":
        raise InvalidInputError(f"a {suffix} file cannot be played")
    if format_name == "text":
        return _render_text(content[:_MAX_TEXT_BYTES], view)
    if kind == "image":
        side = _SIZES["full" if box else view][1] // 2  # a frame is decoded at twice this
        frame = decode_frame(content, suffix, Recipe(kind="image", shape=(side, side, 3)))
        return _render_image(frame.image, frame.size, view, box)
    return _render_values(load_array(content), kind, (), view)


def render_collection_sample(
    catalog: Catalog, key: int, label: str, view: PreviewView
) -> SamplePreview:
    """Render a sample of a table or an archive."""
    schema = catalog.inventory().schema_
    if schema is None or view == "sound":
        raise InvalidInputError(f"a sample of label {label!r} in a collection has no {view} view")
    samples = catalog.select_samples(
        _create_recipe(schema), b"", part="all", shared=False, labels=[label]
    )
    if not len(rows := np.flatnonzero(samples.keys == key)[:1]):
        raise InvalidInputError(f"the sample of label {label!r} was removed or changed")
    if schema.kind == "text":
        return _render_text(samples.read_content(int(rows[0]))[:_MAX_TEXT_BYTES], view)
    if schema.kind == "image":
        frame = samples.read_frame(int(rows[0]))
        return _render_image(frame.image, frame.size, view, None)
    with catalog.cache.suspend_writes():
        (values,) = samples.read_batch(rows)
    if schema.kind == "audio":
        return _render_heat_map(values.T[::-1], view)
    return _render_values(values, schema.kind, schema.columns, view)


def _create_recipe(schema: DataSchema) -> Recipe:
    return Recipe(
        kind=schema.kind,
        shape=schema.shape or (1,),
        columns=schema.columns,
        sample_rate=schema.sample_rate,
        mean=schema.centre or (0.0,),
        std=(1.0,) * max(1, len(schema.centre)),
    )


def _render_image(
    image: Image.Image, original_size: tuple[int, int], view: PreviewView, box: Box | None
) -> SamplePreview:
    """`box` is in the pixels of `original_size`, which is a height and a width."""
    image = image.convert("RGB")
    size, max_size = np.array(image.size), np.array(_SIZES[view])
    start, extent = np.zeros(2), size.astype(float)
    corners = None
    if box:
        corners = np.array([[box["x"], box["y"]], [box["width"], box["height"]]]).cumsum(axis=0)
        corners = corners * size / original_size[::-1]
        if view == "tile":
            fraction = (_CROP_MARGIN_FACTOR * (corners[1] - corners[0]) / max_size).max()
            fraction = max(fraction, _MIN_CROP_FRACTION * size[0] / max_size[0])
            extent = np.minimum(fraction * max_size, size)
            start = np.clip(corners.mean(axis=0) - extent / 2, 0, size - extent)
    scale = (max_size / extent).min()
    if view == "full":
        scale = min(scale, max(1, _SIZES["tile"][0] / size[0]))
    width, height = np.maximum(1, np.round(extent * scale)).astype(int).tolist()
    left, top = start.tolist()
    right, bottom = np.minimum(start + extent, size).tolist()
    image = image.resize((width, height), Image.Resampling.BILINEAR, (left, top, right, bottom))
    if corners is not None:
        rectangle = ((corners - start) * scale).ravel().tolist()
        ImageDraw.Draw(image).rectangle(rectangle, outline=_BOX_COLOUR, width=3)
    return _encode_jpeg(image)


def _encode_jpeg(image: Image.Image) -> SamplePreview:
    stream = io.BytesIO()
    image.save(stream, "JPEG", quality=_JPEG_QUALITY)
    return SamplePreview("image/jpeg", stream.getvalue())


def _decode_sound(content: bytes) -> tuple[Array, int]:
    from opl.trainers.data.audio_decoding import open_audio

    kept_blocks: list[Array] = []
    with open_audio(content) as (rate_hz, blocks):
        max_length = _MAX_SOUND_SECONDS * rate_hz
        for block in blocks:
            kept_blocks.append(block)
            if sum(map(len, kept_blocks)) >= max_length:
                break
    return np.nan_to_num(np.concatenate(kept_blocks)[:max_length]), rate_hz


def _render_sound(waveform: Array, rate_hz: int, view: PreviewView) -> SamplePreview:
    if view == "sound":
        gain = 0.9 / max(float(np.abs(waveform).max()), 0.9 / _MAX_GAIN)
        stream = io.BytesIO()
        with wave.open(stream, "wb") as file:
            file.setparams((1, 2, rate_hz, 0, "NONE", ""))
            file.writeframes((waveform * gain * 32767).astype(np.int16).tobytes())
        return SamplePreview("audio/wav", stream.getvalue())
    length = max(16, round(_FFT_SECONDS * rate_hz))
    waveform = np.pad(waveform, (0, max(0, length - len(waveform))))
    width, height = _SIZES["tile"]
    starts = np.linspace(0, len(waveform) - length, width).astype(int)
    spectra = np.abs(
        np.fft.rfft(waveform[starts[:, None] + np.arange(length)] * np.hanning(length))
    )
    # Frequency is on a square-root scale, since most sounds differ in their lower bands.
    bins = (np.linspace(1, 0, height) ** 2 * (spectra.shape[1] - 1)).astype(int)
    decibels = 20 * np.log10(spectra.T[bins] + 1e-6)
    return _render_heat_map(decibels.clip(decibels.max() - _SPECTROGRAM_RANGE_DECIBELS), view)


def _render_heat_map(values: Array, view: PreviewView) -> SamplePreview:
    levels = (values - values.min()) / (np.ptp(values) or 1) * (len(_SPECTROGRAM_COLOURS) - 1)
    stops = np.arange(len(_SPECTROGRAM_COLOURS))
    channels = [np.interp(levels, stops, channel) for channel in _SPECTROGRAM_COLOURS.T]
    image = convert_to_image(np.stack(channels, axis=-1).astype(np.uint8))
    return _encode_jpeg(image.resize(_SIZES[view], Image.Resampling.BILINEAR))


def _render_values(
    values: Array, kind: DataKind, columns: tuple[str, ...], view: PreviewView
) -> SamplePreview:
    if values.dtype.kind not in "biuf":
        raise InvalidInputError(f"an array of {values.dtype.name} cannot be plotted")
    if kind == "rows" and values.size <= _MAX_TEXT_LINES[view]:
        names = columns or [f"#{index + 1}" for index in range(values.size)]
        pairs = zip(names, values.ravel().tolist(), strict=False)
        return _render_lines([f"{name:.14} {value:.5g}" for name, value in pairs], view)
    return _render_plot(np.nan_to_num(values.astype(float).reshape(len(values), -1)))


def _render_plot(series: Array) -> SamplePreview:
    """Plot each of the first columns in a band of its own, with its range written beside it."""
    series = series[:, : len(_PLOT_COLOURS)]
    band_height = _PLOT_HEIGHT / series.shape[1]
    starts = np.unique(np.linspace(0, len(series), _PLOT_WIDTH, endpoint=False).astype(int))
    x_values = np.repeat(starts * _PLOT_WIDTH / max(1, len(series) - 1), 2)
    elements = []
    for index, (column, colour) in enumerate(zip(series.T, _PLOT_COLOURS, strict=False)):
        # The extremes of each interval keep a short peak visible.
        extremes = np.stack([f.reduceat(column, starts) for f in (np.minimum, np.maximum)], axis=1)
        levels = (column.max() - extremes.ravel()) / (np.ptp(column) or 1)
        y_values = (index + 0.1 + 0.8 * levels) * band_height
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(x_values, y_values, strict=True))
        elements.append(
            f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-linejoin="round"/>'
            f'<text x="4" y="{(index + 1) * band_height - 4:.0f}" font-size="16" stroke="#fff"'
            ' stroke-width="3" paint-order="stroke">'
            f"{column.min():.3g} to {column.max():.3g}</text>"
        )
    return _create_svg(elements)


def _render_text(content: bytes, view: PreviewView) -> SamplePreview:
    text = content.decode(detect_encoding(content), "replace").replace("\0", "")
    line_count = _MAX_TEXT_LINES[view]
    return _render_lines(textwrap.wrap(text, 3 * line_count, max_lines=line_count), view)


def _render_lines(lines: list[str], view: PreviewView) -> SamplePreview:
    line_height = _PLOT_HEIGHT / (_MAX_TEXT_LINES[view] + 0.6)
    printable_lines = ("".join(filter(str.isprintable, line)) for line in lines)
    return _create_svg(
        [
            f'<text x="6" y="{(index + 1) * line_height:.0f}" font-size="{0.82 * line_height:.0f}">'
            f"{escape(line)}</text>"
            for index, line in enumerate(printable_lines)
        ]
    )


def _create_svg(elements: list[str]) -> SamplePreview:
    document = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_PLOT_WIDTH} {_PLOT_HEIGHT}"'
        ' font-family="sans-serif" fill="#17202b"><rect width="100%" height="100%" fill="#fff"/>'
        f"{''.join(elements)}</svg>"
    )
    return SamplePreview("image/svg+xml", document.encode())
