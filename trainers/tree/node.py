"""A node of a tree: its labels, its children, its held-out metrics and its trained model."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field, model_validator

from opl.protocol.base_models import FrozenModel
from opl.protocol.limits import MAX_LABELS
from opl.protocol.schema import Label
from opl.protocol.text import format_list

_Fraction = Annotated[float, Field(ge=0, le=1)]


class TreeNode(FrozenModel):
    """A router if it has children, and otherwise a leaf, which predicts a label."""

    name: str
    labels: tuple[Label, ...] = Field(min_length=1, max_length=MAX_LABELS)  # of the subtree, sorted
    children: tuple["TreeNode", ...] = ()
    share: _Fraction = 1.0  # of the held-out samples, that reach this node
    # On the held-out samples that reach this node. For a leaf, the fraction classified correctly.
    # For a router, the fraction of those with one of its labels that go to the correct child.
    accuracy: _Fraction | None = None
    # Set by training.
    model: str = Field(default="", pattern="^([0-9a-f]{64})?$")  # the model's ID
    weights: int = Field(default=0, ge=0)  # parameter count
    memory: int = Field(default=0, ge=0)  # bytes
    seconds: float = Field(default=0.0, ge=0)  # CPU time per sample on the training machine

    @model_validator(mode="after")
    def _validate_children(self) -> "TreeNode":
        if not self.children:
            return self
        if len(self.children) < 2:
            raise ValueError(f"router {self.name!r:.80} must have at least 2 children, got 1")
        child_labels = sorted(label for child in self.children for label in child.labels)
        if child_labels != list(self.labels):
            raise ValueError(
                f"the children of {self.name!r:.80} must partition its labels "
                f"({format_list(self.labels)}), got {format_list(child_labels)}"
            )
        return self

    @classmethod
    def from_children(cls, name: str, children: "list[TreeNode]") -> "TreeNode":
        """Return a router for `children`, or the child itself if there is only one."""
        if len(children) == 1:
            return children[0]
        labels = sorted(label for child in children for label in child.labels)
        return cls(name=name, labels=tuple(labels), children=tuple(children))

    def iter_nodes(self) -> Iterator["TreeNode"]:
        """Yield the nodes of the subtree in pre-order."""
        yield self
        for child in self.children:
            yield from child.iter_nodes()

    @property
    def branch_indices(self) -> tuple[int, ...]:
        """For each label of a router, the index of the child that has it. Empty for a leaf."""
        branch_by_label = {
            label: index for index, child in enumerate(self.children) for label in child.labels
        }
        return tuple(branch_by_label[label] for label in sorted(branch_by_label))
