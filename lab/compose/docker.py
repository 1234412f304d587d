"""Running Docker and Compose commands, and controlling the link of a lab's container."""

import json
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from opl.protocol.errors import InvalidInputError, UnavailableError

DASHBOARD_PORT = 4766

_MAX_QUOTED_LINES = 3

# $1 is the device, and $2 the rate. Only egress traffic can be shaped, so ingress traffic is
# redirected through an ifb device.
_SET_RATE_LIMIT_SCRIPT = """
ip link show inward || ip link add inward up type ifb
tc qdisc del dev $1 ingress || true
tc qdisc add dev $1 ingress
tc filter add dev $1 parent ffff: u32 match u32 0 0 action mirred egress redirect dev inward
for device in $1 inward; do
    tc qdisc replace dev $device root tbf rate $2 burst 16kb latency 200ms
done
"""
_REMOVE_RATE_LIMIT_SCRIPT = (
    "tc qdisc del dev $1 root; tc qdisc del dev $1 ingress; ip link del inward"
)


def run_docker(*arguments: str | Path) -> str:
    """Run `docker` and return its standard output. A failure raises `UnavailableError`."""
    return _run_command("docker", *arguments)


def run_compose(compose_file: Path, project_name: str, *arguments: str) -> str:
    project_options = ("--file", compose_file, "--project-name", project_name)
    return _run_command(*_find_compose_command(), *project_options, *arguments)


def build_image(
    checkout: Path, image: str, base_image: str | None, *, include_flower: bool
) -> None:
    options: list[str | Path] = ["--tag", image, "--file", checkout / "deploy/Dockerfile"]
    if base_image:
        options += ["--build-arg", f"BASE={base_image}"]
    if include_flower:
        options += ["--build-arg", "EXTRA=flower"]
    # Without a value, Docker takes the variable from the environment if it is set.
    options += ["--build-arg", "PIP_INDEX_URL"]
    run_docker("build", "--force-rm", *options, checkout)


def get_last_log_line(container_id: str) -> str:
    command = ["docker", "logs", "--tail", "1", container_id]
    result = subprocess.run(command, capture_output=True, errors="replace")
    return (result.stderr or result.stdout).strip()


@cache
def _find_compose_command() -> tuple[str, ...]:
    """Return Compose's command: a plugin in Docker's packages, and a program in Debian's."""
    with suppress(UnavailableError):
        run_docker("compose", "version")
        return "docker", "compose"
    return ("docker-compose",)


def _run_command(*command: str | Path) -> str:
    for program in ("docker", str(command[0])):
        if not shutil.which(program):
            raise UnavailableError(
                f"the lab needs Docker with Compose, and {program} is not installed"
            )
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
    )
    if result.returncode:
        lines = (result.stderr.strip() or result.stdout.strip()).splitlines()
        cause = "; ".join(line.strip() for line in lines[-_MAX_QUOTED_LINES:])
        raise UnavailableError(f"{command[0]} failed with status {result.returncode}: {cause}")
    return result.stdout


@dataclass(frozen=True)
class LabContainer:
    """A lab's container. The properties are a snapshot from `docker inspect`."""

    inspect_data: dict[str, Any]
    network_name: str

    @property
    def id(self) -> str:
        return str(self.inspect_data["Id"])

    @property
    def name(self) -> str:
        return str(self.inspect_data["Config"]["Labels"]["com.docker.compose.service"])

    @property
    def is_running(self) -> bool:
        return bool(self.inspect_data["State"]["Status"] == "running")

    @property
    def has_exited(self) -> bool:
        return bool(self.inspect_data["State"]["Status"] == "exited")

    @property
    def is_connected(self) -> bool:
        return self.network_name in self.inspect_data["NetworkSettings"]["Networks"]

    @property
    def dashboard_address(self) -> str | None:
        ports = self.inspect_data["NetworkSettings"]["Ports"] or {}
        bindings = ports.get(f"{DASHBOARD_PORT}/tcp")
        return f"127.0.0.1:{bindings[0]['HostPort']}" if bindings else None

    def run_cli_json(self, *arguments: str) -> Any:
        """Run `opl-cli --json` in the container, and return the parsed output."""
        return json.loads(run_docker("exec", self.id, "opl-cli", "--json", *arguments))

    def get_rate_limit_mbps(self) -> float | None:
        """Return the link's rate limit, or None if it has none."""
        for qdisc in json.loads(run_docker("exec", self.id, "tc", "-json", "qdisc", "show")):
            if qdisc["kind"] == "tbf":
                bytes_per_second: float = qdisc["options"]["rate"]
                return 8 * bytes_per_second / 1e6
        return None

    def set_rate_limit(self, mbps: float) -> None:
        """Limit the link to `mbps` in each direction."""
        if not self.is_connected:
            raise InvalidInputError(
                f"{self.name} is disconnected; run `opl-cli compose restore {self.name}` first"
            )
        self._run_network_script(_SET_RATE_LIMIT_SCRIPT, f"{round(mbps * 1e6)}bit")

    def disconnect_link(self) -> None:
        if self.is_connected:
            self._remove_rate_limit()
            run_docker("network", "disconnect", self.network_name, self.id)

    def restore_link(self) -> None:
        """Undo `disconnect_link` or `set_rate_limit`."""
        if self.is_connected:
            self._remove_rate_limit()
        else:
            run_docker("network", "connect", "--alias", self.name, self.network_name, self.id)

    def _remove_rate_limit(self) -> None:
        if self.is_running and self.get_rate_limit_mbps():
            self._run_network_script(_REMOVE_RATE_LIMIT_SCRIPT)

    def _run_network_script(self, script: str, *arguments: str) -> None:
        """Run `script` with the network device and `arguments` as its parameters.

        The node has no capabilities, so a second container runs it in the same network namespace.
        """
        devices = run_docker("exec", self.id, "ls", "/sys/class/net").split()
        device = next(name for name in devices if name.startswith("eth"))
        options = ("--rm", f"--network=container:{self.id}", "--entrypoint=sh")
        privileges = ("--user=0", "--cap-drop=ALL", "--cap-add=NET_ADMIN")
        shell_arguments = ("-ec", script, "sh", device, *arguments)
        run_docker("run", *options, *privileges, self.inspect_data["Image"], *shell_arguments)
