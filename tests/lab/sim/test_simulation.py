"""Whole simulations, and the backend's cost model and feature cache."""

import json
import os

import numpy as np
import pytest

from opl.lab.sim.backend import count_forward_flops
from opl.lab.sim.engine import FeatureCachingEngine
from opl.lab.sim.simulation import Simulation
from opl.protocol.errors import InvalidInputError
from opl.trainers.engines.load import load_engine
from tests import fashion_mnist
from tests.lab.scenarios import TRAINING_DATA_PATH, create_scenario
from tests.system.driver import run_cli
from tests.system.protocol_client import build_test_model


def create_simulation(root, **scenario_values):
    scenario = create_scenario(root, **scenario_values)
    return Simulation(scenario, root, on_progress=lambda _: None, process_count=1)


def test_moving_fleet_gives_same_result_on_any_number_of_cores(tmp_path):
    scenario_path = tmp_path / "fleet.toml"
    scenario_path.write_text(f"""
        data = "{TRAINING_DATA_PATH}"
        test = "{fashion_mnist.TEST_DATA_PATH}"
        samples = 30
        epochs = 1
        settings.learning.max_steps = 0
        settings.model.size = {fashion_mnist.SMALL_IMAGE_SIZE}
        sim = {{contacts = "waypoint", duration = 300, side = 120}}
        nodes = [
            {{count = 2, random_labels = 2}},
            {{random_labels = 2, settings.learning.max_steps = 5}},
            {{labels = ["coat"], learns = false}},
        ]
    """)
    html_path = tmp_path / "report.html"
    csv_directory = tmp_path / "csv"
    command = ("sim", scenario_path, "--json")
    output = run_cli(*command, "--cores", 1, "--out", html_path, "--csv", csv_directory)
    assert run_cli(*command, "--cores", 2, env={**os.environ, "PYTHONHASHSEED": "1"}) == output
    nodes = json.loads(output)["nodes"]
    assert [node["name"] for node in nodes] == ["node1", "node2", "node3"]
    for node in nodes:
        assert node["together"] == node["curve"][-1][1] > 2 / len(node["goal"]) >= node["alone"]
    assert "Simulated" in html_path.read_text()
    assert any("summarise" in path.read_text() for path in csv_directory.iterdir())


def test_end_of_contact_interrupts_slow_transfer_or_computation(tmp_path):
    rows = ["start,end,a,b", "0,1,1,2", "100,200,1,3", "300,400,1,4", "500,600,1,5"]
    (tmp_path / "trace.csv").write_text("\n".join(rows))
    nodes = [
        {"labels": ["trouser"], "settings": {"learning.max_steps": 0}},
        {"name": "short-contact", "labels": ["coat"], "mbps": 0.5, "learns": False},
        {"name": "slow-board", "labels": ["dress"], "gflops": 0.001, "learns": False},
        {"name": "slow-link", "labels": ["pullover"], "mbps": 0.001, "learns": False},
        {"name": "sufficient", "labels": ["t-shirt"], "gflops": 0.1, "learns": False},
    ]
    sim_settings = {"contacts": "trace", "trace": "trace.csv"}
    result, (outcome,) = create_simulation(tmp_path, nodes=nodes, sim=sim_settings).run()
    interruptions = {
        (event["peer"], round(event["time"]))
        for event in outcome.history
        if "gone" in event["detail"]
    }
    assert interruptions == {("short-contact", 1), ("slow-board", 200), ("slow-link", 400)}
    (timing,) = (timing for timing in outcome.records.timings if timing.step == "summarise")
    compute_seconds = 36 * count_forward_flops(build_test_model((), "cnn").trunk) / 1e8
    assert timing.name == "sufficient"
    assert timing.seconds == pytest.approx(compute_seconds + timing.received / 2.5e6, abs=0.01)
    assert outcome.get_accuracy(at_time=500) == 0.2
    assert 0.35 < result["nodes"][0]["together"] <= 0.4


def test_only_one_learner_trains_when_models_are_shared(tmp_path):
    result, outcomes = create_simulation(
        tmp_path,
        nodes=[{"labels": ["trouser", "coat"]}, {"labels": ["pullover", "t-shirt"]}],
        settings={"learning.max_steps": 30, "model.size": fashion_mnist.SMALL_IMAGE_SIZE},
        sim={"share_models": True},
    ).run()
    has_gradient_steps = [
        any(timing.step == "gradient" for timing in outcome.records.timings) for outcome in outcomes
    ]
    assert sorted(has_gradient_steps) == [False, True]
    assert all(node["settled"] and node["together"] > 0.6 for node in result["nodes"])


def test_too_many_nodes_in_range_are_rejected(tmp_path):
    with pytest.raises(InvalidInputError, match="at most 200 nodes"):
        create_simulation(tmp_path, nodes=[{"count": 201}])


def test_forward_flops_count_convolution_products():
    product_count = 28 * 28 * 32 * 9 + 14 * 14 * 64 * 32 * 9 + 7 * 7 * 64 * 64 * 9
    flops = count_forward_flops(build_test_model((), "cnn").trunk)
    assert flops == pytest.approx(2 * product_count, rel=1e-3)


def test_cached_features_match_real_engine_across_instances(tmp_path):
    trunk = build_test_model((), "cnn").trunk
    images = fashion_mnist.load_images("coat")[:9, ..., None]

    def extract_with_new_engine(inputs):
        engine = FeatureCachingEngine(tmp_path)
        engine.frozen_trunk_digests.add(trunk.digest)
        return engine.create_extractor(trunk)(inputs)

    subset_features = extract_with_new_engine(images[3:])
    all_features = extract_with_new_engine(images)
    assert (subset_features == all_features[3:]).all()
    expected_features = load_engine("ort", 1).create_extractor(trunk)(images)
    np.testing.assert_allclose(all_features, expected_features, atol=1e-4)
