"""The error types, and their mappings to a session's `close` message and to an HTTP status."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from pydantic import ValidationError

CloseReason = Literal[
    "done",
    "full",
    "yield",
    "hot",
    "memory",
    "power",
    "quiet",
    "budget",
    "disk",
    "nothing_to_offer",
    "unsupported",
    "blocked",
    "fault",
    "gone",
]

DISK_RETRY_SECONDS = 15.0
_WORKER_RETRY_SECONDS = 1.0


class OplError(Exception):
    """The base of all expected failures. The message is one line that names the cause."""


class InvalidInputError(OplError):
    """An argument, setting, file, model or request cannot be used. Retrying will not help."""


class NoModelError(OplError):
    """The operation needs a served model, and the node has not learned any label."""

    def __init__(self) -> None:
        super().__init__("no label has been learned yet; `opl-cli status` gives the cause")


class UnavailableError(OplError):
    """A valid operation cannot run at present, such as while a guard pauses the node."""

    def __init__(
        self, message: str, reason: CloseReason = "gone", retry_after_seconds: float = 0.0
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.retry_after_seconds = retry_after_seconds


class StorageError(OplError):
    """A file or database of the node cannot be read or written.

    Unless this is a `DamagedDataError`, the data may be intact: keep it, and try again later.
    `message` may name local paths. `public_cause` is what peers are told, and must not.
    """

    def __init__(self, message: str, public_cause: str = "I/O error") -> None:
        super().__init__(message)
        self.public_cause = public_cause

    @staticmethod
    def from_os_error(error: OSError) -> "StorageError":
        return StorageError(format_error(error), error.strerror or type(error).__name__)


class DamagedDataError(StorageError):
    """Stored data is confirmed to be corrupt or absent, so it may be discarded."""

    def __init__(self, message: str, public_cause: str = "stored data is damaged") -> None:
        super().__init__(message, public_cause)


class WorkerError(OplError):
    """A job raised an unexpected exception in a worker process, which is a bug in opl."""


class WorkerExitError(WorkerError):
    """A worker process died, hung or could not start. The next job starts another one."""


class SessionClosedError(OplError):
    """A session or connection with a peer has ended, or was refused."""

    def __init__(self, reason: CloseReason, detail: str, retry_after_seconds: float = 0.0) -> None:
        super().__init__(detail)
        self.reason = reason
        self.retry_after_seconds = retry_after_seconds


def to_session_error(error: OplError | OSError) -> SessionClosedError:
    """Return the close reason and detail that report `error` to a peer, without local paths."""
    match error:
        case SessionClosedError():
            return error
        case UnavailableError():
            return SessionClosedError(error.reason, str(error), error.retry_after_seconds)
        case OSError():
            return to_session_error(StorageError.from_os_error(error))
        case StorageError():
            # A damaged blob is fetched again at once, while a failing disk needs time.
            retry_seconds = 0.0 if isinstance(error, DamagedDataError) else DISK_RETRY_SECONDS
            detail = f"cannot use the disk: {error.public_cause}"
            return SessionClosedError("disk", detail, retry_seconds)
        case WorkerExitError():
            return SessionClosedError("gone", str(error), _WORKER_RETRY_SECONDS)
        case WorkerError():
            return SessionClosedError("unsupported", "internal worker error; see that node's log")
        case _:
            return SessionClosedError("unsupported", str(error))


@contextmanager
def translate_to_session_errors() -> Iterator[None]:
    """Raise each expected failure of the block as the `SessionClosedError` that reports it."""
    try:
        yield
    except SessionClosedError:
        raise
    except (OplError, OSError) as error:
        raise to_session_error(error) from error


def to_http_status(error: Exception) -> HTTPStatus:
    """Return the status of the HTTP response that reports `error`."""
    match error:
        case NoModelError():
            return HTTPStatus.CONFLICT
        case SessionClosedError(reason="unsupported"):
            return HTTPStatus.BAD_REQUEST
        case SessionClosedError() | UnavailableError() | StorageError() | OSError():
            return HTTPStatus.SERVICE_UNAVAILABLE
        case WorkerExitError():
            return HTTPStatus.SERVICE_UNAVAILABLE
        case WorkerError():
            return HTTPStatus.INTERNAL_SERVER_ERROR
        case OplError():
            return HTTPStatus.BAD_REQUEST
        case _:
            return HTTPStatus.INTERNAL_SERVER_ERROR


def format_validation_error(error: "ValidationError") -> str:
    """Return one line with the location and the cause of the first validation failure."""
    failure = error.errors(include_url=False)[0]
    location = ".".join(str(part) for part in failure["loc"])
    cause = failure["msg"].removeprefix("Value error, ")
    return f"{location}: {cause}" if location else cause


def format_error(error: Exception) -> str:
    """Return the message of `error`. An `OSError` is shown with its path and no errno."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)
