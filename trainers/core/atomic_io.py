"""Atomic file writes: after a crash or power failure, a file has its old or its new content."""

import errno
import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

OWNER_ONLY_MODE = 0o600  # for files that hold a secret
_TEMPORARY_FILE_PREFIX = ".opl-"


def write_atomically(
    path: Path,
    content: bytes,
    *,
    mode: int = 0o666,
    ignore_umask: bool = False,
    sync: bool = True,
    temporary_directory: Path | None = None,
) -> None:
    """Write `content` to a temporary file, then rename that file to `path`.

    The temporary file is created in `temporary_directory`, by default the parent of `path`.
    Without `sync`, a process crash is still safe, but a power failure may corrupt the file.
    """
    directory = temporary_directory or path.parent
    temporary_path = directory / f"{_TEMPORARY_FILE_PREFIX}{secrets.token_hex(8)}"
    try:
        if path.exists() and not (path.is_file() or path.is_dir()):  # root could replace /dev/null
            raise OSError(errno.EINVAL, "Not a regular file")
        with open(
            temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)
        ) as file:
            file.write(content)
            if ignore_umask:
                os.fchmod(file.fileno(), mode)
            if os.geteuid() == 0:  # after `sudo opl-cli`, the node's user must still have access
                reference_stat = (path if path.exists() else path.parent).stat()
                with suppress(OSError):
                    os.fchown(file.fileno(), reference_stat.st_uid, reference_stat.st_gid)
        if sync:
            fsync_path(temporary_path)
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()
    if sync:
        fsync_path(path.parent)


@contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on the file that is at `path`, which the holder may replace.

    The daemon holds the lock on its directory, and a lock file made by root could exclude the
    service's user, so the file itself is locked. That needs only read permission.
    """
    while True:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            # The previous holder may have replaced the file, leaving this lock on a stale inode.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                yield
                return


def remove_temporary_files(directory: Path) -> None:
    """Delete the temporary files that interrupted writes left in `directory`."""
    with suppress(OSError):
        for temporary_path in directory.glob(f"{_TEMPORARY_FILE_PREFIX}*"):
            temporary_path.unlink()


def fsync_path(path: Path) -> None:
    """Flush a file's content, or a directory's entries, to the storage device."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
