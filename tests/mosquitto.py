"""A real mosquitto broker on loopback, which a test can stop and start again."""

import getpass
import shutil
import socket
import subprocess
from contextlib import ExitStack

import pytest

from opl.lab.daemons import reserve_port
from tests.system.driver import wait_until
from tests.system.host_services import run_background_process

USERNAME = "board"

MOSQUITTO_PATH = shutil.which("mosquitto") or shutil.which("mosquitto", path="/usr/sbin")

requires_mosquitto = pytest.mark.skipif(not MOSQUITTO_PATH, reason="mosquitto is not installed")


class Mosquitto:
    """With `password`, only `USERNAME` may connect. `acl` is the text of an access control file."""

    def __init__(self, directory, password="", use_tls=False, acl="", port=0):
        directory = directory / "mosquitto"
        directory.mkdir(parents=True)
        self.port = port or reserve_port()
        scheme, user = "mqtts" if use_tls else "mqtt", f"{USERNAME}@" if password else ""
        self.url = f"{scheme}://{user}127.0.0.1:{self.port}"
        self.certificate_path = directory / "ca.crt" if use_tls else None
        self._config_path = directory / "mosquitto.conf"
        self._process_stack = ExitStack()

        lines = [f"user {getpass.getuser()}", f"listener {self.port} 127.0.0.1"]
        lines += [f"allow_anonymous {str(not password).lower()}", "set_tcp_nodelay true"]
        if password:
            password_path = directory / "passwords"
            command = ["mosquitto_passwd", "-b", "-c", password_path, USERNAME, password]
            subprocess.run(command, check=True)
            lines.append(f"password_file {password_path}")
        if use_tls:
            from opl.daemon.federation.certificates import write_certificates

            write_certificates(directory, ())
            lines += [f"certfile {directory}/superlink.crt", f"keyfile {directory}/superlink.key"]
        if acl:
            (directory / "acl").write_text(acl)
            lines.append(f"acl_file {directory}/acl")
        self._config_path.write_text("\n".join([*lines, ""]))

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self._process_stack.enter_context(
            run_background_process(
                MOSQUITTO_PATH, "-c", self._config_path, stderr=subprocess.DEVNULL
            )
        )
        wait_until(self._is_listening, timeout=20)

    def stop(self):
        self._process_stack.close()

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
