"""The dashboard's table of sample counts by node and label, compared with the node's goal."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from opl.daemon.api_types import PeerReport, Status
from opl.daemon.report.formatters import describe_peer_state

LOCAL_NODE_NAME = "this node"

_MAX_COLUMNS = 30
_MAX_PEER_ROWS = 200


@dataclass(frozen=True)
class LabelMatrixColumn:
    label: str
    is_in_goal: bool
    is_learned: bool
    holder_count: int  # this node included, blocked peers excluded
    accuracy: float | None

    @property
    def is_missing(self) -> bool:
        return self.is_in_goal and not self.is_learned and not self.holder_count


@dataclass(frozen=True)
class LabelMatrixRow:
    name: str
    state: str  # empty for this node, and for a peer that accepts invitations
    sample_counts: Mapping[str, int]  # by label


@dataclass(frozen=True)
class LabelMatrix:
    """The table, truncated to `_MAX_COLUMNS` labels and `_MAX_PEER_ROWS` peers."""

    columns: list[LabelMatrixColumn]  # missing labels, the rest of the goal, then other labels
    rows: list[LabelMatrixRow]  # this node first
    goal_count: int
    learned_count: int  # of the goal's labels
    max_sample_count: int  # of the cells shown
    omitted_label_count: int
    omitted_peer_count: int


def build_label_matrix(
    status: Status, peers: Sequence[PeerReport], is_goal_label: Callable[[str], bool]
) -> LabelMatrix:
    columns = _build_columns(status, peers, is_goal_label)
    shown_columns = columns[:_MAX_COLUMNS]
    rows = [LabelMatrixRow(LOCAL_NODE_NAME, "", status["data"]["labels"])]
    rows += [_build_peer_row(peer) for peer in peers[:_MAX_PEER_ROWS]]
    cell_counts = (
        row.sample_counts.get(column.label, 0) for row in rows for column in shown_columns
    )
    return LabelMatrix(
        columns=shown_columns,
        rows=rows,
        goal_count=sum(column.is_in_goal for column in columns),
        learned_count=sum(column.is_in_goal and column.is_learned for column in columns),
        max_sample_count=max(cell_counts, default=0),
        omitted_label_count=len(columns) - len(shown_columns),
        omitted_peer_count=max(0, len(peers) - _MAX_PEER_ROWS),
    )


def _build_columns(
    status: Status, peers: Sequence[PeerReport], is_goal_label: Callable[[str], bool]
) -> list[LabelMatrixColumn]:
    model = status["model"]
    learned_labels = set(model["labels"]) if model else set()
    accuracies = model["accuracy"] if model else {}
    holder_counts = Counter(status["data"]["labels"].keys())
    for peer in peers:
        if not peer["blocked"]:
            holder_counts.update(label for label, count in peer["labels"].items() if count)
    columns = [
        LabelMatrixColumn(
            label=label,
            is_in_goal=is_goal_label(label),
            is_learned=label in learned_labels,
            holder_count=holder_counts[label],
            accuracy=accuracies.get(label),
        )
        for label in {*status["goal"], *learned_labels, *holder_counts}
    ]
    columns.sort(key=lambda column: (not column.is_in_goal, not column.is_missing, column.label))
    return columns


def _build_peer_row(peer: PeerReport) -> LabelMatrixRow:
    state = describe_peer_state(peer)
    return LabelMatrixRow(
        name=peer["name"] or peer["id"],  # a Bluetooth advert carries no name
        state="" if state == "accepting" else state,
        sample_counts=peer["labels"],
    )
