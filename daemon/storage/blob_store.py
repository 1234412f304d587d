"""Files named by the digest of their content: shards, manifests, summaries and checkpoints."""

import os
import threading
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeAlias
from weakref import WeakSet, WeakValueDictionary

from opl.protocol.errors import DamagedDataError, StorageError
from opl.protocol.limits import SHARD_BYTES
from opl.protocol.shards import ModelManifest, ModelPartName, ShardedPart, compute_digest
from opl.trainers.core.atomic_io import fsync_path, write_atomically
from opl.trainers.core.model import Model, Trunk
from opl.trainers.core.serialization import (
    pack_head,
    pack_model,
    unpack_architecture,
    unpack_head,
    unpack_model,
)

_TrunkParts: TypeAlias = tuple[tuple[ModelPartName, ShardedPart], ...]

_PARTIAL_SUFFIX = ".part"  # the start of a shard; collected like any unreferenced blob
_STAT_BLOCK_BYTES = 512


class BlobDamagedError(DamagedDataError):
    """A blob is confirmed to be absent, or its content does not match its digest."""

    def __init__(self, digest: str, cause: str) -> None:
        message = f"blob {digest[:12]} is {cause}"
        super().__init__(message, public_cause=message)


class BlobPin:
    """Protects `digests` from garbage collection for as long as this object is referenced."""

    def __init__(self) -> None:
        self.digests: set[str] = set()


class BlobStore:
    """The blobs in `directory`. Methods block, and may be called from several threads."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.written_bytes = 0  # since the last garbage collection
        self._pins: WeakSet[BlobPin] = WeakSet()
        self._pins_lock = threading.Lock()
        self._loaded_trunks: WeakValueDictionary[_TrunkParts, Trunk] = WeakValueDictionary()
        self._trunks_lock = threading.Lock()

    def create_pin(self, digests: Iterable[str] = ()) -> BlobPin:
        pin = BlobPin()
        pin.digests.update(digests)
        with self._pins_lock:
            self._pins.add(pin)
        return pin

    def read_blob(self, digest: str) -> bytes:
        """Return the verified content.

        Raise `BlobDamagedError` if the blob is absent or corrupt. Any other failure, the absence
        of the whole directory included, is a plain `StorageError`, since the blob may be intact.
        """
        try:
            content = (self.directory / digest).read_bytes()
        except OSError as error:
            if isinstance(error, FileNotFoundError) and self.directory.is_dir():
                raise BlobDamagedError(digest, "missing") from None
            cause = StorageError.from_os_error(error)
            raise StorageError(f"cannot read stored data: {cause}", cause.public_cause) from None
        if compute_digest(content) != digest:
            raise BlobDamagedError(digest, "damaged")
        return content

    def list_digests(self) -> list[str]:
        return [
            path.name for path in self.directory.glob("[!.]*") if path.suffix != _PARTIAL_SUFFIX
        ]

    def find_missing(self, digests: Iterable[str]) -> tuple[str, ...]:
        """Return those of `digests` that cannot be read and verified."""
        return tuple(digest for digest in digests if not self._is_usable(digest))

    def write_blob(self, content: bytes, pin: BlobPin) -> str:
        """Return the digest. The blob survives a crash, and after `fsync_blobs` a power cut."""
        digest = compute_digest(content)
        with self._pins_lock:
            pin.digests.add(digest)
        if not self._is_usable(digest):
            write_atomically(self.directory / digest, content, sync=False)
            self.written_bytes += len(content)
        return digest

    def fsync_blobs(self, pin: BlobPin) -> None:
        for digest in pin.digests:
            fsync_path(self.directory / digest)
        fsync_path(self.directory)

    def save_partial_shards(self, partial_shards: Mapping[str, bytearray]) -> None:
        """Keep what an interrupted transfer received, by digest, so that the next can resume."""
        for digest, content in partial_shards.items():
            with suppress(OSError):
                self.written_bytes += self._get_partial_path(digest).write_bytes(content)

    def pop_partial_shards(self, digests: Iterable[str]) -> dict[str, bytearray]:
        partial_shards = {}
        for digest in digests:
            path = self._get_partial_path(digest)
            with suppress(FileNotFoundError):
                content = path.read_bytes()
                path.unlink()
                if 0 < len(content) < SHARD_BYTES:
                    partial_shards[digest] = bytearray(content)
        return partial_shards

    def write_manifest(self, manifest: ModelManifest, pin: BlobPin) -> str:
        """Return the model's ID, which is the digest of its manifest."""
        return self.write_blob(manifest.model_dump_json().encode(), pin)

    def write_model(self, model: Model, pin: BlobPin) -> str:
        """Return the model's ID."""
        store_shard = partial(self.write_blob, pin=pin)
        if trunk_parts := self._pin_stored_trunk(model.trunk, pin):
            head = ShardedPart.from_content(pack_head(model.head), store_shard)
            manifest = ModelManifest(parts={**trunk_parts, "head": head})
        else:
            manifest = ModelManifest.from_parts(pack_model(model), store_shard)
        return self.write_manifest(manifest, pin)

    def read_manifest(self, model_id: str) -> ModelManifest:
        return ModelManifest.model_validate_json(self.read_blob(model_id))

    def read_model(self, model_id: str) -> Model:
        """Load a model. Models that differ only in their heads share one trunk in memory."""
        manifest = self.read_manifest(model_id)
        trunk_parts = tuple((name, part) for name, part in manifest.parts.items() if name != "head")
        model = unpack_model(manifest, self.read_blob, self._loaded_trunks.get(trunk_parts))
        with self._trunks_lock:
            self._loaded_trunks[trunk_parts] = model.trunk
        return model

    def find_model_damage(self, model_id: str) -> str:
        """Describe the model's first absent or corrupt blob, or return "" if there is none.

        Raise `StorageError` if a blob cannot be read, because that proves neither.
        """
        try:
            for digest in self.read_manifest(model_id).digests:
                self.read_blob(digest)
        except BlobDamagedError as error:
            return str(error)
        return ""

    def build_shareable_manifest(
        self, model_id: str, pin: BlobPin, public_labels: Container[str] | None = None
    ) -> ModelManifest:
        """Return the manifest of the model with its head redacted for peers."""
        manifest = self.read_manifest(model_id)
        width = unpack_architecture(manifest, self.read_blob).width
        head = unpack_head(manifest.assemble_part("head", self.read_blob), width)
        head_content = pack_head(head.redact_for_peers(public_labels))
        head_part = ShardedPart.from_content(head_content, partial(self.write_blob, pin=pin))
        return ModelManifest(parts={**manifest.parts, "head": head_part})

    def collect_garbage(self, referenced_digests: set[str], quota_bytes: int) -> None:
        """Delete unreferenced and unpinned blobs, except the newest `quota_bytes` of them."""
        self.written_bytes = 0
        unreferenced = []
        with os.scandir(self.directory) as entries:
            for entry in entries:
                if entry.name not in referenced_digests and not entry.name.startswith("."):
                    with suppress(FileNotFoundError):
                        stat = entry.stat()
                        unreferenced.append((stat.st_mtime_ns, stat.st_blocks, entry.name))
        total_bytes = 0
        for _, block_count, name in sorted(unreferenced, reverse=True):
            total_bytes += block_count * _STAT_BLOCK_BYTES
            with self._pins_lock:
                if total_bytes > quota_bytes and not any(name in pin.digests for pin in self._pins):
                    (self.directory / name).unlink(missing_ok=True)

    def _pin_stored_trunk(self, trunk: Trunk, pin: BlobPin) -> dict[ModelPartName, ShardedPart]:
        """Return the parts of `trunk` if it was loaded from this store and they are still intact.

        This avoids packing the trunk again, which makes three copies of it.
        """
        with self._trunks_lock:
            parts = next(
                (dict(parts) for parts, loaded in self._loaded_trunks.items() if loaded is trunk),
                {},
            )
        digests = {digest for part in parts.values() for digest in part.shards}
        with self._pins_lock:
            pin.digests |= digests
        return {} if self.find_missing(digests) else parts

    def _get_partial_path(self, digest: str) -> Path:
        return self.directory / f"{digest}{_PARTIAL_SUFFIX}"

    def _is_usable(self, digest: str) -> bool:
        try:
            self.read_blob(digest)
        except StorageError:
            return False
        return True
