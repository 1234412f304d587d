"""Fixtures that give a test real daemons."""

import os
from pathlib import Path

import psutil
import pytest

from opl.protocol.identity import FleetIdentity
from tests.system.driver import start_node
from tests.system.forked_processes import ForkedDaemons


@pytest.fixture
def fleet(tmp_path):
    """Real daemons. None may log a traceback or leave a process behind."""
    with ForkedDaemons(tmp_path) as daemons:
        yield daemons
    for daemon in daemons:
        log = daemon.log_path.read_text() if daemon.log_path.exists() else ""
        assert "Traceback" not in log, log
    processes = [
        process
        for process in psutil.process_iter(["cmdline"])
        if f"{tmp_path}/" in str(process.info["cmdline"])
    ]
    _, survivors = psutil.wait_procs(processes, 60)
    assert not survivors


@pytest.fixture
def seeded_fleet(fleet):
    """For a test of accuracy: one key, and so one initial model, in every run.

    Its nodes must have mDNS off, or they would meet those of the other tests that use it.
    """
    fleet.fleet = FleetIdentity(bytes(32))
    return fleet


@pytest.fixture
def toy_node(fleet, monkeypatch):
    """A node, not yet started, whose daemon has the toy role."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    node = start_node(fleet, start=False)
    node.main_module = "tests.system.toy_role"
    return node
