"""The strategies, by their names in the setting `learning.strategy`."""

from collections.abc import Callable, Collection, Sequence

from opl.trainers.strategies.auto import AutoStrategy, UpdateTask
from opl.trainers.strategies.baselines import (
    AveragingStrategy,
    GreedyOppclStrategy,
    MomentumOppclStrategy,
)
from opl.trainers.strategies.interface import LearnerContext, LearningStrategy, StoredModel

_BASELINES: dict[str, Callable[[LearnerContext, StoredModel], LearningStrategy]] = {
    "average": AveragingStrategy,
    "oppcl-greedy": GreedyOppclStrategy,
    "oppcl-momentum": MomentumOppclStrategy,
}


def create_strategy(
    context: LearnerContext,
    initial_model: StoredModel,
    get_update_tasks: Callable[[], Sequence[UpdateTask]] = tuple,
    external_holder_ids: Collection[str] = (),
) -> LearningStrategy:
    """Create the strategy that `context.options` names. Only "auto" runs update tasks.

    `external_holder_ids` are the IDs under which summaries from outside the fleet are stored.
    This blocks, to read the strategy's stored state.
    """
    if context.options.strategy == "auto":
        return AutoStrategy(context, initial_model, get_update_tasks, external_holder_ids)
    return _BASELINES[context.options.strategy](context, initial_model)
