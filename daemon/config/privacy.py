"""The `[privacy]` table, and the mode that applies to a node."""

from typing import TYPE_CHECKING

from pydantic import Field

from opl.protocol.base_models import SettingsTable
from opl.protocol.limits import MIN_SHARED_SAMPLES
from opl.protocol.tokens import FleetMode
from opl.trainers.models.options import FROZEN_SOURCES, HUB_PREFIX

if TYPE_CHECKING:
    from opl.daemon.config.settings import Settings
    from opl.trainers.core.model import Architecture


class PrivacySettings(SettingsTable):
    """The `[privacy]` table."""

    mode: FleetMode | None = Field(
        default=None,
        description="With private, peers get only protected summaries of a verified model. With "
        "trusted, they may train on this node's samples, and could recover them. By default, the "
        "fleet's mode.",
    )
    min_samples: int = Field(
        default=MIN_SHARED_SAMPLES,
        ge=1,
        le=MIN_SHARED_SAMPLES,
        description="The fewest samples that a shared label, or a change of one, may cover. "
        f"In private mode it is always {MIN_SHARED_SAMPLES}.",
    )


def resolve_privacy_mode(
    settings: "Settings", architecture: "Architecture | None" = None
) -> FleetMode:
    """Return `privacy.mode`, or if it is not set, `trusted` exactly if the model needs training.

    It is not set in a new fleet, or in one whose token has no mode. `architecture` is that of the
    initial model. Without it, a model in a file counts as one that needs training.
    """
    if settings.privacy.mode:
        return settings.privacy.mode
    learning, source = settings.learning, settings.model.source or "small"
    if architecture:
        is_trained = bool(learning.get_trained_blocks(architecture))
    elif learning.blocks is not None:
        is_trained = bool(learning.blocks)
    else:
        is_trained = not (source in FROZEN_SOURCES or source.startswith(HUB_PREFIX))
    return "trusted" if is_trained or learning.strategy != "auto" else "private"


def get_min_shared_samples(settings: "Settings") -> int:
    is_trusted = resolve_privacy_mode(settings) == "trusted"
    return settings.privacy.min_samples if is_trusted else MIN_SHARED_SAMPLES
