"""The daemon's log on standard error, formatted for a terminal or for the systemd journal."""

import logging
import os
import sys
from traceback import walk_tb

from opl.daemon.runtime.text import escape_control_characters

_SYSLOG_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}
_CRITICAL_PRIORITY = 2


class _EscapingFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().formatMessage(record))


class _JournalFormatter(_EscapingFormatter):
    """Prefixes each line with its syslog priority. The journal adds the timestamp itself."""

    def format(self, record: logging.LogRecord) -> str:
        priority = _SYSLOG_PRIORITIES.get(record.levelno, _CRITICAL_PRIORITY)
        return "\n".join(f"<{priority}>{line}" for line in super().format(record).split("\n"))


def configure_logging() -> None:
    handler = logging.StreamHandler()
    if _is_stderr_journal():
        handler.setFormatter(_JournalFormatter())
    else:
        handler.setFormatter(_EscapingFormatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("opl").setLevel(logging.INFO)
    # zeroconf warns with a traceback whenever a link goes down, which is routine on a board.
    logging.getLogger("zeroconf").setLevel(logging.ERROR)
    logging.getLogger("asyncio").addFilter(_should_log_asyncio_record)


def _should_log_asyncio_record(record: logging.LogRecord) -> bool:
    """Return False for dbus-fast's unretrieved error from a write to a disconnected bus.

    `status` already reports the disconnection.
    """
    _, error, traceback = record.exc_info or (None, None, None)
    modules = (frame.f_globals["__name__"] for frame, _ in walk_tb(traceback))
    if not isinstance(error, OSError):
        return True
    return not any(module.startswith("dbus_fast.") for module in modules)


def format_exit_message(cause: str) -> str:
    """Return the line for standard error that reports the fatal `cause`."""
    prefix = f"<{_SYSLOG_PRIORITIES[logging.ERROR]}>" if _is_stderr_journal() else ""
    return f"{prefix}opld: {escape_control_characters(cause)}"


def _is_stderr_journal() -> bool:
    # A desktop's terminals inherit JOURNAL_STREAM, so compare it with the actual stream.
    stderr_stat = os.fstat(sys.stderr.fileno())
    return os.environ.get("JOURNAL_STREAM") == f"{stderr_stat.st_dev}:{stderr_stat.st_ino}"
