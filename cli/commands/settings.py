"""The commands that edit a node's settings: `set`, `unset` and `label`."""

from pathlib import Path

import click

from opl.cli.options import (
    get_node_directory,
    load_node_settings,
    modify_node_settings,
    node_option,
    open_node_store,
    update_node_settings,
    validate_certificate_change,
)
from opl.cli.output import print_line
from opl.protocol.errors import InvalidInputError
from opl.protocol.text import format_list


@click.command("set")
@click.argument("assignments", metavar="KEY=VALUE…", nargs=-1, required=True)
@node_option
def set_settings(assignments: tuple[str, ...]) -> None:
    """Change settings in opl.toml. A running node applies them at once.

    \b
    Example:
      opl-cli -n ~/node set 'learning.goal=["cat", "dog", "fox"]' hardware.cpu_share=0.5
    """
    from opl.daemon.config.settings_file import (
        list_fleet_settings,
        parse_assignments,
        resolve_relative_paths,
    )
    from opl.trainers.models.options import validate_model_source

    changes = resolve_relative_paths(parse_assignments(assignments), Path.cwd())
    model_source = changes.get("model.source")
    if isinstance(model_source, str):
        validate_model_source(model_source)
    validate_certificate_change(changes)
    update_node_settings(changes)
    for report in list_fleet_settings(get_node_directory().settings_path):
        if model_source and report.key == "model.source" and report.state == "applied":
            print_line(f"The fleet's model.source, {report.value}, applies in place of this one.")
    if "data.path" in changes and not Path(changes["data.path"]).exists():
        print_line(f"data.path {changes['data.path']} does not exist, so the node has no data.")


@click.command("unset")
@click.argument("keys", metavar="KEY…", nargs=-1, required=True)
@node_option
def unset_settings(keys: tuple[str, ...]) -> None:
    """Remove settings from opl.toml, so that their defaults apply.

    \b
    Example:
      opl-cli -n ~/node unset federation.superlink federation.certificate
    """
    from opl.daemon.config.settings import Settings
    from opl.daemon.config.toml_validation import get_field_annotations

    valid_keys = get_field_annotations(Settings)
    # A misspelled key in the file makes the settings invalid, so it must be removable.
    for key in keys:
        if key not in valid_keys and not _is_in_settings_file(key):
            raise InvalidInputError(f"there is no setting {key}")
    update_node_settings(dict.fromkeys(keys))


def _is_in_settings_file(key: str) -> bool:
    from opl.daemon.config.settings_file import flatten_tables
    from opl.daemon.config.toml_validation import read_document

    return key in flatten_tables(read_document(get_node_directory().settings_path).unwrap())


@click.group()
def label() -> None:
    """Retire a label."""


@label.command()
@click.argument("name")
@node_option
def retire(name: str) -> None:
    """Stop predicting and learning a label, even if peers offer it.

    \b
    Example:
      opl-cli -n ~/node label retire fox
    """
    from opl.protocol.schema import normalise_label

    settings = load_node_settings()
    with open_node_store(settings) as store:
        served_model = store.get_served_model()
    served_labels = served_model.labels if served_model else ()
    known_labels = sorted({*settings.learning.goal, *settings.learning.retired, *served_labels})
    try:
        retired_label = normalise_label(name)
    except ValueError as error:
        raise InvalidInputError(f"cannot retire the label {name!r:.80}: {error}") from None
    if retired_label not in known_labels:
        raise InvalidInputError(
            f"the label {name!r} is in neither the node's model nor its goal; "
            f"the node's labels are {format_list(known_labels)}"
        )
    modify_node_settings(
        lambda current: {"learning.retired": sorted({*current.learning.retired, retired_label})}
    )
    print_line(
        f"{retired_label} is retired. To undo that, remove it from learning.retired in opl.toml."
    )


COMMANDS = (set_settings, unset_settings, label)
