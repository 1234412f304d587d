"""Generated camera frames, and a small trunk whose feature maps are the colours of their cells."""

import io

import numpy as np
from PIL import Image, ImageDraw

from opl.trainers.core.model import Model, Recipe, Trunk
from opl.trainers.models.builder import TrunkBuilder
from opl.trainers.models.export import export_model

FRAME_SIZE = (256, 192)
OBJECT_SIDE = 40
COLOURS = {"red": (255, 0, 0), "blue": (0, 0, 255)}
# Each background resembles the other label's object, which misleads a head on whole frames.
MISLEADING_TINTS = {"red": (60, 160, 200), "blue": (200, 160, 60)}


def build_colour_trunk():
    recipe = Recipe(kind="image", shape=(32, 32, 3), mean=(128.0,), std=(64.0,), framing="whole")
    builder = TrunkBuilder(recipe, seed=1)
    tensor = builder.add_input_scaling()
    for name, stride, channels in (("fine", 16, (3, 16)), ("coarse", 2, (16, 16))):
        tensor = builder.add_pool("AveragePool", tensor, (stride, stride))
        builder.begin_block(name)
        tensor = builder.add_conv(tensor, name, channels, (1, 1))
        tensor = builder.add_node("Identity", tensor)
        builder.begin_block(f"after_{name}")
        tensor = builder.add_conv(tensor, f"after_{name}", (16, 16), (1, 1))
    builder.add_flatten(builder.add_node("GlobalAveragePool", tensor))
    trunk = builder.build_trunk("colours", 16)
    architecture = trunk.architecture.model_copy(update={"pretrained": True})
    return Trunk(architecture, trunk.graph, trunk.weights)


def write_colour_model(directory):
    path = directory / "colours.onnx"
    path.write_bytes(export_model(Model.with_zero_head(build_colour_trunk(), ("red",))))
    return path


class Scene:
    """A fixed camera with a textured background. `tint` is its mean colour."""

    def __init__(self, seed, tint=(60, 200, 60), size=FRAME_SIZE):
        self.rng = np.random.default_rng(seed)
        texture = (self.rng.normal(0, 14, (48, 64, 1)) + tint).clip(0, 255).astype(np.uint8)
        self._background = Image.fromarray(texture).resize(size)

    def draw_position(self):
        return tuple(int(self.rng.integers(side - OBJECT_SIDE)) for side in self._background.size)

    def render_frame(self, *objects):
        """Return a JPEG with a square for each of `objects`, which are (colour, (x, y))."""
        image = self._background.copy()
        for colour, (x, y) in objects:
            ImageDraw.Draw(image).rectangle((x, y, x + OBJECT_SIDE, y + OBJECT_SIDE), colour)
        pixels = np.asarray(image) * self.rng.uniform(0.95, 1)
        pixels[:8, :8] = self.rng.integers(256, size=(8, 8, 1))  # makes every file distinct
        content = io.BytesIO()
        Image.fromarray(pixels.astype(np.uint8)).save(content, "JPEG", quality=90)
        return content.getvalue()

    def render_object(self, label):
        return self.render_frame((COLOURS[label], self.draw_position()))

    def write_objects(self, directory, labels=tuple(COLOURS), count=10):
        for label in labels:
            write_frames(directory / label, [self.render_object(label) for _ in range(count)])
        return directory


def write_misleading_cameras(directory):
    """Write each label's frames from a camera of its own."""
    for seed, (label, tint) in enumerate(MISLEADING_TINTS.items()):
        Scene(seed, tint).write_objects(directory, [label], 24)
    return directory


def write_frames(directory, contents):
    directory.mkdir(parents=True, exist_ok=True)
    start = len(list(directory.iterdir()))
    for index, content in enumerate(contents, start):
        (directory / f"{index:03}.jpg").write_bytes(content)


def contains_object(box, position):
    """Return whether `box` holds the centre of the object at `position`, and is not much larger."""
    x, y = (coordinate + OBJECT_SIDE / 2 for coordinate in position)
    return (
        box is not None
        and box["x"] < x < box["x"] + box["width"] < box["x"] + 2 * OBJECT_SIDE
        and box["y"] < y < box["y"] + box["height"] < box["y"] + 2 * OBJECT_SIDE
    )
