"""Scanning a dataset in the command's process, with a progress bar."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from opl.cli.output import open_progress_bar
from opl.daemon import scanning
from opl.protocol.errors import InvalidInputError
from opl.trainers.core.model import Recipe
from opl.trainers.data.catalog import Catalog
from opl.trainers.data.inventory import DataOptions


@contextmanager
def scan_with_progress(
    options: DataOptions,
    index_directory: Path | None = None,
    *,
    may_be_empty: bool = False,
    model_rate_hz: float = 0,
) -> Iterator[Catalog]:
    """Yield a catalog of the data. Without `index_directory`, its index is temporary."""
    with ExitStack() as stack:
        if index_directory is None:
            index_directory = Path(stack.enter_context(TemporaryDirectory(prefix="opl-")))
        with open_progress_bar("reading the data") as show_progress:
            catalog = scanning.scanned(
                options,
                index_directory,
                show_progress,
                may_be_empty=may_be_empty,
                model_rate_hz=model_rate_hz,
            )
        yield stack.enter_context(closing(catalog))


@contextmanager
def scan_for_evaluation(options: DataOptions, recipe: Recipe) -> Iterator[Catalog]:
    """Yield a catalog of the test split, or else of the validation split, or else of the rest.

    Tables are read as the model of `recipe` takes them.
    """
    if recipe.kind in ("rows", "series"):
        columns = options.columns or recipe.columns or None
        options = options.model_copy(
            update={"kind": options.kind or recipe.kind, "columns": columns}
        )
    scan_for_model = partial(scan_with_progress, model_rate_hz=recipe.rate_hz)
    with ExitStack() as stack:
        for split in () if options.split else ("test", "validation"):
            with suppress(InvalidInputError):  # the split is absent, or has no labels
                split_options = options.model_copy(update={"split": split})
                catalog = stack.enter_context(scan_for_model(split_options))
                break
        else:
            catalog = stack.enter_context(scan_for_model(options))
            if not options.split and (splits := catalog.inventory().inferred.get("splits")):
                raise InvalidInputError(
                    f"{options.path} has no usable test or validation samples (splits:"
                    f" {splits.partition(';')[0]}); see why with `opl-cli data --set"
                    " data.split=test`, or set data.split=train to evaluate on the training samples"
                )
        yield catalog
