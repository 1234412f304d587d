"""The tree role: a board for others' trees (`tree.serve`), and the entry to one (`tree.send`)."""

import asyncio
from collections.abc import Mapping, Sequence

from opl.daemon.api_types import Prediction
from opl.daemon.learning.responder import SessionHandler
from opl.daemon.role import Role, RoleContext, RoleStoppedError
from opl.daemon.runtime.concurrency import await_shielded
from opl.daemon.tree.board_server import TreeBoardServer
from opl.daemon.tree.deployment import CORRUPT_TREE_MESSAGE, BoardAccess, TreeDeployment
from opl.daemon.tree.directory import TreeDefinition, TreeDirectory
from opl.daemon.tree.dispatcher import BatchDispatcher
from opl.daemon.tree.relay import BatchRelay
from opl.daemon.tree.reports import TreeReport
from opl.daemon.tree.spec import SENDING_DISABLED_MESSAGE
from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import MAX_MESSAGE_BYTES
from opl.protocol.tree import MAX_TREE_NODES

_MAX_CONCURRENT_BATCHES = 128  # further callers wait


def create_role(context: RoleContext) -> "TreeRole":
    settings = context.settings
    blocked_peer_ids = frozenset(settings.network.blocked)
    relay = BatchRelay(settings.name, blocked_peer_ids, context.peers, context.sessions)
    local_board = TreeBoardServer(
        context.credentials.id,
        settings.tree.serve,
        context.store,
        context.worker,
        context.resources,
        context.peers,
        context.sessions,
        relay,
    )
    access = BoardAccess(settings.name, local_board, relay, context.peers, blocked_peer_ids)
    return TreeRole(
        access, TreeDirectory.from_node_directory(context.directory), settings.tree.send
    )


class TreeRole(Role):
    """Serves tree sessions, and holds the tree that is deployed from this node."""

    def __init__(self, access: BoardAccess, directory: TreeDirectory, may_send: bool) -> None:
        self._access = access
        self._directory = directory
        self._may_send = may_send
        self._dispatcher: BatchDispatcher | None = None
        self._deployment_lock = asyncio.Lock()  # the dispatcher and the directory change together
        self._batch_slots = asyncio.Semaphore(_MAX_CONCURRENT_BATCHES)
        self._is_stopped = False

    async def run(self) -> None:
        try:
            await self._access.local_board.run()
        finally:
            self._is_stopped = True
            await self._access.relay.close()
            async with self._deployment_lock:
                if self._dispatcher:
                    await self._dispatcher.close()

    def get_profile_fields(self) -> Mapping[str, object]:
        return {"serves_trees": self._access.local_board.is_enabled}

    def get_session_handlers(self) -> Sequence[SessionHandler]:
        return (self._access.local_board,)

    async def store_shard(self, content: bytes) -> str:
        """Store a blob of a tree that is about to be deployed, and return its digest."""
        self._require_sending_enabled()
        if len(content) > MAX_MESSAGE_BYTES:
            raise InvalidInputError(
                f"a shard is at most {MAX_MESSAGE_BYTES} bytes, got {len(content)}"
            )
        blob_store = self._directory.blob_store
        await asyncio.to_thread(self._directory.create_directories)
        return await asyncio.to_thread(blob_store.write_blob, content, blob_store.create_pin())

    async def deploy_tree(self, definition_json: bytes) -> TreeReport:
        """Place a tree on the boards. The previous tree is served until that has succeeded."""
        self._require_sending_enabled()
        tree = TreeDefinition.from_json(definition_json, "the request")
        tree = tree.model_copy(update={"pinned": self._resolve_pinned_boards(tree)})
        dispatcher = await self._create_dispatcher(tree)
        await dispatcher.deployment.update_placement()
        # Shielded, because the caller may disconnect while the file is written.
        await await_shielded(self._replace_dispatcher(dispatcher))
        return dispatcher.build_report()

    async def get_report(self) -> TreeReport:
        return (await self._get_dispatcher()).build_report()

    async def classify_batch(
        self, tree_id: str, sample_spec: str, content: bytes, is_cropped: bool
    ) -> list[Prediction]:
        """Raise `RoleStoppedError` if a reload or a deployment intervenes, to be called again."""
        dispatcher = await self._get_dispatcher()
        sample_count = dispatcher.validate_batch(tree_id, sample_spec, len(content))
        if dispatcher.deployment.tree.view_model and not is_cropped:
            raise InvalidInputError(
                f"tree {tree_id} was trained on a part of each image; use `opl-cli tree predict`, "
                "send crops with cropped=true, or plan the tree with `--set data.view=frame`"
            )
        async with self._batch_slots:
            return await dispatcher.classify_batch(sample_count, content)

    def _require_sending_enabled(self) -> None:
        if not self._may_send:
            raise InvalidInputError(SENDING_DISABLED_MESSAGE)

    async def _get_dispatcher(self) -> BatchDispatcher:
        """Return the dispatcher of the deployed tree, which is read from disk on first use."""
        self._require_sending_enabled()
        if self._dispatcher is None:
            async with self._deployment_lock:
                if self._is_stopped:
                    raise RoleStoppedError
                if not await asyncio.to_thread(self._directory.definition_path.exists):
                    raise InvalidInputError("no tree is deployed; run `opl-cli tree deploy TREE`")
                tree = await asyncio.to_thread(self._directory.read_tree)
                self._dispatcher = self._dispatcher or await self._create_dispatcher(tree)
        return self._dispatcher

    async def _replace_dispatcher(self, dispatcher: BatchDispatcher) -> None:
        async with self._deployment_lock:
            if self._is_stopped:
                raise RoleStoppedError
            await asyncio.to_thread(self._directory.write_tree, dispatcher.deployment.tree)
            previous, self._dispatcher = self._dispatcher, dispatcher
            if previous:
                await previous.close()

    async def _create_dispatcher(self, tree: TreeDefinition) -> BatchDispatcher:
        names = [node.name for node in tree.root.iter_nodes()]
        if not tree.is_trained:
            raise InvalidInputError(f"tree {tree.id} is only planned; run `opl-cli tree train`")
        if len(names) > MAX_TREE_NODES or len(set(names)) < len(names):
            raise InvalidInputError(
                f"a tree has up to {MAX_TREE_NODES} nodes with distinct names, "
                f"got {len(names)} nodes with {len(set(names))} names"
            )
        if damage := await asyncio.to_thread(self._directory.find_integrity_error, tree):
            raise InvalidInputError(f"{CORRUPT_TREE_MESSAGE}: {damage}")
        recipe, _ = await asyncio.to_thread(self._directory.read_input_spec, tree)
        deployment = TreeDeployment(self._access, tree, self._directory.blob_store)
        return BatchDispatcher(self._access, deployment, recipe)

    def _resolve_pinned_boards(self, tree: TreeDefinition) -> dict[str, str]:
        """Return `tree.pinned` with each board's name replaced by its ID."""
        boards = TreeDeployment(self._access, tree, self._directory.blob_store).get_board_reports()
        node_names = [node.name for node in tree.root.iter_nodes()]
        board_ids_by_node = {}
        for node_name, board_name in tree.pinned.items():
            if node_name not in node_names:
                raise InvalidInputError(
                    f"the tree has no node {node_name}; it has {', '.join(node_names)}"
                )
            matches = [
                board["id"] for board in boards if board_name in (board["id"], board["name"])
            ]
            if len(matches) != 1:
                raise InvalidInputError(
                    f"{len(matches) or 'no'} boards that serve trees are called {board_name}"
                )
            board_ids_by_node[node_name] = matches[0]
        return board_ids_by_node
