"""The reports of an adaptation for users, and the measurement of its cost."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from opl.hwprobe.energy import EnergyMeter
from opl.trainers.adaptation.outcome import AdaptationOutcome


class AdaptationReport(AdaptationOutcome):
    """The outcome of an adaptation, and its cost."""

    cpu_seconds: float
    energy_joules: float | None  # of the whole board, if it has a power monitor

    @property
    def cost_description(self) -> str:
        energy = "" if self.energy_joules is None else f" and {self.energy_joules:.1f} J"
        return f"{self.cpu_seconds:.1f} CPU seconds{energy}"


class NodeReport(AdaptationReport):
    """The report of an adaptation on a running node."""

    served: bool  # an adapted model passed the promotion check
    joint_steps: int  # taken with neighbours

    @property
    def result_description(self) -> str:
        """What the node did. Like `action_description`, it is a phrase with no subject."""
        if not (self.changed or self.joint_steps):
            return "left the model unchanged"
        actions = [self.action_description] if self.changed else []
        if self.joint_steps:
            block_names = " and ".join(self.blocks)
            actions.append(f"trained {block_names} with neighbours for {self.joint_steps} steps")
        result = "is served" if self.served else "did not pass the check"
        return f"{', then '.join(actions)}; the result {result}"


@contextmanager
def measure_cost(
    sysfs_root: Path, get_cpu_seconds: Callable[[], float] = time.process_time
) -> Iterator[Callable[[], dict[str, Any]]]:
    """Yield a function that returns the cost so far, as fields of an `AdaptationReport`."""
    initial_cpu_seconds = get_cpu_seconds()
    with EnergyMeter(sysfs_root) as meter:
        yield lambda: {
            "cpu_seconds": get_cpu_seconds() - initial_cpu_seconds,
            "energy_joules": meter.joules,
        }
