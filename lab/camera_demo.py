"""Two empty nodes that each watch a generated video, for a person to teach in a browser."""

import time
from collections.abc import Iterator

from opl.daemon.api_types import SourceEvent
from opl.lab.daemons import DaemonProcess, LoopbackFleet
from opl.lab.videos import iter_belt_frames, write_video

DEMO_LABELS = ("trouser", "t-shirt")
_NODE_NAMES = ("first", "second")
_ITEM_COUNT = 40  # two minutes of video, which then repeats
_START_TIMEOUT_SECONDS = 120
_POLL_INTERVAL_SECONDS = 0.5


def start_camera_nodes(fleet: LoopbackFleet) -> None:
    """Add the nodes to the empty `fleet`, and return once they have found each other."""
    fleet.mode = "private"
    for seed, name in enumerate(_NODE_NAMES):
        frames = iter_belt_frames(DEMO_LABELS, _ITEM_COUNT, seed)
        video_path = write_video(fleet.root / f"{name}.mp4", frames)
        fleet.add_node({"name": name, "sources.belt.url": str(video_path)}).start()
    fleet.wait_until_settled(_START_TIMEOUT_SECONDS)


def create_login_url(node: DaemonProcess) -> str:
    return f"{node.client.status()['dashboard']}login?code={node.client.create_login_code()}"


def follow_nodes(fleet: LoopbackFleet) -> Iterator[tuple[str, list[str] | SourceEvent]]:
    """Yield a node's name with its labels whenever they change, and with each new event."""
    known_labels: dict[str, list[str]] = {}
    last_event_ids: dict[str, int] = {}
    while True:
        for node in fleet:
            if not (status := node.get_status()):
                continue
            name, labels = status["name"], status["model"]["labels"] if status["model"] else []
            if labels != known_labels.get(name, []):
                known_labels[name] = labels
                yield name, labels
            for event in reversed(node.client.list_events()):
                if event["id"] > last_event_ids.get(name, 0):
                    last_event_ids[name] = event["id"]
                    yield name, event
        time.sleep(_POLL_INTERVAL_SECONDS)
