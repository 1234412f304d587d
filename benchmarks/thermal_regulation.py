"""Measures the temperature and throughput of a daemon under continuous load.

    python -m benchmarks.thermal_regulation [--board NAME] [--seconds 150]

The board is emulated: a thermal model turns the node's CPU time into sensor readings.
"""

import argparse
import asyncio
import time

import psutil

from benchmarks import harness
from opl.lab.daemons import LoopbackFleet
from tests import fashion_mnist
from tests.hwprobe.board_emulation import write_emulated_board
from tests.hwprobe.thermal_model import THERMAL_PROFILES, ThermalModel
from tests.system.protocol_client import build_test_model, open_session

LABELS = ["coat", "dress"]
UPDATE_INTERVAL_SECONDS = 0.1


async def send_training_requests(daemons: LoopbackFleet) -> dict:
    """Send requests to the first node until it ends the session, and return its last message."""
    model = build_test_model(LABELS, "vgg16")
    blocks = list(model.trunk.architecture.block_names)
    request = {"blocks": blocks, "batch": 32, "optimiser": "sgd", "rate": 1e-4, "epochs": 100}
    async with open_session(daemons[0].get_status()["port"], daemons.fleet, LABELS) as client:
        await client.upload_model(model)
        while True:
            reply = await client.send_request("train", **request)
            if reply["type"] != "update":
                return reply


async def measure_regulation(daemons: LoopbackFleet, profile_name: str, seconds: float) -> None:
    """Load a node for `seconds`, then time its shutdown of work at a critical temperature."""
    profile = THERMAL_PROFILES[profile_name]
    core_count = len(psutil.Process().cpu_affinity())
    sysfs_root = daemons.root / "sys"
    board = write_emulated_board(sysfs_root, profile.kind, profile.idle_celsius)
    data_path = fashion_mnist.write_npz(daemons.root / "data.npz", LABELS, 600)
    node = daemons.add_node(
        {
            "data.path": str(data_path),
            "learning.enabled": False,
            "hardware.sysfs_root": str(sysfs_root),
        }
    )
    harness.run_until_settled(daemons)

    thermal_model = ThermalModel(profile)
    load_task = asyncio.create_task(send_training_requests(daemons))
    start_time = previous_time = time.monotonic()
    initial_cpu_seconds = previous_cpu_seconds = node.get_cpu_seconds()
    temperatures = []
    while previous_time - start_time < seconds:
        await asyncio.sleep(UPDATE_INTERVAL_SECONDS)
        now = time.monotonic()
        cpu_seconds = node.get_cpu_seconds()
        interval_seconds = now - previous_time
        load = (cpu_seconds - previous_cpu_seconds) / interval_seconds / core_count
        thermal_model.advance_time(interval_seconds, load)
        board.set_temperature(thermal_model.read_sensor())
        temperatures.append(thermal_model.temperature_celsius)
        previous_time = now
        previous_cpu_seconds = cpu_seconds
    assert not load_task.done(), f"the session ended early with {load_task.result()}"

    total_cpu_seconds = previous_cpu_seconds - initial_cpu_seconds
    mean_load = total_cpu_seconds / core_count / (previous_time - start_time)
    best_load = profile.compute_max_constant_duty_cycle(seconds)
    second_half = temperatures[len(temperatures) // 2 :]
    print(f"{profile_name}: peak {max(temperatures):.1f} °C against {profile.throttle_celsius:.0f}")
    print(f"second half: {min(second_half):.1f} to {max(second_half):.1f} °C")
    print(
        f"load {mean_load:.1%}, "
        f"which is {mean_load / best_load:.0%} of the best constant load ({best_load:.1%})"
    )

    board.set_temperature(profile.throttle_celsius + 10)
    start_time = time.monotonic()
    close_message = await load_task
    await asyncio.to_thread(
        harness.measure_time_until, lambda: not psutil.Process(node.process.pid).children()
    )
    print(
        f"critical: stopped the worker and closed the session ({close_message['reason']}) "
        f"in {time.monotonic() - start_time:.2f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--board", choices=THERMAL_PROFILES, default="small and quick")
    parser.add_argument("--seconds", type=float, default=150)
    arguments = parser.parse_args()
    with harness.create_fleet() as daemons:
        asyncio.run(measure_regulation(daemons, arguments.board, arguments.seconds))


if __name__ == "__main__":
    main()
