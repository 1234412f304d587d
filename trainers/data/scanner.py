"""The first stage of a scan: bring the index up to date with the files."""

from collections.abc import Generator, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from opl.protocol.errors import OplError
from opl.trainers.core.model import Array
from opl.trainers.data.cache import DecodedSampleCache
from opl.trainers.data.dataset_structure import DatasetStructure
from opl.trainers.data.formats import scan_file
from opl.trainers.data.formats.base import SampleRecord, ScanCheckpoint
from opl.trainers.data.growing_logs import LogChecksums, update_checksums
from opl.trainers.data.index import FileCheckpoint, FileSummary, SampleIndex
from opl.trainers.data.limits import MAX_SKIPPED_ENTRIES
from opl.trainers.data.media_types import MissingResourceError
from opl.trainers.data.overrides import SampleOverrides
from opl.trainers.data.paths import COLLECTION_FORMATS, normalise_suffix
from opl.trainers.data.source_files import FileEntry, walk_files

_CHUNK_SIZE = 512  # files or samples handled at a time
_COMMIT_INTERVAL_FILES = 2000  # a scan that is killed resumes from the last commit


class FileScanner:
    """Compares the files below `root` with `index`, and reads those that are new or changed."""

    def __init__(
        self,
        root: Path,
        structure: DatasetStructure,
        index: SampleIndex,
        cache: DecodedSampleCache,
        overrides: SampleOverrides,
        verifies_logs: bool,
    ) -> None:
        """With `verifies_logs`, all earlier content of a log is checked before it is resumed."""
        self._root = root
        self._structure = structure
        self._index = index
        self._cache = cache
        self._overrides = overrides
        self._verifies_logs = verifies_logs
        self._resumed_file_ids: set[int] = set()

    def update_index(self, name: str) -> Iterator[float]:
        """Index new files at or below `name`, remove absent ones, and yield progress up to 1."""
        indexed_files = self._index.get_files_under(name)
        signatures = np.ascontiguousarray(indexed_files["signature"])
        is_present = np.zeros(len(indexed_files), bool)
        # Walking twice gives accurate progress without holding a list of the files.
        new_count = 0
        for entries in self._iter_new_entries(name, signatures, is_present):
            new_count += len(entries)
            yield 0
        if new_count:
            # Free the cache space of a replaced archive for its new version.
            absent_signatures = set(signatures[~is_present].tolist())
            self._cache.retain_unpacked_files(
                self._index.get_collection_signatures() - absent_signatures
            )
            chunks = self._iter_new_entries(name, signatures, is_present)
            yield from self._add_files(chunks, new_count)
        for file_id in map(int, indexed_files["id"][~is_present]):
            if file_id not in self._resumed_file_ids:
                self._index.remove_file(file_id)
            yield 1

    def _iter_new_entries(
        self, name: str, signatures: Array, is_present: Array
    ) -> Iterator[list[FileEntry]]:
        """Yield chunks of the files whose signature is not in the sorted `signatures`.

        `is_present` is overwritten with a mask of the signatures that were encountered.
        """
        is_present[:] = False
        entries = walk_files(self._root, name)
        while chunk := list(islice(entries, _CHUNK_SIZE)):
            chunk_signatures = np.array([entry.signature for entry in chunk])
            rows = np.searchsorted(signatures, chunk_signatures)
            is_indexed = rows < len(signatures)
            is_indexed[is_indexed] = signatures[rows[is_indexed]] == chunk_signatures[is_indexed]
            is_present[rows[is_indexed]] = True
            yield [chunk[row] for row in np.flatnonzero(~is_indexed)]

    def _add_files(self, chunks: Iterator[list[FileEntry]], file_count: int) -> Iterator[float]:
        added_count = 0
        for entries in chunks:
            for entry in entries:
                for fraction in self._add_file(entry):
                    yield min((added_count + fraction) / file_count, 1)
                added_count += 1
                if added_count % _COMMIT_INTERVAL_FILES == 0:
                    self._index.mark_inventory_stale()
                    self._index.connection.commit()
            yield min(added_count / file_count, 1)

    def _add_file(self, entry: FileEntry) -> Iterator[float]:
        file_id = self._index.get_next_file_id()
        try:
            resumed_id, checkpoint = self._find_start(entry)
            if resumed_id is not None:
                file_id = resumed_id
                self._resumed_file_ids.add(file_id)
            summary, checkpoint = yield from self._add_samples(file_id, entry, checkpoint)
        except (OplError, OSError) as error:
            self._index.remove_file(file_id, entry.name)
            checkpoint = None
            reason = str(error)
            if isinstance(error, OSError):
                reason = error.strerror or reason
                if not isinstance(error, PermissionError):
                    # The error may be transient, so make the next scan read the file again.
                    entry = entry._replace(signature=0)
            elif isinstance(error, MissingResourceError):
                entry = entry._replace(signature=0)  # the next scan may have the resource
            summary = FileSummary(skip_count=1, skip_reasons=[reason], may_be_incomplete=True)
        self._index.add_file(file_id, entry, summary, checkpoint)
        yield 1

    def _find_start(self, entry: FileEntry) -> tuple[int | None, FileCheckpoint | None]:
        """Return the ID of a table that has only grown, and where the scan of any table starts.

        Checksums are taken before the rows are read, so an edit in between is noticed later.
        """
        path = self._root / entry.name
        if entry.error or COLLECTION_FORMATS.get(normalise_suffix(path.suffix)) != "table":
            return None, None
        if stored := self._index.find_checkpoint(entry.name):
            file_id, checkpoint = stored
            if checksums := update_checksums(path, checkpoint.checksums, self._verifies_logs):
                return file_id, checkpoint.model_copy(update={"checksums": checksums})
        checksums = update_checksums(path, LogChecksums(), verify_all=True)
        assert checksums is not None  # every file starts with no content
        return None, FileCheckpoint(offset=0, state="", summary=FileSummary(), checksums=checksums)

    def _add_samples(
        self, file_id: int, entry: FileEntry, start: FileCheckpoint | None
    ) -> Generator[float, None, tuple[FileSummary, FileCheckpoint | None]]:
        """Index the samples from `start`, and return the file's summary and next checkpoint."""
        source = self._structure.create_source_file(entry, start.state if start else "")
        result = yield from scan_file(source)
        summary = FileSummary(result.schema, result.layout)
        old_samples: set[SampleRecord] = set()  # readable by other jobs until they are replaced
        if start and start.state:
            summary = replace(start.summary, skip_reasons=list(start.summary.skip_reasons))
            old_samples.update(self._index.get_file_samples(file_id, entry.name, start.offset))
        last_checkpoint = None
        pending_samples: list[SampleRecord] = []
        for item in result.items:
            if isinstance(item, SampleRecord):
                summary.may_be_incomplete = False
                if (label := self._overrides.get_label(item.key, item.label)) is None:
                    continue
                summary.sample_count += 1
                sample = item if label == item.label else item._replace(label=label)
                if sample in old_samples:
                    old_samples.remove(sample)
                    continue
                pending_samples.append(sample)
                if len(pending_samples) == _CHUNK_SIZE:
                    self._index.add_samples(file_id, entry.name, pending_samples)
                    pending_samples.clear()
            elif isinstance(item, str):
                summary.skip_count += 1
                summary.may_be_incomplete = True
                if len(summary.skip_reasons) < MAX_SKIPPED_ENTRIES:
                    summary.skip_reasons.append(item)
            elif isinstance(item, ScanCheckpoint):
                last_checkpoint = item, replace(summary)
            else:
                yield item
        self._index.add_samples(file_id, entry.name, pending_samples)
        self._index.remove_samples(file_id, entry.name, old_samples)
        if start and last_checkpoint:
            (offset, serialize_state), earlier_summary = last_checkpoint
            earlier_summary.skip_reasons = summary.skip_reasons[: earlier_summary.skip_count]
            fields = {"offset": offset, "state": serialize_state(), "summary": earlier_summary}
            start = start.model_copy(update=fields)
        return summary, start if start and start.state else None
