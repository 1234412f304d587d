"""Encoding a categorical column as a fixed set of numeric columns.

A category's code depends only on its spelling. So nodes agree without a vocabulary, which would
also reveal rare values, and a category that training never saw has a code too.
"""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from hashlib import sha256

CODE_LENGTH = 32
_ACTIVE_COUNT = 3  # so two categories have the same code once in 4,960 pairs
_CODE_NAME_PATTERN = re.compile(r"(.*)#\d\d?", re.DOTALL)


def get_code_names(name: str) -> list[str]:
    """Return the names of the numeric columns that stand for the categorical column `name`."""
    return [f"{name}#{index}" for index in range(CODE_LENGTH)]


def split_columns(columns: Iterable[str]) -> tuple[list[str], list[str]]:
    """Return the numeric ones of `columns`, and the categorical columns that the others encode."""
    names = dict.fromkeys(columns)
    prefixes = dict.fromkeys(
        match[1] for name in names if "#" in name and (match := _CODE_NAME_PATTERN.fullmatch(name))
    )
    categorical_names = [name for name in prefixes if names.keys() >= set(get_code_names(name))]
    code_names = {code_name for name in categorical_names for code_name in get_code_names(name)}
    return [name for name in names if name not in code_names], categorical_names


def normalise_category(cell: str) -> str:
    """Return `cell` without what differs between exports: case, spacing, a final `.` or `.0`."""
    text = " ".join(unicodedata.normalize("NFKC", cell).casefold().split())
    return re.sub(r"^(\d+)[.,]0+$", r"\1", text).removesuffix(".")


@lru_cache(maxsize=1024)
def encode_category(cell: str) -> tuple[float, ...]:
    """Return `CODE_LENGTH` values, which are 1 at three indices that a hash selects and else 0."""
    digest = sha256(normalise_category(cell).encode()).digest()
    indices = list(dict.fromkeys(byte % CODE_LENGTH for byte in digest))[:_ACTIVE_COUNT]
    return tuple(float(index in indices) for index in range(CODE_LENGTH))
