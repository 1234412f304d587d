"""A node's open sessions, on either side, and the time and bytes of their steps."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from opl.daemon.api_types import SessionReport, SessionSide
from opl.daemon.network.channel import PeerChannel, TrafficCounter
from opl.daemon.storage.metric_records import RecordedRole, RecordedStep, StepTotals
from opl.protocol import limits
from opl.protocol.errors import SessionClosedError
from opl.protocol.messages import ComputeRequest, TrainRequest
from opl.protocol.relay import RelayRequest


class StepMeter:
    """The time that has passed and the bytes that have moved since a step began."""

    def __init__(self, traffic: TrafficCounter) -> None:
        self._traffic = traffic
        self._started_at = time.monotonic()
        self._bytes_at_start = traffic.total_bytes

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started_at

    @property
    def bytes_moved(self) -> int:
        return self._traffic.total_bytes - self._bytes_at_start


@dataclass(eq=False)
class OpenSession:
    """One session with a peer. `role` is this node's side of it."""

    channel: PeerChannel
    peer_name: str
    role: RecordedRole
    connect_started_at: float | None = None  # on the learner's side
    activity: str = "starting"
    progress: float = 0.0
    requests: Counter[str] = field(default_factory=Counter)  # by message type
    started_at: float = field(default_factory=time.monotonic)
    _costs: defaultdict[RecordedStep, StepTotals] = field(
        default_factory=lambda: defaultdict(StepTotals)
    )
    _accounted_sent_bytes: int = 0
    _accounted_received_bytes: int = 0

    def __post_init__(self) -> None:
        if self.connect_started_at is not None:
            self.add_cost("connect", 1, self.started_at - self.connect_started_at)

    @property
    def bytes_moved(self) -> int:
        return self.channel.traffic.total_bytes

    @contextmanager
    def measure_exchange(self, activity: str) -> Iterator[StepMeter]:
        """Account for the block as the transfer of one model."""
        self.activity = activity
        meter = StepMeter(self.channel.traffic)
        yield meter
        self.add_cost("exchange", 1, meter.seconds)

    @contextmanager
    def measure_request(self, request: ComputeRequest | RelayRequest) -> Iterator[StepMeter]:
        """Account for the block as `request` and its reply."""
        self.activity = request.type
        self.progress = 0.0
        self.requests[request.type] += 1
        meter = StepMeter(self.channel.traffic)
        yield meter
        if isinstance(request, TrainRequest) and request.steps == limits.MAX_STEPS:
            self.add_cost("epoch", request.epochs, meter.seconds)
        elif isinstance(request, RelayRequest):
            self.add_cost("exchange", 1, meter.seconds)
        else:
            self.add_cost(request.type, 1, meter.seconds)

    def set_progress(self, fraction: float) -> None:
        self.progress = fraction

    def add_cost(self, step: RecordedStep, count: int, seconds: float) -> None:
        """Add to the totals of `step`, with all bytes that have moved since the previous step."""
        traffic = self.channel.traffic
        self._costs[step] += StepTotals(
            count,
            seconds,
            traffic.sent_bytes - self._accounted_sent_bytes,
            traffic.received_bytes - self._accounted_received_bytes,
        )
        self._accounted_sent_bytes = traffic.sent_bytes
        self._accounted_received_bytes = traffic.received_bytes

    def take_costs(self) -> dict[RecordedStep, StepTotals]:
        """Return the totals of the steps that finished since the previous call."""
        costs, self._costs = self._costs, defaultdict(StepTotals)
        return costs

    def build_report(self, side: SessionSide) -> SessionReport:
        return SessionReport(
            peer=self.channel.peer_id,
            name=self.peer_name,
            role=side,
            doing=self.activity,
            progress=self.progress,
            seconds=time.monotonic() - self.started_at,
            requests=self.requests.total(),
            sent=self.channel.traffic.sent_bytes,
            received=self.channel.traffic.received_bytes,
        )


class SessionRegistry:
    """All open sessions, and the node's total traffic, which the daily budget limits."""

    def __init__(self) -> None:
        self.open_sessions: list[OpenSession] = []  # for learning; a guard may end them
        self.on_open: Callable[[], object] = lambda: None
        self.on_close: Callable[[OpenSession], object] = lambda _: None
        self._service_sessions: dict[OpenSession, SessionSide] = {}
        self._other_bytes = 0  # of closed sessions, and of traffic outside any session

    @property
    def bytes_moved(self) -> int:
        sessions = *self.open_sessions, *self._service_sessions
        return self._other_bytes + sum(session.bytes_moved for session in sessions)

    def count_neighbour_sessions(self) -> int:
        """Return the number of learners that this node is answering."""
        return sum(session.role == "neighbour" for session in self.open_sessions)

    def build_reports(self) -> list[SessionReport]:
        return [
            *(session.build_report(session.role) for session in self.open_sessions),
            *(session.build_report(side) for session, side in self._service_sessions.items()),
        ]

    def add_session(self, session: OpenSession) -> None:
        self.open_sessions.append(session)
        self.on_open()

    def remove_session(self, session: OpenSession) -> None:
        self.open_sessions.remove(session)
        self._other_bytes += session.bytes_moved
        session.add_cost("other", 0, 0.0)
        self.on_close(session)

    def end_all_sessions(self, error: SessionClosedError) -> None:
        for session in self.open_sessions:
            session.channel.mark_closed(error)

    @contextmanager
    def track_service_session(self, session: OpenSession, side: SessionSide) -> Iterator[None]:
        """List a role's own session as `side`. It takes no slot and is in no timing record."""
        self._service_sessions[session] = side
        try:
            yield
        finally:
            del self._service_sessions[session]
            self._other_bytes += session.bytes_moved

    def add_bytes_moved(self, byte_count: int) -> None:
        """Count traffic outside any session."""
        self._other_bytes += byte_count
