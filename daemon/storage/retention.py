"""The rule for which model versions and summaries a node keeps, on disk and in the simulator."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple


class RetainedData(NamedTuple):
    version_numbers: set[int]
    trunks: set[str]  # digests; the summaries of any other trunk are deleted


def select_retained_data(
    trunks_by_version: Mapping[int, str],
    max_versions: int,
    other_trunks: Iterable[str],
    held_version: int | None = None,
) -> RetainedData:
    """Keep the newest `max_versions` and `held_version`, with their trunks and `other_trunks`.

    `other_trunks` are those of the initial model and of the checkpoints.
    """
    version_numbers = set(sorted(trunks_by_version)[-max_versions:])
    if held_version is not None and held_version in trunks_by_version:
        version_numbers.add(held_version)
    trunks = {trunks_by_version[number] for number in version_numbers}
    return RetainedData(version_numbers, trunks.union(other_trunks))
