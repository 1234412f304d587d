"""Turns a sequence of uncertain predictions into periods in which they agree on a label.

Each label accumulates evidence, as in a CUSUM test. See docs/development/algorithms.md.
"""

from collections.abc import Mapping
from dataclasses import dataclass

ANOMALY_LABEL = "unknown"

_DRIFT = 0.5  # a vote adds its probability minus this to a label's evidence
_HOLD_FRACTION = 0.1  # of its duration, for which a period survives without support
_MAX_HOLD_SECONDS = 10.0
_MIN_DECISIVE_EVIDENCE = 0.2


@dataclass(frozen=True)
class AgreementRule:
    start_evidence: float
    switch_evidence: float  # needed instead while another label's period is open
    min_hold_seconds: float
    interval_seconds: float  # between votes of full weight
    anomaly_weight: float  # of the evidence for `ANOMALY_LABEL`


@dataclass(frozen=True)
class Vote:
    """What the model made of the input that spans `start` to `end`, and arrived at `time`."""

    time: float
    start: float
    end: float
    probabilities: Mapping[str, float]  # of the labels that can give an event
    interval_seconds: float = 0.0  # since the previous input, or 0 for the rule's own
    is_decisive: bool = False  # no other vote is expected, so a likely label counts at once


@dataclass
class Period:
    label: str
    start: float
    end: float
    evidence: float = 0.0
    probability_sum: float = 0.0
    vote_count: int = 0

    @property
    def score(self) -> float:
        """The mean probability in the votes that supported the label."""
        return self.probability_sum / self.vote_count

    def add_support(self, vote: Vote) -> None:
        self.end = max(self.end, vote.end)
        self.probability_sum += vote.probabilities[self.label]
        self.vote_count += 1


class AgreementTracker:
    """Has at most one open `period`. A change of that attribute is an end, a start or both."""

    def __init__(self, rule: AgreementRule) -> None:
        self.rule = rule
        self.period: Period | None = None
        self._candidates: dict[str, Period] = {}
        self._support_time = 0.0
        self._opposing_count = 0
        self._previous_end = -float("inf")

    @property
    def is_settled(self) -> bool:
        """Whether the latest vote confirmed the current state."""
        return not (self._candidates or self._opposing_count)

    def add_vote(self, vote: Vote) -> None:
        rule = self.rule
        if period := self.period:
            if vote.probabilities.get(period.label, 0) > _DRIFT:
                period.add_support(vote)
                self._support_time, self._opposing_count = vote.time, 0
            else:
                self._opposing_count += 1
                hold_seconds = _HOLD_FRACTION * (period.end - period.start)
                hold_seconds = min(max(hold_seconds, rule.min_hold_seconds), _MAX_HOLD_SECONDS)
                if self._opposing_count > 1 and vote.time - self._support_time > hold_seconds:
                    self._end_period()
        self._update_candidates(vote)
        best = max(self._candidates.values(), key=lambda period: period.evidence, default=None)
        required_evidence = rule.switch_evidence if self.period else rule.start_evidence
        if vote.is_decisive:
            required_evidence = _MIN_DECISIVE_EVIDENCE
        if best and best.evidence >= required_evidence:
            if self.period:
                self.period.end = max(self.period.start, min(self.period.end, best.start))
                self._end_period()
            best.start = min(max(best.start, self._previous_end), best.end)
            self.period, self._support_time = best, vote.time
            self._candidates.clear()

    def extend_period(self, time: float) -> None:
        """Continue the open period until `time`, because the scene has not changed."""
        if self.period and not self._opposing_count:
            self.period.end = self._support_time = time

    def reset_state(self) -> None:
        """End the open period and discard all evidence, as at the end of the stream."""
        self._end_period()
        self._candidates.clear()

    def _end_period(self) -> None:
        if self.period:
            self._previous_end = self.period.end
        self.period, self._opposing_count = None, 0

    def _update_candidates(self, vote: Vote) -> None:
        rule = self.rule
        # Votes that are further apart are less alike, but one vote is never enough.
        weight = ((vote.interval_seconds or rule.interval_seconds) / rule.interval_seconds) ** 0.5
        weight = min(weight, max(1, 0.9 * rule.start_evidence / (1 - _DRIFT)))
        if vote.is_decisive:
            weight = 1
        open_label = self.period.label if self.period else None
        for label in dict.fromkeys([*self._candidates, *vote.probabilities]):
            gain = weight * (vote.probabilities.get(label, 0) - _DRIFT)
            if gain > 0 and label == ANOMALY_LABEL:
                gain *= rule.anomaly_weight
            candidate = self._candidates.pop(label, None) or Period(label, vote.start, vote.end)
            candidate.evidence += gain
            if gain > 0:
                candidate.add_support(vote)
            if label != open_label and candidate.evidence > 0:
                self._candidates[label] = candidate
