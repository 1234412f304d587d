"""Scans a dataset in the caller's own process, for programs that run without a daemon."""

from collections.abc import Callable
from pathlib import Path

from opl.protocol.errors import InvalidInputError
from opl.trainers.data.catalog import Catalog
from opl.trainers.data.inventory import DataOptions


def scanned(
    options: DataOptions,
    index: Path,
    on_progress: Callable[[float], None] = lambda _: None,
    *,
    may_be_empty: bool = False,
    model_rate_hz: float = 0,
) -> Catalog:
    """Return an up-to-date catalog of the data in `options`. The caller must close it.

    `index` is the directory of the catalog's index. `on_progress` receives the fraction of the
    scan that is complete. Data without labelled samples is an error, unless `may_be_empty` is set.
    A series is cut into windows for a model at `model_rate_hz`, by default the data's own rate.
    """
    catalog = Catalog(options, index)
    catalog.model_rate_hz = model_rate_hz
    try:
        for fraction in catalog.scan_files():
            on_progress(fraction)
        inventory = catalog.inventory()
        if inventory.problem:
            raise InvalidInputError(inventory.problem)
        if not inventory.labels and not may_be_empty:
            message = f"{options.path} holds no labelled samples"
            if inventory.skipped:
                skipped_file = inventory.skipped[0]
                message += f": {skipped_file.path}: {skipped_file.reason}"
            raise InvalidInputError(message)
    except BaseException:
        catalog.close()
        raise
    return catalog
