"""Selects the part of a new frame to classify, from a node's background and recent frames."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from opl.protocol.errors import InvalidInputError, StorageError
from opl.protocol.schema import Region
from opl.trainers.camera import foreground
from opl.trainers.camera.background import (
    MIN_FRAME_SIDE_PIXELS,
    MIN_VIEWPOINT_MATCH_COUNT,
    Background,
    BackgroundSource,
    Layers,
    compute_cache_hash,
    expand_layers,
    get_fixed_view,
    pack_layers,
    render_foreground,
    unpack_layers,
)
from opl.trainers.camera.encoder import CellEncoder
from opl.trainers.core.model import Array, ImageView, Trunk
from opl.trainers.core.resumable import run_to_completion
from opl.trainers.data.catalog import Catalog
from opl.trainers.data.frames import Frame
from opl.trainers.data.image_transforms import resize_region
from opl.trainers.data.inventory import DataOptions
from opl.trainers.engines.interface import Engine

_logger = logging.getLogger(__name__)

_MAX_RECENT_FRAME_COUNT = 24
# The samples explain a frame if there are this many, and its median cell is this near to them.
_MIN_EXPLAINING_FRAME_COUNT = 16
_MAX_EXPLAINED_DISTANCE = 0.25
# Few copies of a still scene are kept, so that an object that stops does not become background.
_MAX_DUPLICATE_DISTANCE = 0.25
_MAX_DUPLICATE_COUNT = 2
# To spare an SD card, only the first few frames in each interval are also stored on disk.
_WRITE_INTERVAL_SECONDS = 1800
_MAX_WRITES_PER_INTERVAL = 12


@dataclass(frozen=True)
class Crop:
    """A model's input, and the part of the frame that it is about: None for all or nothing."""

    pixels: Array
    box: Region | None = None


@dataclass(frozen=True)
class _RecentFrame:
    signature: Array
    layers: Layers  # empty while the viewpoint is not known to be fixed


class LiveCamera:
    """Crops the frames that a model is asked about.

    With `index_directory`, it follows that node's samples, and keeps recent frames in its cache if
    `may_store`. Otherwise the background consists of the recent frames alone.
    """

    def __init__(
        self,
        engine: Engine,
        trunk: Trunk,
        options: DataOptions,
        index_directory: Path | None = None,
        *,
        may_store: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._encoder = CellEncoder(engine, trunk)
        self._options = options
        self._index_directory = index_directory
        self._may_store = may_store
        self._clock = clock
        self._background = self._create_background_without_samples()
        self._recent_frames: dict[int, _RecentFrame] = {}  # by key, the oldest first
        self._write_times: list[float] = []
        # What the background and the recent frames were loaded from.
        self._index_state: object = None
        self._source_key: object = None
        self._removal_token: str | None = None

    @property
    def view(self) -> ImageView | None:
        """The view of the node's samples, or None if it has none."""
        is_known = self._background.is_certain or self._source_key
        return self._background.view if is_known else None

    def needs_frames(self, label_count: int) -> bool:
        """Return False if every frame is classified whole, which needs no `crop_frame`."""
        background = self._background
        # A model of one label detects anomalies, and any crop would be one.
        return background.view != ImageView() or (not background.is_certain and label_count > 1)

    @property
    def lacks_background(self) -> bool:
        """Whether later inputs should be observed before the first is classified."""
        background = self._background
        may_crop = background.view.subject == "foreground" or not background.is_certain
        return may_crop and len(background.layers) < _MIN_EXPLAINING_FRAME_COUNT

    def reload_background(self) -> None:
        """Follow any change of the node's samples. If they are unreadable, a later call retries."""
        if self._index_directory is None or get_fixed_view(self._encoder.trunk, self._options):
            return
        with closing(Catalog(self._options, self._index_directory)) as catalog:
            index_state = catalog.read_index_state()
            is_scanning = index_state is None
            if index_state == self._index_state or (is_scanning and self._source_key):
                return
            try:
                self._load_background(catalog)
                self._index_state = index_state
            except (StorageError, InvalidInputError) as error:
                _logger.debug("cannot load the camera's background: %s", error)

    def observe_frames(self, frames: Sequence[Frame]) -> None:
        """Add `frames` to the recent ones if the background is thin. Nothing is stored on disk."""
        if not self.lacks_background or sum(map(self._has_layers, self._recent_frames)) >= len(
            frames
        ):
            return
        signatures = {
            frame.key: foreground.compute_signature(frame.image)
            for frame in frames
            if not self._is_too_small(frame) and not self._has_layers(frame.key)
        }
        for key, signature in signatures.items():
            self._add_recent_frame(key, _RecentFrame(signature, ()))
        for frame in frames:
            if frame.key in signatures and self._is_fixed(frame, signatures[frame.key]):
                layers = expand_layers(self._encoder.encode_frame(frame))
                if self._is_new_scene(frame, layers):
                    self._add_recent_frame(frame.key, _RecentFrame(signatures[frame.key], layers))

    def crop_frame(self, frame: Frame) -> list[Crop]:
        """Return the crop to classify, and then the whole frame if that may be the right view."""
        background = self._background
        shape = self._encoder.trunk.architecture.recipe.shape
        region = background.view.region

        def crop_whole_frame() -> Crop:
            return Crop(resize_region(frame.image, shape, region), region)

        if background.is_certain and background.view.subject == "frame":
            return [crop_whole_frame()]
        distances = None if self._is_too_small(frame) else self._measure_distances(frame)
        if distances is None:
            return [crop_whole_frame()]
        box = distances.find_foreground(region)
        crop = Crop(render_foreground(frame, box, shape), box)
        if background.is_certain:
            return [crop]
        return [crop, crop_whole_frame()] if box else [crop_whole_frame()]

    def _create_background_without_samples(self) -> Background:
        options, trunk = self._options, self._encoder.trunk
        if trunk.architecture.view and options.view == "auto" and not options.region:
            return Background(trunk.architecture.view)
        if fixed_view := get_fixed_view(trunk, options):
            return Background(fixed_view)
        if options.view == "foreground":
            return Background(ImageView(subject="foreground", region=options.region))
        return Background(is_certain=False)

    def _load_background(self, catalog: Catalog) -> None:
        inventory = catalog.inventory()
        if self._may_store and inventory.removal_token != self._removal_token:
            # A scan erases a deleted sample from the cache, but not from this process.
            self._recent_frames = self._read_recent_frames(catalog)
            self._removal_token = inventory.removal_token
        if not inventory.labels:
            self._background, self._source_key = self._create_background_without_samples(), None
            return
        source = BackgroundSource(catalog, self._encoder, shared=False)
        if source.cache_key != self._source_key:
            self._background = run_to_completion(source.build_background())
            self._source_key = source.cache_key

    def _has_layers(self, key: int) -> bool:
        return key in self._recent_frames and bool(self._recent_frames[key].layers)

    def _is_too_small(self, frame: Frame) -> bool:
        return not self._background.is_certain and min(frame.size) < MIN_FRAME_SIDE_PIXELS

    def _is_fixed(self, frame: Frame, signature: Array) -> bool:
        if self._background.is_certain:
            return True
        signatures = {key: recent.signature for key, recent in self._recent_frames.items()}
        signatures |= self._background.signatures
        signatures.pop(frame.key, None)
        match_count = foreground.count_viewpoint_matches(signature, list(signatures.values()))
        return match_count >= MIN_VIEWPOINT_MATCH_COUNT

    def _measure_distances(self, frame: Frame) -> foreground.CellDistances | None:
        """Compare `frame` with the background. Return None if there is none for its viewpoint."""
        signature = foreground.compute_signature(frame.image)
        if not self._is_fixed(frame, signature):
            self._record_frame(frame.key, _RecentFrame(signature, ()))
            return None
        layers = expand_layers(self._encoder.encode_frame(frame))
        if not layers:
            return None
        other_layers = self._background.list_other_layers(frame.key)
        if len(other_layers) >= _MIN_EXPLAINING_FRAME_COUNT:
            distances = foreground.CellDistances.from_layers(layers, other_layers)
            is_sample = frame.key in self._background.layers
            if is_sample or np.median(distances.nearest) <= _MAX_EXPLAINED_DISTANCE:
                return distances
        other_layers += self._list_recent_layers(frame)
        if self._is_new_scene(frame, layers):
            self._record_frame(frame.key, _RecentFrame(signature, layers))
        return foreground.CellDistances.from_layers(layers, other_layers) if other_layers else None

    def _list_recent_layers(self, frame: Frame) -> list[Layers]:
        return [
            recent.layers
            for key, recent in self._recent_frames.items()
            if recent.layers and key != frame.key and key not in self._background.layers
        ]

    def _is_new_scene(self, frame: Frame, layers: Layers) -> bool:
        duplicate_count = sum(
            1 - np.einsum("rcv,rcv->rc", layers[-1], other[-1]).min() < _MAX_DUPLICATE_DISTANCE
            for other in self._list_recent_layers(frame)
        )
        return bool(duplicate_count < _MAX_DUPLICATE_COUNT)

    def _add_recent_frame(self, key: int, recent: _RecentFrame) -> None:
        self._recent_frames[key] = recent
        if len(self._recent_frames) > _MAX_RECENT_FRAME_COUNT:
            del self._recent_frames[next(iter(self._recent_frames))]

    def _record_frame(self, key: int, recent: _RecentFrame) -> None:
        """Add a recent frame, and store it for a later process, since a trap triggers seldom."""
        if self._has_layers(key) or (key in self._recent_frames and not recent.layers):
            return
        self._add_recent_frame(key, recent)
        now = self._clock()
        self._write_times = [at for at in self._write_times if now - at < _WRITE_INTERVAL_SECONDS]
        may_write = self._may_store and len(self._write_times) < _MAX_WRITES_PER_INTERVAL
        if may_write and self._index_directory:
            self._write_times.append(now)
            content = self._cache_prefix + pack_layers((recent.signature, *recent.layers))
            with closing(Catalog(self._options, self._index_directory)) as catalog:
                catalog.cache.put_samples(self._cache_hash, {key: content})
                catalog.cache.retain_newest_samples(self._cache_hash, _MAX_RECENT_FRAME_COUNT)

    def _read_recent_frames(self, catalog: Catalog) -> dict[int, _RecentFrame]:
        recent_frames = {}
        keys = catalog.cache.list_keys(self._cache_hash)
        for key, content in catalog.cache.get_samples(self._cache_hash, keys).items():
            if content.startswith(self._cache_prefix):
                arrays = expand_layers(unpack_layers(content.removeprefix(self._cache_prefix)))
                recent_frames[key] = _RecentFrame(arrays[0], arrays[1:])
        return recent_frames

    @property
    def _cache_hash(self) -> int:
        return compute_cache_hash("recent", self._encoder.trunk)

    @property
    def _cache_prefix(self) -> bytes:
        return self._encoder.trunk.digest.encode()
