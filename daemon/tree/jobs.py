"""The worker jobs of a board that runs tree nodes."""

from typing import Generic

from opl.daemon.worker.jobs import ResultT, RoleJob


class TreeJob(RoleJob[ResultT], Generic[ResultT]):
    role_name = "tree"


class KeepAliveJob(TreeJob[None]):
    """Do nothing, so that the worker does not exit and unload its tree nodes."""


class LoadTreeNodeJob(TreeJob[float]):
    """Load and warm up a model. The result is its seconds per sample if `is_timed`, or else 0."""

    model_id: str
    memory_budget_bytes: int  # for all the tree nodes that the worker keeps loaded
    is_timed: bool


class RunTreeBatchJob(TreeJob[None]):
    """Run the batch in the payload through a model. The result's payload is its output."""

    model_id: str
    memory_budget_bytes: int
    sample_count: int
    is_root: bool
    branches: tuple[int, ...]
