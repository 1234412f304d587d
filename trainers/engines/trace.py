"""Evaluates a trunk's graph with symbolic tensors, for one batch size.

Each node is first taken unchanged, which gives its outputs' shapes, or their values if they are
constant. A node that depends on a trained weight is then restated by its gradient rule.
"""

import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.model import FEATURES_NAME, INPUT_NAME, Array, Trunk
from opl.trainers.engines.graph import DIVISOR_ATTRIBUTES, parse_graph, translate_graph_errors
from opl.trainers.engines.rules import RULES
from opl.trainers.engines.rules.call import GradientRule, OperatorCall
from opl.trainers.engines.rules.normalisation import compute_batch_moments, normalise_channels
from opl.trainers.engines.runtime import OrtSession
from opl.trainers.engines.symbolic.operand import FLOAT32, DType, OperatorNode, Shape
from opl.trainers.engines.symbolic.program import SymbolicProgram, to_type_proto
from opl.trainers.engines.symbolic.tensor import SymbolicTensor, create_constant

# These use their rule even without a trained input, so that scaling the input costs no transpose.
SCALING_OP_TYPES = frozenset({"Add", "Div", "Mul", "Sub", "Transpose"})

# Sizes are in values.
_MAX_FOLDED_SIZE = 1 << 14  # of a constant-folded node's outputs; covers shapes, indices and masks
_MAX_SHAPE_DATA_SIZE = 64  # of a constant input whose values are passed to shape inference
_TENSOR_SIZE_LIMIT = 1 << 62

_UNNAMED_OUTPUT_TYPE = ((0,), FLOAT32)  # for an optional output that a node omits
_RANDOM_OP_TYPE_PREFIXES = ("Random", "Bernoulli", "Multinomial", "Dropout")


class GraphTrace:
    """The symbolic tensors of a trunk, by name. Those in `trained_names` require gradients."""

    def __init__(
        self,
        trunk: Trunk,
        batch_size: int,
        trained_names: Collection[str] = (),
        *,
        shared_statistics: bool = True,
        rules: Mapping[str, GradientRule] = RULES,
    ) -> None:
        self._rules = rules
        self.graph = parse_graph(trunk.graph)
        self._architecture = trunk.architecture
        self._batch_size = batch_size
        self._is_training = bool(trained_names)
        self._uses_shared_statistics = shared_statistics
        # The batch's mean and variance at each trained BatchNorm.
        self.statistics: dict[str, SymbolicTensor] = {}
        self.tensors = {
            name: create_constant(value, value.dtype)
            for name, value in self.graph.constants.items()
        }
        for name, value in trunk.weights.items():
            self.tensors[name] = SymbolicTensor(
                value.shape, value.dtype, name, requires_gradient=name in trained_names
            )
        input_shape = (batch_size, *trunk.architecture.recipe.shape)
        input_dtype = _to_numpy_dtype(self.graph.inputs[INPUT_NAME].elem_type)
        self.tensors[INPUT_NAME] = SymbolicTensor(input_shape, input_dtype, INPUT_NAME)

    def __getitem__(self, name: str) -> SymbolicTensor:
        if name not in self.tensors:
            raise InvalidInputError(f"the model's graph uses the undefined tensor {name!r:.80}")
        return self.tensors[name]

    def mark_as_input(self, name: str) -> None:
        """Make the nodes traced after this call read the tensor `name` from a graph input."""
        self.tensors[name] = SymbolicTensor(self[name].shape, self[name].dtype, name)

    def get_features(self) -> SymbolicTensor:
        """Return the trunk's output, after validating its shape and type."""
        features = self[FEATURES_NAME]
        expected_shape = (self._batch_size, self._architecture.width)
        if features.shape != expected_shape:
            raise InvalidInputError(
                f"the model's features have the shape {features.shape}, expected {expected_shape}"
            )
        if features.dtype != FLOAT32:
            raise InvalidInputError(
                f"the model's features have the type {features.dtype}, expected {FLOAT32}"
            )
        return features

    def trace_nodes(self, nodes: Iterable[onnx.NodeProto]) -> None:
        """Add the outputs of `nodes` to `tensors`."""
        for node in nodes:
            with translate_graph_errors(f"the model's operator {node.op_type:.80}"):
                self._trace_node(node)

    def _trace_node(self, node: onnx.NodeProto) -> None:
        inputs = [self[name] if name else None for name in node.input]
        attributes = {
            attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute
        }
        detached_outputs = _infer_outputs(node, inputs, attributes, self.graph.opsets)
        self.tensors.update(zip(node.output, detached_outputs, strict=True))
        if self._needs_rule(node.op_type, inputs, detached_outputs[0]):
            call = OperatorCall(node.op_type, inputs, attributes, detached_outputs)
            self.tensors.update(zip(node.output, self._apply_rule(node, call), strict=False))

    def _needs_rule(
        self, op_type: str, inputs: list[SymbolicTensor | None], output: SymbolicTensor
    ) -> bool:
        if output.dtype.kind != "f" or output.value is not None or not output.size:
            return False
        if self._is_training and op_type in SCALING_OP_TYPES and output.dtype == FLOAT32:
            return True
        return any(tensor.requires_gradient for tensor in filter(None, inputs))

    def _apply_rule(self, node: onnx.NodeProto, call: OperatorCall) -> list[SymbolicTensor]:
        if node.domain or call.op_type not in self._rules:
            raise InvalidInputError(
                f"the operator {call.op_type} has no gradient, "
                "so the layers before it cannot be trained"
            )
        statistic_names = tuple(node.input[3:])
        if (
            call.op_type == "BatchNormalization"
            and statistic_names in self._architecture.statistics
            and (call[1].requires_gradient or call[2].requires_gradient)
        ):
            mean_name, variance_name = statistic_names
            moments = compute_batch_moments(call)
            self.statistics[mean_name] = moments.mean.reshape(-1)
            self.statistics[variance_name] = moments.variance.reshape(-1)
            if not self._uses_shared_statistics:
                return [normalise_channels(call, moments)]
        outputs = self._rules[call.op_type](call)
        return [outputs] if isinstance(outputs, SymbolicTensor) else list(outputs)


def trace_trunk(trunk: Trunk, batch_size: int) -> GraphTrace:
    """Trace all of `trunk` with no trained weight, which validates it and gives every shape."""
    trace = GraphTrace(trunk, batch_size)
    trace.trace_nodes(trace.graph.nodes)
    trace.get_features()
    return trace


def has_trained_batch_norm(trace: GraphTrace, trained_names: tuple[str, ...]) -> bool:
    return any(
        node.op_type == "BatchNormalization" and node.input[1] in trained_names
        for node in trace.graph.nodes
    )


def _infer_outputs(
    node: onnx.NodeProto,
    inputs: Sequence[SymbolicTensor | None],
    attributes: Mapping[str, Any],
    opsets: Mapping[str, int],
) -> list[SymbolicTensor]:
    """Return a tensor with no gradient for each output of `node`. Small constants are folded."""
    for name in DIVISOR_ATTRIBUTES & attributes.keys():
        if np.min(attributes[name]) < 1:
            raise ValueError(f"{name} must be positive, got {attributes[name]!r:.80}")
    present_inputs = list(filter(None, inputs))
    einsum_shape = _infer_einsum_shape(node.op_type, present_inputs, attributes)
    if einsum_shape is None:
        output_types = _infer_output_types(node, inputs, opsets)
    else:
        output_types = [(einsum_shape, FLOAT32)]

    static_value = _get_static_value(node.op_type, inputs, attributes)
    if static_value is not None:
        return [create_constant(static_value, static_value.dtype)]

    operator = OperatorNode(node.op_type, inputs, attributes, node.domain, len(output_types))
    outputs = [
        SymbolicTensor(shape, dtype, operator, index)
        for index, (shape, dtype) in enumerate(output_types)
    ]
    if (
        all(tensor.value is not None for tensor in present_inputs)
        and sum(output.size for output in outputs) <= _MAX_FOLDED_SIZE
        and not node.op_type.startswith(_RANDOM_OP_TYPE_PREFIXES)
    ):
        values = _evaluate_constant_model(SymbolicProgram(outputs).to_onnx_bytes(opsets))
        return [create_constant(value, value.dtype) for value in values]
    return outputs


def _get_static_value(
    op_type: str, inputs: Sequence[SymbolicTensor | None], attributes: Mapping[str, Any]
) -> Array | None:
    """Return an operator's output if its attributes and input shapes determine it."""
    if op_type == "Constant" and "value" in attributes:
        return numpy_helper.to_array(attributes["value"])
    if op_type == "Shape" and inputs[0]:
        return np.array(inputs[0].shape[attributes.get("start") : attributes.get("end")], np.int64)
    if op_type == "Size" and inputs[0]:
        return np.array(inputs[0].size, np.int64)
    return None


@functools.lru_cache(maxsize=512)
def _evaluate_constant_model(model: bytes) -> list[Array]:
    return OrtSession(model, 1, optimise=False).run({})


def _infer_einsum_shape(
    op_type: str, inputs: Sequence[SymbolicTensor], attributes: Mapping[str, Any]
) -> Shape | None:
    """Return the shape of an explicit Einsum, which older releases of ONNX do not infer."""
    if op_type != "Einsum" or inputs[0].dtype != FLOAT32:
        return None
    equation = attributes["equation"].decode().replace(" ", "")
    input_terms, arrow, output_term = equation.partition("->")
    if not arrow or "." in input_terms:
        return None
    lengths = [length for tensor in inputs for length in tensor.shape]
    # Sorted, so that the greatest length of a broadcast axis takes precedence.
    axis_lengths = dict(sorted(zip(input_terms.replace(",", ""), lengths, strict=True)))
    return tuple(axis_lengths[axis] for axis in output_term)


def _infer_output_types(
    node: onnx.NodeProto, inputs: Sequence[SymbolicTensor | None], opsets: Mapping[str, int]
) -> list[tuple[Shape, DType]]:
    """Run ONNX's shape inference on `node`."""
    named_inputs = {name: tensor for name, tensor in zip(node.input, inputs, strict=True) if tensor}
    input_values = {
        name: numpy_helper.from_array(tensor.value)
        for name, tensor in named_inputs.items()
        if tensor.value is not None and tensor.size <= _MAX_SHAPE_DATA_SIZE
    }
    schema = onnx.defs.get_schema(node.op_type, opsets.get(node.domain, 0), node.domain)
    input_types = {name: to_type_proto(tensor) for name, tensor in named_inputs.items()}
    input_types[""] = onnx.TypeProto()  # for omitted optional inputs
    opset_imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    output_types = shape_inference.infer_node_outputs(
        schema, node, input_types, input_values, None, opset_imports
    )
    return [
        _to_static_type(node, output_types.get(name)) if name else _UNNAMED_OUTPUT_TYPE
        for name in node.output
    ]


def _to_static_type(node: onnx.NodeProto, type_proto: onnx.TypeProto | None) -> tuple[Shape, DType]:
    """Return the shape and dtype of an output of `node`, whose every length must be known."""
    if type_proto is not None and type_proto.tensor_type.HasField("shape"):
        tensor_type = type_proto.tensor_type
        shape = tuple(
            dimension.dim_value if dimension.HasField("dim_value") else -1
            for dimension in tensor_type.shape.dim
        )
        if min(shape, default=0) >= 0 and math.prod(shape) < _TENSOR_SIZE_LIMIT:
            return shape, _to_numpy_dtype(tensor_type.elem_type)
    raise InvalidInputError(
        f"the output shape of the model's operator {node.op_type} cannot be known in advance"
    )


def _to_numpy_dtype(element_type: int) -> DType:
    return np.dtype(helper.tensor_dtype_to_np_dtype(element_type))
