"""The commands that run a node's model, or a file's, in their process: `predict` and `evaluate`."""

import math
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from opl.cli.options import (
    PATH_TYPE,
    build_data_options,
    get_node_directory,
    get_thread_count,
    json_option,
    node_option,
    set_option,
)
from opl.cli.output import open_progress_bar, print_line, print_result, print_table
from opl.protocol.errors import InvalidInputError
from opl.protocol.text import format_list

if TYPE_CHECKING:
    from opl.daemon.config.settings import Settings
    from opl.trainers.inference import Classifier

_MAX_LISTED_CONFUSIONS = 5

_model_option = click.option(
    "--model",
    "model_path",
    type=PATH_TYPE,
    metavar="FILE.onnx",
    help="Use this file instead of a node's model.",
)


@click.command()
@click.argument("path", type=PATH_TYPE)
@_model_option
@click.option(
    "--events/--no-events",
    "finds_events",
    default=None,
    help="Whether a sound file gives timed events or one label. By default, events if over 30 s.",
)
@set_option
@node_option
@json_option
def predict(
    path: Path, model_path: Path | None, finds_events: bool | None, assignments: tuple[str, ...]
) -> None:
    """Classify a file, every file in a directory, or every row of a table or .npz. A video or a
    long recording gives timed events.

    \b
    Examples:
      opl-cli -n ~/node predict new.jpg
      opl-cli -n ~/node predict night.wav
      opl-cli predict --model pets.onnx ~/unsorted --json
    """
    from opl.cli.prediction_output import expand_recordings, print_predictions
    from opl.trainers.data.inputs import read_inputs
    from opl.trainers.streams.recordings import MAX_CLIP_SECONDS, is_recording

    classifier, settings = _load_classifier(model_path, path, assignments, may_store_frames=True)
    data_options = build_data_options(settings, path)
    min_seconds = {None: MAX_CLIP_SECONDS, True: 0, False: math.inf}[finds_events]
    inputs = read_inputs(
        path,
        classifier.recipe,
        classifier.tokenizer,
        data_options,
        classifier.needs_frames,
        partial(is_recording, min_seconds=min_seconds),
    )
    predictions = classifier.classify_inputs(inputs)
    print_predictions(path, expand_recordings(predictions, classifier, settings))


@click.command()
@click.argument("path", type=PATH_TYPE)
@_model_option
@set_option
@node_option
@json_option
def evaluate(path: Path, model_path: Path | None, assignments: tuple[str, ...]) -> None:
    """Measure accuracy on labelled data. Labels outside the node's goal are left out.

    If the data has splits, its test split is used, or else its validation split.

    \b
    Examples:
      opl-cli -n ~/node evaluate ~/test-photos
      opl-cli evaluate --model pets.onnx test.npz
    """
    from opl.cli.data_scan import scan_for_evaluation
    from opl.trainers import standalone

    classifier, settings = _load_classifier(model_path, path, assignments)
    with (
        scan_for_evaluation(build_data_options(settings, path), classifier.recipe) as catalog,
        open_progress_bar("evaluating") as show_progress,
    ):
        inventory = catalog.inventory()
        labels = list(filter(settings.learning.is_goal_label, inventory.labels))
        if not labels:
            raise InvalidInputError(
                f"{path} has no label of the goal, only {format_list(list(inventory.labels))}"
            )
        try:
            evaluation = standalone.evaluate_classifier(classifier, catalog, labels, show_progress)
        except InvalidInputError as error:
            raise InvalidInputError(f"cannot evaluate on {path}: {error}") from None
    result = {
        "accuracy": evaluation.accuracy,
        "labels": evaluation.accuracies,
        "counts": evaluation.label_counts,
        "confused": [
            {"label": label, "predicted": predicted, "count": count}
            for label, predicted, count in evaluation.confusions[:_MAX_LISTED_CONFUSIONS]
        ],
        "unknown": evaluation.unknown_count,
        "unlearned": [label for label in labels if label not in classifier.head.labels],
        "left_out": [label for label in inventory.labels if label not in labels],
        "skipped_count": inventory.skipped_count,
        "splits": inventory.inferred.get("splits"),
    }
    print_result(result, _print_evaluation)


def _print_evaluation(result: dict[str, Any]) -> None:
    counts = result["counts"]
    rows = []
    for label, accuracy in result["labels"].items():
        remark = "not learned" if label in result["unlearned"] else ""
        rows.append((label, counts[label], f"{accuracy:.1%}", remark))
    rows.append(("all", counts.total(), f"{result['accuracy']:.1%}", ""))
    print_table(("label", "samples>", "accuracy>", ""), rows)
    if result["confused"]:
        print_line("")
        confusion_rows = (list(confusion.values()) for confusion in result["confused"])
        print_table(("label", "predicted as", "samples>"), confusion_rows)
    if result["unknown"]:
        print_line(f"{result['unknown']} of these samples would be marked unknown.")
    if result["left_out"]:
        print_line(f"Excluded labels, outside the goal: {format_list(result['left_out'])}")
    if result["splits"]:
        print_line(f"Splits: {result['splits']}.")
    if result["skipped_count"]:
        print_line(f"{result['skipped_count']} skipped; `opl-cli data` lists the reasons.")


def _load_classifier(
    model_path: Path | None,
    path: Path,
    assignments: tuple[str, ...],
    may_store_frames: bool = False,
) -> tuple["Classifier", "Settings"]:
    from opl.cli.model_io import load_selected_model
    from opl.trainers.camera.samples import CameraSource
    from opl.trainers.engines.load import load_engine
    from opl.trainers.inference import Classifier

    model, settings = load_selected_model(model_path, path, assignments)
    index_directory = None if model_path else get_node_directory().index_path
    camera_source = CameraSource(settings.data, index_directory, may_store_frames)
    engine = load_engine("ort", get_thread_count(settings), settings.engine.gpu_options)
    classifier = Classifier(engine, model, camera_source)
    classifier.false_alarm_rate = settings.prediction.false_alarm_rate
    return classifier, settings


COMMANDS = (predict, evaluate)
