"""The control API's report of a deployed tree. The class names are OpenAPI schema names."""

from typing_extensions import TypedDict


class TreeBoard(TypedDict):
    id: str
    name: str
    speed: float | None  # relative to the machine that trained the tree; null until measured
    memory: int | None  # the bytes that its tree nodes may use
    nodes: dict[str, float]  # by tree node, the fraction of its traffic that this board takes
    problem: str  # why the board is not in use


class TreeReport(TypedDict):
    tree: str  # the ID of the deployed tree
    form: str  # the type and shape of a sample, such as uint8:32x32x3
    boards: list[TreeBoard]
    retries: int  # batches that were sent again since the deployment, or since the node started
