"""The static description of the adaptation role."""

from typing import TYPE_CHECKING

from aiohttp import web

from opl.daemon.adaptation.reports import NodeReport
from opl.daemon.role import QueryParameter, RoleSpec, Route

if TYPE_CHECKING:
    from opl.daemon.adaptation.role import AdaptationRole

_BLOCK_PARAMETER = QueryParameter(
    "block", "A block to train. Without any, the node chooses the blocks itself.", is_list=True
)


async def _adapt_model(role: "AdaptationRole", request: web.Request) -> object:
    """Adapt to the node's own data, and answer when done."""
    names = request.query.getall("block", None)
    blocks = None if names is None else tuple(name for name in names if name != "head")
    report = await role.request_adaptation(blocks)
    return report.model_dump(mode="json")


ADAPTATION_SPEC = RoleSpec(
    name="adaptation",
    is_enabled=lambda _: True,  # `adaptation.automatic=false` still allows requests
    factory="opl.daemon.adaptation.role:create_role",
    job_handler="opl.daemon.adaptation.handler:handle_job",
    routes=(Route("POST", "/v1/adapt", "adapt", _adapt_model, NodeReport, (_BLOCK_PARAMETER,)),),
)
