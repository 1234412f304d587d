"""The character encoding of a text file or a table."""

import io
import re
from pathlib import Path
from typing import IO

from opl.protocol.errors import InvalidInputError

UTF8 = "utf-8"

_ENCODINGS = (UTF8, "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_CHUNK_BYTES = 1 << 13
# Western European text has its accented letters between ASCII ones, unlike Cyrillic, Greek or CJK.
_NON_ASCII_RUN_PATTERN = re.compile(rb"[\x80-\xff]{3,}")
# Windows-1250 has letters where Windows-1252 has superscripts. The unit m³h is exempt.
_INNER_SUPERSCRIPT_PATTERN = re.compile(rb"[A-Za-ln-z][\xb3\xb9][a-z]")


def detect_encoding(content: bytes) -> str:
    """Return the encoding of `content`: UTF-8, UTF-16 or Windows-1252."""
    return _detect_stream_encoding(io.BytesIO(content))


def detect_file_encoding(path: Path) -> str:
    with path.open("rb") as file:
        return _detect_stream_encoding(file)


def _detect_stream_encoding(stream: IO[bytes]) -> str:
    """Judge `stream` where it first is not plain ASCII, which says nothing about its encoding."""
    while chunk := stream.read(_CHUNK_BYTES):
        if not chunk.isascii() or b"\0" in chunk:
            import chardet

            sample = chunk + stream.read(_CHUNK_BYTES)
            result = chardet.detect(sample, include_encodings=_ENCODINGS, no_match_encoding=UTF8)
            encoding = (result["encoding"] or UTF8).lower()
            # Decoding as UTF-8 fails with an error, whereas Windows-1252 accepts almost any bytes.
            return UTF8 if "1252" in encoding and _is_other_code_page(sample) else encoding
    return UTF8


def _is_other_code_page(content: bytes) -> bool:
    run_byte_count = sum(map(len, _NON_ASCII_RUN_PATTERN.findall(content)))
    has_mostly_runs = 2 * run_byte_count > sum(byte >= 0x80 for byte in content)
    return has_mostly_runs or bool(_INNER_SUPERSCRIPT_PATTERN.search(content))


def create_encoding_error(subject: str) -> InvalidInputError:
    return InvalidInputError(
        f"{subject} is not text in UTF-8, UTF-16 or Windows-1252;"
        " save it again with the encoding UTF-8"
    )
