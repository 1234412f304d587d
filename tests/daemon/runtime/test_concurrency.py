"""Change notifiers, timeouts and task lifetimes."""

import asyncio
import weakref

import pytest

from opl.daemon.runtime.concurrency import (
    ChangeNotifier,
    await_with_timeout,
    run_concurrently,
    wait_up_to,
)


async def test_notification_reaches_dependents_but_not_sources():
    source, unrelated = ChangeNotifier(), ChangeNotifier()
    dependent = ChangeNotifier(source, unrelated)
    events = [notifier.get_next_event() for notifier in (source, unrelated, dependent)]
    source.notify_all()
    assert [event.is_set() for event in events] == [True, False, True]
    assert not dependent.get_next_event().is_set()


async def test_source_does_not_keep_a_dependent_alive():
    source = ChangeNotifier()
    dependent = weakref.ref(ChangeNotifier(source))
    source.notify_all()
    assert dependent() is None


async def test_timeout_raises_or_returns():
    with pytest.raises(TimeoutError):
        await await_with_timeout(asyncio.Event().wait(), 0.001)
    assert await wait_up_to(asyncio.Event().wait(), 0.001) is None
    assert await await_with_timeout(asyncio.sleep(0, "result"), 60) == "result"


async def test_first_error_is_raised_after_the_other_tasks_have_cleaned_up():
    steps = []

    async def wait_then_clean_up():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.001)
            steps.append("cleaned up")

    async def raise_error():
        raise ValueError("first")

    with pytest.raises(ValueError, match="first"):
        await run_concurrently(wait_then_clean_up(), raise_error())
    assert steps == ["cleaned up"]


async def test_error_during_clean_up_does_not_replace_the_cancellation():
    started = asyncio.Event()

    async def fail_in_clean_up():
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            raise ValueError("during clean-up")

    task = asyncio.create_task(run_concurrently(fail_in_clean_up()))
    await started.wait()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


async def test_cancellation_does_not_interrupt_a_clean_up_in_progress():
    clean_up_started, may_finish, steps = asyncio.Event(), asyncio.Event(), []

    async def wait_then_clean_up():
        try:
            await asyncio.Event().wait()
        finally:
            clean_up_started.set()
            await may_finish.wait()
            steps.append("cleaned up")

    async def raise_error():
        raise ValueError("first")

    task = asyncio.create_task(run_concurrently(wait_then_clean_up(), raise_error()))
    await clean_up_started.wait()
    task.cancel()
    await asyncio.sleep(0)
    may_finish.set()
    await asyncio.wait([task])
    assert task.cancelled()
    assert steps == ["cleaned up"]
