"""Commands that change one node's settings at the same time lose none of the changes."""

import string
from concurrent.futures import ThreadPoolExecutor

import pytest

from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.settings_file import flatten_tables, load_settings, update_settings_file
from opl.daemon.storage.node_creation import create_node
from opl.protocol.identity import FleetIdentity
from tests.system.driver import run_cli

PEER_IDS = [f"{letter:a<23}{digit}" for letter in string.ascii_lowercase for digit in "23"]
NON_DEFAULT_SETTINGS = {
    "data.cache_mb": 101,
    "data.window": 102,
    "edge.rounds": 13,
    "hardware.battery_floor": 14,
    "hardware.daily_cpu_minutes": 105,
    "learning.max_steps": 106,
    "storage.cache_mb": 107,
    "storage.history": 108,
    "storage.summaries": 109,
    "storage.versions": 10,
}


@pytest.fixture
def node(tmp_path):
    directory = NodeDirectory(tmp_path / "node")
    create_node(directory, {}, FleetIdentity.generate_random())
    return directory


def run_concurrently(node, commands):
    """Run each command in its own process, all at once. Each must exit with status 0."""
    assert len(commands) == 40
    with ThreadPoolExecutor(len(commands)) as executor:
        list(executor.map(lambda command: run_cli("-n", node.path, *command), commands))


def test_concurrent_set_and_block_commands_all_take_effect(node):
    peer_ids = PEER_IDS[:30]
    set_commands = [("set", f"{key}={value}") for key, value in NON_DEFAULT_SETTINGS.items()]
    block_commands = [("peers", "block", peer_id) for peer_id in peer_ids]
    run_concurrently(node, block_commands + set_commands)
    settings = load_settings(node.settings_path, {})
    values = flatten_tables(settings.model_dump())
    assert {key: values[key] for key in NON_DEFAULT_SETTINGS} == NON_DEFAULT_SETTINGS
    assert sorted(settings.network.blocked) == peer_ids


def test_concurrent_unblock_and_retire_commands_all_take_effect(node):
    labels = [f"label{index:02}" for index in range(21)]
    peer_ids = PEER_IDS[:21]
    update_settings_file(node.settings_path, {"learning.goal": labels, "network.blocked": peer_ids})
    retire_commands = [("label", "retire", label) for label in labels[1:]]
    unblock_commands = [("peers", "unblock", peer_id) for peer_id in peer_ids[1:]]
    run_concurrently(node, retire_commands + unblock_commands)
    settings = load_settings(node.settings_path, {})
    assert sorted(settings.learning.retired) == labels[1:]
    assert sorted(settings.network.blocked) == peer_ids[:1]
