"""A node on Flower's deprecated `start_client`. Its arguments are the port and its index."""

import sys

from flwr.client import NumPyClient, start_client

from benchmarks.comparison.programs import run_files
from benchmarks.comparison.programs.ports import wait_for_port
from benchmarks.comparison.programs.trainer import TorchNodeTrainer


class TorchNumPyClient(NumPyClient):
    def __init__(self, node_index: int) -> None:
        self._trainer = TorchNodeTrainer(f"data{node_index}")
        self._hyperparameters = run_files.read_hyperparameters()

    def fit(self, parameters, config):
        weights = self._trainer.train_round(parameters, self._hyperparameters)
        return weights, self._trainer.sample_count, {}


def main() -> None:
    server_port, node_index = map(int, sys.argv[1:])
    client = TorchNumPyClient(node_index).to_client()
    wait_for_port(server_port)
    start_client(server_address=f"127.0.0.1:{server_port}", client=client, insecure=True)


if __name__ == "__main__":
    main()
