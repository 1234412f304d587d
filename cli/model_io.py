"""Loading the model that a command works on, and writing a model as an ONNX file.

onnx is imported only when a file is read or written, so running a node's model does not load it.
"""

import os
from functools import partial
from pathlib import Path

from opl.cli.options import (
    get_node_directory,
    get_thread_count,
    load_node_settings,
    open_node_store,
)
from opl.cli.output import print_line
from opl.daemon.config.settings import Settings
from opl.daemon.config.settings_file import load_standalone_settings
from opl.protocol.errors import InvalidInputError, NoModelError
from opl.trainers.core.atomic_io import write_atomically
from opl.trainers.core.model import ImageView, Model


def load_selected_model(
    model_path: Path | None, data_path: Path, assignments: tuple[str, ...]
) -> tuple[Model, Settings]:
    """Return the model in `model_path`, or else the node's, and the settings for `data_path`."""
    if model_path is None:
        settings = load_node_settings(assignments)
        return load_served_model(settings), settings
    from opl.trainers.data.inputs import find_image_schema
    from opl.trainers.models.importer import import_model

    settings = load_standalone_settings(assignments)
    find_schema = partial(find_image_schema, data_path, settings.data)
    return import_model(model_path, settings.model, find_image_schema=find_schema), settings


def load_served_model(settings: Settings) -> Model:
    """Return the node's served model or, if that is damaged, its newest intact version."""
    from opl.daemon.storage.blob_store import BlobDamagedError

    with open_node_store(settings) as store:
        for version in filter(None, (store.get_served_version(), *store.list_versions())):
            try:
                model = store.load_model(version.stored)
            except BlobDamagedError as error:
                print_line(f"opl-cli: skipping version {version.number}: {error}", to_stderr=True)
            else:
                return model.filter_labels(settings.learning.is_goal_label)
    raise NoModelError


def record_node_view(model: Model, settings: Settings) -> Model:
    """Return `model` with the view of the node's images, which a user of the file must apply."""
    from opl.trainers.camera.samples import CameraSource, create_live_camera
    from opl.trainers.engines.load import load_engine

    source = CameraSource(settings.data, get_node_directory().index_path)
    camera = create_live_camera(
        load_engine("ort", get_thread_count(settings), settings.engine.gpu_options),
        model.trunk,
        source,
    )
    return Model(model.trunk.with_view(camera.view), model.head) if camera else model


def validate_output_path(path: Path) -> None:
    """Check, before any long computation, that a model can be written to `path`."""
    if path.exists() and path.suffix.lower() != ".onnx":
        raise InvalidInputError(f"{path} exists and is not an .onnx file; choose another name")
    if path.is_dir():
        raise InvalidInputError(f"cannot write {path}: expected a file name, got a directory")
    directory = path.absolute().parent
    if not os.access(directory, os.W_OK):
        raise InvalidInputError(
            f"cannot write {path}: the directory {directory} is missing or read-only"
        )


def write_onnx_model(model: Model, path: Path) -> None:
    from opl.trainers.models.export import describe_preprocessing, export_model

    write_atomically(path, export_model(model))
    architecture = model.trunk.architecture
    if architecture.view not in (None, ImageView()):
        description = describe_preprocessing(architecture)
        print_line(f"A program that runs this file must crop first. {description}", to_stderr=True)
