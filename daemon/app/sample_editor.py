"""The operations of the control API that list, add, relabel and delete the node's samples."""

import asyncio
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import groupby
from pathlib import Path

from pydantic import Base64Bytes, ConfigDict, Field

from opl.daemon.api_types import Added, SampleChange, SampleReport
from opl.daemon.monitors.dataset import DatasetMonitor
from opl.daemon.runtime.concurrency import await_to_completion, await_with_timeout
from opl.protocol.base_models import FrozenModel
from opl.protocol.errors import InvalidInputError, OplError, UnavailableError
from opl.trainers.data import writer
from opl.trainers.data.hashing import hash_to_int64
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.overrides import SampleOverrides
from opl.trainers.data.paths import (
    format_path,
    get_sample_format,
    validate_label,
)
from opl.trainers.data.sample_lookup import (
    IndexedSample,
    SampleLookup,
    format_sample_id,
    parse_sample_id,
)
from opl.trainers.data.source_identity import SourceIdentity

_SCAN_TIMEOUT_SECONDS = 30.0
# Equal measurements and texts recur, and each counts. An equal photo or recording is a duplicate.
_REPEATABLE_FORMATS = {"npy", "text"}
_TEXT_TABLE_SUFFIXES = {".csv", ".tsv", ".jsonl", ".ndjson"}
_READ_CHUNK_BYTES = 1 << 20


class SampleSelection(FrozenModel):
    """The samples that match any of these. Each value must match at least one sample."""

    model_config = ConfigDict(extra="forbid")

    ids: tuple[str, ...] = Field(default=(), description="Sample IDs; each selects every copy.")
    paths: tuple[str, ...] = Field(
        default=(), description="Files, absolute or relative to the data directory."
    )
    contents: tuple[Base64Bytes, ...] = Field(
        default=(), description="The bytes of files that hold one sample, in Base64."
    )
    labels: tuple[str, ...] = Field(default=(), description="Whole labels.")


class SampleEditor:
    """Changes the samples one operation at a time, and has each change scanned at once."""

    def __init__(self, options: DataOptions, index_path: Path, monitor: DatasetMonitor) -> None:
        self._options = options
        self._root = options.path or Path()  # without a path, there are no samples to find
        self._index_path = index_path
        self._lookup = SampleLookup(index_path)
        self._monitor = monitor
        self._lock = asyncio.Lock()
        # By key. The index may have lacked a copy of these samples under another label.
        self._unverified_labels: dict[int, str] = {}
        self._added_event = asyncio.Event()

    async def run(self) -> None:
        """Relabel the copies of added samples that only a later scan finds."""
        while True:
            await self._added_event.wait()
            self._added_event.clear()
            labels = dict(self._unverified_labels)
            try:
                await self._wait_for_scan()
                async with self._lock:
                    await self._verify_labels(labels)
            except OplError:
                await self._monitor.changed.get_next_event().wait()
                self._added_event.set()

    async def add_sample(self, label: str, content: bytes, suffix: str) -> Added:
        """Store a new sample, or give `label` to every copy of a known one."""
        options = self._options
        if schema := self._monitor.inventory.schema_:
            options = options.model_copy(update={"kind": schema.kind})
        is_repeatable = get_sample_format(suffix) in _REPEATABLE_FORMATS

        def inspect_sample() -> tuple[str, int, set[str]]:
            valid_label = writer.validate_addition(options, label, content, suffix)
            SourceIdentity(self._root, self._index_path).validate_mounted()
            key = hash_to_int64(content)
            with suppress(UnavailableError):  # a long scan must not delay the caller
                copies = SampleLookup(self._index_path, timeout_seconds=0).find_by_keys([key])
                return valid_label, key, {copy.label for copy in copies}
            return valid_label, key, set()

        def write_sample() -> Path:
            with closing(SampleOverrides(self._index_path)) as overrides:
                overrides.remove_overrides([key], label)
            return writer.add_sample(options, label, content, suffix)

        async with self._lock:
            label, key, known_labels = await asyncio.to_thread(inspect_sample)
            if key in self._unverified_labels:
                known_labels.add(self._unverified_labels[key])
            if known_labels - {label} or (known_labels and not is_repeatable):
                with suppress(UnavailableError):
                    if copies := await self._find_current(partial(self._find_by_keys, [key])):
                        edits = await self._edit_samples(copies, label)
                        return Added(path=str(edits[0].path), id=format_sample_id(key))
            self._unverified_labels[key] = label
            path = await asyncio.to_thread(write_sample)
            self._monitor.mark_changed(path)
            self._added_event.set()
            return Added(path=str(path), id=format_sample_id(key))

    async def list_samples(self, labels: Sequence[str]) -> list[SampleReport]:
        """Return the samples of `labels`, or of all labels if there are none."""
        await self._wait_for_scan()
        selection = SampleSelection(labels=tuple(labels or self._monitor.inventory.labels))
        return await asyncio.to_thread(
            lambda: list(self._iter_reports(self._select_samples(selection)))
        )

    async def change_samples(
        self, selection: SampleSelection, new_label: str | None
    ) -> list[SampleChange]:
        """Give `new_label` to the selected samples, or delete them if it is None."""
        if selection == SampleSelection():
            raise InvalidInputError("no sample is selected; give ids, paths, contents or labels")
        if new_label is not None:
            new_label = validate_label(new_label)
        async with self._lock:
            samples = await self._find_current(partial(self._select_samples, selection))
            edits = await self._edit_samples(samples, new_label)
        return await asyncio.to_thread(lambda: list(map(_describe_edit, edits)))

    async def delete_restorably(
        self, sample_ids: Sequence[str], max_bytes: int
    ) -> dict[IndexedSample, bytes | None]:
        """Delete samples, and return the argument of `restore_samples`, of at most `max_bytes`."""
        selection = SampleSelection(ids=tuple(sample_ids))
        async with self._lock:
            samples = await self._find_current(partial(self._select_samples, selection))
            contents = await asyncio.to_thread(
                writer.read_sample_files, self._root, samples, max_bytes
            )
            await self._edit_samples(samples, None)
        return contents

    async def restore_samples(self, contents: Mapping[IndexedSample, bytes | None]) -> None:
        async with self._lock:
            await asyncio.to_thread(writer.restore_samples, self._root, self._index_path, contents)
            self._monitor.mark_changed(*{self._root / sample.name for sample in contents})

    async def _verify_labels(self, labels: dict[int, str]) -> None:
        labels = dict(labels.items() & self._unverified_labels.items())
        for copy in await asyncio.to_thread(self._find_by_keys, labels):
            if copy.label != labels[copy.key]:
                await self._edit_samples([copy], labels[copy.key])
        for key in labels:
            self._unverified_labels.pop(key, None)

    def _find_by_keys(self, keys: Iterable[int]) -> list[IndexedSample]:
        return self._lookup.find_by_keys(keys) if self._monitor.inventory.labels else []

    async def _find_current(self, find: Callable[[], list[IndexedSample]]) -> list[IndexedSample]:
        """Call `find` in a thread. If it fails or a file is gone, scan all files and repeat it.

        A change that the caller has just made may not have been noticed yet.
        """

        def find_if_files_exist() -> list[IndexedSample] | None:
            with suppress(InvalidInputError):
                samples = find()
                if all((self._root / name).exists() for name in {s.name for s in samples}):
                    return samples
            return None

        await self._wait_for_scan()
        samples = await asyncio.to_thread(find_if_files_exist)
        if samples is not None:
            return samples
        if self._options.path:
            self._monitor.mark_changed(self._options.path)
            await self._wait_for_scan()
        return await asyncio.to_thread(find)

    async def _edit_samples(
        self, samples: list[IndexedSample], new_label: str | None
    ) -> list[writer.SampleEdit]:
        for sample in samples:
            self._unverified_labels.pop(sample.key, None)

        def edit_files() -> tuple[list[writer.SampleEdit], set[Path]]:
            edits = writer.edit_samples(self._root, self._index_path, samples, new_label)
            old_paths = {self._root / name for name in {sample.name for sample in samples}}
            return edits, old_paths | {edit.path for edit in edits}

        async def edit_and_mark_files() -> list[writer.SampleEdit]:
            edits, paths = await asyncio.to_thread(edit_files)
            self._monitor.mark_changed(*paths)
            return edits

        edits = await await_to_completion(edit_and_mark_files())
        if new_label is not None and any(edit.action == "moved" for edit in edits):
            with suppress(UnavailableError):
                await self._wait_for_scan()
                edits, paths = await asyncio.to_thread(self._rename_misread_files, edits, new_label)
                if paths:
                    self._monitor.mark_changed(*paths)
        return edits

    def _rename_misread_files(
        self, edits: list[writer.SampleEdit], label: str
    ) -> tuple[list[writer.SampleEdit], list[Path]]:
        """Rename the moved files that lack `label`, as when a manifest lists their names.

        Return all edits, and the changed paths.
        """
        copies = self._lookup.find_copies({(edit.sample.key, label) for edit in edits})
        labelled_paths = {self._root / copy.name for copy in copies}
        edits, changed_paths = list(edits), []
        for index, edit in enumerate(edits):
            if edit.action == "moved" and edit.path not in labelled_paths:
                edits[index] = writer.rename_as_added(self._root, edit, label)
                changed_paths += [edit.path, edits[index].path]
        return edits, changed_paths

    async def _wait_for_scan(self) -> None:
        """Return once the index covers every change that preceded the call."""
        monitor = self._monitor

        async def wait_for_two_scans() -> bool:
            # The second scan began after the call. Data that changes all the time is never idle.
            for _ in range(2):
                if monitor.has_pending_changes:
                    await monitor.changed.get_next_event().wait()
            return not monitor.error_message

        with suppress(TimeoutError):
            if await await_with_timeout(wait_for_two_scans(), _SCAN_TIMEOUT_SECONDS):
                return
        raise UnavailableError(
            monitor.error_message
            or f"the data is still being scanned after {_SCAN_TIMEOUT_SECONDS:g} s; try again later"
        )

    def _select_samples(self, selection: SampleSelection) -> list[IndexedSample]:
        """Return each selected copy once, in file order."""
        keys = [*map(parse_sample_id, selection.ids), *map(hash_to_int64, selection.contents)]
        names = list(map(self._get_file_name, selection.paths))
        labels = list(map(validate_label, selection.labels))
        inventory = self._monitor.inventory
        samples: set[IndexedSample] = set()
        if inventory.labels:
            samples.update(self._lookup.find_by_keys(keys))
            samples.update(self._lookup.find_by_names(names))
            samples.update(self._lookup.find_by_labels(labels))
        unmatched_descriptions = [
            *(
                f"has the ID or content hash {format_sample_id(key)}"
                for key in set(keys) - {s.key for s in samples}
            ),
            *(
                f"is in the file {format_path(self._root / name)}"
                for name in set(names) - {s.name for s in samples}
            ),
            *(f"has the label {label!r}" for label in set(labels) - {s.label for s in samples}),
        ]
        if unmatched_descriptions:
            cause = f"; {inventory.problem}" if inventory.problem else ""
            raise InvalidInputError(f"no sample {min(unmatched_descriptions)}{cause}")
        return sorted(samples, key=lambda sample: (sample.name, sample.start))

    def _get_file_name(self, path_text: str) -> str:
        """Return the name that the index would have for the file `path_text`."""
        for root in (self._root, self._root.resolve()):
            with suppress(ValueError):
                parts = Path(os.path.normpath(root / path_text)).relative_to(root).parts
                return "/".join(parts)
        raise InvalidInputError(
            f"the path {path_text!r:.200} is outside the data directory {format_path(self._root)}"
        )

    def _iter_reports(self, samples: Iterable[IndexedSample]) -> Iterator[SampleReport]:
        for name, group in groupby(samples, lambda sample: sample.name):
            path, file_samples = self._root / name, list(group)
            lines: Sequence[int | None] = [None] * len(file_samples)
            if path.suffix.lower() in _TEXT_TABLE_SUFFIXES:
                lines = list(_iter_line_numbers(path, [sample.start for sample in file_samples]))
            for sample, line in zip(file_samples, lines, strict=True):
                sample_id = format_sample_id(sample.key)
                yield SampleReport(
                    id=sample_id, label=sample.label, path=format_path(path), line=line
                )


def _iter_line_numbers(path: Path, offsets: Iterable[int]) -> Iterator[int | None]:
    """Yield the number, from 1, of the line that starts at each of the ascending byte `offsets`.

    An offset into a converted copy of the file starts no line, and gives None.
    """
    line_number, is_line_start = 1, True
    with path.open("rb") as file:
        for offset in offsets:
            while chunk := file.read(min(offset - file.tell(), _READ_CHUNK_BYTES)):
                line_number += chunk.count(b"\n")
                is_line_start = chunk.endswith(b"\n")
            yield line_number if is_line_start and file.tell() == offset else None


def _describe_edit(edit: writer.SampleEdit) -> SampleChange:
    return SampleChange(
        id=format_sample_id(edit.sample.key),
        previous_label=edit.sample.label,
        path=format_path(edit.path),
        action=edit.action,
    )
