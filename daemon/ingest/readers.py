"""Opens each kind of source, and passes on its inputs until it fails."""

import asyncio
import errno
import os
import queue
import socket
import ssl
import stat
import subprocess
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.source_list import read_private_url
from opl.daemon.config.sources import SourceSettings
from opl.protocol.errors import InvalidInputError, OplError, UnavailableError
from opl.protocol.schema import SourceKind
from opl.trainers.core.model import Array
from opl.trainers.data.formats import read_sample_file
from opl.trainers.data.paths import SAMPLE_FORMATS, format_path, is_ignored_name
from opl.trainers.streams.inputs import (
    DEFAULT_FRAME_RATE,
    FileInput,
    RateLimiter,
    ReadingsInput,
    StreamInput,
    TimestampClock,
    get_window_seconds,
    iter_sound_windows,
)
from opl.trainers.streams.readings import ReadingsAssembler, ReadingsLayout

if TYPE_CHECKING:
    from av.container import InputContainer

_DEFAULT_SNAPSHOT_SECONDS = 1.0
_MAX_FRAME_WIDTH_PIXELS = 1280
_TIMEOUT_SECONDS = 10.0  # for connecting, and for each read
_MAX_LAG_SECONDS = 2.0
_MIN_WAIT_SECONDS = 0.005  # a read that sleeps for so long has found no backlog
_MAX_WAITING_FILES = 64
_FILE_SETTLE_SECONDS = 0.3  # without a write, after which a file is taken to be complete
_DIRECTORY_CHECK_SECONDS = 2.0
_PI_CAMERA_PROGRAM = "rpicam-vid"
_ALSA_CONFIG_PATH = "/usr/share/alsa/alsa.conf"


class SourceReader:
    """`kind`, `window_seconds` and `layout` may be changed from another thread at any time."""

    def __init__(
        self,
        name: str,
        source: SourceSettings,
        directory: NodeDirectory,
        on_input: Callable[[StreamInput], None],
        get_interval_seconds: Callable[[], float],
    ) -> None:
        self.kind: SourceKind = "image"
        self.window_seconds = get_window_seconds(None)
        self.layout = ReadingsLayout()
        self.is_reading = False
        self.is_connected = False
        self.error_message = ""  # which never holds a password
        self.activity_time = time.monotonic()
        self._name = name
        self._source = source
        self._directory = directory
        self._on_input = on_input
        self._get_interval_seconds = get_interval_seconds
        self._limiter = RateLimiter(get_interval_seconds)
        self._input_time = 0.0  # on the stream's clock, which also runs between connections
        self._input_arrival_time = time.monotonic()

    def read_until_failure(self) -> None:
        self.is_reading, self.activity_time = True, time.monotonic()
        try:
            url = read_private_url(self._directory, self._name, self._source)
            if self._source.driver == "mqtt":
                asyncio.run(self._read_topic(url))
            elif self._source.driver == "path" and stat.S_ISDIR(Path(url).stat().st_mode):
                self._read_directory(Path(url))
            else:
                self._read_media(url)
        except OplError as error:
            self.error_message = str(error)
        except OSError as error:
            self.error_message = self._describe_failure(error.errno, error.strerror or "timed out")
        finally:
            self.is_reading = self.is_connected = False

    def _describe_failure(self, error_number: int | None, cause: str) -> str:
        """`cause` is the error's text without its file name, which is a URL with a password."""
        driver = self._source.driver
        is_denied = error_number in (errno.EPERM, errno.EACCES)
        if is_denied and self._directory.service_name and driver in ("v4l2", "alsa"):
            cause += f"; run `{self._directory.installer_command} --allow {driver}`"
        elif "401" in cause or "403" in cause:
            cause += "; check the user and the password"
        elif error_number == errno.EIO and self._source.url.startswith(("https:", "rtsps:")):
            cause += "; if its certificate is its own, add the source with --certificate"
        elif cause == "Immediate exit requested":
            cause = f"no data for {_TIMEOUT_SECONDS:g} s"
        return f"cannot read {self._source.url}: {cause}"

    def _get_stream_time(self) -> float:
        return self._input_time + time.monotonic() - self._input_arrival_time

    def _pass_input(self, stream_input: StreamInput) -> None:
        self._input_time, self._input_arrival_time = stream_input.time, time.monotonic()
        self.is_connected, self.error_message = True, ""
        self._on_input(stream_input)

    # Cameras, microphones and files.

    def _read_media(self, url: str) -> None:
        if self.kind == "series":
            cause = "sensor readings must come from mqtt://HOST/TOPIC or from a directory"
            raise InvalidInputError(self._describe_failure(None, cause))
        if find_spec("av") is None:
            raise UnavailableError(
                f"it needs the extra opl[media]: run `{self._directory.installer_command} --media`,"
                " or `pip install '.[media]'` in opl's checkout"
            )
        import av

        driver = self._source.driver
        try:
            while True:
                start_time, kind = time.monotonic(), self.kind
                with self._open_container(url) as container:
                    is_snapshot = container.format.name.endswith(("_pipe", "image2"))
                    input_count = self._read_container(container, kind)
                if kind != self.kind:
                    continue
                if driver == "http" and is_snapshot and input_count:
                    default_seconds = 0 if self._source.rate else _DEFAULT_SNAPSHOT_SECONDS
                    interval_seconds = max(self._get_interval_seconds(), default_seconds)
                    time.sleep(max(0, start_time + interval_seconds - time.monotonic()))
                elif driver != "path" or not (input_count or self.is_connected):
                    raise UnavailableError(f"the stream of {self._source.url} has ended")
                else:  # a file is replayed in a loop, which must not spin if it has no duration
                    time.sleep(max(0, start_time + 1 / DEFAULT_FRAME_RATE - time.monotonic()))
        except av.FFmpegError as error:
            message = self._describe_failure(error.errno, error.strerror or "unknown error")
            raise UnavailableError(message) from None
        except (InvalidInputError, ValueError) as error:
            cause = str(error) if isinstance(error, OplError) else "its format has changed"
            raise UnavailableError(self._describe_failure(None, cause)) from None

    @contextmanager
    def _open_container(self, url: str) -> Iterator["InputContainer"]:
        import av

        from opl.trainers.streams.decoding import FILE_FORMATS

        options = {"analyzeduration": "1000000", "fpsprobesize": "0"}
        format_name = None
        match self._source.driver:
            case "picamera":
                with (
                    self._run_pi_camera(url) as stream,
                    av.open(stream, "r", "mjpeg", {"probesize": "32"}) as container,
                ):
                    yield container
                return
            case "v4l2":
                format_name, options = "v4l2", {}
            case "alsa":
                # The library in PyAV's wheel was built with another prefix.
                os.environ.setdefault("ALSA_CONFIG_PATH", _ALSA_CONFIG_PATH)
                device = url.removeprefix("alsa:")
                url = f"plug{device}" if device.startswith("hw:") else device  # converts formats
                format_name, options = "alsa", {}
            case "path":
                if not Path(url).is_file():
                    raise InvalidInputError("it is not a regular file or a directory")
                options = {"format_whitelist": FILE_FORMATS}
            case _:
                authority_path = self._source.certificate or ssl.get_default_verify_paths().cafile
                options |= {"tls_verify": "1", "ca_file": str(authority_path or "")}
                options["rtsp_transport"] = "tcp"  # over Wi-Fi, UDP loses parts of key frames
                options["allowed_media_types"] = "audio" if self.kind == "audio" else "video"
        with av.open(url, "r", format_name, options, timeout=_TIMEOUT_SECONDS) as container:
            yield container

    @contextmanager
    def _run_pi_camera(self, url: str) -> Iterator[Any]:
        """Yield the camera's MJPEG stream. libcamera has no interface that FFmpeg can use."""
        frame_rate = max(self._source.rate or DEFAULT_FRAME_RATE, 1)
        command = [
            *(_PI_CAMERA_PROGRAM, "--camera", url.partition(":")[2] or "0", "--nopreview"),
            *("--timeout", "0", "--width", "1280", "--height", "720", "--codec", "mjpeg"),
            *("--framerate", f"{frame_rate:g}", "--verbose", "0", "--flush", "--output", "-"),
        ]
        reading_socket, writing_socket = socket.socketpair()  # unlike a pipe, it has a timeout
        reading_socket.settimeout(_TIMEOUT_SECONDS)
        with reading_socket, writing_socket, TemporaryFile() as log_file:
            try:
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=writing_socket.fileno(),
                    stderr=log_file,
                )
            except FileNotFoundError:
                raise UnavailableError(
                    f"the Pi camera needs {_PI_CAMERA_PROGRAM}: `sudo apt install rpicam-apps-lite`"
                ) from None
            writing_socket.close()
            try:
                with reading_socket.makefile("rb", buffering=0) as stream:
                    yield stream
            finally:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.5)
                process.kill()
                if process.wait() > 0:
                    log_file.seek(max(0, log_file.seek(0, os.SEEK_END) - 1000))
                    lines = log_file.read().decode(errors="replace").strip().splitlines() or [""]
                    raise UnavailableError(f"{_PI_CAMERA_PROGRAM} failed: {lines[-1]:.200}")

    def _read_container(self, container: "InputContainer", kind: SourceKind) -> int:
        """Pass on inputs until the end or a change of `kind`, and return how many there were."""
        from opl.trainers.streams.decoding import iter_video_inputs, open_waveform

        is_file = self._source.driver == "path"
        # These formats have no timestamps, and FFmpeg invents some.
        has_timestamps = is_file or container.format.name not in ("mjpeg", "mpjpeg", "jpeg_pipe")
        pacer = _StreamPacer(self._get_stream_time(), is_file)
        inputs: Iterator[StreamInput]
        if kind == "audio":
            sample_rate, blocks = open_waveform(container)
            windows = iter_sound_windows(
                self._pace_blocks(blocks, sample_rate, pacer),
                sample_rate,
                lambda: self.window_seconds,
                pacer.clock.time,
            )
            inputs = (window for window in windows if self._limiter.admit_time(window.time))
        else:

            def get_time(timestamp: float | None) -> float:
                self.activity_time = time.monotonic()
                return pacer.advance_to(timestamp if has_timestamps else self.activity_time)

            inputs = iter_video_inputs(
                container, get_time, self._limiter, _MAX_FRAME_WIDTH_PIXELS, pacer.is_behind
            )
        input_count = 0
        for stream_input in inputs:
            self._pass_input(stream_input)
            input_count += 1
            if self.kind != kind:
                break
        return input_count

    def _pace_blocks(
        self, blocks: Iterator[Array], sample_rate: int, pacer: "_StreamPacer"
    ) -> Iterator[Array]:
        value_count = 0
        pacer.advance_to(0)
        for block in blocks:
            self.activity_time = time.monotonic()
            value_count += len(block)
            pacer.advance_to(value_count / sample_rate)
            yield block

    # Sensor readings.

    async def _read_topic(self, url: str) -> None:
        from opl.daemon.network.mqtt import MqttBroker, connect_broker

        scheme, _, authority, topic = url.split("/", 3)
        topic = unquote(topic)
        broker = MqttBroker.from_url(f"{scheme}//{authority}", "", self._source.certificate)
        fixed_level_count = len(topic.replace("#", "+").partition("+")[0].split("/")) - 1
        assembler = ReadingsAssembler(self.layout)
        async with connect_broker(broker) as client:
            try:
                await client.subscribe_topic(topic)
            except ValueError:
                raise InvalidInputError(f"{topic!r} is not a valid MQTT topic filter") from None
            self.is_connected, self.error_message = True, ""
            async for message in client.messages:
                if assembler.layout != self.layout:
                    assembler = ReadingsAssembler(self.layout)
                if message.retain:  # it may be days old
                    continue
                levels = message.topic.value.split("/")[fixed_level_count:]
                name = ".".join(level for level in levels if level != "state") or "value"
                now = self._get_stream_time()
                try:
                    for values in assembler.add_message(name, message.payload, now):
                        if self._limiter.admit_time(now):
                            self._pass_input(ReadingsInput(now, values))
                except InvalidInputError as error:
                    self.error_message = str(error)

    # A directory that another program fills.

    def _read_directory(self, root: Path) -> None:
        from watchdog import events
        from watchdog.observers import Observer

        changed_paths: queue.Queue[str] = queue.Queue(16 * _MAX_WAITING_FILES)

        class Handler(events.FileSystemEventHandler):
            def on_any_event(self, event: events.FileSystemEvent) -> None:
                path = os.fsdecode(event.dest_path or event.src_path)
                names = os.path.relpath(path, root).split("/")
                is_sample = Path(path).suffix.lower() in SAMPLE_FORMATS
                if is_sample and not any(map(is_ignored_name, names)):
                    with suppress(queue.Full):
                        changed_paths.put_nowait(path)

        os.scandir(root).close()  # watchdog would ignore a lack of permission
        root_stat = root.stat()
        observer = Observer()
        event_types = [events.FileCreatedEvent, events.FileModifiedEvent, events.FileMovedEvent]
        observer.schedule(
            Handler(),
            str(root),
            recursive=True,
            event_filter=[*event_types, events.DirCreatedEvent, events.DirDeletedEvent],
        )
        observer.start()
        self.is_connected, self.error_message = True, ""
        change_times: dict[str, float] = {}
        complete_paths: deque[str] = deque(maxlen=_MAX_WAITING_FILES)
        try:
            while observer.is_alive() and os.path.samestat(root_stat, root.stat()):
                timeout_seconds = _FILE_SETTLE_SECONDS if change_times else _DIRECTORY_CHECK_SECONDS
                with suppress(queue.Empty):
                    path = changed_paths.get(block=not complete_paths, timeout=timeout_seconds)
                    change_times[path] = time.monotonic()
                    for _ in range(changed_paths.qsize()):
                        change_times[changed_paths.get_nowait()] = time.monotonic()
                for path, change_time in list(change_times.items()):
                    if time.monotonic() - change_time >= _FILE_SETTLE_SECONDS:
                        del change_times[path]
                        complete_paths.append(path)
                if complete_paths:
                    self._read_file(Path(complete_paths.popleft()))
                if not all(emitter.is_alive() for emitter in observer.emitters):
                    break
            raise UnavailableError(f"the directory {format_path(root)} was replaced")
        finally:
            observer.stop()

    def _read_file(self, path: Path) -> None:
        try:
            if path.is_symlink():  # it could lead to a file that its writer may not read
                return
            content = read_sample_file(path)
        except (OplError, OSError) as error:
            if os.path.lexists(path):  # and was not renamed or removed meanwhile
                cause = error.strerror if isinstance(error, OSError) else error
                self.error_message = f"cannot read {format_path(path)}: {cause}"
            return
        suffix = path.suffix.lower().removeprefix(".")
        self._pass_input(FileInput(self._get_stream_time(), content, suffix))
        time.sleep(self._get_interval_seconds())


class _StreamPacer:
    """Relates a stream's clock to real time: it delays a file, and detects a backlog."""

    def __init__(self, start_time: float, is_file: bool) -> None:
        self.clock = TimestampClock(start_time)
        self._is_file = is_file
        self._offset_seconds = time.monotonic() - start_time  # at which there is no lag

    def advance_to(self, timestamp: float | None) -> float:
        stream_time = self.clock.advance_to(timestamp)
        lag_seconds = time.monotonic() - stream_time - self._offset_seconds
        if lag_seconds < 0 and self._is_file:
            time.sleep(-lag_seconds)
        elif lag_seconds < 0:
            self._offset_seconds += lag_seconds
        return stream_time

    def is_behind(self, read_seconds: float) -> bool:
        """Return whether packets have piled up, given how long the latest took to arrive."""
        lag_seconds = time.monotonic() - self.clock.time - self._offset_seconds
        if read_seconds > _MIN_WAIT_SECONDS and not self._is_file:
            self._offset_seconds += lag_seconds  # any lag is the sender's
            return False
        return lag_seconds > _MAX_LAG_SECONDS
