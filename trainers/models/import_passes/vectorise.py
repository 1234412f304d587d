"""Makes a graph that is correct only for one sample apply to each sample of a batch.

Such a graph may drop, flatten or reduce the batch axis. A tensor of shape (first, *rest) for one
sample becomes (batch * first, *rest), the form that convolutions and unary operators take anyway.
Other operators get a separate batch axis in front, and their axes are shifted past it.
"""

from collections.abc import Sequence

import numpy as np
import onnx

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.model import Array
from opl.trainers.models.import_passes.mutable_graph import (
    MutableGraph,
    get_node_attribute,
    remove_node_attributes,
)

_RESHAPING_OP_TYPES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze"})
_BROADCASTING_OP_TYPES = frozenset(
    {"Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Mean", "Where", "PRelu", "MatMul"}
    | {"Greater", "Less", "Equal"}
)
_DEFAULT_AXES = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "LpNormalization", "LayerNormalization"), -1),
    **dict.fromkeys(("Concat", "Split", "Gather", "ArgMax"), 0),
}
_AXES_INPUT_INDICES = {"ReduceSum": 1, "Slice": 3}


def vectorise_graph(graph: MutableGraph, sample: Array) -> None:
    """Rewrite `graph`, whose constants are folded, given `sample`, a batch of one."""
    varying_names = graph.find_downstream_tensors(graph.inputs)
    types = graph.infer_types(sample)

    def get_shape(name: str) -> list[int]:
        shape = types[name].shape if name in types else (None,)
        if not all(shape):
            raise InvalidInputError(f"tensor {name!r:.80} has no fixed shape")
        return [dimension for dimension in shape if dimension]

    def add_reshape(name: str, shape: Sequence[int], output_name: str = "") -> str:
        result = graph.add_node("Reshape", name, graph.add_constant([-1, *shape], np.int64))
        graph.nodes[-1].output[0] = output_name or result
        return output_name or result

    for node in graph.pop_nodes():
        input_shapes = {name: get_shape(name) for name in node.input if name in varying_names}
        if input_shapes and node.op_type in _RESHAPING_OP_TYPES:
            add_reshape(node.input[0], get_shape(node.output[0])[1:], node.output[0])
            continue
        min_rank = 0
        if node.op_type in _BROADCASTING_OP_TYPES and input_shapes:
            output_shape = get_shape(node.output[0])
            min_rank = len(output_shape)
            shapes = (output_shape, *input_shapes.values())
            needs_batch_axis = any(shape[:1] != [1] or len(shape) != min_rank for shape in shapes)
        else:
            needs_batch_axis = bool(input_shapes) and _shift_axes(
                graph, node, len(next(iter(input_shapes.values())))
            )
        if not needs_batch_axis:
            graph.nodes.append(node)
            continue
        for index, name in enumerate(node.input):
            if name in input_shapes:
                shape = [1] * (min_rank - len(input_shapes[name])) + input_shapes[name]
                if node.op_type == "MatMul" and index == 1 and len(input_shapes[name]) == 1:
                    shape = [*input_shapes[name], 1]  # a vector on the right is a column
                node.input[index] = add_reshape(name, shape)
        output_names = list(node.output)
        node.output[:] = [f"{graph.namespace}.batched.{name}" for name in output_names]
        graph.nodes.append(node)
        for batched_name, name in zip(node.output, output_names, strict=True):
            add_reshape(batched_name, get_shape(name)[1:], name)
    graph.output = add_reshape(graph.output, [size for size in get_shape(graph.output) if size > 1])
    graph.prune_unused()


def _shift_axes(graph: MutableGraph, node: onnx.NodeProto, rank: int) -> bool:
    """Move the axes of `node` past a new first axis. Return False if it takes no axes."""

    def shift_axes(axes: Sequence[int]) -> list[int]:
        return [axis % rank + 1 for axis in axes]

    def set_attribute(name: str, value: int | list[int]) -> None:
        remove_node_attributes(node, name)
        node.attribute.append(onnx.helper.make_attribute(name, value))

    if not rank:
        return False
    if node.op_type in _DEFAULT_AXES:
        (axis,) = shift_axes([get_node_attribute(node, "axis", _DEFAULT_AXES[node.op_type])])
        set_attribute("axis", axis)
    elif node.op_type == "Transpose":
        set_attribute("perm", [0, *shift_axes(get_node_attribute(node, "perm", range(rank)[::-1]))])
    elif index := _AXES_INPUT_INDICES.get(node.op_type):
        node.input.extend([""] * (index + 1 - len(node.input)))
        axes = graph.constants.get(node.input[index], np.zeros(0)).tolist()
        default_count = rank
        if node.op_type == "Slice":
            default_count = len(graph.constants.get(node.input[1], ()))
        node.input[index] = graph.add_constant(shift_axes(axes or range(default_count)), np.int64)
    elif node.op_type.startswith("Reduce"):
        set_attribute("axes", shift_axes(get_node_attribute(node, "axes") or range(rank)))
    else:
        return False
    return True
