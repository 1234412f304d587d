"""The config keys that a selecting server sends to an opl client, and the client's cost report."""

from typing import Annotated

from pydantic import Field

from opl.hwprobe.thermal import ThermalState
from opl.protocol.base_models import FrozenModel
from opl.protocol.limits import MAX_LABELS, MAX_STEPS
from opl.protocol.messages import BoundedSampleCount, ShortString

# Keys of a train message's config.
REPORT_COSTS_KEY = "opl-costs"  # if true, reply with a `ClientCostReport`
MAX_STEPS_KEY = "opl-steps"  # the maximum step count
PROBE_KEY = "opl-probe"  # if true, first take one untimed step, which starts the worker

REPORT_RECORD_KEY = "opl"  # the name of the reply's config record


class ClientCostReport(FrozenModel):
    """A client's cost for one round, and its state after the round."""

    steps: int = Field(ge=1, le=MAX_STEPS)
    full_steps: int = Field(ge=1, le=MAX_STEPS)  # of a round that is not shortened
    seconds: float = Field(ge=0, le=1e9)  # compute time
    thermal: ThermalState
    memory: int = Field(ge=0, le=1 << 50)  # the worker's peak, in bytes
    room: int = Field(ge=0, le=1 << 50)  # the worker's memory budget, in bytes
    joules: float | None = Field(default=None, ge=0)
    labels: Annotated[list[ShortString], Field(max_length=MAX_LABELS)]
    counts: Annotated[list[BoundedSampleCount], Field(max_length=MAX_LABELS)]  # for each label
