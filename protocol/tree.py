"""The messages that boards exchange to serve a tree. See docs/development/protocol.md."""

from typing import Annotated, Literal, TypeAlias

from pydantic import Field, model_validator

from opl.protocol.base_models import FrozenModel
from opl.protocol.errors import SessionClosedError
from opl.protocol.limits import MAX_LABELS, MEBIBYTE
from opl.protocol.messages import (
    CloseMessage,
    ComputeRequest,
    ModelOfferRequest,
    NodeId,
    SessionOpeningMessage,
    WireMessage,
)
from opl.protocol.shards import Digest

MAX_TREE_NODES = 64
MAX_TREE_DEPTH = 24  # routers on one path
MAX_BATCH_SAMPLES = 64
MAX_BATCH_BYTES = 16 * MEBIBYTE  # holds the largest sample
MAX_PENDING_BATCHES = 4  # batches of one session that may await a reply


class TreeServingDisabledError(SessionClosedError):
    """The refusal of a tree session by a node that does not serve trees."""

    def __init__(self) -> None:
        super().__init__("unsupported", "the peer does not serve trees: tree.serve is off")


class TreeRouteNode(FrozenModel):
    """A node of the tree, the board that is to run it on this batch, and its subtree."""

    model: Digest
    board: NodeId
    # For each of a router's labels, the index of the child that receives it.
    branches: tuple[Annotated[int, Field(ge=0)], ...] = Field(default=(), max_length=MAX_LABELS)
    children: tuple["TreeRouteNode", ...] = ()

    @property
    def node_count(self) -> int:
        return 1 + sum(child.node_count for child in self.children)

    @property
    def board_ids(self) -> set[str]:
        return {self.board}.union(*(child.board_ids for child in self.children))

    @property
    def height(self) -> int:
        return 1 + max((child.height for child in self.children), default=0)

    @model_validator(mode="after")
    def _validate_subtree(self) -> "TreeRouteNode":
        if set(self.branches) != set(range(len(self.children))):
            raise ValueError(
                f"a route node's branches must use each of its {len(self.children)} children "
                f"and no other, got {self.branches!r:.80}"
            )
        if self.node_count > MAX_TREE_NODES:
            raise ValueError(f"a tree has at most {MAX_TREE_NODES} nodes, got {self.node_count}")
        return self


class TreeSessionRequest(SessionOpeningMessage):
    """Opens a session in which the peer runs nodes of a tree."""

    type: Literal["enlist"] = "enlist"

    def create_unhandled_error(self) -> SessionClosedError:
        return TreeServingDisabledError()


class TreeSessionReply(WireMessage):
    """Accepts a tree session."""

    type: Literal["enlisted"] = "enlisted"
    memory: int = Field(ge=0, le=1 << 50)  # the budget for all of the board's tree nodes, in bytes


class PrepareModelRequest(WireMessage):
    """Asks the board to make the most recently sent model ready to run."""

    type: Literal["hold"] = "hold"
    timed: bool = False


class PrepareModelReply(WireMessage):
    """Confirms that the model is ready to run."""

    type: Literal["held"] = "held"
    seconds: float = Field(default=0.0, ge=0, le=1e6)  # per sample, if the request was `timed`


class ClassifyBatchRequest(WireMessage):
    """Carries a batch as its payload, to be classified along the route that starts at `stop`."""

    type: Literal["classify"] = "classify"
    number: int = Field(ge=0, lt=1 << 62)
    count: int = Field(ge=1, le=MAX_BATCH_SAMPLES)
    first: bool  # whether the payload is samples, and not a parent's features
    stop: TreeRouteNode


class TreeRouteFailure(FrozenModel):
    """Why a batch could not be classified, and on which board."""

    board: NodeId  # the board to avoid: the sender, or one further along the route
    cause: CloseMessage


class ClassifyBatchReply(WireMessage):
    """Carries the predictions for batch `number` as its payload, unless `failure` is set."""

    type: Literal["classified"] = "classified"
    number: int
    failure: TreeRouteFailure | None = None
    # Each sample's anomaly score. It is not in the payload, whose layout is released.
    anomalies: tuple[float | None, ...] = Field(
        default=(), max_length=MAX_BATCH_SAMPLES, exclude_if=lambda values: not values
    )


TreeMessage: TypeAlias = (
    TreeSessionRequest
    | TreeSessionReply
    | PrepareModelRequest
    | PrepareModelReply
    | ClassifyBatchRequest
    | ClassifyBatchReply
)

MAX_PAYLOAD_BYTES_BY_MESSAGE: dict[type[WireMessage], int] = {
    ClassifyBatchRequest: MAX_BATCH_BYTES,
    ClassifyBatchReply: 8 * MAX_BATCH_SAMPLES,
}


class TreeSessionValidator:
    """Keeps tree and learning messages in separate sessions, and matches batches to replies."""

    def __init__(self) -> None:
        self._is_tree_session = False
        self._pending_batch_numbers: set[int] = set()

    def apply_message(self, message: WireMessage) -> str | None:
        """Record a message that the session's phase allows, or describe the rule that it breaks.

        The description completes the phrase "sent MESSAGE_TYPE".
        """
        if isinstance(message, TreeSessionRequest):
            self._is_tree_session = True
        if not self._is_tree_session:
            return "in a learning session" if isinstance(message, TreeMessage) else None
        if isinstance(message, ComputeRequest | ModelOfferRequest):
            return "in a tree session"
        if isinstance(message, ClassifyBatchRequest):
            if message.number in self._pending_batch_numbers:
                return f"with batch number {message.number}, which is in use"
            if len(self._pending_batch_numbers) >= MAX_PENDING_BATCHES:
                return f"with the maximum of {MAX_PENDING_BATCHES} batches already pending"
            self._pending_batch_numbers.add(message.number)
        elif isinstance(message, ClassifyBatchReply):
            if message.number not in self._pending_batch_numbers:
                return f"for batch number {message.number!s:.20}, which is not pending"
            self._pending_batch_numbers.remove(message.number)
        return None
