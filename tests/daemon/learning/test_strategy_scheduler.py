"""What ends a strategy's pause, on virtual time."""

import asyncio
import random

import pytest

from opl.daemon.learning.peer_backoff import PeerBackoff
from opl.daemon.learning.strategy_scheduler import StrategyScheduler
from opl.daemon.runtime.concurrency import ChangeNotifier, wait_up_to
from opl.lab.sim.virtual_time import run_in_virtual_time
from opl.protocol.errors import SessionClosedError
from opl.trainers.strategies.interface import StrategyPause

SETTLED = StrategyPause("idle", is_settled=True)


class SchedulerHarness:
    def __init__(self):
        self.changed = ChangeNotifier()
        self.backoff = PeerBackoff(random.Random(0))
        self.scheduler = StrategyScheduler(self.changed, self.backoff)

    def collect_iteration_times(self, results, *timed_actions):
        """Return when iterations ran. Each returns the next of `results`, or calls it for that."""
        times, results = [], iter(results)

        async def run_iteration():
            times.append(asyncio.get_running_loop().time())
            result = next(results, SETTLED)
            return result() if callable(result) else result

        async def run_scheduler():
            for at, action in timed_actions:
                asyncio.get_running_loop().call_at(at, action)
            await wait_up_to(self.scheduler.run_turns(run_iteration), 1000)

        run_in_virtual_time(run_scheduler())
        return pytest.approx(times, abs=0.01)


@pytest.fixture
def harness():
    return SchedulerHarness()


def test_none_repeats_at_once_and_a_pause_lasts_its_timeout(harness):
    pause = StrategyPause("waiting", is_settled=False, timeout_seconds=30)
    assert harness.collect_iteration_times([None, None, pause]) == [0, 0, 0, 30.1]


def test_burst_of_changes_causes_one_iteration(harness):
    changes = [(at, harness.changed.notify_all) for at in (5, 5.02, 5.05)]
    assert harness.collect_iteration_times([], *changes) == [0, 5.1]


def test_change_during_an_iteration_is_not_missed(harness):
    def change_and_settle():
        harness.changed.notify_all()
        return SETTLED

    assert harness.collect_iteration_times([change_and_settle]) == [0, 0.1]


def test_end_of_a_backoff_ends_the_pause(harness):
    harness.backoff.record_failure("peer", "", SessionClosedError("hot", "", 20), 0)
    expires_at = harness.backoff.get_active_entry("peer", "", 0).expires_at
    assert harness.collect_iteration_times([]) == [0, expires_at + 0.1]


def test_settled_state_ends_with_the_change_itself(harness):
    states = []

    def record_state_around_change():
        states.append(harness.scheduler.is_settled)
        harness.changed.notify_all()
        states.append(harness.scheduler.is_settled)

    unsettled = StrategyPause("waiting", is_settled=False)
    actions = [(at, record_state_around_change) for at in (5, 10)]
    harness.collect_iteration_times([SETTLED, unsettled], *actions)
    assert states == [True, False, False, False]
