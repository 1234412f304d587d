"""Measures what a camera costs a real node, over RTSP. Needs `mediamtx` on the PATH.

    python -m benchmarks.sources DATA_DIRECTORY still [--seconds 60]
    python -m benchmarks.sources DATA_DIRECTORY day [--hours 24] [--speed 100]

still: the CPU time for a still 720p camera at 5 frames a second, with the default model.
day: memory and disk while a camera of 1 frame a second is replayed faster than real time. Its
server is stopped and started again in every second hour, and the board is hot in hours 13 and 14.
If an hour has few events, the replay outruns the machine: lower the speed.
"""

import io
import itertools
import time
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
import psutil
from PIL import Image

from benchmarks import harness
from opl.daemon.config.source_list import add_source
from opl.lab.daemons import DaemonProcess
from opl.lab.videos import write_video
from opl.protocol.limits import MEBIBYTE
from opl.trainers.core.model import Array
from tests.hwprobe.board_emulation import write_emulated_board
from tests.media_streams import RtspCamera
from tests.trainers.camera.scenes import COLOURS, Scene, write_colour_model

STILL_SIZE = (1280, 720)
SENSOR_NOISE = 3  # in grey levels
LOOP_SECONDS = 120  # of the day's video, which has two events
HOT_HOURS = (13, 14)
EVENT_QUOTAS = {"events.history": 500, "events.snapshots_mb": 2}


def find_ingest_process(daemon: DaemonProcess) -> psutil.Process:
    children = psutil.Process(daemon.process.pid).children()
    return next(child for child in children if "opl.daemon.ingest" in child.cmdline())


def connect_camera(daemon: DaemonProcess, camera: RtspCamera) -> None:
    add_source(daemon.directory, "camera", camera.url)
    daemon.client.reload()
    harness.measure_time_until(
        lambda: any(report["rate"] for report in daemon.client.list_sources()), 600, 1
    )
    harness.measure_time_until(
        lambda: len(psutil.Process(daemon.process.pid).children()) == 1, 600, 1
    )


def measure_still_camera(data_directory: Path, seconds: float) -> None:
    with harness.create_fleet() as daemons:
        with av.open(data_directory / "pets09_s2l1.mp4") as video:
            frames = itertools.islice(video.decode(video=0), 0, 400, 20)
            images = [frame.to_image().resize(STILL_SIZE) for frame in frames]
        for index, image in enumerate(images):
            path = daemons.root / "data" / ("person", "group")[index % 2] / f"{index}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            image.save(path)
        scene, rng = np.median(images[::4], axis=0).astype(np.float32), np.random.default_rng(0)
        noisy_frames = (
            (scene + SENSOR_NOISE * rng.standard_normal((*scene.shape[:2], 1), np.float32))
            .clip(0, 255)
            .astype(np.uint8)
            for _ in range(10)
        )
        video_path = write_video(daemons.root / "still.mp4", noisy_frames)
        daemon = daemons.add_node({"data.path": str(daemons.root / "data")})
        harness.run_until_settled(daemons, on_poll=lambda _: time.sleep(1))
        with RtspCamera(daemons.root, video_path) as camera:
            connect_camera(daemon, camera)
            time.sleep(5)
            (total_share,) = harness.measure_cpu_shares([daemon], seconds)
            (report,) = daemon.client.list_sources()
            resident_bytes = find_ingest_process(daemon).memory_info().rss
            view = daemon.client.status()["model"]["view"]
            daemon.stop()
            with av.open(camera.url, options={"rtsp_transport": "tcp"}) as container:
                container.streams.video[0].codec_context.thread_count = 1
                frames = container.decode(video=0)
                list(itertools.islice(frames, 15))
                start_cpu_seconds = time.thread_time()
                frame_count = sum(1 for _ in itertools.islice(frames, 100))
                decoding_share = (time.thread_time() - start_cpu_seconds) / (frame_count / 5)
    print(
        f"{report['rate']} frames a second, view {view}: the whole node takes {total_share:.1%} of"
        f" a core, and decoding alone {decoding_share:.1%}; the process holds"
        f" {resident_bytes / MEBIBYTE:.0f} MiB"
    )


def iter_day_frames(scene: Scene) -> Iterator[Array]:
    empty_frame = scene.render_frame()
    for second in range(LOOP_SECONDS):
        label, step = ("red", "blue")[second // 60], second % 60 - 20
        content = empty_frame
        if 0 <= step < 10:
            content = scene.render_frame((COLOURS[label], (20 + 18 * step, 70)))
        yield np.asarray(Image.open(io.BytesIO(content)))


def measure_day(hour_count: int, speed: float) -> None:
    with harness.create_fleet() as daemons:
        root, scene = daemons.root, Scene(0)
        board = write_emulated_board(root / "sys", "pi4")
        daemon = daemons.add_node(
            {
                "data.path": str(scene.write_objects(root / "frames")),
                "model.source": str(write_colour_model(root)),
                "hardware.sysfs_root": str(root / "sys"),
                **EVENT_QUOTAS,
            }
        )
        harness.run_until_settled(daemons, on_poll=lambda _: time.sleep(1))
        video_path = write_video(root / "day.mp4", iter_day_frames(scene), rate=1)
        print("hour  events  daemon MiB  ingest MiB  files  events.db MiB  thermal")
        with RtspCamera(root, video_path, speed=speed) as camera:
            add_source(daemon.directory, "camera", camera.url)
            daemon.client.reload()
            harness.measure_time_until(daemon.client.list_events, 600, 1)
            camera.sent_seconds, start_time = 0, time.monotonic()
            processes = (psutil.Process(daemon.process.pid), find_ingest_process(daemon))
            previous_id = daemon.client.list_events(1)[0]["id"]
            for hour in range(1, hour_count + 1):
                board.set_temperature(81 if hour in HOT_HOURS else 45)
                if hour % 2 == 0:
                    camera.stop()
                    camera.start()
                while camera.sent_seconds < 3600 * hour:
                    time.sleep(0.2)
                last_id = daemon.client.list_events(1)[0]["id"]  # an event takes two IDs
                daemon_mib, ingest_mib = (p.memory_info().rss / MEBIBYTE for p in processes)
                paths = daemon.directory.path.glob("events.db*")
                print(
                    f"{hour:4}  {(last_id - previous_id) // 2:6}  {daemon_mib:10.1f}"
                    f"  {ingest_mib:10.1f}  {sum(p.num_fds() for p in processes):5}"
                    f"  {sum(path.stat().st_size for path in paths) / MEBIBYTE:13.2f}"
                    f"  {daemon.client.status()['thermal']}",
                    flush=True,
                )
                previous_id = last_id
        print(
            f"{3600 * 2 // LOOP_SECONDS} events were shown each hour, at"
            f" {3600 * hour_count / (time.monotonic() - start_time):.0f} times real time"
        )


def main() -> None:
    parser = harness.create_argument_parser(__doc__)
    parser.add_argument("task", choices=("still", "day"))
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--hours", type=int, default=24)
    parser.add_argument("--speed", type=float, default=100)
    arguments = parser.parse_args()
    if arguments.task == "still":
        measure_still_camera(arguments.data, arguments.seconds)
    else:
        measure_day(arguments.hours, arguments.speed)


if __name__ == "__main__":
    main()
