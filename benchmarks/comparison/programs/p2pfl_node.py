"""A p2pfl node. Its arguments are the first node's port and its own index.

It runs without Ray and Lightning, which would only slow it down.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from p2pfl.settings import Settings

from benchmarks.comparison.programs import run_files
from benchmarks.comparison.programs.ports import wait_for_port
from benchmarks.comparison.programs.trainer import TorchNodeTrainer

# p2pfl reads some of these settings on import. Its default delays would make a round last seconds.
Settings.set_from_dict(
    {
        "general": {"disable_ray": True, "log_level": "WARNING"},
        "heartbeat": {"wait_convergence": 0, "timeout": 60},
        "gossip": {
            "ttl": 0,  # the nodes are fully connected, so no message needs forwarding
            "models_period": 0.02,
            "models_per_round": run_files.NODE_COUNT - 1,
            "exit_on_x_equal_rounds": 100,
        },
        "ssl": {"use_ssl": False},
    }
)

from p2pfl.communication.protocols.protobuff.grpc import server  # noqa: E402
from p2pfl.learning.aggregators import fedavg, fedopt  # noqa: E402
from p2pfl.learning.dataset.p2pfl_dataset import P2PFLDataset  # noqa: E402
from p2pfl.learning.frameworks.learner import Learner  # noqa: E402
from p2pfl.learning.frameworks.p2pfl_model import P2PFLModel  # noqa: E402
from p2pfl.node import Node  # noqa: E402

# Request handlers call other nodes, so at this gossip rate p2pfl's two threads per node deadlock.
server.futures = SimpleNamespace(ThreadPoolExecutor=lambda **_: ThreadPoolExecutor(16))


class P2pflWeights(P2PFLModel):
    """A p2pfl model that is only a list of NumPy arrays."""

    def get_parameters(self):
        return self.model

    def set_parameters(self, params):
        self.model = self.decode_parameters(params)[0] if isinstance(params, bytes) else params

    def build_copy(self, **changes):
        return P2pflWeights(self.model, **changes)

    def get_framework(self):
        return "pytorch"


class P2pflTorchLearner(Learner):
    """Trains with `TorchNodeTrainer`. The first node also saves each round's aggregated model."""

    def __init__(self, node_index: int) -> None:
        super().__init__()
        self._trainer = TorchNodeTrainer(f"data{node_index}")
        self._hyperparameters = run_files.read_hyperparameters()
        self._should_save_models = node_index == 0
        self._round_count = 0

    def fit(self):
        weights = self.get_model().get_parameters()
        if self._round_count > 0:
            if self._should_save_models:
                run_files.save_weights(weights)
            run_files.idle_if_requested()
        self._round_count += 1
        trained_weights = self._trainer.train_round(weights, self._hyperparameters)
        self.set_model(
            P2pflWeights(
                trained_weights, num_samples=self._trainer.sample_count, contributors=[self.addr]
            )
        )
        return self.get_model()

    def interrupt_fit(self):
        """Do nothing, since a round is too short to need interrupting."""

    def evaluate(self):
        return {}

    def get_framework(self):
        return "pytorch"


def create_aggregator(hyperparameters: run_files.BaselineHyperparameters):
    module = fedavg if hyperparameters.strategy == "FedAvg" else fedopt
    return getattr(module, hyperparameters.strategy)(**hyperparameters.options)


def main() -> None:
    first_port, node_index = map(int, sys.argv[1:])
    node = Node(
        P2pflWeights(run_files.read_initial_weights()),
        P2PFLDataset(None),  # the learner reads the samples itself
        f"127.0.0.1:{first_port + node_index}",
        P2pflTorchLearner(node_index),
        create_aggregator(run_files.read_hyperparameters()),
    )
    node.start()
    for port in range(first_port + node_index + 1, first_port + run_files.NODE_COUNT):
        wait_for_port(port)
        node.connect(f"127.0.0.1:{port}")
    run_directory = run_files.get_run_directory()
    (run_directory / f"connected{node_index}").touch()
    if node_index == 0:
        while len(list(run_directory.glob("connected*"))) < run_files.NODE_COUNT:
            time.sleep(0.02)
        node.set_start_learning(rounds=run_files.MAX_ROUNDS, trainset_size=run_files.NODE_COUNT)
    run_files.sleep_until_killed()


if __name__ == "__main__":
    main()
