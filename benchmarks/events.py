"""Measures motion boxes, and events beside Frigate's rule of three equal results in a row.

    python -m benchmarks.events DATA_DIRECTORY CACHE_DIRECTORY boxes|camera|sounds

Each task has a part on which the constants were tuned, and a held-out part. The cache holds the
predictions, which both rules receive.
"""

import csv
import pickle
import random
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import numpy as np
import soundfile

from benchmarks import harness
from benchmarks.cameras import extract_archive
from opl.daemon.config.sources import EventSettings
from opl.daemon.scanning import scanned
from opl.protocol.schema import DataSchema
from opl.trainers import standalone
from opl.trainers.camera.samples import CameraSource
from opl.trainers.core.evaluation import EvaluationMetrics, simulate_label_metrics
from opl.trainers.core.model import Array, Head, Model, Trunk
from opl.trainers.core.summary import Summary, solve_head
from opl.trainers.data.inventory import DataOptions
from opl.trainers.engines.interface import FeatureExtractor
from opl.trainers.engines.ort import OrtEngine
from opl.trainers.inference import Classifier
from opl.trainers.models.options import RecipeOptions
from opl.trainers.models.source import load_model
from opl.trainers.streams import analyzer as analyzer_module
from opl.trainers.streams.agreement import AgreementRule, AgreementTracker, Vote
from opl.trainers.streams.analyzer import StreamAnalyzer, StreamOptions
from opl.trainers.streams.decoding import iter_video_inputs, open_media_file
from opl.trainers.streams.inputs import (
    DEFAULT_FRAME_RATE,
    PictureInput,
    RateLimiter,
    StreamInput,
    get_window_seconds,
    iter_sound_windows,
)
from opl.trainers.streams.motion import MOTION_WIDTH_PIXELS, MotionDetector

PARTS = ("tuning", "held out")
BACKGROUND_LABEL = "background"
FRIGATE_MIN_SCORE = 0.8
FRIGATE_RUN_LENGTH = 3

PETS_FRAME_RATE = 7  # of the recording, whatever the file states
PETS_SIZE = (768, 576)
MIN_MOVEMENT_PIXELS = 2  # between frames, for a person to count as moving
TRAINING_FRAME_COUNT = 300
# Left, top, right and bottom, in pixels. A zone is occupied if the centre of a person is in it.
ZONES = [
    (left, top, left + 150, top + 130) for top in (130, 200, 270) for left in range(110, 611, 100)
]
MIN_ZONE_SECONDS = 1.0  # a shorter visit may give an event or none, and a shorter absence is none
CAMERA_SAMPLE_COUNTS = (20, 150)

SOUND_RATE_HZ = 16_000
SOUND_LABEL_COUNT = 10
SOUND_SAMPLE_COUNTS = (2, 24)  # of each label
HISS_LEVEL = 1e-3  # the clips are padded with zeros, which no microphone gives


class TruePeriod(NamedTuple):
    label: str
    start: float
    end: float
    is_required: bool = True


class Step(NamedTuple):
    """One input. `label` is None for background, and `vote` is None if it was not classified."""

    time: float
    vote: Vote | None
    label: str | None
    score: float


class Recording(NamedTuple):
    steps: list[Step]
    truth: list[TruePeriod]
    tolerance_seconds: float  # by which an event may be recognised after its period


@dataclass
class Outcome:
    period_count: int = 0
    wrong_count: int = 0
    repeated_count: int = 0
    missed_count: int = 0


# Motion boxes.


def read_people(data_directory: Path) -> dict[int, Array]:
    """Return the left, top, right and bottom of each person, by frame."""
    boxes = defaultdict(list)
    with (data_directory / "pets09_s2l1.csv").open() as table:
        for row in csv.DictReader(table):
            x, y, width, height = (float(row[key]) for key in ("x", "y", "width", "height"))
            boxes[int(row["frame"])].append((x, y, x + width, y + height))
    return {index: np.array(frame_boxes) for index, frame_boxes in boxes.items()}


def iter_pets_frames(data_directory: Path, rate: float) -> Iterator[PictureInput]:
    frame_times = (index / PETS_FRAME_RATE for index in range(10**6))
    limiter = RateLimiter(lambda: 1 / rate)
    with open_media_file(data_directory / "pets09_s2l1.mp4") as container:
        yield from iter_video_inputs(container, lambda _: next(frame_times), limiter)


def compute_overlaps(first: Array, second: Array) -> Array:
    """Return the intersection over the union of each pair of boxes."""
    starts = np.maximum(first[:, None, :2], second[:, :2])
    stops = np.minimum(first[:, None, 2:], second[:, 2:])
    intersections = (stops - starts).clip(0).prod(axis=-1)
    first_areas, second_areas = ((b[:, 2:] - b[:, :2]).prod(axis=-1) for b in (first, second))
    return intersections / (first_areas[:, None] + second_areas - intersections)


def match_boxes(overlaps: Array) -> Array:
    """Return each person's overlap with a box of their own."""
    overlaps, matched = overlaps.copy(), np.zeros(len(overlaps))
    while overlaps.size and overlaps.max() > 0:
        row, column = np.unravel_index(overlaps.argmax(), overlaps.shape)
        matched[row] = overlaps[row, column]
        overlaps[row] = overlaps[:, column] = 0
    return matched


def measure_boxes(data_directory: Path) -> None:
    people = read_people(data_directory)
    detector = MotionDetector()
    overlaps_by_part: dict[str, list[float]] = {part: [] for part in PARTS}
    strays_by_part: dict[str, list[bool]] = {part: [] for part in PARTS}
    for frame in iter_pets_frames(data_directory, DEFAULT_FRAME_RATE):
        index = round(frame.time * PETS_FRAME_RATE)
        pixels = frame.render_pixels(MOTION_WIDTH_PIXELS, is_grey=True)
        boxes = np.reshape(detector.find_motion(pixels, frame.time), (-1, 4)) * (PETS_SIZE * 2)
        centres, earlier_centres = (
            people[i].reshape(-1, 2, 2).mean(axis=1) for i in (index, max(index - 1, 0))
        )
        distances = np.linalg.norm(centres[:, None] - earlier_centres, axis=-1).min(axis=1)
        overlaps = compute_overlaps(people[index], boxes)
        part = PARTS[index >= len(people) / 2]
        overlaps_by_part[part] += match_boxes(overlaps)[distances >= MIN_MOVEMENT_PIXELS].tolist()
        strays_by_part[part] += (overlaps.max(axis=0) == 0).tolist()
    for part, overlaps in overlaps_by_part.items():
        print(
            f"{part}: of {len(overlaps)} moving people, a box of their own overlaps"
            f" {mean(value >= 0.5 for value in overlaps):.1%} by half, and"
            f" {mean(value >= 0.3 for value in overlaps):.1%} by 0.3;"
            f" {mean(strays_by_part[part]):.1%} of the boxes touch no person"
        )


# Predictions.


class CachingEngine(OrtEngine):
    """Computes a sample's features once, for all the heads on one trunk."""

    def __init__(self) -> None:
        super().__init__(1)
        self._extractors: dict[int, FeatureExtractor] = {}
        self._features: dict[int, Array] = {}

    def create_extractor(self, trunk: Trunk) -> FeatureExtractor:
        if (graph_key := hash(trunk.graph)) not in self._extractors:
            self._extractors[graph_key] = super().create_extractor(trunk)

        def extract_features(sample: Array) -> Array:
            if (key := hash((graph_key, sample.tobytes()))) not in self._features:
                self._features[key] = self._extractors[graph_key](sample[None])[0]
            return self._features[key]

        return lambda batch: np.stack(list(map(extract_features, batch)))


@cache
def load_default_model(schema: DataSchema) -> Model:
    return load_model("small", schema, seed=0, options=RecipeOptions())


def train_classifier(options: DataOptions, engine: CachingEngine) -> Classifier:
    """Return the default model with the head that a node would solve for the data."""
    with (
        harness.create_temporary_directory() as index_directory,
        closing(scanned(options, index_directory)) as catalog,
    ):
        inventory = catalog.inventory()
        trunk = load_default_model(inventory.schema_).trunk
        model = Model.with_zero_head(trunk, tuple(inventory.labels))
        data = standalone._TrainingData(engine, catalog, trunk)
        solutions = []

        def create_head(summary: Summary, labels: tuple[str, ...]) -> Head:
            solutions.append((summary.attach_bounds(solve_head(summary, labels)), summary))
            return solutions[0][0]

        _, metrics = standalone._calibrate_model(engine, model, data, 1 << 30, create_head)
    # A node calibrates a label that has no held-out sample on samples drawn from its summary.
    ((head, summary),) = solutions
    simulated_metrics = simulate_label_metrics(head, summary, {*head.labels} - {*metrics.labels})
    head = EvaluationMetrics({**metrics.labels, **simulated_metrics}).calibrate_head(head)
    model = Model(trunk, head)
    return Classifier(engine, model, CameraSource(options))


def record_steps(
    classifier: Classifier, options: DataOptions, inputs: Iterable[StreamInput]
) -> list[Step]:
    analyzer = StreamAnalyzer(StreamOptions(EventSettings().background, options.region))
    analyzer.set_classifier(classifier)
    steps = []
    for stream_input in inputs:
        analysis = analyzer.analyze_input(stream_input)
        time, is_picture = stream_input.time, isinstance(stream_input, PictureInput)
        if analysis and (is_picture or analysis.is_active):
            label, score = analysis.result["label"], analysis.result["score"]
            steps.append(
                Step(time, analysis.vote, None if label == BACKGROUND_LABEL else label, score)
            )
        else:  # silence is certainly background, while a still scene is what it was
            steps.append(Step(time, None if is_picture else Vote(time, time, time, {}), None, 1))
    return steps


def find_zone_periods(is_occupied: Sequence[bool]) -> list[TruePeriod]:
    spans: list[list[float]] = []
    for time in np.flatnonzero(is_occupied) / PETS_FRAME_RATE:
        if spans and time - spans[-1][1] < MIN_ZONE_SECONDS:
            spans[-1][1] = time
        else:
            spans.append([time, time])
    first_time = TRAINING_FRAME_COUNT / PETS_FRAME_RATE
    return [
        TruePeriod("person", max(start, first_time), end, end - start >= MIN_ZONE_SECONDS)
        for start, end in spans
        if end >= first_time
    ]


def record_camera(data_directory: Path, part: str) -> dict[int, list[Recording]]:
    """Each zone is a camera whose region is that zone. The parts take alternate zones."""
    people = read_people(data_directory)
    all_frames = list(iter_pets_frames(data_directory, PETS_FRAME_RATE))
    training_files = [frame.encode_sample()[0] for frame in all_frames[:TRAINING_FRAME_COUNT]]
    limiter = RateLimiter(lambda: 1 / DEFAULT_FRAME_RATE)
    frames = [f for f in all_frames[TRAINING_FRAME_COUNT:] if limiter.admit_time(f.time)]
    recordings, engine = defaultdict(list), CachingEngine()
    for zone in ZONES[PARTS.index(part) :: 2]:
        centres = [people[index].reshape(-1, 2, 2).mean(axis=1) for index in range(len(people))]
        is_occupied = [((c > zone[:2]) & (c < zone[2:])).all(axis=1).any() for c in centres]
        indices = [
            [index for index in range(TRAINING_FRAME_COUNT) if is_occupied[index] == value]
            for value in (False, True)
        ]
        if min(map(len, indices)) < min(CAMERA_SAMPLE_COUNTS) // 2:
            continue
        for sample_count in CAMERA_SAMPLE_COUNTS:
            with harness.create_temporary_directory() as root:
                for label, choices in zip((BACKGROUND_LABEL, "person"), indices, strict=True):
                    (root / label).mkdir()
                    count = min(len(choices), sample_count // 2)
                    for index in random.Random(0).sample(choices, count):
                        (root / label / f"{index:04}.jpg").write_bytes(training_files[index])
                region = tuple(np.divide(zone, PETS_SIZE * 2).tolist())
                options = DataOptions(path=root, region=region)
                steps = record_steps(train_classifier(options, engine), options, frames)
            recordings[sample_count].append(Recording(steps, find_zone_periods(is_occupied), 1.0))
    return recordings


def record_sounds(data_directory: Path, part: str) -> dict[int, list[Recording]]:
    """The parts have different labels. Folds 1 to 3 train, and the stream has folds 4 and 5."""
    rng = random.Random(PARTS.index(part))
    recordings, engine = defaultdict(list), CachingEngine()
    with harness.create_temporary_directory() as root:
        clips = extract_archive(data_directory / "esc50.tar", root / "clips")
        classes = sorted(path.name for path in (clips / "1").iterdir())
        random.Random(0).shuffle(classes)
        labels = classes[PARTS.index(part) * SOUND_LABEL_COUNT :][:SOUND_LABEL_COUNT]
        other_classes = classes[2 * SOUND_LABEL_COUNT :]

        def list_clips(folds: str, names: Sequence[str]) -> list[Path]:
            paths = sorted(p for name in names for p in clips.glob(f"[{folds}]/{name}/*"))
            return rng.sample(paths, len(paths))

        stream_paths = list_clips("45", labels)
        stream_paths += list_clips("45", other_classes)[: len(stream_paths) // 2]
        rng.shuffle(stream_paths)
        blocks, truth, time = [], [], 0.0
        for path in stream_paths:
            waveform, sample_rate = soundfile.read(path, dtype="float32")
            assert sample_rate == SOUND_RATE_HZ
            hiss = np.random.default_rng(0).normal(0, HISS_LEVEL, len(waveform))
            blocks.append(waveform + hiss.astype(np.float32))
            start, time = time, time + len(waveform) / sample_rate
            if truth and (truth[-1].label, truth[-1].end) == (path.parent.name, start):
                truth[-1] = truth[-1]._replace(end=time)
            elif path.parent.name in labels:
                truth.append(TruePeriod(path.parent.name, start, time))

        for count in SOUND_SAMPLE_COUNTS:
            options = DataOptions(path=root / f"data{count}")
            groups = {label: [label] for label in labels} | {BACKGROUND_LABEL: other_classes}
            for label, names in groups.items():
                (options.path / label).mkdir(parents=True)
                for path in list_clips("123", names)[: count * min(len(names), 3)]:
                    shutil.copy(path, options.path / label)
            classifier = train_classifier(options, engine)
            window_seconds = get_window_seconds(classifier.recipe)
            windows = iter_sound_windows(blocks, SOUND_RATE_HZ, partial(float, window_seconds))
            steps = record_steps(classifier, options, windows)
            recordings[count * (len(labels) + 3)].append(Recording(steps, truth, window_seconds))
    return recordings


def load_recordings(
    data_directory: Path, cache_directory: Path, task: str, part: str
) -> dict[int, list[Recording]]:
    """Return the task's recordings by the number of training samples."""
    path = cache_directory / f"{task}-{part}.pickle"
    if not path.exists():
        recordings = (record_camera if task == "camera" else record_sounds)(data_directory, part)
        plain = {n: [(list(map(tuple, r.steps)), list(map(tuple, r.truth)), r[2]) for r in group]
                 for n, group in recordings.items()}  # fmt: skip
        cache_directory.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(plain))
    return {
        sample_count: [
            Recording([Step(*step) for step in steps], [TruePeriod(*p) for p in truth], tolerance)
            for steps, truth, tolerance in group
        ]
        for sample_count, group in pickle.loads(path.read_bytes()).items()
    }


# The rules. Each yields the label of an event, and the time at which it is recognised.

_Rule = Callable[[Sequence[Step]], Iterator[tuple[str, float]]]


def apply_frigate_rule(steps: Sequence[Step]) -> Iterator[tuple[str, float]]:
    """As in Frigate, a result with a low score neither counts nor interrupts a run."""
    state = pending_state = None
    run_length = 0
    for step in steps:
        if step.vote is None or step.score < FRIGATE_MIN_SCORE:
            continue
        run_length = run_length + 1 if step.label == pending_state else 1
        pending_state = step.label
        if run_length >= FRIGATE_RUN_LENGTH and step.label != state:
            state = step.label
            if state:
                yield state, step.time


def apply_agreement_rule(rule: AgreementRule, steps: Sequence[Step]) -> Iterator[tuple[str, float]]:
    tracker = AgreementTracker(rule)
    for step in steps:
        period = tracker.period
        if step.vote:
            tracker.add_vote(step.vote)
        else:
            tracker.extend_period(step.time)
        if tracker.period and tracker.period is not period:
            yield tracker.period.label, step.time


def score_rule(rule: _Rule, recordings: Sequence[Recording]) -> tuple[Outcome, dict[object, float]]:
    """Return the counts, and the delay of each period that was found."""
    outcome, delays = Outcome(), {}
    for index, (steps, truth, tolerance_seconds) in enumerate(recordings):
        found_periods = set()
        for label, time in rule(steps):
            periods = [
                period
                for period in truth
                if period.label == label
                and period.start - 1 <= time <= period.end + tolerance_seconds
            ]
            if period := next((p for p in periods if p not in found_periods), None):
                found_periods.add(period)
                delays[index, period] = max(0, time - period.start)
            else:
                outcome.repeated_count += bool(periods)
                outcome.wrong_count += not periods
        required_periods = {period for period in truth if period.is_required}
        outcome.period_count += len(required_periods)
        outcome.missed_count += len(required_periods - found_periods)
    return outcome, delays


def compare_rules(rule: AgreementRule, recordings: Sequence[Recording]) -> str:
    results = {
        "opl": score_rule(partial(apply_agreement_rule, rule), recordings),
        "three in a row": score_rule(apply_frigate_rule, recordings),
    }
    common_periods = set.intersection(*(set(delays) for _, delays in results.values()))
    return "; ".join(
        f"{name}: {outcome.wrong_count} wrong, {outcome.repeated_count} repeated,"
        f" {outcome.missed_count} of {outcome.period_count} missed,"
        f" delay {mean([delays[period] for period in common_periods] or [np.nan]):.2f} s"
        for name, (outcome, delays) in results.items()
    )


def main() -> None:
    parser = harness.create_argument_parser(__doc__, with_cache=True)
    parser.add_argument("task", choices=("boxes", "camera", "sounds"))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    if arguments.task == "boxes":
        measure_boxes(arguments.data)
        return
    rule = analyzer_module.CAMERA_RULE if arguments.task == "camera" else analyzer_module.SOUND_RULE
    for part in arguments.parts:
        recordings = load_recordings(arguments.data, arguments.cache, arguments.task, part)
        for sample_count, group in recordings.items():
            print(f"{part}, {sample_count} samples: {compare_rules(rule, group)}")
        all_recordings = [recording for group in recordings.values() for recording in group]
        print(f"{part}, all: {compare_rules(rule, all_recordings)}")


if __name__ == "__main__":
    main()
