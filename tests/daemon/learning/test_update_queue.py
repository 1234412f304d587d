"""Requests that wait for the learner's loop."""

import asyncio
from types import SimpleNamespace

import pytest

from opl.daemon.learning.update_queue import UpdateQueue
from opl.protocol.errors import InvalidInputError, UnavailableError


def create_promoter(pending_holders=()):
    return SimpleNamespace(summary_fetcher=SimpleNamespace(pending_holders=pending_holders))


async def submit_in_background(queue, update):
    task = asyncio.create_task(queue.submit_update(update))
    await asyncio.sleep(0)
    return task


async def return_promoter(promoter):
    return promoter


async def test_update_wakes_the_learner_and_waits_for_pending_summaries():
    woken = asyncio.Event()
    queue = UpdateQueue(woken.set)
    request = await submit_in_background(queue, return_promoter)
    assert woken.is_set()
    assert not await queue.run_if_due(create_promoter(["peer"]))
    promoter = create_promoter()
    assert await queue.run_if_due(promoter)
    assert await request is promoter
    assert not await queue.run_if_due(promoter)


async def test_expected_error_goes_only_to_the_caller():
    async def reject_update(_):
        raise InvalidInputError("no such block")

    queue = UpdateQueue(lambda: None)
    request = await submit_in_background(queue, reject_update)
    assert await queue.run_if_due(create_promoter())
    with pytest.raises(InvalidInputError, match="no such block"):
        await request


async def test_withdrawn_update_does_not_run():
    calls = []

    async def record_call(promoter):
        calls.append(promoter)

    queue = UpdateQueue(lambda: None)
    (await submit_in_background(queue, record_call)).cancel()
    await queue.run_if_due(create_promoter())
    assert calls == []


async def test_closing_fails_waiting_and_later_requests():
    queue = UpdateQueue(lambda: None)
    request = await submit_in_background(queue, return_promoter)
    queue.close()
    for awaitable in (request, queue.submit_update(return_promoter)):
        with pytest.raises(UnavailableError, match="try again"):
            await awaitable
