"""The ServerApp of `flower_strategies`. It runs each case in a thread, and records the replies."""

import json
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import ServerApp
from flwr.serverapp import strategy as strategies

from opl.daemon.federation.prompting import prompt
from opl.daemon.federation.serving import GlobalModel, adds_noise
from opl.trainers.federation.polling import override_exchange

CLIPPING_NORM = 0.001

app = ServerApp()


def create_cases(node_count):
    """Return a strategy and extra config by name: all of Flower's, then other privacy requests."""
    common = {
        "min_train_nodes": node_count,
        "min_available_nodes": node_count,
        "fraction_evaluate": 0.0,
    }
    options_by_name = {
        "FedAdagrad": {"eta": 0.01},
        "FedAdam": {"eta": 0.01},
        "FedProx": {"proximal_mu": 10.0},
        "FedAvgM": {"server_momentum": 0.5},
        "QFedAvg": {"client_learning_rate": 0.01},
    }
    cases = {}
    for name in sorted(set(strategies.__all__) - {"Result", "Strategy"}):
        strategy_class = getattr(strategies, name)
        if name.startswith("DifferentialPrivacy"):
            norm_key = "initial_clipping_norm" if "Adaptive" in name else "clipping_norm"
            strategy = strategy_class(
                strategies.FedAvg(**common),
                noise_multiplier=0.01,
                num_sampled_clients=node_count,
                **{norm_key: CLIPPING_NORM},
            )
            assert adds_noise(strategy)
        elif name == "FedXgbCyclic":
            strategy = strategy_class(min_available_nodes=node_count, fraction_evaluate=0.0)
        else:
            strategy = strategy_class(**common, **options_by_name.get(name, {}))
        cases[name] = strategy, {}
    for key, value in (("dp-epsilon", 1.0), ("clipping_range", 8.0), ("clipping_norm", np.nan)):
        cases[f"{key}={value}"] = strategies.FedAvg(**common), {key: value}
    return cases


def flatten_record(record):
    return np.concatenate([array.astype(float).ravel() for array in record.to_numpy_ndarrays()])


def describe_reply(message, reply):
    if reply.has_error():
        return {"error": reply.error.reason}
    sent, received = (flatten_record(item.content["arrays"]) for item in (message, reply))
    return {
        "norm": float(np.linalg.norm(received - sent)),
        "clipping_norm": message.content["config"].get("clipping_norm"),
        "norm_bit": reply.content["metrics"].get("norm_bit"),
    }


class BatchedExchange:
    """Sends the messages of all cases' rounds together, so that the nodes' workers stay busy."""

    def __init__(self, grid, case_count):
        self.barrier = Barrier(case_count, self._send_batch)
        self._grid = grid
        self._messages = []
        self._replies_by_id = {}

    def send_and_receive(self, messages):
        self._messages += messages
        self.barrier.wait()
        return [self._replies_by_id[message.metadata.message_id] for message in messages]

    def _send_batch(self):
        replies = self._grid.send_and_receive(self._messages, timeout=3600)
        self._replies_by_id |= {reply.metadata.reply_to_message_id: reply for reply in replies}
        self._messages = []


def run_case(grid, exchange, strategy, arrays, config, round_count):
    """Return each reply, and the distance by which the server's model moved."""
    descriptions = []

    def send_and_record(messages):
        # FedXgbCyclic always asks for an evaluation, which would put its case out of step.
        if not messages or messages[0].metadata.message_type != "train":
            return []
        replies = exchange.send_and_receive(messages)
        descriptions.extend(map(describe_reply, messages, replies))
        return replies

    initial_weights = flatten_record(arrays)
    try:
        result = strategy.start(
            override_exchange(grid, send_and_record),
            arrays,
            round_count,
            3600,
            ConfigRecord(config),
        )
    except BaseException:
        traceback.print_exc()
        exchange.barrier.abort()
        raise
    change = flatten_record(result.arrays) - initial_weights if result.arrays else 0
    return {"replies": descriptions, "model_change": float(np.linalg.norm(change))}


@app.main()
def main(grid, context):
    plan = json.loads(Path(__file__).with_name("plan.json").read_text())
    output_path = Path(context.run_config["out"])
    model = GlobalModel(Path(__file__).with_name("model.json"), "", output_path)
    cases = create_cases(context.run_config["min-nodes"])
    names = plan["cases"] or list(cases)
    exchange = BatchedExchange(prompt(grid), len(names))

    def run_named_case(name):
        strategy, extra_config = cases[name]
        # XGBoost's strategies exchange the bytes of a tree model, which are empty at first.
        arrays = ArrayRecord([np.zeros(0, np.uint8)]) if "Xgb" in name else model.arrays()
        config = model.config | {"seed": 1, "local-epochs": 3} | extra_config
        return run_case(grid, exchange, strategy, arrays, config, plan["rounds"])

    with ThreadPoolExecutor(len(names)) as pool:
        results = dict(zip(names, pool.map(run_named_case, names), strict=True))
    output_path.write_text(json.dumps(results))
