"""Printing predictions, for `predict` and `tree predict`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opl.cli.options import is_json_output
from opl.cli.output import open_live_display, print_result, print_table
from opl.protocol.errors import InvalidInputError, OplError, format_error
from opl.trainers.data.inputs import PredictionInput

if TYPE_CHECKING:
    from opl.daemon.config.settings import Settings
    from opl.trainers.inference import Classifier

_PROGRESS_INTERVAL_INPUTS = 64


_Outcome = tuple[PredictionInput, Mapping[str, object] | None]


def expand_recordings(
    predictions: Iterable[_Outcome], classifier: "Classifier", settings: "Settings"
) -> Iterator[_Outcome]:
    """Replace each recording that was left unread by its events."""
    from opl.trainers.streams.analyzer import StreamOptions
    from opl.trainers.streams.recordings import find_events

    options = StreamOptions(settings.events.background, settings.data.region)
    for model_input, prediction in predictions:
        if model_input.recording_path is None:
            yield model_input, prediction
            continue
        try:
            for event in find_events(model_input.recording_path, classifier, options):
                period = event.period
                details: dict[str, object] = {
                    "start": round(period.start, 2),
                    "end": round(period.end, 2),
                }
                details |= {"label": period.label, "score": period.score}
                details |= {"unknown": event.is_unknown, "anomaly": event.anomaly}
                if classifier.recipe.kind == "image":
                    details |= {"box": event.box, "boxes": event.boxes}
                yield model_input, details
        except (OplError, OSError) as error:
            yield replace(model_input, error=format_error(error)), None


def print_predictions(path: Path, predictions: Iterable[_Outcome]) -> None:
    """Print the prediction or the error of each input that was read from `path`.

    Raise `InvalidInputError` if no input could be classified.
    """
    entries: list[dict[str, Any]] = []
    with open_live_display() as show_lines:
        for model_input, prediction in predictions:
            entries.append(_build_entry(model_input, prediction))
            if len(entries) % _PROGRESS_INTERVAL_INPUTS == 0:
                show_lines([f"classified {len(entries)} inputs"])
    # The error below says everything that the table would say about a single failed input.
    is_single_failure = len(entries) == 1 and "error" in entries[0]
    if is_json_output() or not is_single_failure:
        print_result(entries, _print_entries)
    if entries and all("error" in entry for entry in entries):
        first_entry = entries[0]
        raise InvalidInputError(
            f"cannot classify {first_entry.get('path', path)}: {first_entry['error']}"
        )


def _build_entry(
    model_input: PredictionInput, prediction: Mapping[str, object] | None
) -> dict[str, Any]:
    location = {"path": model_input.path, "row": model_input.row}
    entry = {key: value for key, value in location.items() if value is not None}
    return {**entry, **(prediction or {"error": model_input.error})}


def _print_entries(entries: list[dict[str, Any]]) -> None:
    print_table(
        ("input", "label", "score>", "anomaly>", ""),
        map(_format_entry, entries),
        "No events were found.",
    )


def _format_entry(entry: dict[str, Any]) -> tuple[str, ...]:
    location = " row ".join(str(entry[key]) for key in ("path", "row") if key in entry)
    if "error" in entry:
        return location, "", "", "", entry["error"]
    if "start" in entry:
        location += f" {_format_offset(entry['start'])} to {_format_offset(entry['end'])}"
    anomaly = f"{entry['anomaly']:.1f}" if "anomaly" in entry else ""
    remarks = ["unknown"] if entry["unknown"] else []
    if box := entry.get("box"):
        remarks.append("{width}×{height} at ({x}, {y})".format(**box))
    return location, entry["label"], f"{entry['score']:.2f}", anomaly, ", ".join(remarks)


def _format_offset(seconds: float) -> str:
    minutes, tenths = divmod(round(10 * seconds), 600)
    return f"{minutes // 60}:{minutes % 60:02}:{tenths / 10:04.1f}"
