"""Each kind of source, read in this process. The ALSA device and the Pi camera are emulated."""

import json
import os
import shutil
import ssl
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import soundfile

from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.settings_file import update_settings_file
from opl.daemon.config.source_list import add_source
from opl.daemon.federation.certificates import write_certificates
from opl.daemon.ingest.readers import SourceReader
from opl.lab.daemons import reserve_port
from opl.lab.videos import write_video
from opl.protocol.errors import UnavailableError
from opl.trainers.streams.readings import ReadingsLayout
from tests.media_streams import HttpCamera
from tests.mosquitto import USERNAME, Mosquitto, requires_mosquitto
from tests.system.driver import wait_until
from tests.trainers.camera.scenes import Scene

FRAME = Scene(0).render_frame()


class ReaderThread(threading.Thread):
    """Reads the source at `url` until it fails, or has given `max_count` inputs."""

    def __init__(self, root, url, max_count, kind="image", interval_seconds=0.0, **options):
        super().__init__(daemon=True)
        directory = NodeDirectory(root / "node")
        directory.create_directory()
        update_settings_file(directory.settings_path, {})
        source = add_source(directory, "test", str(url), **options)
        self.inputs = []
        self._max_count = max_count
        self.reader = SourceReader(
            "test", source, directory, self._add_input, lambda: interval_seconds
        )
        self.reader.kind = kind

    def _add_input(self, stream_input):
        self.inputs.append(stream_input)
        if len(self.inputs) == self._max_count:
            raise UnavailableError("enough")

    def run(self):
        self.reader.read_until_failure()

    def read_inputs(self):
        if not self.ident:
            self.start()
        self.join(60)
        assert self.reader.error_message == "enough"
        return self.inputs

    def read_failure(self):
        self.run()
        return self.reader.error_message


def install_program(tmp_path, monkeypatch, name, script):
    path = tmp_path / name
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)


@pytest.mark.parametrize("path", ["/stream", "/snapshot.jpg", "/cgi-bin/image?channel=1"])
def test_http_camera_is_read_at_the_rate(tmp_path, path):
    with HttpCamera(FRAME, "p@ss word") as camera:
        thread = ReaderThread(tmp_path, camera.url + path, 4, interval_seconds=0.25, rate=4)
        inputs = thread.read_inputs()
    assert {item.size for item in inputs} == {(192, 256)}
    assert inputs[-1].time - inputs[0].time > 0.6


def test_https_camera_needs_a_trusted_certificate(tmp_path):
    write_certificates(tmp_path, ())
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "superlink.crt", tmp_path / "superlink.key")
    camera = HttpCamera(FRAME)
    camera.socket = context.wrap_socket(camera.socket, server_side=True)
    with camera:
        url = f"https://localhost:{camera.server_port}/snapshot.jpg"
        assert "--certificate" in ReaderThread(tmp_path, url, 1).read_failure()
        assert ReaderThread(tmp_path, url, 1, certificate=f"{tmp_path}/ca.crt").read_inputs()


def test_failures_name_their_cause_without_the_password(tmp_path):
    (tmp_path / "notes.mp4").write_text("no video")
    with HttpCamera(FRAME, "right") as camera:
        causes = {
            camera.url.replace("right", "s3cret") + "/stream": "check the user and the password",
            f"rtsp://a:s3cret@127.0.0.1:{reserve_port()}/x?token=s3cret": "Connection refused",
            "/dev/video63": "No such file",
            "alsa:missing_device": "cannot read alsa:missing_device",
            tmp_path / "notes.mp4": "Invalid data",
        }
        for url, cause in causes.items():
            message = ReaderThread(tmp_path, url, 1).read_failure()
            assert cause in message
            assert "s3cret" not in message


def test_video_file_loops_in_real_time_and_is_reduced(tmp_path):
    frames = [np.full((360, 1600, 3), value, np.uint8) for value in (40, 120, 200)]
    path = write_video(tmp_path / "clip.mp4", frames, rate=10)
    start_time = time.monotonic()
    inputs = ReaderThread(tmp_path, path, 7).read_inputs()
    assert time.monotonic() - start_time > 0.4
    assert [round(item.render_pixels(16).mean() / 40) for item in inputs] == [1, 3, 5, 1, 3, 5, 1]
    assert np.diff([item.time for item in inputs]).min() > 0
    assert inputs[0].size == (288, 1280)


def test_slow_reader_skips_to_a_key_frame(tmp_path, monkeypatch):
    monkeypatch.setattr("opl.daemon.ingest.readers._MAX_LAG_SECONDS", 0.2)
    frames = [np.full((32, 32, 3), 4 * index, np.uint8) for index in range(60)]
    path = write_video(tmp_path / "clip.mp4", frames, rate=50, key_frame_interval=10)
    thread = ReaderThread(tmp_path, path, 8)
    thread.reader._on_input = lambda item: (time.sleep(0.08), thread._add_input(item))
    steps = np.diff([item.time for item in thread.read_inputs()])
    assert steps.max() > 0.05


def test_sound_file_gives_overlapping_windows(tmp_path):
    soundfile.write(tmp_path / "tone.wav", 0.5 * np.sin(np.arange(16_000) / 5), 16_000)
    thread = ReaderThread(tmp_path, tmp_path / "tone.wav", 3, "audio")
    thread.reader.window_seconds = 0.4
    assert [len(item.waveform) for item in thread.read_inputs()] == [3200, 6400, 6400]


@pytest.mark.skipif(not Path("/usr/share/alsa/alsa.conf").exists(), reason="needs libasound2-data")
def test_alsa_device_is_recorded(tmp_path):
    """ALSA's own `file` plugin stands for the card. ALSA reads its configuration only once."""
    tone = (8000 * np.sin(np.arange(48_000 * 4) * 2 * np.pi * 1000 / 48_000)).astype("<i2")
    (tmp_path / "tone.raw").write_bytes(tone.repeat(2).tobytes())
    (tmp_path / ".asoundrc").write_text(
        f'pcm.mic {{ type file; slave.pcm null; file "/dev/null"; infile "{tmp_path}/tone.raw" }}'
    )
    script = (
        f"import numpy, pathlib, {__name__} as module;"
        f"thread = module.ReaderThread(pathlib.Path('{tmp_path}'), 'alsa:mic', 1, 'audio');"
        "print(abs(numpy.fft.rfft(thread.read_inputs()[0].waveform)).argmax())"
    )
    environment = os.environ | {"HOME": str(tmp_path), "PYTHONPATH": str(Path(__file__).parents[3])}
    assert int(subprocess.check_output([sys.executable, "-c", script], env=environment)) == 1000


def test_pi_camera_is_read_from_its_program(tmp_path, monkeypatch):
    (tmp_path / "frame.jpg").write_bytes(FRAME)
    script = f'echo "$@" >{tmp_path}/arguments; while cat {tmp_path}/frame.jpg; do sleep 0.1; done'
    install_program(tmp_path, monkeypatch, "rpicam-vid", script)
    inputs = ReaderThread(tmp_path, "picamera:1", 3).read_inputs()
    assert inputs[0].size == (192, 256)
    assert "--camera 1" in (tmp_path / "arguments").read_text()

    install_program(tmp_path, monkeypatch, "rpicam-vid", "echo no cameras available >&2; exit 255")
    assert "no cameras available" in ReaderThread(tmp_path, "picamera", 1).read_failure()


def test_directory_gives_each_new_complete_file_once(tmp_path):
    root = tmp_path / "crops"
    root.mkdir()
    (root / "old.jpg").write_bytes(b"old")
    thread = ReaderThread(tmp_path, root, 3)
    thread.start()
    wait_until(lambda: thread.reader.is_connected)
    (root / "notes.json").write_text("{}")
    (root / "link.jpg").symlink_to(root / "old.jpg")
    with (root / "written.jpg").open("wb", buffering=0) as file:
        file.write(b"first ")
        file.write(b"second")
    (root / "moved.webp.part").write_bytes(b"moved")
    (root / "moved.webp.part").rename(root / "moved.webp")
    (root / "today").mkdir()
    (root / "today" / "nested.png").write_bytes(b"nested")
    assert sorted(item.encode_sample() for item in thread.read_inputs()) == [
        (b"first second", "jpg"),
        (b"moved", "webp"),
        (b"nested", "png"),
    ]

    thread = ReaderThread(tmp_path, root, 1)
    thread.start()
    wait_until(lambda: thread.reader.is_connected)
    shutil.rmtree(root)
    thread.join(30)
    assert "crops" in thread.reader.error_message


@requires_mosquitto
def test_mqtt_topics_are_joined_into_rows(tmp_path):
    from paho.mqtt import publish

    password = "p@ss/1"
    with Mosquitto(tmp_path, password) as broker:

        def publish_messages(*messages):
            credentials = {"username": USERNAME, "password": password}
            publish.multiple(messages, "127.0.0.1", broker.port, auth=credentials)

        publish_messages(("pump/speed/state", "-1", 1, True))
        thread = ReaderThread(tmp_path, f"{broker.url}/pump/#", 2, "series", password=password)
        thread.reader.layout = ReadingsLayout(("speed", "temp"), is_series=False)
        thread.start()
        wait_until(lambda: thread.reader.is_connected)
        publish_messages(("pump/temp/state", "20.5", 1), ("pump/speed/state", "900", 1))
        publish_messages(("pump/all", "{broken", 1))
        wait_until(lambda: "must be JSON or numbers" in thread.reader.error_message)
        publish_messages(("pump/all", json.dumps({"Temp": 21, "speed": 950, "time": 1}), 1))
        assert [item.values.tolist() for item in thread.read_inputs()] == [[900, 20.5], [950, 21]]
