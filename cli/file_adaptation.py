"""Adapting a model to a dataset in the command's process, for `adapt --data`."""

import time
from contextlib import ExitStack
from dataclasses import replace
from typing import TypeVar

from opl.cli.output import open_live_display, print_line
from opl.protocol.errors import InvalidInputError, OplError
from opl.protocol.text import format_list
from opl.trainers.adaptation.adapter import AdaptationOptions, adapt_model
from opl.trainers.adaptation.outcome import AdaptationOutcome
from opl.trainers.camera.samples import open_camera
from opl.trainers.core.model import Model
from opl.trainers.core.resumable import Resumable, run_to_completion
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.samples import Samples
from opl.trainers.engines.interface import Engine

_T = TypeVar("_T")


def adapt_with_labels(
    engine: Engine, model: Model, data_options: DataOptions, options: AdaptationOptions
) -> tuple[Model, AdaptationOutcome]:
    """Adapt `model` to labelled data.

    If the labels cannot be read and `options` names no blocks, adapt without labels.
    """
    from opl.cli.data_scan import scan_with_progress

    with ExitStack() as stack:
        try:
            rate_hz = model.trunk.architecture.recipe.rate_hz
            catalog = stack.enter_context(scan_with_progress(data_options, model_rate_hz=rate_hz))
        except OplError as scan_error:
            if options.blocks is not None:
                raise
            return adapt_without_labels(engine, model, data_options, options.seed, scan_error)
        trunk = model.trunk
        samples: Samples = catalog.select_samples(
            trunk.architecture.recipe, trunk.tokenizer, part="all", shared=False
        )
        if camera := run_to_completion(open_camera(catalog, engine, trunk, shared=False)):
            samples = camera.crop_samples(samples)
            model = replace(model, trunk=trunk.with_view(camera.background.view))
        model, outcome = _run_with_timer(adapt_model(engine, model, samples, options))
    if not outcome.samples:
        raise InvalidInputError(
            f"cannot adapt to {data_options.path}: {outcome.reasons[0]}. The model's labels are "
            f"{format_list(model.head.labels)}; to adapt without labels, add --unlabelled"
        )
    if unused_labels := [label for label in samples.labels if label not in outcome.labels]:
        print_line(
            "opl-cli: labels left out, as too rare or new to the model: "
            f"{format_list(unused_labels)}",
            to_stderr=True,
        )
    return model, outcome


def adapt_without_labels(
    engine: Engine,
    model: Model,
    data_options: DataOptions,
    seed: int,
    scan_error: OplError | None = None,
) -> tuple[Model, AdaptationOutcome]:
    """Adapt `model` to the data's inputs alone.

    `scan_error` is why the labels could not be read. It is raised if the inputs cannot be either.
    """
    from opl.trainers.adaptation.unlabelled import adapt_unlabelled, sample_unlabelled_inputs

    try:
        inputs = sample_unlabelled_inputs(engine, model.trunk, data_options, seed)
    except OplError as error:
        raise scan_error or error from None
    if scan_error:
        print_line(f"opl-cli: continuing with no labels, since {scan_error}", to_stderr=True)
    return _run_with_timer(adapt_unlabelled(engine, model, inputs, seed))


def _run_with_timer(computation: "Resumable[_T]") -> _T:
    """Run `computation`, showing the elapsed time. Early stopping leaves no fraction to show."""
    start_time = time.monotonic()
    with open_live_display() as show_lines:
        return run_to_completion(
            computation,
            lambda _: show_lines([f"adapting for {time.monotonic() - start_time:.0f} s"]),
        )
