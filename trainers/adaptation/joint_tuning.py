"""Fine-tuning in joint steps. Only the trained blocks and the head are sent to or from peers."""

from asyncio import to_thread

from opl.trainers.core.model import Model
from opl.trainers.strategies.candidate import CandidateModel, CandidateProgress
from opl.trainers.strategies.joint_steps import JointStepRunner
from opl.trainers.strategies.peer_group import PeerGroup

_LEARNING_RATE = 1e-3
_EVALUATION_INTERVAL_STEPS = 25
_PATIENCE_STEPS = 2 * _EVALUATION_INTERVAL_STEPS
_MAX_STEPS = 400


async def fine_tune_with_neighbours(
    peer_group: PeerGroup, model: Model, blocks: tuple[str, ...], max_steps: int
) -> tuple[Model, int]:
    """Train `blocks` and the head with `peer_group`, with early stopping.

    Return the best model on the group's held-out samples, and the number of steps taken.
    """
    progress = CandidateProgress(origin=model.trunk.digest, blocks=blocks)
    candidate = await to_thread(CandidateModel, model, progress, _LEARNING_RATE)
    step_limit = min(max_steps, _MAX_STEPS)
    async with JointStepRunner(peer_group, candidate) as runner:
        while (
            runner.covers_all_labels
            and candidate.step_count < step_limit
            and candidate.step_count - candidate.progress.gained_at < _PATIENCE_STEPS
        ):
            end_step = min(step_limit, candidate.step_count + _EVALUATION_INTERVAL_STEPS)
            await runner.run_steps(end_step, lambda: False)
            await runner.evaluate_candidate()
    return await to_thread(candidate.get_best_model), candidate.step_count
