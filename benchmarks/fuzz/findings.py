"""The files that a fuzzer shares with its supervisor: progress, the current input and crashes."""

import mmap
import re
import shutil
import struct
from pathlib import Path

MAX_INPUT_BYTES = 16_384
_HEADER = struct.Struct("QI")  # the execution count, and the length of the current input


class FuzzFindings:
    """One target's output directory, which `start_run` must have prepared."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.corpus_directory = directory / "corpus"
        self.log_path = directory / "log"
        self._crash_directory = directory / "crashes"
        # Shared memory outlives a segmentation fault, and costs no system call per input.
        with (directory / "progress").open("r+b") as file:
            self._progress = mmap.mmap(file.fileno(), 0)

    @classmethod
    def start_run(cls, directory: Path) -> "FuzzFindings":
        """Reset the progress. Earlier crashes join the existing corpus, so they are run again."""
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "progress").write_bytes(bytes(_HEADER.size + MAX_INPUT_BYTES))
        findings = cls(directory)
        findings._move_crashes_to_corpus()
        return findings

    @property
    def execution_count(self) -> int:
        execution_count, _ = _HEADER.unpack_from(self._progress)
        return execution_count

    def record_input(self, content: bytes) -> None:
        record = _HEADER.pack(self.execution_count + 1, len(content)) + content
        self._progress[: len(record)] = record

    def record_crash(self, signature: str, report: str) -> None:
        """Save the current input and `report`, unless a crash with `signature` is already saved."""
        path = self._crash_directory / re.sub(r"\W+", "-", signature)
        if path.with_suffix(".input").exists():
            return
        _, input_length = _HEADER.unpack_from(self._progress)
        content = self._progress[_HEADER.size : _HEADER.size + input_length]
        path.with_suffix(".input").write_bytes(content)
        path.with_suffix(".txt").write_text(report, errors="backslashreplace")
        # A fatal input that stayed in the corpus would end every restart too.
        for corpus_path in self.corpus_directory.iterdir():
            if corpus_path.read_bytes() == content:
                corpus_path.unlink()

    def list_crashes(self) -> list[str]:
        return sorted(path.stem for path in self._crash_directory.glob("*.input"))

    def _move_crashes_to_corpus(self) -> None:
        self.corpus_directory.mkdir(exist_ok=True)
        if self._crash_directory.exists():
            for path in self._crash_directory.glob("*.input"):
                path.replace(self.corpus_directory / path.name)
            shutil.rmtree(self._crash_directory)
        self._crash_directory.mkdir()
