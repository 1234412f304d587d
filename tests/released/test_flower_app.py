"""The Flower app that the release generated runs on a SuperLink with the current code."""

from importlib.util import find_spec

import pytest

from tests.released.harness import run_superlink

pytestmark = pytest.mark.skipif(not find_spec("flwr"), reason="Flower needs Python 3.11")


def test_the_released_app_trains_a_released_node(workspace, current):
    root, node = workspace.root, workspace.open_node("federated")
    model_path = root / "global.onnx"
    with run_superlink(workspace) as (address, run_app):
        node.edit_settings({"federation.superlink": address})
        node.start()
        run_config = {"rounds": 1, "min-nodes": 1, "local-epochs": 10, "out": str(model_path)}
        log = run_app(root / "flower_app", run_config)
        node.stop()
    assert "aggregate_train: Received 1 results and 0 failures" in log, log
    assert "aggregate_evaluate: Received 1 results and 0 failures" in log, log
    assert "Traceback" not in log, log
    evaluation = current.run_cli_json("evaluate", root / "images_a.npz", "--model", model_path)
    assert evaluation["accuracy"] > 0.8
