"""Checking that a table has only been appended to, so that its scan can resume where it ended.

Reading a whole log for each new row would cost more the longer it is. An append therefore checks
the first and the last block and a few others in rotation, and a later scan checks the rest.
"""

import os
import zlib
from pathlib import Path

from opl.protocol.base_models import FrozenModel

_BLOCK_BYTES = 256 * 1024
_ROTATING_BLOCKS = 6


class LogChecksums(FrozenModel):
    """The CRC-32 of each block of a file's first `size_bytes`."""

    inode: int = 0
    size_bytes: int = 0
    checksums: tuple[int, ...] = ()
    next_block: int = 0  # of the rotation
    is_verified: bool = True  # all blocks were read since the file last changed


def update_checksums(path: Path, old: LogChecksums, verify_all: bool) -> LogChecksums | None:
    """Return the checksums of `path`, or None if it does not start with the content of `old`."""
    with path.open("rb", buffering=0) as file:
        file_stat = os.fstat(file.fileno())

        def compute_checksum(block: int, size_bytes: int) -> int:
            start = block * _BLOCK_BYTES
            return zlib.crc32(os.pread(file.fileno(), min(size_bytes - start, _BLOCK_BYTES), start))

        block_count = len(old.checksums)
        blocks = set(range(block_count))
        is_append = file_stat.st_ino == old.inode and file_stat.st_size > old.size_bytes
        if is_append and block_count and not verify_all:
            rotation = range(old.next_block, old.next_block + _ROTATING_BLOCKS)
            # The last block may be too short to show that the rows have moved.
            blocks = {block % block_count for block in (0, -2, -1, *rotation)}
        if any(compute_checksum(block, old.size_bytes) != old.checksums[block] for block in blocks):
            return None
        whole_count = old.size_bytes // _BLOCK_BYTES
        new_blocks = range(whole_count, -(-file_stat.st_size // _BLOCK_BYTES))
        new_checksums = [compute_checksum(block, file_stat.st_size) for block in new_blocks]
    return LogChecksums(
        inode=file_stat.st_ino,
        size_bytes=file_stat.st_size,
        checksums=(*old.checksums[:whole_count], *new_checksums),
        next_block=(old.next_block + _ROTATING_BLOCKS) % max(block_count, 1),
        is_verified=len(blocks) == block_count,
    )
