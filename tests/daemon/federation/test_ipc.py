"""The messages between the daemon and its SuperNode process."""

from io import BytesIO

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opl.daemon.federation.ipc import ClientReply, ServerRequest
from opl.daemon.runtime.ipc import read_frame_blocking
from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import MAX_MESSAGE_BYTES

NAMES = st.text(max_size=3)


def list_items(records):
    return [(key, list(record.items())) for key, record in records.items()]


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.dictionaries(NAMES, st.lists(NAMES, max_size=12), max_size=3))
def test_arrays_keep_their_names_and_order(names_by_record):
    records = {
        key: {name: np.array(index) for index, name in enumerate(names)}
        for key, names in names_by_record.items()
    }
    stream = BytesIO(b"".join(ClientReply().encode_with_arrays(records)))
    reply_json, payload = read_frame_blocking(stream.read)
    assert stream.read() == b""
    decoded_records = ClientReply.model_validate_json(reply_json).decode_arrays(payload)
    assert list_items(decoded_records) == list_items(records)


def test_oversized_config_is_rejected():
    request = ServerRequest(config={"padding": " " * MAX_MESSAGE_BYTES})
    with pytest.raises(InvalidInputError, match=f"at most {MAX_MESSAGE_BYTES} bytes"):
        request.encode_with_arrays({})
