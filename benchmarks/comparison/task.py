"""The data partitions and the initial model that every framework gets for one seed."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks import harness
from benchmarks.comparison.programs.run_files import NODE_COUNT
from benchmarks.five_boards import IMAGES_PER_LABEL
from opl.protocol.identity import FleetIdentity
from opl.trainers.core.model import Model
from opl.trainers.data.augmentation import augment_batch
from opl.trainers.engines.load import load_engine
from opl.trainers.models.options import RecipeOptions
from opl.trainers.models.recipes import MEAN_WEIGHT_NAME, STD_WEIGHT_NAME
from opl.trainers.models.source import load_model

_REFERENCE_IMAGE_COUNT = 8


@dataclass(frozen=True)
class ComparisonTask:
    """One seed's files in `directory`, and the fleet whose identity seeds the initial model."""

    directory: Path
    fleet: FleetIdentity
    initial_model: Model  # as the nodes of `fleet` build it, with a head of zeros for the goal

    @classmethod
    def create_partitions(
        cls, data_directory: Path, directory: Path, seed: int
    ) -> "ComparisonTask":
        """Write the partitions, a validation set, the initial weights and reference outputs."""
        directory.mkdir()
        goal = tuple(harness.read_cifar_labels(data_directory)[:5])
        labels_by_partition = [*harness.FIVE_BOARD_LABELS, range(5)]
        paths = harness.partition_cifar(
            data_directory, directory, labels_by_partition, IMAGES_PER_LABEL, seed
        )
        validation_path = Path(paths[-1]).rename(directory / "validation.npz")
        with harness.open_catalog(validation_path) as catalog:
            schema = catalog.inventory().schema_
        secret_length = len(FleetIdentity.generate_random().secret)
        fleet = FleetIdentity(hashlib.sha256(bytes([seed])).digest()[:secret_length])
        model = load_model("cnn", schema, seed=fleet.seed, options=RecipeOptions())
        task = cls(directory, fleet, replace(model, head=model.head.with_labels(goal)))
        np.savez(directory / "initial.npz", **task._get_trainable_weights())
        task._write_reference(np.load(validation_path)["x"][:_REFERENCE_IMAGE_COUNT])
        return task

    @property
    def goal(self) -> tuple[str, ...]:
        return self.initial_model.head.labels

    @property
    def partition_paths(self) -> list[Path]:
        return [self.directory / f"data{index}.npz" for index in range(NODE_COUNT)]

    def load_saved_model(self, path: Path) -> Model:
        """Return the model whose weights `run_files.save_weights` wrote to `path`."""
        remaining_values = np.fromfile(path, np.float32)
        weights = {}
        for name, initial_weight in self._get_trainable_weights().items():
            values, remaining_values = np.split(remaining_values, [initial_weight.size])
            weights[name] = values.reshape(initial_weight.shape)
        return self.initial_model.with_weights(weights)

    def _get_trainable_weights(self) -> dict[str, np.ndarray]:
        model = self.initial_model
        names = model.get_trained_weight_names(model.trunk.architecture.block_names)
        return {name: model.weights[name] for name in names}

    def _write_reference(self, images: np.ndarray) -> None:
        """Write opl's augmentation of `images`, and its logits under a random head."""
        trunk = self.initial_model.trunk
        augmented = augment_batch(
            images, trunk.architecture.recipe, np.random.default_rng(0), may_mirror=True
        )
        head_shape = self.initial_model.head.weight.shape
        head_weight = np.random.default_rng(0).standard_normal(head_shape, np.float32)
        features = load_engine("ort", 1).create_extractor(trunk)(augmented)
        np.savez(
            self.directory / "reference.npz",
            goal=self.goal,
            mean=trunk.weights[MEAN_WEIGHT_NAME],
            std=trunk.weights[STD_WEIGHT_NAME],
            images=images,
            augmented=augmented,
            head=head_weight,
            logits=features @ head_weight.T,
        )
