"""Relay: what an origin signs about its data, and the messages that pass that on.

An origin is the node that holds the samples. Its counter orders its documents, so a receiver keeps
only the newest, whichever route they took.
"""

from typing import Annotated, Literal, TypeAlias

from pydantic import Field, ValidationError
from typing_extensions import Self

from opl.protocol import limits
from opl.protocol.base_models import FrozenModel
from opl.protocol.errors import InvalidInputError, format_validation_error
from opl.protocol.messages import (
    NodeId,
    OriginCounter,
    SampleCountsByLabel,
    ShortString,
    SignedDocument,
    WireMessage,
)
from opl.protocol.schema import DataSchema
from opl.protocol.shards import Digest


class OriginDocument(FrozenModel):
    """The content of a `SignedDocument`."""

    origin: NodeId
    counter: OriginCounter
    # The counter of the origin's last change that removed a shared sample. Any summary with a
    # lower counter includes withdrawn data.
    withdrawal_counter: OriginCounter
    data_version: ShortString
    labels: SampleCountsByLabel  # the shared samples, held out or not

    @classmethod
    def from_signed(cls, document: SignedDocument) -> Self:
        """Parse `document`, whose signature has been verified."""
        try:
            return cls.model_validate_json(document.content)
        except ValidationError as error:
            raise InvalidInputError(f"bad document: {format_validation_error(error)}") from None


class DataAnnouncement(OriginDocument):
    """The current state of an origin's shared data."""

    type: Literal["announcement"] = "announcement"
    name: ShortString
    data: DataSchema | None = None
    removal_token: ShortString = ""  # lets the origin itself tell that a sample has been removed
    # The nodes to which its summaries must not be relayed.
    blocked: Annotated[tuple[NodeId, ...], Field(max_length=limits.MAX_ORIGINS)] = ()


class SummaryStatement(OriginDocument):
    """Identifies one summary. `labels` has only the summarised labels."""

    type: Literal["summary"] = "summary"
    trunk: Digest
    width: int = Field(ge=1, le=limits.MAX_FEATURES)
    counts: SampleCountsByLabel  # as in `SummaryReply`
    rank: int | None = Field(default=None, ge=0, le=limits.MAX_FEATURES)
    digest: Digest  # of the payload
    # For a full summary, the digest of its compact form of rank 0, which any node can derive.
    compact_digest: Digest | None = None


class AnnouncementMessage(WireMessage):
    """Passes on a `DataAnnouncement`, on a presence connection."""

    type: Literal["announce"] = "announce"
    document: SignedDocument
    # The seconds since the sender first heard of the origin, and since it last did.
    first_age: float = Field(default=0.0, ge=0, le=1e10)
    last_age: float = Field(default=0.0, ge=0, le=1e10)


class RelayRequest(WireMessage):
    """Requests a summary that the neighbour's profile offers."""

    type: Literal["relay"] = "relay"
    trunk: Digest
    origin: NodeId
    compact: bool = False  # whether to reduce a full summary to rank 0


class RelayReply(WireMessage):
    """Carries an origin's summary as its payload."""

    type: Literal["relayed"] = "relayed"
    statement: SignedDocument


RelayMessage: TypeAlias = AnnouncementMessage | RelayRequest | RelayReply
