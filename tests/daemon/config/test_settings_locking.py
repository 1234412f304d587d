"""Concurrent updates of one settings file by separate processes."""

import multiprocessing
import os
import tempfile
from pathlib import Path

import pytest

from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.settings_file import (
    load_settings,
    modify_settings_file,
    update_settings_file,
)

PROCESS_COUNT = 4
UPDATES_PER_PROCESS = 10
SERVICE_USER_ID = 1234
TIMEOUT_SECONDS = 120


@pytest.fixture
def settings_path():
    # Not `tmp_path`, whose parent directories another user cannot traverse.
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "opl.toml")
        path.write_text("name = 'shed'\n")
        yield path


def run_concurrently(target, settings_path):
    """Call `target(settings_path, process_index, barrier)` in each of PROCESS_COUNT processes."""
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(PROCESS_COUNT, timeout=TIMEOUT_SECONDS)
    processes = [
        context.Process(target=target, args=(settings_path, index, barrier), daemon=True)
        for index in range(PROCESS_COUNT)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(TIMEOUT_SECONDS)
    assert [process.exitcode for process in processes] == [0] * PROCESS_COUNT


def set_own_key(settings_path, process_index, barrier):
    key = ("cache_mb", "versions", "summaries", "history")[process_index]
    for value in range(100, 100 + UPDATES_PER_PROCESS):
        barrier.wait()
        update_settings_file(settings_path, {f"storage.{key}": value})
        barrier.wait()
        assert getattr(load_settings(settings_path, {}).storage, key) == value


def append_peer(settings_path, address):
    modify_settings_file(
        settings_path, lambda settings: {"network.peers": [*settings.network.peers, address]}
    )


def append_peers(settings_path, process_index, barrier):
    barrier.wait()
    for update_index in range(UPDATES_PER_PROCESS):
        append_peer(settings_path, f"host-{process_index}-{update_index}")


def append_peers_as_root_or_service_user(settings_path, process_index, barrier):
    # The service's user may be unable to read the modules that the first update imports.
    modify_settings_file(settings_path, lambda settings: {})
    if process_index % 2:
        os.setgid(SERVICE_USER_ID)
        os.setuid(SERVICE_USER_ID)
    append_peers(settings_path, process_index, barrier)


def count_distinct_peers(settings_path):
    return len(set(load_settings(settings_path, {}).network.peers))


def test_concurrent_updates_of_different_keys_all_persist(settings_path):
    run_concurrently(set_own_key, settings_path)


def test_concurrent_list_extensions_all_persist_while_daemon_holds_its_lock(settings_path):
    with NodeDirectory(settings_path.parent).lock_for_daemon():
        run_concurrently(append_peers, settings_path)
    assert count_distinct_peers(settings_path) == PROCESS_COUNT * UPDATES_PER_PROCESS
    assert list(settings_path.parent.iterdir()) == [settings_path]


@pytest.mark.skipif(os.geteuid() != 0, reason="changing the user ID needs root")
def test_root_and_service_user_share_the_lock(settings_path):
    for path in (settings_path.parent, settings_path):
        os.chown(path, SERVICE_USER_ID, SERVICE_USER_ID)
    run_concurrently(append_peers_as_root_or_service_user, settings_path)
    assert count_distinct_peers(settings_path) == PROCESS_COUNT * UPDATES_PER_PROCESS
    assert settings_path.stat().st_uid == SERVICE_USER_ID


def test_modification_does_not_persist_environment_overrides(settings_path, monkeypatch):
    monkeypatch.setenv("OPL_NETWORK_PEERS", '["from-environment"]')
    append_peer(settings_path, "added")
    assert load_settings(settings_path, {}).network.peers == ("added",)


def test_failed_modification_keeps_the_file_and_releases_the_lock(settings_path):
    original_content = settings_path.read_bytes()
    with pytest.raises(ZeroDivisionError):
        modify_settings_file(settings_path, lambda settings: {"network.port": 1 // 0})
    assert settings_path.read_bytes() == original_content
    append_peer(settings_path, "added")
