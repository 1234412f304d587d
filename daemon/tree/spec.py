"""The static description of the tree role."""

from typing import TYPE_CHECKING

from aiohttp import web

from opl.daemon.api_types import Prediction
from opl.daemon.role import QueryParameter, RequestBody, RoleSpec, Route
from opl.daemon.tree.reports import TreeReport

if TYPE_CHECKING:
    from opl.daemon.tree.role import TreeRole

SENDING_DISABLED_MESSAGE = (
    "a tree sends this node's samples to other boards; allow that with `opl-cli set tree.send=true`"
)

_CLASSIFY_PARAMETERS = (
    QueryParameter("tree", "Which tree the samples were read for, as `GET /v1/tree` names it."),
    QueryParameter(
        "form", "The type and shape of each sample, such as uint8:32x32x3. They must be the tree's."
    ),
    QueryParameter(
        "cropped",
        "`true` if the images are cropped to the tree's view. A tree with a view requires this.",
        is_optional=True,
    ),
)


async def _get_tree(role: "TreeRole", _: web.Request) -> TreeReport:
    """Get the boards of the deployed tree."""
    return await role.get_report()


async def _store_shard(role: "TreeRole", request: web.Request) -> str:
    """Store the body as a shard of a tree that is about to be deployed, and get its digest."""
    return await role.store_shard(await request.read())


async def _deploy_tree(role: "TreeRole", request: web.Request) -> TreeReport:
    """Place the tree whose `tree.json` is the body on the boards, and answer when done."""
    return await role.deploy_tree(await request.read())


async def _classify_batch(role: "TreeRole", request: web.Request) -> list[Prediction]:
    """Send the batch in the body through the tree."""
    query = request.query
    is_cropped = query.get("cropped") == "true"
    return await role.classify_batch(query["tree"], query["form"], await request.read(), is_cropped)


TREE_SPEC = RoleSpec(
    name="tree",
    is_enabled=lambda settings: settings.tree.serve or settings.tree.send,
    factory="opl.daemon.tree.role:create_role",
    job_handler="opl.daemon.tree.handler:handle_job",
    routes=(
        Route("GET", "/v1/tree", "tree", _get_tree, TreeReport),
        Route(
            "POST",
            "/v1/tree/shards",
            "keep_shard",
            _store_shard,
            str,
            request_body=RequestBody("One file of the tree's `shards` directory."),
        ),
        Route(
            "POST",
            "/v1/tree/deploy",
            "deploy",
            _deploy_tree,
            TreeReport,
            request_body=RequestBody(
                "The tree's `tree.json`.", "opl.daemon.tree.directory:TreeDefinition"
            ),
        ),
        Route(
            "POST",
            "/v1/tree/classify",
            "classify",
            _classify_batch,
            list[Prediction],
            _CLASSIFY_PARAMETERS,
            RequestBody("Up to 64 samples, as the bytes of one array."),
        ),
    ),
    disabled_message=SENDING_DISABLED_MESSAGE,
)
