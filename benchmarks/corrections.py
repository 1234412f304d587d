"""Measures how soon a changed photo is served, with the default image model, and at what cost.

python -m benchmarks.corrections [--photos 1000 10000] [--nodes 5] [--repeats 3]

The photos are generated. "Served" is the first new model version after the call. CPU time and
written bytes cover the daemon and its workers until the node has settled again.
"""

import argparse
import io
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from statistics import median

import numpy as np
import psutil
from PIL import Image

from benchmarks import harness
from opl.lab.daemons import DaemonProcess, LoopbackFleet

LABELS = tuple(f"label{index}" for index in range(5))
PHOTO_SIZE = (320, 240)
SHARED_CHANGE_PHOTO_COUNT = 12  # at least ten remain after the held-out split
PEER_PHOTO_COUNT = 100
POLL_INTERVAL_SECONDS = 0.02


def generate_photo(rng: np.random.Generator, label: str) -> bytes:
    """Return a JPEG of smooth random colours, around a pattern that depends on `label`."""
    pattern = np.random.default_rng(list(label.encode())).integers(0, 128, (6, 8, 3))
    pixels = (pattern + rng.integers(0, 128, pattern.shape)).astype(np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(pixels).resize(PHOTO_SIZE, Image.Resampling.BICUBIC).save(buffer, "JPEG")
    return buffer.getvalue()


def add_node(daemons: LoopbackFleet, rng: np.random.Generator, photo_count: int) -> DaemonProcess:
    data_directory = daemons.root / f"photos{len(daemons)}"
    for index in range(photo_count):
        label = LABELS[index % len(LABELS)]
        (data_directory / label).mkdir(parents=True, exist_ok=True)
        (data_directory / label / f"{index}.jpg").write_bytes(generate_photo(rng, label))
    return daemons.add_node({"data.path": str(data_directory)})


def list_processes(daemon: DaemonProcess) -> list[psutil.Process]:
    assert daemon.process
    process = psutil.Process(daemon.process.pid)
    return [process, *process.children()]


def get_written_bytes(daemon: DaemonProcess) -> int:
    """Return the bytes written to storage. The daemon's count includes its exited workers."""
    total_bytes = 0
    for process in list_processes(daemon):
        with suppress(psutil.NoSuchProcess):
            total_bytes += process.io_counters().write_bytes
    return total_bytes


def get_model(daemon: DaemonProcess) -> dict:
    return daemon.client.status()["model"]


def measure_change(
    daemon: DaemonProcess, make_change: Callable[[], object], is_cold: bool
) -> tuple[float, float, float]:
    """Return the seconds until a new version is served, the CPU seconds, and the MB written."""
    if is_cold:
        harness.measure_time_until(lambda: len(list_processes(daemon)) == 1)
    version = get_model(daemon)["version"]
    cpu_seconds, written_bytes = daemon.get_cpu_seconds(), get_written_bytes(daemon)
    start_time = time.monotonic()
    make_change()
    harness.measure_time_until(
        lambda: get_model(daemon)["version"] != version, 60, POLL_INTERVAL_SECONDS
    )
    elapsed_seconds = time.monotonic() - start_time
    harness.measure_time_until(lambda: harness.is_settled(daemon))
    return (
        elapsed_seconds,
        daemon.get_cpu_seconds() - cpu_seconds,
        (get_written_bytes(daemon) - written_bytes) / 1e6,
    )


def iter_changes(
    daemon: DaemonProcess, rng: np.random.Generator
) -> Iterator[tuple[str, Callable[[], object]]]:
    """Yield one addition, and a relabelling and a deletion of two of the original photos."""
    client = daemon.client
    relabelled, deleted = client.list_samples(LABELS[0])[:2]
    yield "add", partial(client.add_sample, LABELS[1], (generate_photo(rng, LABELS[1]), "jpg"))
    yield "relabel", partial(client.relabel_samples, LABELS[1], ids=[relabelled["id"]])
    yield "delete", partial(client.delete_samples, ids=[deleted["id"]])


def measure_shared_change(daemons: Sequence[DaemonProcess], rng: np.random.Generator) -> float:
    """Return the seconds from the last photo of a new label until every node serves that label."""
    for _ in range(SHARED_CHANGE_PHOTO_COUNT):
        daemons[0].client.add_sample("new", (generate_photo(rng, "new"), "jpg"))
    return harness.measure_time_until(
        lambda: all("new" in get_model(daemon)["labels"] for daemon in daemons)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--nodes", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    for photo_count in arguments.photos:
        with harness.create_fleet() as daemons:
            daemon = add_node(daemons, rng, photo_count)
            harness.run_until_settled(daemons)
            for is_cold in (False, True):
                results: dict[str, list[tuple[float, float, float]]] = {}
                for _ in range(arguments.repeats):
                    for name, make_change in iter_changes(daemon, rng):
                        result = measure_change(daemon, make_change, is_cold)
                        results.setdefault(name, []).append(result)
                for name, rows in results.items():
                    seconds, cpu_seconds, megabytes = map(median, zip(*rows, strict=True))
                    print(
                        f"{photo_count} photos, {'cold' if is_cold else 'warm'} worker, {name}: "
                        f"served after {seconds:.2f} s, {cpu_seconds:.2f} CPU s, "
                        f"{megabytes:.2f} MB written",
                        flush=True,
                    )
            for _ in range(arguments.nodes - 1):
                add_node(daemons, rng, PEER_PHOTO_COUNT)
            harness.run_until_settled(daemons)
            print(
                f"{photo_count} photos: a new label is served on {len(daemons)} nodes after "
                f"{measure_shared_change(daemons, rng):.2f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
