"""How nodes describe their data: canonical labels, and the schema of the samples."""

import re
import unicodedata
from typing import Annotated, Literal

from pydantic import AfterValidator, Field
from typing_extensions import TypedDict

from opl.protocol.base_models import FrozenModel
from opl.protocol.limits import MAX_COLUMNS, MAX_LABEL_LENGTH

_INTEGER_PATTERN = re.compile(r"([+-]?[0-9]+)(?:\.0*)?")


def normalise_label(text: str) -> str:
    """Return the canonical spelling of a label, by which nodes match their labels.

    Case, surrounding whitespace and Unicode form are ignored. `7`, `07` and `7.0` are one label.
    """
    label = text.strip()
    # Normalising takes quadratic time in a run of accents, and joins at most four characters.
    if len(label) <= 4 * MAX_LABEL_LENGTH:
        folded = unicodedata.normalize("NFKC", label).casefold()
        label = unicodedata.normalize("NFKC", folded).strip()
    if not 0 < len(label) <= MAX_LABEL_LENGTH:
        raise ValueError(f"a label must have 1 to {MAX_LABEL_LENGTH} characters, got {len(label)}")
    integer_match = _INTEGER_PATTERN.fullmatch(label)
    return str(int(integer_match[1])) if integer_match else label


Label = Annotated[str, AfterValidator(normalise_label)]
DataKind = Literal["image", "audio", "text", "rows", "series"]
SourceKind = Literal["image", "audio", "series"]  # of a live source; a series may give single rows
AudioFrontEnd = Literal["relative", "wideband", "whisper", "kaldi", "decibel", "waveform"]
SampleShape = Annotated[tuple[Annotated[int, Field(ge=1, le=1 << 20)], ...], Field(max_length=3)]
ColumnNames = Annotated[
    tuple[Annotated[str, Field(max_length=256)], ...], Field(max_length=MAX_COLUMNS)
]
ColumnValues = Annotated[tuple[float, ...], Field(max_length=MAX_COLUMNS)]
PixelRange = tuple[float, float]  # the lowest and the highest typical value


def _validate_region(region: "Region") -> "Region":
    left, top, right, bottom = region
    if not (0 <= left < right <= 1 and 0 <= top < bottom <= 1):
        raise ValueError(
            "a region must be [left, top, right, bottom] as fractions from 0 to 1, with"
            f" left < right and top < bottom, got {list(region)}"
        )
    return region


# Left, top, right and bottom, as fractions of an image's width and height.
Region = Annotated[tuple[float, float, float, float], AfterValidator(_validate_region)]


class Box(TypedDict):
    """A rectangle in the pixels of an upright image, from its top left corner."""

    x: int
    y: int
    width: int
    height: int


class DataSchema(FrozenModel):
    """A coarse description of a node's data, from which a learner without data chooses a model.

    It reveals no single sample.
    """

    kind: DataKind
    # Of a typical sample: image (height, width, channels), audio (frames, mel bands),
    # series (steps, columns), rows (columns,), text ().
    shape: SampleShape
    columns: ColumnNames = ()
    # The steps per second of a series, or 0 if they are unknown.
    rate_hz: float = Field(default=0, ge=0, exclude_if=lambda rate_hz: not rate_hz)
    # Rounded per-column mean and standard deviation, for rows and series.
    centre: ColumnValues = ()
    spread: ColumnValues = ()
    sample_rate: int = Field(default=0, ge=0, le=384_000)  # Hz, for audio
    # For images of more than 8 bits. A single file's schema has the range of its data type.
    pixel_range: PixelRange | None = Field(default=None, exclude_if=lambda value: value is None)
