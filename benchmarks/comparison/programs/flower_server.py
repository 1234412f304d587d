"""A server on Flower's deprecated `start_server`, without PyTorch. Its argument is the port."""

import sys

import flwr.server
from flwr.common import ndarrays_to_parameters

from benchmarks.comparison.programs import run_files


def create_strategy(
    hyperparameters: run_files.BaselineHyperparameters, **strategy_options: object
) -> flwr.server.strategy.Strategy:
    strategy_class = getattr(flwr.server.strategy, hyperparameters.strategy)
    return strategy_class(
        initial_parameters=ndarrays_to_parameters(run_files.read_initial_weights()),
        fraction_evaluate=0.0,
        min_fit_clients=run_files.NODE_COUNT,
        min_available_clients=run_files.NODE_COUNT,
        **hyperparameters.options,
        **strategy_options,
    )


def save_round_model(round_number: int, weights: list, _config: object) -> None:
    if round_number > 0:  # round 0 evaluates the initial weights
        run_files.save_weights(weights)
        run_files.idle_if_requested()


def main() -> None:
    flwr.server.start_server(
        server_address=f"127.0.0.1:{sys.argv[1]}",
        config=flwr.server.ServerConfig(num_rounds=run_files.MAX_ROUNDS),
        strategy=create_strategy(run_files.read_hyperparameters(), evaluate_fn=save_round_model),
    )


if __name__ == "__main__":
    main()
