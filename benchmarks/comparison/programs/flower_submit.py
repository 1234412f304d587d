"""Submits `flower_app` with `flwr run` once the SuperLink listens. Its argument is the port."""

import os
import sys

from benchmarks.comparison.programs import run_files
from benchmarks.comparison.programs.ports import wait_for_port

_PYPROJECT = """
[project]
name = "five-boards"
version = "1.0.0"

[tool.flwr.app]
publisher = "opl"

[tool.flwr.app.components]
serverapp = "app:server_app"
clientapp = "app:client_app"
"""
_APP_MODULE = f"""
from {__package__} import flower_app

server_app = flower_app.server_app
client_app = flower_app.client_app
"""
_CONFIG_TEMPLATE = """
[superlink]
default = "benchmark"

[superlink.benchmark]
address = "127.0.0.1:{port}"
insecure = true
"""


def main() -> None:
    port = int(sys.argv[1])
    app_directory = run_files.get_run_directory() / "app"
    app_directory.mkdir()
    (app_directory / "pyproject.toml").write_text(_PYPROJECT)
    (app_directory / "app.py").write_text(_APP_MODULE)
    flower_home = run_files.get_run_directory() / "submitter"
    flower_home.mkdir()
    (flower_home / "config.toml").write_text(_CONFIG_TEMPLATE.format(port=port))
    os.environ["FLWR_HOME"] = str(flower_home)
    from flwr.cli.app import app as run_flower_cli

    wait_for_port(port)
    run_flower_cli(["run", str(app_directory), "benchmark"])


if __name__ == "__main__":
    main()
