"""The messages between the daemon and its SuperNode process.

The daemon sends a `SuperNodeConfig` first, and then one `ClientReply` for each `ServerRequest`.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from opl.daemon.federation.tasks import FlowerConfigValue
from opl.daemon.runtime.ipc import encode_frame
from opl.protocol.base_models import FrozenModel
from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import MAX_MESSAGE_BYTES
from opl.trainers.core.model import Array, Weights
from opl.trainers.core.serialization import pack_arrays, unpack_arrays

MEANS_RECORD_KEY = "means"  # the array record that holds each label's mean features


class SuperNodeConfig(FrozenModel):
    superlink: str
    certificate: Path | None
    insecure: bool
    secret: str  # from which the SuperNode's key is derived
    node_id: int  # that the SuperLink assigned when the node last joined, or 0
    max_message_bytes: int  # of one message from the server


class JoinedEvent(FrozenModel):
    type: Literal["joined"] = "joined"
    node_id: int


class DisconnectedEvent(FrozenModel):
    type: Literal["disconnected"] = "disconnected"
    error_message: str


class FlowerContent(FrozenModel):
    """The content of a Flower message. Its arrays are the payload of the frame."""

    config: dict[str, FlowerConfigValue] = Field(default_factory=dict)
    array_names: dict[str, tuple[str, ...]] = Field(default_factory=dict)  # by record, in order

    def encode_with_arrays(self, records: Mapping[str, Weights]) -> tuple[bytes, bytes]:
        """Return the frame of this message, with the arrays of `records` as its payload."""
        array_names = {key: tuple(record) for key, record in records.items()}
        arrays = [array for record in records.values() for array in record.values()]
        payload = pack_arrays({str(index): array for index, array in enumerate(arrays)})
        frame = encode_frame(self.model_copy(update={"array_names": array_names}), payload)
        if (size_bytes := len(frame[0])) > MAX_MESSAGE_BYTES:
            raise InvalidInputError(
                f"a message's config and array names must be at most {MAX_MESSAGE_BYTES} bytes, "
                f"got {size_bytes}"
            )
        return frame

    def decode_arrays(self, payload: bytes) -> dict[str, dict[str, Array]]:
        arrays = unpack_arrays(payload)
        ordered_arrays = (arrays[str(index)] for index in range(len(arrays)))
        return {
            key: {name: next(ordered_arrays) for name in names}
            for key, names in self.array_names.items()
        }


class ServerRequest(FlowerContent):
    type: Literal["request"] = "request"
    message_type: str = ""  # such as "train", or "train.ACTION"
    run_id: int = 0
    config_record_names: tuple[str, ...] = ()  # of the records that `config` merges
    transferred_bytes: int = 0  # to and from the SuperLink, since the previous report
    error_message: str = ""  # why the SuperNode could not read the message, if so


class ClientReply(FlowerContent):
    metrics: dict[str, int | float] = Field(default_factory=dict)
    error_message: str = ""  # why the node declines, if it does


SuperNodeEvent: TypeAlias = Annotated[
    JoinedEvent | DisconnectedEvent | ServerRequest, Field(discriminator="type")
]
