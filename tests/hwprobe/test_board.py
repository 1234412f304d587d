"""Identification of boards from sysfs."""

import pytest

from opl.hwprobe.board import identify_board
from tests.hwprobe.board_emulation import SERIAL, SYSFS_LAYOUTS, write_emulated_board, write_files

UUID = "4c4c4544-0042-3510-8052-b4c04f384d32"
MAC_ADDRESS = "d8:3a:dd:12:34:56"


def add_ethernet_port(root, address=MAC_ADDRESS, assign_type=0, bus="pci0000:00"):
    port = root / "class/net/eth0"
    write_files(port, {"address": address, "addr_assign_type": assign_type})
    (root / "devices" / bus).mkdir(parents=True)
    (port / "device").symlink_to(root / "devices" / bus)


@pytest.mark.parametrize(
    ("kind", "family"), [("pi4", "pi"), ("pi5", "pi"), ("nano", "jetson"), ("orin", "jetson")]
)
def test_known_boards_are_recognised(tmp_path, kind, family):
    board = identify_board(write_emulated_board(tmp_path, kind).root)
    assert (board.name, board.family, board.serial) == (SYSFS_LAYOUTS[kind].model, family, SERIAL)


@pytest.mark.parametrize(
    ("model", "family", "throttle_celsius"),
    [
        ("Raspberry Pi Zero 2 W Rev 1.0", "pi", 80),
        ("NVIDIA Jetson Orin Nano Developer Kit", "jetson", 99),
        ("NVIDIA Jetson Nano 2GB Developer Kit", "jetson", 97),
        ("NVIDIA Jetson Xavier NX Developer Kit", "jetson", None),
        ("Radxa ROCK 5B", "other", None),
    ],
)
def test_model_name_identifies_board_without_compatible_property(
    tmp_path, model, family, throttle_celsius
):
    write_files(tmp_path, {"firmware/devicetree/base/model": model})
    board = identify_board(tmp_path)
    assert board.family == family
    assert (board.thermal_limits and board.thermal_limits.throttle_celsius) == throttle_celsius


def test_missing_sysfs_gives_unknown_board(tmp_path):
    board = identify_board(tmp_path / "absent")
    assert (board.name, board.family, board.serial) == ("unknown board", "other", "")


@pytest.mark.parametrize(
    ("uuid", "serial"),
    [
        (UUID.upper(), UUID),
        ("00000000-0000-0000-0000-000000000000", ""),
        ("FFFFFFFF-FFFF-FFFF-FFFF-FFFFFFFFFFFF", ""),
        ("03000200-0400-0500-0006-000700080009", ""),
    ],
)
def test_dmi_uuid_is_the_serial_unless_it_is_a_placeholder(tmp_path, uuid, serial):
    write_files(tmp_path / "class/dmi/id", {"product_name": "NUC", "product_uuid": uuid})
    board = identify_board(tmp_path)
    assert (board.name, board.serial) == ("NUC", serial)


def test_root_finds_the_same_serial_as_other_users(tmp_path):
    add_ethernet_port(tmp_path)
    assert identify_board(tmp_path).serial == MAC_ADDRESS
    write_files(tmp_path, {"class/dmi/id/product_uuid": UUID})
    assert identify_board(tmp_path).serial == MAC_ADDRESS


@pytest.mark.parametrize(
    "port_options",
    [
        {"address": "02:42:ac:11:00:02"},
        {"address": "00:00:00:00:00:00"},
        {"address": "nonsense"},
        {"assign_type": 1},
        {"bus": "pci0000:00/usb2/2-1"},
    ],
)
def test_unstable_mac_address_is_not_used_as_serial(tmp_path, port_options):
    add_ethernet_port(tmp_path, **port_options)
    assert identify_board(tmp_path).serial == ""
