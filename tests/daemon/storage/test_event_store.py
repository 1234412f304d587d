"""The store of events: its sequence, its quotas and its recovery."""

import os
from contextlib import closing

import pytest

from opl.daemon.config.sources import EventSettings
from opl.daemon.storage.event_store import EventStore
from opl.protocol.limits import MEBIBYTE


@pytest.fixture
def store(tmp_path):
    with closing(EventStore(tmp_path / "events.db")) as event_store:
        yield event_store


def add_event(store, source="door", label="fox", start=1.0, snapshot=b""):
    event = {"source": source, "label": label, "start": start, "snapshot": "jpg"}
    return store.add_event(event, snapshot)["event"]


def test_starts_and_ends_are_read_in_order_after_reopening(store):
    first, second = add_event(store, snapshot=b"picture"), add_event(store, "yard", "cat", 2.0)
    assert store.end_event({**first, "end": 5.0})["sequence"] == 3
    assert store.end_event({**first, "end": 6.0}) is None
    store.set_cursor("mqtt", 1)
    store.close()

    changes = store.read_changes(0)
    assert [(c["sequence"], c["phase"], c["event"]["end"]) for c in changes] == [
        (1, "start", None),
        (2, "start", None),
        (3, "end", 5.0),
    ]
    assert store.read_changes(store.get_cursor("mqtt"), limit=1) == changes[1:2]
    assert store.list_open_events() == store.list_events(since=5.5) == [second]
    assert store.list_events(source="yard") == store.list_events(label="cat") == [second]
    assert (store.read_snapshot(first["id"]), second["snapshot"]) == (b"picture", None)


def test_quotas_remove_the_oldest_but_no_open_event(store, tmp_path):
    store.quotas = EventSettings(history=20, snapshots_mb=1)
    open_event = add_event(store, "gate")
    for _ in range(50):
        store.end_event({**add_event(store, snapshot=os.urandom(100_000)), "end": 2.0})
    events = store.list_events()
    assert (len(events), events[-1]) == (21, open_event)
    assert [event["snapshot"] for event in events] == ["jpg"] * 10 + [None] * 11
    assert store.get_last_sequence() == 101
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 2.5 * MEBIBYTE


def test_damaged_file_is_kept_and_replaced(store, tmp_path):
    (tmp_path / "events.db").write_bytes(b"no database" * 1000)
    assert add_event(store)["id"] == 1
    assert (tmp_path / "events.db.damaged").read_bytes().startswith(b"no database")
