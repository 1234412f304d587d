"""What a Flower server is told when the node declines a request."""

import errno

import pytest

from opl.daemon.federation.client import format_cause_for_server
from opl.protocol.errors import InvalidInputError, StorageError, UnavailableError, WorkerError

LOCAL_PATH = "/home/user/node/blobs"


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (InvalidInputError("lr must be positive"), "lr must be positive"),
        (UnavailableError("the board is hot", "hot"), "hot: the board is hot"),
        (StorageError(f"cannot read {LOCAL_PATH}"), "disk: cannot use the disk: I/O error"),
        (OSError(errno.ENOSPC, "No space", LOCAL_PATH), "disk: cannot use the disk: No space"),
        (WorkerError(LOCAL_PATH), "unsupported: internal worker error; see that node's log"),
        (KeyError(LOCAL_PATH), "internal error; see the node's history"),
    ],
)
def test_cause_names_no_local_path(error, expected):
    assert format_cause_for_server(error) == expected
