"""Cost forecasts from a client's measured rounds."""

import numpy as np
import pytest

from opl.trainers.federation.cost_forecast import ClientCostHistory, RoundMeasurement


def create_measurement(steps, seconds, thermal="nominal", joules=None):
    return RoundMeasurement(steps, 100, 3200, seconds, thermal, joules=joules)


def create_history(measurements):
    history = ClientCostHistory(measurements[0])
    for measurement in measurements[1:]:
        history.record_measurement(measurement)
    return history


def create_full_round_history(durations):
    return create_history([create_measurement(100, seconds) for seconds in durations])


def predict_full_round(history, thermal="nominal"):
    return history.forecast_cost(thermal).predict_seconds(100)


def test_fixed_time_is_separated_from_step_time():
    history = create_history(
        [create_measurement(steps, 0.5 + 0.02 * steps) for steps in (8, 100, 100)]
    )
    assert history.forecast_cost("nominal").predict_seconds(30) == pytest.approx(1.1)


@pytest.mark.parametrize("seed", range(20))
def test_three_noisy_rounds_after_cold_probe_predict_within_20_percent(seed):
    rng = np.random.default_rng(seed)
    step_seconds = rng.uniform(0.01, 0.1)
    probe = create_measurement(8, 1 + 8 * step_seconds)
    rounds = [create_measurement(100, 100 * step_seconds * rng.uniform(0.9, 1.1)) for _ in range(3)]
    history = create_history([probe, *rounds])
    assert predict_full_round(history) == pytest.approx(100 * step_seconds, rel=0.2)


def test_single_outlier_is_ignored_and_lasting_change_is_followed():
    history = create_full_round_history([2, 2, 2, 9])
    assert predict_full_round(history) == pytest.approx(2)
    history.record_measurement(create_measurement(100, 9))
    assert predict_full_round(history) == pytest.approx(9)


def test_each_thermal_state_has_separate_forecast():
    history = create_full_round_history([2, 2])
    assert predict_full_round(history, "fair") > 2.2
    history.record_measurement(create_measurement(100, 7, "fair"))
    assert predict_full_round(history, "fair") == pytest.approx(7)
    assert predict_full_round(history, "nominal") == pytest.approx(2)


def test_timeout_is_lower_bound_of_forecast():
    history = create_full_round_history([2] * 5)
    history.record_timeout(100, 14, "nominal")
    assert predict_full_round(history) > 14


def test_energy_forecast_uses_measured_power():
    forecast = create_history([create_measurement(100, 2, joules=30)] * 2).forecast_cost("nominal")
    assert forecast.predict_joules(50) == pytest.approx(15)
    assert forecast.compute_max_steps(seconds=60, joules=15) == 50


@pytest.mark.parametrize(("durations", "expected_seconds"), [([2] * 8, 2), ([2, 2, 2.6] * 3, 2.6)])
def test_margin_covers_frequent_overruns(durations, expected_seconds):
    forecast = create_full_round_history(durations).forecast_cost("nominal").apply_margin()
    assert forecast.predict_seconds(100) == pytest.approx(expected_seconds)
