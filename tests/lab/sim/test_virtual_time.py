"""The virtual-time event loop."""

import asyncio

import pytest

from opl.lab.sim.virtual_time import run_in_virtual_time


def test_clock_jumps_to_timers_and_thread_work_takes_no_time():
    async def main():
        await asyncio.gather(asyncio.sleep(3e7), asyncio.sleep(5))
        await asyncio.sleep(1e-12)
        with pytest.raises(ZeroDivisionError):
            await asyncio.to_thread(divmod, 1, 0)
        return await asyncio.to_thread(sum, range(1000)), asyncio.get_running_loop().time()

    assert run_in_virtual_time(main()) == (499_500, pytest.approx(3e7, abs=1e-6))


def test_order_of_finished_tasks_does_not_depend_on_memory_addresses():
    async def get_completion_order(padding_bytes):
        tasks_with_padding = [
            (asyncio.create_task(asyncio.sleep(1, index)), bytes(padding_bytes))
            for index in range(40)
        ]
        done_tasks, _ = await asyncio.wait([task for task, _ in tasks_with_padding])
        return [task.result() for task in done_tasks]

    expected_order = run_in_virtual_time(get_completion_order(10))
    assert run_in_virtual_time(get_completion_order(170)) == expected_order


def test_deadlock_raises_error():
    async def main():
        await asyncio.Event().wait()

    with pytest.raises(RuntimeError, match="waiting for another"):
        run_in_virtual_time(main())
