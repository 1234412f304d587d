"""Model manifests. A model is stored and sent as shards, each named by its SHA-256 digest."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Annotated, Literal

from pydantic import Field, model_validator

from opl.protocol.base_models import FrozenModel
from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import MAX_GRAPH_BYTES, MAX_MODEL_BYTES, MEBIBYTE, SHARD_BYTES

Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
ModelPartName = Literal["architecture", "graph", "tokenizer", "weights", "head"]

_MAX_BYTES_BY_PART: dict[ModelPartName, int] = {
    "architecture": MEBIBYTE,
    "graph": MAX_GRAPH_BYTES,
    "tokenizer": 32 * MEBIBYTE,
    "weights": MAX_MODEL_BYTES,
    "head": MAX_MODEL_BYTES,
}


def compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class ShardedPart(FrozenModel):
    """One part of a model, of `size` bytes. Every shard but the last has SHARD_BYTES."""

    size: int = Field(ge=0)
    shards: tuple[Digest, ...]

    @model_validator(mode="after")
    def _validate_shard_count(self) -> "ShardedPart":
        expected_count = (self.size + SHARD_BYTES - 1) // SHARD_BYTES
        if len(self.shards) != expected_count:
            raise ValueError(
                f"a part of {self.size} bytes must have {expected_count} shards, "
                f"got {len(self.shards)}"
            )
        return self

    @classmethod
    def from_content(cls, content: bytes, store_shard: Callable[[bytes], str]) -> "ShardedPart":
        """Split `content`. `store_shard` receives each shard, and returns its digest."""
        offsets = range(0, len(content), SHARD_BYTES)
        shards = tuple(store_shard(content[offset : offset + SHARD_BYTES]) for offset in offsets)
        return cls(size=len(content), shards=shards)


class ModelManifest(FrozenModel):
    """The sizes and shard digests of all parts of a model."""

    parts: dict[ModelPartName, ShardedPart]

    @model_validator(mode="after")
    def _validate_part_sizes(self) -> "ModelManifest":
        for part, max_bytes in _MAX_BYTES_BY_PART.items():
            if part not in self.parts:
                raise ValueError(f"the model has no {part}")
            size_bytes = self.parts[part].size
            if size_bytes > max_bytes:
                raise ValueError(
                    f"the model's {part} is over {max_bytes // MEBIBYTE} MiB: {size_bytes} bytes"
                )
        if self.size_bytes > MAX_MODEL_BYTES:
            raise ValueError(
                f"the model is over {MAX_MODEL_BYTES // MEBIBYTE} MiB: {self.size_bytes} bytes"
            )
        return self

    @classmethod
    def from_parts(
        cls, parts: Mapping[ModelPartName, bytes], store_shard: Callable[[bytes], str]
    ) -> "ModelManifest":
        return cls(
            parts={
                part: ShardedPart.from_content(content, store_shard)
                for part, content in parts.items()
            }
        )

    def assemble_part(self, part: ModelPartName, read_shard: Callable[[str], bytes]) -> bytes:
        """Return the content of `part`. `read_shard` returns the shard that has a given digest."""
        content = b"".join(map(read_shard, self.parts[part].shards))
        expected_bytes = self.parts[part].size
        if len(content) != expected_bytes:
            raise InvalidInputError(
                f"the model's {part} has {len(content)} bytes, "
                f"but its manifest states {expected_bytes}"
            )
        return content

    @property
    def size_bytes(self) -> int:
        return sum(part.size for part in self.parts.values())

    @property
    def digests(self) -> list[str]:
        """The digests of all shards, in order and without duplicates."""
        return list(dict.fromkeys(digest for part in self.parts.values() for digest in part.shards))
