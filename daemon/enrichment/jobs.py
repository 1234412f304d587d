"""The worker jobs of the enrichment server and client, and their results."""

from typing import Generic, Literal, TypeAlias

from opl.daemon.worker.jobs import ResultT, RoleJob
from opl.protocol.base_models import FrozenModel
from opl.trainers.core.model import Recipe

DIRECTORY_CACHE_PATH = "enrichment/stock"  # a blob store, relative to the node's directory

# These values are stored, and shown in the API:
#   waiting    is scarce, and not yet matched against a cluster directory
#   plentiful  has enough samples, and needs no server
#   familiar   is scarce, but resembles the earlier contexts
#   wanted     is selected for enrichment
ContextState: TypeAlias = Literal["waiting", "plentiful", "familiar", "wanted"]


class BuiltDirectory(FrozenModel):
    """One entry of a server's directory cache. The field names are a stored format."""

    directory: str  # the digest of the `ClusterDirectory`
    codes: str  # the digest of the `EncodedPool`
    width: int
    version: str  # of the pool
    counts: dict[str, int]  # the pool's samples by label


class BuildDirectoryJob(RoleJob[BuiltDirectory]):
    """Cluster the pool's features under a trunk, and write them to the directory cache."""

    role_name = "enrichment server"

    model_id: str


class EnrichmentClientJob(RoleJob[ResultT], Generic[ResultT]):
    """A job on the client's `ContextStore`."""

    role_name = "enrichment"


class CreateContextsJob(EnrichmentClientJob[None]):
    """Group the samples that are in no context into new contexts."""

    recipe: Recipe
    labels: tuple[str, ...]
    max_scarce_samples: int  # per label


class SelectLatestContextsJob(EnrichmentClientJob[None]):
    """Select the latest contexts for enrichment, even if they are familiar or plentiful."""


class ContextStatus(FrozenModel):
    number: int
    counts: dict[str, int]  # the node's own samples by label
    state: ContextState
    drawn_labels: tuple[str, ...] = ()  # that have drawn samples for this trunk


class EnrichmentStep(FrozenModel):
    """The next request to send to the server, or the outcome if none is needed."""

    next_request: Literal["directory", "draw", "nothing"]
    directory_digest: str  # of the trunk's latest stored directory, or "" if there is none
    context_number: int = 0  # set for "draw"
    # These are set for "nothing".
    contexts: tuple[ContextStatus, ...] = ()
    missing_labels: frozenset[str] = frozenset()  # in a context, but not in the pool
    draws_version: str = ""  # the digest of all draws for this trunk, or "" if there are none

    @property
    def is_final(self) -> bool:
        return self.next_request == "nothing"


class PlanEnrichmentJob(EnrichmentClientJob[EnrichmentStep]):
    """Match the contexts against the cluster directory, and determine the next request.

    The job's payload is a directory that the server has just sent, or empty. The payload of a
    "draw" result is the `SampleRequest` to send.
    """

    model_id: str
    trunk_digest: str
    initial_trunk_digest: str  # whose draws are kept too
    width: int
    shared_labels: tuple[str, ...]  # that may be disclosed to the server
    is_directory_current: bool  # the server has just sent the directory, or confirmed its digest
    needs_current_directory: bool


class StoreDrawJob(EnrichmentClientJob[None]):
    """Validate the draw in the payload, and store it."""

    context_number: int
    directory_digest: str
    width: int


class SummariseDrawsJob(EnrichmentClientJob[dict[str, int]]):
    """Merge a trunk's draws into one `Summary`. The result is its counts; the payload, the rest."""

    trunk_digest: str
    width: int
