"""The states of the `auto` strategy, and the pure function that selects one."""

from dataclasses import dataclass
from enum import Enum, auto

from opl.trainers.strategies.interface import DataHolder


class AutoState(Enum):
    """What `auto` does in one iteration, once its summaries and its head are up to date."""

    CHECK_PENDING_TRUNK = auto()  # fetch the summaries that a pending trunk lacks, and check it
    TRAIN_PARTIAL_ROUND = auto()  # train on the labels that are in range
    IDLE = auto()
    WAIT_FOR_HOLDER = auto()  # a label's only holders in range do not accept sessions
    ADOPT_MODEL = auto()  # check the trunk of a peer that has the same plan
    FOLLOW_LEADER = auto()  # let a peer that has the same plan do the training
    WAIT_FOR_PLANS = auto()  # give peers time to publish the same plan
    TRAIN_JOINTLY = auto()


@dataclass(frozen=True)
class AutoSnapshot:
    """The facts that determine the state.

    A partner is a holder in range that has consistent labels and a link fast enough for training.
    """

    is_trainable: bool  # the settings, the roles and the labels allow training the trunk
    fits_in_memory: bool
    covers_all_labels: bool  # the partners hold every required label
    has_brief_contact: bool  # a partner is expected to leave soon
    is_local_data_unreadable: bool = False  # the node has learned from it, so it should return

    # These need I/O, so they are determined only if `allows_partial_training`.
    is_pending_trunk_due: bool = False
    is_partial_round_due: bool = False

    # These are determined only if `allows_joint_training`.
    has_new_data: bool = False  # the sample counts differ from those of the last joint training
    unavailable_labels: tuple[str, ...] = ()  # required, and on no partner that accepts sessions
    offering_peers: tuple[DataHolder, ...] = ()  # have the same plan and an unchecked trunk
    leader: DataHolder | None = None  # has the same plan, and has trained more than this node
    is_plan_new: bool = False  # peers may not have seen the plan yet

    @property
    def allows_joint_training(self) -> bool:
        """Whether this node can take part in a plan, if only by adopting the result."""
        return self.is_trainable and self.covers_all_labels

    @property
    def allows_partial_training(self) -> bool:
        """Whether the trunk can be trained, but joint training is impossible or will be cut off."""
        if not (self.is_trainable and self.fits_in_memory) or self.is_local_data_unreadable:
            return False
        return self.has_brief_contact or not self.covers_all_labels

    @property
    def needs_joint_training(self) -> bool:
        return self.allows_joint_training and self.fits_in_memory and self.has_new_data


def select_state(snapshot: AutoSnapshot) -> AutoState:
    """Return the state of the highest priority that applies to `snapshot`."""
    if snapshot.allows_partial_training:
        if snapshot.is_pending_trunk_due:
            return AutoState.CHECK_PENDING_TRUNK
        if snapshot.is_partial_round_due:
            return AutoState.TRAIN_PARTIAL_ROUND
    if not snapshot.allows_joint_training:
        return AutoState.IDLE
    # Without the local data, the plan may match that of other peers although no data is new.
    can_adopt = bool(snapshot.offering_peers) and not snapshot.is_local_data_unreadable
    if not (snapshot.needs_joint_training or can_adopt):
        return AutoState.IDLE
    if snapshot.unavailable_labels:
        return AutoState.WAIT_FOR_HOLDER
    if snapshot.offering_peers:
        return AutoState.ADOPT_MODEL
    if snapshot.leader:
        return AutoState.FOLLOW_LEADER
    if snapshot.is_plan_new:
        return AutoState.WAIT_FOR_PLANS
    return AutoState.TRAIN_JOINTLY
