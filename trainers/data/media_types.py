"""Recognising a file's format by its first bytes, and the formats that need the `media` extra."""

import re
from importlib.util import find_spec

from opl.protocol.errors import InvalidInputError

_MP4_PATTERN = rb"....ftyp"  # AVIF, HEIC and M4A share this container
# An AVIF file may also have the major brand mif1, and then lists avif among its other brands.
HEIC_PATTERN = re.compile(_MP4_PATTERN + rb"(he[iv][cxms]|m[is]f1(?!.{0,32}avi[fs]))", re.DOTALL)
M4A_PATTERN = re.compile(_MP4_PATTERN + rb"(M4[AB] |mp4|iso|3g[p2]|dash|qt  )", re.DOTALL)
_MAGIC_PATTERNS = {
    "image": rb"\xff\xd8\xff|\x89PNG|RIFF|BM|GIF8|II[*+]\0|MM\0[*+]|....ftyp(avi|he[iv]|m[is]f1)",
    "audio": rb"RIFF|RF64|fLaC|ID3|\xff[\xe2-\xff]|OggS|FORM|" + M4A_PATTERN.pattern,
    "npy": rb"\x93NUMPY",
    "text": rb"",
}
_EXTRA_FORMATS = (("HEIC", HEIC_PATTERN, "pillow_heif"), ("M4A", M4A_PATTERN, "av"))


class MissingResourceError(InvalidInputError):
    """A file may be valid, but this machine lacks the library or the memory to decode it."""


def has_magic_bytes(content: bytes, format_name: str) -> bool:
    """Return whether `content` starts like a file of the sample format `format_name`."""
    return re.match(_MAGIC_PATTERNS[format_name], content, re.DOTALL) is not None


def validate_decoder_installed(content: bytes) -> None:
    """Raise `MissingResourceError` if `content` needs the `media` extra, and that is missing."""
    for format_name, pattern, module_name in _EXTRA_FORMATS:
        if pattern.match(content) and find_spec(module_name) is None:
            raise MissingResourceError(
                f"{format_name} files need the extra opl[media]: run"
                " `sudo deploy/install.sh --media`, or `pip install '.[media]'` in opl's checkout"
            )
