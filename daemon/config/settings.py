"""The schema of a node's settings. `settings_file` reads and writes them."""

import re
import socket
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from opl.daemon.config.addresses import DEFAULT_PEER_PORT, parse_address
from opl.daemon.config.outputs import MqttSettings, WebhookSettings
from opl.daemon.config.password import validate_password_hash
from opl.daemon.config.privacy import PrivacySettings
from opl.daemon.config.roles import (
    AdaptationSettings,
    EdgeSettings,
    EnrichmentSettings,
    FederationSettings,
    TreeSettings,
)
from opl.daemon.config.sources import MAX_SOURCES, EventSettings, SourceName, SourceSettings
from opl.hwprobe.settings import HardwareSettings
from opl.protocol.base_models import SettingsTable
from opl.protocol.limits import MEBIBYTE
from opl.protocol.messages import NodeId
from opl.trainers.data.inventory import DataOptions
from opl.trainers.engines.options import DEFAULT_GPU_OPTIONS, DeviceName, GpuOptions
from opl.trainers.models.options import ModelSettings
from opl.trainers.strategies.options import LearningOptions

DEFAULT_DASHBOARD_PORT = 4766
LOOPBACK_HOST = "127.0.0.1"


def _validate_dashboard_host(host: str) -> str:
    try:
        return str(ip_address(host))
    except ValueError:
        raise ValueError(f"{host!r} is not an IP address, such as 127.0.0.1 or 0.0.0.0") from None


class DashboardSettings(SettingsTable):
    """The `[dashboard]` table."""

    enabled: bool = Field(default=True, description="Whether to serve the page and /metrics.")
    host: Annotated[str, AfterValidator(_validate_dashboard_host)] = Field(
        default=LOOPBACK_HOST,
        description="The address to listen on. Any other than loopback needs a password.",
    )
    port: int | None = Field(
        default=None,
        ge=0,
        le=65535,
        description=f"0 picks a free port. By default {DEFAULT_DASHBOARD_PORT}, "
        "or a free port if that is in use.",
    )
    password_hash: Annotated[str, AfterValidator(validate_password_hash)] = Field(
        default="", description="Written by `opl-cli dashboard share`."
    )
    queue_mb: int = Field(
        default=128,
        ge=0,
        le=100_000,
        description="Disk space for the review queue, and the most it writes in a day, in MiB.",
    )

    @model_validator(mode="after")
    def _validate_password_for_host(self) -> "DashboardSettings":
        if not self.password_hash and not ip_address(self.host).is_loopback:
            raise ValueError(f"host {self.host} needs a password; run `opl-cli dashboard share`")
        return self


def _validate_bluetooth_setting(value: object) -> object:
    """Return the adapter mode, reading the TOML booleans as "on" and "off"."""
    mode = str(value).lower()
    mode = {"true": "on", "false": "off"}.get(mode, mode)
    if not re.fullmatch("auto|on|off|hci[0-9]+", mode):
        raise ValueError(f"{value!r} is not auto, on, off or an adapter such as hci0")
    return mode


def _validate_peer_address(address: str) -> str:
    parse_address(address)
    return address


class NetworkSettings(SettingsTable):
    """The `[network]` table."""

    interfaces: tuple[str, ...] = Field(
        default=(), description='Where to listen and advertise, such as ["wlan0"]. Empty for all.'
    )
    port: int | None = Field(
        default=None,
        ge=0,
        le=65535,
        description=f"0 picks a free port. By default {DEFAULT_PEER_PORT}, "
        "or a free port if that is in use.",
    )
    peers: tuple[Annotated[str, AfterValidator(_validate_peer_address)], ...] = Field(
        default=(), description="Peers that mDNS cannot find, as HOST or HOST:PORT."
    )
    mdns: bool = Field(
        default=True, description="Whether to find peers over IP, with mDNS and broadcasts."
    )
    bluetooth: Annotated[str, BeforeValidator(_validate_bluetooth_setting)] = Field(
        default="auto",
        description="on, off, or an adapter such as hci1. "
        "`auto` is on unless network.interfaces is set.",
    )
    blocked: tuple[NodeId, ...] = Field(
        default=(),
        description="IDs of peers with which nothing is exchanged. `opl-cli peers block` adds one.",
    )


class EngineSettings(SettingsTable):
    """The `[engine]` table."""

    name: Literal["ort", "ort-training"] = Field(
        default="ort", description="For `ort-training`, run `opl-cli engine install` first."
    )
    threads: int | None = Field(
        default=None, ge=1, le=256, description="By default, one for each usable core."
    )
    environment: Path = Field(
        default=Path("~/.local/share/opl/ort-training"),
        description="The Python environment of the `ort-training` engine.",
    )
    device: DeviceName = Field(
        default="auto", description="`auto` uses an NVIDIA GPU where that is measured to be faster."
    )
    gpu_memory_megabytes: int = Field(
        default=DEFAULT_GPU_OPTIONS.arena_bytes // MEBIBYTE,
        ge=64,
        le=2047,  # ONNX Runtime holds the size of an arena's first region in 32 bits
        description="GPU memory for activations, in each process that uses the GPU.",
    )

    @property
    def gpu_options(self) -> GpuOptions:
        return GpuOptions(self.device, self.gpu_memory_megabytes * MEBIBYTE)


class PredictionSettings(SettingsTable):
    """The `[prediction]` table."""

    false_alarm_rate: float | None = Field(
        default=None,
        ge=1e-6,
        le=0.5,
        description="The share of familiar inputs to mark unknown. "
        "By default 0.05, or 0.01 for a model with one label.",
    )


class StorageSettings(SettingsTable):
    """The `[storage]` table."""

    cache_mb: int = Field(
        default=256, ge=0, description="Disk space for shards that no stored model uses, in MiB."
    )
    versions: int = Field(default=8, ge=2, le=1000, description="Model versions kept for rollback.")
    summaries: int = Field(
        default=100,
        ge=1,
        description="Summaries of absent peers to keep. A label's last one is always kept.",
    )
    history: int = Field(
        default=5000,
        ge=10,
        le=1_000_000,
        description="History events kept, and rows of each kind of measurement.",
    )


class Settings(SettingsTable):
    """The whole of opl.toml."""

    name: str = Field(
        default_factory=socket.gethostname,
        min_length=1,
        max_length=128,
        description="The name that peers show for this node. By default, the host's name.",
    )
    data: DataOptions = Field(default_factory=DataOptions)
    model: ModelSettings = Field(default_factory=ModelSettings)
    learning: LearningOptions = Field(default_factory=LearningOptions)
    privacy: PrivacySettings = Field(default_factory=PrivacySettings)
    prediction: PredictionSettings = Field(default_factory=PredictionSettings)
    sources: dict[SourceName, SourceSettings] = Field(default_factory=dict, max_length=MAX_SOURCES)
    events: EventSettings = Field(default_factory=EventSettings)
    mqtt: MqttSettings = Field(default_factory=MqttSettings)
    webhook: WebhookSettings = Field(default_factory=WebhookSettings)
    adaptation: AdaptationSettings = Field(default_factory=AdaptationSettings)
    enrichment: EnrichmentSettings = Field(default_factory=EnrichmentSettings)
    federation: FederationSettings = Field(default_factory=FederationSettings)
    edge: EdgeSettings = Field(default_factory=EdgeSettings)
    tree: TreeSettings = Field(default_factory=TreeSettings)
    engine: EngineSettings = Field(default_factory=EngineSettings)
    network: NetworkSettings = Field(default_factory=NetworkSettings)
    dashboard: DashboardSettings = Field(default_factory=DashboardSettings)
    storage: StorageSettings = Field(default_factory=StorageSettings)
    hardware: HardwareSettings = Field(default_factory=HardwareSettings)

    @property
    def has_outside_labels(self) -> bool:
        """Whether a server may bring labels that no node of the fleet holds."""
        return bool(self.federation.superlink or self.edge.join or self.enrichment.server)

    @model_validator(mode="after")
    def _validate_roles(self) -> "Settings":
        self.edge.validate_with_superlink(self.federation.superlink)
        return self
