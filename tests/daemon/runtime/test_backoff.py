"""Exponential backoff and the retry loop, on virtual time."""

import asyncio

import pytest

from opl.daemon.runtime.backoff import Backoff, retry_with_backoff
from opl.lab.sim.virtual_time import run_in_virtual_time


def test_delay_doubles_to_its_maximum_and_resets():
    backoff = Backoff(1, 5)
    assert not backoff.is_failing
    assert [backoff.record_failure() for _ in range(5)] == [1, 2, 4, 5, 5]
    assert backoff.is_failing
    backoff.reset()
    assert backoff.record_failure() == 1


def test_retries_are_spaced_by_the_backoff_which_a_long_attempt_resets():
    start_times, errors = [], []
    durations = iter([0, 0, 0, 100, 0])

    async def attempt_operation():
        start_times.append(asyncio.get_running_loop().time())
        if (duration := next(durations, None)) is None:
            return "result"
        await asyncio.sleep(duration)
        raise ValueError(duration)

    async def record_error(error):
        errors.append(error)

    result = run_in_virtual_time(retry_with_backoff(attempt_operation, Backoff(1, 8), record_error))
    assert result == "result"
    assert start_times == pytest.approx([0, 1, 3, 7, 108, 110], abs=0.01)
    assert len(errors) == 5


async def test_error_callback_can_end_the_retries():
    async def fail_always():
        raise ValueError("fatal")

    async def raise_error(error):
        raise error

    with pytest.raises(ValueError, match="fatal"):
        await retry_with_backoff(fail_always, Backoff(1, 8), raise_error)
