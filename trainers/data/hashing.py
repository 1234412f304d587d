"""Hashes that fit the signed 64-bit integers of SQLite and numpy."""

from hashlib import blake2b
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opl.trainers.core.model import Array


def hash_to_int64(content: bytes) -> int:
    return int.from_bytes(blake2b(content, digest_size=8).digest(), "little", signed=True)


def sum_keys(keys: "Array") -> int:
    """Return the sum of int64 `keys` modulo 2**64: a hash that can be updated key by key."""
    return int(keys.astype("u8").sum())
