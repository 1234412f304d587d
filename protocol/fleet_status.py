"""Status records: what a node signs about its health, and the messages that pass that on.

Counters order a node's records. Times travel only as durations, so no clock matters.
"""

from typing import Annotated, Literal, NamedTuple, TypeAlias

from pydantic import Field, ValidationError, model_validator

from opl.protocol import limits
from opl.protocol.base_models import FrozenModel
from opl.protocol.errors import InvalidInputError, format_validation_error
from opl.protocol.messages import (
    BoundedSampleCount,
    NodeId,
    OriginCounter,
    ShortString,
    SignedDocument,
    WireMessage,
)
from opl.protocol.schema import Label

MAX_STATUS_BYTES = 16_384
MAX_STATUS_LABELS = 12
MAX_STATUS_NOTICES = 8
MAX_STATUS_BLOCKED = 256
MAX_AGE_SECONDS = 10**10
# Lower counters are those of records that a neighbour signs for a node which sends none.
MIN_SELF_SIGNED_COUNTER = 1 << 40

_Seconds = Annotated[int, Field(ge=0, le=MAX_AGE_SECONDS)]
_ByteCount = Annotated[int, Field(ge=0, le=1 << 70)]


class PublicStatus(FrozenModel):
    """What any member may know of a node. A neighbour's record has only the name and the labels."""

    name: ShortString
    version: ShortString | None = None
    board: ShortString = ""
    is_running: bool = True  # false if only a command connected it
    thermal: ShortString | None = None
    temperature: float | None = Field(default=None, ge=-1000, le=1000)
    disk_free_bytes: _ByteCount | None = None
    disk_total_bytes: _ByteCount | None = None
    # The shared labels with the most samples, and the number of all shared labels.
    labels: dict[Label, BoundedSampleCount] = Field(
        default_factory=dict, max_length=MAX_STATUS_LABELS
    )
    label_count: int = Field(default=0, ge=0, le=limits.MAX_LABELS)
    # Of the served model, without the labels that the node keeps to itself.
    model_label_count: int | None = Field(default=None, ge=0, le=1 << 20)
    accuracy: float | None = Field(default=None, ge=0, le=1)
    notices: Annotated[tuple[ShortString, ...], Field(max_length=MAX_STATUS_NOTICES)] = ()
    log_digest: ShortString | None = None  # the start of the digest of its copy of the fleet's log


class StatusDocument(FrozenModel):
    """The content of a `SignedDocument` in which `origin` describes `node`."""

    type: Literal["status"] = "status"
    origin: NodeId
    node: NodeId
    counter: OriginCounter
    status: PublicStatus
    # The nodes to which it must not be passed on.
    blocked: Annotated[tuple[NodeId, ...], Field(max_length=MAX_STATUS_BLOCKED)] = ()

    @model_validator(mode="after")
    def _validate_counter(self) -> "StatusDocument":
        if (self.origin == self.node) != (self.counter >= MIN_SELF_SIGNED_COUNTER):
            raise ValueError(
                f"node {self.origin} cannot give node {self.node} the counter {self.counter}"
            )
        return self

    @classmethod
    def from_signed(cls, document: SignedDocument) -> "StatusDocument":
        """Parse `document`, without verifying its signature."""
        if len(document.content) > MAX_STATUS_BYTES:
            raise InvalidInputError(
                f"a status has {len(document.content)} characters, expected at most "
                f"{MAX_STATUS_BYTES}"
            )
        try:
            return cls.model_validate_json(document.content)
        except ValidationError as error:
            raise InvalidInputError(f"bad status: {format_validation_error(error)}") from None


class StatusAge(NamedTuple):
    """The age of a record, as one holder knows it."""

    seconds: _Seconds  # since it was signed
    contact_delay_seconds: _Seconds  # from then until any node last had its subject in range
    is_minimum: bool  # a holder was switched off for an unknown time


class StatusOffer(WireMessage):
    """Lists all of the sender's records at first, and later those that have changed."""

    type: Literal["status_offer"] = "status_offer"
    records: Annotated[
        dict[NodeId, tuple[OriginCounter, StatusAge]], Field(max_length=limits.MAX_ORIGINS)
    ]


class StatusRequest(WireMessage):
    """Requests offered records, by the IDs of the nodes that they describe."""

    type: Literal["status_request"] = "status_request"
    nodes: Annotated[tuple[NodeId, ...], Field(max_length=limits.MAX_ORIGINS)]


class StatusReply(WireMessage):
    """Carries one requested record."""

    type: Literal["status"] = "status"
    document: SignedDocument
    age: StatusAge


StatusMessage: TypeAlias = StatusOffer | StatusRequest | StatusReply


def select_largest_labels(labels: dict[str, int]) -> dict[str, int]:
    """Return the entries of `labels` that fit a `PublicStatus`, sorted by name."""
    largest = sorted(labels, key=lambda label: (-labels[label], label))[:MAX_STATUS_LABELS]
    return {label: labels[label] for label in sorted(largest)}
