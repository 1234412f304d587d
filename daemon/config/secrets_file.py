"""The passwords that a node presents to other systems, in one file that only its owner can read."""

import json
import os
from contextlib import suppress

from opl.daemon.config.node_directory import NodeDirectory
from opl.protocol.errors import StorageError
from opl.trainers.core.atomic_io import OWNER_ONLY_MODE, lock_file, write_atomically


def read_secret(directory: NodeDirectory, key: str) -> str:
    """Return the secret called `key`, or "" if there is none."""
    return _read_secrets(directory).get(key, "")


def write_secret(directory: NodeDirectory, key: str, value: str | None) -> None:
    """Store the secret called `key`, or remove it if `value` is None or empty."""
    with lock_file(directory.settings_path):
        stored_secrets = _read_secrets(directory)
        if stored_secrets.get(key, "") == (value or ""):
            return
        if os.geteuid() not in (0, directory.path.stat().st_uid):  # the daemon could not read it
            raise StorageError(f"only the owner of {directory.path} may store a password; use sudo")
        secrets = {name: text for name, text in (stored_secrets | {key: value}).items() if text}
        write_atomically(directory.secrets_path, json.dumps(secrets).encode(), mode=OWNER_ONLY_MODE)


def _read_secrets(directory: NodeDirectory) -> dict[str, str]:
    path = directory.secrets_path
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return {}
    except PermissionError:
        raise StorageError(f"only the owner of {path} may use it; use sudo") from None
    with suppress(ValueError):
        secrets = json.loads(content)
        if isinstance(secrets, dict) and all(isinstance(text, str) for text in secrets.values()):
            return secrets
    raise StorageError(f"{path} is not a JSON object of strings; delete it, and enter them again")
