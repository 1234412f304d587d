"""Adding, relabelling and deleting samples. The daemon runs this, so it imports no numpy."""

import errno
import os
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Literal, NamedTuple

from opl.protocol.errors import InvalidInputError, StorageError
from opl.trainers.core.atomic_io import fsync_path, write_atomically
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.limits import MAX_SAMPLE_BYTES
from opl.trainers.data.media_types import has_magic_bytes, validate_decoder_installed
from opl.trainers.data.overrides import SampleOverrides
from opl.trainers.data.paths import (
    decode_label_directory,
    encode_label_directory,
    format_path,
    get_sample_format,
    is_added_sample_name,
    is_ignored_name,
    normalise_suffix,
    validate_label,
)
from opl.trainers.data.sample_lookup import IndexedSample, SampleLookup
from opl.trainers.data.split_names import get_split

_ARRAY_KINDS = {"image", "rows", "series"}
_UNCHANGEABLE_FILE_ERRORS = {errno.EACCES, errno.EPERM, errno.EROFS, errno.EXDEV}


def validate_addition(options: DataOptions, label: str, content: bytes, suffix: str) -> str:
    """Return the normalised `label`, or raise `InvalidInputError` if the sample cannot be added."""
    _get_data_directory(options)
    _validate_sample(options, content, suffix)
    return validate_label(label)


def add_sample(options: DataOptions, label: str, content: bytes, suffix: str) -> Path:
    """Write `content` durably to a new file in the directory of `label`, and return its path.

    Beside tables, a row or a window is a `.npy` array with the columns in the schema's order.
    """
    label = validate_addition(options, label, content, suffix)
    root = _get_data_directory(options)
    with _translate_file_errors("cannot add a sample to", root, label):
        path = _find_label_directory(root, label) / _generate_file_name(suffix)
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, content, temporary_directory=root)
        fsync_path(root)
    return path


class SampleEdit(NamedTuple):
    """What was done to one copy of a sample."""

    sample: IndexedSample
    path: Path  # of its file, after any move
    action: Literal["moved", "removed", "overridden", "unchanged"]


def edit_samples(
    root: Path, index_directory: Path, samples: Sequence[IndexedSample], new_label: str | None
) -> list[SampleEdit]:
    """Durably give `new_label` to `samples`, or delete them if it is None.

    A file of one sample is moved or removed. Any other sample gets an override, as does one whose
    file may not be changed. Each step is atomic, so a crash leaves every sample in one state.
    """
    edits = []
    changed_directories = set()
    with closing(SampleOverrides(index_directory)) as overrides:
        with _translate_file_errors("cannot change the samples in", root, new_label or ""):
            new_directory = None
            if new_label is not None:
                overrides.remove_overrides({sample.key for sample in samples}, new_label)
                new_directory = _find_label_directory(root, new_label) if root.is_dir() else root
            for sample in samples:
                edit = SampleEdit(sample, root / sample.name, "unchanged")
                if sample.label != new_label:
                    edit = _edit_file(root, sample, new_directory)
                if edit.action in ("moved", "removed"):
                    changed_directories.add((root / sample.name).parent)
                    changed_directories.update(
                        parent for parent in edit.path.parents if parent.is_relative_to(root)
                    )
                edits.append(edit)
            for directory in changed_directories:
                fsync_path(directory)
            _remove_emptied_directories(root, edits)
        overridden = {edit.sample[:2] for edit in edits if edit.action == "overridden"}
        if overridden:
            names = {copy.name for copy in SampleLookup(index_directory).find_copies(overridden)}
            overrides.set_label(overridden, new_label, names)
    return edits


def _remove_emptied_directories(root: Path, edits: Sequence[SampleEdit]) -> None:
    """Remove each label directory that held only added samples. A scan would report it as empty."""
    old_paths = (root / edit.sample.name for edit in edits if edit.action in ("moved", "removed"))
    for directory in {path.parent for path in old_paths if is_added_sample_name(path.name)}:
        if directory.parent == root:
            with suppress(OSError):
                directory.rmdir()


def read_sample_files(
    root: Path, samples: Sequence[IndexedSample], max_bytes: int
) -> dict[IndexedSample, bytes | None]:
    """Return the content of each of `samples` that has a file of its own, and None for others."""
    with _translate_file_errors("cannot read the samples in", root, ""):
        paths = {sample: root / sample.name for sample in samples if not sample.is_in_collection}
        if (total_bytes := sum(path.stat().st_size for path in paths.values())) > max_bytes:
            raise InvalidInputError(
                f"a deletion that can be undone covers at most {max_bytes} bytes, got "
                f"{total_bytes}; select fewer samples, or use `opl-cli sample delete`"
            )
        return {s: paths[s].read_bytes() if s in paths else None for s in samples}


def restore_samples(
    root: Path, index_directory: Path, contents: Mapping[IndexedSample, bytes | None]
) -> None:
    """Undo the deletion of samples, given what `read_sample_files` returned before it."""
    overridden = []
    with _translate_file_errors("cannot restore the samples in", root, ""):
        for sample, content in contents.items():
            path = root / sample.name
            if content is None or os.path.lexists(path):
                overridden.append(sample)
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, content, temporary_directory=root)
    if overridden:
        with closing(SampleOverrides(index_directory)) as overrides:
            overrides.restore_deleted([s[:2] for s in overridden], {s.name for s in overridden})


def rename_as_added(root: Path, edit: SampleEdit, label: str) -> SampleEdit:
    """Name a moved file as `add_sample` would, which gives it `label` in every layout."""
    with _translate_file_errors("cannot change the samples in", root, label):
        path = _find_label_directory(root, label) / _generate_file_name(edit.path.suffix)
        fsync_path(edit.path.rename(path).parent)
    return edit._replace(path=path)


def _edit_file(root: Path, sample: IndexedSample, new_directory: Path | None) -> SampleEdit:
    """Move the sample's file to `new_directory`, or remove it if that is None, where possible."""
    path = root / sample.name
    directory_name, _, inner_name = sample.name.partition("/")
    # A link to a directory may lead out of the data directory.
    if not sample.is_in_collection and path.parent.resolve().is_relative_to(root.resolve()):
        try:
            if new_directory is None:
                path.unlink(missing_ok=True)
                return SampleEdit(sample, path, "removed")
            is_split = get_split(directory_name) is not None and not is_added_sample_name(
                inner_name
            )
            if (
                inner_name
                and not is_split
                and _is_label_directory(root / directory_name, sample.label)
            ):
                new_path = new_directory / inner_name
                if os.path.lexists(new_path):
                    new_path = new_path.with_name(_generate_file_name(path.suffix))
                new_path.parent.mkdir(parents=True, exist_ok=True)
                return SampleEdit(sample, path.rename(new_path), "moved")
        except OSError as error:
            if error.errno not in _UNCHANGEABLE_FILE_ERRORS:
                raise
    return SampleEdit(sample, path, "overridden")


def _generate_file_name(suffix: str) -> str:
    # Names sort by time, which is how frames of one burst are recognised.
    return f"{time.time_ns()}-{secrets.token_hex(4)}{normalise_suffix(suffix)}"


@contextmanager
def _translate_file_errors(prefix: str, root: Path, label: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"{prefix} {format_path(root)}: {error.strerror}"
        if error.errno == errno.ENAMETOOLONG:
            raise InvalidInputError(f"{message}; use a shorter label than {label!r:.80}") from error
        raise StorageError(message, str(error.strerror)) from error


def _get_data_directory(options: DataOptions) -> Path:
    root = options.path
    if root is None:
        raise InvalidInputError("this node has no data directory to add a sample to; set data.path")
    if root.is_file():
        raise InvalidInputError(
            f"opl never rewrites {format_path(root)}; to add samples, move it into a directory"
            " and set data.path to that directory"
        )
    if not root.is_dir():
        raise InvalidInputError(f"the data directory {format_path(root)} does not exist")
    return root


def _validate_sample(options: DataOptions, content: bytes, suffix: str) -> None:
    """Check the kind, size and magic bytes without decoding. The next scan checks the rest."""
    format_name = get_sample_format(suffix)
    suffix = normalise_suffix(suffix)
    supported_kinds = _ARRAY_KINDS if format_name == "npy" else {format_name}
    if options.kind and options.kind not in supported_kinds:
        raise InvalidInputError(f"a {suffix} file cannot be added to data of kind {options.kind}")
    if not 0 < len(content) <= MAX_SAMPLE_BYTES:
        raise InvalidInputError(
            f"sample size must be 1 to {MAX_SAMPLE_BYTES} bytes, got {len(content)}"
        )
    if not has_magic_bytes(content, format_name):
        raise InvalidInputError(f"the sample is not a {suffix} file: its magic bytes do not match")
    validate_decoder_installed(content)


def _find_label_directory(root: Path, label: str) -> Path:
    """Return the existing directory of `label` in any spelling, or the path of a new one."""
    for path in sorted(root.iterdir()):
        if _is_label_directory(path, label):
            return path
    return root / encode_label_directory(label)


def _is_label_directory(path: Path, label: str) -> bool:
    with suppress(InvalidInputError):
        return (
            not is_ignored_name(path.name)
            and decode_label_directory(path.name) == label
            and path.is_dir()
        )
    return False
