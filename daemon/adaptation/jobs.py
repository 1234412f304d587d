"""The worker jobs that detect drift and adapt a model, and their result."""

from opl.daemon.worker.jobs import RoleJob
from opl.protocol.base_models import FrozenModel
from opl.trainers.adaptation.outcome import AdaptationOutcome


class SaveDriftReferenceJob(RoleJob[None]):
    """Save the current data as the `DriftReference`. Samples added after it count as new.

    The payload holds the array `means`: the mean features of each label of `counts`, in order.
    """

    role_name = "adaptation"

    model_id: str
    counts: dict[str, int]


class AdaptationResult(FrozenModel):
    new_sample_count: int
    outcome: AdaptationOutcome | None = None  # None if no adaptation was attempted
    model_id: str = ""  # of the adapted model in the blob store, or "" if nothing changed


class AdaptationJob(RoleJob[AdaptationResult]):
    """The base of the jobs that adapt a model to the node's own data."""

    role_name = "adaptation"

    model_id: str
    candidate_blocks: tuple[str, ...] | None  # that may change; None allows all


class AdaptOnDriftJob(AdaptationJob):
    """Adapt to the new samples if there are at least `min_new_samples` and they have drifted."""

    min_new_samples: int


class AdaptOnRequestJob(AdaptationJob):
    """Adapt to the new samples, or to all samples if too few are new."""

    blocks: tuple[str, ...] | None  # to train; with None, the diagnosis selects them
