"""A container's entry point: `opl-cli init` with its arguments on the first start, then `opld`."""

import os
import subprocess
import sys
from pathlib import Path

from opl.daemon.config.node_directory import NodeDirectory

_TOKEN_SECRET_PATH = Path("/run/secrets/opl_token")
_PASSWORD_SECRET_PATH = Path("/run/secrets/opl_password")


def main() -> None:
    directory = NodeDirectory(Path(os.environ["OPL_NODE"]))
    if not directory.settings_path.exists():
        if _TOKEN_SECRET_PATH.exists():
            os.environ["OPL_JOIN"] = _TOKEN_SECRET_PATH.read_text()
        _run_cli("init", str(directory.path), *sys.argv[1:])
    if _PASSWORD_SECRET_PATH.exists():
        password = _PASSWORD_SECRET_PATH.read_text()
        _run_cli("dashboard", "share", "--password-stdin", stdin_text=password)
    os.environ.pop("OPL_JOIN", None)
    os.execvp("opld", ["opld", str(directory.path)])


def _run_cli(*arguments: str, stdin_text: str = "") -> None:
    """Run `opl-cli`, and exit with its status if it fails."""
    result = subprocess.run(
        ["opl-cli", *arguments], input=stdin_text.encode(), stdout=subprocess.DEVNULL
    )
    if result.returncode:
        sys.exit(result.returncode)


if __name__ == "__main__":
    main()
