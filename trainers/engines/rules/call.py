"""The argument of a gradient rule: one operator of the trunk, with symbolic inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from opl.protocol.errors import InvalidInputError
from opl.trainers.engines.symbolic.operand import Shape
from opl.trainers.engines.symbolic.tensor import SymbolicTensor


@dataclass(frozen=True)
class OperatorCall:
    """One node of a trace. `call[index]` is a required input, in the order that ONNX specifies."""

    op_type: str
    inputs: Sequence[SymbolicTensor | None]
    attributes: Mapping[str, Any]
    detached_outputs: Sequence[SymbolicTensor]  # of the unchanged operator, with no gradient

    def __getitem__(self, index: int) -> SymbolicTensor:
        tensor = self.get_optional_input(index)
        if tensor is None:
            raise self.create_no_gradient_error(f"without input {index}")
        return tensor

    @property
    def output_shape(self) -> Shape:
        return self.detached_outputs[0].shape

    def get_optional_input(self, index: int) -> SymbolicTensor | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def get_attribute(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def get_constant_input(self, index: int, default: Any = None) -> Any:
        """Return input `index`, which must be constant, as Python numbers, or else `default`."""
        tensor = self.get_optional_input(index)
        if tensor is None:
            return default
        if tensor.value is None:
            raise self.create_no_gradient_error(f"when input {index} is not a constant")
        return tensor.value.tolist()

    def get_axis(self, default: int) -> int:
        """Return the `axis` attribute as a non-negative axis of the first input."""
        return int(self.get_attribute("axis", default)) % self[0].rank

    def create_no_gradient_error(self, condition: str) -> InvalidInputError:
        return InvalidInputError(f"the operator {self.op_type} has no gradient {condition}")


GradientRule: TypeAlias = Callable[[OperatorCall], SymbolicTensor | Sequence[SymbolicTensor]]
