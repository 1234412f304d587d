"""`opld DIR` runs a node until SIGTERM or Ctrl-C. SIGHUP reloads its settings."""

import argparse
import asyncio
import faulthandler
import logging
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.runtime.allocator import (
    freeze_gc_and_limit_arenas,
    lower_mmap_threshold,
    suspend_gc_for_imports,
)
from opl.daemon.runtime.concurrency import run_concurrently
from opl.daemon.runtime.library_environment import import_aiohttp, set_library_environment
from opl.daemon.runtime.logs import configure_logging, format_exit_message
from opl.daemon.runtime.signal_handlers import SignalHandlers
from opl.daemon.runtime.systemd_notify import SystemdNotifier
from opl.protocol.errors import OplError, format_error
from opl.trainers.core.atomic_io import remove_temporary_files

if TYPE_CHECKING:
    from opl.daemon.app.service import NodeService
    from opl.daemon.role import RoleSpec

_logger = logging.getLogger("opl")

_THREAD_COUNT = 4  # for disk access and short computations; each costs memory permanently
_SWITCH_INTERVAL_SECONDS = 0.001  # so that a prediction does not wait long for a busy thread
_RESTART_DELAY_SECONDS = 1.0  # after the database was found damaged


def main(extra_role_specs: Sequence["RoleSpec"] = ()) -> None:
    """Run the node that the command line names, with `extra_role_specs` after the built-in ones."""
    parser = argparse.ArgumentParser(
        prog="opld",
        description="Run an opl node until SIGTERM or Ctrl-C.",
        epilog="example: opl-cli init ~/node --data ~/photos && opld ~/node",
    )
    parser.add_argument(
        "directory", metavar="DIR", type=Path, help="a directory made by `opl-cli init`"
    )
    arguments = parser.parse_args()
    set_library_environment()
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    configure_logging()
    faulthandler.enable()  # when the watchdog aborts a hung daemon, the log shows where it hung
    try:
        directory = NodeDirectory.open_existing(arguments.directory)
        with directory.lock_for_daemon(), suppress(KeyboardInterrupt, asyncio.CancelledError):
            asyncio.run(_run_daemon(directory, extra_role_specs))
    except (OplError, OSError) as error:
        sys.exit(format_exit_message(format_error(error)))


async def _run_daemon(directory: NodeDirectory, extra_role_specs: Sequence["RoleSpec"]) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREAD_COUNT))
    notifier = SystemdNotifier()
    with SignalHandlers(partial(notifier.send_notification, "STOPPING=1")) as signal_handlers:
        _import_daemon()  # after the handlers are installed, so that an early signal is not fatal
        from opl.daemon.api.server import serve_control_api
        from opl.daemon.app.role_registry import ROLE_SPECS
        from opl.daemon.app.service import NodeService, RestorePendingError
        from opl.daemon.config.settings_file import load_settings
        from opl.daemon.dashboard.server import DashboardServer
        from opl.daemon.storage.database import DatabaseDamagedError
        from opl.daemon.storage.node_store import NodeStore

        role_specs = (*ROLE_SPECS, *extra_role_specs)
        while True:
            await asyncio.to_thread(_complete_pending_restore, directory)
            settings = await asyncio.to_thread(load_settings, directory.settings_path)
            if settings.data.path:
                await asyncio.to_thread(remove_temporary_files, settings.data.path)
            store = await asyncio.to_thread(NodeStore.open_and_repair, directory, settings.storage)
            try:
                service = NodeService(directory, store, role_specs, DashboardServer)
                signal_handlers.on_reload = service.request_reload
                await service.start()
                async with serve_control_api(service):
                    await run_concurrently(service.run(), _report_to_systemd(service, notifier))
            except RestorePendingError:
                continue
            except DatabaseDamagedError as error:
                _logger.error("%s", error)
            finally:
                await asyncio.to_thread(store.close)
            await asyncio.sleep(_RESTART_DELAY_SECONDS)


def _complete_pending_restore(directory: NodeDirectory) -> None:
    if directory.pending_restore_path.exists():
        from opl.daemon.storage.backup.replacement import RestoreCancelledError, complete_restore

        try:
            complete_restore(directory)
        except RestoreCancelledError as error:
            _logger.error("%s", error)


async def _report_to_systemd(service: "NodeService", notifier: SystemdNotifier) -> None:
    from opl.daemon.app.status import build_status

    def get_activity_and_notices() -> tuple[str, list[str]]:
        status = build_status(service)
        return status["activity"], status["notices"]

    await service.node.network.wait_until_listening()  # a taken port must fail the start
    await notifier.report_status_forever(get_activity_and_notices)


def _import_daemon() -> None:
    """Import all that every node needs, and tune the allocator, before any thread starts."""
    with suspend_gc_for_imports():
        import_aiohttp()
        for module in ("api.server", "app.public_status", "app.role_registry", "dashboard.server"):
            import_module(f"opl.daemon.{module}")
    freeze_gc_and_limit_arenas()
    lower_mmap_threshold()


if __name__ == "__main__":
    main()
