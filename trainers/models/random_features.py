"""Trunks that need no training: random kernels for series, and random projections for rows.

Every feature is bounded or logarithmic in the input, because one node's values can be a thousand
times another's. The weights come from raw random bits through exactly rounded operations only, so
every processor produces the same bytes.
"""

import math

import numpy as np
from onnx import TensorProto

from opl.trainers.core.model import Array
from opl.trainers.models.builder import TrunkBuilder
from opl.trainers.models.recipes import MEAN_WEIGHT_NAME, STD_WEIGHT_NAME

_MAX_MAGNITUDE = 1e9  # of a scaled input; keeps every sum finite

_PROJECTION_COUNT = 768
_MAX_LINEAR_WIDTH = 1024  # more columns are projected to this many
_LINEAR_RANGE = 2.0  # in standard deviations; larger values are compressed logarithmically
_MIN_FREQUENCY = 0.85  # in radians per standard deviation; the highest is 4 times this
_FINE_PROJECTION_COUNT = 128
_FINE_RESOLUTION = 1e-3  # in standard deviations
_FINE_GAIN = 0.25

_KERNEL_LENGTH = 9
_DILATION_COUNT = 8
_KERNELS_PER_GROUP = 20  # for each dilation, of the signal and of its difference
_MAX_COLUMNS_PER_KERNEL = 8
_THRESHOLD_OCTAVES = (-6, 0)  # powers of 2, in standard deviations
_MIN_AMPLITUDE = 1e-4  # in standard deviations; a constant column has a finite logarithm
_MIN_FRAME_LENGTH = 8  # of the spectrum, in steps
_MAX_FRAME_LENGTH = 128
_MAX_SPECTRUM_WIDTH = 384
_LEVEL_PROJECTION_COUNT = 48
_MAX_LEVEL_WIDTH = 512
# The gains give each type of feature a similar variance within a label.
_PROPORTION_GAIN = 5.0
_CREST_GAIN = 0.7
_LEVEL_GAIN = 0.5


def build_projections(builder: TrunkBuilder, tensor: str) -> int:
    """Add each column, and nonlinear functions of random sums of a few columns.

    See Rahimi and Recht, *Random Features for Large-Scale Kernel Machines*, 2007.
    """
    (column_count,) = builder.recipe.shape
    tensor = _add_clip(builder, tensor)
    values = _add_compression(builder, tensor, _LINEAR_RANGE, gain=_LINEAR_RANGE)
    linear, linear_width = _add_width_limit(builder, values, column_count, _MAX_LINEAR_WIDTH)
    # The logarithm of the uncentred values resolves a node whose values are all near zero.
    offsets = builder.add_node("Div", MEAN_WEIGHT_NAME, STD_WEIGHT_NAME)
    uncentred = _add_clip(builder, builder.add_node("Add", tensor, offsets))
    fine_values = _add_compression(builder, uncentred, _FINE_RESOLUTION, gain=_FINE_GAIN)
    builder.add_node(
        "Concat",
        linear,
        *_add_projections(builder, values, column_count, _PROJECTION_COUNT),
        *_add_projections(builder, fine_values, column_count, _FINE_PROJECTION_COUNT),
        axis=1,
    )
    return linear_width + _PROJECTION_COUNT + _FINE_PROJECTION_COUNT


def build_kernels(builder: TrunkBuilder, tensor: str) -> int:
    """Add statistics of random dilated convolutions, and each column's spectrum and level.

    See Dempster, Petitjean and Webb, *ROCKET*, 2020, and Tan et al., *MultiRocket*, 2022.
    """
    step_count, column_count = builder.recipe.shape
    tensor = _add_clip(builder, tensor)
    centred = builder.add_node("Sub", tensor, builder.add_node("ReduceMean", tensor, axes=[2]))
    shift = builder.add_constant([0, 0, 1, 0, 0, 0])
    delayed = builder.add_node(
        "Slice",
        builder.add_node("Pad", centred, shift, mode="edge"),
        *(builder.add_constant([value]) for value in (0, step_count, 2)),
    )
    signals = (centred, builder.add_node("Sub", centred, delayed))
    max_dilation = max(1, (step_count - 1) // (_KERNEL_LENGTH - 1))
    features = []
    for dilation_index in range(_DILATION_COUNT):
        dilation = round(max_dilation ** (dilation_index / (_DILATION_COUNT - 1)))
        span = (_KERNEL_LENGTH - 1) * dilation
        for signal_index, signal in enumerate(signals):
            # Padding makes a kernel sensitive to the position of a pattern in the window.
            is_padded = (dilation_index + signal_index) % 2 == 0 or 2 * span > step_count
            features += _add_kernel_group(builder, signal, dilation, span // 2 * is_padded)
    width = len(features) * _KERNELS_PER_GROUP

    frame_length = min(
        step_count // 4, _MAX_FRAME_LENGTH, 2 * (_MAX_SPECTRUM_WIDTH // column_count)
    )
    if frame_length >= _MIN_FRAME_LENGTH:
        features.append(_add_spectrum(builder, centred, frame_length))
        width += column_count * (frame_length // 2)

    levels = [
        _add_compression(builder, _add_reduction(builder, op_type, tensor), 1.0, gain=1.0)
        for op_type in ("ReduceMean", "ReduceMin", "ReduceMax")
    ]
    all_levels = builder.add_node("Concat", *levels, axis=1)
    linear, linear_width = _add_width_limit(builder, all_levels, 3 * column_count, _MAX_LEVEL_WIDTH)
    for projections in _add_projections(builder, levels[0], column_count, _LEVEL_PROJECTION_COUNT):
        features.append(_add_gain(builder, projections, _LEVEL_GAIN))
    builder.add_node("Concat", *features, linear, axis=1)
    return width + _LEVEL_PROJECTION_COUNT + linear_width


def _add_kernel_group(builder: TrunkBuilder, signal: str, dilation: int, padding: int) -> list[str]:
    """Add three statistics of each kernel's output.

    They are the proportion above a threshold, the log amplitude and the log crest factor.
    """
    column_count = builder.recipe.shape[1]
    taps = _draw_centred_integers(builder, (_KERNELS_PER_GROUP, column_count, _KERNEL_LENGTH))
    taps = _KERNEL_LENGTH * taps - taps.sum(axis=2, keepdims=True)
    max_column_count = min(column_count, _MAX_COLUMNS_PER_KERNEL)
    masks = _draw_column_masks(builder, _KERNELS_PER_GROUP, column_count, max_column_count)
    taps *= masks[:, :, None]
    output = builder.add_node(
        "Conv",
        signal,
        _add_weight(builder, _normalise_rows(taps)),
        dilations=[dilation],
        kernel_shape=[_KERNEL_LENGTH],
        pads=[padding, padding],
    )
    thresholds = _draw_normal(builder, _KERNELS_PER_GROUP)
    thresholds *= _draw_log_uniform(builder, _KERNELS_PER_GROUP, *_THRESHOLD_OCTAVES)
    is_above = builder.add_node("Greater", output, _add_weight(builder, thresholds[:, None]))
    indicator = builder.add_node("Cast", is_above, to=TensorProto.FLOAT)
    proportion = _add_reduction(builder, "ReduceMean", indicator)

    amplitude = _add_mean_amplitude(builder, builder.add_node("Abs", output))
    peak = builder.add_node("Relu", _add_reduction(builder, "ReduceMax", output))
    crest = builder.add_node("Div", peak, amplitude)
    return [
        _add_gain(builder, proportion, _PROPORTION_GAIN),
        builder.add_node("Log", amplitude),
        _add_compression(builder, crest, 0.5, gain=_CREST_GAIN),
    ]


def _add_spectrum(builder: TrunkBuilder, signal: str, frame_length: int) -> str:
    """Add each column's log amplitude at each frequency, averaged over Hann-windowed frames."""
    steps = np.arange(frame_length)
    angles = 2 * np.pi / frame_length * np.outer(np.arange(1, frame_length // 2 + 1), steps)
    window = np.hanning(frame_length + 2)[1:-1]
    signal = builder.add_node("Unsqueeze", signal, builder.add_constant([1]))
    squares = []
    for wave in (np.cos(angles), np.sin(angles)):
        # Rounding removes the last bits, in which math libraries differ. Adding 0 turns -0 into 0.
        basis = np.round(wave * window * 4096) / 4096 + 0.0
        part = builder.add_node(
            "Conv",
            signal,
            _add_weight(builder, basis[:, None, None, :]),
            kernel_shape=[1, frame_length],
            strides=[1, frame_length // 4],
        )
        squares.append(builder.add_node("Mul", part, part))
    magnitudes = builder.add_node("Sqrt", builder.add_node("Add", *squares))
    spectrum = builder.add_flatten(
        builder.add_node("Log", _add_mean_amplitude(builder, magnitudes))
    )
    return _add_gain(builder, spectrum, 1 / math.sqrt(builder.recipe.shape[1]))


def _add_mean_amplitude(builder: TrunkBuilder, magnitudes: str) -> str:
    mean = _add_reduction(builder, "ReduceMean", magnitudes)
    return builder.add_node("Add", mean, builder.add_constant(_MIN_AMPLITUDE, np.float32))


def _add_projections(
    builder: TrunkBuilder, tensor: str, column_count: int, feature_count: int
) -> list[str]:
    """Add `feature_count` features: half cosines of random projections, and half magnitudes."""
    count = feature_count // 2
    phases = 2 * math.pi * _draw_uniform(builder, count)
    frequencies = _draw_log_uniform(builder, count, 0, 2) * _MIN_FREQUENCY
    features = []
    for op_type, gains, biases in (
        ("Cos", frequencies, phases),
        ("Abs", np.ones(count), _draw_normal(builder, count)),
    ):
        integers = _draw_centred_integers(builder, (count, column_count))
        integers *= _draw_column_masks(builder, count, column_count, column_count)
        weight = _add_weight(builder, _normalise_rows(integers) * gains[:, None])
        projected = builder.add_node("Gemm", tensor, weight, _add_weight(builder, biases), transB=1)
        features.append(builder.add_node(op_type, projected))
    return features


def _add_width_limit(
    builder: TrunkBuilder, tensor: str, width: int, max_width: int
) -> tuple[str, int]:
    """Return `tensor` and its width, after a random projection if it exceeds `max_width`."""
    if width <= max_width:
        return tensor, width
    weight = _normalise_rows(_draw_centred_integers(builder, (max_width, width)))
    return builder.add_node("Gemm", tensor, _add_weight(builder, weight), transB=1), max_width


def _add_compression(builder: TrunkBuilder, tensor: str, linear_range: float, gain: float) -> str:
    """Add `gain * asinh(tensor / linear_range)`, which is logarithmic beyond `linear_range`."""
    compressed = builder.add_node("Asinh", _add_gain(builder, tensor, 1 / linear_range))
    return _add_gain(builder, compressed, gain)


def _add_gain(builder: TrunkBuilder, tensor: str, gain: float) -> str:
    if gain == 1:
        return tensor
    return builder.add_node("Mul", tensor, builder.add_constant(gain, np.float32))


def _add_clip(builder: TrunkBuilder, tensor: str) -> str:
    limits = (builder.add_constant(sign * _MAX_MAGNITUDE, np.float32) for sign in (-1, 1))
    return builder.add_node("Clip", tensor, *limits)


def _add_reduction(builder: TrunkBuilder, op_type: str, tensor: str) -> str:
    """Reduce the last axis, which is time."""
    return builder.add_node(op_type, tensor, axes=[-1], keepdims=0)


def _add_weight(builder: TrunkBuilder, value: Array) -> str:
    name = f"random.{len(builder.weights)}"
    builder.weights[name] = value.astype(np.float32)
    return name


def _normalise_rows(integers: Array) -> Array:
    """Scale each row of `integers` to a norm of 1. An integer sum does not depend on its order."""
    axes = tuple(range(1, integers.ndim))
    squared_norms = np.square(integers).sum(axis=axes, keepdims=True, dtype=np.int64)
    rows: Array = integers.astype(np.float32) / np.sqrt(squared_norms.clip(1)).astype(np.float32)
    return rows


def _draw_column_masks(
    builder: TrunkBuilder, row_count: int, column_count: int, max_count: int
) -> Array:
    """Return (rows, columns) masks that select about 1 to `max_count` columns, log-uniformly."""
    octave_count = max_count.bit_length()
    counts = np.floor(_draw_log_uniform(builder, row_count, 0, octave_count)).clip(1, max_count)
    draws = builder.draw_integers((row_count, column_count), np.uint16)
    masks: Array = draws < (counts[:, None] - 1) / max(1, column_count - 1) * (1 << 16)
    first_column = int(builder.draw_integers((1,), np.uint16)[0])
    masks[np.arange(row_count), (first_column + np.arange(row_count)) % column_count] = True
    return masks


def _draw_centred_integers(builder: TrunkBuilder, shape: tuple[int, ...]) -> Array:
    """Return odd integers with a nearly normal distribution and a deviation of 256."""
    sums = builder.draw_integers((3, *shape), np.uint8).sum(axis=0, dtype=np.int32)
    integers: Array = 2 * sums - 3 * 255
    return integers


def _draw_normal(builder: TrunkBuilder, count: int) -> Array:
    return _draw_centred_integers(builder, (count,)) / 256


def _draw_uniform(builder: TrunkBuilder, count: int) -> Array:
    values: Array = builder.draw_integers((count,), np.uint16) / (1 << 16)
    return values


def _draw_log_uniform(builder: TrunkBuilder, count: int, min_power: int, max_power: int) -> Array:
    """Return values from 2**`min_power` to 2**`max_power`, as many in each octave."""
    fractions, powers = np.modf((max_power - min_power) * _draw_uniform(builder, count))
    values: Array = np.ldexp(1 + fractions, powers.astype(np.int32) + min_power)
    return values
