"""The built-in models. Name, schema and seed determine every byte, so none has to be sent."""

from collections.abc import Callable
from dataclasses import dataclass

from opl.protocol.errors import InvalidInputError
from opl.protocol.schema import DataSchema
from opl.trainers.core.model import Recipe, Trunk
from opl.trainers.models import networks, random_features
from opl.trainers.models.builder import TrunkBuilder
from opl.trainers.models.options import BUILTIN_MODELS, get_default_model_source

# Approximate statistics of photographs, for pixel values from 0 to 255.
_PIXEL_MEAN = 120.0
_PIXEL_STD = 64.0


@dataclass(frozen=True)
class _BuiltinModelSpec:
    build_layers: Callable[[TrunkBuilder, str], int]
    # Images keep their height and width within these bounds, rounded down to a multiple.
    min_image_side: int = 8
    max_image_side: int = 32  # does not limit a size that the user requests
    image_side_multiple: int = 1


_MODEL_SPECS = {
    "cnn": _BuiltinModelSpec(networks.build_cnn),
    "vgg16": _BuiltinModelSpec(networks.build_vgg16, min_image_side=32),
    "resnet26": _BuiltinModelSpec(networks.build_resnet26, image_side_multiple=4),
    "mobilenetv2": _BuiltinModelSpec(
        networks.build_mobilenetv2, min_image_side=32, max_image_side=224
    ),
    "cnn1d": _BuiltinModelSpec(networks.build_cnn1d),
    "mlp": _BuiltinModelSpec(networks.build_mlp),
    "kernels": _BuiltinModelSpec(random_features.build_kernels),
    "projections": _BuiltinModelSpec(random_features.build_projections),
}


def build_builtin_trunk(
    name: str, schema: DataSchema, seed: int, image_size: tuple[int, int] | None = None
) -> Trunk:
    """Build the untrained trunk `name`, sized for `schema` or, if given, for `image_size`."""
    if schema.kind not in BUILTIN_MODELS.get(name, ()):
        suitable_names = [other for other, kinds in BUILTIN_MODELS.items() if schema.kind in kinds]
        choices = " or ".join(suitable_names) or get_default_model_source(schema.kind)
        raise InvalidInputError(f"model {name} does not support {schema.kind} data; use {choices}")
    spec = _MODEL_SPECS[name]
    builder = TrunkBuilder(_create_recipe(spec, schema, image_size), seed)
    width = spec.build_layers(builder, builder.add_input_scaling())
    return builder.build_trunk(name, width)


def _create_recipe(
    spec: _BuiltinModelSpec, schema: DataSchema, image_size: tuple[int, int] | None
) -> Recipe:
    if schema.kind == "image":
        requested_size = image_size or [min(side, spec.max_image_side) for side in schema.shape[:2]]
        supported_size = [
            max(side - side % spec.image_side_multiple, spec.min_image_side)
            for side in requested_size
        ]
        shape = (*supported_size, schema.shape[2])
        return Recipe(kind="image", shape=shape, mean=(_PIXEL_MEAN,), std=(_PIXEL_STD,))
    return Recipe(
        kind=schema.kind,
        shape=schema.shape,
        columns=schema.columns,
        rate_hz=schema.rate_hz,
        sample_rate=schema.sample_rate,
        mean=schema.centre or (0.0,),
        std=tuple(deviation or 1.0 for deviation in schema.spread) or (1.0,),
    )
