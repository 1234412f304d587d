"""Fine-tuning in joint steps with fake neighbours."""

from dataclasses import replace

from opl.trainers.adaptation.joint_tuning import fine_tune_with_neighbours
from opl.trainers.core.model import Head
from opl.trainers.strategies.peer_group import PeerGroup
from tests.distribution_shifts import (
    LABELS,
    find_changed_weights,
    get_trained_model,
    measure_accuracy,
)
from tests.trainers.strategies.fake_learner import FakeLearnerContext


async def test_only_selected_block_and_head_are_transferred_and_changed(tmp_path):
    context = FakeLearnerContext(tmp_path)
    gradient_sizes_bytes = set()

    def record_gradient_size(request, content):
        if request.type == "gradient":
            gradient_sizes_bytes.add(len(content))
        return content

    for labels in (LABELS[:2], LABELS[2:]):
        context.add_neighbour(labels, count=200, tamper=record_gradient_size)
    model = replace(get_trained_model(), head=Head.create_empty(256).with_labels(LABELS))
    async with PeerGroup(context) as peer_group:
        await peer_group.invite_holders(context.get_holders())
        tuned, step_count = await fine_tune_with_neighbours(peer_group, model, ("block1",), 50)

    assert step_count == 50
    assert measure_accuracy(tuned) > 0.7
    expected_weights = {"conv0.weight", "bn0.scale", "bn0.bias", "head.weight", "head.bias"}
    assert find_changed_weights(model, tuned) == expected_weights
    block_size = 8 * 9 + 2 * 8
    statistics_size = 2 * 8
    head_size = 5 * 257
    assert gradient_sizes_bytes == {2 * (block_size + statistics_size + head_size)}
