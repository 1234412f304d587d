"""The only module here that uses unreleased Python names. Update it when they change."""

import json
from pkgutil import resolve_name

from opl.protocol import advert
from opl.protocol.parser import parse_message
from opl.protocol.tokens import parse_token

# The current type of the JSON under each state key. A stale path fails only that key's test.
STORED_RECORD_TYPES = {
    "acquaintances": "opl.daemon.learning.context:_ContactHistory",
    "directories": "opl.daemon.enrichment.jobs:BuiltDirectory",
    "drift": "opl.daemon.adaptation.role:_DriftState",
    "spending": "opl.hwprobe.guard:DailyUsage",
    "notes": "opl.trainers.strategies.state:StrategyState",
    "checkpoint": "opl.trainers.strategies.candidate:CandidateProgress",
    "pupil": "opl.trainers.strategies.partial_training:PartialTrainingState",
    **dict.fromkeys(
        ("trial1", "trial2", "trial3"), "opl.trainers.strategies.partial_training:PendingTrunk"
    ),
}


def reserialise_stored_record(key, text):
    record_type = resolve_name(STORED_RECORD_TYPES[key])
    if key != "directories":
        return record_type.model_validate_json(text).model_dump_json(by_alias=True)
    records = {name: record_type.model_validate(x) for name, x in json.loads(text).items()}
    return json.dumps({name: x.model_dump(by_alias=True) for name, x in records.items()})


def reserialise_message(frame):
    return parse_message(frame).model_dump_json()


def encode_adverts(token, node_id, label_counts, port, counter, kind):
    fleet = parse_token(token).parameters
    sketch = advert.build_label_sketch(fleet, label_counts)
    mdns = advert.MdnsAdvert(
        id=node_id, fleet=fleet.tag, counter=counter, kind=kind, accepting=True, sketch=sketch
    )
    bluetooth = advert.BluetoothAdvert.from_label_counts(fleet, node_id, True, label_counts)
    return {
        "mdns_service": advert.MDNS_SERVICE_TYPE,
        "mdns_txt": mdns.to_txt(),
        "beacon": advert.encode_beacon(fleet, node_id, port).hex(),
        "bluetooth_service_data": {
            uuid: data.hex() for uuid, data in bluetooth.to_service_data().items()
        },
    }


def decode_mdns_txt(token, txt, labels):
    """Return the node's ID, its kind of data, whether it accepts, and each label's count."""
    fleet, decoded = parse_token(token).parameters, advert.MdnsAdvert.from_txt(txt)
    counts = {label: decoded.estimate_sample_count(fleet, label) for label in labels}
    return decoded.id, decoded.kind, decoded.accepting, counts


def decode_beacon(token, packet_hex):
    return advert.decode_beacon(parse_token(token).parameters, bytes.fromhex(packet_hex))


def decode_service_data(token, service_data):
    """Return the node's short ID, whether it accepts, and whether it is in the token's fleet."""
    fields = {uuid: bytes.fromhex(data) for uuid, data in service_data.items()}
    decoded = advert.BluetoothAdvert.from_service_data(fields)
    is_member = decoded.belongs_to_fleet(parse_token(token).parameters)
    return decoded.short_id, decoded.accepting, is_member
