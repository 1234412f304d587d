"""A real Flower SuperLink with TLS, and `flwr` commands against it, started as a user would."""

import asyncio
import json
import os
import re
import socket
import ssl
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil
import tomlkit
from aiohttp import ClientError, ClientSession, TCPConnector, web

from opl.daemon.config.roles import FLOWER_OFFLINE_ENVIRONMENT
from opl.daemon.federation.certificates import (
    CA_CERTIFICATE_FILENAME,
    SUPERLINK_CERTIFICATE_FILENAME,
    SUPERLINK_KEY_FILENAME,
    write_certificates,
)
from opl.lab.daemons import reserve_port, set_parent_death_signal
from opl.protocol.errors import UnavailableError
from opl.protocol.limits import MEBIBYTE

_START_TIMEOUT_SECONDS = 120.0
_POLL_INTERVAL_SECONDS = 0.1
_MAX_QUOTED_LOG_CHARACTERS = 500
_MAX_FLEET_CALL_BYTES = 16 * MEBIBYTE  # Flower splits arrays into smaller chunks
_ANSI_COLOUR_PATTERN = re.compile("\x1b\\[[0-9;]*m")


class SuperLinkProcess:
    """A `flower-superlink` process. As a context manager, it is started and then killed."""

    def __init__(self, home_directory: Path, certificate_directory: Path | None = None) -> None:
        """Use a free loopback port. By default, write new certificates into `home_directory`."""
        home_directory.mkdir(exist_ok=True)
        if certificate_directory is None:
            certificate_directory = home_directory
            write_certificates(certificate_directory, [])
        self._home_directory = home_directory
        self._certificate_directory = certificate_directory
        self._port = reserve_port()
        self.address = f"127.0.0.1:{self._port}"
        self.ca_certificate_path = certificate_directory / CA_CERTIFICATE_FILENAME
        self.log_path = home_directory / "superlink.log"
        self.process: psutil.Popen | None = None
        self.environment = {
            **os.environ,
            **FLOWER_OFFLINE_ENVIRONMENT,
            "FLWR_HOME": str(home_directory),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        }
        connection = {"address": self.address, "root-certificates": str(self.ca_certificate_path)}
        flower_config = {"superlink": {"default": "lab", "lab": connection}}
        (home_directory / "config.toml").write_text(tomlkit.dumps(flower_config))

    @property
    def node_settings(self) -> dict[str, Any]:
        """The settings that connect a node to this SuperLink."""
        return {
            "federation.superlink": self.address,
            "federation.certificate": str(self.ca_certificate_path),
        }

    def __enter__(self) -> "SuperLinkProcess":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self, *options: str) -> None:
        """Start the SuperLink with the additional `options`, and wait until it listens."""
        command = [
            "flower-superlink",
            "--host=127.0.0.1",
            f"--port={self._port}",
            f"--ssl-ca-certfile={self.ca_certificate_path}",
            f"--ssl-certfile={self._certificate_directory / SUPERLINK_CERTIFICATE_FILENAME}",
            f"--ssl-keyfile={self._certificate_directory / SUPERLINK_KEY_FILENAME}",
            "--disable-runtime-dependency-installation",
            *options,
        ]
        with self.log_path.open("ab") as log_file:
            self.process = self._spawn_process(command, log_file)
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection(("127.0.0.1", self._port)):
                return
            time.sleep(_POLL_INTERVAL_SECONDS)
        self.kill()
        log_tail = self.log_path.read_text()[-_MAX_QUOTED_LOG_CHARACTERS:]
        raise UnavailableError(f"the SuperLink did not start on port {self._port}: {log_tail}")

    def start_fleet_proxy(self, host: str, port: int) -> None:
        """Forward only the Fleet API's calls from `host` and `port`, until this process exits."""
        server_context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        server_context.load_cert_chain(
            self._certificate_directory / SUPERLINK_CERTIFICATE_FILENAME,
            self._certificate_directory / SUPERLINK_KEY_FILENAME,
        )
        client_context = ssl.create_default_context(cafile=self.ca_certificate_path)
        listener = socket.create_server((host, port))
        proxy = _run_fleet_proxy(listener, server_context, self.address, client_context)
        threading.Thread(target=asyncio.run, args=(proxy,), daemon=True).start()

    def kill(self) -> None:
        """Kill the SuperLink and all of its descendants."""
        superlink_process, self.process = self.process, None
        if superlink_process and superlink_process.poll() is None:
            for process in (superlink_process, *superlink_process.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            superlink_process.wait()

    def run_app(self, app_directory: Path, config: Mapping[str, object]) -> Iterator[str]:
        """Run a Flower app with the run config `config`, and yield the lines of its log."""
        arguments = ["run", str(app_directory), "--stream"]
        if config:
            assignments = " ".join(f"{key}={json.dumps(value)}" for key, value in config.items())
            arguments.append(f"--run-config={assignments}")
        return self.run_flwr_command(*arguments)

    def run_flwr_command(self, *arguments: str) -> Iterator[str]:
        """Run `flwr`, and yield the lines of its output without colour codes."""
        with self._spawn_process(["flwr", *arguments], subprocess.PIPE) as process:
            try:
                for line in process.stdout:
                    yield _ANSI_COLOUR_PATTERN.sub("", line.decode(errors="replace")).rstrip()
            finally:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def _spawn_process(self, command: list[str], stdout: IO[bytes] | int) -> psutil.Popen:
        return psutil.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=subprocess.STDOUT,
            cwd=self._home_directory,
            env={**self.environment, "PYTHONUNBUFFERED": "1"},
            preexec_fn=set_parent_death_signal,
        )


async def _run_fleet_proxy(
    listener: socket.socket,
    server_context: ssl.SSLContext,
    superlink_address: str,
    client_context: ssl.SSLContext,
) -> None:
    async def forward_call(request: web.Request) -> web.Response:
        url = f"https://{superlink_address}/v1/fleet/{request.match_info['name']}"
        try:
            content = await request.read()
            async with session.post(url, data=content, headers=request.headers) as response:
                body = await response.read()
        except ClientError:
            raise web.HTTPBadGateway from None
        return web.Response(body=body, status=response.status, headers=response.headers)

    application = web.Application(client_max_size=_MAX_FLEET_CALL_BYTES)
    application.router.add_post(r"/v1/fleet/{name:[\w-]+}", forward_call)
    runner = web.AppRunner(application)
    await runner.setup()
    # A kept connection could be closed by the SuperLink just as a call is sent on it.
    connector = TCPConnector(ssl=client_context, keepalive_timeout=1)
    async with ClientSession(connector=connector, auto_decompress=False) as session:
        await web.SockSite(runner, listener, ssl_context=server_context).start()
        await asyncio.Event().wait()
