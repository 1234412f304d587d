"""The config record of a server's message: the labels, the input's scaling and how to train."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import AliasChoices, ConfigDict, Field, ValidationError, field_validator

from opl.daemon.config.settings import Settings
from opl.daemon.federation.arrays import (
    ReceivedModel,
    arrays_to_model,
    compute_frozen_weights_digest,
    list_array_names,
    validate_builtin_blocks,
)
from opl.daemon.federation.tasks import FlowerConfig, FlowerConfigValue
from opl.protocol import limits
from opl.protocol.base_models import FrozenModel
from opl.protocol.errors import InvalidInputError, format_validation_error
from opl.protocol.messages import TrainRequest
from opl.protocol.schema import ColumnNames, ColumnValues, Label, PixelRange
from opl.trainers.core.model import Model, Trunk, Weights
from opl.trainers.models.options import BUILTIN_MODELS, resolve_model_source
from opl.trainers.models.recipes import create_scaling_weights

_DEFAULT_LEARNING_RATES = {"sgd": 0.01, "adam": 0.001}
_MIN_LABELS = 2


class RoundConfig(FrozenModel):
    """The keys of a server's config that a node understands. Other keys are ignored."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    labels: tuple[Label, ...] = Field(default=(), max_length=limits.MAX_LABELS)
    columns: ColumnNames = ()
    mean: ColumnValues = ()
    std: tuple[Annotated[float, Field(gt=0)], ...] = ()
    sample_rate: int = Field(default=0, ge=0, le=384_000, alias="sample-rate")
    rate_hz: float = Field(default=0, ge=0, alias="rate-hz")
    pixel_range: PixelRange | None = Field(default=None, alias="pixel-range")
    frozen: str = ""  # the digest of the weights that are not transferred
    optimiser: Literal["sgd", "adam"] = Field(
        default="sgd", validation_alias=AliasChoices("optimiser", "optimizer")
    )
    learning_rate: float | None = Field(
        default=None, gt=0, le=10, validation_alias=AliasChoices("lr", "learning-rate")
    )
    epochs: int | None = Field(default=None, ge=1, le=limits.MAX_EPOCHS, alias="local-epochs")
    steps: int | None = Field(default=None, ge=1, le=limits.MAX_STEPS, alias="local-steps")
    batch_size: int = Field(default=32, ge=1, le=limits.MAX_BATCH_SIZE, alias="batch-size")
    proximal_mu: float = Field(
        default=0, ge=0, le=1e6, validation_alias=AliasChoices("proximal-mu", "proximal_mu")
    )
    clipping_norm: float | None = Field(default=None, gt=0)
    seed: int | None = Field(default=None, ge=0, lt=1 << 32)
    server_round: int = Field(default=0, ge=0, lt=1 << 32, alias="server-round")
    send_means: bool = Field(default=False, alias="send-means")

    @field_validator("labels", mode="before")
    @classmethod
    def _split_label_string(cls, value: object) -> object:
        return value.split(",") if isinstance(value, str) else value

    @classmethod
    def from_flower_config(cls, config: FlowerConfig) -> "RoundConfig":
        try:
            return cls.model_validate(config)
        except ValidationError as error:
            value = error.errors()[0]["input"]
            raise InvalidInputError(
                f"invalid config: {format_validation_error(error)}, got {value!r:.80}"
            ) from None

    def to_train_request(self, blocks: tuple[str, ...]) -> TrainRequest:
        """Return the request to train `blocks`. A batch too small to hide a sample is enlarged."""
        default_epochs = limits.MAX_EPOCHS if self.steps else 1
        return TrainRequest(
            blocks=blocks,
            batch=max(self.batch_size, limits.MIN_BATCH_SIZE),
            optimiser=self.optimiser,
            rate=self.learning_rate or _DEFAULT_LEARNING_RATES[self.optimiser],
            epochs=self.epochs or default_epochs,
            steps=self.steps or limits.MAX_STEPS,
            seed=None if self.seed is None else self.seed << 32 | self.server_round,
            proximal_mu=self.proximal_mu,
        )

    def build_server_model(
        self, base_model: Model, server_arrays: Weights, settings: Settings
    ) -> ReceivedModel:
        """Return the server's model on the graph of `base_model`.

        Raise `InvalidInputError` if the message omits anything that could differ between clients.
        """
        labels = self.labels or settings.federation.labels
        if not labels:
            raise InvalidInputError("the config has no `labels`, and federation.labels is not set")
        validate_federation_labels(labels)
        base_model = replace(base_model, trunk=self._apply_input_config(base_model.trunk))
        received = arrays_to_model(base_model, labels, server_arrays)
        architecture = base_model.trunk.architecture
        source = resolve_model_source(settings.model.source, architecture.recipe.kind)
        if source in BUILTIN_MODELS:
            self._validate_builtin_model(received, settings)
        if self.frozen:
            digest = compute_frozen_weights_digest(received.model, received.local_names.values())
            if digest != self.frozen:
                raise InvalidInputError(
                    f"the server's frozen weights, with digest {self.frozen!r:.80}, are not those "
                    f"of this node's {architecture.name}"
                )
        return received

    def _validate_builtin_model(self, received: ReceivedModel, settings: Settings) -> None:
        """Require all weights and the scaling, which each fleet would otherwise choose itself."""
        architecture = received.model.trunk.architecture
        validate_builtin_blocks(architecture)
        for block in architecture.blocks:
            if block.name not in received.blocks:
                raise InvalidInputError(f"the server sent no array `{block.weights[0]}`")
        if architecture.recipe.kind != "image" and not (self.mean or settings.model.mean):
            raise InvalidInputError(
                "each node would scale its input by its own data; "
                "send `mean` and `std` in the config, or set model.mean and model.std"
            )

    def _apply_input_config(self, trunk: Trunk) -> Trunk:
        """Return `trunk` with the config's columns, scaling and sample rate."""
        local_recipe = trunk.architecture.recipe
        if bool(self.mean) != bool(self.std):
            raise InvalidInputError(
                "the config must have both `mean` and `std` or neither, "
                f"got {len(self.mean)} and {len(self.std)} values"
            )
        if self.columns and local_recipe.columns:
            self._validate_columns(local_recipe.columns)
        fields = self.model_dump(
            include={"columns", "mean", "std", "sample_rate", "rate_hz", "pixel_range"}
        )
        changes = {name: value for name, value in fields.items() if value}
        recipe = local_recipe.model_copy(update=changes)
        if recipe == local_recipe:
            return trunk
        scaling_weights = {
            name: values
            for name, values in create_scaling_weights(recipe).items()
            if name in trunk.weights
        }
        return replace(
            trunk,
            architecture=trunk.architecture.model_copy(update={"recipe": recipe}),
            weights={**trunk.weights, **scaling_weights},
        )

    def _validate_columns(self, local_columns: tuple[str, ...]) -> None:
        if sorted(self.columns) != sorted(local_columns):
            # With a repeated name, both sides may have the same set of names.
            column = min(set(self.columns) ^ set(local_columns), default=self.columns[0])
            raise InvalidInputError(f"the server's columns are not this node's: see {column!r}")
        if self.columns != local_columns and not self.mean:
            raise InvalidInputError(
                "the config's `columns` reorders this node's columns, so it needs `mean` and `std`"
            )


def validate_federation_labels(labels: tuple[str, ...]) -> None:
    """Raise `InvalidInputError` unless `labels` can be the rows of a server's head."""
    distinct_count = len(set(labels))
    if distinct_count < max(_MIN_LABELS, len(labels)):
        raise InvalidInputError(
            f"a federation needs at least {_MIN_LABELS} labels and no duplicates, "
            f"got {len(labels)} of which {distinct_count} are distinct"
        )


def build_model_config(model: Model, blocks: tuple[str, ...]) -> dict[str, FlowerConfigValue]:
    """Return the config that makes every client interpret the arrays of `model` in the same way."""
    recipe = model.trunk.architecture.recipe
    config: dict[str, FlowerConfigValue] = {
        "labels": list(model.head.labels),
        "frozen": compute_frozen_weights_digest(model, list_array_names(model, blocks)),
    }
    if recipe.kind != "text":
        config |= {"mean": list(recipe.mean), "std": list(recipe.std)}
    if recipe.columns:
        config["columns"] = list(recipe.columns)
    if recipe.sample_rate:
        config["sample-rate"] = recipe.sample_rate
    if recipe.rate_hz:
        config["rate-hz"] = recipe.rate_hz
    if recipe.pixel_range:
        config["pixel-range"] = list(recipe.pixel_range)
    return config
