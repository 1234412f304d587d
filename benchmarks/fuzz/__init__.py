"""Coverage-guided fuzzing of every parser in opl. Needs `pip install atheris`.

Any outcome but success or an `OplError` is a crash, as is a hang or excessive memory use. Each
target is a module whose `create_parsers(scratch_directory)` returns its parsers.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

TARGETS = ("wire", "payloads", "onnx", "data", "media", "tables", "settings")


class FuzzParser(NamedTuple):
    """A function under test, and valid inputs from which to start mutating."""

    name: str
    parse: Callable[[bytes], object]
    seeds: Sequence[bytes]
