"""The roles' tables in opl.toml. A node imports nothing else of a role that is disabled."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from opl.daemon.config.addresses import add_default_port
from opl.protocol.base_models import SettingsTable
from opl.protocol.limits import MAX_LABELS
from opl.protocol.schema import Label
from opl.trainers.federation.selection_options import SelectionOptions

DEFAULT_ENRICHMENT_PORT = 4767
ENRICHMENT_CREDENTIAL_FILENAME = "enrichment.pem"
# Weights computed from fewer samples of a label would reveal too much about each sample.
MIN_CONTEXT_SAMPLES_PER_LABEL = 3

DEFAULT_SUPERLINK_PORT = 8000
FLOWER_MISSING_MESSAGE = (
    "federation.superlink needs Flower, on Python 3.11 or later: run "
    "`sudo deploy/install.sh --flower`, or `pip install '.[flower]'` in opl's checkout"
)
# Disables Flower's telemetry and update check.
FLOWER_OFFLINE_ENVIRONMENT = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}

MAX_EDGE_ROUNDS = 1000
ANY_EDGE = "any"


def _create_address_validator(default_port: int) -> AfterValidator:
    """Return a validator that appends `default_port` if needed, and allows an empty address."""
    return AfterValidator(lambda address: address and add_default_port(address, default_port))


_EnrichmentAddress = Annotated[str, _create_address_validator(DEFAULT_ENRICHMENT_PORT)]
_SuperLinkAddress = Annotated[str, _create_address_validator(DEFAULT_SUPERLINK_PORT)]


class AdaptationSettings(SettingsTable):
    """The `[adaptation]` table."""

    automatic: bool = Field(
        default=True, description="Whether to adapt automatically when the node's own data drifts."
    )


class EnrichmentSettings(SettingsTable):
    """The `[enrichment]` table, for both the client and the server."""

    server: _EnrichmentAddress = Field(
        default="", description="The enrichment server to use: HOST or HOST:PORT."
    )
    credential: Path | None = Field(
        default=None,
        description="The credential that the server issued. "
        f"By default, {ENRICHMENT_CREDENTIAL_FILENAME} in the node's directory.",
    )
    automatic: bool = Field(
        default=True,
        description="Whether to enrich automatically when a context is new and scarce.",
    )
    scarce: int = Field(
        default=20,
        ge=MIN_CONTEXT_SAMPLES_PER_LABEL,
        description="The maximum number of new samples of a label that counts as scarce.",
    )
    quiet_seconds: float = Field(
        default=10, ge=0, description="Samples that arrive within this interval are one context."
    )
    send_trained_trunk: bool = Field(
        default=False,
        description="Whether the server may receive a trunk that was trained on the fleet's data.",
    )
    listen: _EnrichmentAddress = Field(
        default="", description="Serve this node's data as a pool, at HOST or HOST:PORT."
    )
    directories: int = Field(
        default=8,
        ge=1,
        le=1000,
        description="The number of trunks whose directories a server caches.",
    )


class FederationSettings(SettingsTable):
    """The `[federation]` table."""

    superlink: _SuperLinkAddress = Field(
        default="", description="The Flower SuperLink to connect to: HOST or HOST:PORT."
    )
    certificate: Path | None = Field(
        default=None,
        description="The authority that signed the SuperLink's certificate, as PEM. "
        "By default, the public authorities.",
    )
    insecure: bool = Field(
        default=False, description="Whether to connect without TLS, and ignore the certificate."
    )
    labels: tuple[Label, ...] = Field(
        default=(),
        max_length=MAX_LABELS,
        description="The labels in the order of the head's rows, if the server sends none.",
    )


class EdgeSettings(SelectionOptions):
    """The `[edge]` table, for both an edge and the members of its group."""

    enabled: bool = Field(
        default=False, description="Whether this Flower client aggregates a group of neighbours."
    )
    rounds: int = Field(
        default=16,
        ge=1,
        le=MAX_EDGE_ROUNDS,
        description="The number of group rounds in each of the server's rounds.",
    )
    join: str = Field(
        default="",
        max_length=128,
        description=f'The edge to train for, by name or ID, or "{ANY_EDGE}". '
        "Updates from this node's shared data then go to that edge's server.",
    )

    def validate_with_superlink(self, superlink: str) -> None:
        """Raise ValueError if this table conflicts with `federation.superlink`."""
        if self.enabled and not superlink:
            raise ValueError("edge.enabled needs federation.superlink, which is not set")
        if self.join and superlink:
            raise ValueError(
                "set edge.join or federation.superlink, not both: the node would count twice "
                f"(got {self.join!r} and {superlink!r})"
            )


class TreeSettings(SettingsTable):
    """The `[tree]` table. This role sends samples between nodes, so it is off by default."""

    serve: bool = Field(
        default=False, description="Whether to run nodes of trees, on members' samples."
    )
    send: bool = Field(
        default=False, description="Whether to deploy a tree, and send samples to its boards."
    )
