"""Handles the signals that reload and stop `opld`."""

import asyncio
import signal
from collections.abc import Callable

_HANDLED_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class SignalHandlers:
    """A context manager that installs the handlers, and ignores the signals after it exits.

    SIGHUP calls `on_reload`. The first SIGTERM or SIGINT calls `on_stop`, and cancels the task that
    created this object. `loop.add_signal_handler` is unsuitable: removing its handler restores the
    default action, so a late signal would kill a daemon that has stopped cleanly.
    """

    def __init__(self, on_stop: Callable[[], object]) -> None:
        self.on_reload: Callable[[], object] = lambda: None
        self._on_stop = on_stop
        self._task = asyncio.current_task()

    def __enter__(self) -> "SignalHandlers":
        loop = asyncio.get_running_loop()
        for signal_number in _HANDLED_SIGNALS:
            signal.signal(
                signal_number,
                lambda received_signal, _: loop.call_soon_threadsafe(
                    self._handle_signal, received_signal
                ),
            )
        return self

    def __exit__(self, *_: object) -> None:
        self._task = None
        for signal_number in _HANDLED_SIGNALS:
            signal.signal(signal_number, signal.SIG_IGN)

    def _handle_signal(self, signal_number: int) -> None:
        if self._task is None:
            return
        if signal_number == signal.SIGHUP:
            self.on_reload()
        else:
            self._on_stop()
            self._task.cancel()
            self._task = None  # a second signal must not interrupt saving the state
