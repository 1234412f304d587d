"""Fixtures for the tests of pretrained models."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from opl.trainers.models.builtin import build_builtin_trunk
from tests.trainers.models.factories import IMAGE_SCHEMA, create_random_array, write_onnx_file

ENCODER_GRAPH = """(int64[N, T] input_ids, int64[N, T] attention_mask, int64[N, T] token_type_ids)
    => (float[N, T, 6] states) {
    ids = Add(input_ids, token_type_ids)  words = Gather(table, ids)
    q, scale, zero = DynamicQuantizeLinear(words)  product = MatMulInteger(q, w, zero)
    levels = Cast<to = 1>(product)  both = Mul(scale, step)  mixed = Mul(levels, both)
    mask = Cast<to = 1>(attention_mask)  column = Unsqueeze<axes = [2]>(mask)
    states = Add(mixed, column) }"""


@pytest.fixture(scope="session")
def hub_root(tmp_path_factory):
    """A directory with the repositories `maker/image` and `maker/text` in the hub's layout."""
    root = tmp_path_factory.mktemp("hub")
    write_image_repository(root / "maker" / "image")
    write_text_repository(root / "maker" / "text")
    return root


def write_image_repository(directory):
    directory.mkdir(parents=True)
    scaling = {"mean": [0.5, 0.5, 0.5], "std": [0.25, 0.25, 0.25]}
    config = {"architecture": "mobilenetv2_100", "pretrained_cfg": scaling}
    (directory / "config.json").write_text(json.dumps(config))
    trunk = build_builtin_trunk("mobilenetv2", IMAGE_SCHEMA, seed=5)
    save_file(dict(trunk.weights), directory / "model.safetensors")


def write_text_repository(directory):
    constants = {
        "table": create_random_array(100, 4),
        "w": np.round(20 * create_random_array(4, 6)).astype(np.int8),
        "step": np.float32(0.05),
    }
    write_onnx_file(directory / "onnx" / "model.onnx", ENCODER_GRAPH, 11, **constants)
    (directory / "config.json").write_text("{}")
    (directory / "tokenizer.json").write_text('{"added_tokens": [{"id": 0, "content": "[PAD]"}]}')
