"""Classify camera frames, and print each change of label. A directory of images is the camera.

    python examples/camera_loop.py ~/node ~/frames
    python examples/camera_loop.py ~/node ~/frames --teach fox

On a Raspberry Pi, replace `capture_frames` with a loop over `Picamera2().capture_array()`.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

from opl.daemon.client import Client, OplError


def capture_frames(directory: Path, frames_per_second: float) -> Iterator[Path]:
    for path in sorted(directory.iterdir()):
        yield path
        time.sleep(1 / frames_per_second)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("node", type=Path, help="the directory of a running node")
    parser.add_argument("frames", type=Path, help="a directory of images")
    parser.add_argument("--fps", type=float, default=5, help="frames per second")
    parser.add_argument("--teach", metavar="LABEL", help="add each frame as a sample of LABEL")
    arguments = parser.parse_args()

    previous_label = None
    with Client(arguments.node) as client:
        for frame in capture_frames(arguments.frames, arguments.fps):
            try:
                if arguments.teach:
                    client.add_sample(arguments.teach, frame)
                    continue
                prediction = client.predict(frame)
            except OplError as error:  # an invalid frame, or a node that is restarting
                print(f"skipped the frame {frame.name}: {error}")
                continue
            label = None if prediction["unknown"] else prediction["label"]
            if label != previous_label:
                print(f"{label!r} ({prediction['score']:.0%})" if label else "no known label")
                previous_label = label


if __name__ == "__main__":
    main()
