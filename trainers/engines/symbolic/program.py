"""Collects the nodes that given outputs depend on, estimates their memory and serialises them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx
from onnx import helper, numpy_helper

from opl.trainers.engines.symbolic.operand import Operand, OperatorNode, apply_operator

_IR_VERSION = 9  # every supported ONNX Runtime reads this version
# Freed buffers fragment the arena, and operators allocate scratch space.
_WORKING_SET_FACTOR = 2
_SESSION_BYTES_PER_NODE = 6000

# Operators that are cheap enough to run again in the backward pass.
_RECOMPUTABLE_OP_TYPES = frozenset(
    {"Add", "Clip", "Gather", "HardSigmoid", "LeakyRelu", "Mul", "Relu", "Reshape"}
)
_MAX_RECOMPUTATION_DEPTH = 8  # in operators


class SymbolicProgram:
    """The nodes that compute `outputs`, in execution order, and the graph inputs that they read."""

    def __init__(self, outputs: Sequence[Operand]) -> None:
        self._outputs = [
            output if output.node else apply_operator("Identity", [output]) for output in outputs
        ]
        self.feeds: dict[str, Operand] = {}
        nodes: set[OperatorNode] = set()
        stack = list(self._outputs)
        while stack:
            operand = stack.pop()
            if isinstance(operand.source, str):
                self.feeds[operand.source] = operand
            elif isinstance(operand.source, OperatorNode) and operand.source not in nodes:
                nodes.add(operand.source)
                stack.extend(filter(None, operand.source.inputs))
        self.nodes = sorted(nodes, key=lambda node: node.sequence_number)

    def recompute_activations(self, first_backward_sequence_number: int) -> None:
        """Save memory by recomputing cheap activations in the backward pass.

        The backward pass is the nodes from `first_backward_sequence_number` on.
        """
        forward_nodes = [
            node for node in self.nodes if node.sequence_number < first_backward_sequence_number
        ]
        backward_nodes = self.nodes[len(forward_nodes) :]
        self.nodes = _ActivationRecomputation(forward_nodes, backward_nodes).nodes

    def compute_peak_bytes(self) -> int:
        """Return the greatest total size of the node outputs that are live at one time."""
        live_buffer_sizes = {_get_buffer_key(output): output.nbytes for output in self._outputs}
        live_bytes = peak_bytes = sum(live_buffer_sizes.values())
        for node in reversed(self.nodes):
            for operand in filter(None, node.inputs):
                key = _get_buffer_key(operand)
                if key and key not in live_buffer_sizes:
                    live_buffer_sizes[key] = operand.nbytes
                    live_bytes += operand.nbytes
            peak_bytes = max(peak_bytes, live_bytes)
            for output_index in range(node.output_count):
                live_bytes -= live_buffer_sizes.pop((node, output_index), 0)
        return peak_bytes

    def estimate_working_set_bytes(self) -> int:
        """Return the memory that one run requires, excluding its inputs."""
        session_bytes = _SESSION_BYTES_PER_NODE * len(self.nodes)
        return _WORKING_SET_FACTOR * self.compute_peak_bytes() + session_bytes

    def to_onnx_bytes(self, opsets: Mapping[str, int]) -> bytes:
        """Serialise the program as an ONNX model. Equal constants share one initializer."""
        model = onnx.ModelProto(ir_version=_IR_VERSION)
        for domain, version in {**opsets, "com.microsoft": 1}.items():
            model.opset_import.add(domain=domain, version=version)
        graph = model.graph
        graph.name = "program"
        constant_names: dict[object, str] = {}
        node_indices = {node: index for index, node in enumerate(self.nodes)}

        def assign_name(operand: Operand | None) -> str:
            if operand is None:
                return ""
            source = operand.source
            if isinstance(source, OperatorNode):
                return f"%{node_indices[source]}.{operand.output_index}"
            if isinstance(source, str):
                return source
            key = (source.dtype, source.shape, source.tobytes())
            if key not in constant_names:
                constant_names[key] = f"%c{len(constant_names)}"
                graph.initializer.append(numpy_helper.from_array(source, constant_names[key]))
            return constant_names[key]

        def create_value_info(operand: Operand) -> onnx.ValueInfoProto:
            return onnx.ValueInfoProto(name=assign_name(operand), type=to_type_proto(operand))

        for node in self.nodes:
            graph.node.add(
                op_type=node.op_type,
                domain=node.domain,
                input=map(assign_name, node.inputs),
                output=[f"%{node_indices[node]}.{index}" for index in range(node.output_count)],
                attribute=[
                    helper.make_attribute(name, value) for name, value in node.attributes.items()
                ],
            )
        graph.input.extend(map(create_value_info, self.feeds.values()))
        graph.output.extend(map(create_value_info, self._outputs))
        model_bytes: bytes = model.SerializeToString()
        return model_bytes


def to_type_proto(operand: Operand) -> onnx.TypeProto:
    element_type = helper.np_dtype_to_tensor_dtype(operand.dtype)
    return helper.make_tensor_type_proto(element_type, operand.shape)


def _get_buffer_key(operand: Operand) -> tuple[OperatorNode, int] | None:
    """Return the node and output index that own the memory of `operand`, if a node does."""
    base = operand.get_view_base()
    return (base.node, base.output_index) if base.node else None


class _ActivationRecomputation:
    """Makes `backward_nodes` recompute activations that follow cheaply from another saved one.

    After a norm, one activation is then saved instead of two.
    """

    def __init__(
        self, forward_nodes: Sequence[OperatorNode], backward_nodes: Sequence[OperatorNode]
    ) -> None:
        self._forward_nodes = set(forward_nodes)
        producers = {
            operand.get_view_base().node
            for node in backward_nodes
            for operand in filter(None, node.inputs)
        }
        self._saved_nodes = producers & self._forward_nodes
        self._node_copies: dict[OperatorNode, OperatorNode] = {}
        self.nodes = list(forward_nodes)
        for node in backward_nodes:
            node.inputs = [self._recompute_operand(operand) for operand in node.inputs]
            self.nodes.append(node)

    def _recompute_operand(self, operand: Operand | None) -> Operand | None:
        """Return a recomputed copy of `operand` if that is cheap, otherwise `operand`."""
        if operand is None or operand.node is None:
            return operand
        if not self._is_recomputable(operand, _MAX_RECOMPUTATION_DEPTH):
            return operand
        node = operand.node
        if node not in self._node_copies:
            inputs = [self._recompute_operand(node_input) for node_input in node.inputs]
            self._node_copies[node] = replace(node, inputs=inputs)
            self.nodes.append(self._node_copies[node])
        return Operand(operand.shape, operand.dtype, self._node_copies[node])

    def _is_recomputable(self, operand: Operand, max_depth: int) -> bool:
        """Return whether `operand` is at most `max_depth` cheap operators from a saved node."""
        node = operand.node
        if max_depth == 0 or node is None or node not in self._forward_nodes:
            return False
        if node.op_type not in _RECOMPUTABLE_OP_TYPES:
            return False
        large_inputs = [
            node_input
            for node_input in filter(None, node.inputs)
            if node_input.size * 4 > operand.size
        ]
        if len(large_inputs) != 1 or large_inputs[0].size != operand.size:
            return False
        (source,) = large_inputs
        if node.op_type != "Reshape" and source.get_view_base().node in self._saved_nodes:
            return True
        return self._is_recomputable(source, max_depth - 1)
