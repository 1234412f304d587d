"""Base classes of the pydantic models that validate data from outside the process."""

from pydantic import BaseModel, ConfigDict


class FrozenModel(BaseModel):
    """An immutable model that rejects NaN and infinity.

    Unknown fields are ignored, so that a later release can add fields.
    """

    # Building validators on first use keeps unused ones out of start-up time and memory.
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


class SettingsTable(FrozenModel):
    """A table of a TOML file that users write, in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
