"""The layout of a backup, which is a gzipped tar file, and the choice of the files in it.

    backup.json    a `BackupHeader`
    data/NAME      the files of `data.path`, or `data` if that is one file
    node/NAME      the node's directory
    deleted.json   the names of earlier members that were moved or deleted during the backup

A later member replaces an earlier one of the same name. gzip's CRC covers all of them.
"""

from fnmatch import fnmatchcase
from pathlib import Path

from opl.protocol.base_models import FrozenModel
from opl.protocol.messages import NodeId

BACKUP_FORMAT = 1
HEADER_MEMBER = "backup.json"
DELETED_MEMBER = "deleted.json"
DATA_MEMBER = "data"
NODE_MEMBER = "node"

# Below the node's directory: the copies of other files that its settings name.
NAMED_FILES_DIRECTORY = "files"
# Top-level entries that belong to the machine or to a restore, and that a restore leaves in place.
# The review queue and the events' snapshots never leave the board.
LOCAL_PATTERNS = (".*", "control.sock", "restore.*", "before-restore-*", "queue", "events.db*")
_EXCLUDED_PATTERNS = (
    *LOCAL_PATTERNS,
    "*/.*",  # interrupted writes
    "*-journal",
    "*-wal",
    "*-shm",
    "*.before",
    "*.damaged*",
    "*.part",
    "opl.db.*",
    "blobs",  # those that the database refers to are added by digest
    # Caches. The index and the source's identity describe the files of one file system.
    "index/index.db",
    "index/source.json",
    "index/decoded.db",
    "index/unpacked",
    "index/converting",
    "index/features",
)


class BackupHeader(FrozenModel):
    """Where a backup's files came from. Paths are absolute."""

    format: int
    version: str  # of opl
    id: NodeId
    name: str
    node_path: Path
    data_path: Path | None
    named_files: dict[str, Path]  # by setting; `node/files/SETTING/` has a copy of each


def matches_any(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def locate_data(node_path: Path, data_path: Path | None) -> Path | None:
    """Return `data_path`, starting with `node_path` if it is in that directory.

    The two may reach the directory through different symbolic links, or through `..`.
    """
    if data_path is None:
        return None
    for parent in data_path.parents:
        if parent.resolve() == node_path.resolve():
            return node_path / data_path.relative_to(parent)
    return data_path


def list_node_files(node_path: Path, data_path: Path | None, parent_name: str = "") -> list[str]:
    """Return the relative names of the node's durable files, without its blobs and its data."""
    names = []
    try:
        children = sorted((node_path / parent_name).iterdir())
    except FileNotFoundError:
        return []
    for path in children:
        name = str(path.relative_to(node_path))
        if matches_any(name, _EXCLUDED_PATTERNS) or path == data_path:
            continue
        if path.is_file():
            names.append(name)
        elif path.is_dir():
            names += list_node_files(node_path, data_path, name)
    return names
