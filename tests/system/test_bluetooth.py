"""Real daemons and real bleak, against an emulated BlueZ on a private D-Bus.

A test enters `fleet` last so that its daemons stop before the bus, which they may be calling.
"""

import asyncio
import shutil
import signal
from importlib.util import find_spec
from types import SimpleNamespace

import psutil
import pytest

from opl.daemon.network.bluetooth import callers as callers_module
from opl.daemon.network.bluetooth.scanner import BluetoothScanner, BluetoothScanSchedule
from opl.daemon.runtime.concurrency import cancel_tasks, wait_up_to
from opl.protocol.advert import shorten_node_id
from opl.protocol.identity import FleetIdentity
from tests.system.driver import (
    get_event_details,
    get_model_labels,
    run_cli,
    start_node,
    wait_until,
    wait_until_settled,
)
from tests.system.host_services import EmulatedBluetoothAdapters
from tests.system.namespaces import NetworkBridge, describe_missing_prerequisites

SKIP_REASON = (
    describe_missing_prerequisites("dbus-daemon", "dbus-send")
    if find_spec("bluezoo")
    else "needs bluezoo"
)
requires_emulator = pytest.mark.skipif(bool(SKIP_REASON), reason=SKIP_REASON)


def list_peer_fields(daemon, *keys):
    peers = daemon.client.peers() if daemon.get_status() else []
    return [tuple(peer[key] for key in keys) for peer in peers]


def get_bluetooth_state(daemon):
    return (daemon.get_status() or {}).get("bluetooth", "")


@requires_emulator
def test_encounter_over_bluetooth_and_handover_to_ip(fleet):
    with EmulatedBluetoothAdapters(2) as adapters, NetworkBridge(2) as hosts, fleet:
        adapters.start()
        hosts[0].disconnect_link()
        common_options = {"start": False, "network__interfaces": ["eth0"], "network__mdns": False}
        neighbour = start_node(
            fleet, ["trouser", "coat"], network__bluetooth="hci0", **common_options
        )
        learner = start_node(
            fleet, learning_enabled=True, network__bluetooth="hci1", **common_options
        )
        for daemon, host in zip(fleet, hosts, strict=True):
            daemon.start(*host.wrapper, *adapters.wrapper)
        wait_until(lambda: get_model_labels(learner) == {"trouser", "coat"})
        expected_row = "node1", ["ble"], -61, "02:00:00:00:00:01"
        assert list_peer_fields(learner, "name", "via", "signal", "address") == [expected_row]
        assert list_peer_fields(neighbour, "name", "via") == [("node2", ["ble"])]
        assert "ble (-61 dBm)" in run_cli("-n", learner.directory.path, "peers")

        assert {len(packet) for packet in adapters.read_transmitted("advert")} == {31}
        assert 500 < max(map(len, adapters.read_transmitted("write"))) <= 512 - 3
        assert 500 < max(map(len, adapters.read_transmitted("read"))) < 512 - 1
        transmitted = b"".join(adapters.read_transmitted("advert", "read", "write"))
        assert not any(secret in transmitted for secret in (b"trouser", b"node1", b"10.76.0."))

        # Without mDNS, an IP connection needs the addresses that were sent over Bluetooth.
        hosts[0].restore_link()
        port_suffix = f":{neighbour.get_status()['port']}"
        wait_until(
            lambda: (
                [row[0].endswith(port_suffix) for row in list_peer_fields(learner, "address")]
                == [True]
            )
        )
        run_cli("-n", learner.directory.path, "set", "network.mdns=true")
        run_cli("-n", neighbour.directory.path, "set", "network.mdns=true")
        wait_until(lambda: list_peer_fields(learner, "via", "signal") == [(["ble", "mdns"], -61)])

        hosts[1].disconnect_link(keep_carrier=False)
        wait_until(
            lambda: list_peer_fields(learner, "name", "address") == [("node1", "02:00:00:00:00:01")]
        )
        neighbour.stop(signal.SIGKILL)
        wait_until(lambda: learner.get_status()["peers"] == 0)


@requires_emulator
def test_summary_and_withdrawal_are_relayed_over_bluetooth(fleet):
    """The origin reaches only the relay, over IP, and the relay reaches the learner by radio."""
    with EmulatedBluetoothAdapters(2) as adapters, NetworkBridge(2) as hosts, fleet:
        adapters.start()
        hosts[1].disconnect_link()
        options = {"start": False, "network__mdns": False, "network__interfaces": ["lo"]}
        origin = start_node(
            fleet, ["trouser", "coat"], as_directory=True, network__port=4700, **options
        )
        options |= {"learning_enabled": True}
        relay = start_node(
            fleet, network__bluetooth="hci0", network__peers=["127.0.0.1:4700"], **options
        )
        learner = start_node(fleet, ["dress"], network__bluetooth="hci1", **options)
        origin.start(*hosts[0].wrapper)
        relay.start(*hosts[0].wrapper, *adapters.wrapper)
        learner.start(*hosts[1].wrapper, *adapters.wrapper)
        wait_until(lambda: get_model_labels(learner) == {"trouser", "coat", "dress"})
        assert list_peer_fields(learner, "name", "via") == [("node2", ["ble"])]
        assert "in compact form, relayed by node2" in str(get_event_details(learner, "summary"))
        shutil.rmtree(fleet.root / "data1" / "coat")
        wait_until(lambda: get_model_labels(learner) == {"trouser", "dress"})

        # The fleet's log takes the same route, and a revocation ends the link.
        run_cli("-n", origin.directory.path, "fleet", "set", "learning.retired=trouser")
        wait_until(lambda: get_model_labels(learner) == {"dress"})
        run_cli("-n", origin.directory.path, "fleet", "revoke", "node3")
        wait_until(lambda: ("revoked",) in list_peer_fields(relay, "note"))
        wait_until(lambda: learner.get_status()["peers"] == 0)


@requires_emulator
def test_adapter_failures_do_not_affect_ip_connections(fleet):
    with EmulatedBluetoothAdapters(3) as adapters:
        neighbour = start_node(fleet, ["trouser", "coat"], start=False, network__bluetooth="hci0")
        learner = start_node(fleet, learning_enabled=True, start=False, network__bluetooth="hci1")
        for daemon in fleet:
            daemon.start(*adapters.wrapper)
        wait_until(lambda: "BlueZ is not running" in get_bluetooth_state(learner))
        adapters.start()
        wait_until(lambda: get_model_labels(learner) == {"trouser", "coat"})

        def get_neighbour_sources():
            return [
                via for name, via in list_peer_fields(learner, "name", "via") if name == "node1"
            ]

        def wait_for_recovery():
            wait_until(
                lambda: (
                    get_bluetooth_state(learner) == "on (hci1)"
                    and get_neighbour_sources() == [["ble", "mdns"]]
                )
            )

        wait_for_recovery()
        adapters.set_powered(1, False)
        wait_until(lambda: "hci1 is powered off" in get_bluetooth_state(learner))
        assert get_neighbour_sources() == [["mdns"]]
        adapters.set_powered(1, True)
        wait_for_recovery()
        adapters.kill()
        wait_until(lambda: get_bluetooth_state(learner).startswith("off"))
        adapters.start()
        wait_for_recovery()
        adapters.remove_adapter(1)
        wait_until(lambda: get_bluetooth_state(learner) == "off: there is no adapter hci1")
    wait_until(lambda: "D-Bus" in get_bluetooth_state(neighbour))
    assert get_neighbour_sources() == [["mdns"]]
    assert not get_event_details(learner, "problem")


@requires_emulator
def test_scan_only_node_connects_only_to_useful_peers(fleet):
    with EmulatedBluetoothAdapters(4) as adapters, fleet:
        adapters.start()
        common_options = {"start": False, "network__mdns": False}
        start_node(fleet, ["trouser"], network__bluetooth="hci0", **common_options)
        start_node(fleet, network__bluetooth="hci1", **common_options)
        other_fleet_settings = {
            "network.bluetooth": "hci2",
            "network.mdns": False,
            "learning.enabled": False,
        }
        fleet.add_node(other_fleet_settings, FleetIdentity.generate_random())
        learner = start_node(
            fleet, learning_enabled=True, network__bluetooth="hci3", **common_options
        )
        for daemon in fleet:
            daemon.start(*adapters.wrapper)
        expected = [
            ("", False, "another fleet"),
            ("", True, "advertises no label in this node's goal"),
            ("node1", True, ""),
        ]
        wait_until(lambda: sorted(list_peer_fields(learner, "name", "member", "note")) == expected)
        assert get_bluetooth_state(learner).startswith("on (hci3), but scanning only")
        assert adapters.read_transmitted("write").count(b"\0") == 1


@requires_emulator
def test_scans_pause_and_the_next_scan_finds_a_late_peer(fleet):
    with EmulatedBluetoothAdapters(2) as adapters, fleet:
        adapters.start()
        common_options = {"start": False, "network__mdns": False}
        neighbour = start_node(
            fleet, ["trouser", "coat"], network__bluetooth="hci0", **common_options
        )
        neighbour.start(*adapters.wrapper)
        wait_until_settled(neighbour)
        wait_until(lambda: get_bluetooth_state(neighbour) == "on (hci0)")
        adapters.set_powered(0, False)
        learner = start_node(
            fleet, learning_enabled=True, network__bluetooth="hci1", **common_options
        )
        learner.start(*adapters.wrapper)
        wait_until(lambda: len(adapters.read_scan_times(1)) >= 2)
        adapters.set_powered(0, True)
        wait_until(lambda: get_model_labels(learner) == {"trouser", "coat"})
        _, scan_ended_at, next_scan_started_at, *_ = adapters.read_scan_times(1)
        assert next_scan_started_at - scan_ended_at > BluetoothScanSchedule().pause_seconds / 2


@requires_emulator
def test_silent_callers_do_not_hide_a_node(fleet):
    """hci0 can advertise beside a connection, and hci4 only once it has dropped its caller."""
    with EmulatedBluetoothAdapters(7) as adapters, fleet:
        adapters.start()
        options = {"start": False, "network__mdns": False}
        for adapter_name, label in (("hci0", "trouser"), ("hci4", "coat")):
            node = start_node(fleet, [label], network__bluetooth=adapter_name, **options)
            node.start(*adapters.wrapper)
        for node in fleet:
            wait_until_settled(node)
        learner = start_node(fleet, learning_enabled=True, network__bluetooth="hci1", **options)
        adapters.start_silent_caller(6, 0, "--repeat")
        caller = adapters.start_silent_caller(5, 4)
        learner.start(*adapters.wrapper)
        wait_until(lambda: bytes([0, 2]) in adapters.read_transmitted("callers"))
        assert caller.wait(90) == 0
        wait_until(lambda: get_model_labels(learner) == {"trouser", "coat"}, timeout=150)
        assert bytes([4, 2]) not in adapters.read_transmitted("callers")
        assert adapters.read_transmitted("write").count(b"\0") == 2  # no peer was disconnected


@pytest.mark.parametrize(
    ("first_properties", "later_properties", "advert_count", "is_dropped"),
    [
        ({}, {}, 1, True),
        ({"RSSI": -70}, {}, 1, False),  # a sensor that another program has connected to
        ({}, {"Paired": True}, 1, False),
        ({}, {"Class": 0x240404}, 1, False),
        ({}, {}, 2, False),  # it may have answered another program's advert
    ],
)
async def test_devices_of_other_programs_stay_connected(
    monkeypatch, first_properties, later_properties, advert_count, is_dropped
):
    monkeypatch.setattr(callers_module, "SILENT_CALLER_SECONDS", -1)
    path, dropped_paths = "/hci0/device", []

    async def get_managed_objects(_interface):
        device = {"Paired": False, "Trusted": False, **later_properties}
        return {path: device, "/hci0": {"ActiveInstances": advert_count}}

    async def disconnect_device(device_path):
        dropped_paths.append(device_path)

    adapter = SimpleNamespace(
        path="/hci0",
        outgoing_device_paths=set(),
        get_managed_objects=get_managed_objects,
        disconnect_device=disconnect_device,
    )
    monitor = callers_module.BluetoothCallerMonitor(adapter, lambda _: False)
    adapter.on_device_change(path, first_properties, True)
    adapter.on_device_change(path, {"Connected": True}, False)
    await wait_up_to(monitor.run(), 0.01)
    assert dropped_paths == [path] * is_dropped


@requires_emulator
def test_goal_change_selects_a_skipped_peer(fleet):
    with EmulatedBluetoothAdapters(2) as adapters, fleet:
        adapters.start()
        common_options = {"start": False, "network__mdns": False}
        start_node(fleet, ["trouser", "coat"], network__bluetooth="hci0", **common_options)
        learner = start_node(
            fleet,
            learning_enabled=True,
            learning__goal=["bag"],
            network__bluetooth="hci1",
            **common_options,
        )
        for daemon in fleet:
            daemon.start(*adapters.wrapper)
        wait_until(
            lambda: (
                list_peer_fields(learner, "note") == [("advertises no label in this node's goal",)]
            )
        )
        run_cli("-n", learner.directory.path, "set", 'learning.goal=["trouser", "coat"]')
        wait_until(lambda: get_model_labels(learner) == {"trouser", "coat"})


@pytest.fixture
def advertising_node(fleet, monkeypatch):
    """Adapters that this process can use, and the short ID of a node that advertises on hci0."""
    with EmulatedBluetoothAdapters(3) as adapters, fleet:
        adapters.start()
        monkeypatch.setenv(*adapters.wrapper[1].split("=", 1))
        node = start_node(fleet, start=False, network__bluetooth="hci0")
        node.start(*adapters.wrapper)
        wait_until(lambda: get_bluetooth_state(node) == "on (hci0)")
        yield adapters, shorten_node_id(node.get_status()["id"])


def wait_in_thread(condition):
    return asyncio.to_thread(wait_until, condition)


@requires_emulator
async def test_advert_survives_pauses_and_a_refused_scan_until_it_expires(advertising_node):
    adapters, short_id = advertising_node
    reported_adverts = []
    schedule = BluetoothScanSchedule(scan_seconds=0.1, pause_seconds=0.1, expiry_seconds=60)
    scanner = BluetoothScanner(
        "hci2",
        schedule,
        lambda: reported_adverts.append(scanner.get_recent_adverts()[short_id].advert),
    )
    scan_task = asyncio.create_task(scanner.run())
    await wait_in_thread(lambda: reported_adverts and len(adapters.read_scan_times(2)) >= 8)
    assert len(reported_adverts) == len(set(reported_adverts))
    assert scanner.get_recent_adverts()[short_id].rssi_dbm == -61
    await cancel_tasks([scan_task])

    advert_received = asyncio.Event()
    scanner = BluetoothScanner(
        "hci1",
        BluetoothScanSchedule(scan_seconds=0.1, pause_seconds=0.1, expiry_seconds=1),
        advert_received.set,
    )
    scan_task = asyncio.create_task(scanner.run())
    await advert_received.wait()
    adapters.set_powered(0, False)
    while scanner.get_recent_adverts():  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    await cancel_tasks([scan_task])


@requires_emulator
async def test_rescan_starts_at_once_and_cancellation_stops_the_scan(advertising_node):
    adapters, short_id = advertising_node
    scanner = BluetoothScanner(
        "hci1", BluetoothScanSchedule(scan_seconds=0.5, pause_seconds=3600), lambda: None
    )
    scan_task = asyncio.create_task(scanner.run())
    await wait_in_thread(lambda: len(adapters.read_scan_times(1)) == 2)
    scanner.request_rescan(short_id)
    assert not scanner.get_recent_adverts()
    await wait_in_thread(lambda: len(adapters.read_scan_times(1)) > 2)
    await cancel_tasks([scan_task])

    for delay_milliseconds in range(12):  # some delays cancel a scan while it starts
        scan_task = asyncio.create_task(
            BluetoothScanner("hci1", BluetoothScanSchedule(), lambda: None).run()
        )
        await asyncio.sleep(delay_milliseconds / 1000)
        await cancel_tasks([scan_task])
        await wait_in_thread(lambda: len(adapters.read_scan_times(1)) % 2 == 0)


def test_disabled_or_absent_bluetooth_loads_no_library(fleet, tmp_path, monkeypatch):
    monkeypatch.delenv("DBUS_SYSTEM_BUS_ADDRESS", raising=False)
    disabled_node = start_node(fleet)
    adapterless_node = start_node(
        fleet, network__bluetooth="on", hardware__sysfs_root=str(tmp_path)
    )
    assert "network.interfaces is set" in wait_until_settled(disabled_node)["bluetooth"]
    assert wait_until_settled(adapterless_node)["bluetooth"] == "off: there is no adapter"
    for daemon in fleet:
        assert "dbus_fast" not in str(psutil.Process(daemon.process.pid).memory_maps())
