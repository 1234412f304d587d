"""The scenario file of a lab or a simulation."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, model_validator

from opl.daemon.config.settings_file import build_settings, flatten_tables, resolve_relative_paths
from opl.daemon.config.toml_validation import read_document, validate_table
from opl.protocol.base_models import SettingsTable
from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import MAX_LABELS
from opl.protocol.schema import Label

DEMO_SCENARIO_PATH = Path(__file__).with_name("demo") / "scenario.toml"

MAX_SCENARIO_NODES = 10_000
MAX_FULLY_CONNECTED_NODES = 200  # nodes that are all in range of each other
MAX_DURATION_SECONDS = 366 * 86_400

_DEFAULT_NODE_NAME = "node"


class ScenarioNode(SettingsTable):
    """One `[[nodes]]` table, which describes `count` nodes."""

    name: str | None = None
    count: int = Field(default=1, ge=1, le=MAX_SCENARIO_NODES)
    labels: tuple[Label, ...] = ()  # that it holds
    random_labels: int = Field(default=0, ge=0, le=MAX_LABELS)  # additional, drawn for each node
    samples: int | None = Field(default=None, ge=1)  # per label; by default, the scenario's
    mislabelled: bool = False  # each label's samples are given the next label
    goal: tuple[Label, ...] = ()
    # The size of a goal that consists of the node's own labels, then random ones.
    random_goal: int = Field(default=0, ge=0, le=MAX_LABELS)
    learns: bool = True
    gflops: float | None = Field(default=None, ge=1e-3)
    mbps: float | None = Field(default=None, ge=1e-3)
    settings: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _validate_labels(self) -> "ScenarioNode":
        label_count = len(set(self.labels)) + self.random_labels
        if self.mislabelled and label_count < 2:
            raise ValueError(f"a mislabelled node needs two labels or more, got {label_count}")
        if self.goal and self.random_goal:
            raise ValueError(
                f"set goal or random_goal, not both; got {list(self.goal)} and {self.random_goal}"
            )
        return self


class SimulationSettings(SettingsTable):
    """The `[sim]` table. Lengths are in metres, and times in seconds."""

    contacts: Literal["all", "waypoint", "levy", "trace"] = "all"
    trace: Path | None = None
    duration: int = Field(default=3600, ge=1, le=MAX_DURATION_SECONDS)
    side: float = Field(default=500, ge=1, le=1e6)  # of the square that nodes move in
    range: float = Field(default=50, gt=0)
    speed: float = Field(default=1.4, gt=0, le=1000)
    pause: float = Field(default=60, ge=0, le=MAX_DURATION_SECONDS)  # the maximum between legs
    gflops: float = Field(default=10, ge=1e-3)
    mbps: float = Field(default=20, ge=1e-3)
    latency: float = Field(default=0.005, ge=1e-4, le=60)  # of a round trip
    share_models: bool = False

    @model_validator(mode="after")
    def _validate_trace(self) -> "SimulationSettings":
        if self.contacts == "trace" and self.trace is None:
            raise ValueError('contacts = "trace" requires trace = "FILE.csv"')
        if self.contacts != "trace" and self.trace is not None:
            raise ValueError(f'trace requires contacts = "trace", got "{self.contacts}"')
        return self


class Scenario(SettingsTable):
    """A fleet and its data. Create one with `from_file` or `from_dict`."""

    data: Path  # an .npz file, or a directory with one subdirectory per label
    test: Path
    model: str = "cnn"
    samples: int = Field(default=300, ge=1)  # per label and node
    overlap: bool = False  # whether several nodes may hold the same sample
    epochs: int = Field(default=20, ge=0)  # of the baselines, alone and pooled
    seed: int = Field(default=0, ge=0)
    timeout: float = Field(default=3600, gt=0, le=MAX_DURATION_SECONDS)  # seconds
    settings: dict[str, Any] = Field(default_factory=dict)
    sim: SimulationSettings = Field(default_factory=SimulationSettings)
    nodes: tuple[ScenarioNode, ...] = Field(min_length=1)

    @classmethod
    def from_file(cls, path: Path) -> "Scenario":
        return cls.from_dict(read_document(path).unwrap(), path.absolute().parent, str(path))

    @classmethod
    def from_dict(
        cls, values: dict[str, Any], base_directory: Path, source_name: str
    ) -> "Scenario":
        """Validate `values`, and expand `nodes` to one entry per node with its complete settings.

        Relative paths are resolved against `base_directory`. Errors name `source_name`.
        """
        scenario = validate_table(cls, values, source_name)
        node_count = sum(node.count for node in scenario.nodes)
        if node_count > MAX_SCENARIO_NODES:
            raise InvalidInputError(
                f"{source_name}: the scenario has {node_count} nodes, "
                f"and the limit is {MAX_SCENARIO_NODES}"
            )
        updates: dict[str, Any] = {
            "data": base_directory / scenario.data,
            "test": base_directory / scenario.test,
            "nodes": scenario._expand_nodes(base_directory, source_name),
        }
        if scenario.sim.trace:
            trace_path = base_directory / scenario.sim.trace
            updates["sim"] = scenario.sim.model_copy(update={"trace": trace_path})
        if node_count > MAX_FULLY_CONNECTED_NODES and "epochs" not in values:
            # Training a baseline for every learner would take far longer than the run itself.
            updates["epochs"] = 0
        return scenario.model_copy(update=updates)

    def validate_fully_connected_size(self) -> None:
        """Check that the nodes are few enough to all be in range of each other."""
        if len(self.nodes) > MAX_FULLY_CONNECTED_NODES:
            raise InvalidInputError(
                f"at most {MAX_FULLY_CONNECTED_NODES} nodes can all be in range, "
                f"got {len(self.nodes)}; `opl-cli sim` accepts more if sim.contacts is set"
            )

    def _expand_nodes(self, base_directory: Path, source_name: str) -> tuple[ScenarioNode, ...]:
        expanded_nodes: list[ScenarioNode] = []
        for node in self.nodes:
            overrides = {
                "name": node.name or _DEFAULT_NODE_NAME,
                "model.source": self.model,
                "learning.goal": list(node.goal),
                "learning.enabled": node.learns,
                **flatten_tables(self.settings),
                **flatten_tables(node.settings),
            }
            base_name = build_settings(overrides, source_name).name
            overrides = resolve_relative_paths(overrides, base_directory)
            for copy_number in range(1, node.count + 1):
                if base_name == _DEFAULT_NODE_NAME and not node.name:
                    name = f"{base_name}{len(expanded_nodes) + 1}"
                elif node.count > 1:
                    name = f"{base_name}{copy_number}"
                else:
                    name = base_name
                updates = {"name": name, "count": 1, "settings": {**overrides, "name": name}}
                expanded_nodes.append(node.model_copy(update=updates))
        return tuple(expanded_nodes)
