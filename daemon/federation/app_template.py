"""Writes a Flower app. An app cannot contain a large file, so it has a description of its model."""

from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path

from opl.daemon.config.settings import Settings
from opl.daemon.federation.arrays import model_to_arrays, validate_builtin_blocks
from opl.daemon.federation.round_config import validate_federation_labels
from opl.daemon.runtime.text import escape_control_characters
from opl.protocol.base_models import FrozenModel
from opl.protocol.errors import InvalidInputError
from opl.protocol.schema import DataSchema, Label
from opl.protocol.text import format_list
from opl.trainers.core.model import Model
from opl.trainers.models.options import BUILTIN_MODELS, ModelSettings, resolve_model_source
from opl.trainers.models.recipes import format_shape
from opl.trainers.models.source import create_initial_model

_README_TEMPLATE = """# A Flower app for {name}

Run it with `flwr run . CONNECTION --stream`. pyproject.toml has its settings, and opl's
docs/federation.md the rest. opl nodes need `model.source = "{source}"`.

The head's rows are, in order: {labels}.

| Position | Array | Shape |
|---|---|---|
{rows}
"""


class FlowerModelSpec(FrozenModel):
    """An app's model.json, from which the server builds the initial model."""

    model: ModelSettings
    data: DataSchema
    seed: int
    labels: tuple[Label, ...]
    blocks: tuple[str, ...] = ()  # that are transferred and trained

    def build_model(self) -> Model:
        model = create_initial_model(self.model, self.data, self.seed)
        return Model(model.trunk, model.head.with_labels(self.labels))


def write_flower_app(
    output_directory: Path,
    settings: Settings,
    data: DataSchema,
    labels: tuple[str, ...],
    seed: int = 0,
) -> dict[str, tuple[int, ...]]:
    """Write an app for the model of `settings`, and return the shapes of its arrays, in order."""
    if output_directory.exists() and any(output_directory.iterdir()):
        raise InvalidInputError(f"{output_directory} is not empty; choose another directory")
    try:
        validate_federation_labels(labels)
    except InvalidInputError as error:
        raise InvalidInputError(f"{error}; list them in --labels") from None
    spec = FlowerModelSpec(model=settings.model, data=data, seed=seed, labels=labels)
    model = spec.build_model()
    architecture = model.trunk.architecture
    source = resolve_model_source(settings.model.source, data.kind)
    blocks = settings.learning.get_trained_blocks(architecture)
    if source in BUILTIN_MODELS:
        validate_builtin_blocks(architecture)
    if source in BUILTIN_MODELS and set(blocks) != set(architecture.block_names):
        raise InvalidInputError(
            f"the built-in model {source} has different initial weights in each fleet, so "
            f"learning.blocks must have all its blocks, got {format_list(blocks)}"
        )
    shapes = {name: array.shape for name, array in model_to_arrays(model, blocks).items()}

    template_directory = files("opl.daemon.federation.app")
    package_directory = output_directory / "federation"
    package_directory.mkdir(parents=True)
    for template_name, path in (
        ("project.toml", output_directory / "pyproject.toml"),
        ("server.py", package_directory / "server.py"),
        ("client.py", package_directory / "client.py"),
    ):
        path.write_bytes((template_directory / template_name).read_bytes())
    (package_directory / "__init__.py").touch()
    spec_json = spec.model_copy(update={"blocks": blocks}).model_dump_json(indent=2)
    (package_directory / "model.json").write_text(spec_json, "utf-8")
    (output_directory / "README.md").write_text(_format_readme(model, source, shapes), "utf-8")
    return shapes


def _format_readme(model: Model, source: str, shapes: Mapping[str, tuple[int, ...]]) -> str:
    rows = (
        f"| {index} | `{name}` | {format_shape(shape)} |"
        for index, (name, shape) in enumerate(shapes.items())
    )
    return _README_TEMPLATE.format(
        name=model.trunk.architecture.name,
        source=source,
        labels=", ".join(f"`{escape_control_characters(label)}`" for label in model.head.labels),
        rows="\n".join(rows),
    )
