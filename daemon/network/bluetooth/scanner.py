"""Reception of adverts in short scans, because a Raspberry Pi's Wi-Fi shares the antenna."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from bleak import BleakScanner
from bleak.backends.device import BLEDevice
from bleak.backends.scanner import AdvertisementData
from cachetools import TTLCache

from opl.daemon.runtime.concurrency import await_shielded, await_with_timeout, wait_up_to
from opl.protocol.advert import BluetoothAdvert

MAX_BLUETOOTH_CANDIDATES = 256

_UNKNOWN_RSSI_DBM = -127  # what bleak reports when BlueZ has no reading
_COMMAND_TIMEOUT_SECONDS = 15.0  # to start or stop a scan
_SHUTDOWN_TIMEOUT_SECONDS = 2.0


@dataclass(frozen=True)
class BluetoothScanSchedule:
    """The duty cycle of scanning, and the lifetime of a received advert."""

    scan_seconds: float = 3.0  # Linux advertises every 1.28 s, so a scan covers two adverts
    pause_seconds: float = 7.0
    expiry_seconds: float = 30.0  # as long as BlueZ keeps a device after its last advert


@dataclass(frozen=True)
class ReceivedAdvert:
    """An advert, with the device that sent it."""

    advert: BluetoothAdvert
    device: BLEDevice
    rssi_dbm: int | None


class BluetoothScanner:
    """Keeps each node's latest advert, and calls `on_change` for a new or changed one."""

    def __init__(
        self, adapter_name: str, schedule: BluetoothScanSchedule, on_change: Callable[[], None]
    ) -> None:
        self._schedule = schedule
        self._on_change = on_change
        self._bleak_scanner = BleakScanner(
            self._handle_advertisement,
            bluez={"adapter": adapter_name, "filters": {"DuplicateData": True}},
        )
        self._adverts: TTLCache[str, ReceivedAdvert] = TTLCache(  # by short ID
            MAX_BLUETOOTH_CANDIDATES, schedule.expiry_seconds
        )
        self._wake_event = asyncio.Event()  # ends the current scan or pause
        self._is_stopping = False

    def get_recent_adverts(self) -> dict[str, ReceivedAdvert]:
        """Return each node's latest advert that has not expired, by short ID."""
        with self._adverts.timer:  # freezes the cache's clock, so nothing expires during the copy
            return dict(self._adverts)

    def request_rescan(self, short_id: str) -> None:
        """Scan at once for a node that BlueZ has removed, and so cannot connect to."""
        self._adverts.pop(short_id, None)
        self._wake_event.set()

    async def run(self) -> None:
        """Scan on schedule until cancelled, or until every scan for `expiry_seconds` has failed."""
        # bleak's D-Bus connection outlives this scanner, so a cancelled start or stop could leave
        # the adapter scanning permanently.
        scan_task = asyncio.create_task(self._scan_periodically())
        try:
            await await_shielded(scan_task)
        finally:
            self._is_stopping = True
            self._wake_event.set()
            with suppress(Exception):
                await await_with_timeout(scan_task, _SHUTDOWN_TIMEOUT_SECONDS)

    async def _scan_periodically(self) -> None:
        last_success_at = -math.inf
        while not self._is_stopping:
            try:
                await self._scan_once()
                last_success_at = time.monotonic()
            except Exception:  # a busy controller may refuse a scan, which must end no connection
                if time.monotonic() - last_success_at > self._schedule.expiry_seconds:
                    raise
            await wait_up_to(self._wake_event.wait(), self._schedule.pause_seconds)

    async def _scan_once(self) -> None:
        self._wake_event.clear()
        await await_with_timeout(self._bleak_scanner.start(), _COMMAND_TIMEOUT_SECONDS)
        await wait_up_to(self._wake_event.wait(), self._schedule.scan_seconds)
        await await_with_timeout(self._bleak_scanner.stop(), _COMMAND_TIMEOUT_SECONDS)

    def _handle_advertisement(self, device: BLEDevice, advertisement: AdvertisementData) -> None:
        advert = BluetoothAdvert.from_service_data(advertisement.service_data)
        if advert is None:
            return
        previous = self._adverts.get(advert.short_id)
        if previous is None and len(self._adverts) >= MAX_BLUETOOTH_CANDIDATES:
            return  # forged adverts must not evict the nodes that are already known
        rssi_dbm = None if advertisement.rssi == _UNKNOWN_RSSI_DBM else advertisement.rssi
        self._adverts[advert.short_id] = ReceivedAdvert(advert, device, rssi_dbm)
        if previous is None or previous.advert != advert:
            self._on_change()
