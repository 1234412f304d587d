"""The entry point of `opl-cli`, and the table from which commands are loaded on demand."""

import sys
from importlib import import_module

import click

from opl.cli.options import json_option, node_option
from opl.daemon.runtime.library_environment import set_library_environment
from opl.daemon.runtime.text import escape_control_characters
from opl.hwprobe.offline_cores import hide_offline_cores
from opl.protocol.errors import OplError, format_error

# The names in each command module's `COMMANDS`. Running a command imports only its own module.
COMMAND_NAMES_BY_MODULE = {
    "adapt": ("adapt",),
    "backup": ("backup", "restore"),
    "compose": ("compose",),
    "dashboard": ("dashboard",),
    "doctor": ("doctor",),
    "enrich": ("enrich",),
    "fleet": ("fleet",),
    "flower": ("flower",),
    "lab": ("lab", "demo", "sim"),
    "membership": ("init", "token"),
    "model": ("model",),
    "output": ("output",),
    "peers": ("peers",),
    "predict": ("predict", "evaluate"),
    "report": ("report",),
    "sample": ("sample",),
    "settings": ("set", "unset", "label"),
    "source": ("source", "events"),
    "status": ("status", "sessions", "history", "wait"),
    "top": ("top",),
    "train": ("data", "train", "engine"),
    "tree": ("tree",),
}


class _LazyCommandGroup(click.Group):
    """A group that imports a command's module when the command is first looked up."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(name for names in COMMAND_NAMES_BY_MODULE.values() for name in names)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        defining_modules = [
            module for module, names in COMMAND_NAMES_BY_MODULE.items() if cmd_name in names
        ]
        # An unknown name loads every module, so that click can suggest the nearest command.
        for module in defining_modules or COMMAND_NAMES_BY_MODULE:
            for command in import_module(f"opl.cli.commands.{module}").COMMANDS:
                self.add_command(command)
        return super().get_command(ctx, cmd_name)


@click.group(
    cls=_LazyCommandGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="opl")
@node_option
@json_option
def cli() -> None:
    """Set up, inspect and query opl nodes: boards that learn from each other's data.

    \b
    Examples:
      opl-cli demo
      opl-cli init ~/node --data ~/photos --goal cat,dog
      opld ~/node &
      opl-cli -n ~/node wait --peers 1
      opl-cli -n ~/node predict new.jpg
    """


def main() -> None:
    """Run the command line. An expected failure prints one line and exits with status 1."""
    set_library_environment()
    hide_offline_cores()
    try:
        cli(prog_name="opl-cli")
    except (OplError, OSError) as error:
        sys.exit(f"opl-cli: {escape_control_characters(format_error(error))}")


if __name__ == "__main__":
    main()
