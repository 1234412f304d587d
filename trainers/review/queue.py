"""Selects the unlabelled samples that are worth a person's time, and groups similar ones.

A distance is one minus the cosine of two feature vectors. Its limits are fractions of the spread of
the samples at hand, so that they suit every trunk and kind of data.
"""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from opl.protocol.limits import MIN_SHARED_SAMPLES
from opl.trainers.core.false_alarms import compute_anomaly_threshold
from opl.trainers.core.model import MAX_FULL_SCATTER_WIDTH, Array, Head

ReviewReason: TypeAlias = Literal["new", "unknown", "uncertain", "needed", "varied"]

MAX_TILES_PER_GROUP = 9
GROUPS_PER_BATCH = 6

_SPREAD_PERCENTILE = 90  # of the pairwise distances
_SPREAD_SAMPLE_COUNT = 128
_MIN_SPREAD = 0.02
_MEAN_PRIOR_COUNT = 4  # shrinks the mean of a few samples, which would make them all opposite
_DUPLICATE_FRACTION = 0.05  # of the spread
_MAX_DUPLICATE_DISTANCE = 0.02
_GROUP_FRACTION = 0.3  # of the spread, from a group's first sample
_NEIGHBOUR_COUNT = 32  # the samples about which one label is taken to teach something
# Samples of one source within this time seldom show different things, so they count as nearer.
_BURST_SECONDS = 1.5
_BURST_DISTANCE_FACTOR = 0.6
_MAX_COPY_COUNT = 5  # near-duplicates that are kept while their label lacks samples
_MAX_REVIEWED_COUNT = 512
_MAX_SCORE_COUNT = 5
_MIN_UNCERTAINTY = 0.3  # at which a sample is called uncertain
# A value is the novelty, from 0 to 1, times a weight from this for a sure prediction up to 1.
_CERTAIN_WEIGHT = 0.6
_NEEDED_VALUE = 0.3  # at least, while the label lacks samples
_MIN_ADMITTED_VALUE = 0.22
_EVICTION_RATIO = 1.25  # by which a new sample's value must exceed that of the one it replaces
_VALUE_HALF_LIFE_SECONDS = 7 * 24 * 3600


@dataclass
class ReviewCandidate:
    """One unlabelled sample. Only candidates with equal `feature_space` are compared."""

    id: str
    source: str
    time: float
    feature_space: str
    direction: Array  # float32: the features divided by `norm`
    norm: float
    scores: Mapping[str, float]  # the model's probability of its likeliest labels, if it has any
    is_unknown: bool = False
    queue_novelty: float = 1.0  # relative to the candidates that were queued before it
    dropped_copy_count: int = 0  # near-duplicates that were not kept

    @property
    def predicted_label(self) -> str | None:
        return max(self.scores, key=self.scores.__getitem__, default=None)

    @property
    def uncertainty(self) -> float:
        """One minus the margin between the two likeliest labels."""
        if self.is_unknown or not self.scores:
            return 1.0
        best, second, *_ = *sorted(self.scores.values(), reverse=True), 0.0
        return 1 - (best - second)


def normalise_features(features: Array) -> tuple[Array, float]:
    """Return a candidate's `direction` and `norm`. A wide vector is reduced by a count sketch."""
    features = np.nan_to_num(features.astype(np.float32), posinf=0, neginf=0)
    if (width := len(features)) > MAX_FULL_SCATTER_WIDTH:
        rng = np.random.default_rng(0)
        buckets = rng.integers(MAX_FULL_SCATTER_WIDTH // 2, size=width)
        features = np.bincount(buckets, features * rng.choice([-1, 1], width))
    norm = float(np.linalg.norm(features.astype(float))) or 1.0
    return (features / norm).astype(np.float32), norm


@dataclass
class ReviewGroup:
    """Similar candidates. A tile is one of them followed by its near-duplicates."""

    tiles: list[list[ReviewCandidate]]
    value: float
    reason: ReviewReason
    scores: dict[str, float]  # the mean over the tiles, likeliest first

    @property
    def suggestion(self) -> str | None:
        """The likeliest label, unless it is the model's only one and the samples are unlike it."""
        is_contradicted = self.reason == "unknown" and len(self.scores) == 1
        return None if is_contradicted else next(iter(self.scores), None)


class AdmissionDecision(NamedTuple):
    is_admitted: bool
    value: float


@dataclass
class _FeatureSpace:
    """The candidates and the recently reviewed samples of one trunk, with cached matrices."""

    width: int
    candidates: dict[str, ReviewCandidate] = field(default_factory=dict)
    # Each with the label that it was given, or None if it was discarded.
    reviewed: deque[tuple[ReviewCandidate, str | None]] = field(
        default_factory=lambda: deque(maxlen=_MAX_REVIEWED_COUNT)
    )
    _cache: tuple[Array, Array, float] | None = None
    # By ID: the distance to the nearest reviewed sample, and that sample's label.
    nearest_reviewed: dict[str, tuple[float, str | None]] = field(default_factory=dict)

    def invalidate_cache(self) -> None:
        self._cache = None

    def get_matrices(self) -> tuple[Array, Array, float]:
        """Return the directions of the candidates and of the reviewed samples, and the spread."""
        if self._cache is None:
            members = [*self.candidates.values(), *(candidate for candidate, _ in self.reviewed)]
            directions = np.array([member.direction for member in members], np.float32)
            directions = directions.reshape(-1, self.width)
            count = len(self.candidates)
            self._cache = directions[:count], directions[count:], _measure_spread(directions)
        return self._cache

    @property
    def spread(self) -> float:
        return self.get_matrices()[2]

    @property
    def duplicate_distance(self) -> float:
        return min(_DUPLICATE_FRACTION * self.spread, _MAX_DUPLICATE_DISTANCE)

    def measure_centred_distances(self) -> tuple[Array, Array]:
        """Return those between the candidates, and from each to the nearest reviewed sample.

        Without the mean, which is mostly the scene, they tell labels apart better. They are in
        units of their own spread, and the second are at most 1.
        """
        directions = np.concatenate(self.get_matrices()[:2])
        directions -= directions.sum(axis=0) / (len(directions) + _MEAN_PRIOR_COUNT)
        directions /= np.linalg.norm(directions, axis=1, keepdims=True) + 1e-9
        count = len(self.candidates)
        distances = (1 - directions[:count] @ directions.T).clip(0) / _measure_spread(directions)
        return distances[:, :count], distances[:, count:].min(axis=1, initial=1)

    def find_nearest_reviewed(self, candidate: ReviewCandidate) -> tuple[float, str | None]:
        if not self.reviewed:
            return np.inf, None
        if (nearest := self.nearest_reviewed.get(candidate.id)) is None:
            distances = 1 - self.get_matrices()[1] @ candidate.direction
            nearest = max(0.0, float(distances.min())), self.reviewed[int(distances.argmin())][1]
            if candidate.id in self.candidates:
                self.nearest_reviewed[candidate.id] = nearest
        return nearest


class ReviewQueue:
    """The candidates that wait for a label. Use it from one thread at a time."""

    def __init__(self) -> None:
        self.label_counts: Mapping[str, int] = {}  # the samples that the fleet has of each label
        self._spaces: dict[str, _FeatureSpace] = {}

    def evaluate_admission(self, candidate: ReviewCandidate) -> AdmissionDecision:
        """Decide whether `candidate` is worth storing. If not, a near-duplicate counts it."""
        space = self._get_space(candidate)
        distances = 1 - space.get_matrices()[0] @ candidate.direction
        candidate.queue_novelty = float(np.clip(distances.min(initial=np.inf) / space.spread, 0, 1))
        copy_count = np.count_nonzero(distances <= space.duplicate_distance)
        value = self._compute_value(space, candidate, candidate.queue_novelty)
        is_admitted = value >= _MIN_ADMITTED_VALUE and copy_count < _MAX_COPY_COUNT
        if copy_count and not is_admitted:
            list(space.candidates.values())[int(distances.argmin())].dropped_copy_count += 1
        return AdmissionDecision(bool(is_admitted), value)

    def list_replaceable(self, value: float, now: float) -> list[ReviewCandidate]:
        """Return the candidates that a new one of `value` may replace, least valuable first."""
        ranked = []
        for space in self._spaces.values():
            for candidate in space.candidates.values():
                age_factor = 0.5 ** (abs(now - candidate.time) / _VALUE_HALF_LIFE_SECONDS)
                own_value = self._compute_value(space, candidate, candidate.queue_novelty)
                ranked.append((own_value * age_factor, candidate))
        ranked.sort(key=lambda pair: pair[0])
        return [candidate for own_value, candidate in ranked if _EVICTION_RATIO * own_value < value]

    def add_candidate(self, candidate: ReviewCandidate) -> None:
        """Add `candidate`, and forget that it was reviewed."""
        space = self._get_space(candidate)
        space.candidates[candidate.id] = candidate
        other_reviewed = [pair for pair in space.reviewed if pair[0].id != candidate.id]
        if len(other_reviewed) < len(space.reviewed):
            space.reviewed = deque(other_reviewed, _MAX_REVIEWED_COUNT)
            space.nearest_reviewed.clear()
        space.invalidate_cache()

    def remove_candidates(self, candidates: Iterable[ReviewCandidate]) -> None:
        for candidate in candidates:
            space = self._get_space(candidate)
            space.candidates.pop(candidate.id, None)
            space.nearest_reviewed.pop(candidate.id, None)
            space.invalidate_cache()

    def mark_reviewed(self, candidates: Collection[ReviewCandidate], label: str | None) -> None:
        """Remove `candidates`, which got `label` or were discarded. Similar ones lose value."""
        self.remove_candidates(candidates)
        for candidate in candidates:
            space = self._get_space(candidate)
            space.reviewed.append((candidate, label))
            space.nearest_reviewed.clear()

    def update_predictions(
        self, feature_space: str, head: Head, false_alarm_rate: float | None = None
    ) -> None:
        """Score the candidates of `feature_space` with `head`. Others keep only its labels."""
        for name, space in self._spaces.items():
            candidates = list(space.candidates.values())
            if name != feature_space or space.width != head.weight.shape[1] or not head.labels:
                for candidate in candidates:
                    known_labels = candidate.scores.keys() & head.labels
                    candidate.scores = {label: candidate.scores[label] for label in known_labels}
            elif candidates:
                norms = np.array([[candidate.norm] for candidate in candidates], np.float32)
                _score_candidates(
                    candidates, space.get_matrices()[0] * norms, head, false_alarm_rate
                )

    def build_groups(self, max_count: int = GROUPS_PER_BATCH) -> list[ReviewGroup]:
        """Return the groups whose labels would be worth most, which share no candidate."""
        groups = [
            group
            for space in self._spaces.values()
            if space.candidates
            for group in islice(self._iter_groups(space), max_count)
        ]
        return sorted(groups, key=lambda group: -group.value)[:max_count]

    def _get_space(self, candidate: ReviewCandidate) -> _FeatureSpace:
        if candidate.feature_space not in self._spaces:
            self._spaces = {name: space for name, space in self._spaces.items() if space.candidates}
            self._spaces[candidate.feature_space] = _FeatureSpace(len(candidate.direction))
        return self._spaces[candidate.feature_space]

    def _lacks_samples(self, label: str | None) -> bool:
        return label is None or self.label_counts.get(label, 0) < MIN_SHARED_SAMPLES

    def _compute_value(
        self, space: _FeatureSpace, candidate: ReviewCandidate, max_novelty: float = 1.0
    ) -> float:
        """Return from 0 to 1 how much the label of `candidate` would teach."""
        distance, reviewed_label = space.find_nearest_reviewed(candidate)
        label = candidate.predicted_label
        if distance <= space.duplicate_distance:
            if reviewed_label is None:
                return 0.0
            label = reviewed_label
        novelty = min(distance / space.spread, max_novelty)
        value = novelty * _compute_weight(candidate)
        return max(value, _NEEDED_VALUE) if self._lacks_samples(label) else value

    def _iter_groups(self, space: _FeatureSpace) -> Iterator[ReviewGroup]:
        """Start each group at the candidate that is near the most others that no label covers.

        The most uncertain candidates alone would be outliers, whose labels teach little.
        """
        candidates = list(space.candidates.values())
        directions, _, _ = space.get_matrices()
        distances, novelties = space.measure_centred_distances()
        distances[_find_burst_pairs(candidates)] *= _BURST_DISTANCE_FACTOR
        neighbours = np.argsort(distances, axis=1)[:, :_NEIGHBOUR_COUNT]
        neighbour_distances = np.take_along_axis(distances, neighbours, axis=1)
        is_needed = np.array([self._lacks_samples(c.predicted_label) for c in candidates])
        novelties = np.maximum(novelties, _NEEDED_VALUE * is_needed)
        weights = np.array([_compute_weight(candidate) for candidate in candidates])
        # A label with fewer samples gains more from another.
        mean_count = sum(self.label_counts.values()) / max(1, len(self.label_counts)) or 1
        counts = [self.label_counts.get(c.predicted_label or "", mean_count) for c in candidates]
        weights *= np.sqrt(mean_count / np.maximum(counts, 1))
        is_free = np.ones(len(candidates), bool)
        while is_free.any():
            gains = ((novelties * is_free)[neighbours] - neighbour_distances).clip(0).sum(axis=1)
            gains *= weights
            first_index = int(np.where(is_free, gains, -1).argmax())
            nearest_indices = np.argsort(distances[first_index])
            is_similar = distances[first_index, nearest_indices] <= _GROUP_FRACTION
            tiles: list[list[ReviewCandidate]] = []
            for index in (first_index, *nearest_indices[is_similar]):
                if is_free[index] and len(tiles) < MAX_TILES_PER_GROUP:
                    is_free[index] = False
                    is_duplicate = 1 - directions @ directions[index] <= space.duplicate_distance
                    copies = np.flatnonzero(is_free & is_duplicate)[: _MAX_COPY_COUNT - 1]
                    is_free[copies] = False
                    tiles.append([candidates[member] for member in (index, *copies)])
                    novelties = np.minimum(novelties, distances[index])
            yield self._create_group(tiles, float(gains[first_index]))

    def _create_group(self, tiles: list[list[ReviewCandidate]], value: float) -> ReviewGroup:
        shown = [tile[0] for tile in tiles]
        scores: dict[str, float] = {}
        for candidate in shown:
            for label, score in candidate.scores.items():
                scores[label] = scores.get(label, 0) + score / len(shown)
        scores = dict(sorted(scores.items(), key=lambda item: -item[1]))
        reason: ReviewReason = "varied"
        if not scores:
            reason = "new"
        elif 2 * sum(candidate.is_unknown for candidate in shown) > len(shown):
            reason = "unknown"
        elif np.mean([candidate.uncertainty for candidate in shown]) >= _MIN_UNCERTAINTY:
            reason = "uncertain"
        elif self._lacks_samples(next(iter(scores))):
            reason = "needed"
        return ReviewGroup(tiles, value, reason, scores)


def _compute_weight(candidate: ReviewCandidate) -> float:
    return _CERTAIN_WEIGHT + (1 - _CERTAIN_WEIGHT) * candidate.uncertainty


def _measure_spread(directions: Array) -> float:
    subset = directions[:: len(directions) // _SPREAD_SAMPLE_COUNT + 1]
    distances = 1 - (subset @ subset.T)[np.triu_indices(len(subset), 1)]
    spread = float(np.percentile(distances, _SPREAD_PERCENTILE)) if len(distances) else 0.0
    return max(spread, _MIN_SPREAD)


def _find_burst_pairs(candidates: list[ReviewCandidate]) -> Array:
    """Return whether each pair of `candidates` is from one source and one moment."""
    _, sources = np.unique([candidate.source for candidate in candidates], return_inverse=True)
    times = np.array([candidate.time for candidate in candidates])
    is_burst: Array = (times[:, None] <= times + _BURST_SECONDS) & (sources[:, None] == sources)
    return is_burst & is_burst.T


def _score_candidates(
    candidates: list[ReviewCandidate], features: Array, head: Head, false_alarm_rate: float | None
) -> None:
    threshold = compute_anomaly_threshold(head, false_alarm_rate)
    logits = head.compute_logits(features)
    probabilities = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities = np.nan_to_num(probabilities / probabilities.sum(axis=1, keepdims=True))
    likeliest_indices = np.argsort(-probabilities, axis=1)[:, :_MAX_SCORE_COUNT]
    anomalies = np.zeros(len(candidates))
    if head.bounds:
        anomalies = head.bounds.compute_anomalies(features, likeliest_indices[:, 0])
    for candidate, row, indices, anomaly in zip(
        candidates, probabilities, likeliest_indices, anomalies, strict=True
    ):
        candidate.scores = {head.labels[index]: float(row[index]) for index in indices}
        candidate.is_unknown = bool(anomaly > threshold)
