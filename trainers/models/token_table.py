"""Builds a text trunk from a Model2Vec table, which has one static vector for each token."""

import json
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.model import INPUT_NAME, Array, Recipe, Trunk
from opl.trainers.models.builder import TrunkBuilder
from opl.trainers.models.import_passes.input_adapter import (
    DEFAULT_TOKEN_COUNT,
    validate_padding_token,
)
from opl.trainers.models.options import RecipeOptions

_TABLE_NAME = "embeddings"
_CHUNK_ROW_COUNT = 2048  # the float table is never in memory as a whole
_MAX_LEVEL = 127


def build_token_table_trunk(weights_file: Any, tokenizer: bytes, options: RecipeOptions) -> Trunk:
    """Return a trunk whose features are the sum of a text's token vectors, scaled to length 1.

    `weights_file` is an open safetensors file. The table is stored in 8 bits.
    """
    if other_names := set(weights_file.keys()) - {_TABLE_NAME}:
        raise InvalidInputError(
            f"expected only the weight {_TABLE_NAME}, got {min(other_names):.80}"
        )
    validate_padding_token(tokenizer)
    tokenizer_config = json.loads(tokenizer)
    tokenizer_config["post_processor"] = None  # the table expects no start or end token
    levels, scales = _quantise_table(weights_file.get_slice(_TABLE_NAME))
    special_ids = [token["id"] for token in tokenizer_config["added_tokens"] if token["special"]]
    scales[special_ids] = 0  # padding and unknown tokens

    token_count = options.size[0] if options.size else DEFAULT_TOKEN_COUNT
    builder = TrunkBuilder(Recipe(kind="text", shape=(token_count,)))
    builder.weights |= {"token.levels": levels, "token.scales": scales}
    add_node = builder.add_node
    vectors = add_node("Cast", add_node("Gather", "token.levels", INPUT_NAME), to=TensorProto.FLOAT)
    vectors = add_node("Mul", vectors, add_node("Gather", "token.scales", INPUT_NAME))
    total = add_node("ReduceSum", vectors, builder.add_constant([1]), keepdims=0)
    length = add_node("ReduceL2", total, axes=[1])
    add_node("Div", total, add_node("Max", length, builder.add_constant(1e-12, np.float32)))
    trunk = builder.build_trunk(
        "model2vec", levels.shape[1], frozen_reason="a table of token vectors is not trained"
    )
    return replace(trunk, tokenizer=json.dumps(tokenizer_config, ensure_ascii=False).encode())


def _quantise_table(table: Any) -> tuple[Array, Array]:
    """Return the safetensors slice `table` as int8 rows, and a column of their scales."""
    row_count, width = table.get_shape()
    levels = np.empty((row_count, width), np.int8)
    scales = np.empty((row_count, 1), np.float32)
    for start in range(0, row_count, _CHUNK_ROW_COUNT):
        rows = slice(start, min(start + _CHUNK_ROW_COUNT, row_count))
        vectors = table[rows].astype(np.float32)
        scales[rows] = np.abs(vectors).max(axis=1, keepdims=True).clip(1e-12) / _MAX_LEVEL
        levels[rows] = np.rint(vectors / scales[rows])
    return levels, scales
