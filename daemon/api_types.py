"""The control API's response types. They are plain dictionaries, so a client needs no library.

Their class names are released, as the names of the OpenAPI document's schemas.
"""

from typing import TYPE_CHECKING, Literal, TypeAlias

# pydantic, which writes the OpenAPI document, rejects typing's own before Python 3.12.
from typing_extensions import NotRequired, TypedDict

from opl.protocol.schema import Box, SourceKind
from opl.trainers.core.accuracy import AccuracyBasis

if TYPE_CHECKING:
    from opl.trainers.data.inventory import Inventory


# This node's side of a session. A tree's sessions have the last two.
SessionSide: TypeAlias = Literal["learner", "neighbour", "sender", "board"]


class SourceEvent(TypedDict):
    """A period in which the predictions for one source agreed on a label."""

    id: int
    source: str
    label: str  # "unknown" for an anomaly
    start: float  # seconds since 1970
    end: float | None  # None while it lasts
    score: float
    unknown: bool
    anomaly: float
    box: Box | None  # the part of the frame that was classified
    boxes: list[Box]  # everything that moved in that frame
    snapshot: str | None  # the snapshot's file extension, while one is stored


class EventChange(TypedDict):
    """The start or the end of a `SourceEvent`."""

    sequence: int
    phase: Literal["start", "end"]
    event: SourceEvent


class SourceReport(TypedDict):
    name: str
    url: str  # with *** for a password
    kind: SourceKind
    state: Literal["connecting", "running", "failed"]
    error: str
    rate: float  # inputs examined in a second
    label: str | None  # on which the predictions now agree; it may be a background label


class Event(TypedDict):
    """One line of history, or the start or end of a source's event."""

    time: float  # seconds since 1970, by the board's clock
    event: str
    peer: str
    detail: str
    source_event: NotRequired[SourceEvent]  # if `event` is "event_start" or "event_end"


# The source of the samples that would improve a label.
SampleNeed: TypeAlias = Literal["this_node", "another_node", "more"]


class AccuracyReport(TypedDict):
    """The evidence for one label's accuracy."""

    accuracy: float | None
    interval: list[float] | None  # the lower and upper bound, at 95%
    sample_count: int | None
    basis: AccuracyBasis  # where it was measured
    holder_count: int | None
    needs: SampleNeed | None


class ViewReport(TypedDict):
    """The part of each image that the node classifies."""

    subject: Literal["frame", "foreground"]
    region: list[float] | None  # left, top, right and bottom, from 0 to 1


class ModelReport(TypedDict):
    version: int
    name: str
    labels: list[str]
    accuracy: dict[str, float]  # by label, for this node's inputs
    accuracy_details: dict[str, AccuracyReport]  # by label
    advice: list[str]  # which labels need samples, and from where
    held: bool
    frozen: str  # which part cannot be trained, and why
    rate_hz: float | None  # to which a series is resampled
    view: ViewReport | None  # null unless the node has images, and the model allows a choice


class DataReport(TypedDict):
    kind: str | None
    labels: dict[str, int]
    shared: dict[str, int]
    unshared: dict[str, int]  # distinct samples that `data.share` allows, but are not shared yet
    needed: dict[str, int]  # new samples with which those will be shared
    skipped: list[dict[str, str]]  # the first few, each with `path` and `reason`
    skipped_count: int


def build_data_report(inventory: "Inventory") -> DataReport:
    return DataReport(
        kind=inventory.schema_.kind if inventory.schema_ else None,
        labels=inventory.labels,
        shared=inventory.shared,
        unshared=inventory.unshared,
        needed=inventory.needed,
        skipped=[skipped_file.model_dump() for skipped_file in inventory.skipped],
        skipped_count=inventory.skipped_count,
    )


class Status(TypedDict):
    id: str
    name: str
    pid: int
    port: int
    bluetooth: str  # "on (hci0)", or "off: " and why
    dashboard: str | None  # its address on this machine
    activity: str
    settled: bool  # nothing is left to learn from the peers in range
    accepting: bool
    thermal: Literal["nominal", "fair", "serious", "critical"]
    temperature: float | None
    duty: float
    board: str
    engine: str
    provider: str | None  # unknown until the worker has run
    peers: int
    sessions: int
    goal: list[str]
    columns: list[str]  # the order of the values in a row or window sent as an array
    model: ModelReport | None
    data: DataReport
    notices: list[str]


class PeerReport(TypedDict):
    id: str
    name: str
    labels: dict[str, int]
    via: list[str]
    signal: int | None  # of its Bluetooth advert, in dBm
    address: str
    member: bool  # of this node's fleet
    accepting: bool
    blocked: bool
    note: str
    last_contact: float | None  # seconds since 1970; for a relayed node, by the relay's account


class FleetNodeReport(TypedDict):
    """A node's last status. Of an earlier release, only the name, labels and contact are known."""

    id: str
    name: str
    version: str | None
    board: str
    is_local: bool
    in_range: bool
    running: bool  # false if only a command connected it, as on a laptop
    revoked: bool
    last_contact_seconds: int  # since any node is known to have had it in range
    status_age_seconds: int
    are_ages_minimum: bool  # they lack the time for which a board that held the status was off
    thermal: str | None
    temperature: float | None
    disk_free_bytes: int | None
    disk_total_bytes: int | None
    labels: dict[str, int]  # the 12 shared labels with the most samples
    label_count: int  # of all shared labels
    model_label_count: int | None  # of its model, without its unshared labels
    accuracy: float | None  # the mean over those
    notices: list[str]
    has_same_log: bool | None  # it had the same revocations and fleet settings as this node


class SessionReport(TypedDict):
    peer: str
    name: str
    role: SessionSide
    doing: str
    progress: float
    seconds: float
    requests: int
    sent: int
    received: int


class Prediction(TypedDict):
    label: str
    score: float
    unknown: bool
    anomaly: NotRequired[float]  # absent from a tree's board with an earlier release
    box: NotRequired[Box | None]


class Added(TypedDict):
    path: str
    id: str


class SampleReport(TypedDict):
    """One of the node's samples. Copies with equal content have the same `id`."""

    id: str
    label: str
    path: str
    line: int | None  # where the sample starts in a table, from 1


class SampleChange(TypedDict):
    """A relabelled or deleted sample. With an override, its file is left as it is."""

    id: str
    previous_label: str
    path: str  # after any move
    action: Literal["moved", "removed", "overridden", "unchanged"]


class ContextReport(TypedDict):
    number: int
    labels: dict[str, int]  # the node's own samples in it
    state: Literal["enriched", "plentiful", "familiar", "wanted", "waiting"]
    enriched: list[str]  # the labels that have samples from the server
    sent: int  # bytes of weights and of samples, in this run
    received: int


class Enrichment(TypedDict):
    contexts: list[ContextReport]
    lacking: list[str]  # labels that the server's pool does not have
    promoted: bool  # a new version passed the check


class LoginCode(TypedDict):
    code: str


class Failure(TypedDict):
    error: str
