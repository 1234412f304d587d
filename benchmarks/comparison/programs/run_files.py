"""The files through which the benchmark and a baseline's processes communicate."""

import json
import os
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

NODE_COUNT = 5
ACCURACY_TARGETS = (0.6, 0.7)
MAX_ROUNDS = 10**6  # never reached, since the benchmark kills the processes
RUN_DIRECTORY_VARIABLE = "COMPARISON_RUN_DIRECTORY"

# Names in the run directory.
TASK_DIRECTORY = "task"
MODELS_DIRECTORY = "models"
HYPERPARAMETERS_FILE = "hyperparameters.json"
LOADED_PATHS_FILE = "loaded_paths.json"
SEARCH_PLAN_FILE = "search_plan.json"
SEARCH_RESULT_FILE = "search_result.json"
IDLE_REQUEST_FILE = "idle_request"
IDLE_CONFIRMATION_FILE = "idle_confirmation"


@dataclass(frozen=True)
class BaselineHyperparameters:
    """A baseline's training configuration. The field names are keys in setups.json."""

    strategy: str  # the name of the baseline's own class
    steps: int  # SGD steps on each node in each round
    batch: int  # samples per step
    rate: float  # the nodes' learning rate
    options: dict[str, float] = field(default_factory=dict)  # keyword arguments of the strategy
    proximal: float = 0.0  # FedProx's μ

    def __str__(self) -> str:
        options = {**self.options, "μ": self.proximal} if self.proximal else self.options
        option_text = "".join(f", {name} {value:g}" for name, value in options.items())
        return f"{self.strategy}{option_text}; {self.steps} × {self.batch} samples at {self.rate:g}"


def get_run_directory() -> Path:
    return Path(os.environ[RUN_DIRECTORY_VARIABLE])


def read_hyperparameters() -> BaselineHyperparameters:
    path = get_run_directory() / HYPERPARAMETERS_FILE
    return BaselineHyperparameters(**json.loads(path.read_text()))


def read_arrays(name: str) -> dict[str, np.ndarray]:
    """Return the arrays of the task's file `name`.npz."""
    with np.load(get_run_directory() / TASK_DIRECTORY / f"{name}.npz") as arrays:
        return dict(arrays)


def read_initial_weights() -> list[np.ndarray]:
    return list(read_arrays("initial").values())


def save_weights(weights: list[np.ndarray]) -> None:
    """Save a round's model for later scoring, in a file named after the current time."""
    timestamp = time.time()
    temporary_path = get_run_directory() / "weights.tmp"
    np.concatenate([weight.ravel() for weight in weights], dtype=np.float32).tofile(temporary_path)
    temporary_path.rename(get_run_directory() / MODELS_DIRECTORY / repr(timestamp))


def idle_if_requested() -> None:
    """Block this thread for good if the benchmark has asked the nodes to stop learning."""
    if (get_run_directory() / IDLE_REQUEST_FILE).exists():
        (get_run_directory() / IDLE_CONFIRMATION_FILE).touch()
        sleep_until_killed()


def sleep_until_killed() -> None:
    time.sleep(10**6)
