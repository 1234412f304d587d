"""The static descriptions of the enrichment client and server roles."""

from typing import TYPE_CHECKING

from aiohttp import web

from opl.daemon.api_types import Enrichment
from opl.daemon.role import RoleSpec, Route

if TYPE_CHECKING:
    from opl.daemon.enrichment.role import EnrichmentClientRole

ENRICHMENT_HOLDER_ID = "enriched"  # of the summary of the samples drawn from a server


async def _enrich_samples(role: "EnrichmentClientRole", _: web.Request) -> Enrichment:
    """Enrich the latest samples from the node's server, and answer when done."""
    return await role.request_enrichment()


ENRICHMENT_CLIENT_SPEC = RoleSpec(
    name="enrichment",
    is_enabled=lambda settings: bool(settings.enrichment.server),
    factory="opl.daemon.enrichment.role:create_role",
    job_handler="opl.daemon.enrichment.handler:handle_client_job",
    routes=(Route("POST", "/v1/enrich", "enrich", _enrich_samples, Enrichment),),
    external_holder_ids=(ENRICHMENT_HOLDER_ID,),
    disabled_message="the node has no server; run `opl-cli enrich connect ADDRESS FILE`",
)

ENRICHMENT_SERVER_SPEC = RoleSpec(
    name="enrichment server",
    is_enabled=lambda settings: bool(settings.enrichment.listen),
    factory="opl.daemon.enrichment.server:create_role",
    job_handler="opl.daemon.enrichment.handler:handle_server_job",
)
