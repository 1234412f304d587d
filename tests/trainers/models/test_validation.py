"""Tests of the validation of malformed trunks."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import MAX_GRAPH_BYTES, MAX_GRAPH_NODES
from opl.trainers.core.model import Recipe, WeightBlock
from opl.trainers.models.validation import validate_trunk
from tests.trainers.models.factories import EXPORTED_MODELS_DIRECTORY, import_onnx_file

TRUNK = import_onnx_file(EXPORTED_MODELS_DIRECTORY / "torchscript_residual_fixed.onnx").trunk
BLOCK = TRUNK.architecture.blocks[0]
KERNEL_NAME = BLOCK.weights[0]
VARIANCE_NAME = TRUNK.architecture.statistics[0][1]
LOOP_NODE = helper.make_node("Loop", [], ["looped"], body=helper.make_graph([], "body", [], []))
EXTERNAL_TENSOR = TensorProto(name="external", data_type=1, data_location=TensorProto.EXTERNAL)


def with_graph_edit(edit_model):
    model = onnx.load_from_string(TRUNK.graph)
    edit_model(model)
    return replace(TRUNK, graph=model.SerializeToString())


def with_node(node, count=1):
    return with_graph_edit(lambda model: model.graph.node.extend([node] * count))


def with_weight(name, value):
    return replace(TRUNK, weights={**TRUNK.weights, name: value})


def with_architecture(**fields):
    return replace(TRUNK, architecture=TRUNK.architecture.model_copy(update=fields))


# By a fragment of the expected error message.
INVALID_TRUNKS = {
    "not valid ONNX": replace(TRUNK, graph=TRUNK.graph[:-9]),
    "larger than 4 MiB": replace(TRUNK, graph=bytes(MAX_GRAPH_BYTES + 1)),
    "more than 10000 operators": with_node(helper.make_node("Relu", [], []), MAX_GRAPH_NODES),
    "not standard": with_node(helper.make_node("Relu", [], [], domain="com.example")),
    "'Warp' is not in": with_node(helper.make_node("Warp", [], [])),
    "strides below 1": with_node(helper.make_node("MaxPool", [], [], strides=[1, 0])),
    "subgraph": with_node(LOOP_NODE),
    "topologically": with_node(helper.make_node("Relu", ["undefined"], ["out"])),
    "external data": with_node(helper.make_node("Constant", [], ["out"], value=EXTERNAL_TENSOR)),
    "refers to external": with_graph_edit(
        lambda model: model.graph.initializer.append(EXTERNAL_TENSOR)
    ),
    "functions": with_graph_edit(lambda model: model.functions.add(name="f")),
    "sparse": with_graph_edit(lambda model: model.graph.sparse_initializer.add()),
    "only the standard ONNX opset 17": with_graph_edit(
        lambda model: model.opset_import.add(domain="com.example")
    ),
    "only output must be 'features'": with_graph_edit(lambda model: model.graph.output.pop()),
    "not finite": with_weight(KERNEL_NAME, TRUNK.weights[KERNEL_NAME] * np.float32("nan")),
    "of type float64": with_weight(KERNEL_NAME, TRUNK.weights[KERNEL_NAME].astype(float)),
    "matches no graph input": with_weight(KERNEL_NAME, TRUNK.weights[KERNEL_NAME][:1]),
    "belongs to the head": with_weight("head.bias", np.zeros(2, np.float32)),
    "negative": with_weight(VARIANCE_NAME, -TRUNK.weights[VARIANCE_NAME]),
    "missing": replace(TRUNK, weights={}),
    "tokenizer": replace(TRUNK, tokenizer=b"{}"),
    "does not give 5 features": with_architecture(width=5),
    "does not match its recipe": with_architecture(recipe=Recipe(kind="image", shape=(8, 8, 3))),
    "recipe for image": with_architecture(recipe=Recipe(kind="image", shape=(4096, 4096, 3))),
    "names 'absent'": with_architecture(blocks=(WeightBlock(name="a", weights=("absent",)),)),
    "2 times, expected once": with_architecture(blocks=(BLOCK, BLOCK)),
    "no BatchNorm": with_architecture(statistics=(("recipe.mean", "recipe.std"),)),
}


@pytest.mark.parametrize("expected_message", INVALID_TRUNKS)
def test_invalid_trunk_raises_single_line_error(expected_message):
    with pytest.raises(InvalidInputError, match=rf"\A.*{expected_message}.*\Z"):
        validate_trunk(INVALID_TRUNKS[expected_message])


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.integers(0, len(TRUNK.graph) - 1), st.integers(0, 255))
def test_corrupted_graph_is_rejected_or_remains_valid(offset, byte):
    graph = TRUNK.graph[:offset] + bytes([byte]) + TRUNK.graph[offset + 1 :]
    with suppress(InvalidInputError):
        validate_trunk(replace(TRUNK, graph=graph))
        model = onnx.load_from_string(graph)
        assert {info.name for info in model.graph.input} == {"input", *TRUNK.weights}
