"""Polling loopback daemons that are slow to respond or have exited."""

from unittest.mock import Mock

import pytest

from opl.daemon.client import NotRunning, ResponseTimeoutError
from opl.lab.daemons import LoopbackFleet
from opl.protocol.errors import UnavailableError


def add_mock_daemon(fleet, status_error, exit_status):
    daemon = fleet.add_node({})
    daemon.client = Mock(status=Mock(side_effect=status_error))
    daemon.process = Mock(poll=Mock(return_value=exit_status))
    return daemon


def test_slow_daemon_is_polled_until_timeout_and_then_named(tmp_path):
    fleet = LoopbackFleet(tmp_path)
    daemon = add_mock_daemon(fleet, ResponseTimeoutError("no response"), exit_status=None)
    assert daemon.get_status() is None
    with pytest.raises(UnavailableError, match="after 0 s: node1 is not responding"):
        fleet.wait_until_settled(timeout_seconds=0)


def test_exited_daemon_is_reported_with_last_log_line(tmp_path):
    daemon = add_mock_daemon(LoopbackFleet(tmp_path), NotRunning("no socket"), exit_status=1)
    daemon.log_path.write_text("starting\ninvalid setting\n")
    with pytest.raises(UnavailableError, match="node1 exited with status 1: invalid setting"):
        daemon.get_status()
