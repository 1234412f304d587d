"""Running the diagnostic checks. A failed check does not stop the later ones."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress

from opl.cli.diagnostics import board_checks, network_checks, node_checks
from opl.cli.diagnostics.findings import DiagnosticContext, DiagnosticFinding
from opl.cli.diagnostics.prediction_check import check_prediction
from opl.daemon.client import Client
from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.settings_file import load_settings, load_standalone_settings
from opl.protocol.errors import InvalidInputError, OplError, format_error

_STATUS_TIMEOUT_SECONDS = 30.0
_BLUETOOTH_START_SECONDS = 10.0
_POLL_INTERVAL_SECONDS = 0.2
_CHECKS: dict[str, Callable[[DiagnosticContext], Iterator[DiagnosticFinding]]] = {
    "settings": node_checks.check_configuration,
    "multicast": network_checks.check_multicast,
    "ports": network_checks.check_ports,
    "bluetooth": board_checks.check_bluetooth,
    "sensors": board_checks.check_sensors,
    "cores": board_checks.check_cores,
    "engine": board_checks.check_engine,
    "prediction": check_prediction,
    "disk": node_checks.check_disk,
    "data": node_checks.check_data,
}


def load_context(directory: NodeDirectory | None) -> DiagnosticContext:
    """Load the node's settings, and the status of its daemon once Bluetooth has started."""
    if directory is None:
        return DiagnosticContext(load_standalone_settings(()), None, None)
    settings = load_settings(directory.settings_path)
    status = None
    deadline = time.monotonic() + _BLUETOOTH_START_SECONDS
    with suppress(OplError), Client(directory.path, _STATUS_TIMEOUT_SECONDS) as client:
        while (status := client.status())[
            "bluetooth"
        ] == "starting" and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL_SECONDS)
    return DiagnosticContext(settings, directory, status)


def run_diagnostics(
    directory: NodeDirectory | None, check_names: Collection[str] = ()
) -> Iterator[tuple[str, DiagnosticFinding]]:
    """Yield each finding of `check_names`, or of all checks, with its check's name.

    Without `directory`, check only the board.
    """
    if unknown_names := set(check_names) - _CHECKS.keys():
        raise InvalidInputError(
            f"there is no check {min(unknown_names)!r:.40}; the checks are {', '.join(_CHECKS)}"
        )
    try:
        context = load_context(directory)
    except (OplError, OSError) as error:
        fix = "correct the settings and run `opl-cli doctor` again; every other check needs them"
        yield "settings", DiagnosticFinding("failure", format_error(error), fix)
        return
    for check_name, run_check in _CHECKS.items():
        if check_names and check_name not in check_names:
            continue
        try:
            for finding in run_check(context):
                yield check_name, finding
        except (OplError, OSError) as error:
            if isinstance(error, PermissionError):
                fix = "run `opl-cli doctor` as the node's owner"
            else:
                fix = "correct this error and run `opl-cli doctor` again"
            yield check_name, DiagnosticFinding("failure", format_error(error), fix)
