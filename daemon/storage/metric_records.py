"""The records that a report is made from, as a node's store or the simulator supplies them.

Each `at` is in seconds of the node's running time, which no change of the wall clock moves.
The names of the classes that `NodeRecords` holds are released, as OpenAPI schema names.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from opl.hwprobe.thermal import ThermalState

# These bounds are checked where records are read from a file.
_Seconds = Annotated[float, Field(ge=0, le=1e12)]
_Count = Annotated[int, Field(ge=0, le=2**63)]
_Fraction = Annotated[float, Field(ge=0, le=1)]
_Celsius = Annotated[float, Field(ge=-1000, le=1000)]

RecordedRole = Literal["learner", "neighbour"]
RecordedStep = Literal[
    "discover",  # from the discovery of a peer until its profile is known
    "connect",  # from the connection attempt until the invitation is accepted
    "exchange",  # the transfer of a model, in either direction
    "epoch",
    "train",  # a few local steps
    "gradient",
    "summarise",
    "evaluate",
    "other",  # bytes only: heartbeats, and steps that were cut short
]


@dataclass(frozen=True, slots=True)
class StepTotals:
    """The count, time and bytes of some steps."""

    count: int = 0
    seconds: float = 0.0
    sent: int = 0
    received: int = 0

    def __add__(self, other: "StepTotals | Timing") -> "StepTotals":
        return StepTotals(
            self.count + other.count,
            self.seconds + other.seconds,
            self.sent + other.sent,
            self.received + other.received,
        )


@dataclass(frozen=True, slots=True)
class Timing:
    """The sum of the steps of one kind with one peer."""

    at: _Seconds
    peer: str  # its ID
    name: str
    role: RecordedRole  # this node's; the neighbour does a request's work
    step: RecordedStep
    thermal: ThermalState  # this node's
    count: _Count
    seconds: _Seconds
    sent: _Count = 0
    received: _Count = 0


@dataclass(frozen=True, slots=True)
class Score:
    """One label's accuracy under a newly served version. A version's labels share one `at`."""

    at: _Seconds
    version: int
    label: str
    accuracy: _Fraction


@dataclass(frozen=True, slots=True)
class Heat:
    """One sample of the board's thermal state and of the node's load."""

    at: _Seconds
    temperature: _Celsius | None
    thermal: ThermalState
    duty: _Fraction  # the fraction of time that the guard lets the worker compute
    load: _Fraction  # the fraction of the usable cores that it kept busy since the last record


@dataclass(frozen=True)
class NodeRecords:
    """All records of one node. Each list is oldest first."""

    id: str
    name: str
    device: str  # nodes with the same one share a row of the timing tables
    timings: list[Timing] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    heat: list[Heat] = field(default_factory=list)
