"""Signed summaries: describing one as its origin, checking one, and passing one on."""

from collections.abc import Mapping

from opl.protocol.errors import InvalidInputError, SessionClosedError
from opl.protocol.messages import RelayOffer, SignedDocument, SummaryReply
from opl.protocol.relay import DataAnnouncement, RelayRequest, SummaryStatement
from opl.protocol.session import SLOT_RETRY_SECONDS
from opl.protocol.shards import compute_digest
from opl.trainers.core.model import Trunk
from opl.trainers.core.summary import Summary, pack_compact_summary, unpack_compact_summary
from opl.trainers.strategies.interface import LearnerStore, SummarySource


def decode_summary(
    counts: Mapping[str, int], payload: bytes, width: int, rank: int | None
) -> Summary:
    """Parse and validate a full summary, or a compact one of `rank`."""
    if rank is None:
        return Summary.from_bytes(counts, payload, width)
    return unpack_compact_summary(counts, payload, width, rank)


def build_statement(
    announcement: DataAnnouncement,
    width: int,
    rank: int | None,
    reply: SummaryReply,
    payload: bytes,
) -> SummaryStatement:
    """Describe a summary of the data of `announcement`, for its origin to sign."""
    assert reply.trunk
    compact_digest = None
    if rank is None:
        compact_digest = compute_digest(_reduce_to_rank_zero(reply.counts, payload, width))
    return SummaryStatement(
        origin=announcement.origin,
        counter=announcement.counter,
        withdrawal_counter=announcement.withdrawal_counter,
        data_version=announcement.data_version,
        labels={label: announcement.labels.get(label, 0) for label in reply.counts},
        trunk=reply.trunk,
        width=width,
        counts=reply.counts,
        rank=rank,
        digest=compute_digest(payload),
        compact_digest=compact_digest,
    )


def build_signed_source(
    document: SignedDocument,
    payload: bytes,
    summary: Summary,
    origin: str,
    trunk: Trunk,
    rank: int | None,
) -> SummarySource:
    """Return the source of `summary`, or raise `InvalidInputError` if `document` describes another.

    `summary` was decoded from `payload` with `rank`.
    """
    statement = SummaryStatement.from_signed(document)
    digests_by_rank = {0: statement.compact_digest, statement.rank: statement.digest}
    for name, signed_value, value in (
        ("origin", statement.origin, origin),
        ("trunk", statement.trunk, trunk.digest),
        ("width", statement.width, summary.width),
        ("counts", statement.counts, summary.counts),
        ("digest", digests_by_rank.get(rank), compute_digest(payload)),
    ):
        if signed_value != value:
            raise InvalidInputError(
                f"its statement has the {name} {signed_value!s:.64}, expected {value!s:.64}"
            )
    return SummarySource(
        statement.data_version,
        statement.labels,
        summary.magnitude,
        rank,
        statement.counter,
        statement.withdrawal_counter,
        statement=document,
    )


def build_relay_offer(source: SummarySource) -> RelayOffer:
    return RelayOffer(source.counter, len(source.labels), source.rank is None)


def load_relayed_summary(
    store: LearnerStore, request: RelayRequest
) -> tuple[SignedDocument, bytes]:
    """Return the statement and the payload that answer `request`. This blocks."""
    source, payload = store.load_signed_summary(request.trunk, request.origin) or (None, b"")
    if source is None or source.statement is None:
        raise create_no_offer_error(request)
    if request.compact and source.rank is None:
        statement = SummaryStatement.from_signed(source.statement)
        payload = _reduce_to_rank_zero(statement.counts, payload, statement.width)
    return source.statement, payload


def create_no_offer_error(request: RelayRequest) -> SessionClosedError:
    """Return a transient refusal, since the learner may not have seen the latest offers yet."""
    detail = f"the summary of node {request.origin} is no longer offered"
    return SessionClosedError("gone", detail, SLOT_RETRY_SECONDS)


def _reduce_to_rank_zero(counts: Mapping[str, int], payload: bytes, width: int) -> bytes:
    """This has only correctly rounded operations, so every machine derives the same bytes."""
    return pack_compact_summary(Summary.from_bytes(counts, payload, width), 0)
