"""Labels in file names, such as `cat.12.jpg`, `cat_12.jpg` and `punch.csv`."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Literal

from opl.trainers.data.sensor_names import is_motion_sensor, parse_sensor_name
from opl.trainers.data.split_names import remove_split_suffix

# The label is the part before a dot, the words before a number, or the whole stem.
NameStyle = Literal["dotted", "numbered", "whole"]

_NUMBERED_PATTERN = re.compile(r"(\D*[^\W\d_])(?:[\s_.(-]+\d.*|\d[\d\W_]*)", re.DOTALL)
# What cameras, recorders and scripts call any file.
_GENERIC_NAME_PATTERN = re.compile(
    r"(i?mg|image|dsc\w?|pxl|dji|gopr|mvimg|photo|pic|picture|frame|screen ?shot|whatsapp image"
    r"|scan|capture|snapshot|rec|record|recording|audio|clip|track|voice|take|sample|file|part|item"
    r"|data|dataset|log|run|trial|session|subject|user|day|export|output|table|sheet|book|batch"
    r"|fold|chunk|shard|raw data|readings?|untitled|copy|train|test|val|x|p|s"
    r"|[\d\W_]{5,}.*)[\d\W_]*"
)
_ROBOFLOW_SUFFIX_PATTERN = re.compile(r"(_[a-zA-Z]{3,4})?\.rf\.[0-9a-f]+$")
_MIN_LABELLED_FRACTION = 0.9


def get_name_label(file_name: str, style: NameStyle, is_table: bool) -> str | None:
    """Return the text that `file_name` gives as its label, if any."""
    stem = _ROBOFLOW_SUFFIX_PATTERN.sub("", file_name.rpartition(".")[0])
    if is_table:
        stem = remove_split_suffix(stem)
        if is_motion_sensor(stem):
            stem = parse_sensor_name(stem)[1]
    if style == "dotted":
        label, dot, _ = stem.partition(".")
        return label if dot else None
    if style == "numbered" and (match := _NUMBERED_PATTERN.fullmatch(stem)):
        return match[1]
    return stem if is_table and stem else None


def infer_name_style(file_names: Sequence[str], is_table: bool) -> NameStyle | None:
    """Return the first style in which nearly all of `file_names` give plausible labels."""
    styles: tuple[NameStyle, ...] = ("dotted", "numbered", "whole")
    for style in styles:
        labels = [get_name_label(name, style, is_table) for name in file_names]
        counts = Counter(
            label.casefold()
            for label in labels
            if label and not _GENERIC_NAME_PATTERN.fullmatch(label.casefold())
        )
        # A table holds many samples, but a label needs several files of one sample each.
        max_label_count = len(file_names) if is_table else len(file_names) // 2
        min_label_count = 1 if style == "dotted" and len(file_names) > 1 else 2
        is_covered = counts.total() >= _MIN_LABELLED_FRACTION * len(file_names)
        if is_covered and min_label_count <= len(counts) <= max_label_count:
            return style
    return None
