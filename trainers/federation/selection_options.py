"""The settings of client selection, for an edge or a Flower server."""

from typing import Literal

from pydantic import Field

from opl.protocol.base_models import SettingsTable


class SelectionOptions(SettingsTable):
    """The selection method, and the limits of a round."""

    selection: Literal["fedcs", "fedmccs", "all"] = Field(
        default="fedcs",
        description="Clients to prefer: the fastest (fedcs), or holders of rare labels (fedmccs).",
    )
    deadline: float | None = Field(
        default=None,
        gt=0,
        description="Seconds for a round. The default maximises the samples trained per second.",
    )
    most: int | None = Field(
        default=None, ge=1, description="Maximum number of clients in a round."
    )
    joules: float | None = Field(
        default=None, gt=0, description="Maximum energy for one client in a round, in joules."
    )
