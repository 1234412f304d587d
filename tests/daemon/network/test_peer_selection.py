"""The choice of Bluetooth peers and of IP addresses to connect to."""

import pytest

from opl.daemon.config.settings import NetworkSettings
from opl.daemon.config.settings_file import build_settings, parse_assignments
from opl.daemon.network.bluetooth.peer_selector import BluetoothPeerSelector
from opl.daemon.network.interfaces import InterfaceAddress, select_reachable_hosts
from opl.protocol.advert import BluetoothAdvert
from opl.protocol.identity import FleetIdentity
from opl.trainers.strategies.options import LearningOptions

FLEET = FleetIdentity(bytes(range(32))).parameters
NODE_ID = "c" * 24
BLOCKED_NODE_ID = "z" * 24


def build_advert(id_letter, label_counts, is_accepting=True, fleet=FLEET):
    return BluetoothAdvert.from_label_counts(fleet, id_letter * 24, is_accepting, label_counts)


def create_selector(**learning_options):
    options = LearningOptions(**learning_options)
    return BluetoothPeerSelector(FLEET, NODE_ID, lambda: options, [BLOCKED_NODE_ID])


def test_only_an_accepting_member_with_a_goal_label_is_selected():
    get_skip_reason = create_selector(goal=("cat", "dog")).get_skip_reason
    other_fleet = FleetIdentity(bytes(32)).parameters
    assert get_skip_reason(build_advert("d", {"cat": 10})) == ""
    assert "no label" in get_skip_reason(build_advert("d", {"fox": 900}))
    assert "not accepting" in get_skip_reason(build_advert("d", {"cat": 10}, is_accepting=False))
    assert "another fleet" in get_skip_reason(build_advert("d", {"cat": 10}, fleet=other_fleet))
    assert "blocked" in get_skip_reason(build_advert("z", {"cat": 10}))
    assert create_selector().get_skip_reason(build_advert("d", {"fox": 10})) == ""
    assert create_selector().get_skip_reason(build_advert("d", {}))
    assert create_selector(enabled=False).get_skip_reason(build_advert("d", {"cat": 10}))


def test_each_decision_uses_the_current_learning_options():
    options = LearningOptions(goal=("cat",))
    selector = BluetoothPeerSelector(FLEET, NODE_ID, lambda: options, [])
    advert = build_advert("d", {"fox": 10})
    assert selector.select_next_peer({advert: 0.0}, 10) is None
    options = LearningOptions(goal=("fox",))
    assert selector.select_next_peer({advert: 0.0}, 10) == advert


def test_best_goal_coverage_is_selected_first_and_then_peers_rotate():
    selector = create_selector(goal=("cat", "dog"))
    label_counts = {"d": {"cat": 10}, "e": {"cat": 600, "dog": 600}, "f": {"dog": 100}}
    discovery_times = {build_advert(letter, counts): 0.0 for letter, counts in label_counts.items()}
    selection_order = ""
    for now in range(10, 70, 10):
        short_id = selector.select_next_peer(discovery_times, now).short_id
        selection_order += short_id[0]
        selector.record_attempt(short_id, has_succeeded=True, now=now)
    assert selection_order == "efdefd"


def test_greater_id_delays_its_first_attempt_and_failures_back_off():
    selector = create_selector()
    discovery_times = {build_advert("a", {"cat": 10}): 0.0}
    attempt_times = []
    for now in range(120):
        if advert := selector.select_next_peer(discovery_times, now):
            selector.record_attempt(advert.short_id, has_succeeded=False, now=now)
            attempt_times.append(now)
    assert attempt_times == [2, 3, 4, 6, 10, 18, 34, 64, 94]


def test_unreachable_and_local_hosts_are_not_selected():
    ipv4 = {InterfaceAddress("10.0.0.1", "eth0"), InterfaceAddress("172.17.0.1", "docker0")}
    ipv6 = {InterfaceAddress("fe80::1", "eth0"), InterfaceAddress("fe80::2", "wlan0")}
    hosts = ["fe80::9", "172.17.0.1", "10.0.0.9"]
    scoped_hosts = ["fe80::9%eth0", "fe80::9%wlan0"]
    assert select_reachable_hosts(hosts, ipv4) == ["10.0.0.9"]
    assert select_reachable_hosts(hosts, ipv4 | ipv6) == ["10.0.0.9", *scoped_hosts]
    assert select_reachable_hosts(["fe80::9%wlan0"], ipv6) == ["fe80::9%wlan0"]
    assert select_reachable_hosts(["10.0.0.1"], ipv4) == ["10.0.0.1"]
    assert select_reachable_hosts(hosts, {InterfaceAddress("127.0.0.1", "lo")}) == []


def test_bluetooth_setting_accepts_booleans_and_rejects_other_interfaces():
    assert NetworkSettings(bluetooth=True).bluetooth == "on"
    assert NetworkSettings(bluetooth=False).bluetooth == "off"
    for text, expected in {"false": "off", "off": "off", "OFF": "off", "true": "on"}.items():
        changes = parse_assignments([f"network.bluetooth={text}"])
        assert build_settings(changes).network.bluetooth == expected
    with pytest.raises(ValueError, match="not auto, on, off or an adapter"):
        NetworkSettings(bluetooth="wlan0")
