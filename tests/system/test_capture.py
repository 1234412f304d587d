"""Real nodes that watch cameras."""

import io
import json
import signal
import subprocess

import numpy as np
import psutil
from PIL import Image

from opl.lab.videos import write_video
from tests.hwprobe.board_emulation import write_emulated_board
from tests.media_streams import HttpCamera, RtspCamera, requires_mediamtx
from tests.system.driver import (
    OPL_CLI,
    get_model_labels,
    run_cli,
    run_cli_json,
    run_command,
    wait_until,
)
from tests.trainers.camera.scenes import COLOURS, Scene, contains_object, write_colour_model

PASSWORD = "s3cr@t#1"


def start_colour_node(fleet, scene, **settings):
    node = fleet.add_node(
        {
            "data.path": str(scene.write_objects(fleet.root / "frames")),
            "model.source": str(write_colour_model(fleet.root)),
            **settings,
        }
    )
    node.start()
    wait_until(lambda: get_model_labels(node) == set(COLOURS))
    return node


def write_crossings(path, scene):
    """A red object crosses from 1 to 3 s, and a blue one from 8 to 10 s, of 14 s."""
    objects = [()] * 70
    for label, start in (("red", 5), ("blue", 40)):
        for step in range(10):
            objects[start + step] = ((COLOURS[label], (20 + 18 * step, 70)),)
    frames = (Image.open(io.BytesIO(scene.render_frame(*items))) for items in objects)
    return write_video(path, map(np.asarray, frames), key_frame_interval=5)


def get_source(node):
    (report,) = node.client.list_sources()
    return report


def test_http_camera_gives_events_through_outages_heat_and_restarts(fleet, tmp_path):
    scene = Scene(0)
    board = write_emulated_board(tmp_path / "sys", "pi4")
    node = start_colour_node(fleet, scene, **{"hardware.sysfs_root": str(tmp_path / "sys")})
    node_option = ("-n", node.directory.path)
    empty_frame = scene.render_frame()
    with HttpCamera(empty_frame, PASSWORD) as camera:
        url = f"http://viewer@127.0.0.1:{camera.server_port}/stream"
        add_command = (*node_option, "source", "add", "door", url, "--password-stdin")
        assert "s3cr" not in run_cli(*add_command, input="s3cr-wrong\n")
        wait_until(lambda: "check the user and the password" in get_source(node)["error"])
        run_cli(*add_command, input=f"{PASSWORD}\n")
        wait_until(lambda: get_source(node)["rate"])
        history_lines = node.client.events()

        camera.frame = scene.render_frame((COLOURS["blue"], (30, 120)))
        started = next(line for line in history_lines if line["event"] == "event_start")
        event = started["source_event"]
        assert (event["source"], event["label"], event["end"]) == ("door", "blue", None)
        assert contains_object(event["box"], (30, 120))
        snapshot = node.client.read_snapshot(event["id"])
        assert node.client.predict((snapshot, event["snapshot"]))["label"] == "blue"
        wait_until(lambda: get_source(node)["label"] == "blue")

        camera.is_online = False
        wait_until(lambda: get_source(node)["state"] == "failed")
        notices = node.client.status()["notices"]
        assert any("source door" in notice for notice in notices)
        camera.frame, camera.is_online = empty_frame, True
        ended = next(line for line in history_lines if line["event"] == "event_end")["source_event"]
        assert (ended["id"], ended["start"]) == (event["id"], event["start"])
        assert ended["end"] > ended["start"]

        board.set_temperature(90)
        wait_until(lambda: node.client.status()["thermal"] == "critical")
        wait_until(lambda: 0 < get_source(node)["rate"] <= 0.5)
        command = [OPL_CLI, *node_option, "events", "--follow", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as follower:
            assert json.loads(follower.stdout.readline()) == ended
            camera.frame = scene.render_frame((COLOURS["red"], (150, 40)))
            assert json.loads(follower.stdout.readline())["label"] == "red"
            children = psutil.Process(node.process.pid).children()
            public_texts = [
                *(str(child.cmdline()) + str(child.environ()) for child in children),
                *(str(notices), node.directory.settings_path.read_text()),
                *(run_cli(*node_option, "source", "list"), node.log_path.read_text()),
            ]
            assert not [text for text in public_texts if "s3cr" in text]
            node.stop(signal.SIGKILL)
        assert not psutil.wait_procs(children, 30)[1]

    listed = run_command(*node_option, "events", "--snapshots", tmp_path / "saved")
    assert [(entry["label"], entry["end"] is None) for entry in listed] == [
        ("blue", False),
        ("red", True),
    ]
    assert (tmp_path / "saved" / f"{event['id']}.jpg").read_bytes() == snapshot
    node.start()
    wait_until(lambda: node.get_status() and node.client.list_events(label="red")[0]["end"])
    run_cli(*node_option, "source", "remove", "door")
    assert node.client.list_sources() == []
    assert "s3cr" not in node.directory.secrets_path.read_text()


@requires_mediamtx
def test_rtsp_camera_and_its_file_give_the_same_events(fleet, tmp_path):
    scene = Scene(0)
    node = start_colour_node(fleet, scene)
    video_path = write_crossings(tmp_path / "crossings.mp4", scene)
    file_events = run_cli_json(node, "predict", video_path)
    assert [(e["label"], round(e["start"]), round(e["end"])) for e in file_events] == [
        ("red", 1, 3),
        ("blue", 8, 10),
    ]
    with RtspCamera(tmp_path, video_path, PASSWORD, speed=2) as camera:
        url = camera.url.replace("@", f":{PASSWORD}@")
        assert PASSWORD not in run_cli_json(node, "source", "add", "yard", url)["url"]
        wait_until(lambda: {e["label"] for e in node.client.list_events()} == set(COLOURS))
