"""The overview page, rendered from a snapshot."""

import re

from opl.daemon.dashboard.pages import OverviewSnapshot, render_overview
from opl.daemon.storage.metric_records import Heat, NodeRecords
from opl.trainers.strategies.interface import LOCAL_HOLDER_ID

STATUS = {
    "id": "a",
    "name": "garden",
    "board": "Pi 5",
    "activity": "",
    "settled": True,
    "accepting": True,
    "thermal": "nominal",
    "temperature": None,
    "duty": 1.0,
    "peers": 0,
    "sessions": 0,
    "goal": [],
    "model": {
        "version": 1,
        "name": "cnn",
        "labels": ["cat"],
        "accuracy": {"cat": 0.9},
        "accuracy_details": {
            "cat": {
                "accuracy": 0.9,
                "interval": [0.6, 0.98],
                "sample_count": 10,
                "basis": "across_holders",
            }
        },
        "advice": ["add more samples of cat"],
    },
    "data": {"labels": {"cat": 10}},
    "notices": [],
}


def render_text(peers=(), summary_counts=None):
    """Return the text of the page's <main>, with its whitespace collapsed."""
    snapshot = OverviewSnapshot(
        status=STATUS,
        peers=list(peers),
        sessions=[],
        records=NodeRecords("a", "garden", "Pi 5", heat=[Heat(0.0, None, "nominal", 1.0, 0.0)]),
        is_goal_label=lambda label: label == "cat",
        throttle_celsius=None,
        summary_counts=summary_counts or {},
        history=[],
    )
    main = re.search("<main>(.*)</main>", render_overview(snapshot), re.DOTALL)[1]
    return " ".join(re.sub("<[^>]*>", " ", main).split())


def test_settled_node_with_a_model_is_idle():
    assert "garden idle" in render_text()


def test_accuracy_is_shown_with_its_evidence():
    text = render_text()
    assert "cat 90% 60-98% 10 estimated across holders" in text
    assert "add more samples of cat" in text


def test_holder_that_is_not_a_node_is_listed_by_id():
    summary_counts = {LOCAL_HOLDER_ID: {"cat": 10, "dog": 99}, "pool": {"cat": 30}}
    assert "pool 75% cat 30 this node 25% cat 10" in render_text(summary_counts=summary_counts)


def test_peer_without_a_name_is_listed_by_id():
    bluetooth_peer = {
        "id": "k3x9",
        "name": "",
        "labels": {},
        "member": True,
        "accepting": True,
        "blocked": False,
        "note": "not connected yet",
    }
    assert "k3x9 not connected yet" in render_text([bluetooth_peer])
