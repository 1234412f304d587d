"""A tree on disk: `tree.json`, and its nodes' models as shards."""

import re
from contextlib import suppress
from pathlib import Path

from pydantic import Field, ValidationError

from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.storage.blob_store import BlobDamagedError, BlobStore
from opl.protocol.base_models import FrozenModel
from opl.protocol.errors import InvalidInputError, format_validation_error
from opl.protocol.shards import compute_digest
from opl.trainers.core.atomic_io import write_atomically
from opl.trainers.core.model import Recipe
from opl.trainers.core.serialization import unpack_architecture
from opl.trainers.data.inventory import DataOptions
from opl.trainers.models.options import ModelSettings
from opl.trainers.tree.node import TreeNode

_TREE_FILE_NAME = re.compile(r"tree\.json|shards|features-\w+\.(npy|part)|[0-9a-f]{64}|\..*")


class TreeTrainingSource(FrozenModel):
    """What a tree is planned and trained from."""

    data: DataOptions
    nested: bool  # the labels are the innermost directories
    model: ModelSettings


class TreeDefinition(FrozenModel):
    """The content of `tree.json`."""

    root: TreeNode
    origin: TreeTrainingSource | None = None
    # The ID of the whole trunk, which records the view, if the sender must crop its images.
    view_model: str = Field(
        default="", pattern="^([0-9a-f]{64})?$", exclude_if=lambda model_id: not model_id
    )
    pinned: dict[str, str] = Field(
        default_factory=dict
    )  # of a deployed tree: board IDs by tree node

    @property
    def id(self) -> str:
        return compute_digest(self.root.model_dump_json().encode())[:16]

    @property
    def is_trained(self) -> bool:
        return all(node.model for node in self.root.iter_nodes())

    @classmethod
    def from_json(cls, content: bytes, source_name: object) -> "TreeDefinition":
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            raise InvalidInputError(
                f"{source_name} does not describe a tree: {format_validation_error(error)}"
            ) from None


class TreeDirectory:
    """A directory that `opl-cli tree plan` made, or a node's copy of its deployed tree."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.definition_path = path / "tree.json"
        self.blob_store = BlobStore(path / "shards")

    @classmethod
    def from_node_directory(cls, node_directory: NodeDirectory) -> "TreeDirectory":
        return cls(node_directory.path / "tree")

    def create_directories(self) -> None:
        self.blob_store.directory.mkdir(parents=True, exist_ok=True)

    def read_tree(self) -> TreeDefinition:
        try:
            return TreeDefinition.from_json(self.definition_path.read_bytes(), self.definition_path)
        except (FileNotFoundError, NotADirectoryError):
            raise InvalidInputError(
                f"{self.path} holds no tree; start with `opl-cli tree plan`"
            ) from None

    def read_trained_tree(self) -> TreeDefinition:
        if not (tree := self.read_tree()).is_trained:
            raise InvalidInputError(
                f"the tree in {self.path} is only planned; run `opl-cli tree train {self.path}`"
            )
        if damage := self.find_integrity_error(tree):
            raise InvalidInputError(
                f"{damage}; repair the tree with `opl-cli tree train {self.path}`"
            )
        return tree

    def find_integrity_error(self, tree: TreeDefinition) -> str:
        """Return why the models of the trained `tree` are damaged, or "" if they are intact."""
        try:
            for digest in self.list_shard_digests(tree):
                self.blob_store.read_blob(digest)
        except BlobDamagedError as error:
            return str(error)
        except ValidationError:
            return "a tree node's `model` is not the digest of a manifest"
        return ""

    def has_unrelated_files(self) -> bool:
        """Return whether writing a tree here could destroy other files.

        Writing replaces `tree.json` and empties `shards`, and a data set may have either.
        """
        if not self.path.is_dir():
            return self.path.exists()
        with suppress(InvalidInputError):
            self.read_tree()
            return False
        if not self.blob_store.directory.is_dir():
            return any(self.path.iterdir())
        paths = (*self.path.iterdir(), *self.blob_store.directory.iterdir())
        return not all(_TREE_FILE_NAME.fullmatch(path.name) for path in paths)

    def write_tree(self, tree: TreeDefinition) -> None:
        """Sync the tree's shards, write its definition, and then delete all other shards."""
        pin = self.blob_store.create_pin(self.list_shard_digests(tree) if tree.is_trained else ())
        self.blob_store.fsync_blobs(pin)
        write_atomically(self.definition_path, tree.model_dump_json(indent=2).encode())
        self.blob_store.collect_garbage(pin.digests, 0)

    def list_shard_digests(self, tree: TreeDefinition) -> set[str]:
        """Return the digests of all the tree's blobs, its manifests included."""
        model_ids = {node.model for node in tree.root.iter_nodes()} | {tree.view_model} - {""}
        return model_ids.union(
            *(self.blob_store.read_manifest(model_id).digests for model_id in model_ids)
        )

    def read_input_spec(self, tree: TreeDefinition) -> tuple[Recipe, bytes]:
        """Return the recipe and the tokenizer by which samples are read for `tree`."""
        manifest = self.blob_store.read_manifest(tree.root.model)
        recipe = unpack_architecture(manifest, self.blob_store.read_blob).recipe
        return recipe, manifest.assemble_part("tokenizer", self.blob_store.read_blob)
