"""The `[learning]` table of opl.toml."""

from typing import TYPE_CHECKING, Literal

from pydantic import Field

from opl.protocol.base_models import SettingsTable
from opl.protocol.limits import MAX_LABELS
from opl.protocol.schema import Label

if TYPE_CHECKING:
    from opl.trainers.core.model import Architecture


class LearningOptions(SettingsTable):
    """What a node learns, and by which strategy."""

    enabled: bool = Field(default=True, description="With false, the node only helps others.")
    goal: tuple[Label, ...] = Field(
        default=(),
        max_length=MAX_LABELS,
        description="The labels to learn. Empty means every label that the fleet offers.",
    )
    retired: tuple[Label, ...] = Field(
        default=(), description="Labels never to learn. `opl-cli label retire` adds to these."
    )
    strategy: Literal["auto", "average", "oppcl-greedy", "oppcl-momentum"] = Field(
        default="auto", description="The others are published protocols, kept for comparison."
    )
    relay: bool = Field(
        default=True,
        description="Learn from nodes out of range, and pass on other nodes' summaries.",
    )
    blocks: tuple[str, ...] | Literal["all"] | None = Field(
        default=None,
        description='Blocks to train beside the head, or "all". '
        "By default none of a hub model's, and all of any other's.",
    )
    rate: float | None = Field(
        default=None, gt=0, le=10, description="The learning rate, if not the strategy's own."
    )
    max_steps: int = Field(
        default=20_000,
        ge=0,
        description="Joint steps after which training stops, even if the model is still improving.",
    )

    def is_goal_label(self, label: str) -> bool:
        return label not in self.retired and (not self.goal or label in self.goal)

    def get_trained_blocks(self, architecture: "Architecture") -> tuple[str, ...]:
        """Return the names of the blocks of `architecture` that `blocks` selects."""
        if isinstance(self.blocks, tuple):
            architecture.validate_blocks(self.blocks)
            return self.blocks
        if self.blocks is None and architecture.pretrained:
            return ()
        return architecture.block_names
