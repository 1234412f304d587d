"""The front ends that convert a waveform to the input of an audio model.

| `Recipe.front_end` | One row of the input |
|---|---|
| `relative` | Log-mel bands relative to the clip's peak, for the built-in models |
| `wideband` | Whisper's bands at a common gain, a pooling weight, the level, and bands over 8 kHz |
| `whisper`, `kaldi`, `decibel` | Log-mel bands as published models expect them |
| `waveform` | One value from -1 to 1 |
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache

import numpy as np

from opl.protocol.errors import InvalidInputError
from opl.protocol.schema import DataSchema
from opl.trainers.core.model import Array, Recipe
from opl.trainers.data.limits import MAX_AUDIO_RATE_HZ, MAX_AUDIO_SECONDS, MIN_AUDIO_RATE_HZ

FRAMES_PER_SECOND = 100
_FRAME_SECONDS = 0.025
_MAX_FRAMES = MAX_AUDIO_SECONDS * FRAMES_PER_SECOND
_MAX_MEL_BANDS = 512
_MIN_POWER = 1e-10
_CHUNK_FRAME_COUNT = 64  # limits the memory of a transform at ultrasonic rates

# The schema of a recording.
_SCHEMA_BAND_COUNT = 40
_SCHEMA_FRAME_COUNTS = (64, 128, 256, 512)
WIDEBAND_RATE_HZ = 16_000
_NARROWBAND_RATE_HZ = 8000
_MIN_INFERRED_SECONDS = 0.1

# The `relative` front end.
_MIN_FREQUENCY_HZ = 20
_DYNAMIC_RANGE_DB = 80  # below a clip's peak; mapped to -2 to 2
_MIN_PEAK_POWER = 1e-6  # -60 dB of full scale; a quieter clip is not amplified further

# The columns of the `wideband` front end. A frame of padding is all zeros.
WHISPER_BAND_COUNT = 80
WEIGHT_COLUMN = 80  # from 0 to 1, and lower for a frame far below the clip's peak
LEVEL_COLUMN = 81  # followed by the bands above 8 kHz
WIDEBAND_COLUMN_COUNT = 128
# Levels are log10 of a band's power, in which a typical recording peaks at 1.
_WHISPER_LEVEL_RANGE = 8
_TARGET_PEAK_LEVEL = 1.5
_MAX_LEVEL_GAIN = 3.0  # a fainter clip stays faint, so that hiss does not resemble rain
_HALF_WEIGHT_LEVEL_DROP = 4.0
_PASSBAND_FRACTION = 0.92  # of the Nyquist frequency; above it, recorders' filters differ
_HIGH_BANDS_PER_OCTAVE = 12
_HIGH_BAND_MARGIN = 10**0.5  # exceeds the fluctuation of a band of white noise
_HIGH_BAND_RANGE = 1e-7  # the lowest reference, relative to the clip's highest spectral density
_HIGH_BAND_SCALE = 0.5
_LEVEL_SCALE = 0.25

_KALDI_PREEMPHASIS = 0.97
_DECIBEL_RANGE = 120


def infer_audio_schema(value_count: int, sample_rate: float) -> DataSchema:
    """Return the schema of a recording, rounded so that similar recordings give the same one."""
    frame_count = value_count / sample_rate * FRAMES_PER_SECOND
    standard_count = next(
        (count for count in _SCHEMA_FRAME_COUNTS if frame_count <= count), _SCHEMA_FRAME_COUNTS[-1]
    )
    schema_rate = WIDEBAND_RATE_HZ if sample_rate >= WIDEBAND_RATE_HZ else _NARROWBAND_RATE_HZ
    shape = (standard_count, _SCHEMA_BAND_COUNT)
    return DataSchema(kind="audio", shape=shape, sample_rate=schema_rate)


def is_probably_waveform(shape: tuple[int, ...], rate_hz: float) -> bool:
    """Return whether an array is a recording, and not a window of some other sensor's values."""
    is_mono_or_stereo = len(shape) == 1 or shape[1:] in ((1,), (2,))
    is_fast = rate_hz >= _NARROWBAND_RATE_HZ
    return is_mono_or_stereo and is_fast and shape[0] >= _MIN_INFERRED_SECONDS * rate_hz


def infer_waveform_schema(shape: tuple[int, ...], rate_hz: float) -> DataSchema:
    """Validate a waveform array of `shape`, whose `rate_hz` is 0 if unknown, and describe it."""
    if len(shape) not in (1, 2) or shape[0] < shape[-1]:
        raise InvalidInputError(
            f"audio must have shape (samples,) or (samples, channels), got {shape}"
        )
    if not rate_hz:
        raise InvalidInputError(
            "the waveform array has no sample rate; give sample_rate in the call or as an array "
            "in the .npz file, or set data.sample_rate"
        )
    validate_audio_rate(rate_hz)
    if shape[0] > MAX_AUDIO_SECONDS * rate_hz:
        raise InvalidInputError(
            f"audio is too long; cut it into clips of under {MAX_AUDIO_SECONDS} s"
        )
    return infer_audio_schema(shape[0], rate_hz)


def validate_audio_rate(sample_rate: float) -> None:
    if not MIN_AUDIO_RATE_HZ <= sample_rate <= MAX_AUDIO_RATE_HZ:
        raise InvalidInputError(
            f"sample rate must be {MIN_AUDIO_RATE_HZ} to {MAX_AUDIO_RATE_HZ} Hz, "
            f"got {sample_rate:.10g}"
        )


def is_valid_audio_recipe(recipe: Recipe) -> bool:
    row_count, column_count = recipe.shape
    if recipe.sample_rate < MIN_AUDIO_RATE_HZ:
        return False
    if recipe.front_end == "waveform":
        return column_count == 1
    if recipe.front_end == "wideband" and column_count != WIDEBAND_COLUMN_COUNT:
        return False
    return row_count <= _MAX_FRAMES and column_count <= _MAX_MEL_BANDS


def to_waveform(array: Array) -> Array:
    """Convert (samples,) or (samples, channels) of any type to mono float32 from -1 to 1."""
    with np.errstate(over="ignore"):
        waveform = np.nan_to_num(array.astype(np.float32), posinf=0, neginf=0)
    if array.dtype.kind == "u":  # silence is half of the range
        waveform -= 2 ** (8 * array.dtype.itemsize - 1)
    if array.dtype.kind in "iu":
        waveform /= 2 ** (8 * array.dtype.itemsize - 1)
    waveform = waveform.clip(-(2**15), 2**15)  # some programs write floats on an integer scale
    return waveform if array.ndim == 1 else waveform.mean(axis=1)


def convert_waveform(blocks: Iterable[Array], sample_rate: int, recipe: Recipe) -> Array:
    """Return the model's input for the loudest part of the mono waveform in `blocks`."""
    row_count, band_count = recipe.shape
    if recipe.front_end == "wideband":
        segment = _find_loudest_segment(blocks, row_count / FRAMES_PER_SECOND, sample_rate)
        return _pad_rows(_compute_wideband(segment, sample_rate, recipe.sample_rate), row_count)
    if sample_rate != recipe.sample_rate:
        blocks = _resample_blocks(blocks, sample_rate, recipe.sample_rate)
        sample_rate = recipe.sample_rate
    if recipe.front_end == "relative":
        # The extra zero keeps a very short clip from being empty after resampling.
        waveform = np.concatenate([*blocks, np.zeros(1, np.float32)])
        return compute_log_mel(waveform, sample_rate, recipe.shape)
    if recipe.front_end == "waveform":
        segment = _find_loudest_segment(blocks, row_count / sample_rate, sample_rate)
        return _pad_rows(segment[:, None], row_count)
    seconds = row_count / FRAMES_PER_SECOND
    if recipe.front_end == "kaldi":
        segment = _find_loudest_segment(blocks, seconds + _FRAME_SECONDS, sample_rate)
        return _pad_rows(_compute_kaldi_bands(segment, sample_rate, band_count), row_count)
    segment = _find_loudest_segment(blocks, seconds, sample_rate)
    segment = _pad_rows(segment[:, None], round(seconds * sample_rate))[:, 0]
    compute = _compute_whisper_bands if recipe.front_end == "whisper" else _compute_decibel_bands
    return _pad_rows(compute(segment, sample_rate, band_count), row_count)


def _resample_blocks(blocks: Iterable[Array], input_rate: int, output_rate: int) -> Iterator[Array]:
    import soxr  # other kinds of data do not need it

    stream = soxr.ResampleStream(input_rate, output_rate, 1, quality="MQ")
    yield from map(stream.resample_chunk, blocks)
    yield stream.resample_chunk(np.zeros(0, np.float32), last=True)


def _pad_rows(rows: Array, row_count: int) -> Array:
    padded = np.zeros((row_count, rows.shape[1]), np.float32)
    padded[: len(rows)] = rows[:row_count]
    return padded


def _find_loudest_segment(blocks: Iterable[Array], seconds: float, sample_rate: int) -> Array:
    """Return at most `seconds` of the waveform, holding only a few times as much in memory."""
    length = max(1, round(seconds * sample_rate))
    hop_length = min(length, sample_rate // FRAMES_PER_SECOND)
    candidates: list[Array] = []
    pending = np.zeros(0, np.float32)

    def extract_candidate() -> Array:
        start = _find_loudest_start(pending - pending.mean(), length, hop_length)
        return pending[start : start + length].copy()

    for block in blocks:
        pending = np.concatenate([pending, block])
        if len(pending) >= 3 * length:
            candidates = [max([*candidates, extract_candidate()], key=np.var)]
            pending = pending[-length:]
    if not len(pending):  # a very short clip after resampling
        return np.zeros(1, np.float32)
    return max([*candidates, extract_candidate()], key=np.var)


def _find_loudest_start(waveform: Array, length: int, hop_length: int) -> int:
    """Return the index of the first of the `length` values with the most energy."""
    excess_length = len(waveform) - length
    if excess_length <= 0:
        return 0
    hops = waveform[: len(waveform) // hop_length * hop_length].reshape(-1, hop_length)
    hop_energies = np.einsum("ij,ij->i", hops, hops)
    # The weights centre a short sound, as padding would.
    weights = np.hanning(length // hop_length + 2)[1:-1] + 1
    segment_energies = np.convolve(hop_energies, weights, mode="valid")
    return min(int(segment_energies.argmax()) * hop_length, excess_length)


def _compute_power(frames: Array, window: Array, fft_size: int) -> Array:
    spectrum = np.fft.rfft(frames * window, fft_size)
    power: Array = spectrum.real**2 + spectrum.imag**2
    return power


def _compute_centred_bands(
    waveform: Array, sample_rate: int, frame_length: int, filters: Array
) -> Array:
    """Return the outputs of `filters` for Hann windows that are centred on every 10 ms."""
    frame_count = max(1, len(waveform) * FRAMES_PER_SECOND // sample_rate)
    starts = np.arange(frame_count) * sample_rate // FRAMES_PER_SECOND
    padded = np.pad(waveform, frame_length // 2, mode="reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, frame_length)
    window = np.hanning(frame_length + 1)[:-1].astype(np.float32)
    chunks = np.split(starts, range(_CHUNK_FRAME_COUNT, frame_count, _CHUNK_FRAME_COUNT))
    return np.concatenate(
        [_compute_power(frames[chunk], window, frame_length) @ filters for chunk in chunks]
    )


def _create_triangles(positions: Array, edges: Array) -> Array:
    """Return triangular filters (positions, bands). Each spans three consecutive `edges`."""
    rising = (positions[:, None] - edges[:-2]) / np.diff(edges)[:-1]
    falling = (edges[2:] - positions[:, None]) / np.diff(edges)[1:]
    triangles: Array = np.minimum(rising, falling).clip(0).astype(np.float32)
    return triangles


def _to_htk_mels(frequencies_hz: Array | float) -> Array:
    mels: Array = np.log1p(np.asarray(frequencies_hz) / 700)
    return mels


# The built-in models


def compute_log_mel(waveform: Array, sample_rate: int, shape: tuple[int, ...]) -> Array:
    """Return the log-mel spectrogram of the loudest segment, with `shape` (frames, bands).

    Values are relative to the segment's peak, because microphones differ in gain. A shorter
    waveform is centred in zeros.
    """
    frame_count, band_count = shape
    hop_length = sample_rate // FRAMES_PER_SECOND
    frame_length = round(sample_rate * _FRAME_SECONDS)
    segment_length = (frame_count - 1) * hop_length + frame_length
    waveform = waveform - waveform.mean()
    segment = waveform[_find_loudest_start(waveform, segment_length, hop_length) :][:segment_length]
    padding_length = segment_length - len(segment)
    segment = np.pad(segment, (padding_length // 2, padding_length - padding_length // 2))
    window, fft_size, filters = _build_filter_bank(sample_rate, frame_length, band_count)
    frames = np.lib.stride_tricks.sliding_window_view(segment, frame_length)[::hop_length]
    power = _compute_power(frames, window, fft_size) @ filters
    peak_power = max(power.max(), _MIN_PEAK_POWER)
    relative_power = np.maximum(power / peak_power, 10 ** (-_DYNAMIC_RANGE_DB / 10))
    log_mel: Array = np.log10(relative_power) * (40 / _DYNAMIC_RANGE_DB) + 2
    return log_mel.astype(np.float32, copy=False)


@lru_cache(maxsize=4)
def _build_filter_bank(
    sample_rate: int, frame_length: int, band_count: int
) -> tuple[Array, int, Array]:
    """Return a window with unit gain, the FFT size, and triangular filters (frequencies, bands)."""
    fft_size = 1 << (frame_length - 1).bit_length()
    mels = _to_htk_mels(np.fft.rfftfreq(fft_size, 1 / sample_rate))
    edges = np.linspace(_to_htk_mels(_MIN_FREQUENCY_HZ), mels[-1], band_count + 2)
    window = np.hanning(frame_length)
    return (2 * window / window.sum()).astype(np.float32), fft_size, _create_triangles(mels, edges)


# Published models


def _compute_kaldi_bands(waveform: Array, sample_rate: int, band_count: int) -> Array:
    """Return Kaldi's log filter bank with a Hann window, as AST and related models take it."""
    frame_length = round(sample_rate * _FRAME_SECONDS)
    _, fft_size, filters = _build_filter_bank(sample_rate, frame_length, band_count)
    waveform = np.pad(waveform, (0, max(0, frame_length - len(waveform))))
    frames = np.lib.stride_tricks.sliding_window_view(waveform, frame_length)
    frames = frames[:: sample_rate // FRAMES_PER_SECOND]
    frames = frames - frames.mean(axis=1, keepdims=True)
    frames = frames - _KALDI_PREEMPHASIS * np.concatenate([frames[:, :1], frames[:, :-1]], axis=1)
    power = _compute_power(frames, np.hanning(frame_length), fft_size) @ filters
    bands: Array = np.log(np.maximum(power, np.finfo(np.float32).eps))
    return bands


def _compute_decibel_bands(waveform: Array, sample_rate: int, band_count: int) -> Array:
    """Return torchaudio's mel spectrogram in decibels, with windows of 32 ms."""
    frame_length = round(0.032 * sample_rate)
    mel_edges = np.linspace(0, _to_htk_mels(sample_rate / 2), band_count + 2)
    frequencies_hz = np.fft.rfftfreq(frame_length, 1 / sample_rate)
    filters = _create_triangles(frequencies_hz, 700 * np.expm1(mel_edges))
    power = _compute_centred_bands(waveform, sample_rate, frame_length, filters)
    decibels: Array = 10 * np.log10(np.maximum(power, _MIN_POWER))
    return decibels.clip(decibels.max() - _DECIBEL_RANGE)


def _compute_whisper_bands(waveform: Array, sample_rate: int, band_count: int) -> Array:
    frame_length = round(sample_rate * _FRAME_SECONDS)
    filters = _create_whisper_filters(sample_rate, frame_length, band_count)
    power = _compute_centred_bands(waveform, sample_rate, frame_length, filters)
    return _scale_whisper_levels(np.log10(np.maximum(power, _MIN_POWER)))


def _scale_whisper_levels(levels: Array) -> Array:
    scaled: Array = levels.clip(levels.max() - _WHISPER_LEVEL_RANGE) / 4 + 1
    return scaled


def _create_whisper_filters(sample_rate: int, frame_length: int, band_count: int) -> Array:
    """Return Slaney's mel filters up to 8 kHz, whose outputs do not depend on `sample_rate`."""
    # The scale is linear up to 15 mels, which are 1 kHz, and logarithmic from there.
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(WIDEBAND_RATE_HZ / 2000) / log_step, band_count + 2)
    edges_hz = 1000 * np.where(mels < 15, mels / 15, np.exp((mels - 15) * log_step))
    filters = _create_triangles(np.fft.rfftfreq(frame_length, 1 / sample_rate), edges_hz)
    gains = 2 / (edges_hz[2:] - edges_hz[:-2]) * (WIDEBAND_RATE_HZ / sample_rate) ** 2
    scaled_filters: Array = filters * gains.astype(np.float32)
    return scaled_filters


# The default trunk


def _compute_wideband(waveform: Array, sample_rate: int, model_rate: int) -> Array:
    """Return the `wideband` rows of a waveform at its own `sample_rate`.

    A band above 8 kHz counts only by its excess over the spectral density at 4 to 8 kHz. Most
    sounds have none, so they give the same rows whether or not a recorder's rate captures it.
    """
    frame_length = round(sample_rate * _FRAME_SECONDS)
    filters = _create_wideband_filters(sample_rate, frame_length, model_rate)
    power = _compute_centred_bands(waveform - waveform.mean(), sample_rate, frame_length, filters)
    power = np.maximum(power, _MIN_POWER)
    mel_power, reference, high_power = np.split(power, [WHISPER_BAND_COUNT, LEVEL_COLUMN], axis=1)
    mel_levels = np.log10(mel_power)
    gain = min(_TARGET_PEAK_LEVEL - mel_levels.max(), _MAX_LEVEL_GAIN)
    frame_levels = np.log10(power.max(axis=1, keepdims=True))
    level_drops = (frame_levels.max() - frame_levels).clip(max=_WHISPER_LEVEL_RANGE)
    weights = 1 / (1 + np.exp(2 * (level_drops - _HALF_WEIGHT_LEVEL_DROP)))
    reference = _HIGH_BAND_MARGIN * np.maximum(reference, _HIGH_BAND_RANGE * power.max())
    excess = np.log10(high_power / reference).clip(0)
    mel_bands = _scale_whisper_levels(mel_levels + gain)
    levels = _LEVEL_SCALE * (frame_levels - np.log10(_MIN_POWER))  # 0 in silence, as in padding
    return np.hstack([mel_bands, weights, levels, _HIGH_BAND_SCALE * excess])


@lru_cache(maxsize=2)
def _create_wideband_filters(sample_rate: int, frame_length: int, model_rate: int) -> Array:
    """Return Whisper's filters, one for 4 to 8 kHz, and those above. All give spectral density."""
    frequencies_hz = np.fft.rfftfreq(frame_length, 1 / sample_rate)
    mel_filters = _create_whisper_filters(sample_rate, frame_length, WHISPER_BAND_COUNT)
    mel_filters[frequencies_hz > _PASSBAND_FRACTION * model_rate / 2] = 0
    edge_count = WIDEBAND_COLUMN_COUNT - LEVEL_COLUMN + 1
    edges_hz = WIDEBAND_RATE_HZ / 2 * 2 ** (np.arange(edge_count) / _HIGH_BANDS_PER_OCTAVE)
    reference_edges_hz = WIDEBAND_RATE_HZ * np.array([2, 3, 4]) / 8
    upper_filters = np.hstack(
        [_create_triangles(frequencies_hz, edges) for edges in (reference_edges_hz, edges_hz)]
    )
    # Like each of Whisper's, a filter's taps sum to the width of a frequency bin in seconds.
    total = _FRAME_SECONDS * (WIDEBAND_RATE_HZ / sample_rate) ** 2
    upper_filters *= total / upper_filters.sum(axis=0).clip(1)
    return np.hstack([mel_filters, upper_filters])
