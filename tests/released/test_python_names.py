"""The Python names that the released manual and Flower app use, at their released paths.

They are strings, so that a renaming tool cannot update them together with the source.
"""

import inspect
from importlib.util import find_spec
from pkgutil import resolve_name

import pytest

_CLIENT = "opl.daemon.client:Client"
_TREE_CLIENT = "opl.daemon.tree.client:TreeClient"
# Each name, and the leading parameters that callers may pass by keyword.
NAMES = {
    _CLIENT: ["node", "timeout"],
    f"{_CLIENT}.predict": ["self", "sample"],
    f"{_CLIENT}.add_sample": ["self", "label", "sample"],
    f"{_CLIENT}.records": ["self", "recent"],
    f"{_CLIENT}.adapt": ["self", "blocks"],
    **{
        f"{_CLIENT}.{method}": []
        for method in ("status", "peers", "sessions", "enrich", "reload", "events", "close")
    },
    "opl.daemon.client:NotRunning": [],
    "opl.daemon.client:OplError": [],
    "opl.protocol.errors:OplError": [],
    _TREE_CLIENT: ["node", "timeout"],
    f"{_TREE_CLIENT}.tree": [],
    f"{_TREE_CLIENT}.classify": ["self", "tree", "batch"],
    "opl.daemon.scanning:scanned": ["options", "index"],
    "opl.trainers.data.inventory:DataOptions": [],
    "opl.trainers.engines.load:load_engine": [],
    "opl.trainers.models.options:RecipeOptions": [],
    "opl.trainers.models.source:load_model": [],
    "opl.trainers.standalone:Schedule": [],
    "opl.trainers.standalone:train": [],
    "opl.trainers.fit:Fit": [],
    "opl.trainers.fit:Practice": [],
    "opl.trainers.federation.selection_options:SelectionOptions": [],
}
FLOWER_NAMES = (
    "opl.trainers.federation.strategy:Selecting",
    "opl.daemon.federation.prompting:prompt",
    "opl.daemon.federation.serving:GlobalModel",
)
# From docs/development/engines.md, with the paths and the number of epochs as variables.
TRAINING_EXAMPLE = """
from contextlib import closing
from opl.daemon.scanning import scanned
from opl.trainers import standalone
from opl.trainers.data.inventory import DataOptions
from opl.trainers.engines.load import load_engine
from opl.trainers.models.options import RecipeOptions
from opl.trainers.models.source import load_model

with closing(scanned(DataOptions(path=data_path), index=index_path)) as catalog:
    model = load_model("cnn", catalog.inventory().schema_, seed=0, options=RecipeOptions())
    schedule = standalone.Schedule(model.trunk.architecture.block_names, epochs=3)
    trained = standalone.train(load_engine("ort", threads=1), model, catalog, schedule)
losses, held_out = trained.losses, trained.held_out
"""
# From docs/federation.md.
SELECTION_EXAMPLE = """
from flwr.serverapp.strategy import FedAvg
from opl.trainers.federation.selection_options import SelectionOptions
from opl.trainers.federation.strategy import Selecting

strategy = Selecting(FedAvg(), SelectionOptions(selection="fedmccs", most=20))
"""


@pytest.mark.parametrize(("name", "parameters"), NAMES.items(), ids=NAMES)
def test_a_released_name_is_importable(name, parameters):
    definition = resolve_name(name)
    assert definition.__name__ == name.replace(":", ".").rpartition(".")[2]
    if parameters:
        assert list(inspect.signature(definition).parameters)[: len(parameters)] == parameters


def test_a_stopped_node_raises_the_released_errors(workspace):
    client = resolve_name(_CLIENT)(workspace.root / "peer")
    with client, pytest.raises(resolve_name("opl.daemon.client:NotRunning")) as caught:
        client.status()
    assert isinstance(caught.value, resolve_name("opl.daemon.client:OplError"))
    assert isinstance(caught.value, resolve_name("opl.protocol.errors:OplError"))


def test_the_training_example_runs(workspace):
    variables = {"data_path": workspace.root / "images_a.npz", "index_path": workspace.root / "new"}
    exec(TRAINING_EXAMPLE, variables)
    assert len(variables["losses"]) == 3 and variables["losses"][-1] < variables["losses"][0]
    assert variables["held_out"].keys() == {"red", "green"}


@pytest.mark.skipif(not find_spec("flwr"), reason="Flower needs Python 3.11")
def test_the_flower_names_and_the_selection_example():
    for name in FLOWER_NAMES:
        assert resolve_name(name).__name__ == name.rpartition(":")[2]
    exec(SELECTION_EXAMPLE, variables := {})
    assert callable(variables["strategy"].start)
