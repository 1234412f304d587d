"""Formatting of quantities and states, shared by the pages and the CLI."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from opl.daemon.api_types import PeerReport, SessionReport, Status


class DisplayUnit(NamedTuple):
    size: float  # in seconds or bytes
    symbol: str


SECONDS_PER_DAY = 86_400

_SECOND = DisplayUnit(1.0, "s")
_MILLISECOND = DisplayUnit(0.001, "ms")
_LONG_TIME_UNITS = (
    DisplayUnit(SECONDS_PER_DAY, "d"),
    DisplayUnit(3600.0, "h"),
    DisplayUnit(60.0, "min"),
)
TIME_UNITS = (*_LONG_TIME_UNITS, _SECOND, _MILLISECOND)
_SIZE_UNITS = (
    DisplayUnit(1e12, "TB"),
    DisplayUnit(1e9, "GB"),
    DisplayUnit(1e6, "MB"),
    DisplayUnit(1e3, "kB"),
    DisplayUnit(1.0, "B"),
)
# Up to 99.9 s is easier to read in seconds, and likewise for the longer units.
_MIN_DURATION_UNITS = 5 / 3
_MIN_AGE_UNITS = 2

_SESSION_ROLE_DESCRIPTIONS = {"learner": "learning from it", "sender": "sending to it"}


def format_duration(seconds: float) -> str:
    """Format `seconds` with three digits, as in "31.5 ms" or "2.18 min"."""
    short_unit = _SECOND if seconds >= 1 else _MILLISECOND
    long_units = (unit for unit in _LONG_TIME_UNITS if seconds >= unit.size * _MIN_DURATION_UNITS)
    return _format_quantity(seconds, next(long_units, short_unit))


def format_age(seconds: float) -> str:
    """Format `seconds` in whole units, so that the text seldom changes between refreshes."""
    long_units = (unit for unit in _LONG_TIME_UNITS if seconds >= unit.size * _MIN_AGE_UNITS)
    unit = next(long_units, _SECOND)
    return f"{seconds // unit.size:.0f} {unit.symbol}"


def format_time_ago(seconds: float) -> str:
    """Format an age. A negative one, which follows setting the clock back, gives ""."""
    if seconds < 0:
        return ""
    return "just now" if seconds < _MIN_AGE_UNITS else f"{format_age(seconds)} ago"


def format_size(size_bytes: float) -> str:
    """Format `size_bytes` with three digits and a decimal unit, as in "1.23 kB"."""
    units = (unit for unit in _SIZE_UNITS if size_bytes >= unit.size)
    return _format_quantity(size_bytes, next(units, _SIZE_UNITS[-1]))


def _format_quantity(quantity: float, unit: DisplayUnit) -> str:
    value = quantity / unit.size
    digits = f"{value:,.0f}" if value >= 100 else f"{round(value, 2):.3g}"
    return f"{digits} {unit.symbol}"


def format_temperature(celsius: float | None) -> str:
    return "no sensor" if celsius is None else f"{celsius:.0f} °C"


def describe_node_state(status: "Status", sessions: "list[SessionReport]") -> str:
    """Return the node's state in one word, by which style.css and `opl-cli top` select a colour."""
    roles = {session["role"] for session in sessions}
    if not status["accepting"]:
        return "paused"
    if "learner" in roles:
        return "learning"
    if roles - {"sender"}:
        return "serving"
    if roles or not status["settled"]:
        return "working"
    return "idle" if status["model"] else "waiting"


def describe_peer_state(peer: "PeerReport") -> str:
    if peer["blocked"]:
        return "blocked"
    if peer["note"]:
        return peer["note"]
    return "accepting" if peer["accepting"] else "refusing"


def describe_session_role(session: "SessionReport") -> str:
    """Return what this node does with the session's peer, to be shown after the peer's name."""
    return _SESSION_ROLE_DESCRIPTIONS.get(session["role"], "serving it")


def describe_session_activity(session: "SessionReport") -> str:
    if not session["progress"]:
        return session["doing"]
    return f"{session['doing']} {session['progress']:.0%}"


def format_session_row(session: "SessionReport") -> tuple[str, ...]:
    """Return the peer's name, role, activity, age, request count, and bytes sent and received."""
    return (
        session["name"],
        session["role"],
        describe_session_activity(session),
        format_age(session["seconds"]),
        f"{session['requests']:,}",
        format_size(session["sent"]),
        format_size(session["received"]),
    )
