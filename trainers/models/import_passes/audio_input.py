"""Infers the recipe of an imported audio model that takes a waveform or a published front end."""

from opl.protocol.schema import AudioFrontEnd, DataSchema
from opl.trainers.core.model import Recipe
from opl.trainers.data.sound import FRAMES_PER_SECOND, WIDEBAND_RATE_HZ
from opl.trainers.models.import_passes.mutable_graph import PartialShape
from opl.trainers.models.options import RecipeOptions

_WHISPER_FRAME_COUNT = 3000
_USUAL_BAND_COUNTS: dict[AudioFrontEnd, int] = {"decibel": 64, "whisper": 80, "kaldi": 128}
# AudioSet's statistics, by which models with Kaldi's filter bank scale to a deviation of 0.5.
_KALDI_SCALING = {"mean": (-4.2677393,), "std": (2 * 4.5689974,)}


def select_front_end(
    input_shape: PartialShape, options: RecipeOptions, is_extractor: bool
) -> AudioFrontEnd:
    """Choose by the shape of one sample. A classifier's spectrogram is `relative` by default."""
    lengths = [length for length in input_shape if length != 1]
    if options.front_end:
        return options.front_end
    if len(lengths) == 1:
        return "waveform"
    if not is_extractor:
        return "relative"
    if _WHISPER_FRAME_COUNT in lengths:
        return "whisper"
    band_count = min(filter(None, lengths), default=0)
    return next(
        (name for name, count in _USUAL_BAND_COUNTS.items() if count == band_count), "relative"
    )


def infer_audio_recipe(
    input_shape: PartialShape, front_end: AudioFrontEnd, options: RecipeOptions, schema: DataSchema
) -> Recipe | None:
    """Return the recipe for any `front_end` but `relative`, or None if `input_shape` is unfit."""
    lengths = [length for length in input_shape if length != 1]
    sample_rate = options.sample_rate or WIDEBAND_RATE_HZ
    frame_count = (options.size or schema.shape)[0]
    fields = {"kind": "audio", "sample_rate": sample_rate, "front_end": front_end}
    if front_end == "waveform":
        if len(lengths) != 1:
            return None
        shape = (lengths[0] or frame_count * sample_rate // FRAMES_PER_SECOND, 1)
        layout = "channels_last" if input_shape[-1] == 1 else "channels_first"
        return Recipe.model_validate({**fields, "shape": shape, "layout": layout})
    if len(lengths) != 2 or front_end not in _USUAL_BAND_COUNTS:
        return None
    first_length, second_length = lengths
    if first_length or second_length:  # the bands are the shorter or the only fixed axis
        is_bands_first = first_length is not None and first_length < (second_length or 1024)
    else:
        is_bands_first = front_end != "kaldi"
    layout = options.layout or ("channels_first" if is_bands_first else "channels_last")
    row_count, band_count = lengths[::-1] if layout == "channels_first" else lengths
    size = options.size or ()
    default_band_count = size[1] if len(size) == 2 else _USUAL_BAND_COUNTS[front_end]
    if front_end == "whisper":
        frame_count = _WHISPER_FRAME_COUNT
    shape = (row_count or frame_count, band_count or default_band_count)
    scaling = _KALDI_SCALING if front_end == "kaldi" else {}
    return Recipe.model_validate({**fields, "shape": shape, "layout": layout, **scaling})
