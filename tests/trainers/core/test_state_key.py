"""Typed keys for stored state."""

import pytest

from opl.protocol.base_models import FrozenModel
from opl.protocol.errors import StorageError
from opl.trainers.core.state_key import StateKey


class StepCounter(FrozenModel):
    steps: int = 0


COUNTER_KEY = StateKey("counter", StepCounter, StepCounter())


@pytest.mark.parametrize(
    ("key", "value", "text"),
    [
        (COUNTER_KEY, StepCounter(steps=3), '{"steps":3}'),
        (StateKey("serial", str, ""), "10000000abc", "10000000abc"),
        (StateKey("columns", tuple[str, ...], ()), ("rain", "wind"), '["rain","wind"]'),
    ],
)
def test_values_round_trip_through_their_stored_form(key, value, text):
    assert key.encode_value(value) == text
    assert key.decode_value(text) == value
    assert key.decode_value(None) == key.default


def test_unknown_field_is_refused_by_name():
    with pytest.raises(StorageError, match=r"stored state 'counter' .*step_count"):
        COUNTER_KEY.decode_value('{"step_count":3}')
