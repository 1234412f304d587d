"""The `SampleFormat` of text files."""

from opl.protocol.errors import InvalidInputError
from opl.protocol.schema import DataSchema
from opl.trainers.core.model import Array
from opl.trainers.data.encoding import create_encoding_error, detect_encoding
from opl.trainers.data.hashing import hash_to_int64
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.limits import MAX_TEXT_BYTES
from opl.trainers.data.transforms import (
    DecodeTarget,
    normalise_text,
    tokenize_text,
)

TEXT_SCHEMA = DataSchema(kind="text", shape=())


def inspect_sample(content: bytes, options: DataOptions) -> tuple[DataSchema, int | None]:
    return TEXT_SCHEMA, compute_text_fingerprint(_decode_text(content))


def decode_sample(content: bytes, target: DecodeTarget) -> Array:
    target.validate_kind("text")
    return tokenize_text(_decode_text(content), target)


def compute_text_fingerprint(text: str) -> int:
    """Return a hash that is equal for texts that differ only in case and whitespace."""
    return hash_to_int64(normalise_text(text).casefold().replace(" ", "").encode())


def _decode_text(content: bytes) -> str:
    if len(content) > MAX_TEXT_BYTES:
        raise InvalidInputError(
            f"text size must be at most {MAX_TEXT_BYTES} bytes, got {len(content)}"
        )
    try:
        text = content.decode(detect_encoding(content)).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise create_encoding_error("content") from error
    if "\0" in text:
        raise create_encoding_error("content")
    if not text.strip():
        raise InvalidInputError("text is empty or only whitespace")
    return text
