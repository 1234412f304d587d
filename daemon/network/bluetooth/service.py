"""Runs Bluetooth whenever an adapter is usable, and isolates the node from its failures."""

import asyncio
import logging
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING

from opl.daemon.config.credentials import NodeCredentials
from opl.daemon.config.settings import Settings
from opl.daemon.network.bluetooth.adapters import get_disabled_reason, get_unavailable_reason
from opl.daemon.network.peer_registry import PeerRegistry
from opl.daemon.network.presence import PresenceService
from opl.daemon.network.transport import PeerTransport
from opl.daemon.runtime.backoff import Backoff, retry_with_backoff
from opl.daemon.runtime.concurrency import ChangeNotifier, run_concurrently
from opl.protocol.advert import BluetoothAdvert
from opl.protocol.messages import NodeProfile

if TYPE_CHECKING:
    from opl.daemon.network.bluetooth.bluez import BluezAdapter

_logger = logging.getLogger("opl")

_INITIAL_RETRY_SECONDS = 0.5
_MAX_RETRY_SECONDS = 10.0
# Imported in a thread once there is an adapter. bleak would import its backend on the event loop.
_LAZY_MODULES = (
    "opl.daemon.network.bluetooth.central",
    "opl.daemon.network.bluetooth.peripheral",
    "bleak.backends.bluezdbus.client",
    "bleak.backends.bluezdbus.scanner",
)


class BluetoothService:
    """Runs the central and the peripheral on one adapter, and restarts them after a failure.

    `state` is "starting", "on (hci0)", "on (hci0), but scanning only: REASON" or "off: REASON".
    `profile_changed` must fire whenever `get_profile` or `get_settings` may return something else.
    """

    def __init__(
        self,
        get_settings: Callable[[], Settings],
        credentials: NodeCredentials,
        transport: PeerTransport,
        peer_registry: PeerRegistry,
        presence: PresenceService,
        get_profile: Callable[[], NodeProfile],
        profile_changed: ChangeNotifier,
    ) -> None:
        self._get_settings = get_settings
        self._credentials = credentials
        self._transport = transport
        self._peer_registry = peer_registry
        self._presence = presence
        self._get_profile = get_profile
        self._profile_changed = profile_changed
        self.state = "starting"

    async def run(self) -> None:
        """Run until cancelled, or return at once if the settings turn Bluetooth off."""
        if reason := get_disabled_reason(self._get_settings().network):
            self.state = f"off: {reason}"
            return
        backoff = Backoff(_INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS)
        await retry_with_backoff(self._run_when_available, backoff, self._report_failure)

    async def _run_when_available(self) -> None:
        while reason := get_unavailable_reason(self._get_settings().hardware.sysfs_root):
            self.state = f"off: {reason}"
            await asyncio.sleep(_MAX_RETRY_SECONDS)
        for module_name in _LAZY_MODULES:
            await asyncio.to_thread(import_module, module_name)
        from opl.daemon.network.bluetooth.bluez import run_with_bluez

        await run_with_bluez(self._run_adapter)

    async def _run_adapter(self, adapter: "BluezAdapter") -> None:
        from opl.daemon.network.bluetooth.central import BluetoothCentral
        from opl.daemon.network.bluetooth.peer_selector import BluetoothPeerSelector
        from opl.daemon.network.bluetooth.peripheral import BluetoothPeripheral

        def report_advertising_status(error_message: str) -> None:
            limitation = f", but scanning only: {error_message}" if error_message else ""
            self._set_state(f"on ({adapter.name}){limitation}")

        settings = self._get_settings()
        await adapter.wait_until_available(
            settings.network.bluetooth,
            settings.hardware.sysfs_root,
            lambda reason: self._set_state(f"off: {reason}"),
        )
        selector = BluetoothPeerSelector(
            self._credentials.fleet,
            self._credentials.id,
            lambda: self._get_settings().learning,
            settings.network.blocked,
            lambda: self._presence.membership.log.revoked_ids,
        )
        central = BluetoothCentral(
            adapter, selector, self._transport, self._peer_registry, self._presence
        )
        peripheral = BluetoothPeripheral(adapter, self._transport.accept_stream)
        await run_concurrently(
            adapter.raise_when_lost(),
            central.run(self._profile_changed),
            peripheral.run(
                self._build_service_data, self._profile_changed, report_advertising_status
            ),
        )

    def _build_service_data(self) -> dict[str, bytes]:
        profile = self._get_profile()
        advert = BluetoothAdvert.from_label_counts(
            self._credentials.fleet, self._credentials.id, profile.accepting, profile.labels
        )
        return advert.to_service_data()

    async def _report_failure(self, error: Exception) -> None:
        """Report an error of any type, since BlueZ, D-Bus and bleak each have their own."""
        self._set_state(f"off: {str(error) or type(error).__name__}")

    def _set_state(self, state: str) -> None:
        if state != self.state:
            self.state = state
            _logger.info("Bluetooth is %s", state)
