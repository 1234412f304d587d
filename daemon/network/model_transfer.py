"""Transfer of a model as shards, in either direction. Shards that the receiver has are skipped.

Every failure, a local storage error included, is raised as a `SessionClosedError`.
"""

import asyncio
import shutil
from collections.abc import Awaitable, Callable, Sequence

from opl.daemon.network.channel import PeerChannel
from opl.daemon.storage.blob_store import BlobPin, BlobStore
from opl.protocol import limits
from opl.protocol.errors import DISK_RETRY_SECONDS, SessionClosedError, translate_to_session_errors
from opl.protocol.messages import ManifestMessage, ShardMessage, ShardRequest
from opl.protocol.shards import ModelManifest, compute_digest

_RESERVED_DISK_BYTES = 64 * limits.MEBIBYTE  # for the node's own training, and for the system
_SHARD_TIMEOUT_SECONDS = (
    limits.SESSION_READ_TIMEOUT_SECONDS + limits.SHARD_BYTES / limits.MIN_BYTES_PER_SECOND
)
# Pieces grow with the bytes sent, so an interruption loses at most an eighth of them on any link.
_MIN_PIECE_BYTES = 8192
_PIECE_SIZE_DIVISOR = 8


async def send_model(channel: PeerChannel, blob_store: BlobStore, manifest: ModelManifest) -> None:
    """Send `manifest`, and then the shards that the peer requests until it requests none."""
    await channel.send_message(ManifestMessage(manifest=manifest))
    sent_bytes = 0
    while True:
        request, _ = await channel.expect_message(ShardRequest, limits.MAX_IDLE_SECONDS)
        if not request.digests:
            return
        for digest in dict.fromkeys(request.digests):
            with translate_to_session_errors():
                content = await asyncio.to_thread(blob_store.read_blob, digest)
            offset = request.held.get(digest, 0)
            has_more = True
            while has_more:
                piece_bytes = max(_MIN_PIECE_BYTES, sent_bytes // _PIECE_SIZE_DIVISOR)
                piece = content[offset : offset + piece_bytes]
                offset += piece_bytes
                has_more = offset < len(content)
                await channel.send_message(ShardMessage(digest=digest, more=has_more), piece)
                sent_bytes += len(piece)


async def fetch_model(
    channel: PeerChannel,
    blob_store: BlobStore,
    manifest: ModelManifest,
    on_progress: Callable[[float], None],
    rebuild_locally: Callable[[ModelManifest], Awaitable[None]] | None = None,
) -> tuple[str, BlobPin]:
    """Store the model of `manifest`, and return its ID and the pin that holds its blobs.

    For an architecture that is not stored yet, `rebuild_locally` is called as soon as that has
    arrived. Any shards that it writes are not fetched.
    """
    pin = blob_store.create_pin(manifest.digests)
    with translate_to_session_errors():
        missing_digests = await asyncio.to_thread(blob_store.find_missing, manifest.digests)
        await asyncio.to_thread(check_disk_space, blob_store, len(missing_digests))
        architecture_digests = [
            digest for digest in missing_digests if digest in manifest.parts["architecture"].shards
        ]
        if rebuild_locally and architecture_digests:
            await _fetch_shards(channel, blob_store, pin, architecture_digests, on_progress)
            await rebuild_locally(manifest)
            missing_digests = await asyncio.to_thread(blob_store.find_missing, missing_digests)
        await _fetch_shards(channel, blob_store, pin, missing_digests, on_progress)
        model_id = await asyncio.to_thread(blob_store.write_manifest, manifest, pin)
    await channel.send_message(ShardRequest(digests=()))
    return model_id, pin


def check_disk_space(blob_store: BlobStore, shard_count: int) -> None:
    """Refuse a transfer of `shard_count` shards that would use the disk's reserve. Blocks."""
    required_bytes = shard_count * limits.SHARD_BYTES + _RESERVED_DISK_BYTES
    if shard_count and shutil.disk_usage(blob_store.directory).free < required_bytes:
        raise SessionClosedError(
            "disk",
            "the disk is too full for the model, "
            f"which needs {required_bytes / limits.MEBIBYTE:.0f} MiB of free space",
            DISK_RETRY_SECONDS,
        )


async def _fetch_shards(
    channel: PeerChannel,
    blob_store: BlobStore,
    pin: BlobPin,
    digests: Sequence[str],
    on_progress: Callable[[float], None],
) -> None:
    """Fetch and store `digests`, and request again any shard that does not match its digest.

    An incomplete shard is saved too, so that an interrupted transfer resumes within it.
    """
    while digests:
        partial_shards = await asyncio.to_thread(blob_store.pop_partial_shards, digests)
        damaged_digests = []
        completed_count = 0
        try:
            held_bytes = {digest: len(content) for digest, content in partial_shards.items()}
            await channel.send_message(ShardRequest(digests=tuple(digests), held=held_bytes))
            while completed_count < len(digests):
                shard, piece = await channel.expect_message(ShardMessage, _SHARD_TIMEOUT_SECONDS)
                partial_shards.setdefault(shard.digest, bytearray()).extend(piece)
                if shard.more:
                    continue
                content = bytes(partial_shards.pop(shard.digest))
                if compute_digest(content) == shard.digest:
                    await asyncio.to_thread(blob_store.write_blob, content, pin)
                else:
                    damaged_digests.append(shard.digest)
                on_progress(completed_count / len(digests))
                completed_count += 1
        finally:
            if partial_shards:
                await asyncio.to_thread(blob_store.save_partial_shards, partial_shards)
        digests = damaged_digests
