"""Validation and defaults of a scenario."""

import pytest

from opl.lab.scenario import Scenario
from opl.protocol.errors import InvalidInputError
from tests.lab.scenarios import create_scenario


@pytest.mark.parametrize(
    ("node_count", "overrides", "expected_epochs"),
    [(200, {}, 20), (201, {}, 0), (201, {"epochs": 20}, 20)],
)
def test_large_fleet_has_no_baselines_by_default(tmp_path, node_count, overrides, expected_epochs):
    values = {"data": "a.npz", "test": "b.npz", "nodes": [{"count": node_count}], **overrides}
    assert Scenario.from_dict(values, tmp_path, "the test").epochs == expected_epochs


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ({"sim": {"contacts": "trace"}}, 'contacts = "trace" requires trace'),
        ({"sim": {"trace": "trace.csv"}}, 'trace requires contacts = "trace", got "all"'),
        ({"sim": {"mpbs": 1}}, r"the nearest is sim\.mbps"),
        ({"nodes": [{"labels": ["coat"], "mislabelled": True}]}, "needs two labels"),
        ({"nodes": [{"count": 6000}] * 2}, "the limit is 10000"),
    ],
)
def test_invalid_scenario_is_rejected_with_cause(tmp_path, values, expected_message):
    with pytest.raises(InvalidInputError, match=expected_message):
        create_scenario(tmp_path, **{"nodes": [{}], **values})
