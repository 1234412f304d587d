"""The path of one stream's inputs: through a gate, the model and agreement, to events."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np

from opl.protocol.schema import Box, Region
from opl.trainers.core.model import Array
from opl.trainers.data.frames import Frame, convert_region_to_box
from opl.trainers.data.transforms import DecodeTarget
from opl.trainers.inference import ClassificationResult, Classifier
from opl.trainers.streams.agreement import (
    ANOMALY_LABEL,
    AgreementRule,
    AgreementTracker,
    Period,
    Vote,
)
from opl.trainers.streams.inputs import FileInput, PictureInput, SoundInput, StreamInput
from opl.trainers.streams.motion import MOTION_WIDTH_PIXELS, MotionDetector
from opl.trainers.streams.sound_gate import SoundGate

CAMERA_RULE = AgreementRule(
    start_evidence=1.05,
    switch_evidence=2.5,
    min_hold_seconds=1.3,
    interval_seconds=0.2,
    anomaly_weight=0.15,
)
# For sounds, and for readings.
SOUND_RULE = AgreementRule(
    start_evidence=1.15,
    switch_evidence=1.15,
    min_hold_seconds=2.0,
    interval_seconds=1.0,
    anomaly_weight=0.3,
)

_STILL_INTERVAL_SECONDS = 20.0  # between looks at a still scene, which may change too slowly
_MAX_SETTLING_COUNT = 25  # still frames in a row that are classified while the votes disagree
_SCORE_COUNT = 5
_RELOAD_INTERVAL_SECONDS = 1.0


@dataclass(frozen=True)
class StreamOptions:
    background_labels: Collection[str] = ()
    region: Region | None = None
    sensitivity: float = 1.0
    columns: tuple[str, ...] = ()  # the order of the values in readings
    readings_rate_hz: float = 0.0


@dataclass(frozen=True)
class Analysis:
    """What was computed for one input."""

    is_active: bool
    boxes: list[Box]
    features: Array
    frame_size: tuple[int, int] | None = None  # to which the box of `result` refers
    result: ClassificationResult | None = None
    scores: dict[str, float] = field(default_factory=dict)  # of the likeliest labels
    vote: Vote | None = None

    @property
    def box(self) -> Box | None:
        """The part that was classified, or else the largest motion."""
        return (self.result and self.result.get("box")) or next(iter(self.boxes), None)


@dataclass
class StreamEvent:
    """A period of agreement, with the details of the input at which it was recognised."""

    period: Period
    anomaly: float  # the highest so far
    box: Box | None
    boxes: list[Box]

    @property
    def is_unknown(self) -> bool:
        return self.period.label == ANOMALY_LABEL


class StreamAnalyzer:
    """Has at most one open `event`. A change of that attribute is an end, a start or both."""

    def __init__(self, options: StreamOptions) -> None:
        self.options = options
        self.event: StreamEvent | None = None
        self._classifier: Classifier | None = None
        self._has_labels = False
        self._motion_detector = MotionDetector(options.region, options.sensitivity)
        self._sound_gate = SoundGate(options.sensitivity)
        self._tracker = AgreementTracker(CAMERA_RULE)
        self._background_label: str | None = None
        self._input_time: float | None = None
        self._classified_time = self._reload_time = -np.inf
        self._settling_count = 0
        self._was_active = False

    @property
    def label(self) -> str | None:
        """The open event's label, or else the latest predicted background label."""
        return self.event.period.label if self.event else self._background_label

    def set_classifier(self, classifier: Classifier | None, has_labels: bool = True) -> None:
        """Without `has_labels`, `classifier` gives only features, and there are no events."""
        self._classifier, self._has_labels = classifier, has_labels and classifier is not None
        self._classified_time = self._reload_time = -np.inf
        self._background_label = None
        if not self._has_labels:
            self.end_stream()

    def end_stream(self) -> None:
        """End the open event, because no input will follow for some time."""
        self.event = self._input_time = None
        self._classified_time = -np.inf
        self._tracker.reset_state()

    def analyze_input(self, stream_input: StreamInput) -> Analysis | None:
        """Return None if the input did not pass the gate, or there is no classifier."""
        time = stream_input.time
        interval_seconds = 0.0 if self._input_time is None else time - self._input_time
        self._input_time = time
        is_picture = isinstance(stream_input, PictureInput)
        tracker = self._tracker
        tracker.rule = CAMERA_RULE if is_picture else SOUND_RULE
        if self._is_detector:  # its false alarms are a fifth as frequent as a classifier's
            tracker.rule = replace(tracker.rule, anomaly_weight=1)
        span, boxes = self._apply_gate(stream_input)
        is_active = span is not None
        start, end = span or (time, time)
        vote = Vote(time, start, end, {}, interval_seconds, isinstance(stream_input, FileInput))
        analysis = None
        if self._should_classify(is_active, is_picture, tracker):
            analysis = self._classify_input(stream_input, is_active, boxes, vote)
        if analysis and analysis.vote:
            tracker.add_vote(analysis.vote)
        elif is_picture:
            tracker.extend_period(time)
        else:
            tracker.add_vote(vote)
        self._update_event(tracker.period, analysis)
        return analysis

    def _apply_gate(self, item: StreamInput) -> tuple[tuple[float, float] | None, list[Box]]:
        """Return the times between which `item` is active, or None, and the boxes of its motion."""
        if isinstance(item, SoundInput):
            return self._sound_gate.find_sound(item, holds_floor=self.event is not None), []
        if not isinstance(item, PictureInput):
            return (item.time, item.time), []
        width = min(item.size[1], MOTION_WIDTH_PIXELS)
        regions = self._motion_detector.find_motion(
            item.render_pixels(width, is_grey=True), item.time
        )
        boxes = [convert_region_to_box(region, item.size) for region in regions]
        return (item.time, item.time) if boxes else None, boxes

    def _should_classify(
        self, is_active: bool, is_picture: bool, tracker: AgreementTracker
    ) -> bool:
        assert self._input_time is not None
        was_active, self._was_active = self._was_active, is_active
        if is_active or self._input_time - self._classified_time >= _STILL_INTERVAL_SECONDS:
            self._settling_count = 0
            return True
        if not is_picture:  # a machine's fault need not be louder than the machine
            return self._is_detector
        self._settling_count += 1
        return was_active or (not tracker.is_settled and self._settling_count < _MAX_SETTLING_COUNT)

    @property
    def _is_detector(self) -> bool:
        """Whether the model's only label is what is normal."""
        classifier = self._classifier
        return self._has_labels and classifier is not None and len(classifier.head.labels) == 1

    def _classify_input(
        self, stream_input: StreamInput, is_active: bool, boxes: list[Box], empty_vote: Vote
    ) -> Analysis | None:
        if (classifier := self._classifier) is None:
            return None
        self._classified_time = stream_input.time
        if classifier.camera and stream_input.time - self._reload_time >= _RELOAD_INTERVAL_SECONDS:
            self._reload_time = stream_input.time
            classifier.camera.reload_background()
        sample = stream_input.convert_input(
            DecodeTarget(
                classifier.recipe,
                classifier.tokenizer,
                self.options.columns,
                array_rate_hz=self.options.readings_rate_hz,
                keeps_frame=classifier.needs_frames,
            )
        )
        result, features = classifier.classify_with_features(sample)
        frame_size = sample.size if isinstance(sample, Frame) else None
        if not self._has_labels:
            return Analysis(is_active, boxes, features, frame_size)
        scores = _compute_scores(classifier, features)
        if isinstance(stream_input, SoundInput):
            is_empty = not is_active and not self._is_detector
        else:
            is_empty = bool(frame_size) and _is_empty_frame(classifier, stream_input, result)
        probabilities = self._select_probabilities(classifier, result, scores, is_empty)
        vote = replace(empty_vote, probabilities=probabilities)
        return Analysis(is_active, boxes, features, frame_size, result, scores, vote)

    def _select_probabilities(
        self,
        classifier: Classifier,
        result: ClassificationResult,
        scores: dict[str, float],
        is_empty: bool,
    ) -> dict[str, float]:
        """Return the probabilities of the labels that can give an event."""
        labels = classifier.head.labels
        ignored_labels = self.options.background_labels
        normal_labels = set(labels) if self._is_detector else set(labels) & set(ignored_labels)
        if result["label"] in normal_labels and not result["unknown"]:
            self._background_label = result["label"]
        elif is_empty and not self._background_label:
            self._background_label = min(normal_labels, default=None)
        if is_empty:
            return {}
        # The score is below the probability to the extent that the input is unfamiliar.
        familiarity = result["score"] / scores[result["label"]] if result["score"] else 0.0
        if result["unknown"] and (self._is_detector or classifier.false_alarm_rate):
            familiarity = 0.0
        probabilities = {
            label: familiarity * score
            for label, score in scores.items()
            if label not in normal_labels
        }
        # Without a label for what is normal, most of the world is unfamiliar.
        if result["unknown"] and normal_labels and ANOMALY_LABEL not in ignored_labels:
            probabilities[ANOMALY_LABEL] = probabilities.get(ANOMALY_LABEL, 0) + 1 - familiarity
        return probabilities

    def _update_event(self, period: Period | None, analysis: Analysis | None) -> None:
        anomaly = analysis.result.get("anomaly", 0.0) if analysis and analysis.result else None
        if period is None:
            self.event = None
        elif self.event is None or self.event.period is not period:
            box, boxes = (analysis.box, analysis.boxes) if analysis else (None, [])
            self.event = StreamEvent(period, anomaly or 0.0, box, boxes)
        elif anomaly is not None and analysis and analysis.vote and analysis.vote.end == period.end:
            self.event.anomaly = max(self.event.anomaly, anomaly)


def _is_empty_frame(
    classifier: Classifier, item: StreamInput, result: ClassificationResult
) -> bool:
    """Return whether a foreground was sought in `item`, and none was found.

    A node with few samples then classifies the whole frame, in case it is an ordinary photo. A
    camera's frame is none, and its background would give an endless event.
    """
    from opl.trainers.camera.background import MIN_FRAME_SIDE_PIXELS  # which imports Pillow

    view = classifier.camera.view if classifier.camera else None
    is_camera_frame = isinstance(item, PictureInput) and min(item.size) >= MIN_FRAME_SIDE_PIXELS
    return not result.get("box") and (
        is_camera_frame or bool(view and view.subject == "foreground")
    )


def _compute_scores(classifier: Classifier, features: Array) -> dict[str, float]:
    logits = np.nan_to_num(classifier.head.compute_logits(features).astype(np.float64))
    probabilities = np.exp(logits - logits.max())
    probabilities /= probabilities.sum()
    indices = np.argsort(-logits, kind="stable")[:_SCORE_COUNT]
    return {classifier.head.labels[index]: float(probabilities[index]) for index in indices}
