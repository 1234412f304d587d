"""The bound on the request bodies that the control API holds at one time."""

import asyncio
import random

import pytest

from opl.daemon.api import body_budget
from opl.daemon.api.body_budget import BodyBudget
from opl.protocol.errors import UnavailableError
from opl.protocol.limits import MEBIBYTE


async def test_admitted_bodies_fit_budget_in_any_order_and_with_cancellations(monkeypatch):
    monkeypatch.setattr(body_budget, "release_free_memory", lambda: None)  # slow in a test process
    rng = random.Random(0)
    budget = BodyBudget(512 * MEBIBYTE)
    held_sizes = []
    peak_counts = []

    async def send_request(size_bytes, step_count):
        async with budget.reserve_bytes(size_bytes):
            held_sizes.append(size_bytes)
            try:
                assert len(held_sizes) == 1 or sum(held_sizes) <= 32 * MEBIBYTE
                peak_counts.append(len(held_sizes))
                for _ in range(step_count):
                    await asyncio.sleep(0)
            finally:
                held_sizes.remove(size_bytes)

    tasks = [
        asyncio.create_task(send_request(rng.choice([2, 9, 36]) * MEBIBYTE, rng.randrange(9)))
        for _ in range(200)
    ]
    for task in rng.sample(tasks, 50):
        await asyncio.sleep(0)
        task.cancel()
    results = await asyncio.gather(*tasks, return_exceptions=True)
    assert not any(isinstance(result, Exception) for result in results)
    assert max(peak_counts) > 2


async def test_stalled_request_delays_only_large_ones_and_not_for_ever(monkeypatch):
    monkeypatch.setattr(body_budget, "_WAIT_TIMEOUT_SECONDS", 0.01)
    budget = BodyBudget(512 * MEBIBYTE)
    async with budget.reserve_bytes(budget.max_body_bytes), budget.reserve_bytes(1000):
        with pytest.raises(UnavailableError, match="fewer or smaller samples"):
            async with budget.reserve_bytes(2 * MEBIBYTE):
                pass
