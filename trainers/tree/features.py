"""The pooled features of every sample at each level's cut point, cached on disk between runs."""

import hashlib
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.format import open_memmap

from opl.protocol.errors import InvalidInputError, StorageError
from opl.trainers.core.atomic_io import fsync_path
from opl.trainers.core.model import Array, Trunk
from opl.trainers.core.summary import Summary, SummaryAccumulator
from opl.trainers.data.catalog import Catalog
from opl.trainers.data.samples import Samples
from opl.trainers.engines.interface import Engine
from opl.trainers.tree.segments import CutPoint, extract_segment

if TYPE_CHECKING:
    from opl.trainers.camera.background import Camera

_SUMMARY_BATCH_SIZE = 2048


@dataclass(frozen=True)
class TreeFeatures:
    """The training and held-out samples of a tree, as features at each level."""

    labels: tuple[str, ...]
    targets: Array  # each sample's index into `labels`
    held_out_mask: Array  # bool
    levels: list[Array]  # for each cut point: (samples, pooled width)

    def compute_summary(self, level: int, rows: Array) -> Summary | None:
        """Summarise the training samples among `rows`. Return None if there are none."""
        rows = rows[~self.held_out_mask[rows]]
        if not len(rows):
            return None
        features = self.levels[level]
        accumulator = SummaryAccumulator(features.shape[1])
        for target in np.unique(self.targets[rows]):
            label_rows = rows[self.targets[rows] == target]
            for start in range(0, len(label_rows), _SUMMARY_BATCH_SIZE):
                batch_rows = label_rows[start : start + _SUMMARY_BATCH_SIZE]
                accumulator.add_samples(self.labels[target], features[batch_rows])
        return accumulator.build_summary()


def extract_tree_features(
    engine: Engine,
    trunk: Trunk,
    cuts: list[CutPoint],
    catalog: Catalog,
    cache_directory: Path,
    on_progress: Callable[[float], None],
    camera: "Camera | None" = None,
) -> TreeFeatures:
    """Return the features of `catalog`, computing only those missing from `cache_directory`."""
    recipe = trunk.architecture.recipe
    train: Samples = catalog.select_samples(recipe, trunk.tokenizer, part="train", shared=False)
    held_out: Samples = catalog.select_samples(
        recipe, trunk.tokenizer, part="held_out", shared=False, labels=train.labels
    )
    if camera:
        train, held_out = camera.crop_samples(train), camera.crop_samples(held_out)
    if not len(held_out.keys):
        raise InvalidInputError(
            f"{len(train.keys)} samples of {len(train.labels)} labels are too few to hold any out; "
            "a tree needs about 20 per label"
        )

    level_offsets = np.cumsum([0, *(cut.pooled_width for cut in cuts)])
    variant = camera.background.variant if camera else ""
    cache_path = cache_directory / _format_cache_name(trunk, cuts, level_offsets, variant)
    cache = _FeatureFileCache(cache_path, int(level_offsets[-1]))
    keys = np.concatenate([train.keys, held_out.keys])
    if not np.array_equal(cache.records["key"], keys):
        extract_features = _create_level_extractor(engine, trunk, cuts)
        cache.rebuild_file(
            (train, held_out), extract_features, recipe.inference_batch_size, on_progress
        )

    train_label_indices = np.array([train.labels.index(label) for label in held_out.labels])
    return TreeFeatures(
        labels=train.labels,
        targets=np.concatenate([train.targets, train_label_indices[held_out.targets]]),
        held_out_mask=np.arange(len(keys)) >= len(train.keys),
        levels=np.hsplit(np.asarray(cache.records["values"]), level_offsets[1:-1]),
    )


def _format_cache_name(
    trunk: Trunk, cuts: list[CutPoint], level_offsets: Array, variant: str = ""
) -> str:
    # The text is hashed, so any change to it invalidates the caches of existing trees.
    cut_list = ", ".join(f"Cut(tensor={cut.tensor!r}, shape={cut.shape})" for cut in cuts)
    text = f"{trunk.digest}[{cut_list}]{level_offsets}{variant}"
    digest = hashlib.sha256(text.encode()).hexdigest()
    return f"features-{digest[:16]}.npy"


def _create_level_extractor(
    engine: Engine, trunk: Trunk, cuts: list[CutPoint]
) -> Callable[[Array], Array]:
    """Return a function from a batch to its concatenated pooled features at all `cuts`."""
    starts = [None, *cuts[:-1]]
    extractors = [
        engine.create_extractor(extract_segment(trunk, start, end))
        for start, end in zip(starts, cuts, strict=True)
    ]

    def extract_features(batch: Array) -> Array:
        activations = batch
        levels = []
        for extractor, cut in zip(extractors, cuts, strict=True):
            activations = extractor(activations)
            levels.append(cut.pool_features(activations))
        features = np.hstack(levels)
        is_finite = np.isfinite(features).all(axis=1)
        if not is_finite.all():
            raise InvalidInputError(
                f"the features of the model {trunk.architecture.name} are not finite for "
                f"{np.count_nonzero(~is_finite)} of {len(batch)} samples in a batch"
            )
        return features

    return extract_features


class _FeatureFileCache:
    """Features by sample key in one memory-mapped file, so memory does not grow with the data."""

    def __init__(self, path: Path, width: int) -> None:
        """Map the file at `path`. A missing or corrupt file counts as an empty cache."""
        self._path = path
        self.records: Array = np.zeros(0, [("key", np.int64), ("values", np.float32, (width,))])
        try:
            stored_records = np.load(path, "r")
        except (FileNotFoundError, ValueError, EOFError):
            return
        except OSError as error:
            raise StorageError.from_os_error(error) from error
        if stored_records.dtype == self.records.dtype:
            self.records = stored_records

    def rebuild_file(
        self,
        sample_sets: tuple[Samples, ...],
        extract_features: Callable[[Array], Array],
        batch_size: int,
        on_progress: Callable[[float], None],
    ) -> None:
        """Replace the cache with the features of `sample_sets`, and delete other cache files."""
        keys = np.concatenate([samples.keys for samples in sample_sets])
        index_by_key = {key: index for index, key in enumerate(self.records["key"].tolist())}
        temporary_path = self._path.with_suffix(".part")
        try:
            records = open_memmap(temporary_path, "w+", self.records.dtype, keys.shape)
            # Allocate the blocks first, so that a full disk raises an error instead of SIGBUS.
            with temporary_path.open("r+b") as file:
                os.posix_fallocate(file.fileno(), 0, temporary_path.stat().st_size)
            records["key"] = keys

            offset = 0
            for samples in sample_sets:
                indices = np.array([index_by_key.get(key, -1) for key in samples.keys.tolist()])
                batch_count = math.ceil(len(indices) / batch_size)
                for rows in np.array_split(np.arange(len(indices)), batch_count):
                    hits, misses = rows[indices[rows] >= 0], rows[indices[rows] < 0]
                    records["values"][offset + hits] = self.records["values"][indices[hits]]
                    if len(misses):
                        batch = samples.read_batch(misses)
                        records["values"][offset + misses] = extract_features(batch)
                    on_progress((offset + rows[-1]) / len(keys))
                offset += len(indices)

            fsync_path(temporary_path)
            for stale_path in self._path.parent.glob("features-*.npy"):
                stale_path.unlink()
            temporary_path.replace(self._path)
        finally:
            temporary_path.unlink(missing_ok=True)
        self.records = records
