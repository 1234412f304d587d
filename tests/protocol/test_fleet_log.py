"""The fleet's log under random contacts, partitions, restarts, restored backups and clocks."""

import random

import pytest

from opl.daemon.config import authority as authority_module
from opl.daemon.config.fleet_log_file import format_fleet_log, parse_fleet_log
from opl.protocol import limits
from opl.protocol.certificates import FleetCertificateAuthority
from opl.protocol.fleet_log import (
    FleetLog,
    NodeRevocation,
    SettingAssignment,
    SignedLogEntry,
    TokenRevocation,
)
from opl.protocol.identity import FleetIdentity, MemberIdentity, compute_node_id
from opl.protocol.parser import parse_message

AUTHORITY = FleetCertificateAuthority(FleetIdentity(bytes(32)))
EMPTY_LOG = FleetLog(AUTHORITY.public_key, "private")
NODE_COUNT = 20
NODE_IDS = [compute_node_id(index.to_bytes(2, "big")) for index in range(2000)]


def add_entries(log, *entries):
    return log.merge_entries(map(AUTHORITY.sign_entry, entries))


def transfer_entries(sender_log, receiver_log):
    for message in sender_log.iter_messages(receiver_log.entries.keys()):
        frame = message.model_dump_json()
        assert len(frame.encode()) < limits.MAX_MESSAGE_BYTES
        receiver_log = receiver_log.merge_entries(parse_message(frame).entries)
    return receiver_log


def exchange_logs(logs, first, second):
    logs[first], logs[second] = (
        transfer_entries(logs[second], logs[first]),
        transfer_entries(logs[first], logs[second]),
    )


@pytest.mark.parametrize("seed", range(10))
def test_each_contact_passes_on_every_revocation_and_the_last_setting_wins(seed, monkeypatch):
    """Node 0 holds the key. `expected_ids` follows the contacts without using the log."""
    rng = random.Random(seed)
    monkeypatch.setattr(authority_module.time, "time", lambda: rng.choice([0, 1.8e9, 4e9]))
    logs = [EMPTY_LOG] * NODE_COUNT
    backups = [format_fleet_log(EMPTY_LOG)] * NODE_COUNT
    expected_ids = [frozenset()] * NODE_COUNT
    expected_settings = {"privacy.mode": "private"}
    for step in range(600):
        if step % 100 == 0:
            partitions = [rng.randrange(3) for _ in logs]
        index, action = rng.randrange(NODE_COUNT), rng.random()
        if action < 0.03:
            node_id = rng.choice(NODE_IDS)
            logs[0] = add_entries(logs[0], NodeRevocation(node_id=node_id))
            expected_ids[0] |= {node_id}
        elif action < 0.08:
            key, value = rng.choice("abc"), rng.choice([None, step])
            counter = authority_module.get_next_counter(logs[0])
            entry = SettingAssignment(counter=counter, key=key, value=value)
            logs[0] = add_entries(logs[0], entry)
            expected_settings[key] = value
        elif action < 0.15:  # a restart
            logs[index] = parse_fleet_log(format_fleet_log(logs[index]))
        elif action < 0.2:
            backups[index] = format_fleet_log(logs[index])
        elif action < 0.25:
            backup_log = parse_fleet_log(backups[index])
            logs[index] = backup_log.merge_entries(logs[index].entries.values())
        else:
            peer = rng.choice([x for x in range(NODE_COUNT) if partitions[x] == partitions[index]])
            exchange_logs(logs, index, peer)
            expected_ids[index] = expected_ids[peer] = expected_ids[index] | expected_ids[peer]
            assert logs[index].digest == logs[peer].digest
        assert [log.revoked_ids for log in logs] == expected_ids
    assert len(expected_ids[0]) > 5

    for index in range(1, NODE_COUNT):
        exchange_logs(logs, index - 1, index)
    assert {log.digest for log in logs} == {logs[0].digest}
    assert logs[-1].settings == {k: v for k, v in expected_settings.items() if v is not None}
    assert len(logs[-1].list_entries(SettingAssignment)) == 3


def test_removal_wins_between_copies_of_the_key():
    first, second, third = NODE_IDS[:3]
    entries = [
        NodeRevocation(node_id=first, keep_summaries=True),
        NodeRevocation(node_id=first),
        TokenRevocation(generation=0, kept_node_ids=(first, second, third)),
        TokenRevocation(generation=0, kept_node_ids=(first, second)),
        SettingAssignment(counter=1, key="a", value=1),
        SettingAssignment(counter=1, key="a", value=2),
    ]
    log = add_entries(EMPTY_LOG, *entries)
    assert log == add_entries(EMPTY_LOG, *reversed(entries))
    assert log.dropped_ids == {first}
    assert [log.is_revoked(MemberIdentity(x, 0)) for x in NODE_IDS[:3]] == [True, False, True]
    assert not log.is_revoked(MemberIdentity(third, log.token_generation))
    assert not log.is_revoked(MemberIdentity(third, None))


def test_large_log_is_sent_in_messages_within_the_limit():
    revocations = [NodeRevocation(node_id=node_id) for node_id in NODE_IDS[:600]]
    token_revocations = [TokenRevocation(generation=x, kept_node_ids=NODE_IDS) for x in range(20)]
    log = add_entries(EMPTY_LOG, *revocations, *token_revocations)
    assert transfer_entries(log, EMPTY_LOG) == log


def test_entry_of_a_later_release_is_passed_on_without_effect():
    log = EMPTY_LOG.merge_entries([SignedLogEntry(content='{"type":"x"}', signature="0" * 128)])
    assert len(transfer_entries(log, EMPTY_LOG).entries) == 1
    assert log.describe_changes(EMPTY_LOG) == []


def test_damage_to_the_file_loses_only_the_damaged_lines():
    log = add_entries(EMPTY_LOG, *(NodeRevocation(node_id=node_id) for node_id in NODE_IDS[:5]))
    content, rng = format_fleet_log(log), random.Random(0)
    for _ in range(300):
        damaged = bytearray(content)
        damaged[rng.randrange(len(damaged))] ^= 1 << rng.randrange(8)
        entries = parse_fleet_log(bytes(damaged)).entries
        assert len(entries) >= 3 and entries.items() <= log.entries.items()
