"""The types that the daemon exchanges with its workers. This module imports no numpy."""

from typing import Literal, NamedTuple, TypeAlias

PreviewView: TypeAlias = Literal["tile", "full", "sound"]


class LikelyMislabel(NamedTuple):
    key: int
    label: str
    suggested_label: str
