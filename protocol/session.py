"""The rules of a session: which message may come next, and which learners get a session."""

from enum import Enum, auto

from opl.protocol import messages as m
from opl.protocol import relay as r
from opl.protocol import tree as t
from opl.protocol.errors import SessionClosedError
from opl.protocol.limits import MAX_SESSIONS, MEBIBYTE, SESSION_LEASE_SECONDS, SHARD_BYTES
from opl.protocol.shards import ModelManifest

SLOT_RETRY_SECONDS = 2.0  # how long a refused learner is told to wait
_QUEUE_ENTRY_TTL_SECONDS = 3 * SLOT_RETRY_SECONDS  # a learner that stops retrying is dequeued

# A summary's scatter matrix, of up to 8 MiB, is the only payload that the model does not bound.
_SUMMARY_EXTRA_BYTES = 9 * MEBIBYTE
_MAX_RELAYED_SUMMARY_BYTES = 32 * MEBIBYTE  # a scatter and the means of 1,000 labels take 16
_MAX_TRANSFER_ROUNDS = 5  # further retries will not repair a shard that still arrives damaged


class SessionRole(Enum):
    """The two sides of a session. The learner opens it, and sends the requests."""

    LEARNER = auto()
    NEIGHBOUR = auto()

    @property
    def opposite(self) -> "SessionRole":
        return SessionRole.NEIGHBOUR if self is SessionRole.LEARNER else SessionRole.LEARNER


class SessionPhase(Enum):
    """The states of `SessionStateMachine`."""

    NEW = auto()
    INVITED = auto()
    READY = auto()
    OFFERING = auto()
    NEIGHBOUR_REQUESTING_SHARDS = auto()
    LEARNER_SENDING = auto()
    LEARNER_REQUESTING_SHARDS = auto()
    NEIGHBOUR_SENDING = auto()
    SUMMARISING = auto()
    RELAYING = auto()
    UPDATING = auto()
    EVALUATING = auto()
    OPENING_TREE_SESSION = auto()
    PREPARING_TREE_MODEL = auto()
    STREAMING = auto()
    CLOSED = auto()


_Phase = SessionPhase
_LEARNER = SessionRole.LEARNER
_NEIGHBOUR = SessionRole.NEIGHBOUR

# The next phase, by current phase, sender and message type. `CloseMessage` is always allowed.
_TRANSITIONS: dict[tuple[SessionPhase, SessionRole, type[m.WireMessage]], SessionPhase] = {
    (_Phase.NEW, _LEARNER, m.InvitationMessage): _Phase.INVITED,
    (_Phase.INVITED, _NEIGHBOUR, m.AcceptMessage): _Phase.READY,
    # The learner sends its model.
    (_Phase.READY, _LEARNER, m.ManifestMessage): _Phase.NEIGHBOUR_REQUESTING_SHARDS,
    (_Phase.NEIGHBOUR_REQUESTING_SHARDS, _NEIGHBOUR, m.ShardRequest): _Phase.LEARNER_SENDING,
    (_Phase.LEARNER_SENDING, _LEARNER, m.ShardMessage): _Phase.NEIGHBOUR_REQUESTING_SHARDS,
    # The neighbour sends its model.
    (_Phase.READY, _LEARNER, m.ModelOfferRequest): _Phase.OFFERING,
    (_Phase.OFFERING, _NEIGHBOUR, m.ManifestMessage): _Phase.LEARNER_REQUESTING_SHARDS,
    (_Phase.LEARNER_REQUESTING_SHARDS, _LEARNER, m.ShardRequest): _Phase.NEIGHBOUR_SENDING,
    (_Phase.NEIGHBOUR_SENDING, _NEIGHBOUR, m.ShardMessage): _Phase.LEARNER_REQUESTING_SHARDS,
    # Compute requests and their replies.
    (_Phase.READY, _LEARNER, m.SummaryRequest): _Phase.SUMMARISING,
    (_Phase.SUMMARISING, _NEIGHBOUR, m.SummaryReply): _Phase.READY,
    (_Phase.READY, _LEARNER, m.GradientRequest): _Phase.UPDATING,
    (_Phase.READY, _LEARNER, m.TrainRequest): _Phase.UPDATING,
    (_Phase.UPDATING, _NEIGHBOUR, m.UpdateReply): _Phase.READY,
    (_Phase.READY, _LEARNER, m.EvaluationRequest): _Phase.EVALUATING,
    (_Phase.EVALUATING, _NEIGHBOUR, m.EvaluationReply): _Phase.READY,
    # The neighbour passes on another node's summary, which needs no model.
    (_Phase.READY, _LEARNER, r.RelayRequest): _Phase.RELAYING,
    (_Phase.RELAYING, _NEIGHBOUR, r.RelayReply): _Phase.READY,
    # A tree's board prepares models, which are sent as above, or classifies a stream of batches.
    (_Phase.NEW, _LEARNER, t.TreeSessionRequest): _Phase.OPENING_TREE_SESSION,
    (_Phase.OPENING_TREE_SESSION, _NEIGHBOUR, t.TreeSessionReply): _Phase.READY,
    (_Phase.READY, _LEARNER, t.PrepareModelRequest): _Phase.PREPARING_TREE_MODEL,
    (_Phase.PREPARING_TREE_MODEL, _NEIGHBOUR, t.PrepareModelReply): _Phase.READY,
    (_Phase.READY, _LEARNER, t.ClassifyBatchRequest): _Phase.STREAMING,
    (_Phase.STREAMING, _LEARNER, t.ClassifyBatchRequest): _Phase.STREAMING,
    (_Phase.STREAMING, _NEIGHBOUR, t.ClassifyBatchReply): _Phase.STREAMING,
}

# The payload limit of these messages depends on the size of the learner's model.
_TENSOR_MESSAGE_TYPES = (
    m.GradientRequest,
    m.TrainRequest,
    m.EvaluationRequest,
    m.SummaryReply,
    m.UpdateReply,
)


class ProtocolViolationError(SessionClosedError):
    """The side `violator` sent a message that the session's state does not allow."""

    def __init__(self, violator: SessionRole, description: str) -> None:
        super().__init__("fault", f"the {violator.name.lower()} {description}")
        self.violator = violator


class SessionStateMachine:
    """The state of one session. Each side applies every message that it sends or receives."""

    def __init__(self) -> None:
        self.phase = SessionPhase.NEW
        self._learner_manifest: ModelManifest | None = None
        self._tree_validator = t.TreeSessionValidator()
        # The state of the current model transfer.
        self._manifest_digests: frozenset[str] = frozenset()
        self._remaining_bytes_by_digest: dict[str, int] = {}  # upper bounds, for requested shards
        self._transfer_round_count = 0
        self._incomplete_digest: str | None = None  # the shard whose next piece must follow

    def apply_message(self, sender: SessionRole, message: m.WireMessage) -> None:
        """Advance `phase` by `message`, or close the session and raise `ProtocolViolationError`."""
        try:
            self._validate_payload_size(sender, message)
            self.phase = self._apply_transition(sender, message)
        except ProtocolViolationError:
            self.phase = SessionPhase.CLOSED
            raise

    def _validate_payload_size(self, sender: SessionRole, message: m.WireMessage) -> None:
        max_bytes = self._get_max_payload_bytes(message)
        if message.payload > max_bytes:
            raise ProtocolViolationError(
                sender,
                f"sent an oversized payload of {message.payload} bytes "
                f"with {message.get_wire_type()}, expected at most {max_bytes}",
            )

    def _get_max_payload_bytes(self, message: m.WireMessage) -> int:
        if isinstance(message, m.ShardMessage):
            return self._remaining_bytes_by_digest.get(message.digest, SHARD_BYTES)
        if isinstance(message, r.RelayReply):
            return _MAX_RELAYED_SUMMARY_BYTES
        if self._learner_manifest is None or not isinstance(message, _TENSOR_MESSAGE_TYPES):
            return t.MAX_PAYLOAD_BYTES_BY_MESSAGE.get(type(message), 0)
        extra_bytes = _SUMMARY_EXTRA_BYTES if isinstance(message, m.SummaryReply) else 0
        return self._learner_manifest.size_bytes + extra_bytes

    def _apply_transition(self, sender: SessionRole, message: m.WireMessage) -> SessionPhase:
        """Validate and record `message`, and return the next phase."""
        if isinstance(message, m.CloseMessage):
            return SessionPhase.CLOSED
        next_phase = _TRANSITIONS.get((self.phase, sender, type(message)))
        wire_type = message.get_wire_type()
        if next_phase is None:
            raise ProtocolViolationError(
                sender, f"sent {wire_type} while the session was {self.phase.name.lower()}"
            )
        if violation := self._tree_validator.apply_message(message):
            raise ProtocolViolationError(sender, f"sent {wire_type} {violation}")
        needs_model = isinstance(message, m.ComputeRequest | t.PrepareModelRequest)
        if needs_model and self._learner_manifest is None:
            raise ProtocolViolationError(sender, f"sent {wire_type} before any model")

        if isinstance(message, m.ManifestMessage):
            self._start_transfer(sender, message.manifest)
        elif isinstance(message, m.ShardRequest):
            if not message.digests:
                return SessionPhase.READY
            self._record_shard_request(sender, message)
        elif isinstance(message, m.ShardMessage):
            self._record_shard_piece(sender, message)
            if self._remaining_bytes_by_digest:
                return self.phase
        return next_phase

    def _start_transfer(self, sender: SessionRole, manifest: ModelManifest) -> None:
        self._manifest_digests = frozenset(manifest.digests)
        self._transfer_round_count = 0
        if sender is SessionRole.LEARNER:
            self._learner_manifest = manifest

    def _record_shard_request(self, sender: SessionRole, request: m.ShardRequest) -> None:
        self._remaining_bytes_by_digest = {
            digest: SHARD_BYTES - request.held.get(digest, 0) for digest in request.digests
        }
        self._transfer_round_count += 1
        for digest in request.digests:
            if digest not in self._manifest_digests:
                raise ProtocolViolationError(
                    sender, f"requested shard {digest:.12}, which the manifest does not list"
                )
        if self._transfer_round_count > _MAX_TRANSFER_ROUNDS:
            raise ProtocolViolationError(
                sender.opposite,
                f"keeps sending a damaged shard: {request.digests[0]:.12} is still missing "
                f"after {_MAX_TRANSFER_ROUNDS} requests",
            )

    def _record_shard_piece(self, sender: SessionRole, piece: m.ShardMessage) -> None:
        digest = piece.digest
        if digest not in self._remaining_bytes_by_digest:
            raise ProtocolViolationError(
                sender, f"sent shard {digest:.12}, which was not requested or is complete"
            )
        if self._incomplete_digest not in (None, digest):
            raise ProtocolViolationError(
                sender, f"began shard {digest:.12} before finishing {self._incomplete_digest:.12}"
            )
        if not piece.more:
            self._incomplete_digest = None
            del self._remaining_bytes_by_digest[digest]
        elif piece.payload:
            self._incomplete_digest = digest
            self._remaining_bytes_by_digest[digest] -= piece.payload
        else:
            raise ProtocolViolationError(sender, f"sent an empty piece of shard {digest:.12}")


class SessionSlots:
    """A neighbour's session slots, granted to learners in order of their first request.

    A slot is a lease, which is renewed only while no other learner is waiting for it.
    """

    def __init__(self, capacity: int = MAX_SESSIONS) -> None:
        self._capacity = capacity
        self._acquisition_times: dict[str, float] = {}  # by learner ID
        self._queue_deadlines: dict[str, float] = {}  # by learner ID, in order of first refusal

    def acquire_slot(self, learner_id: str, now: float) -> None:
        """Grant a slot, or queue the learner and raise `SessionClosedError`."""
        self._expire_queue_entries(now)
        queue = list(self._queue_deadlines)
        queue_index = queue.index(learner_id) if learner_id in queue else len(queue)
        if queue_index >= self._free_slot_count:
            self._queue_deadlines[learner_id] = now + _QUEUE_ENTRY_TTL_SECONDS
            raise SessionClosedError(
                "full", f"all {self._capacity} sessions are taken", SLOT_RETRY_SECONDS
            )
        self._queue_deadlines.pop(learner_id, None)
        self._acquisition_times[learner_id] = now

    def renew_lease(self, learner_id: str, now: float) -> None:
        """Keep the slot, or release it for a waiting learner and raise `SessionClosedError`.

        Call this between two requests.
        """
        if now - self._acquisition_times[learner_id] <= SESSION_LEASE_SECONDS:
            return
        self._expire_queue_entries(now)
        if len(self._queue_deadlines) > self._free_slot_count:
            self.release_slot(learner_id)
            raise SessionClosedError(
                "yield",
                f"other learners are waiting, and the lease of {SESSION_LEASE_SECONDS:g} s is over",
                SLOT_RETRY_SECONDS,
            )

    def release_slot(self, learner_id: str) -> None:
        self._acquisition_times.pop(learner_id, None)

    @property
    def _free_slot_count(self) -> int:
        return self._capacity - len(self._acquisition_times)

    def _expire_queue_entries(self, now: float) -> None:
        self._queue_deadlines = {
            learner_id: deadline
            for learner_id, deadline in self._queue_deadlines.items()
            if deadline > now
        }
