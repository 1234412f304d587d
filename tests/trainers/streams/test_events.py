"""From generated frames, sounds and readings to events."""

import io
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from opl.protocol.errors import InvalidInputError
from opl.trainers.camera.samples import CameraSource
from opl.trainers.core.model import Head, Model, OutOfDistributionBounds, Recipe
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.sound import convert_waveform
from opl.trainers.engines.ort import OrtEngine
from opl.trainers.inference import Classifier
from opl.trainers.models.builder import TrunkBuilder
from opl.trainers.streams.agreement import AgreementTracker, Vote
from opl.trainers.streams.analyzer import CAMERA_RULE, SOUND_RULE, StreamAnalyzer, StreamOptions
from opl.trainers.streams.inputs import FileInput, PictureInput, ReadingsInput, SoundInput
from opl.trainers.streams.motion import MotionDetector
from opl.trainers.streams.readings import ReadingsAssembler, ReadingsLayout
from opl.trainers.streams.recordings import find_events, is_recording
from opl.trainers.streams.sound_gate import SoundGate
from tests.trainers.camera.scenes import COLOURS, Scene, build_colour_trunk

OPTIONS = StreamOptions(background_labels=("empty", "normal"))
RATE_HZ = 8000
TONES_HZ = {"low": 400, "high": 2500}


class ArrayPicture(PictureInput):
    size_bytes = 0

    def __init__(self, time, pixels):
        super().__init__(time, pixels.shape[:2])
        self._image = Image.fromarray(pixels)

    def render_pixels(self, width, *, is_grey=False):
        return np.asarray(self._image.convert("L" if is_grey else "RGB"))


def create_classifier(recipe, samples_by_label, has_bounds=False):
    """Return a classifier by the nearest sample, whose features are the input's values."""
    builder = TrunkBuilder(recipe, seed=0)
    builder.add_flatten(builder.add_input_scaling())
    trunk = builder.build_trunk("values", int(np.prod(recipe.shape)))
    engine = OrtEngine(1)
    centres = engine.create_extractor(trunk)(np.stack(list(samples_by_label.values())))
    ones = np.ones((len(centres), 2), np.float32)
    bounds = OutOfDistributionBounds(centres, ones * (0, 9), ones / 5) if has_bounds else None
    head = Head(tuple(samples_by_label), centres, -(centres**2).sum(axis=1) / 2, bounds)
    return Classifier(engine, Model(trunk, head), CameraSource(DataOptions(view="frame")))


def collect_events(classifier, inputs, options=OPTIONS):
    """Return each event's label, start and end, and the number of inputs that were classified."""
    analyzer = StreamAnalyzer(options)
    analyzer.set_classifier(classifier)
    periods, classified_count = {}, 0
    for stream_input in inputs:
        classified_count += analyzer.analyze_input(stream_input) is not None
        if analyzer.event:
            periods[id(analyzer.event.period)] = analyzer.event.period
    return [(p.label, round(p.start), round(p.end)) for p in periods.values()], classified_count


def track_votes(rule, probabilities):
    tracker, periods = AgreementTracker(rule), []
    for index, vote_probabilities in enumerate(probabilities):
        time = index * rule.interval_seconds
        tracker.add_vote(Vote(time, time, time, vote_probabilities))
        if tracker.period and not (periods and periods[-1] is tracker.period):
            periods.append(tracker.period)
    return periods


def test_brief_errors_neither_start_nor_split_an_event():
    fox, cat, nothing = {"fox": 0.95}, {"cat": 1.0}, {}
    votes = [
        nothing,
        cat,
        *[nothing] * 5,
        *[fox] * 8,
        cat,
        cat,
        nothing,
        *[fox] * 8,
        *[nothing] * 30,
    ]
    (period,) = track_votes(CAMERA_RULE, votes)
    assert (period.label, period.start, period.end) == ("fox", pytest.approx(1.4), pytest.approx(5))
    assert period.score == pytest.approx(0.95)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.sampled_from([CAMERA_RULE, SOUND_RULE]),
    st.lists(st.tuples(st.sampled_from("abc"), st.floats(0, 1), st.integers(1, 8)), max_size=12),
)
def test_periods_are_ordered_and_do_not_overlap(rule, runs):
    votes = [{label: score} for label, score, count in runs for _ in range(count)]
    periods = track_votes(rule, votes)
    times = [time for period in periods for time in (period.start, period.end)]
    assert times == sorted(times)
    assert all(0.5 < period.score <= 1 for period in periods)


def render_grey_frame(rng, *positions, gain=1.0):
    pixels = np.tile(np.linspace(70, 130, 256), (144, 1))
    for x in positions:
        pixels[50:90, x : x + 14] = 220
    return (gain * pixels + rng.normal(0, 3, pixels.shape)).clip(0, 255).astype(np.uint8)


def test_motion_has_a_box_for_each_object_and_none_for_noise_or_light():
    rng, detector = np.random.default_rng(0), MotionDetector()
    left_detector = MotionDetector(region=(0, 0, 0.5, 1))
    for index, gain in enumerate([1] * 10 + [0.7] * 5 + list(np.linspace(0.7, 1, 20))):
        pixels = render_grey_frame(rng, gain=gain)
        assert detector.find_motion(pixels, index / 5) == []
        assert left_detector.find_motion(pixels, index / 5) == []
    pixels = render_grey_frame(rng, 40, 200)
    boxes = np.array(sorted(detector.find_motion(pixels, 7))) * (256, 144, 256, 144)
    assert boxes == pytest.approx(np.array([[40, 50, 54, 90], [200, 50, 214, 90]]), abs=1)
    assert len(left_detector.find_motion(pixels, 7)) == 1


def test_scene_state_lasts_while_the_scene_is_still_and_costs_few_predictions():
    closed = np.full((32, 32, 3), 60, np.uint8)
    opened = closed.copy()
    opened[4:28, 8:20] = 200
    recipe = Recipe(kind="image", shape=(32, 32, 3), mean=(128.0,), std=(64.0,), framing="whole")
    classifier = create_classifier(recipe, {"empty": closed, "open": opened})
    frames = [ArrayPicture(i / 5, opened if 50 <= i < 400 else closed) for i in range(500)]
    events, classified_count = collect_events(classifier, frames)
    assert events == [("open", 10, 80)]
    assert classified_count < 40


def test_node_without_samples_has_no_event_for_its_empty_scene():
    """Its model, which a peer taught, has no label for that."""
    trunk, engine, scene = build_colour_trunk(), OrtEngine(1), Scene(0)
    crops = np.stack([np.full((32, 32, 3), colour, np.uint8) for colour in COLOURS.values()])
    centres = engine.create_extractor(trunk)(crops)
    head = Head(tuple(COLOURS), 100 * centres, -50 * (centres**2).sum(axis=1))
    objects = [[(COLOURS["blue"], (18 * (i - 19), 70))] * (20 <= i < 30) for i in range(60)]
    frames = [
        ArrayPicture(index / 5, np.asarray(Image.open(io.BytesIO(scene.render_frame(*items)))))
        for index, items in enumerate(objects)
    ]
    assert collect_events(Classifier(engine, Model(trunk, head)), frames)[0] == [("blue", 4, 6)]


def test_model_of_one_label_reports_lasting_anomalies_whatever_the_label_is():
    normal = np.array([1, 2], np.float32)
    classifier = create_classifier(Recipe(kind="rows", shape=(2,)), {"pump": normal}, True)
    offsets = [0.1] * 5 + [9] + [0.1] * 5 + [9] * 4 + [0.1] * 5
    rows = [ReadingsInput(60.0 * index, normal + offset) for index, offset in enumerate(offsets)]
    assert collect_events(classifier, rows)[0] == [("unknown", 660, 840)]
    assert collect_events(classifier, rows, StreamOptions(("unknown",)))[0] == []


def test_single_file_gives_an_event():
    samples = {"empty": np.zeros(2, np.float32), "fox": np.full(2, 5, np.float32)}
    classifier = create_classifier(Recipe(kind="rows", shape=(2,)), samples)
    files = [
        FileInput(time, *ReadingsInput(0, samples[label]).encode_sample())
        for time, label in ((0, "empty"), (5, "fox"))
    ]
    assert collect_events(classifier, files)[0] == [("fox", 5, 5)]


def render_tone(label, seconds):
    return 0.3 * np.sin(np.arange(seconds * RATE_HZ) * 2 * np.pi * TONES_HZ[label] / RATE_HZ)


def test_steady_noise_closes_the_sound_gate_and_a_quiet_whistle_opens_it():
    rng, gate = np.random.default_rng(0), SoundGate()

    def find_sound(time, added_waveform=0):
        rumble = np.convolve(rng.normal(0, 0.3, RATE_HZ), np.hanning(15) / 7, "same")
        waveform = rumble + rng.normal(0, 0.002, RATE_HZ) + added_waveform
        return gate.find_sound(SoundInput(time, waveform, RATE_HZ), holds_floor=False)

    spans = [find_sound(time) for time in range(1, 100)]
    assert spans[0] and not any(spans[35:])
    whistle = render_tone("high", 1) / 10 * (np.arange(RATE_HZ) >= RATE_HZ / 2)
    assert find_sound(100, whistle) == pytest.approx((99.5, 100), abs=0.06)


def test_long_recording_gives_timed_events_in_flat_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("opl.trainers.data.audio_decoding._MAX_REPAIRED_BYTES", 0)
    recipe = Recipe(kind="audio", shape=(200, 8), sample_rate=RATE_HZ)
    samples = {
        label: convert_waveform([render_tone(label, 3).astype(np.float32)], RATE_HZ, recipe)
        for label in TONES_HZ
    }
    classifier = create_classifier(recipe, samples)
    waveform = np.random.default_rng(0).normal(0, 1e-4, 900 * RATE_HZ)
    for label, start, seconds in (("low", 10, 4), ("high", 400, 50), ("low", 896, 4)):
        waveform[start * RATE_HZ :][: seconds * RATE_HZ] += render_tone(label, seconds)
    path, clip_path = tmp_path / "night.wav", tmp_path / "clip.wav"
    soundfile.write(path, waveform, RATE_HZ)
    soundfile.write(clip_path, waveform[: 30 * RATE_HZ], RATE_HZ)
    assert is_recording(path) and not is_recording(clip_path)
    assert len(list(find_events(clip_path, classifier, OPTIONS))) == 1  # also does the imports

    tracemalloc.start()
    try:
        periods = [event.period for event in find_events(path, classifier, OPTIONS)]
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()
    assert [(period.label, round(period.start), round(period.end)) for period in periods] == [
        ("low", 10, 14),
        ("high", 400, 450),
        ("low", 896, 900),
    ]


def assemble_messages(layout, payloads, interval_seconds=1.0):
    assembler = ReadingsAssembler(layout)
    return [
        values.tolist()
        for index, payload in enumerate(payloads)
        for values in assembler.add_message("value", payload, index * interval_seconds)
    ]


@pytest.mark.parametrize(
    "payloads",
    [
        [b'{"accel": {"Y": %d, "X": %d}, "time": 7}' % (n + 10, n) for n in range(6)],
        [b"%d, %d\r\n" % (n, n + 10) for n in range(6)],
        [b"[[0, 10], [1, 11], [2, 12]]", b"[[3, 13], [4, 14], [5, 15]]"],
        [b'{"accel.x": [0, 1, 2, 3, 4, 5], "accel.y": [10, 11, 12, 13, 14, 15]}'],
        [b'{"accel": {"x": [0, 1, 2, 3, 4, 5], "y": [10, 11, 12, 13, 14, 15]}, "tags": ["a"]}'],
    ],
)
def test_readings_in_any_form_give_the_same_windows(payloads):
    layout = ReadingsLayout(("accel.x", "accel.y"), step_count=4, is_series=True)
    expected_windows = [[[n, n + 10] for n in range(start, start + 4)] for start in (0, 2)]
    assert assemble_messages(layout, payloads) == expected_windows


def test_without_a_model_the_rate_decides_between_rows_and_windows():
    payloads = [b'{"b": 2, "timestamp": 9, "a": 1}'] * 40
    layout = ReadingsLayout(step_count=8)
    assert assemble_messages(layout, payloads, 1)[-1] == [1, 2]
    assert assemble_messages(layout, payloads, 0.1)[-1] == [[1, 2]] * 8
    with pytest.raises(InvalidInputError, match="needs c, and the messages have b, timestamp, a"):
        assemble_messages(replace(layout, columns=("c",)), payloads)


def test_whole_window_in_a_rare_message_is_a_series():
    windows = assemble_messages(ReadingsLayout(step_count=4), [b'{"x": [1, 2, 3, 4, 5]}'] * 2, 600)
    assert windows[0] == [[1], [2], [3], [4]]


@pytest.mark.parametrize(
    ("payload", "expected_message"),
    [
        (b"[7, 8, 9]", "needs x, and the messages have column 1, column 2, column 3"),
        (b'{"x": [7, 8, 9], "temp": [20]}', "'temp' has 1 values and another has 3"),
    ],
)
def test_malformed_message_is_reported_and_leaves_no_state(payload, expected_message):
    assembler = ReadingsAssembler(ReadingsLayout(("x",), is_series=False))
    assert list(assembler.add_message("value", b'{"x": 1}', 0)) == [1]
    with pytest.raises(InvalidInputError, match=expected_message):
        list(assembler.add_message("value", payload, 1))
    assert list(assembler.add_message("value", b'{"x": 2}', 2)) == [2]


def test_malformed_first_message_does_not_fix_the_columns():
    assembler = ReadingsAssembler(ReadingsLayout(step_count=2, is_series=True))
    assert not list(assembler.add_message("value", b"[7, 8, 9]", 0))
    with pytest.raises(InvalidInputError):
        list(assembler.add_message("value", b'{"x": [1, 2]}', 1))
    (window,) = assembler.add_message("value", b'{"x": [3, 4]}', 2)
    assert window.tolist() == [[3], [4]]


@settings(max_examples=80, derandomize=True, deadline=None)
@given(st.lists(st.text('{}[]":,a1e-. \n', max_size=16).map(str.encode) | st.binary(), max_size=4))
def test_any_message_gives_values_or_an_error(payloads):
    try:
        rows = assemble_messages(ReadingsLayout(is_series=False), payloads)
    except InvalidInputError:
        return
    assert len({len(row) for row in rows}) <= 1
