"""Sends large images from eight clients at once to a node in a 512 MiB cgroup. Needs root.

python -m benchmarks.large_images DATA_DIRECTORY
"""

import io
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image

from benchmarks import harness
from benchmarks.memory_limit import MEMORY_LIMIT_BYTES, MemoryCgroup, create_memory_cgroup
from opl.daemon.client import Client
from opl.protocol.errors import OplError
from opl.protocol.limits import MEBIBYTE

_CLIENT_COUNT = 8
_FRAME_SIZE = (4056, 3040)  # the Raspberry Pi HQ camera
_POLL_INTERVAL_SECONDS = 0.005
_ENCODINGS = (
    ("jpg", "RGB", {}),
    ("png", "RGBA", {"compress_level": 0}),
    ("bmp", "RGB", {}),
    ("tif", "RGB", {"compression": "packbits", "strip_size": 1 << 30}),
    ("heic", "RGB", {"enc_params": {"preset": "ultrafast"}}),
    ("webp", "RGB", {"method": 0}),
)


def encode_image(image: Image.Image, suffix: str, **options: object) -> tuple[bytes, str]:
    stream = io.BytesIO()
    image.save(stream, Image.registered_extensions()[f".{suffix}"], **options)
    return stream.getvalue(), suffix


def iter_samples() -> Iterator[tuple[str, tuple[bytes, str]]]:
    pillow_heif.register_heif_opener()
    frame = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8))
    frame = frame.resize(_FRAME_SIZE)
    for name, array in (("RGB", np.asarray(frame)), ("RGBA", np.asarray(frame.convert("RGBA")))):
        stream = io.BytesIO()
        np.save(stream, array)
        yield f"12 MP {name} array", (stream.getvalue(), "npy")
    for suffix, mode, options in _ENCODINGS:
        yield f"12 MP {mode} {suffix}", encode_image(frame.convert(mode), suffix, **options)
    for mode in ("RGB", "RGBA", "L"):
        yield f"79 MP {mode} png", encode_image(Image.new(mode, (8900, 8900)), "png")


def read_resident_bytes(cgroup: MemoryCgroup) -> int:
    """Return the memory of `cgroup` without the page cache."""
    statistics = (cgroup.directory / "memory.stat").read_text()
    return int(re.search(r"^(?:anon|rss) (\d+)", statistics, re.MULTILINE)[1])


def send_samples(node_directory: Path, cgroup: MemoryCgroup, sample: tuple[bytes, str]) -> str:
    """Return a table row with the outcomes, the longest wait and the peak memory."""
    barrier = threading.Barrier(_CLIENT_COUNT)

    def run_client(index: int) -> tuple[str, float]:
        with Client(node_directory) as client:
            start_time = time.monotonic()
            try:
                client.predict(sample)
                if index == 0:  # the other worker then decodes it too
                    client.add_sample("frame", sample)
                outcome = "answered"
            except OplError as error:
                outcome = f"{type(error).__name__}: {error}"
            seconds = time.monotonic() - start_time
            barrier.wait()  # an idle connection must not hold its last body
        return outcome, seconds

    peak_bytes = 0
    with ThreadPoolExecutor(_CLIENT_COUNT) as executor:
        futures = [executor.submit(run_client, index) for index in range(_CLIENT_COUNT)]
        while not all(future.done() for future in futures):
            peak_bytes = max(peak_bytes, read_resident_bytes(cgroup))
            time.sleep(_POLL_INTERVAL_SECONDS)
    outcomes, durations = zip(*(future.result() for future in futures), strict=True)
    summary = "; ".join(f"{count} {outcome}" for outcome, count in Counter(outcomes).items())
    return f"{summary} | {max(durations):.1f} s | {peak_bytes / MEBIBYTE:.0f} MiB"


def run_clients(data_directory: Path, cgroup: MemoryCgroup) -> None:
    with harness.create_fleet() as daemons:
        archive_path = Path(*harness.partition_cifar(data_directory, daemons.root, [range(2)], 20))
        photo_directory = daemons.root / "photos"
        photo_directory.mkdir()
        archive_path.rename(photo_directory / archive_path.name)
        node = daemons.add_node({"data.path": str(photo_directory)})
        node.start("sh", "-c", f'echo $$ > {cgroup.directory}/cgroup.procs && exec "$@"', "sh")
        harness.run_until_settled(daemons)
        for name, sample in iter_samples():
            print(f"| {name} | {send_samples(node.directory.path, cgroup, sample)} |", flush=True)
        print(f"guard events: {harness.get_event_details(node, 'guard') or 'none'}")


def main() -> None:
    arguments = harness.create_argument_parser(__doc__).parse_args()
    cgroup = create_memory_cgroup()
    try:
        cgroup.limit_path.write_text(str(MEMORY_LIMIT_BYTES))
        run_clients(arguments.data, cgroup)
        print(re.search(r"oom_kill \d+", cgroup.oom_events_path.read_text())[0])
    finally:
        cgroup.directory.rmdir()


if __name__ == "__main__":
    main()
