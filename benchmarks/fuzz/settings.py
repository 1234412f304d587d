"""Fuzz target for opl.toml, `--set` values, `OPL_*` variables, lab scenarios and quiet hours."""

from functools import partial
from pathlib import Path

from benchmarks.fuzz import FuzzParser
from opl.daemon.config.settings_file import (
    build_settings,
    load_settings,
    parse_assignments,
    resolve_relative_paths,
    update_settings_file,
)
from opl.lab.scenario import DEMO_SCENARIO_PATH, Scenario

SETTINGS_SEED = b"""# The shed
name = "shed"
model = { source = "~/m.onnx", size = [32, 32], mean = 0.5 }
engine.threads = 2

[data]
path = "photos"
share = ["cat", 7]

[learning]
blocks = "all"
rate = 1e-3

[network]
port = 0x10  # any
peers = ["pi.local:4765", '[::1]']

[hardware]
quiet_hours = \"""22:00-07:00\"""
"""
ASSIGNMENT_SEEDS = [
    b'network.port=0\nlearning.goal=["a", "b"]\ndata.path=~/x',
    b"engine={threads=1}",
]
ENVIRONMENT_SEED = b'OPL_NETWORK_PORT=0\nOPL_NAME=shed\nOPL_DATA__SHARE=["a"]\nOPL_NODE=x'


def decode_lines(content: bytes) -> list[str]:
    """Decode `content` as Python decodes command-line arguments, and split it into lines."""
    return content.decode(errors="surrogateescape").split("\n")


def check_settings_file(path: Path, content: bytes) -> None:
    path.write_bytes(content)
    load_settings(path, {}).model_dump_json()


def check_assignments(path: Path, content: bytes) -> None:
    path.write_bytes(SETTINGS_SEED)
    changes = parse_assignments(decode_lines(content))
    update_settings_file(path, resolve_relative_paths(changes, path.parent))
    load_settings(path, {}).model_dump_json()


def check_environment(path: Path, content: bytes) -> None:
    path.write_bytes(b"")
    assignments = (line.partition("=") for line in decode_lines(content))
    load_settings(path, {name: value for name, _, value in assignments})


def check_scenario(path: Path, content: bytes) -> None:
    path.write_bytes(content)
    Scenario.from_file(path)


def check_quiet_hours(content: bytes) -> None:
    build_settings({"hardware.quiet_hours": decode_lines(content)[0]})


def create_parsers(scratch_directory: Path) -> list[FuzzParser]:
    path = scratch_directory / "opl.toml"
    return [
        FuzzParser("file", partial(check_settings_file, path), [SETTINGS_SEED]),
        FuzzParser("assignments", partial(check_assignments, path), ASSIGNMENT_SEEDS),
        FuzzParser("variables", partial(check_environment, path), [ENVIRONMENT_SEED]),
        FuzzParser("scenario", partial(check_scenario, path), [DEMO_SCENARIO_PATH.read_bytes()]),
        FuzzParser("quiet-hours", check_quiet_hours, [b"22:00-07:00"]),
    ]
