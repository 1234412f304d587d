"""Serialisation of arrays, vectors and models, for the wire and the disk.

Each `unpack_*` function validates its input and raises `InvalidInputError` if that is malformed.
"""

import json
from collections.abc import Callable

import numpy as np
import safetensors
import safetensors.numpy
from pydantic import TypeAdapter, ValidationError

from opl.protocol.errors import InvalidInputError, format_validation_error
from opl.protocol.limits import MAX_LABELS
from opl.protocol.schema import normalise_label
from opl.protocol.shards import ModelManifest, ModelPartName
from opl.trainers.core.model import (
    Architecture,
    Array,
    Head,
    Model,
    OutOfDistributionBounds,
    Trunk,
    Weights,
    is_valid_cell_width,
)

_INT8_GROUP_SIZE = 64  # values that share one scale
_MAX_INT8_SCALE = 1e36  # multiplied by any int8, this still fits a float32
_UNSTORED_DEVIATION = 0.15  # typical of a log distance, for bounds that record none
_LABEL_LIST_ADAPTER = TypeAdapter(list[str], config={"defer_build": True})


def pack_arrays(arrays: Weights) -> bytes:
    """Serialise named arrays in the safetensors format."""
    return safetensors.numpy.save(
        {name: np.asarray(array, order="C") for name, array in arrays.items()}
    )


def unpack_arrays(content: bytes) -> dict[str, Array]:
    """Parse safetensors into finite arrays, sorted by name."""
    try:
        arrays = safetensors.numpy.load(content)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InvalidInputError(
            f"cannot parse {len(content)} bytes as safetensors arrays: {error!s:.200}"
        ) from None
    # The library's order is random, and the order of a model's weights must be deterministic.
    arrays = dict(sorted(arrays.items()))
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise InvalidInputError(f"array {name!r:.80} has values that are not finite")
    return arrays


def get_validated_array(arrays: Weights, name: str, shape: tuple[int, ...]) -> Array:
    """Return `arrays[name]`, which must exist and be float32 of `shape`."""
    array = arrays.get(name)
    if array is None or array.shape != shape or array.dtype != np.float32:
        actual = "no such array" if array is None else f"{array.dtype} of shape {array.shape!s:.80}"
        raise InvalidInputError(f"array {name!r} must be float32 of shape {shape}, got {actual}")
    return array


def get_validated_index(arrays: Weights, name: str, size: int) -> int | None:
    """Return the optional scalar `arrays[name]`, which must be an index below `size`."""
    if (array := arrays.get(name)) is None:
        return None
    if array.shape or array.dtype.kind != "i" or not 0 <= array < size:
        raise InvalidInputError(
            f"array {name!r} must be an integer below {size}, got {array!s:.80}"
        )
    return int(array)


def pack_bfloat16(values: Array) -> bytes:
    """Round float32 `values` to bfloat16, which has half the size and the same range."""
    rounded = values.view(np.uint32) + np.uint32(0x8000)
    rounded >>= 16
    return rounded.astype("<u2").tobytes()


def unpack_bfloat16(content: bytes, size: int) -> Array:
    """Decode `size` bfloat16 values as finite float32."""
    _validate_vector_length(content, "bfloat16", size, expected_bytes=2 * size)
    values: Array = np.left_shift(np.frombuffer(content, "<u2"), 16, dtype=np.uint32)
    values = values.view(np.float32)
    if not np.isfinite(values).all():
        invalid_count = size - np.count_nonzero(np.isfinite(values))
        raise InvalidInputError(f"{invalid_count} of {size} bfloat16 values are not finite")
    return values


def pack_int8(values: Array) -> bytes:
    """Quantise `values`: a bfloat16 scale for each group, then a signed byte for each value."""
    groups = np.pad(values, (0, -values.size % _INT8_GROUP_SIZE)).reshape(-1, _INT8_GROUP_SIZE)
    # 126.5 instead of 127 leaves headroom for the rounding of the scale.
    packed_scales = pack_bfloat16(np.abs(groups).max(axis=1) / np.float32(126.5))
    groups /= unpack_bfloat16(packed_scales, len(groups)).clip(1e-30)[:, None]
    quantised: bytes = np.rint(groups).astype(np.int8).tobytes()
    return packed_scales + quantised[: values.size]


def compute_int8_size(size: int) -> int:
    """Return the length in bytes that `pack_int8` produces for `size` values."""
    group_count = (size + _INT8_GROUP_SIZE - 1) // _INT8_GROUP_SIZE
    return size + 2 * group_count


def unpack_int8(content: bytes, size: int) -> Array:
    """Decode `size` values from the output of `pack_int8` as finite float32."""
    _validate_vector_length(content, "int8", size, expected_bytes=compute_int8_size(size))
    scale_bytes = len(content) - size
    scales = unpack_bfloat16(content[:scale_bytes], scale_bytes // 2)
    largest_scale = np.abs(scales).max(initial=0)
    if largest_scale > _MAX_INT8_SCALE:
        raise InvalidInputError(
            f"int8 scale {largest_scale:g} exceeds {_MAX_INT8_SCALE:g}, "
            "and could give values that are not finite"
        )
    quantised = np.frombuffer(content, np.int8, offset=scale_bytes)
    values: Array = quantised * scales.repeat(_INT8_GROUP_SIZE)[:size]
    return values


def _validate_vector_length(content: bytes, encoding: str, size: int, expected_bytes: int) -> None:
    if len(content) != expected_bytes:
        raise InvalidInputError(
            f"{encoding} vector has the wrong shape: expected {expected_bytes} bytes "
            f"for {size} values, got {len(content)}"
        )


def pack_model(model: Model) -> dict[ModelPartName, bytes]:
    """Serialise `model` as the parts that a `ModelManifest` lists."""
    trunk = model.trunk
    return {
        "architecture": trunk.architecture.model_dump_json().encode(),
        "graph": trunk.graph,
        "tokenizer": trunk.tokenizer,
        "weights": pack_arrays(trunk.weights),
        "head": pack_head(model.head),
    }


def unpack_model(
    manifest: ModelManifest, read_shard: Callable[[str], bytes], trunk: Trunk | None = None
) -> Model:
    """Assemble the model that `manifest` describes. If `trunk` is given, read only the head."""
    if trunk is None:
        trunk = Trunk(
            architecture=unpack_architecture(manifest, read_shard),
            graph=manifest.assemble_part("graph", read_shard),
            tokenizer=manifest.assemble_part("tokenizer", read_shard),
            weights=unpack_arrays(manifest.assemble_part("weights", read_shard)),
        )
    head = unpack_head(manifest.assemble_part("head", read_shard), trunk.architecture.width)
    return Model(trunk, head)


def unpack_architecture(
    manifest: ModelManifest, read_shard: Callable[[str], bytes]
) -> Architecture:
    try:
        return Architecture.model_validate_json(manifest.assemble_part("architecture", read_shard))
    except ValidationError as error:
        raise InvalidInputError(
            f"invalid model architecture: {format_validation_error(error)}"
        ) from None


def pack_head(head: Head) -> bytes:
    labels = np.frombuffer(json.dumps(head.labels).encode(), np.uint8)
    bounds_arrays = head.bounds.get_arrays() if head.bounds else {}
    return pack_arrays(
        {"labels": labels, "weight": head.weight, "bias": head.bias, **bounds_arrays}
    )


def unpack_head(content: bytes, width: int) -> Head:
    arrays = unpack_arrays(content)
    labels_json = arrays["labels"].tobytes() if "labels" in arrays else b""
    return build_validated_head(labels_json, arrays, width)


def build_validated_head(labels_json: str | bytes, arrays: Weights, width: int) -> Head:
    """Build a head from `weight`, `bias` and the optional bounds in `arrays`."""
    try:
        labels = tuple(map(normalise_label, _LABEL_LIST_ADAPTER.validate_json(labels_json)))
    except ValueError:
        # The labels are not quoted, because they may be private.
        raise InvalidInputError(
            f"head labels ({len(labels_json)} bytes) are not a JSON list of valid label names"
        ) from None
    label_count = len(labels)
    if len(set(labels)) != label_count or label_count > MAX_LABELS:
        raise InvalidInputError(
            f"a head must have at most {MAX_LABELS} labels and no duplicates, "
            f"got {label_count} labels of which {len(set(labels))} are distinct"
        )
    weight = get_validated_array(arrays, "weight", (label_count, width))
    bias = get_validated_array(arrays, "bias", (label_count,))
    bounds = _build_validated_bounds(arrays, label_count, width) if "centres" in arrays else None
    return Head(labels, weight, bias, bounds)


def _build_validated_bounds(
    arrays: Weights, label_count: int, width: int
) -> OutOfDistributionBounds:
    centres = get_validated_array(arrays, "centres", (label_count, width))
    axes = arrays.get("axes")
    limits = get_validated_array(arrays, "limits", (label_count, 2 if axes is None else 3))
    if axes is None:
        deviations = np.full_like(limits, _UNSTORED_DEVIATION)
        return OutOfDistributionBounds(centres, limits, deviations)
    cell_width = axes.shape[1] if axes.ndim == 2 and axes.dtype == np.float16 else 0
    if cell_width != width and not is_valid_cell_width(cell_width, width):
        raise InvalidInputError(
            f"array 'axes' must be float16 rows of the {width} features or of one cell, "
            f"got {axes.dtype} of shape {axes.shape!s:.80}"
        )
    deviations = get_validated_array(arrays, "deviations", limits.shape)
    if (deviations <= 0).any():
        raise InvalidInputError(f"array 'deviations' must be positive, got {deviations.min():g}")
    slopes = get_validated_array(arrays, "slopes", centres.shape) if "slopes" in arrays else None
    return OutOfDistributionBounds(
        centres, limits, deviations, axes, slopes, get_validated_index(arrays, "level_index", width)
    )
