"""The commands for training without a node: `data`, `train` and `engine`."""

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from opl.cli.options import (
    PATH_TYPE,
    build_data_options,
    get_memory_limit_bytes,
    get_thread_count,
    json_option,
    parse_comma_list,
    set_option,
)
from opl.cli.output import (
    format_label_accuracies,
    open_progress_bar,
    print_fields,
    print_line,
    print_result,
    print_table,
)
from opl.protocol.text import format_list

if TYPE_CHECKING:
    from opl.daemon.api_types import DataReport
    from opl.trainers.data.inventory import Inventory


@click.command()
@click.argument("path", type=PATH_TYPE)
@set_option
@json_option
def data(path: Path, assignments: tuple[str, ...]) -> None:
    """Show the samples and labels that opl reads from PATH, and the files it skips.

    \b
    Examples:
      opl-cli data ~/photos
      opl-cli data log.csv --set data.label_column=activity
    """
    from opl.cli.data_scan import scan_with_progress
    from opl.daemon.api_types import build_data_report
    from opl.daemon.config.settings_file import load_standalone_settings

    data_options = build_data_options(load_standalone_settings(assignments), path)
    with scan_with_progress(data_options, may_be_empty=True) as catalog:
        inventory = catalog.inventory()
    report = build_data_report(inventory)
    result = {**report, "inferred": inventory.inferred}
    print_result(result, lambda _: _print_data_report(report, inventory))


def _print_data_report(report: "DataReport", inventory: "Inventory") -> None:
    label_counts = report["labels"]
    if schema := inventory.schema_:
        shape = f", of shape {'×'.join(map(str, schema.shape))}" if schema.shape else ""
        print_line(f"{sum(label_counts.values())} samples of kind {schema.kind}{shape}")
    for topic, text in inventory.inferred.items():
        print_line(f"{topic}: {text}")
    rows = ((label, count, report["shared"].get(label, 0)) for label, count in label_counts.items())
    print_table(("label", "samples>", "shared>"), rows, "No labelled samples were found.")
    for label, count in report["unshared"].items():
        print_line(f"{label}: {count} not shared yet; add {report['needed'][label]} more to share")
    for skipped in report["skipped"]:
        print_line(f"skipped {skipped['path']}: {skipped['reason']}")
    if unlisted_count := report["skipped_count"] - len(report["skipped"]):
        print_line(f"skipped {unlisted_count} more")


@click.command()
@click.option(
    "--model",
    "model_source",
    metavar="M",
    help="small, large, a built-in name, an ONNX file or hf:OWNER/NAME.",
)
@click.option("--data", "data_path", type=PATH_TYPE, required=True, help="The labelled data.")
@click.option(
    "--out",
    "output_path",
    type=PATH_TYPE,
    metavar="FILE.onnx",
    required=True,
    help="Where to write the trained model.",
)
@click.option("--epochs", type=click.IntRange(1, 100_000), default=20, show_default=True)
@click.option("--batch-size", type=click.IntRange(1, 4096), default=32, show_default=True)
@click.option("--engine", "engine_name", type=click.Choice(["ort", "ort-training"]))
@click.option("--optimiser", type=click.Choice(["adam", "sgd"]), default="adam", show_default=True)
@click.option("--blocks", metavar="A,B,…", help='Train only these blocks and the head, or "all".')
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@set_option
@json_option
def train(
    model_source: str | None,
    data_path: Path,
    output_path: Path,
    epochs: int,
    batch_size: int,
    engine_name: str | None,
    optimiser: str,
    blocks: str | None,
    seed: int,
    assignments: tuple[str, ...],
) -> None:
    """Train a model on local data, without a node. A single label gives an anomaly detector.

    \b
    Examples:
      opl-cli train --model cnn --data ~/photos --out pets.onnx
      opl-cli train --model mine.onnx --data x.npz --out tuned.onnx --set learning.rate=0.0001
    """
    from opl.cli.data_scan import scan_with_progress
    from opl.cli.model_io import validate_output_path, write_onnx_model
    from opl.daemon.config.settings_file import load_standalone_settings
    from opl.trainers import standalone
    from opl.trainers.engines.load import load_engine
    from opl.trainers.models.options import validate_model_source
    from opl.trainers.models.source import create_initial_model

    if blocks is not None:
        blocks_value = json.dumps(blocks if blocks == "all" else parse_comma_list(blocks))
        assignments = (*assignments, f"learning.blocks={blocks_value}")
    settings = load_standalone_settings(assignments)
    engine_name = engine_name or settings.engine.name
    _switch_to_engine_interpreter(engine_name, settings.engine.environment)
    model_source = model_source or settings.model.source
    if model_source:
        validate_model_source(model_source)
    validate_output_path(output_path)
    memory_limit_bytes = get_memory_limit_bytes(settings)
    training_engine = load_engine(
        engine_name, get_thread_count(settings), settings.engine.gpu_options
    )
    with scan_with_progress(build_data_options(settings, data_path)) as catalog:
        inventory = catalog.inventory()
        schema = inventory.schema_
        assert schema
        model_settings = settings.model.model_copy(update={"source": model_source})
        is_single_label = len(inventory.labels) == 1
        model = create_initial_model(model_settings, schema, seed, is_single_label=is_single_label)
        architecture = model.trunk.architecture
        schedule = standalone.Schedule(
            blocks=settings.learning.get_trained_blocks(architecture),
            epochs=epochs,
            batch_size=batch_size,
            optimiser=optimiser,
            rate=settings.learning.rate,
            seed=seed,
            memory=memory_limit_bytes,
            requires_gain=settings.learning.blocks is None,
        )
        with open_progress_bar("training") as show_progress:
            trained = standalone.train(training_engine, model, catalog, schedule, show_progress)
        inventory = catalog.inventory()  # files may have changed meanwhile
    write_onnx_model(trained.model, output_path)
    result = {
        "loss": trained.losses,
        "samples_per_second": trained.samples_per_second,
        "held_out": trained.held_out,
        "labels": trained.model.head.labels,
        "blocks": trained.blocks,
        "solved": trained.is_solved,
        "frozen": architecture.frozen,
        "provider": training_engine.provider,
        "skipped_count": inventory.skipped_count,
    }
    print_result(result, lambda _: _print_training_result(result, output_path))


def _switch_to_engine_interpreter(engine_name: str, environment_directory: Path) -> None:
    """Restart this command under the engine's Python, if the engine has its own environment."""
    from opl.daemon.worker.client import find_engine_interpreter

    interpreter = find_engine_interpreter(engine_name, environment_directory)
    if interpreter.parent != Path(sys.executable).parent:
        os.execv(interpreter, [str(interpreter), "-m", "opl.cli.main", *sys.argv[1:]])


def _print_training_result(result: dict[str, Any], output_path: Path) -> None:
    if len(result["labels"]) == 1:
        summary = f"an anomaly detector for the single label {result['labels'][0]}"
        print_fields([("solved", summary), ("wrote", str(output_path))])
        return
    first_loss = result["loss"][0]
    last_loss = result["loss"][-1]
    fields = [("trained", format_list([*result["blocks"], "the head"]))]
    if result["solved"]:
        fields.append(("kept", "the solved head; gradient steps did not improve held-out accuracy"))
    if result["frozen"]:
        fields.append(("frozen", result["frozen"]))
    if result["skipped_count"]:
        fields.append(("skipped", f"{result['skipped_count']}; see `opl-cli data`"))
    fields += [
        ("loss", f"{first_loss:.3f} in the first epoch, {last_loss:.3f} in the last"),
        ("speed", f"{result['samples_per_second']:,.0f} samples a second on {result['provider']}"),
        ("held out", format_label_accuracies(result["held_out"], result["held_out"])),
    ]
    if last_loss > first_loss and not result["solved"]:
        advice = "try a lower learning.rate, or check the model's mean and std"
        fields.append(("warning", f"the loss rose; {advice}"))
    fields.append(("wrote", str(output_path)))
    print_fields(fields)


@click.group()
def engine() -> None:
    """Set up the ort-training engine."""


@engine.command()
@set_option
def install(assignments: tuple[str, ...]) -> None:
    """Create the Python environment that `ort-training` runs in (x86-64 only).

    \b
    Example:
      opl-cli engine install
      opl-cli -n ~/node set engine.name=ort-training
    """
    from opl.daemon.config.settings_file import load_standalone_settings
    from opl.trainers.ort_training.environment import install_environment

    directory = load_standalone_settings(assignments).engine.environment.expanduser()
    print_line(f"Installing onnxruntime-training in {directory}…", to_stderr=True)
    install_environment(directory)


COMMANDS = (data, train, engine)
