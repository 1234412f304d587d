"""The types through which a strategy sees its node and its neighbours.

The daemon and the simulator both implement the protocols here, and so run the same strategies.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Final, Literal, Protocol, TypeAlias, TypeVar

from opl.protocol.errors import SessionClosedError
from opl.protocol.messages import (
    ComputeReply,
    ComputeRequest,
    RelayOffer,
    SignedDocument,
    TrainingStatus,
)
from opl.protocol.relay import DataAnnouncement, RelayRequest
from opl.trainers.core.accuracy import LabelAccuracy
from opl.trainers.core.model import Architecture, Model
from opl.trainers.core.state_key import StateKey
from opl.trainers.core.summary import Summary
from opl.trainers.strategies.options import LearningOptions

_ValueT = TypeVar("_ValueT")

LOCAL_HOLDER_ID = "own"  # the holder ID of the learner's own data, whatever its node ID
NOTHING_TO_LEARN = "nothing more to learn from the nodes in range"  # a reason to be idle

# The stored keys of the models that are kept beside the served one.
CheckpointSlot = Literal["checkpoint", "pupil", "trial1", "trial2", "trial3", "taught"]
# The candidate of joint training.
CANDIDATE_SLOT: Final[CheckpointSlot] = "checkpoint"
# The model that partial-label rounds update.
RUNNING_MODEL_SLOT: Final[CheckpointSlot] = "pupil"
# Copies of the running model that wait for their summaries.
PENDING_TRUNK_SLOTS: Final[tuple[CheckpointSlot, ...]] = ("trial1", "trial2", "trial3")
# The served trunk, with the head that it was trained with.
TRAINED_HEAD_SLOT: Final[CheckpointSlot] = "taught"

RelayOffers: TypeAlias = Mapping[str, Mapping[str, RelayOffer]]  # by trunk digest, then by origin


@dataclass(frozen=True)
class LinkEstimate:
    """The expected performance of the link to a holder. An unmeasured link counts as ideal."""

    bytes_per_second: float = math.inf
    seconds_left: float = math.inf  # until the contact is expected to end
    is_radio: bool = False  # all radio links share one slow channel

    def estimate_transfer_seconds(self, size_bytes: float) -> float:
        return size_bytes / self.bytes_per_second


@dataclass(frozen=True)
class DataHolder:
    """A peer in range, or the learner itself."""

    id: str
    node_id: str  # differs from `id` only for the learner itself
    name: str
    labels: Mapping[str, int]  # sample counts
    data_version: str  # empty while the holder has no readable data
    is_available: bool  # false while the holder refuses sessions or is in backoff
    training_status: TrainingStatus | None = None
    private_labels: frozenset[str] = frozenset()  # the learner's labels that it does not share
    link_estimate: LinkEstimate = LinkEstimate()
    has_data_source: bool = True  # false if no data is configured, as opposed to unreadable
    removal_token: str = ""  # for the learner itself: changes when a sample is removed
    signs_summaries: bool = False
    relay_offers: RelayOffers = field(default_factory=dict)
    is_updating: bool = False  # its samples or `relay_offers` are about to change
    # Whether this peer or the learner is in `private` mode, so that they cannot train together.
    is_private: bool = False


@dataclass(frozen=True)
class Contributor:
    """Another node that has shared data, whether or not it has ever been in range."""

    announcement: DataAnnouncement  # its counter is 0 if the node signs none
    # Seconds since 1970 by this node's clock, from direct contact or from a relayed announcement.
    first_heard_at: float = 0.0
    last_heard_at: float = 0.0
    is_forgotten: bool = False  # by the user, until there is news of it


class SessionLink(Protocol):
    """One session with a holder. Each call raises `SessionClosedError` once it has ended.

    The signature of each `SignedDocument` that a link returns has been verified.
    """

    async def load_model(self, model: Model) -> None: ...

    async def send_request(
        self, request: ComputeRequest, payload: bytes
    ) -> tuple[ComputeReply, bytes]: ...

    async def fetch_relayed_summary(
        self, request: RelayRequest
    ) -> tuple[SignedDocument, bytes]: ...

    async def fetch_model(self, *, initial: bool = False) -> Model:
        """Fetch the holder's served model, or with `initial` the one that it started from."""

    async def close(self, error: SessionClosedError | None) -> None: ...


@dataclass(frozen=True)
class HeadProvenance:
    """The data on which a head rests."""

    fingerprint: str  # of the summaries at its promotion
    holder_ids: tuple[str, ...]  # of those summaries
    is_solved: bool  # as opposed to trained
    logit_scale: float = 1.0  # by which calibration has multiplied a solved head
    evaluator_ids: tuple[str, ...] = ()  # the holders that have evaluated a solved head
    is_assessed: bool = False  # whether the accuracies of a solved head have been determined


@dataclass(frozen=True)
class StoredModel:
    """The description of a stored model, which is available without loading the weights."""

    id: str
    architecture: Architecture
    labels: tuple[str, ...]
    graph: str  # digest
    trunk: str  # digest
    origin: str  # the digest of the initial trunk that the model descends from
    samples: int = 0  # the sample count of the summaries at its promotion
    provenance: HeadProvenance | None = None
    # If the head was solved from the node's own held-out samples too, the ID of the model that was
    # solved without them. Only that one can be evaluated on them.
    check_id: str = ""

    @property
    def check_model(self) -> "StoredModel":
        """The model that stands for this one wherever it is evaluated on held-out samples."""
        return replace(self, id=self.check_id) if self.check_id else self

    @property
    def has_solved_head(self) -> bool:
        return self.provenance.is_solved if self.provenance else self.trunk == self.origin

    @property
    def is_trained(self) -> bool:
        """Whether any weight comes from gradients, from which a sample cannot be subtracted."""
        return self.trunk != self.origin or not self.has_solved_head


@dataclass(frozen=True)
class SummarySource:
    """The state of a holder's data when it was summarised."""

    version: str
    labels: Mapping[str, int]  # sample counts
    magnitude: float  # of the summary's features
    rank: int | None = None  # of a compact summary; None for a full one
    # The origin's counters, as in `OriginDocument`, or 0 if it signs nothing.
    counter: int = 0
    withdrawal_counter: int = 0
    removal_token: str = ""  # as in `DataHolder`
    # Set if the summary is stored as the origin sent it, and so can be relayed.
    statement: SignedDocument | None = None


SummaryEntry: TypeAlias = tuple[SummarySource, Summary]
# A summary that is held outside memory until it is loaded, since each can take megabytes.
SpilledSummary: TypeAlias = tuple[SummarySource, Callable[[], Summary]]


@dataclass(frozen=True)
class Promotion:
    """A model to serve as the next version."""

    model: Model
    reason: str  # shown to the user
    accuracies: Mapping[str, LabelAccuracy]  # by label
    # The summaries of a new trunk by holder ID, which are stored atomically with the model.
    summaries: Mapping[str, SpilledSummary]
    sample_count: int = 0
    provenance: HeadProvenance | None = None
    check_model: Model | None = None  # see `StoredModel.check_id`


class LearnerStore(Protocol):
    """The learner's persistent state. Methods may block, so strategies call them in a thread.

    A `trunk` is a trunk's digest, and a `holder` is a holder ID.
    """

    def get_served_model(self) -> StoredModel | None: ...

    def load_model(self, stored_model: StoredModel) -> Model: ...

    def promote_model(self, promotion: Promotion, origin: str) -> None: ...

    def list_kept_models(self) -> list[StoredModel]:
        """Return the model of each kept version, newest first."""

    def revise_versions(self, revisions: Mapping[str, Promotion | None]) -> None:
        """Replace the model and accuracies of each version whose model ID is in `revisions`.

        None deletes the version. A reason is appended to the version's own.
        """

    def erase_unused_data(self) -> None:
        """Remove the replaced heads and summaries from the medium, whatever the quota."""

    @property
    def max_absent_summaries(self) -> int:
        """The number of summaries to keep of holders that are out of range."""

    def get_summary_sources(self, trunk: str) -> dict[str, SummarySource]:
        """Return the sources of the summaries of `trunk` by holder ID, oldest first."""

    def load_summary(self, trunk: str, holder: str, width: int) -> Summary | None: ...

    def load_signed_summary(self, trunk: str, holder: str) -> tuple[SummarySource, bytes] | None:
        """Return the source and the payload of a summary that has a statement."""

    def set_summary(
        self, trunk: str, holder: str, entry: SummaryEntry | None, payload: bytes = b""
    ) -> None:
        """Replace a holder's summary, or delete it if `entry` is None.

        A source that has a statement needs the `payload` to which that refers.
        """

    def spill_summary(self, source: SummarySource, summary: Summary) -> SpilledSummary:
        """Move `summary` out of memory, for as long as the result is referenced."""

    def delete_stale_summaries(self, holder: str, current_version: str) -> None:
        """Delete the summaries of `holder`, for any trunk, of data other than `current_version`."""

    def get_state(self, key: StateKey[_ValueT]) -> _ValueT: ...

    def set_state(self, key: StateKey[_ValueT], value: _ValueT) -> None: ...

    def load_checkpoint(self, slot: CheckpointSlot) -> tuple[Model, bytes] | None: ...

    def set_checkpoint(self, slot: CheckpointSlot, checkpoint: tuple[Model, bytes] | None) -> None:
        """Store a model and its training state. The summaries of its trunk are retained too."""

    def record_event(self, event: str, detail: str, peer: str = "") -> None:
        """Add a line to the history."""


class LearnerContext(Protocol):
    """The node that a strategy runs on."""

    id: str
    options: LearningOptions
    blocked_peer_ids: frozenset[str]
    # By holder ID, how its labels contradict the others'. The strategy sets this for the user.
    label_conflicts: Mapping[str, str]
    strategy_notices: Sequence[str]  # also set by the strategy, for the user

    @property
    def store(self) -> LearnerStore: ...

    @property
    def total_memory_bytes(self) -> float:
        """The total memory of the board, or of the node's cgroup."""

    def get_holders(self) -> list[DataHolder]: ...

    def get_contributors(self) -> Mapping[str, Contributor]:
        """Return the nodes that have announced data of the model's kind, by ID."""

    async def open_session(self, holder: DataHolder) -> SessionLink:
        """Invite `holder`. A refusal raises `SessionClosedError` and makes it unavailable."""

    def set_activity(self, activity: str) -> None:
        """Set the description of the current work that the user sees."""

    def publish_training_status(self, training_status: TrainingStatus | None) -> None:
        """Set the training status that peers see."""

    def publish_relay_offers(self, offers: RelayOffers, *, is_updating: bool) -> None:
        """Set the summaries that peers may request, and whether newer ones are being fetched."""


@dataclass(frozen=True)
class StrategyPause:
    """The strategy has no work until its context changes or `timeout_seconds` pass."""

    activity: str
    is_settled: bool  # whether nothing is left to learn from the holders in range
    timeout_seconds: float | None = None


class LearningStrategy(Protocol):
    """A policy for learning from holders, which a scheduler runs one iteration at a time."""

    async def run_iteration(self) -> StrategyPause | None:
        """Do the next unit of work. Return None to be called again immediately."""

    async def close(self) -> None:
        """Stop background work, and save unsaved progress."""
