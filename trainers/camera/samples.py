"""The entry points for training and prediction, which import Pillow only for images."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from opl.trainers.core.model import ImageView, Trunk
from opl.trainers.core.resumable import Resumable
from opl.trainers.data.catalog import Catalog
from opl.trainers.data.inputs import PredictionInput, read_inputs
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.samples import Samples
from opl.trainers.engines.interface import Engine

if TYPE_CHECKING:
    from opl.trainers.camera.background import Camera
    from opl.trainers.camera.live import LiveCamera

OBSERVED_FRAME_COUNT = 16  # without a background, this many inputs provide one


@dataclass(frozen=True)
class CameraSource:
    """Where predictions get their view and their background from."""

    options: DataOptions = field(default_factory=DataOptions)
    index_directory: Path | None = None  # of a node, whose samples are the background
    may_store: bool = False  # whether recent frames are kept in that node's cache


def open_camera(
    catalog: Catalog, engine: Engine, trunk: Trunk, *, shared: bool
) -> Resumable["Camera | None"]:
    """Examine all samples or the `shared` ones. Return None if `trunk` allows no choice of view."""
    if trunk.architecture.recipe.framing != "whole":
        return None
    from opl.trainers.camera.background import load_camera

    return (yield from load_camera(catalog, engine, trunk, shared))


def crop_to_view(
    samples: Samples, catalog: Catalog, engine: Engine, trunk: Trunk, *, shared: bool
) -> Resumable[Samples]:
    """Return `samples`, which `catalog` selected, in the view that a head is solved from."""
    camera = yield from open_camera(catalog, engine, trunk, shared=shared)
    return camera.crop_samples(samples) if camera else samples


def apply_recorded_view(options: DataOptions, view: ImageView | None) -> DataOptions:
    """Return `options` with the `view` that a model records, unless they fix one themselves."""
    if view is None or options.view != "auto" or options.region:
        return options
    return options.model_copy(update={"view": view.subject, "region": view.region})


def read_cropped_inputs(
    path: Path, engine: Engine, trunk: Trunk, options: DataOptions
) -> Iterator[PredictionInput]:
    """Like `read_inputs`, in the view that `trunk` records. The inputs are the background."""
    recipe = trunk.architecture.recipe
    camera = create_live_camera(engine, trunk, CameraSource(options))
    if camera is None or camera.view in (None, ImageView()):
        yield from read_inputs(path, recipe, trunk.tokenizer, options)
        return
    inputs = read_inputs(path, recipe, trunk.tokenizer, options, keeps_frames=True)
    while batch := list(islice(inputs, OBSERVED_FRAME_COUNT if camera.lacks_background else 1)):
        camera.observe_frames([item.frame for item in batch if item.frame])
        for item in batch:
            if item.frame is None:
                yield item
                continue
            crop = camera.crop_frame(item.frame)[0]
            box = item.frame.convert_to_box(crop.box) if crop.box else None
            yield replace(item, sample=crop.pixels, frame=None, box=box)


def create_live_camera(
    engine: Engine, trunk: Trunk, source: CameraSource | None
) -> "LiveCamera | None":
    """Return None if `trunk` allows no choice of view."""
    if trunk.architecture.recipe.framing != "whole":
        return None
    from opl.trainers.camera.live import LiveCamera

    source = source or CameraSource()
    camera = LiveCamera(
        engine, trunk, source.options, source.index_directory, may_store=source.may_store
    )
    camera.reload_background()
    return camera
