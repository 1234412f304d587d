"""Measures a daemon's restart, memory and detection of a new file, with 10,000 and 100,000 images.

python -m benchmarks.large_directory
"""

from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from benchmarks import harness
from benchmarks.process_memory import read_resident_bytes
from opl.lab.daemons import DaemonProcess

IMAGE_COUNTS = (10_000, 100_000)
LABEL_COUNT = 10


def write_random_image(data_directory: Path, index: int, rng: np.random.Generator) -> None:
    label_directory = data_directory / f"label{index % LABEL_COUNT}"
    label_directory.mkdir(parents=True, exist_ok=True)
    pixels = rng.integers(0, 256, (16, 16, 3), np.uint8)
    Image.fromarray(pixels).save(label_directory / f"{index}.png")


def count_samples(daemon: DaemonProcess) -> int:
    status = daemon.get_status()
    return sum(status["data"]["labels"].values()) if status else 0


def read_peak_bytes(daemon: DaemonProcess) -> int:
    """Return the sum of the peak resident sizes of the daemon and its workers."""
    daemon_process = psutil.Process(daemon.process.pid)
    total_bytes = 0
    for process in (daemon_process, *daemon_process.children()):
        with suppress(OSError):
            total_bytes += read_resident_bytes(pid=process.pid)
    return total_bytes


def measure_directory(image_count: int) -> None:
    rng = np.random.default_rng(0)
    with harness.create_fleet() as daemons:
        data_directory = daemons.root / "data"
        for index in range(image_count):
            write_random_image(data_directory, index, rng)
        node = daemons.add_node(
            {"data.path": str(data_directory), "model.source": "cnn", "learning.max_steps": 0}
        )
        learning_seconds = harness.run_until_settled(daemons)
        learning_bytes = read_peak_bytes(node)

        node.stop()
        node.start()
        restart_seconds = harness.measure_time_until(
            lambda: count_samples(node) == image_count and harness.is_settled(node),
            poll_interval_seconds=0.02,
        )
        restart_bytes = read_peak_bytes(node)

        initial_cpu_seconds = node.get_cpu_seconds()
        write_random_image(data_directory, image_count, rng)
        detection_seconds = harness.measure_time_until(
            lambda: count_samples(node) == image_count + 1
        )
        cpu_seconds = node.get_cpu_seconds() - initial_cpu_seconds
        print(
            f"{image_count:,} images: "
            f"read and learned in {learning_seconds:.0f} s within {learning_bytes / 1e6:.0f} MB; "
            f"restart {restart_seconds:.2f} s within {restart_bytes / 1e6:.0f} MB; "
            f"a new file is counted in {detection_seconds:.2f} s for {cpu_seconds:.2f} CPU s"
        )


def main() -> None:
    for image_count in IMAGE_COUNTS:
        measure_directory(image_count)


if __name__ == "__main__":
    main()
