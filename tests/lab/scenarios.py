"""Small scenarios on the demo's data."""

from opl.lab.scenario import DEMO_SCENARIO_PATH, Scenario
from tests import fashion_mnist

TRAINING_DATA_PATH = DEMO_SCENARIO_PATH.with_name("train.npz")


def create_scenario(base_directory, **values):
    """Return a scenario without baselines, in which `values` override the top-level keys."""
    defaults = {
        "data": str(TRAINING_DATA_PATH),
        "test": str(fashion_mnist.TEST_DATA_PATH),
        "samples": 40,
        "epochs": 0,
    }
    return Scenario.from_dict(defaults | values, base_directory, "the test")
