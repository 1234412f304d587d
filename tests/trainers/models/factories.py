"""Small models, schemas and ONNX files for tests."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

from opl.protocol.schema import DataSchema
from opl.trainers.core.model import Head, Model
from opl.trainers.engines.load import load_engine
from opl.trainers.models.builtin import build_builtin_trunk
from opl.trainers.models.importer import import_model
from opl.trainers.models.options import RecipeOptions

EXPORTED_MODELS_DIRECTORY = Path(__file__).parent / "exported"
IMAGE_SCHEMA = DataSchema(kind="image", shape=(32, 32, 3))
AUDIO_SCHEMA = DataSchema(kind="audio", shape=(64, 40), sample_rate=8000)
SERIES_SCHEMA = DataSchema(kind="series", shape=(32, 3), columns=("x", "y", "z"))
ROWS_SCHEMA = DataSchema(kind="rows", shape=(4,), columns=("a", "b", "c", "d"))
TEXT_SCHEMA = DataSchema(kind="text", shape=())
ENGINE = load_engine("ort", 1)


def create_random_array(*shape):
    """Return standard normal values that are the same for each call with `shape`."""
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def create_builtin_model(name, schema, labels=("ant", "bee", "cow")):
    trunk = build_builtin_trunk(name, schema, seed=0)
    weight = 0.05 * create_random_array(len(labels), trunk.architecture.width)
    return Model(trunk, Head(labels, weight, create_random_array(len(labels))))


def write_onnx_file(path, graph, opset=17, metadata=None, **constants):
    """Write `graph`, in ONNX's text format, with `constants` as its initializers."""
    header = f'<ir_version: 8, opset_import: ["" : {opset}, "ai.onnx.ml" : 1]>'
    model = parser.parse_model(f"{header} test {graph}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()
    )
    onnx.helper.set_model_props(model, metadata or {})
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def import_onnx_file(path, schema=None, **options):
    return import_model(path, RecipeOptions(**options), schema)


def compute_logits(model, inputs):
    return model.head.compute_logits(ENGINE.create_extractor(model.trunk)(inputs))


def compute_softmax(logits):
    return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))


def get_block_names(model):
    return model.trunk.architecture.block_names


def count_trainable_parameters(trunk):
    names = (name for block in trunk.architecture.blocks for name in block.weights)
    return sum(trunk.weights[name].size for name in names)
