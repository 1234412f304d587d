"""The meaning of names in a data directory: ignored files, file formats and labels."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from opl.protocol.errors import InvalidInputError
from opl.protocol.schema import normalise_label

JSON_SUFFIXES = (".json", ".labels")  # Edge Impulse's manifest is `info.labels`
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
# The module in `formats` that reads each suffix, for files of one sample and of many samples.
SAMPLE_FORMATS = {
    **dict.fromkeys((".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp"), "image"),
    **dict.fromkeys((".gif", ".tif", ".tiff", ".avif", ".heic", ".heif"), "image"),
    **dict.fromkeys((".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus"), "audio"),
    **dict.fromkeys((".aif", ".aiff", ".aifc", ".m4a"), "audio"),
    ".txt": "text",
    ".npy": "npy",
}
COLLECTION_FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".dat", ".data", ".jsonl", ".ndjson"), "table"),
    **dict.fromkeys((*JSON_SUFFIXES, *WORKBOOK_SUFFIXES), "table"),
    ".npz": "npz",
}
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mts", ".ts", ".mpg", ".h264")
# What to do with a file of a common type that is not read.
_CONVERSION_ADVICE = {
    **dict.fromkeys(
        (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"),
        "unpack the archive, with each label's samples in a directory named after the label",
    ),
    **dict.fromkeys((".xls", ".xlsb", ".ods", ".numbers"), "save it as .xlsx or .csv"),
    **dict.fromkeys((".parquet", ".arrow", ".feather", ".mat", ".arff"), "convert it to .csv"),
    ".cbor": "export the recordings as JSON or CSV",
}

_ADDED_SAMPLE_PATTERN = re.compile(r"\d{10,20}-[0-9a-f]{8}\.\w+")
_DOCUMENTATION_PATTERN = re.compile(
    r"(readme|licen[cs]e|citation|changelog)(\.[a-z.]+)?|.*\.(md|rst|pdf|ya?ml|names|cache|pbtxt)"
    r"|_?(labels?|class(es)?|label_?map|class_?names|categories)\.txt"
    r"|(sample|gender)_?submission.*|submission\.csv|dataset[_-](infos?|metadata)\.json"
)
_IGNORED_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "lost+found", "$recycle.bin"}
_IGNORED_PREFIXES = (".", "~$")
_IGNORED_SUFFIXES = ("~", ".tmp", ".part", ".partial", ".crdownload", ".swp")


def is_ignored_name(name: str) -> bool:
    """Return whether `name` belongs to an operating system, an editor or a partial download."""
    name = name.lower()
    return (
        name.startswith(_IGNORED_PREFIXES)
        or name.endswith(_IGNORED_SUFFIXES)
        or name in _IGNORED_NAMES
    )


def is_added_sample_name(file_name: str) -> bool:
    """Return whether `writer.add_sample` chose `file_name`."""
    return bool(_ADDED_SAMPLE_PATTERN.fullmatch(file_name))


def is_documentation_name(file_name: str) -> bool:
    """Return whether `file_name`, outside a label's directory, only describes the data."""
    return bool(_DOCUMENTATION_PATTERN.fullmatch(file_name.lower()))


def get_suffix(name: str) -> str:
    """Return the lower-case suffix of the path `name`, with its dot, or an empty string."""
    _, dot, suffix = name.rpartition("/")[2].rpartition(".")
    return f".{suffix.lower()}" if dot else ""


def is_data_suffix(suffix: str) -> bool:
    return suffix in SAMPLE_FORMATS or suffix in COLLECTION_FORMATS


def normalise_suffix(suffix: str) -> str:
    """Return `suffix` in lower case, with a leading dot."""
    return "." + suffix.lower().removeprefix(".")


def get_sample_format(suffix: str) -> str:
    """Return the format name of a file that holds one sample."""
    format_name = SAMPLE_FORMATS.get(normalise_suffix(suffix))
    if format_name is None:
        if advice := _CONVERSION_ADVICE.get(normalise_suffix(suffix)):
            raise InvalidInputError(f"file type {suffix!r} is not supported; {advice}")
        raise InvalidInputError(
            f"file type {suffix[:20]!r} is not supported; expected {', '.join(SAMPLE_FORMATS)}"
            f" for one sample, or {', '.join(COLLECTION_FORMATS)} for many"
        )
    return format_name


def validate_label(text: str) -> str:
    """Return the normalised form of the label `text`, or raise `InvalidInputError`."""
    try:
        label = normalise_label(text)
        if re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", label):
            raise ValueError("control characters and bytes that are not UTF-8 are not allowed")
    except ValueError as error:
        raise InvalidInputError(f"{text[:40]!r} cannot be a label: {error}") from error
    return label


def encode_label_directory(label: str) -> str:
    """Return a directory name that decodes to `label`, is not ignored and cannot act as a path."""
    pattern = r"[%/\\]"
    if is_ignored_name(label):
        # An ignored name is recognised by its first or last character, which is then ASCII.
        pattern += r"|^[ -~]|[.-~]$"
    return re.sub(pattern, lambda match: f"%{ord(match[0]):02X}", label)


def decode_label_directory(name: str) -> str:
    """Return the label of the directory `name`, which may be percent-encoded."""
    return validate_label(unquote(name))


def format_path(path: str | Path) -> str:
    """Return `path` as text that JSON can hold, replacing bytes that are not UTF-8."""
    return os.fsencode(path).decode(errors="replace")
