"""The paths of an installation.

opl.service and `opl-cli` name some of them too. Installed releases depend on them, so they must not
change.
"""

from dataclasses import dataclass
from pathlib import Path

SERVICE_USER = "opl"
CHECKOUT_DIRECTORY = Path(__file__).resolve().parents[2]
INSTALLER_LOCK_FILE = Path("/run/opl-installer.lock")

INSTALL_DIRECTORY = Path("/opt/opl")
RELEASES_DIRECTORY = INSTALL_DIRECTORY / "releases"
CURRENT_RELEASE_LINK = INSTALL_DIRECTORY / "current"
# The wheel from --runtime, which upgrades install again.
RUNTIME_WHEEL_DIRECTORY = INSTALL_DIRECTORY / "runtime"
# One symbolic link to each directory on which the service's user was given an ACL entry.
ACL_GRANTS_DIRECTORY = INSTALL_DIRECTORY / "opened"
COMMAND_LINKS = (Path("/usr/local/bin/opl-cli"), Path("/usr/local/bin/opld"))

UNIT_DIRECTORY = Path("/etc/systemd/system")
SLICE_NAME = "system-opl.slice"
STATE_DIRECTORY = Path("/var/lib")
CACHE_DIRECTORY = Path("/var/cache/opl")
SERVICE_HOME_DIRECTORY = STATE_DIRECTORY / "opl"


@dataclass(frozen=True)
class ServiceNode:
    """The paths of one of the board's nodes. `name` is the value of --node, and may be empty."""

    name: str = ""

    @property
    def service_name(self) -> str:
        return f"opl@{self.name}" if self.name else "opl"

    @property
    def directory(self) -> Path:
        return STATE_DIRECTORY / self.service_name

    @property
    def settings_file(self) -> Path:
        return self.directory / "opl.toml"

    @property
    def unit_file(self) -> Path:
        """Named nodes share one template."""
        return UNIT_DIRECTORY / ("opl@.service" if self.name else "opl.service")

    @property
    def data_drop_in_file(self) -> Path:
        return UNIT_DIRECTORY / f"{self.service_name}.service.d/data.conf"

    @property
    def device_drop_in_file(self) -> Path:
        return self.data_drop_in_file.with_name("devices.conf")

    @property
    def is_initialised(self) -> bool:
        return self.settings_file.exists()

    @property
    def is_installed(self) -> bool:
        return (self.device_drop_in_file if self.name else self.unit_file).exists()
