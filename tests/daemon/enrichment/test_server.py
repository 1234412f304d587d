"""The statuses and texts with which the enrichment server reports errors to its clients."""

import errno

import pytest

from opl.daemon.enrichment.server import create_error_response
from opl.protocol.errors import (
    DamagedDataError,
    InvalidInputError,
    NoModelError,
    SessionClosedError,
    StorageError,
    UnavailableError,
    WorkerError,
    WorkerExitError,
)

LOCAL_PATH = "/srv/pool/private.png"


@pytest.mark.parametrize(
    ("error", "expected_status", "expected_text"),
    [
        (InvalidInputError("shard 0a was not requested"), 422, "shard 0a was not requested"),
        (NoModelError(), 422, "no label"),  # 409 would ask the client for an upload
        (UnavailableError("the board is at 85 °C", "hot"), 503, "85 °C"),
        (SessionClosedError("disk", "the disk is too full"), 503, "too full"),
        (OSError(errno.EACCES, "Permission denied", LOCAL_PATH), 503, "Permission denied"),
        (StorageError(f"cannot use {LOCAL_PATH}"), 503, "I/O error"),
        (DamagedDataError(f"{LOCAL_PATH} is corrupt"), 503, "damaged"),
        (WorkerExitError("the worker died"), 503, "the worker died"),
        (WorkerError(f"internal error: KeyError('{LOCAL_PATH}')"), 500, "internal"),
        (KeyError(LOCAL_PATH), 500, "internal"),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, Exception) else "",
)
def test_error_response_has_status_and_no_local_path(error, expected_status, expected_text):
    response = create_error_response(error)
    assert response.status == expected_status
    assert expected_text in response.text
    assert "/srv" not in response.text


def test_storage_error_is_logged_with_its_path(caplog):
    create_error_response(StorageError(f"cannot use {LOCAL_PATH}"))
    assert LOCAL_PATH in caplog.text
