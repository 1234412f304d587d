"""The outcome of an adaptation. The daemon imports this module, so it must not import ONNX."""

from typing import Literal, TypeAlias, get_args

from pydantic import Field

from opl.protocol.base_models import FrozenModel

ShiftType: TypeAlias = Literal["input", "feature", "output"]

SHIFT_TYPES: tuple[ShiftType, ...] = get_args(ShiftType)
MIN_ADAPTATION_SAMPLES = 40  # fewer cannot distinguish a shift from sampling noise


class AdaptationOutcome(FrozenModel):
    """The shifts that an adaptation detected, and the changes that it made to the model."""

    shifts: tuple[ShiftType, ...] = ()
    reasons: tuple[str, ...] = ()
    changed: bool = False
    relabelled: dict[str, str] = Field(default_factory=dict)  # from old prediction to new
    renormalised: bool = False
    corrected: bool = False  # the head was refitted
    blocks: tuple[str, ...] = ()  # selected for training, together with the head
    trained: bool = False  # also false if no epoch improved on the initial model
    epochs: int = 0
    labels: tuple[str, ...] = ()  # of the samples that were used
    samples: int = 0
    # The accuracies' sample count: the validation samples if the model changed, otherwise all.
    judged: int = 0
    accuracy_before: float | None = None
    accuracy_after: float | None = None

    @property
    def action_description(self) -> str:
        actions = []
        if self.relabelled:
            actions.append(f"exchanged {len(self.relabelled)} labels")
        if self.renormalised:
            actions.append("measured the normalisation statistics again")
        if self.trained:
            actions.append(f"trained {' and '.join(self.blocks) or 'the head'}")
        if self.corrected:
            actions.append("corrected the head")
        return ", ".join(actions) or "left the model unchanged"

    @property
    def shift_description(self) -> str:
        return f"{' and '.join(self.shifts)} shift"
