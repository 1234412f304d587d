"""A `ServerApp` and a `ClientApp` for Flower's SuperLink and SuperNodes."""

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp, strategy

from benchmarks.comparison.programs import run_files

server_app = ServerApp()
client_app = ClientApp()


def save_round_model(round_number: int, arrays: ArrayRecord) -> None:
    if round_number > 0:  # round 0 evaluates the initial weights
        run_files.save_weights(arrays.to_numpy_ndarrays())
        run_files.idle_if_requested()


@server_app.main()
def run_server(grid: Grid, _: Context) -> None:
    hyperparameters = run_files.read_hyperparameters()
    strategy_class = getattr(strategy, hyperparameters.strategy)
    server_strategy = strategy_class(
        fraction_evaluate=0.0,
        min_train_nodes=run_files.NODE_COUNT,
        min_available_nodes=run_files.NODE_COUNT,
        **hyperparameters.options,
    )
    initial_arrays = ArrayRecord(run_files.read_initial_weights())
    server_strategy.start(grid, initial_arrays, run_files.MAX_ROUNDS, evaluate_fn=save_round_model)


@client_app.train()
def train_round(message: Message, context: Context) -> Message:
    # Imported here, so that the server does not load PyTorch.
    from benchmarks.comparison.programs.trainer import TorchNodeTrainer

    round_number = int(message.content["config"]["server-round"])
    trainer = TorchNodeTrainer(f"data{context.node_config['index']}", seed=round_number)
    weights = trainer.train_round(
        message.content["arrays"].to_numpy_ndarrays(), run_files.read_hyperparameters()
    )
    metrics = MetricRecord({"num-examples": trainer.sample_count})
    reply = RecordDict({"arrays": ArrayRecord(weights), "metrics": metrics})
    return Message(reply, reply_to=message)
