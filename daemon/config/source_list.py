"""Adding and removing a node's sources, with their passwords kept out of its settings."""

import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.secrets_file import read_secret, write_secret
from opl.daemon.config.server_access import create_client_context
from opl.daemon.config.settings import Settings
from opl.daemon.config.settings_file import build_settings, modify_settings_file
from opl.daemon.config.sources import (
    PASSWORD_PLACEHOLDER,
    SourceSettings,
    extract_passwords,
    insert_passwords,
)
from opl.protocol.errors import InvalidInputError
from opl.protocol.text import format_list

_USER_WITHOUT_PASSWORD_PATTERN = re.compile(r"\A(\w+://[^/:@]+)@(?=[^/@]*(?:/|\Z))")


def needs_password(url: str) -> bool:
    """Return whether `url` has a user without a password, or a placeholder for one."""
    return PASSWORD_PLACEHOLDER in _normalise_url(url)


def add_source(
    directory: NodeDirectory, name: str, url: str, password: str = "", **options: Any
) -> SourceSettings:
    """Add a source to the node, or replace the one called `name`. See `build_source`."""
    source, secret = build_source(name, url, password, **options)
    store_source(directory, name, source, secret)
    return source


def build_source(
    name: str, url: str, password: str = "", **options: Any
) -> tuple[SourceSettings, str]:
    """Return the validated settings of a source, and the secret that completes their URL.

    `url` may hold passwords. `password` is for one that has a user or a placeholder instead.
    `options` are other fields of `SourceSettings`.
    """
    url = _normalise_url(url)
    if needs_password(url) != bool(password):
        raise InvalidInputError(
            "a password needs a user in the URL, as in rtsp://USER@HOST/PATH, or *** in its place"
            if password
            else "the URL has a user or ***, but no password was given"
        )
    public_url, passwords = extract_passwords(url)
    if password:
        typed_password = quote(password, safe="", errors="surrogateescape")
        passwords = [text.replace(PASSWORD_PLACEHOLDER, typed_password) for text in passwords]
        passwords += [typed_password] * (public_url.count(PASSWORD_PLACEHOLDER) - len(passwords))
    table = {key: value for key, value in options.items() if value is not None}
    settings = build_settings({"sources": {name: {"url": public_url, **table}}}, "the new source")
    source = settings.sources[name]
    if source.driver == "path" and not os.path.exists(source.url):  # noqa: PTH110 (never raises)
        raise InvalidInputError(f"{source.url} does not exist, or may not be read")
    if source.certificate:
        create_client_context(source.certificate)
    return source, "\n".join(passwords)


def store_source(directory: NodeDirectory, name: str, source: SourceSettings, secret: str) -> None:
    if secret:
        write_secret(directory, _get_secret_key(name), secret)
    table = source.model_dump(mode="json", exclude_defaults=True)
    _replace_source(directory, name, table, keeps_secret=bool(secret))


def remove_source(directory: NodeDirectory, name: str) -> SourceSettings:
    """Remove the source called `name` and its password, and return it. Its events are kept."""
    removed_source = _replace_source(directory, name, None, keeps_secret=False)
    assert removed_source
    return removed_source


def _replace_source(
    directory: NodeDirectory, name: str, table: dict[str, Any] | None, keeps_secret: bool
) -> SourceSettings | None:
    """Write `table`, or remove the source if that is None. Return the previous source."""
    previous_sources: dict[str, SourceSettings] = {}

    def compute_changes(settings: Settings) -> dict[str, Any]:
        previous_sources.update(settings.sources)
        if table is None and name not in settings.sources:
            known_names = format_list(list(settings.sources))
            raise InvalidInputError(f"there is no source {name!r:.40}; this node has {known_names}")
        is_last = table is None and len(settings.sources) == 1
        return {"sources" if is_last else f"sources.{name}": table}

    modify_settings_file(directory.settings_path, compute_changes)
    previous_source = previous_sources.get(name)
    if previous_source and PASSWORD_PLACEHOLDER in previous_source.url and not keeps_secret:
        write_secret(directory, _get_secret_key(name), None)
    return previous_source


def read_private_url(directory: NodeDirectory, name: str, source: SourceSettings) -> str:
    """Return the URL of `source` with its passwords."""
    if PASSWORD_PLACEHOLDER not in source.url:
        return source.url
    secret = read_secret(directory, _get_secret_key(name))
    if not secret:
        raise InvalidInputError("its password is not stored; add it with `opl-cli source add`")
    return insert_passwords(source.url, secret.split("\n"))


def _get_secret_key(name: str) -> str:
    return f"source.{name}"


def _normalise_url(url: str) -> str:
    """Return `url` with a lower-case scheme and a placeholder after a user, or an absolute path."""
    url = url.strip().removeprefix("file://").removeprefix("v4l2:")
    if match := re.match(r"\w+://", url):
        url = match[0].lower() + url[match.end() :]
        return _USER_WITHOUT_PASSWORD_PATTERN.sub(rf"\1:{PASSWORD_PLACEHOLDER}@", url)
    path = os.path.expanduser(url)  # noqa: PTH111 (never raises)
    # Text that may be a URL without its scheme could hold a password, and must not be quoted.
    is_path = os.path.lexists(path) or not re.search(r"[:@?=]|\A\Z", url)
    is_path = is_path and not re.fullmatch("picamera(:.*)?|alsa:.*", url)
    return str(Path(path).absolute()) if is_path else url
