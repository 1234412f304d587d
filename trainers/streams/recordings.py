"""The events in a video or a long recording, which is read in flat memory."""

from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from opl.protocol.errors import InvalidInputError
from opl.trainers.data.paths import SAMPLE_FORMATS, VIDEO_SUFFIXES
from opl.trainers.inference import Classifier
from opl.trainers.streams.analyzer import StreamAnalyzer, StreamEvent, StreamOptions
from opl.trainers.streams.inputs import (
    DEFAULT_FRAME_RATE,
    RateLimiter,
    StreamInput,
    TimestampClock,
    get_window_seconds,
    iter_sound_windows,
)

MAX_CLIP_SECONDS = 30.0  # a longer recording is expected to hold several sounds

# libsndfile cannot read M4A, and stops early in an MP3 file whose bit rate varies.
_FFMPEG_SUFFIXES = (".m4a", ".mp3")


def is_recording(path: Path, min_seconds: float = MAX_CLIP_SECONDS) -> bool:
    """Return whether `path` is a video, or a sound file whose header gives over `min_seconds`."""
    suffix = path.suffix.lower()
    if SAMPLE_FORMATS.get(suffix) != "audio" or not path.is_file():
        return suffix in VIDEO_SUFFIXES and path.is_file()
    return not min_seconds or _read_duration_seconds(path) > min_seconds


def _read_duration_seconds(path: Path) -> float:
    """Return 0 for a file that cannot be read, whose reader then names the cause."""
    import soundfile

    if _needs_ffmpeg(path):
        from opl.trainers.streams.decoding import open_media_file

        with suppress(InvalidInputError), open_media_file(path) as container:
            return (container.duration or 0) / 1e6
    with suppress(soundfile.LibsndfileError), path.open("rb") as file:
        return float(soundfile.info(file).duration)
    return 0.0


def _needs_ffmpeg(path: Path) -> bool:
    suffix = path.suffix.lower()
    return suffix in (*VIDEO_SUFFIXES, *_FFMPEG_SUFFIXES) and find_spec("av") is not None


def find_events(
    path: Path, classifier: Classifier, options: StreamOptions
) -> Iterator[StreamEvent]:
    """Yield each event once it has ended. Its times are in seconds from the start of the file."""
    analyzer = StreamAnalyzer(options)
    analyzer.set_classifier(classifier)
    for stream_input in read_recording(path, classifier):
        event = analyzer.event
        analyzer.analyze_input(stream_input)
        if event and event is not analyzer.event:
            yield event
    if analyzer.event:
        yield analyzer.event


def read_recording(path: Path, classifier: Classifier) -> Iterator[StreamInput]:
    """Yield the frames or the windows of sound in `path`, whichever `classifier` takes."""
    kind = classifier.recipe.kind
    is_video = path.suffix.lower() in VIDEO_SUFFIXES
    if kind != "audio" and not (kind == "image" and is_video):
        file_kind = "a video" if is_video else "audio"
        raise InvalidInputError(f"the model takes data of kind {kind}, got {file_kind}")
    window_seconds = get_window_seconds(classifier.recipe)
    if _needs_ffmpeg(path):
        from opl.trainers.streams.decoding import iter_video_inputs, open_media_file, open_waveform

        with open_media_file(path) as container:
            if kind == "image":
                limiter = RateLimiter(lambda: 1 / DEFAULT_FRAME_RATE)
                yield from iter_video_inputs(container, TimestampClock().advance_to, limiter)
            else:
                sample_rate, blocks = open_waveform(container)
                yield from iter_sound_windows(blocks, sample_rate, lambda: window_seconds)
    elif is_video or path.suffix.lower() == ".m4a":
        raise InvalidInputError(
            f"{path.suffix} files need the extra opl[media]: run `sudo deploy/install.sh --media`,"
            " or `pip install '.[media]'` in opl's checkout"
        )
    else:
        from opl.trainers.data.audio_decoding import open_long_audio

        with open_long_audio(path) as (sample_rate, blocks):
            yield from iter_sound_windows(blocks, sample_rate, lambda: window_seconds)
