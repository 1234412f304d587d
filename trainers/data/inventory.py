"""A node's data settings and the result of a scan. The daemon imports this, so it uses no numpy."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, ConfigDict, Field, StringConstraints

from opl.protocol.base_models import FrozenModel
from opl.protocol.schema import DataKind, DataSchema, Label, Region

ColumnName = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
DatasetSplit = Literal["train", "validation", "test"]


def _validate_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from error
    return pattern


class DataOptions(FrozenModel):
    """The `[data]` table of `opl.toml`."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    path: Path | None = Field(
        default=None,
        description="A directory with one subdirectory per label, a table, or an .npz file.",
    )
    kind: DataKind | None = Field(
        default=None, description="What one sample is. Inferred from the files when not set."
    )
    layout: Literal["directories", "file_names"] | None = Field(
        default=None,
        description="What names the labels: the top-level directories, whatever they are called,"
        " or the files. Inferred when not set.",
    )
    label_pattern: Annotated[str, AfterValidator(_validate_pattern)] | None = Field(
        default=None,
        description="A regular expression whose first group finds the label in a file's name.",
    )
    split: Literal[DatasetSplit, "all"] | None = Field(
        default=None,
        description="The split to read, if the data has splits. When not set, train, and for"
        " `evaluate`, test.",
    )
    label_column: ColumnName | None = Field(
        default=None, description="A table's label column, if it has no usual name such as label."
    )
    columns: tuple[ColumnName, ...] | None = Field(
        default=None,
        min_length=1,
        description="The columns of a table to learn from. Inferred when not set.",
    )
    decimal: Literal[".", ","] | None = Field(
        default=None, description="The decimal mark in a table. Inferred when not set."
    )
    sheet: ColumnName | None = Field(
        default=None, description="The sheet of a workbook to read. Inferred when not set."
    )
    merge_sensors: bool | None = Field(
        default=None,
        description="Whether the tables in a directory, or the sensors in a table, are aligned by"
        " time as one recording. Inferred when not set.",
    )
    window: int = Field(
        default=128, ge=4, le=16_384, description="Time steps in one sample of a series."
    )
    sample_rate: float | None = Field(
        default=None,
        gt=0,
        allow_inf_nan=False,
        exclude_if=lambda rate: rate is None,  # an index is valid for the JSON of its options
        description="The rate in Hz of waveforms and series in arrays that do not state theirs.",
    )
    view: Literal["auto", "foreground", "frame"] = Field(
        default="auto",
        exclude_if=lambda view: view == "auto",
        description="What is classified in an image: what differs from a fixed camera's"
        " background, or the frame. With auto, the node's samples decide.",
    )
    region: Region | None = Field(
        default=None,
        exclude_if=lambda region: region is None,
        description="The part of each image to use: [left, top, right, bottom], from 0 to 1.",
    )
    share: tuple[Label, ...] | None = Field(
        default=None, description="The labels that peers may learn from. All when not set."
    )
    cache_mb: int = Field(
        default=1024, ge=0, description="Disk space for decoded samples and their features, in MiB."
    )

    def includes_split(self, split: DatasetSplit | None) -> bool:
        """Return whether samples of `split` are read. Those in no split are training samples."""
        return (self.split or "train") in ("all", split or "train")


class SkippedFile(FrozenModel):
    """A file that a scan could not use, in whole or in part."""

    path: str
    reason: str


class Inventory(FrozenModel):
    """The samples that a scan found."""

    schema_: DataSchema | None = None
    labels: dict[str, int] = Field(default_factory=dict)  # all usable samples
    shared: dict[str, int] = Field(default_factory=dict)  # what peers may use, held out or not
    # Of the labels that `data.share` allows: the distinct samples that are not shared yet, and the
    # number of new samples with which they will be.
    unshared: dict[str, int] = Field(default_factory=dict)
    needed: dict[str, int] = Field(default_factory=dict)
    # Each changes exactly when its samples or their labels do. Both are empty only if the source
    # is missing, unmounted or unreadable, and not if its samples were deleted.
    version: str = ""
    shared_version: str = ""
    # Each gets a new value when a sample is deleted, edited or relabelled, and only then.
    removal_token: str = ""
    shared_removal_token: str = ""  # only for a sample that was ever shared, or by `data.share`
    skipped: tuple[SkippedFile, ...] = ()  # the first `MAX_SKIPPED_ENTRIES`
    skipped_count: int = 0
    waiting: int = 0  # skipped files so recent that they may be partly written
    unverified_logs: int = 0  # resumed with a partial check, which a scan of no paths completes
    inferred: dict[str, str] = Field(default_factory=dict)  # how the data is read, by topic
    problem: str = ""  # why the source as a whole cannot be used
