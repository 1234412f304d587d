"""Decides from a node's samples which part of each image is classified, and crops them to it.

Only the samples with the smallest keys are examined, so a change to one of many seldom affects the
result. A full background is kept while samples are added, because a new one changes every crop.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from opl.protocol.base_models import FrozenModel
from opl.protocol.limits import MEBIBYTE
from opl.protocol.schema import Region
from opl.trainers.camera import foreground
from opl.trainers.camera.encoder import CellEncoder
from opl.trainers.camera.scene import find_scene_region, is_similar_region
from opl.trainers.core.model import Array, ImageView, Trunk
from opl.trainers.core.result_cache import ResultCache
from opl.trainers.core.resumable import Resumable
from opl.trainers.core.serialization import pack_arrays, unpack_arrays
from opl.trainers.data.catalog import Catalog
from opl.trainers.data.frames import Frame
from opl.trainers.data.hashing import hash_to_int64
from opl.trainers.data.image_transforms import resize_region
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.loader import SampleLoader
from opl.trainers.data.samples import Samples
from opl.trainers.engines.interface import Engine

_EVIDENCE_FRAME_COUNT = 96
_BACKGROUND_FRAME_COUNT = 48
# A kept background has this many of the frames that a new node would select from the same samples.
_MIN_CURRENT_BACKGROUND_FRAME_COUNT = 32
_MIN_CERTAIN_FRAME_COUNT = 8
MIN_VIEWPOINT_MATCH_COUNT = 2
MIN_FRAME_SIDE_PIXELS = 128  # a smaller image has no detail that a crop could enlarge
_MIN_FOREGROUND_FRACTION = 0.1  # of the frames, since most of a camera trap's can be empty
# The frames of a single label may be normal samples for anomaly detection, which vary less.
_MIN_SINGLE_LABEL_CONTRAST = 0.4
_MIN_CROP_FRACTION = 0.25  # of the frame's shorter side
_EMPTY_PIXEL_VALUE = 128
_BACKGROUND_CACHE_BYTES = 32 * MEBIBYTE
_CACHE_VERSION = 3  # increment when signatures, layers or crops change

Layers = tuple[Array, ...]


@dataclass(frozen=True)
class Background:
    """What a node knows about its camera from its samples. It never leaves the node."""

    view: ImageView = field(default_factory=ImageView)
    # If false, the samples leave open whether predictions should look for a foreground.
    is_certain: bool = True
    signatures: dict[int, Array] = field(default_factory=dict)  # by sample key
    layers: dict[int, Layers] = field(default_factory=dict)

    @cached_property
    def variant(self) -> str:
        """Identifies all that determines the crops, besides the trunk and the sample."""
        if self.view == ImageView():
            return ""
        keys = list(self.layers) if self.view.subject == "foreground" else []
        return f"{_CACHE_VERSION} {self.view.model_dump_json()} {keys}"

    def list_arrays(self) -> list[Array]:
        layers = (layer for frame_layers in self.layers.values() for layer in frame_layers)
        return [*self.signatures.values(), *layers]

    def list_other_layers(self, key: int) -> list[Layers]:
        return [layers for other_key, layers in self.layers.items() if other_key != key]


class _ViewChoice(FrozenModel):
    """The cached outcome of examining the samples, which a new worker need not repeat."""

    view: ImageView
    is_certain: bool
    has_frames: bool  # whether the background keeps signatures and layers


class BackgroundSource:
    """The samples from which the `Background` of `catalog` is built, all or only shared ones."""

    def __init__(self, catalog: Catalog, encoder: CellEncoder, *, shared: bool) -> None:
        self._catalog = catalog
        self._encoder = encoder
        self._is_shared = shared
        self._frames = None
        self._rows = np.zeros(0, np.int64)
        schema = catalog.inventory().schema_
        self._fixed_view = get_fixed_view(encoder.trunk, catalog.options)
        is_small = schema and min(schema.shape[:2], default=0) < MIN_FRAME_SIDE_PIXELS
        if self._fixed_view is None and not (is_small and catalog.options.view == "auto"):
            recipe = encoder.trunk.architecture.recipe
            self._frames = catalog.select_samples(recipe, b"", part="all", shared=shared)
            keys, rows = np.unique(self._frames.keys, return_index=True)
            is_background = np.isin(keys, self._select_background_keys(keys))
            self._rows = rows[np.argsort(~is_background, kind="stable")[:_EVIDENCE_FRAME_COUNT]]

    def _select_background_keys(self, keys: Array) -> Array:
        """Return a stored background if it is still valid for the sorted `keys`, or a new one.

        Deleting a sample removes it from the cache, and so invalidates a background that has it.
        """
        smallest_keys = keys[:_BACKGROUND_FRAME_COUNT]
        if len(smallest_keys) < _BACKGROUND_FRAME_COUNT:
            return smallest_keys
        cache, trunk = self._catalog.cache, self._encoder.trunk
        # Both scopes try the same order, so that they share their features whenever they can.
        hashes = {scope: compute_cache_hash(f"members {scope}", trunk) for scope in (False, True)}
        stored_keys = {scope: sorted(cache.list_keys(hashes[scope])) for scope in hashes}
        selected_keys = next(
            (
                candidate_keys
                for candidate_keys in stored_keys.values()
                if np.isin(candidate_keys, keys).sum() == _BACKGROUND_FRAME_COUNT
                and np.isin(candidate_keys, smallest_keys).sum()
                >= _MIN_CURRENT_BACKGROUND_FRAME_COUNT
            ),
            smallest_keys.tolist(),
        )
        if selected_keys != stored_keys[self._is_shared]:
            cache.put_samples(hashes[self._is_shared], dict.fromkeys(selected_keys, b""))
            cache.retain_newest_samples(hashes[self._is_shared], _BACKGROUND_FRAME_COUNT)
        return np.array(selected_keys)

    @property
    def cache_key(self) -> tuple[str, bytes, bytes]:
        """A value that is equal for sources of one catalog that build the same background."""
        if self._frames is None:
            return f"{self._fixed_view!r}", b"", b""
        targets = np.unique(self._frames.targets[self._rows], return_inverse=True)[1]
        keys = self._frames.keys[self._rows]
        return self._encoder.trunk.digest, keys.tobytes(), targets.tobytes()

    def build_background(self) -> Resumable[Background]:
        """Examine the samples, unless the cache has the view that was chosen from the same ones."""
        if self._frames is None or not len(self._rows):
            return (yield from self._examine_samples(None))
        cache, options = self._catalog.cache, self._catalog.options
        cache_hash = compute_cache_hash(f"view {self._is_shared}", self._encoder.trunk)
        first_key = int(self._frames.keys[self._rows[0]])
        inputs = repr((self.cache_key, options.view, options.region)).encode()
        prefix = f"{hash_to_int64(inputs)}:".encode()
        content = cache.get_samples(cache_hash, [first_key]).get(first_key, b"")
        if content.startswith(prefix):
            choice = _ViewChoice.model_validate_json(content[len(prefix) :])
            if not choice.has_frames:
                return Background(choice.view, choice.is_certain)
            return (yield from self._examine_samples(choice))
        background = yield from self._examine_samples(None)
        if content and (region := background.view.region) and region != options.region:
            # A slightly different region is not worth computing every sample's features again.
            view = _ViewChoice.model_validate_json(content.partition(b":")[2]).view
            if view.subject == "frame" and view.region and is_similar_region(view.region, region):
                background = Background(view)
        choice = _ViewChoice(
            view=background.view,
            is_certain=background.is_certain,
            has_frames=bool(background.layers),
        )
        cache.put_samples(cache_hash, {first_key: prefix + choice.model_dump_json().encode()})
        return background

    def _examine_samples(self, choice: _ViewChoice | None) -> Resumable[Background]:
        options = self._catalog.options
        if self._frames is None:
            return Background(self._fixed_view or ImageView())
        keys = self._frames.keys[self._rows].tolist()
        signature_rows = yield from self._load_arrays(
            "signature", "", lambda frame: (foreground.compute_signature(frame.image),)
        )
        signatures = [signature.astype(np.float32) for (signature,) in signature_rows]
        is_automatic = options.view == "auto" and choice is None
        if is_automatic and not _is_viewpoint_fixed(signatures):
            return Background(is_certain=False)
        digest = self._encoder.trunk.digest
        all_layers = yield from self._load_arrays("layers", digest, self._encoder.encode_frame)
        if not all(all_layers):  # the trunk has no feature map
            return Background(ImageView(region=options.region))
        background = Background(
            ImageView(subject="foreground", region=options.region),
            signatures=dict(zip(keys[:_BACKGROUND_FRAME_COUNT], signatures, strict=False)),
            layers={
                key: expand_layers(layers)
                for key, layers in zip(keys[:_BACKGROUND_FRAME_COUNT], all_layers, strict=False)
            },
        )
        if choice:
            return replace(background, view=choice.view, is_certain=choice.is_certain)
        if not is_automatic:
            return background
        yield 0.0
        return _choose_view(background, all_layers, self._frames.targets[self._rows])

    def _load_arrays(
        self, name: str, version: str, compute: Callable[[Frame], Layers]
    ) -> Resumable[list[Layers]]:
        """Return `compute` of each examined sample as float16, from the cache if possible.

        A sample has one entry for each graph, which is replaced when `version` differs.
        """
        assert self._frames
        cache = self._catalog.cache
        cache_hash = compute_cache_hash(name, self._encoder.trunk)
        prefix = f"{version}:".encode()
        results = []
        for row in self._rows.tolist():
            key = int(self._frames.keys[row])
            content = cache.get_samples(cache_hash, [key]).get(key, b"")
            if not content.startswith(prefix):
                content = prefix + pack_layers(compute(self._frames.read_frame(row)))
                cache.put_samples(cache_hash, {key: content})
                yield 0.0
            results.append(unpack_layers(content[len(prefix) :]))
        return results


def get_fixed_view(trunk: Trunk, options: DataOptions) -> ImageView | None:
    """Return the view if it does not depend on any frame."""
    is_open = options.view == "foreground" or (options.view == "auto" and not options.region)
    # The feature maps of a trunk that is still being trained do not identify a foreground, and a
    # grid of cells, which detects anomalies, compares each position with itself.
    can_crop = trunk.architecture.pretrained and not trunk.architecture.cell_width
    return None if is_open and can_crop else ImageView(region=options.region)


def compute_cache_hash(name: str, trunk: Trunk) -> int:
    recipe_json = trunk.architecture.recipe.model_dump_json()
    return hash_to_int64(f"{_CACHE_VERSION} {name} {recipe_json}".encode() + trunk.graph)


def pack_layers(layers: Sequence[Array]) -> bytes:
    return pack_arrays({str(index): layer.astype(np.float16) for index, layer in enumerate(layers)})


def unpack_layers(content: bytes) -> Layers:
    arrays = unpack_arrays(content)
    return tuple(arrays[str(index)] for index in range(len(arrays)))


def expand_layers(layers: Sequence[Array]) -> Layers:
    return tuple(layer.astype(np.float32) for layer in layers)


def _is_viewpoint_fixed(signatures: Sequence[Array]) -> bool:
    """Return whether at least half of the frames show the same view as several others."""
    stacked_signatures = np.array(signatures)
    fixed_count = sum(
        foreground.count_viewpoint_matches(signature, stacked_signatures)
        > MIN_VIEWPOINT_MATCH_COUNT  # a frame also matches itself
        for signature in signatures
    )
    return 2 * fixed_count >= max(1, len(signatures))


def _choose_view(background: Background, all_layers: list[Layers], targets: Array) -> Background:
    """Return `background`, which is for the foreground, or one whose view suits `targets` better.

    `all_layers` starts with those of `background`.
    """
    distance_maps = foreground.measure_distance_maps(all_layers, len(background.layers))
    contrasts = foreground.compute_contrasts(distance_maps)
    cells = np.array([layers[0] for layers in all_layers], np.float32)
    if region := find_scene_region(cells, targets, distance_maps):
        return Background(ImageView(region=region))
    has_enough_frames = len(targets) >= _MIN_CERTAIN_FRAME_COUNT
    if len(np.unique(targets)) == 1:
        has_foreground = np.median(contrasts) >= _MIN_SINGLE_LABEL_CONTRAST
        is_certain = has_foreground and has_enough_frames
    else:
        clear_fraction = np.mean(contrasts >= foreground.MIN_CLEAR_CONTRAST)
        has_foreground = clear_fraction >= _MIN_FOREGROUND_FRACTION
        is_certain = has_enough_frames
    view = background.view if has_foreground else ImageView()
    if is_certain and not has_foreground:
        return Background(view)
    return Background(view, bool(is_certain), background.signatures, background.layers)


def render_foreground(frame: Frame, box: Region | None, shape: tuple[int, ...]) -> Array:
    """Return the model's input for the foreground in `box`, undistorted as far as it fits.

    An empty frame is uniformly grey, so that it has the same features on every camera.
    """
    if box is None:
        return np.full(shape, _EMPTY_PIXEL_VALUE, np.uint8)
    frame_size = np.array(frame.size[::-1])
    start, stop = np.reshape(box, (2, 2))
    side = max(*(stop - start) * frame_size, _MIN_CROP_FRACTION * frame_size.min())
    extent = np.minimum(side / frame_size, 1)
    start = np.clip((start + stop - extent) / 2, 0, 1 - extent)
    left, top, right, bottom = np.concatenate([start, start + extent]).clip(0, 1).tolist()
    return resize_region(frame.image, shape, (left, top, right, bottom))


class _CroppedSamples:
    """An implementation of `Samples` that returns the part of each frame that a view selects."""

    def __init__(self, frames: SampleLoader, background: Background, encoder: CellEncoder) -> None:
        self.labels, self.targets, self.keys = frames.labels, frames.targets, frames.keys
        self._frames = frames
        self._background = background
        self._encoder = encoder
        self._boxes: dict[int, Region | None] = {}  # by key, since training reads a sample often

    def read_batch(self, rows: Array) -> Array:
        return np.stack([self._render_frame(self._frames.read_frame(row)) for row in rows.tolist()])

    def _render_frame(self, frame: Frame) -> Array:
        background = self._background
        shape = self._encoder.trunk.architecture.recipe.shape
        other_layers = background.list_other_layers(frame.key)
        if background.view.subject == "frame" or not other_layers:
            return resize_region(frame.image, shape, background.view.region)
        if frame.key not in self._boxes:
            layers = background.layers.get(frame.key) or self._encoder.encode_frame(frame)
            distances = foreground.CellDistances.from_layers(expand_layers(layers), other_layers)
            self._boxes[frame.key] = distances.find_foreground(background.view.region)
        return render_foreground(frame, self._boxes[frame.key], shape)


@dataclass(frozen=True)
class Camera:
    """A background, with the encoder whose layers it holds."""

    background: Background
    encoder: CellEncoder

    def crop_samples(self, samples: Samples) -> Samples:
        """Return `samples`, which a catalog selected, in the view of the background."""
        if self.background.view == ImageView():
            return samples
        assert isinstance(samples, SampleLoader)
        return _CroppedSamples(samples, self.background, self.encoder)


class _CameraCache:
    """The recent backgrounds of one catalog, and the encoder of the latest trunk."""

    def __init__(self) -> None:
        self.backgrounds = ResultCache[Background](_BACKGROUND_CACHE_BYTES, Background.list_arrays)
        self.encoder: CellEncoder | None = None


_caches: WeakKeyDictionary[Catalog, _CameraCache] = WeakKeyDictionary()


def load_camera(catalog: Catalog, engine: Engine, trunk: Trunk, shared: bool) -> Resumable[Camera]:
    """Return the camera of all samples in `catalog`, or of the `shared` ones."""
    cache = _caches.setdefault(catalog, _CameraCache())
    encoder = cache.encoder
    if encoder is None or encoder.trunk.digest != trunk.digest:
        encoder = cache.encoder = CellEncoder(engine, trunk)
    source = BackgroundSource(catalog, encoder, shared=shared)
    background = yield from cache.backgrounds.get_or_compute(
        source.cache_key, source.build_background
    )
    return Camera(background, encoder)
