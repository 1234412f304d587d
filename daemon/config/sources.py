"""The `[sources.NAME]` and `[events]` tables, and what a source's URL means."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, TypeAlias
from urllib.parse import quote, unquote, urlsplit

from pydantic import AfterValidator, Field

from opl.protocol.base_models import SettingsTable
from opl.protocol.schema import Label, SourceKind

SourceDriver: TypeAlias = Literal["rtsp", "http", "v4l2", "picamera", "alsa", "mqtt", "path"]

MAX_SOURCES = 16
PASSWORD_PLACEHOLDER = "***"

_MAX_URL_LENGTH = 2000
_DRIVER_PATTERNS: dict[SourceDriver, str] = {
    "rtsp": r"rtsps?://.+",
    "http": r"https?://.+",
    "mqtt": r"mqtts?://[^/]+/.+",
    "v4l2": r"/dev/(video[0-9]+|v4l/.+)",
    "picamera": r"picamera(:[0-9])?",
    "alsa": r"alsa:.+",
    "path": r"/.*",
}
# A password is often typed without escapes, so it extends to the last @. `HOST:PORT/` is none.
_USER_PATTERN = re.compile(r"(\w+://)(?![^/@:]*:[0-9]+/)([^/:]*):(.*)@(?=[^@]*\Z)")
# Some cameras take the password as a parameter, in the query or in the path.
_PARAMETER_PATTERN = re.compile(
    r"(?i)([?&;/_][a-z_-]*(?:pass(?:word|wd)?|pwd|token|key|secret|auth)=)([^&]+?)"
    r"(?=&|_channel=|\Z)"
)


def get_source_driver(url: str) -> SourceDriver:
    """Return what reads `url`, or raise `ValueError`. The message has no part of a password."""
    for driver, pattern in _DRIVER_PATTERNS.items():
        if re.fullmatch(pattern, url):
            return driver
    raise ValueError(
        "a source's URL must be rtsp://HOST/PATH, http://HOST/PATH, /dev/videoN, picamera, "
        "alsa:DEVICE, mqtt://HOST/TOPIC, or the absolute path of a directory or file"
    )


def extract_passwords(url: str) -> tuple[str, list[str]]:
    """Return `url` with a placeholder for each password, and those passwords, URL-encoded."""
    passwords: list[str] = []
    if not re.match(r"\w+://", url):
        return url, passwords
    if match := _USER_PATTERN.match(url):
        passwords.append(quote(unquote(match[3]), safe="*"))
        user = quote(unquote(match[2]), safe="")
        url = f"{match[1]}{user}:{PASSWORD_PLACEHOLDER}@{url[match.end() :]}"
    passwords += [password for _, password in _PARAMETER_PATTERN.findall(url)]
    return _PARAMETER_PATTERN.sub(rf"\1{PASSWORD_PLACEHOLDER}", url), passwords


def insert_passwords(url: str, passwords: Iterable[str]) -> str:
    """Return `url` with its placeholders replaced by `passwords`, in order."""
    remaining_passwords = iter(passwords)
    return re.sub(re.escape(PASSWORD_PLACEHOLDER), lambda _: next(remaining_passwords, ""), url)


def _validate_url(url: str) -> str:
    if len(url) > _MAX_URL_LENGTH or not url.isprintable():
        raise ValueError(f"a source's URL must be at most {_MAX_URL_LENGTH} printable characters")
    driver = get_source_driver(url)
    if set(extract_passwords(url)[1]) - {PASSWORD_PLACEHOLDER}:
        raise ValueError(
            "the URL holds a password; add the source with `opl-cli source add`, "
            "which stores the password apart"
        )
    if driver in ("rtsp", "http", "mqtt"):
        try:
            parts = urlsplit(url)
            is_valid = bool(parts.hostname) and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            raise ValueError("the URL must have a host, and its port must be 1 to 65535")
    return url


def _validate_name(name: str) -> str:
    if not re.fullmatch("[a-z0-9][a-z0-9_-]{0,31}", name):
        raise ValueError(
            f"a source's name must be 1 to 32 of the characters a-z, 0-9, - and _, got {name!r:.40}"
        )
    return name


SourceName = Annotated[str, AfterValidator(_validate_name)]


class SourceSettings(SettingsTable):
    """One `[sources.NAME]` table."""

    url: Annotated[str, AfterValidator(_validate_url)] = Field(
        description="What to read. `opl-cli source add` writes it, with *** for a password."
    )
    kind: SourceKind | None = Field(
        default=None,
        description="`image`, `audio` or `series`. By default that of the URL, "
        "so `audio` selects a camera's microphone.",
    )
    rate: float | None = Field(
        default=None,
        ge=0.001,
        le=60,
        description="The most frames to examine a second. By default 5, or 1 for a snapshot URL.",
    )
    sensitivity: float = Field(
        default=1.0,
        ge=0.1,
        le=10,
        description="Above 1, fainter motion and quieter sounds reach the model.",
    )
    certificate: Path | None = Field(
        default=None,
        description="The authority that signed the server's certificate, as PEM. "
        "By default, the public authorities.",
    )

    @property
    def driver(self) -> SourceDriver:
        return get_source_driver(self.url)


class EventSettings(SettingsTable):
    """The `[events]` table."""

    background: tuple[Label, ...] = Field(
        default=(
            *("empty", "normal", "background", "none", "nothing", "blank", "other"),
            *("silence", "quiet", "noise", "idle", "good", "ok", "healthy"),
        ),
        description="Labels that mean that nothing is happening, and so give no event.",
    )
    history: int = Field(default=10_000, ge=10, le=1_000_000, description="Events kept.")
    snapshots_mb: int = Field(
        default=64,
        ge=0,
        le=100_000,
        description="Disk space for snapshots, in MiB. 0 stores none.",
    )


@dataclass(frozen=True)
class SourceRequirements:
    """What a sandboxed service needs in order to read its sources."""

    devices: tuple[str, ...] = ()  # classes: "alsa", "picamera" and "v4l2"
    extras: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()  # of files and directories that are read


def list_source_requirements(sources: Iterable[SourceSettings]) -> SourceRequirements:
    """Return the union of what `sources` need. Each tuple is sorted."""
    devices, extras, paths = (set[str]() for _ in range(3))
    for source in sources:
        driver = source.driver
        if source.certificate:
            paths.add(str(source.certificate))
        if driver == "path":
            paths.add(source.url)
        elif driver in ("alsa", "picamera", "v4l2"):
            devices.add(driver)
        if driver != "mqtt" and not (driver == "path" and Path(source.url).is_dir()):
            extras.add("media")
    return SourceRequirements(*(tuple(sorted(values)) for values in (devices, extras, paths)))
