"""Decoding unlabelled samples for prediction, from files or from bytes."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from opl.protocol.errors import InvalidInputError, OplError
from opl.protocol.schema import Box, DataSchema, PixelRange
from opl.trainers.core.model import Array, Recipe
from opl.trainers.core.resumable import run_to_completion
from opl.trainers.data.dataset_layout import infer_dataset_layout
from opl.trainers.data.file_roles import ManifestStore, RoleResolver
from opl.trainers.data.formats import (
    find_collection_reader,
    get_sample_format_reader,
    may_hold_split,
    read_sample_file,
)
from opl.trainers.data.formats.base import FileRole
from opl.trainers.data.frames import Frame
from opl.trainers.data.hashing import hash_to_int64
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.manifests import iter_entries
from opl.trainers.data.paths import SAMPLE_FORMATS, format_path, get_sample_format, normalise_suffix
from opl.trainers.data.pixel_values import UINT16_RANGE, estimate_pixel_range
from opl.trainers.data.source_files import ROOT_NAME, walk_files
from opl.trainers.data.tables.conversion import TableOpener
from opl.trainers.data.tables.workspace import open_temporary_workspace
from opl.trainers.data.transforms import DecodeTarget, infer_array_schema

_MAX_MEASURED_IMAGES = 10
_MAX_NARROW_SPAN = 1 << 13  # 32 levels of the high byte


@dataclass(frozen=True)
class PredictionInput:
    """A decoded `sample` and its origin. An unreadable input has an `error` and no `sample`."""

    path: str | None  # None for the rows of a table or `.npz` that is itself the source
    row: int | None  # from 0, not counting the header; for a window, its first row
    sample: Array | None
    error: str = ""
    frame: Frame | None = None  # in place of `sample`, if frames were requested
    box: Box | None = None  # of the frame, if `sample` is a crop
    recording_path: Path | None = None  # in place of `sample`, for a file that was not read


def read_inputs(
    path: Path,
    recipe: Recipe,
    tokenizer: bytes,
    options: DataOptions,
    keeps_frames: bool = False,
    is_recording: Callable[[Path], bool] = lambda _: False,
) -> Iterator[PredictionInput]:
    """Yield each input at or below `path`, in order of file name and row.

    All splits are read unless `options` selects one. Manifests and documentation are left out.
    A file that `is_recording` selects is left for the caller to read.
    """
    target = DecodeTarget(
        recipe, tokenizer, array_rate_hz=options.sample_rate or 0, keeps_frame=keeps_frames
    )
    entries = sorted((entry.name, entry.error) for entry in walk_files(path))
    if not entries:
        reason = "holds no files" if path.is_dir() else "does not exist"
        raise InvalidInputError(f"{format_path(path)} {reason}")
    roles = find_file_roles(path, [name for name, _ in entries], options)
    if all(role.is_unused for role in roles):
        raise InvalidInputError(f"{format_path(path)} holds no samples to classify")
    for (name, listing_error), role in zip(entries, roles, strict=True):
        file_path = path / name
        if role.is_unused:
            continue
        if listing_error:
            yield PredictionInput(format_path(file_path), None, None, listing_error)
            continue
        try:
            if is_recording(file_path):
                yield PredictionInput(format_path(file_path), None, None, recording_path=file_path)
                continue
            yield from _read_file_inputs(
                file_path, target, options, role, is_root=name == ROOT_NAME
            )
        except OplError as error:
            yield PredictionInput(format_path(file_path), None, None, str(error))
        except OSError as error:
            yield PredictionInput(format_path(file_path), None, None, str(error.strerror))


def find_file_roles(root: Path, names: list[str], options: DataOptions) -> list[FileRole]:
    """Return the role that a scan would give each of `names`, and mark those of other splits."""
    with (
        open_temporary_workspace(options) as workspace,
        closing(sqlite3.connect(":memory:")) as connection,
    ):
        opener = TableOpener(options, workspace)
        layout = run_to_completion(infer_dataset_layout(root, opener))
        store = ManifestStore(connection)
        for manifest in layout.manifests if options.split else ():
            store.replace_entries(manifest.name, iter_entries(root, manifest, opener))
        roles = map(RoleResolver(root, options, layout, store).get_role, names)
        return [
            role._replace(is_unused=True)
            if options.split and not may_hold_split(root / name, role, options)
            else role
            for name, role in zip(names, roles, strict=True)
        ]


def find_image_schema(path: Path, options: DataOptions) -> DataSchema | None:
    """Return the schema of the first image at or below `path`, or None if it holds other data.

    Its `pixel_range` is set if 16-bit image files lose their contrast in the high byte.
    """
    names = sorted(entry.name for entry in walk_files(path))
    for name in names:
        file_path = path / name
        suffix = normalise_suffix(file_path.suffix)
        with suppress(OplError, OSError):
            if suffix == ".npz":
                from opl.trainers.data.formats.npz import NpzArchive

                header = NpzArchive(file_path).read_header("x")
                schema = infer_array_schema(header.shape[1:], header.dtype, options.kind)
            elif SAMPLE_FORMATS.get(suffix) in ("image", "npy"):
                reader = get_sample_format_reader(suffix)
                schema, _ = reader.inspect_sample(read_sample_file(file_path), options)
            else:
                continue
            if schema.kind != "image":
                return None
            pixel_range = None
            if schema.pixel_range == UINT16_RANGE:
                pixel_range = _measure_narrow_range([path / name for name in names])
            return schema.model_copy(update={"pixel_range": pixel_range})
    return None


def _measure_narrow_range(paths: list[Path]) -> PixelRange | None:
    target = DecodeTarget(Recipe(kind="image", shape=(32, 32, 1)), keeps_pixel_values=True)
    image_paths = [path for path in paths if SAMPLE_FORMATS.get(path.suffix.lower()) == "image"]
    values = [np.empty(0)]
    for path in image_paths[:: len(image_paths) // _MAX_MEASURED_IMAGES + 1]:
        with suppress(OplError, OSError):
            reader = get_sample_format_reader(path.suffix)
            values.append(reader.decode_sample(read_sample_file(path), target).reshape(-1))
    pixel_range = estimate_pixel_range(np.concatenate(values), UINT16_RANGE)
    is_narrow = pixel_range and pixel_range[1] - pixel_range[0] <= _MAX_NARROW_SPAN
    return pixel_range if is_narrow else None


def _read_file_inputs(
    path: Path, target: DecodeTarget, options: DataOptions, role: FileRole, is_root: bool
) -> Iterator[PredictionInput]:
    collection_reader = find_collection_reader(path, target.recipe.kind)
    if collection_reader is None and target.keeps_frame:
        frame = decode_frame(read_sample_file(path), path.suffix, target.recipe)
        yield PredictionInput(format_path(path), None, None, frame=frame)
        return
    if collection_reader is None:
        sample = get_sample_format_reader(path.suffix).decode_sample(read_sample_file(path), target)
        yield PredictionInput(format_path(path), None, target.fill_missing_values(sample))
        return
    display_path = None if is_root else format_path(path)
    for row, result in collection_reader.iter_inputs(path, target, options, role):
        if isinstance(result, str):
            yield PredictionInput(display_path, row, None, result)
        elif target.keeps_frame:
            frame = Frame.from_pixels(hash_to_int64(result.tobytes()), result)
            yield PredictionInput(display_path, row, None, frame=frame)
        else:
            yield PredictionInput(display_path, row, target.fill_missing_values(result))


def decode_frame(content: bytes, suffix: str, recipe: Recipe) -> Frame:
    """Decode the `content` of an image or `.npy` file, without fitting it to `recipe`."""
    if get_sample_format(suffix) == "image":
        from opl.trainers.data.formats import image

        return image.decode_frame(content, recipe)
    target = DecodeTarget(recipe, keeps_frame=True)
    pixels = get_sample_format_reader(suffix).decode_sample(content, target)
    return Frame.from_pixels(hash_to_int64(content), pixels)


def decode_input(
    content: bytes, suffix: str, recipe: Recipe, tokenizer: bytes, columns: tuple[str, ...] = ()
) -> Array:
    """Decode one sample from the `content` of an image, audio, `.txt` or `.npy` file.

    `columns` names the columns of an array. By default they are those of `recipe`.
    """
    target = DecodeTarget(recipe, tokenizer, columns)
    sample = get_sample_format_reader(suffix).decode_sample(content, target)
    return target.fill_missing_values(sample)
