"""The messages that nodes exchange. See docs/development/protocol.md."""

from operator import add
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

from pydantic import Field, model_validator

from opl.protocol import limits
from opl.protocol.base_models import FrozenModel
from opl.protocol.errors import CloseReason, SessionClosedError
from opl.protocol.schema import DataSchema, Label
from opl.protocol.shards import Digest, ModelManifest
from opl.protocol.tokens import FleetMode

PROTOCOL_VERSION = 1

_NO_EDGE_RETRY_SECONDS = 2.0
_MAX_CLOSE_DETAIL_LENGTH = 1000  # characters
_MAX_RETRY_AFTER_SECONDS = 86_400

# An evaluation reports its loss with the logits multiplied by each of these, which lets the
# learner calibrate a model without seeing any one sample's scores.
LOGIT_SCALES = tuple(2 ** (step / 2) for step in range(-12, 9))

NODE_ID_PATTERN = "^[a-z2-7]{24}$"
NodeId = Annotated[str, Field(pattern=NODE_ID_PATTERN)]
ShortString = Annotated[str, Field(max_length=128)]
BoundedSampleCount = Annotated[int, Field(ge=0, le=limits.MAX_SAMPLES_PER_LABEL)]
SampleCountsByLabel = Annotated[
    dict[Label, BoundedSampleCount], Field(max_length=limits.MAX_LABELS)
]
LabelTuple = Annotated[tuple[Label, ...], Field(min_length=1, max_length=limits.MAX_LABELS)]
BlockNames = Annotated[tuple[ShortString, ...], Field(max_length=limits.MAX_GRAPH_NODES)]
BatchSize = Annotated[int, Field(ge=limits.MIN_BATCH_SIZE, le=limits.MAX_BATCH_SIZE)]
WirePrecision = Literal["bfloat16", "int8"]
LogDigest = Annotated[str, Field(pattern="^[0-9a-f]{16}$")]
OriginCounter = Annotated[int, Field(ge=0, lt=1 << 63)]
_BoundedSum = Annotated[float, Field(ge=-1e15, le=1e15)]


def _omit_default(default: Any) -> Any:
    """Declare a field that is left out of the JSON while it has the value `default`."""
    return Field(default=default, exclude_if=lambda value: value == default)


class WireMessage(FrozenModel):
    """The base of all messages. Field names and `type` values are part of the wire format."""

    payload: int = Field(default=0, ge=0)  # the number of bytes that follow in binary frames

    @classmethod
    def get_wire_type(cls) -> str:
        """Return the value of the `type` field, or "message" for a base class that has none."""
        field = cls.model_fields.get("type")
        return str(field.default) if field else "message"


class HeartbeatMessage(WireMessage):
    """Keeps an idle connection from reaching its read timeout."""

    type: Literal["heartbeat"] = "heartbeat"


class HelloMessage(WireMessage):
    """Opens a presence connection, on which each side then sends each change of its profile."""

    type: Literal["hello"] = "hello"
    port: int = Field(ge=1, le=65535)  # where the sender listens
    # The sender's IP addresses, sent only over Bluetooth.
    hosts: Annotated[tuple[ShortString, ...], Field(max_length=limits.MAX_HOSTS)] = ()


class TrainingStatus(FrozenModel):
    """What a node is training, so that nodes with the same plan do not repeat the work."""

    plan: ShortString
    steps: int = Field(ge=0)
    trunk: ShortString  # the digest of its served trunk, once that has been trained
    resting: bool  # whether its training is idle


class EdgeGroupMembership(FrozenModel):
    """The edge whose federated rounds a node has joined, and the node's current resources."""

    edge: NodeId  # an edge gives its own ID
    thermal: Literal["nominal", "fair", "serious", "critical"] = "nominal"
    memory: int = Field(default=0, ge=0, le=1 << 50)  # the worker's memory budget, in bytes


class SignedDocument(FrozenModel):
    """The JSON of an `OriginDocument`, with its origin's Ed25519 public key and signature."""

    content: str = Field(max_length=limits.MAX_MESSAGE_BYTES)
    key: str = Field(pattern="^[0-9a-f]{64}$")
    signature: str = Field(pattern="^[0-9a-f]{128}$")
    # The origin's certificate and then its token's, as base64 DER.
    certificates: Annotated[
        tuple[Annotated[str, Field(max_length=1024)], ...], Field(max_length=2)
    ] = _omit_default(())


class RelayOffer(NamedTuple):
    """Describes a summary that a node can pass on. A greater offer is a better one."""

    counter: OriginCounter
    label_count: int
    is_full: bool


_OriginCounters = Annotated[dict[NodeId, OriginCounter], Field(max_length=limits.MAX_ORIGINS)]
_RelayOffers = Annotated[
    dict[Digest, Annotated[dict[NodeId, RelayOffer], Field(max_length=limits.MAX_ORIGINS)]],
    Field(max_length=limits.MAX_RELAYED_TRUNKS),
]


class NodeProfile(WireMessage):
    """What a node offers to its peers."""

    type: Literal["profile"] = "profile"
    name: ShortString
    run: ShortString  # random for each start, to distinguish a cloned node from a self-connection
    accepting: bool = False
    scanning: bool = False  # still reading its data, so `labels` is not final
    data: DataSchema | None = None
    labels: SampleCountsByLabel = Field(default_factory=dict)
    # Changes with the shared samples. Empty while they cannot be read.
    data_version: ShortString = ""
    work: TrainingStatus | None = None
    serves_trees: bool = False
    group: EdgeGroupMembership | None = None
    # The counter of each announcement that the node has. None if it takes no part in relay.
    origins: _OriginCounters | None = _omit_default(None)
    relay: _RelayOffers = _omit_default({})  # by trunk digest, and then by origin
    updating: bool = _omit_default(False)  # its samples or `relay` are about to change
    initial_model: ShortString = _omit_default("")  # the name of a hub model that it can send
    privacy: FleetMode | None = _omit_default(None)  # None for a release without modes
    blocks_receiver: bool = _omit_default(False)
    fleet_log: LogDigest | None = _omit_default(None)  # only in a connection's first profile


class SessionOpeningMessage(WireMessage):
    """The first message of a session: `InvitationMessage` or `TreeSessionRequest`."""

    def create_unhandled_error(self) -> SessionClosedError:
        """Return the refusal of a node that has no handler for this message."""
        raise NotImplementedError


class InvitationMessage(SessionOpeningMessage):
    """Asks a neighbour for a session on its samples of `labels`."""

    type: Literal["invite"] = "invite"
    labels: LabelTuple
    round: ShortString = ""  # from an edge: the server's round that the results will count in

    def create_unhandled_error(self) -> SessionClosedError:
        detail = f"the peer has joined no edge, so it takes no part in round {self.round!r}"
        return SessionClosedError("full", detail, _NO_EDGE_RETRY_SECONDS)


class AcceptMessage(WireMessage):
    """Accepts an invitation."""

    type: Literal["accept"] = "accept"


class CloseMessage(WireMessage):
    """Ends a session, or refuses an invitation."""

    type: Literal["close"] = "close"
    reason: CloseReason
    detail: str = Field(default="", max_length=_MAX_CLOSE_DETAIL_LENGTH)
    retry_after: float = Field(default=0.0, ge=0, le=_MAX_RETRY_AFTER_SECONDS)  # seconds

    @classmethod
    def from_error(cls, error: SessionClosedError) -> "CloseMessage":
        """Return the message that reports `error`, with its fields clamped to their limits."""
        return cls(
            reason=error.reason,
            detail=str(error)[:_MAX_CLOSE_DETAIL_LENGTH],
            retry_after=min(error.retry_after_seconds, _MAX_RETRY_AFTER_SECONDS),
        )

    def to_error(self) -> SessionClosedError:
        return SessionClosedError(self.reason, self.detail or self.reason, self.retry_after)


class ManifestMessage(WireMessage):
    """Announces a model: the learner's, or the neighbour's in reply to `ModelOfferRequest`."""

    type: Literal["load"] = "load"
    manifest: ModelManifest


class ShardRequest(WireMessage):
    """Requests the shards that are still missing. Empty `digests` end the transfer."""

    type: Literal["want"] = "want"
    digests: tuple[Digest, ...]
    # How many bytes of a shard arrived before an earlier transfer was interrupted.
    held: dict[Digest, Annotated[int, Field(gt=0, lt=limits.SHARD_BYTES)]] = Field(
        default_factory=dict
    )


class ShardMessage(WireMessage):
    """Carries a shard, or a piece of one, as its payload."""

    type: Literal["shard"] = "shard"
    digest: Digest
    more: bool = False  # further pieces of the same shard follow


class ModelOfferRequest(WireMessage):
    """Asks the neighbour to send its own model."""

    type: Literal["offer"] = "offer"
    initial: bool = _omit_default(False)  # for the profile's `initial_model`, not the served one


class TimedReply(WireMessage):
    """The base of replies to compute requests."""

    # From the request's arrival to this reply, to distinguish a slow board from a slow link.
    seconds: float = Field(default=0.0, ge=0)


class SummaryRequest(WireMessage):
    """Requests a summary of the trunk's features on the samples of `labels`."""

    type: Literal["summarise"] = "summarise"
    labels: LabelTuple
    varied: bool = False  # whether scarce samples are also augmented
    # For a compact summary: how many principal axes of the scatter matrix to send.
    rank: int | None = Field(default=None, ge=0, le=limits.MAX_FEATURES)
    # Whether to summarise the held-out split. A peer gets it only for an evaluation.
    held_out: bool = _omit_default(False)


class SummaryReply(TimedReply):
    """Carries a summary as its payload."""

    type: Literal["summarised"] = "summarised"
    counts: SampleCountsByLabel
    trunk: Digest | None = _omit_default(None)  # the digest of the trunk that was run
    statement: SignedDocument | None = _omit_default(None)  # lets the learner relay the summary


class GradientRequest(WireMessage):
    """Requests the gradient of `blocks` on one batch, drawn from the labels by `shares`."""

    type: Literal["gradient"] = "gradient"
    blocks: BlockNames
    batch: BatchSize
    shares: Annotated[
        dict[Label, Annotated[float, Field(gt=0, le=1)]],
        Field(min_length=1, max_length=limits.MAX_LABELS),
    ]
    precision: WirePrecision = "bfloat16"  # of the weights and of the gradient


class TrainRequest(WireMessage):
    """Requests local training of `blocks`, and the resulting weight change."""

    type: Literal["train"] = "train"
    blocks: BlockNames
    batch: BatchSize
    optimiser: Literal["sgd", "adam"]
    rate: float = Field(gt=0, le=10)
    epochs: int = Field(ge=1, le=limits.MAX_EPOCHS)
    # Training stops after this many steps, even if `epochs` are not complete.
    steps: int = Field(default=limits.MAX_STEPS, ge=1, le=limits.MAX_STEPS)
    seed: int | None = Field(default=None, ge=0, lt=1 << 64)  # makes the result reproducible
    # FedProx: the loss gains `proximal_mu` / 2 times the squared distance to the loaded weights.
    proximal_mu: float = Field(default=0, ge=0)

    def compute_step_count(self, sample_count: int) -> int:
        steps_per_epoch = (sample_count + self.batch - 1) // self.batch
        return min(self.steps, self.epochs * steps_per_epoch)


class UpdateReply(TimedReply):
    """Carries a gradient or a weight change as its payload."""

    type: Literal["update"] = "update"
    loss: float
    # In reply to `TrainRequest`: the number of samples available for training.
    samples: BoundedSampleCount = 0
    proximal_mu: float = 0  # as applied; a release that ignores it in the request sends none
    # Sent only to the node's edge: the worker's memory in bytes, and the board's energy if metered.
    memory: int = Field(default=0, ge=0, le=1 << 50)
    joules: float | None = Field(default=None, ge=0)


class EvaluationRequest(WireMessage):
    """Requests the model's metrics on the neighbour's samples."""

    type: Literal["evaluate"] = "evaluate"
    blocks: BlockNames = ()  # whose weights the payload replaces, if there is one


class LabelMetrics(FrozenModel):
    """A model's evaluation metrics on the samples of one label."""

    count: BoundedSampleCount
    correct: BoundedSampleCount
    # Summed cross-entropy, at each of LOGIT_SCALES.
    losses: Annotated[
        tuple[Annotated[float, Field(ge=0, le=1e15)], ...],
        Field(min_length=len(LOGIT_SCALES), max_length=len(LOGIT_SCALES)),
    ]

    # Sums of the two log distances from the label's centre, then of their squares.
    distances: tuple[_BoundedSum, _BoundedSum, _BoundedSum, _BoundedSum] | None = None

    @model_validator(mode="after")
    def _validate_counts(self) -> "LabelMetrics":
        if self.count == 0 or self.correct > self.count:
            raise ValueError(
                f"count must be positive and at least correct, "
                f"got count={self.count} and correct={self.correct}"
            )
        return self

    def __add__(self, other: "LabelMetrics") -> "LabelMetrics":
        distances = None
        if self.distances and other.distances:
            distances = tuple(map(add, self.distances, other.distances))
        return LabelMetrics.model_construct(
            count=self.count + other.count,
            correct=self.correct + other.correct,
            losses=tuple(map(add, self.losses, other.losses)),
            distances=distances,
        )


class EvaluationReply(TimedReply):
    """The metrics for each evaluated label."""

    type: Literal["evaluated"] = "evaluated"
    labels: Annotated[dict[Label, LabelMetrics], Field(max_length=limits.MAX_LABELS)]


ComputeRequest: TypeAlias = SummaryRequest | GradientRequest | TrainRequest | EvaluationRequest
ComputeReply: TypeAlias = SummaryReply | UpdateReply | EvaluationReply
CoreMessage: TypeAlias = (
    HeartbeatMessage
    | HelloMessage
    | NodeProfile
    | InvitationMessage
    | AcceptMessage
    | CloseMessage
    | ManifestMessage
    | ShardRequest
    | ShardMessage
    | ModelOfferRequest
    | ComputeRequest
    | ComputeReply
)
