"""opl on emulated Arm boards with Python 3.10. `.ci/aarch64` prepares and runs these checks."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

from opl.protocol.schema import DataKind
from tests.machines.debian import run_command

BIN_DIRECTORY = Path(os.environ["OPL_AARCH64_VENV"], "bin")
EMULATOR_PATH = Path(__file__).with_name("emulate_arm_board.sh")
PRINT_FEATURES_SCRIPT = """
import json, platform, sys
from opl.cli.diagnostics.benchmark_probe import prepare_default_model
from opl.trainers.engines.load import load_engine
features = prepare_default_model(load_engine("ort", 1), sys.argv[1])()
print(json.dumps([platform.machine(), features.tolist()]))
"""


def test_engine_trains_on_orin_with_8_of_12_cores_online():
    on_orin = (EMULATOR_PATH, "orin")
    import_command = ("prlimit", "--core=0", BIN_DIRECTORY / "python", "-c", "import onnxruntime")
    result = subprocess.run([*on_orin, *import_command], capture_output=True)
    assert result.returncode == -signal.SIGABRT, "the emulation no longer reproduces the fault"

    options = ("--check=cores", "--check=engine", "--json")
    output = run_command(*on_orin, BIN_DIRECTORY / "opl-cli", "doctor", *options)
    cores, engine = (finding["detail"] for finding in json.loads(output))
    assert "4 are offline" in cores and "trained a step" in engine


@pytest.mark.parametrize("kind", get_args(DataKind))
def test_default_model_gives_the_hosts_features_on_cortex_a72(kind):
    arguments = ("-c", PRINT_FEATURES_SCRIPT, kind)
    _, expected_features = json.loads(run_command(sys.executable, *arguments))  # it also downloads
    output = run_command(EMULATOR_PATH, "pi4", BIN_DIRECTORY / "python", *arguments)
    machine, features = json.loads(output)
    error = np.linalg.norm(np.subtract(features, expected_features))
    print(f"{kind}: relative error {error / np.linalg.norm(expected_features):.1e}")
    assert machine == "aarch64" and error < 1e-3 * np.linalg.norm(expected_features)
