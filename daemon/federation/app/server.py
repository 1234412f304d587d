"""The server. Any of Flower's strategies can replace those in `create_strategy`."""

from pathlib import Path
from typing import Any

from flwr.app import ConfigRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAdam, FedAvg, FedProx, Strategy

from opl.daemon.federation.prompting import prompt
from opl.daemon.federation.serving import GlobalModel, adds_noise
from opl.protocol.errors import InvalidInputError
from opl.trainers.federation.selection_options import SelectionOptions
from opl.trainers.federation.strategy import Selecting

# The keys of the run config that each `train` message carries, unless their value is 0.
TRAIN_CONFIG_KEYS = (
    "optimiser",
    "lr",
    "local-epochs",
    "local-steps",
    "batch-size",
    "edge-rounds",
    "seed",
)

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    run_config: dict[str, Any] = dict(context.run_config)
    output_path = Path(run_config["out"] or f"global-{context.run_id}.onnx")
    model = GlobalModel(Path(__file__).with_name("model.json"), run_config["start"], output_path)
    train_config = {key: run_config[key] for key in TRAIN_CONFIG_KEYS if run_config[key]}
    grid = prompt(grid)
    strategy = create_strategy(run_config)
    strategy.start(
        grid,
        model.arrays(),
        run_config["rounds"],
        run_config["timeout"],
        train_config=ConfigRecord(model.config | train_config),
        evaluate_config=ConfigRecord(model.config),
        evaluate_fn=model.save,
    )
    # The labels' mean features have no noise, so they would undo differential privacy.
    model.hand_out(grid, run_config["timeout"], should_pool_means=not adds_noise(strategy))


def create_strategy(run_config: dict[str, Any]) -> Strategy:
    common_options: dict[str, Any] = {
        "min_train_nodes": run_config["min-nodes"],
        "min_evaluate_nodes": run_config["min-nodes"],
        "min_available_nodes": run_config["min-nodes"],
        "fraction_evaluate": float(run_config["evaluate"]),
    }
    strategy: Strategy
    match run_config["strategy"]:
        case "fedavg":
            strategy = FedAvg(**common_options)
        case "fedadam":
            strategy = FedAdam(
                eta=run_config["server-lr"], tau=run_config["server-tau"], **common_options
            )
        case "fedprox":
            strategy = FedProx(proximal_mu=run_config["proximal-mu"], **common_options)
        case name:
            raise InvalidInputError(f"strategy must be fedavg, fedadam or fedprox, got {name!r}")
    if run_config["selection"] == "all":
        return strategy
    selection_options = SelectionOptions(
        selection=run_config["selection"], deadline=run_config["deadline"] or None
    )
    return Selecting(strategy, selection_options)
