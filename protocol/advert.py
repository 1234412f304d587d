"""Discovery adverts, which anyone in range can read: mDNS TXT records, beacons and Bluetooth."""

import re
import struct
from base64 import b32decode, b32encode
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated
from uuid import UUID

from pydantic import Field, ValidationError

from opl.protocol.base_models import FrozenModel
from opl.protocol.errors import InvalidInputError, format_validation_error
from opl.protocol.identity import FleetParameters
from opl.protocol.messages import NODE_ID_PATTERN, PROTOCOL_VERSION, NodeId

MDNS_SERVICE_TYPE = "_opl._tcp.local."

_MAGIC = b"opl"
_LABEL_HASH_BYTES = 3

_SKETCH_ENTRY_BYTES = _LABEL_HASH_BYTES + 1
_ENTRIES_PER_TXT_STRING = 30  # in hex, 240 of a TXT string's 255 bytes
_MAX_SKETCH_STRINGS = 4  # keeps the whole record under 1,300 bytes, so that it fits one packet
_FIELD_NAMES_BY_TXT_KEY = {
    "v": "version",
    "id": "id",
    "f": "fleet",
    "n": "counter",
    "a": "accepting",
}

_BEACON_FORMAT = struct.Struct("!3sB8s24sH")  # magic, protocol version, fleet tag, node ID, port
BEACON_BYTES = _BEACON_FORMAT.size

# A legacy Bluetooth packet's 31 bytes hold 3 of flags, then service data: a header of 2, a UUID
# and 10 bytes of data. Any UUID may be used, so it carries the fields that never change.
_BLUETOOTH_UUID_FORMAT = struct.Struct("!4s7s5s")  # magic, fleet tag prefix, short node ID
_BLUETOOTH_MAGIC = _MAGIC + bytes([PROTOCOL_VERSION])
_BLUETOOTH_DATA_BYTES = 10
_FLEET_TAG_PREFIX_LENGTH = 14  # hex digits
_ACCEPTING_BIT = 1 << 79
_CELL_COUNT = 38  # in the low bits of the data
_CELL_BITS = 2
_CELL_MASK = (1 << _CELL_BITS) - 1
_SKETCH_MASK = (1 << _CELL_BITS * _CELL_COUNT) - 1
_CELL_LEVEL_THRESHOLDS = (1, 64, 512)  # the minimum sample counts for cell values 1, 2 and 3


class MdnsAdvert(FrozenModel):
    """The content of a node's mDNS TXT record."""

    version: int = PROTOCOL_VERSION
    id: NodeId
    fleet: Annotated[str, Field(pattern="^[0-9a-f]{16}$")]
    counter: int = Field(ge=0)  # without it, browsers miss a record that changes and changes back
    kind: str = Field(max_length=16)
    accepting: bool
    sketch: bytes  # for each label: its keyed hash, and the bit length of its sample count

    @classmethod
    def from_txt(cls, txt: Mapping[str, str | None]) -> "MdnsAdvert":
        sketch_hex = "".join(txt.get(f"l{index}") or "" for index in range(_MAX_SKETCH_STRINGS))
        try:
            sketch = bytes.fromhex(sketch_hex)
        except ValueError:
            raise InvalidInputError(
                f"bad advert: the label sketch must be hexadecimal, got {sketch_hex!r:.80}"
            ) from None
        fields = {name: txt.get(key) for key, name in _FIELD_NAMES_BY_TXT_KEY.items()}
        try:
            return cls.model_validate({**fields, "kind": txt.get("k") or "", "sketch": sketch})
        except ValidationError as error:
            raise InvalidInputError(f"bad advert: {format_validation_error(error)}") from None

    def to_txt(self) -> dict[str, str]:
        txt = {
            "v": str(self.version),
            "id": self.id,
            "f": self.fleet,
            "n": str(self.counter),
            "k": self.kind,
            "a": str(int(self.accepting)),
        }
        string_bytes = _SKETCH_ENTRY_BYTES * _ENTRIES_PER_TXT_STRING
        for index, offset in enumerate(range(0, len(self.sketch), string_bytes)):
            txt[f"l{index}"] = self.sketch[offset : offset + string_bytes].hex()
        return txt

    def estimate_sample_count(self, fleet: FleetParameters, label: str) -> int:
        """Return how many samples of `label` the node offers, rounded down to a power of two."""
        label_hash = _hash_label(fleet, label)
        for offset in range(0, len(self.sketch) - _LABEL_HASH_BYTES, _SKETCH_ENTRY_BYTES):
            if self.sketch[offset : offset + _LABEL_HASH_BYTES] == label_hash:
                count_bit_length = self.sketch[offset + _LABEL_HASH_BYTES]
                return (1 << count_bit_length) >> 1
        return 0


def build_label_sketch(fleet: FleetParameters, label_counts: Mapping[str, int]) -> bytes:
    """Return the `MdnsAdvert.sketch` of as many labels as fit, preferring high sample counts.

    The entries are sorted by hash, so that their order reveals nothing about the labels' names.
    """
    labels = sorted(label_counts, key=label_counts.__getitem__, reverse=True)
    entries = (
        _hash_label(fleet, label) + bytes([label_counts[label].bit_length()])
        for label in labels[: _MAX_SKETCH_STRINGS * _ENTRIES_PER_TXT_STRING]
    )
    return b"".join(sorted(entries))


def encode_beacon(fleet: FleetParameters, node_id: str, port: int) -> bytes:
    fleet_tag = bytes.fromhex(fleet.tag)
    return _BEACON_FORMAT.pack(_MAGIC, PROTOCOL_VERSION, fleet_tag, node_id.encode(), port)


def decode_beacon(fleet: FleetParameters, packet: bytes) -> tuple[str, int] | None:
    """Return the node ID and the port, or None if `packet` is not a beacon of `fleet`."""
    if len(packet) != BEACON_BYTES:
        return None
    *_, encoded_node_id, port = _BEACON_FORMAT.unpack(packet)
    node_id = encoded_node_id.decode("ascii", "replace")
    if not port or not re.fullmatch(NODE_ID_PATTERN, node_id):
        return None
    return (node_id, port) if packet == encode_beacon(fleet, node_id, port) else None


def shorten_node_id(node_id: str) -> str:
    """Return the prefix of `node_id` that fits a Bluetooth advert."""
    return node_id[:8]


@dataclass(frozen=True)
class BluetoothAdvert:
    """The content of a node's Bluetooth service data.

    `sketch` is a count-min sketch of the labels: it can overstate a label, but never misses one.
    It is XORed with a keystream, so that outsiders can neither count labels nor compare nodes.
    """

    fleet_tag_prefix: str
    short_id: str
    accepting: bool
    sketch: int

    @classmethod
    def from_label_counts(
        cls, fleet: FleetParameters, node_id: str, accepting: bool, label_counts: Mapping[str, int]
    ) -> "BluetoothAdvert":
        cells = [0] * _CELL_COUNT
        for label, sample_count in label_counts.items():
            level = sum(sample_count >= threshold for threshold in _CELL_LEVEL_THRESHOLDS)
            for index in _compute_cell_indices(fleet, label):
                cells[index] = max(cells[index], level)
        packed_cells = sum(level << _CELL_BITS * index for index, level in enumerate(cells))
        short_id = shorten_node_id(node_id)
        return cls(
            fleet_tag_prefix=fleet.tag[:_FLEET_TAG_PREFIX_LENGTH],
            short_id=short_id,
            accepting=accepting,
            sketch=packed_cells ^ _derive_keystream(fleet, short_id),
        )

    @classmethod
    def from_service_data(cls, fields: Mapping[str, bytes]) -> "BluetoothAdvert | None":
        """Return the newest advert in `fields`, or None if none is of this protocol and version."""
        # BlueZ lists a device's stale fields, such as those from before a key change, first.
        for uuid, data in reversed(list(fields.items())):
            magic, fleet_tag_prefix, short_id = _BLUETOOTH_UUID_FORMAT.unpack(UUID(uuid).bytes)
            if magic == _BLUETOOTH_MAGIC and len(data) == _BLUETOOTH_DATA_BYTES:
                bits = int.from_bytes(data, "big")
                return cls(
                    fleet_tag_prefix=fleet_tag_prefix.hex(),
                    short_id=b32encode(short_id).decode().lower(),
                    accepting=bool(bits & _ACCEPTING_BIT),
                    sketch=bits & _SKETCH_MASK,
                )
        return None

    def to_service_data(self) -> dict[str, bytes]:
        uuid_bytes = _BLUETOOTH_UUID_FORMAT.pack(
            _BLUETOOTH_MAGIC,
            bytes.fromhex(self.fleet_tag_prefix),
            b32decode(self.short_id, casefold=True),
        )
        bits = self.sketch | (_ACCEPTING_BIT if self.accepting else 0)
        return {str(UUID(bytes=uuid_bytes)): bits.to_bytes(_BLUETOOTH_DATA_BYTES, "big")}

    def belongs_to_fleet(self, fleet: FleetParameters) -> bool:
        return fleet.tag.startswith(self.fleet_tag_prefix)

    def score_goal_coverage(self, fleet: FleetParameters, goal: Iterable[str]) -> int:
        """Return a score that grows with the node's labels in `goal` and their sample counts.

        An empty `goal` stands for all labels. A node of another fleet scores 0.
        """
        if not self.belongs_to_fleet(fleet):
            return 0
        packed_cells = self.sketch ^ _derive_keystream(fleet, self.short_id)
        cells = [(packed_cells >> _CELL_BITS * index) & _CELL_MASK for index in range(_CELL_COUNT)]
        goal_levels = [
            min(cells[index] for index in _compute_cell_indices(fleet, label)) for label in goal
        ]
        return sum(goal_levels or cells)


def _compute_cell_indices(fleet: FleetParameters, label: str) -> tuple[int, int]:
    """Return the cells of `label`, one in each half of the Bluetooth sketch."""
    half_count = _CELL_COUNT // 2
    label_hash = int.from_bytes(_hash_label(fleet, label), "big")
    return label_hash % half_count, half_count + label_hash // half_count % half_count


def _derive_keystream(fleet: FleetParameters, short_id: str) -> int:
    return int.from_bytes(fleet.derive_key(f"radio {short_id}"), "big") & _SKETCH_MASK


def _hash_label(fleet: FleetParameters, label: str) -> bytes:
    return fleet.derive_key(f"label {label}")[:_LABEL_HASH_BYTES]
