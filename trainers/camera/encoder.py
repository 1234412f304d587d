"""Describes a frame cell by cell, with the intermediate feature maps of a pretrained trunk."""

import math
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from opl.trainers.camera.foreground import normalise_vectors
from opl.trainers.core.model import Array, Trunk
from opl.trainers.data.frames import Frame
from opl.trainers.data.image_transforms import resize_region
from opl.trainers.engines.interface import Engine, FeatureExtractor

if TYPE_CHECKING:
    from opl.trainers.camera.cell_model import CellModel


class CellEncoder:
    """Computes the layers that `foreground` compares. The graph is loaded on first use."""

    def __init__(self, engine: Engine, trunk: Trunk) -> None:
        self.trunk = trunk
        self._engine = engine

    def encode_frame(self, frame: Frame) -> tuple[Array, ...]:
        """Return the layers of `frame` as float16, or none if the trunk has no feature map."""
        if self._loaded_model is None:
            return ()
        model, extractor = self._loaded_model
        values = extractor(resize_region(frame.image, model.trunk.architecture.recipe.shape)[None])
        layers = []
        for feature_map in model.feature_maps:
            size = math.prod(feature_map.shape)
            grid = feature_map.to_grid(values[:, :size].reshape(1, *feature_map.shape))[0]
            layers.append(normalise_vectors(np.nan_to_num(grid)).astype(np.float16, order="C"))
            values = values[:, size:]
        return tuple(layers)

    @cached_property
    def _loaded_model(self) -> "tuple[CellModel, FeatureExtractor] | None":
        from opl.trainers.camera.cell_model import create_cell_model

        model = create_cell_model(self.trunk)
        return (model, self._engine.create_extractor(model.trunk)) if model else None
