"""Checks for the commands that need root, Docker, downloads or minutes, and so cannot be run."""

import re
import shlex
import subprocess
from contextlib import suppress
from functools import cache

import click

from opl.cli.main import cli
from tests.manual.pages import ROOT

# Of these, only the paths into the checkout can be checked.
EXTERNAL_PROGRAMS = {
    *(".ci/aarch64", ".ci/install-packages", "cp", "docker", "flower-superlink"),
    *("flower-supernode", "flwr", "grep", "install", "iw", "journalctl", "nmcli", "pip"),
    *("setfacl", "ssh", "systemctl"),
}


def check_command(words):
    program, *arguments = words
    for word in words:
        if re.match(r"(\.ci|benchmarks|cli|daemon|lab|deploy|examples|tests)/", word):
            _check_path(word)
    if program in _ARGUMENT_CHECKS:
        _ARGUMENT_CHECKS[program](arguments)
    else:
        assert program in EXTERNAL_PROGRAMS, f"{program} is neither run nor checked"


def check_inline_command(text):
    """Check a command in prose, which may lack its arguments or have placeholders for them."""
    text = re.sub(r"^(sudo (-u \w+ )?)?(\.venv/bin/)?", "", text)
    if re.match(r"[a-z_]+ (DATA|BASELINE_PYTHON|CASE)\b", text):
        text = f"python -m benchmarks.{text}"
    if text.partition(" ")[0] in _ARGUMENT_CHECKS:
        has_placeholder = re.search(r" [A-Z]+\b", text)
        tolerated_error = click.BadParameter if has_placeholder else click.MissingParameter
        with suppress(tolerated_error, click.BadOptionUsage):
            check_command(shlex.split(re.sub(r"\[(--.*?)\]", r"\1", text)))


def _check_path(word):
    path, _, test = word.partition("::")
    assert (ROOT / path).exists(), f"there is no {path}"
    assert not test or f"def {test}(" in (ROOT / path).read_text(), f"there is no {word}"


def _check_cli_arguments(arguments):
    command, context = cli, None
    while arguments or not isinstance(command, click.Group):
        # A group does not expose its subcommand's words, so each level is parsed as a command.
        is_group = isinstance(command, click.Group)
        context = command.context_class(command, parent=context)
        remaining = click.Command.parse_args(command, context, arguments)
        if not is_group or not remaining:
            return
        _, command, arguments = command.resolve_command(context, remaining)


def _check_make_targets(arguments):
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert {word for word in arguments if "=" not in word} <= {*targets}


def _check_python_arguments(arguments):
    if not arguments or "benchmarks.NAME" in arguments:
        return
    path = ROOT / (arguments[1].replace(".", "/") if arguments[0] == "-m" else arguments[0])
    main_path = path / "__main__.py" if path.is_dir() else path.with_suffix(".py")
    assert main_path.exists(), f"there is no {path.relative_to(ROOT)}"
    # The source is searched, since some programs import PyTorch before they parse options.
    _check_options(arguments, main_path.read_text())


def _check_installer_options(arguments):
    _check_options(arguments, _read_installer_help())


@cache
def _read_installer_help():
    return subprocess.check_output([ROOT / "deploy/install.sh", "--help"], text=True)


def _check_options(arguments, documentation):
    options = {word.partition("=")[0] for word in arguments if word.startswith("--")}
    assert options - {"--help", *re.findall(r"--[a-z][\w-]*", documentation)} == set()


_ARGUMENT_CHECKS = {
    "opl-cli": _check_cli_arguments,
    "make": _check_make_targets,
    "python": _check_python_arguments,
    "deploy/install.sh": _check_installer_options,
}
