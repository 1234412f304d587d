"""The `adapt` command, which adapts a model file or a running node to a distribution shift."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from opl.cli.options import (
    PATH_TYPE,
    build_data_options,
    get_memory_limit_bytes,
    get_node_client,
    get_thread_count,
    json_option,
    load_node_settings,
    node_option,
    parse_comma_list,
    set_option,
)
from opl.cli.output import open_live_display, print_fields, print_result
from opl.protocol.errors import InvalidInputError
from opl.protocol.text import format_list

if TYPE_CHECKING:
    from opl.daemon.adaptation.reports import AdaptationReport
    from opl.trainers.core.model import Model


@click.command()
@click.option(
    "--model",
    "model_path",
    type=PATH_TYPE,
    metavar="FILE.onnx",
    help="Adapt this file instead of a node's model.",
)
@click.option("--data", "data_path", type=PATH_TYPE, help="Samples from after the shift.")
@click.option(
    "--out", "output_path", type=PATH_TYPE, metavar="FILE.onnx", help="Where to write the result."
)
@click.option(
    "--blocks", metavar="A,B,…", help='Train these blocks, "head" or "all", whatever the shift.'
)
@click.option("--unlabelled", is_flag=True, help="Ignore any labels in the data.")
@click.option(
    "--rate",
    "learning_rate",
    type=click.FloatRange(0, 10, min_open=True),
    help="Adam's learning rate. By default, opl chooses it.",
)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@set_option
@node_option
@json_option
def adapt(
    model_path: Path | None,
    data_path: Path | None,
    output_path: Path | None,
    blocks: str | None,
    unlabelled: bool,
    learning_rate: float | None,
    seed: int,
    assignments: tuple[str, ...],
) -> None:
    """Diagnose a shift in the data, and train only the block that matches it.

    With --data, the model of --model or of the node is adapted and written to --out. Without it,
    the running node adapts to its own data, and serves the result if that passes its check.

    \b
    Examples:
      opl-cli adapt --model pets.onnx --data ~/foggy --out foggy.onnx
      opl-cli -n ~/node adapt
    """
    if not (model_path or data_path or output_path or unlabelled or learning_rate or assignments):
        _adapt_running_node(blocks)
        return
    if not (data_path and output_path):
        raise InvalidInputError(
            "give --data and --out, or no option but --blocks to adapt a node in place"
        )
    if unlabelled and blocks is not None:
        raise InvalidInputError(f"--blocks {blocks!r} needs labels, so omit --unlabelled")
    from opl.cli.file_adaptation import adapt_with_labels, adapt_without_labels
    from opl.cli.model_io import (
        load_selected_model,
        record_node_view,
        validate_output_path,
        write_onnx_model,
    )
    from opl.daemon.adaptation.reports import AdaptationReport, measure_cost
    from opl.trainers.adaptation.adapter import AdaptationOptions
    from opl.trainers.camera.samples import apply_recorded_view
    from opl.trainers.engines.load import load_engine

    validate_output_path(output_path)
    model, settings = load_selected_model(model_path, data_path, assignments)
    if not model.head.labels:
        raise InvalidInputError(
            f"the model {model_path or 'of the node'} has no labels; train it with `opl-cli train`"
        )
    memory_limit_bytes = get_memory_limit_bytes(settings)
    engine = load_engine("ort", get_thread_count(settings), settings.engine.gpu_options)
    block_names = None if blocks is None else _parse_blocks(blocks, model)
    options = AdaptationOptions(
        blocks=block_names, learning_rate=learning_rate, memory_bytes=memory_limit_bytes, seed=seed
    )
    if model_path is None:
        model = record_node_view(model, settings)
    data_options = apply_recorded_view(
        build_data_options(settings, data_path), model.trunk.architecture.view
    )
    with measure_cost(settings.hardware.sysfs_root) as get_cost:
        if unlabelled:
            adapted_model, outcome = adapt_without_labels(engine, model, data_options, seed)
        else:
            adapted_model, outcome = adapt_with_labels(engine, model, data_options, options)
        report = AdaptationReport(**dict(outcome), **get_cost())
    write_onnx_model(adapted_model, output_path)

    fields = [*_describe_adaptation(report), ("action", report.action_description)]
    absent_labels = [label for label in model.head.labels if label not in report.labels]
    if report.labels and absent_labels and report.changed:
        fields.append(("warning", f"accuracy was not measured on {format_list(absent_labels)}"))
    fields.append(("wrote", str(output_path)))
    print_result({**report.model_dump(), "path": str(output_path)}, lambda _: print_fields(fields))


def _adapt_running_node(blocks: str | None) -> None:
    from opl.daemon.adaptation.reports import NodeReport

    block_names = None
    if blocks is not None:
        from opl.cli.model_io import load_served_model

        block_names = _parse_blocks(blocks, load_served_model(load_node_settings()))
    client = get_node_client()
    with open_live_display() as show_lines:
        show_lines(["waiting for the node to adapt"])
        report = NodeReport.model_validate(client.adapt(block_names))
    fields = [*_describe_adaptation(report), ("action", report.result_description)]
    print_result(report.model_dump(), lambda _: print_fields(fields))


def _parse_blocks(text: str, model: "Model") -> tuple[str, ...]:
    """Return the trunk blocks that the `--blocks` value `text` names, in the model's order."""
    architecture = model.trunk.architecture
    if text == "all":
        return architecture.block_names
    names = parse_comma_list(text)
    if not names:
        raise InvalidInputError(f'--blocks {text!r} names no block; for the head alone, use "head"')
    architecture.validate_blocks(tuple(name for name in names if name != "head"))
    return tuple(name for name in architecture.block_names if name in names)


def _describe_adaptation(report: "AdaptationReport") -> list[tuple[str, str]]:
    """Return the printed fields that file and node adaptations have in common."""
    fields = []
    if report.shifts:
        fields.append(("shift", " and ".join(report.shifts)))
    fields += [("reason", reason) for reason in report.reasons]
    if report.relabelled:
        relabellings = [f"{old} → {new}" for old, new in report.relabelled.items()]
        fields.append(("relabelled", format_list(relabellings)))
    if report.accuracy_before is not None:
        accuracy = f"{report.accuracy_before:.0%}"
        if report.changed:
            accuracy += f" before and {report.accuracy_after:.0%} after"
        fields.append(("accuracy", f"{accuracy}, on {report.judged} samples"))
    fields.append(("cost", report.cost_description))
    return fields


COMMANDS = (adapt,)
