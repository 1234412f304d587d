"""The Flower strategy, on a fake grid whose nodes reply immediately and report their costs."""

import numpy as np
import pytest

pytest.importorskip("flwr")

from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg, strategy_utils
from flwr.supercore.task_identity import TaskIdentity

from opl.daemon.federation.prompting import prompt
from opl.trainers.federation import polling
from opl.trainers.federation.selection_options import SelectionOptions
from opl.trainers.federation.strategy import Selecting

FULL_STEPS = 100


class FakeFlowerGrid:
    """`handlers` maps a node ID to a function from a config to extra records, or None for no reply.

    Each node's trained weight is its ID, so the aggregate shows which nodes took part.
    """

    def __init__(self, handlers):
        self.received_configs = {node_id: [] for node_id in handlers}
        self._handlers = handlers
        self._replies = []

    def get_node_ids(self):
        return list(self._handlers)

    def push_messages(self, messages):
        for message in messages:
            message.metadata.__dict__["_message_id"] = message.object_id
            node_id = message.metadata.dst_node_id
            config = message.content["config"]
            self.received_configs[node_id].append(dict(config))
            records = self._handlers[node_id](config)
            if records is not None:
                arrays = ArrayRecord({"w": Array(np.full(1, float(node_id)))})
                metrics = MetricRecord({"num-examples": 100})
                content = RecordDict({"arrays": arrays, "metrics": metrics, **records})
                self._replies.append(Message(content, reply_to=message))
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, message_ids):
        replies, self._replies = self._replies, []
        return replies

    def send_and_receive(self, messages, timeout):
        assert not messages
        return []


def create_handler(full_round_seconds, label="cat", **extra_fields):
    def report_costs(config):
        steps = config.get("opl-steps", FULL_STEPS)
        report = {
            "steps": steps,
            "full_steps": FULL_STEPS,
            "seconds": full_round_seconds * steps / FULL_STEPS,
            "thermal": "nominal",
            "memory": 1,
            "room": 2,
            "labels": [label],
            "counts": [100],
        }
        return {"opl": ConfigRecord(report | extra_fields)}

    return report_costs


@pytest.fixture(autouse=True)
def flower_run_environment(monkeypatch):
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)
    monkeypatch.setattr(polling, "_MAX_POLL_INTERVAL_SECONDS", 0.001)


def run_two_rounds(grid, timeout_seconds=60, **options):
    """Return the aggregated weight."""
    arrays = ArrayRecord({"w": Array(np.zeros(1))})
    strategy = Selecting(FedAvg(fraction_evaluate=0.0), SelectionOptions(**options))
    result = strategy.start(grid, arrays, 2, timeout_seconds, ConfigRecord({"lr": 0.1}))
    return result.arrays["w"].numpy()[0]


def test_nodes_are_probed_once_and_only_selected_nodes_are_averaged():
    grid = FakeFlowerGrid(
        {
            2: create_handler(100),
            4: create_handler(100),
            50: create_handler(1000),
            6: create_handler(995, "fox"),
        }
    )
    assert run_two_rounds(grid, deadline=199.5) == pytest.approx(4)
    step_limits = {
        node_id: [config.get("opl-steps") for config in configs]
        for node_id, configs in grid.received_configs.items()
    }
    assert step_limits == {2: [8, None, None], 4: [8, None, None], 50: [8], 6: [8, 20, 20]}
    assert grid.received_configs[6][-1]["lr"] == 0.1


def test_client_without_valid_cost_report_is_selected():
    grid = FakeFlowerGrid(
        {
            2: create_handler(100),
            4: lambda config: {},
            6: lambda config: {"opl": ConfigRecord({"steps": -1})},
        }
    )
    assert run_two_rounds(grid, deadline=500) == pytest.approx(4)


def test_unresponsive_node_is_dropped_at_timeout():
    def answer_only_probes(config):
        return create_handler(100)(config) if config["opl-probe"] else None

    grid = FakeFlowerGrid({2: create_handler(100), 4: answer_only_probes})
    assert run_two_rounds(grid, timeout_seconds=0.05) == pytest.approx(2)


def test_node_that_goes_offline_gets_an_error_reply(monkeypatch):
    monkeypatch.setattr(polling, "_NODE_CHECK_INTERVAL_SECONDS", 0)
    grid = FakeFlowerGrid({2: lambda config: None})
    grid.get_node_ids = list
    message = Message(RecordDict({"config": ConfigRecord()}), 2, "train")
    ((reply, _),) = polling.send_and_poll_replies(grid, [message], 60)
    assert reply.error.reason == "the node is offline"


def test_flower_loop_gets_late_replies_from_prompt_grid_in_one_pull(monkeypatch):
    monkeypatch.setattr(strategy_utils, "sleep", pytest.fail)
    grid = FakeFlowerGrid({2: lambda config: {}, 4: lambda config: {}})
    grid.pull_messages = lambda message_ids: [grid._replies.pop()]
    arrays = ArrayRecord({"w": Array(np.zeros(1))})
    result = FedAvg(fraction_evaluate=0.0).start(prompt(grid), arrays, 1)
    assert result.arrays["w"].numpy()[0] == pytest.approx(3)


def test_control_characters_in_client_error_are_escaped():
    grid = FakeFlowerGrid({2: lambda config: None})
    message = Message(RecordDict({"config": ConfigRecord()}), 2, "train")
    grid.pull_messages = lambda message_ids: [Message(Error(1, "hot\x1b[2J"), reply_to=message)]
    ((reply, _),) = polling.send_and_poll_replies(grid, [message], 60)
    assert reply.error.reason == r"'hot\x1b[2J'"


def test_subnormal_energy_report_does_not_crash_server():
    grid = FakeFlowerGrid({2: create_handler(100), 4: create_handler(100, joules=5e-324)})
    assert run_two_rounds(grid, deadline=500) == pytest.approx(3)
