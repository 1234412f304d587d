"""Parses ONNX graphs and finds the dependencies between their tensors.

Every sequence of nodes is in execution order.
"""

import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import helper, numpy_helper

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.model import INPUT_NAME, Array, Weights

# Older releases of ONNX divide by these attributes without a check, so a zero kills the process.
DIVISOR_ATTRIBUTES = frozenset({"blocksize", "dilations", "group", "kernel_shape", "strides"})

# In values. Weights up to this size stay in the model, since shape inference may have to read them.
_MAX_INLINE_WEIGHT_SIZE = 4096

_INVALID_GRAPH_ERRORS = (
    onnx.defs.SchemaError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    # ONNX validates a graph only in part. The remaining defects fail in shape arithmetic.
    ArithmeticError,
    LookupError,
    TypeError,
    ValueError,
)


class ParsedGraph:
    """A trunk's ONNX graph. `parse_graph` shares instances, so they must not be modified."""

    def __init__(self, graph: bytes) -> None:
        try:
            self._model = onnx.load_model_from_string(graph)
        except DecodeError:
            raise InvalidInputError(
                f"the model's graph is not ONNX: its {len(graph):,} bytes cannot be decoded"
            ) from None
        self.nodes: Sequence[onnx.NodeProto] = list(self._model.graph.node)
        self.opsets = {opset.domain: opset.version for opset in self._model.opset_import}
        self.inputs = {info.name: info.type.tensor_type for info in self._model.graph.input}
        if INPUT_NAME not in self.inputs:
            raise InvalidInputError(f"the model's graph has no input named {INPUT_NAME!r}")
        self.constants: dict[str, Array] = {}
        for tensor in self._model.graph.initializer:
            subject = f"the model's constant {tensor.name!r:.80}"
            if tensor.external_data:
                raise InvalidInputError(f"{subject} must be in the graph, not in an external file")
            with translate_graph_errors(subject):
                self.constants[tensor.name] = numpy_helper.to_array(tensor)

    def find_downstream_tensors(self, names: Iterable[str]) -> set[str]:
        return find_downstream_tensors(self.nodes, names)

    def build_inference_model(
        self, output_names: Collection[str], weights: Weights
    ) -> tuple[onnx.ModelProto, Weights]:
        """Return a model that computes `output_names` from the input, and its external weights.

        All weights become constants, so that ONNX Runtime can pack them. Large ones are external,
        which avoids the copies that serialisation makes.
        """
        required_names = find_upstream_tensors(self.nodes, output_names)
        model = onnx.ModelProto(
            ir_version=self._model.ir_version, opset_import=self._model.opset_import
        )
        source_graph = self._model.graph
        graph = model.graph
        graph.name = "inference"
        graph.node.extend(node for node in self.nodes if not required_names.isdisjoint(node.output))
        for node in graph.node:
            if node.op_type == "Dropout":
                del node.input[2:]  # training_mode
        graph.input.extend(info for info in source_graph.input if info.name == INPUT_NAME)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in output_names)
        constant_names = required_names - weights.keys()
        graph.initializer.extend(
            tensor for tensor in source_graph.initializer if tensor.name in constant_names
        )
        external_weights = {}
        for name, value in weights.items():
            if name not in required_names:
                continue
            if value.size > _MAX_INLINE_WEIGHT_SIZE:
                external_weights[name] = value
                graph.initializer.append(_create_external_initializer(name, value))
            else:
                graph.initializer.append(numpy_helper.from_array(value, name))
        return model, external_weights


def _create_external_initializer(name: str, value: Array) -> onnx.TensorProto:
    return onnx.TensorProto(
        name=name,
        dims=value.shape,
        data_type=helper.np_dtype_to_tensor_dtype(value.dtype),
        data_location=onnx.TensorProto.EXTERNAL,
        external_data=[onnx.StringStringEntryProto(key="location", value="memory")],
    )


@functools.lru_cache(maxsize=8)
def parse_graph(graph: bytes) -> ParsedGraph:
    return ParsedGraph(graph)


@contextmanager
def translate_graph_errors(subject: str) -> Iterator[None]:
    """Raise the errors that a malformed graph causes as an `InvalidInputError` about `subject`."""
    try:
        yield
    except _INVALID_GRAPH_ERRORS as error:
        cause = str(error).strip().partition("\n")[0]
        raise InvalidInputError(f"{subject} is not valid: {cause:.400}") from error


def find_downstream_tensors(
    nodes: Sequence[onnx.NodeProto], names: Iterable[str], stop_op_types: Collection[str] = ()
) -> set[str]:
    """Return `names` and every tensor computed from them, except through `stop_op_types`."""
    reached_names = set(names)
    for node in nodes:
        if node.op_type not in stop_op_types and not reached_names.isdisjoint(node.input):
            reached_names.update(filter(None, node.output))
    return reached_names


def find_upstream_tensors(
    nodes: Sequence[onnx.NodeProto], names: Iterable[str], stop_op_types: Collection[str] = ()
) -> set[str]:
    """Return `names` and every tensor that they depend on, except through `stop_op_types`."""
    reached_names = set(names)
    for node in reversed(nodes):
        if node.op_type not in stop_op_types and not reached_names.isdisjoint(node.output):
            reached_names.update(filter(None, node.input))
    return reached_names


def compute_same_padding(
    mode: bytes, input_length: int, output_length: int, dilated_kernel_size: int, stride: int
) -> tuple[int, int]:
    """Return the padding before and after one axis, for the `mode` SAME_UPPER or SAME_LOWER."""
    total = max((output_length - 1) * stride + dilated_kernel_size - input_length, 0)
    before = (total + 1) // 2 if mode == b"SAME_LOWER" else total // 2
    return before, total - before
