"""Generated videos that stand in for cameras. Importing this needs the `media` extra."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import av
import numpy as np
from PIL import Image

from opl.lab.scenario import DEMO_SCENARIO_PATH
from opl.trainers.core.model import Array

_FRAME_SIZE = (480, 320)
_ITEM_SIDE_PIXELS = 140
_CROSSING_FRAME_COUNT = 8
_PAUSE_FRAME_COUNT = 7
_BACKGROUND_THRESHOLD = 64  # Fashion-MNIST's pixels below this are partly transparent


def write_video(
    path: Path, frames: Iterable[Array], rate: int = 5, key_frame_interval: int = 10, crf: int = 23
) -> Path:
    """Write the uint8 RGB `frames` as H.264 without B-frames, as cameras send it."""
    with av.open(path, "w") as container:
        options = {"preset": "veryfast", "bf": "0", "g": str(key_frame_interval), "crf": str(crf)}
        options["sc_threshold"] = "0"  # a change of scene gives no extra key frame
        stream = container.add_stream("libx264", rate, options)
        assert isinstance(stream, av.VideoStream)
        for index, pixels in enumerate(frames):
            if not index:
                stream.codec_context.height, stream.codec_context.width = pixels.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return path


def iter_belt_frames(labels: tuple[str, ...], item_count: int, seed: int) -> Iterator[Array]:
    """Yield frames in which the demo's clothes cross a conveyor belt, with `labels` in turn.

    `seed` selects the items, their paths and the belt's colour.
    """
    rng = np.random.default_rng(seed)
    with np.load(DEMO_SCENARIO_PATH.with_name("test.npz")) as arrays:
        images, image_labels = arrays["x"], arrays["classes"][arrays["y"]]
    width, height = _FRAME_SIZE
    texture = rng.integers(30, 70, 3) + rng.integers(0, 14, (height // 8, width // 8, 1))
    belt = Image.fromarray(texture.astype(np.uint8)).resize(_FRAME_SIZE)
    for index in range(item_count):
        pixels = rng.choice(images[image_labels == labels[index % len(labels)]])
        item = Image.fromarray(pixels).resize((_ITEM_SIDE_PIXELS, _ITEM_SIDE_PIXELS))
        mask = item.point(lambda value: min(255, value * 255 // _BACKGROUND_THRESHOLD))
        item = item.point(lambda value: 96 + value * 5 // 8)
        top = int(rng.integers(height - _ITEM_SIDE_PIXELS))
        for left in np.linspace(0, width - _ITEM_SIDE_PIXELS, _CROSSING_FRAME_COUNT):
            frame = belt.copy()
            frame.paste(item, (int(left), top), mask)
            yield np.asarray(frame)
        yield from [np.asarray(belt)] * _PAUSE_FRAME_COUNT
