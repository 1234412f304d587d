"""Real cameras on loopback: an HTTP one, and mediamtx as an RTSP server."""

import base64
import itertools
import json
import shutil
import socket
import threading
import time
from contextlib import ExitStack, suppress
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from subprocess import DEVNULL
from urllib.parse import quote

import av
import pytest

from opl.lab.daemons import reserve_port
from tests.system.driver import wait_until
from tests.system.host_services import run_background_process

USERNAME = "viewer"

requires_mediamtx = pytest.mark.skipif(
    not shutil.which("mediamtx"), reason="mediamtx is not installed"
)


class RtspCamera:
    """Replays the H.264 file `video_path` in a loop, at `speed` times real time."""

    def __init__(self, directory, video_path, password="", speed=1.0):
        self.port = reserve_port()
        self.url = f"rtsp://{f'{USERNAME}@' if password else ''}127.0.0.1:{self.port}/camera"
        self.sent_seconds = 0.0  # of video, over all runs
        self._video_path = video_path
        self._speed = speed
        self._config_path = directory / f"mediamtx-{self.port}.yml"
        self._stack = ExitStack()
        reader = {"user": USERNAME, "pass": password} if password else {"user": "any"}
        config = {
            **dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False),
            "rtspAddress": f"127.0.0.1:{self.port}",
            "rtspTransports": ["tcp"],
            "authInternalUsers": [
                {"user": "any", "permissions": [{"action": "publish"}]},
                {**reader, "permissions": [{"action": "read"}]},
            ],
            "paths": {"camera": {}},
        }
        self._config_path.write_text(json.dumps(config))

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self._stack.enter_context(
            run_background_process(
                "mediamtx", self._config_path, stdout=DEVNULL, cwd=self._config_path.parent
            )
        )
        wait_until(self._is_listening, timeout=30)
        is_publishing, is_stopping = threading.Event(), threading.Event()
        thread = threading.Thread(target=self._publish_video, args=(is_publishing, is_stopping))
        thread.start()
        self._stack.callback(thread.join)
        self._stack.callback(is_stopping.set)
        assert is_publishing.wait(30)

    def stop(self):
        self._stack.close()

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def _publish_video(self, is_publishing, is_stopping):
        url = f"rtsp://127.0.0.1:{self.port}/camera"
        with (
            av.open(self._video_path) as source,
            av.open(url, "w", "rtsp", {"rtsp_transport": "tcp"}) as output,
        ):
            rate = source.streams.video[0].average_rate
            stream = output.add_stream_from_template(source.streams.video[0])
            packets = [(bytes(p), p.is_keyframe) for p in source.demux(video=0) if p.size]
            due_time = time.monotonic()
            for index, (content, is_keyframe) in enumerate(itertools.cycle(packets)):
                packet = av.Packet(content)
                packet.stream, packet.time_base = stream, 1 / Fraction(rate)
                packet.pts = packet.dts = index
                packet.is_keyframe = is_keyframe
                output.mux(packet)
                is_publishing.set()
                self.sent_seconds += 1 / rate
                due_time = max(due_time + 1 / rate / self._speed, time.monotonic() - 0.1)
                if is_stopping.wait(max(0, due_time - time.monotonic())):
                    return


class HttpCamera(ThreadingHTTPServer):
    """Serves the JPEG `frame` at /snapshot.jpg, and ten times a second at /stream."""

    def __init__(self, frame, password=""):
        super().__init__(("127.0.0.1", 0), _CameraHandler)
        self.frame = frame
        self.password = password
        self.is_online = True
        credentials = f"{USERNAME}:{quote(password, safe='')}@" if password else ""
        self.url = f"http://{credentials}127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,)).start()
        return self

    def __exit__(self, *_):
        self.is_online = False
        self.shutdown()
        self.server_close()


class _CameraHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        camera = self.server
        token = base64.b64encode(f"{USERNAME}:{camera.password}".encode()).decode()
        if not camera.is_online:
            self.send_error(503)
        elif camera.password and self.headers["Authorization"] != f"Basic {token}":
            self._send_headers(401, {"WWW-Authenticate": 'Basic realm="camera"'})
        elif self.path == "/stream":
            self._send_headers(200, {"Content-Type": "multipart/x-mixed-replace; boundary=frame"})
            with suppress(ConnectionError):
                while camera.is_online:
                    frame = camera.frame
                    header = "--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {}\r\n\r\n"
                    self.wfile.write(header.format(len(frame)).encode() + frame + b"\r\n")
                    time.sleep(0.1)
        else:
            frame = camera.frame
            self._send_headers(200, {"Content-Type": "image/jpeg", "Content-Length": len(frame)})
            self.wfile.write(frame)

    def _send_headers(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
