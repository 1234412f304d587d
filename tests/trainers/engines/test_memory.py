"""Memory estimates, and the limits that the engine enforces with them."""

import subprocess
import sys
import time

import pytest

from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import MEBIBYTE
from opl.trainers.engines.planner import estimate_forward_memory, estimate_training_memory
from tests.trainers.engines.graphs import (
    ENGINE,
    compute_model_gradient,
    create_builtin_model,
    create_differentiator,
    create_model_from_text,
    get_block_names,
)

# Prints how much a statement raises the peak resident memory of a process that has run one step.
MEASUREMENT_SCRIPT = """
import re
from pathlib import Path
from tests.trainers.engines.graphs import *

def read_peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

model = create_builtin_model("resnet26", 32)
compute_model_gradient(model, 1)
baseline_bytes = read_peak_bytes()
{statement}
print(read_peak_bytes() - baseline_bytes)
"""


def measure_peak_growth_bytes(statement, root_directory):
    command = [sys.executable, "-c", MEASUREMENT_SCRIPT.format(statement=statement)]
    return int(subprocess.run(command, cwd=root_directory, capture_output=True, check=True).stdout)


def test_estimate_is_close_upper_bound_of_measured_memory(pytestconfig):
    model = create_builtin_model("resnet26", 32)
    estimated_bytes = estimate_training_memory(model, get_block_names(model), 31)
    statement = "compute_model_gradient(model, 31, shared_statistics=False)"
    measured_bytes = measure_peak_growth_bytes(statement, pytestconfig.rootpath)
    assert estimated_bytes / 2.5 < measured_bytes < estimated_bytes


def test_batch_is_split_to_fit_memory_limit(pytestconfig):
    statement = (
        "compute_model_gradient(model, 64, shared_statistics=False, memory_limit_bytes=48 << 20)"
    )
    assert measure_peak_growth_bytes(statement, pytestconfig.rootpath) < 48 * MEBIBYTE


def test_extractor_memory_is_bounded_for_large_batch(pytestconfig):
    statement = "ENGINE.create_extractor(model.trunk)(create_random_batch(model, 600)[0])"
    assert measure_peak_growth_bytes(statement, pytestconfig.rootpath) < 24 * MEBIBYTE


def test_estimate_decreases_with_fewer_samples_and_fewer_trained_blocks():
    model = create_builtin_model("cnn", 32)
    blocks = get_block_names(model)
    estimates = [
        estimate_training_memory(model, blocks[start:], 64) for start in range(len(blocks) + 1)
    ]
    assert estimates == sorted(set(estimates), reverse=True)
    assert estimate_training_memory(model, blocks, 8) < estimates[0]
    assert estimate_forward_memory(model.trunk, 8) < estimate_forward_memory(model.trunk, 64)


@pytest.mark.parametrize("frozen_block_count", [0, 1])
def test_estimate_for_one_sample_is_minimum_memory_limit(frozen_block_count):
    model = create_builtin_model("cnn", 32)
    blocks = get_block_names(model)[frozen_block_count:]
    min_bytes = estimate_training_memory(model, blocks, 1)
    assert compute_model_gradient(model, 5, blocks, memory_limit_bytes=min_bytes).loss > 0
    with pytest.raises(InvalidInputError, match="MiB of memory for a single sample"):
        create_differentiator(model, blocks, memory_limit_bytes=min_bytes - 1)


@pytest.mark.parametrize(
    "text",
    [
        "s = Constant<value_ints = [1, 1, 100000000000]>() h = Tile(x, s)",
        "s = Constant<value_ints = [0, 0, 0, 0, 0, 9000000000]>() h = Pad(x, s)",
        "s = Constant<value_ints = [90000, 1, 90000]>() c = ConstantOfShape(s) "
        "m = ReduceMax(c) h = Add(x, m)",
    ],
)
def test_oversized_graph_is_rejected_without_running(text):
    model = create_model_from_text(f"{text} y = ReduceMean<axes = [2]>(h)", (3, 4), width=3)
    start_seconds = time.process_time()
    assert estimate_training_memory(model, ("offset",), 16) > 1 << 36
    with pytest.raises(InvalidInputError, match="MiB of memory"):
        compute_model_gradient(model, 2)
    with pytest.raises(InvalidInputError, match="MiB of memory"):
        ENGINE.create_extractor(model.trunk)
    assert time.process_time() - start_seconds < 1


def test_oversized_window_is_rejected_without_running():
    text = "p = MaxPool<kernel_shape = [200, 200], pads = [99, 99, 99, 99]>(x) y = GlobalMaxPool(p)"
    model = create_model_from_text(text, (1, 200, 200), width=1)
    with pytest.raises(InvalidInputError, match="MaxPool is too large to train"):
        compute_model_gradient(model, 1)
