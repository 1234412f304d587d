"""The graph that will run: operator nodes, and the fixed-shape operands between them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opl.trainers.core.model import Array

Shape: TypeAlias = tuple[int, ...]
DType: TypeAlias = np.dtype[Any]

FLOAT32 = np.dtype(np.float32)
BOOL = np.dtype(np.bool_)

next_sequence_number = itertools.count().__next__


class RowGather(NamedTuple):
    """The arguments of a Gather along axis 0 with constant indices."""

    source: Operand
    indices: Array


@dataclass(eq=False, slots=True)
class OperatorNode:
    """One ONNX operator. Nodes run in the order of their creation."""

    op_type: str
    inputs: Sequence[Operand | None]
    attributes: Mapping[str, Any]
    domain: str = ""
    output_count: int = 1
    row_gather: RowGather | None = None
    sequence_number: int = field(default_factory=next_sequence_number)


@dataclass(eq=False, slots=True)
class Operand:
    """A value of fixed shape and type in the graph."""

    shape: Shape
    dtype: DType
    source: OperatorNode | str | Array  # an operator, the name of a graph input, or a constant
    output_index: int = 0  # among the operator's outputs

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def value(self) -> Array | None:
        """The array, if this operand is a constant."""
        return self.source if isinstance(self.source, np.ndarray) else None

    @property
    def node(self) -> OperatorNode | None:
        """The operator that computes this operand, if there is one."""
        return self.source if isinstance(self.source, OperatorNode) else None

    def get_resized_shape(self, axis: int, length: int) -> Shape:
        """Return the shape with `length` at `axis`."""
        return (*self.shape[:axis], length, *self.shape[axis + 1 :])

    def get_shape_at_rank(self, rank: int) -> Shape:
        """Return the shape, extended to `rank` with leading ones."""
        return (1,) * (rank - self.rank) + self.shape

    def get_view_base(self) -> Operand:
        """Return the operand that owns the memory: the input of a Reshape, otherwise this one."""
        if self.node and self.node.op_type == "Reshape":
            return self.node.inputs[0] or self
        return self

    def view_as(self, shape: Shape) -> Operand:
        """Reshape to `shape`. Consecutive reshapes are merged."""
        if math.prod(shape) != self.size:
            raise ValueError(f"cannot reshape {self.shape} to {shape}")
        if self.value is not None:
            return create_constant_operand(self.value.reshape(shape), self.dtype)
        if self.shape == shape:
            return self
        base = self.get_view_base()
        if base.shape == shape:
            return base
        return apply_operator("Reshape", [base, create_int64_operand(shape)], shape)


def create_constant_operand(value: Array | float, dtype: Any = FLOAT32) -> Operand:
    array = np.asarray(value, dtype)
    return Operand(array.shape, array.dtype, array)


def create_int64_operand(values: Iterable[int]) -> Operand:
    return create_constant_operand(np.array(list(values)), np.int64)


def apply_operator(
    op_type: str,
    inputs: Sequence[Operand],
    shape: Shape | None = None,
    dtype: DType | None = None,
    domain: str = "",
    **attributes: Any,
) -> Operand:
    """Create a node with one output, whose `shape` and `dtype` default to the first input's."""
    shape = inputs[0].shape if shape is None else shape
    node = OperatorNode(op_type, inputs, attributes, domain)
    return Operand(shape, dtype or inputs[0].dtype, node)
