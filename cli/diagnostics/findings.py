"""The input and the output of a diagnostic check."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from opl.daemon.config.node_directory import NodeDirectory

if TYPE_CHECKING:
    from opl.daemon.api_types import Status
    from opl.daemon.config.settings import Settings

FindingLevel = Literal["ok", "warning", "failure"]  # with a warning, the node still works


@dataclass(frozen=True)
class DiagnosticContext:
    """The node that a check examines."""

    settings: "Settings"
    directory: NodeDirectory | None  # None when only the board is checked
    status: "Status | None"  # None unless the daemon is running


@dataclass(frozen=True)
class DiagnosticFinding:
    """One result of a check. `fix` tells the user what to do, and is empty at level "ok"."""

    level: FindingLevel
    detail: str
    fix: str = ""
