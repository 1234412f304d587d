"""The BlueZ emulator `bluezoo`, extended with a data rate and a controller's limits.

    python -m tests.system.bluetooth_emulation ADAPTER_COUNT BYTES_PER_SECOND LOG_PATH

An adapter that accepts a connection stops advertising, and accepts no other, until its advert is
registered again or a connection to it ends.

The log has one line for each transmitted advert or attribute value, for the start and the end of
each scan, and for each accepted connection, with its adapter and that adapter's number of callers.
"""

import asyncio
import struct
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from uuid import UUID

from bluezoo import bluezoo
from bluezoo.adapter import Adapter
from bluezoo.device import Device
from bluezoo.exceptions import DBusBluezFailedError, DBusBluezInProgressError
from bluezoo.gatt import GattCharacteristicClientLink

RSSI_DBM = -61
ATT_HEADER_BYTES = 3
SCAN_INTERVAL_SECONDS = 0.5
BUSY_ADAPTER_INDEX = 2  # refuses its second scan
NON_ADVERTISING_ADAPTER_INDEX = 3  # refuses to advertise, as on some Raspberry Pi kernels
SINGLE_CALLER_ADAPTER_INDEX = 4  # cannot advertise while a caller is connected
DISCONNECT_DELAY_SECONDS = 2.0  # BlueZ's own


class EmulatedRadioChannel:
    """The radio medium, whose data rate is shared by all links and both directions."""

    def __init__(self, bytes_per_second, log_file):
        self._bytes_per_second = bytes_per_second
        self._log_file = log_file
        self._busy_until = 0.0

    def log_record(self, kind, content):
        print(kind, bytes(content).hex(), file=self._log_file)

    async def transmit_value(self, kind, value):
        now = asyncio.get_running_loop().time()
        airtime_seconds = (len(value) + ATT_HEADER_BYTES) / self._bytes_per_second
        self._busy_until = max(now, self._busy_until) + airtime_seconds
        self.log_record(kind, value)
        await asyncio.sleep(self._busy_until - now)


class ThrottledGattAttribute:
    """A proxy for a GATT attribute, whose reads and writes take airtime on `radio_channel`."""

    def __init__(self, attribute, radio_channel):
        self._attribute = attribute
        self._radio_channel = radio_channel

    def __getattr__(self, name):
        return getattr(self._attribute, name)

    async def ReadValue(self, options):
        value = await self._attribute.ReadValue(options)
        await self._radio_channel.transmit_value("read", value)
        return value

    async def WriteValue(self, value, options):
        await self._radio_channel.transmit_value("write", value)
        await self._attribute.WriteValue(value, options)


def encode_advert_packet(device):
    """Encode the advert as BlueZ does: the flags, then each field after its length and type."""
    assert not (device.uuids or device.manufacturer_data or device.tx_power)
    fields = [b"\x01\x06"]
    for uuid, (_, content) in device.service_data.items():
        fields.append(b"\x21" + UUID(uuid).bytes[::-1] + content)
    return b"".join(bytes([len(field)]) + field for field in fields)


class EmulatedControllers:
    """Which adapters are advertising, given the connections that they have accepted."""

    def __init__(self, radio_channel):
        self._radio_channel = radio_channel
        self._callers = defaultdict(set)  # by adapter: each caller's `Device` for it
        self._stopped_adverts = {}  # by adapter: the advert that a connection has stopped

    def is_advertising(self, adapter):
        if adapter.id == SINGLE_CALLER_ADAPTER_INDEX and self._callers[adapter]:
            return False
        stopped_adverts = self._stopped_adverts.get(adapter, ())
        return any(advert not in stopped_adverts for advert in adapter.advertisements.values())

    async def accept_connection(self, device):
        adapter = device.peer_adapter
        while not self.is_advertising(adapter):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        self._callers[adapter].add(device)
        self._radio_channel.log_record("callers", [adapter.id, len(self._callers[adapter])])
        self._stopped_adverts[adapter] = list(adapter.advertisements.values())

    def end_connection(self, device):
        for side in (device, device.peer):
            if side in self._callers[side.peer_adapter]:
                self._callers[side.peer_adapter].remove(side)
                self._stopped_adverts.pop(side.peer_adapter, None)


def patch_bluezoo(radio_channel):
    """Route bluezoo's adverts, scans and GATT traffic through `radio_channel`."""
    original_init_link = GattCharacteristicClientLink.__init__
    original_add_device = Adapter.add_device
    original_connect, original_disconnect = Device.connect, Device.disconnect
    original_create_scan_task = bluezoo.BluezMockService.create_discovering_task
    controllers = EmulatedControllers(radio_channel)
    scan_counts = Counter()

    def init_link(link, attribute, service):
        original_init_link(link, ThrottledGattAttribute(attribute, radio_channel), service)

    async def add_device(adapter, device):
        """Report a received advert. bluezoo also calls this for a caller, which `connect` adds."""
        if not device.is_le or not controllers.is_advertising(device.peer_adapter):
            return
        if device in adapter.devices.values():
            return
        device.rssi = RSSI_DBM
        if device.service_data:
            radio_channel.log_record("advert", encode_advert_packet(device))
        await original_add_device(adapter, device)
        # With `DuplicateData`, BlueZ signals an advert even if it has not changed.
        if known_device := adapter.devices.get(device.get_object_path()):
            await known_device.ServiceData.set_async(known_device.service_data)

    async def connect(device, uuid=None):
        """Link the two sides' `Device` objects, so that each reports the connection."""
        if not device.connected:
            device.connecting_task = asyncio.create_task(controllers.accept_connection(device))
            await asyncio.wait([device.connecting_task])
            if device.connecting_task.cancelled():
                raise DBusBluezFailedError("le-connection-abort-by-local")
        adapter, caller = device.peer_adapter, Device(device.adapter)
        caller.class_ = 0
        caller.attach_to_adapter(adapter)
        if (path := caller.get_object_path()) not in adapter.devices:
            await original_add_device(adapter, caller)
        device.peer, adapter.devices[path].peer = adapter.devices[path], device
        await original_connect(device, uuid)

    async def disconnect(device, uuid=None):
        if device.connected:
            await asyncio.sleep(DISCONNECT_DELAY_SECONDS)
        controllers.end_connection(device)
        for side in (device, device.peer):
            while side.services:
                side.peer_adapter.mock.remove_object(side.services.popitem()[1])
            if side.services_resolved:
                await side.ServicesResolved.set_async(False)
        await original_disconnect(device, uuid)

    def create_scan_task(service, adapter_index):
        def log_scan_time(*_):
            radio_channel.log_record("scan", struct.pack("Bd", adapter_index, time.monotonic()))

        scan_counts[adapter_index] += 1
        if adapter_index == BUSY_ADAPTER_INDEX and scan_counts[adapter_index] == 2:
            raise DBusBluezInProgressError("Operation already in progress")
        log_scan_time()
        task = original_create_scan_task(service, adapter_index)
        task.add_done_callback(log_scan_time)
        return task

    GattCharacteristicClientLink.__init__ = init_link
    Adapter.add_device = add_device
    Device.connect, Device.disconnect = connect, disconnect
    bluezoo.BluezMockService.create_discovering_task = create_scan_task


async def serve_adapters(adapter_count):
    addresses = [f"02:00:00:00:00:{index + 1:02X}" for index in range(adapter_count)]
    await bluezoo.startup(adapters=addresses, auto_enable=True, scan_interval=SCAN_INTERVAL_SECONDS)
    if adapter := bluezoo.startup.service.adapters.get(NON_ADVERTISING_ADAPTER_INDEX):
        adapter.SUPPORTED_ADVERTISEMENT_INSTANCES = 0
    await asyncio.Event().wait()


def main():
    adapter_count, bytes_per_second, log_path = sys.argv[1:]
    with Path(log_path).open("a", buffering=1) as log_file:
        patch_bluezoo(EmulatedRadioChannel(float(bytes_per_second), log_file))
        asyncio.run(serve_adapters(int(adapter_count)))


if __name__ == "__main__":
    main()
