"""Detects holders whose labels the other holders contradict, from their summaries' means alone.

A label's consensus is the vote-weighted average of the other holders' means of it. A point's
position is its projection on the line from a wrong reference, at 0, to the right one, at 1.
Everything is computed from the Gram matrix of the whitened means.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from opl.trainers.core.model import Array

_CONFLICT_POSITION = 0.45  # a lower position is a conflict
_CONFIRMED_POSITION = 0.7  # this or a higher one confirms the label
_MIN_VOTES = 2  # of other holders, for a label to be assessed
# The fraction of the sampling noise that counts in a holder's favour, so that labels which look
# alike cause no conflict.
_NOISE_ALLOWANCE = 0.5
# Two labels are swapped if the cosine between a holder's difference of their means and the others'
# is below both of these. The second is in standard deviations of the cosine of unrelated means.
_MAX_SWAPPED_COSINE = -0.25
_MAX_SWAPPED_DEVIATIONS = -2.5
_MIN_UNRELATED_PAIR_COUNT = 20


@dataclass(frozen=True)
class HolderLabelMean:
    """The mean features of one label on one holder."""

    holder_id: str
    label: str
    sample_count: int
    mean: Array
    is_goal_label: bool = True  # otherwise it is only a reference, and is not assessed


@dataclass(frozen=True, order=True)
class _ConsensusScore:
    position: float
    conflict: str  # the description for the user, if `position` is low


class LabelConsensus:
    """One comparison of several holders' label means."""

    def __init__(
        self,
        label_means: Sequence[HolderLabelMean],
        confirmed_holder_ids: Container[str],
        whiten: Callable[[Array], Array],
    ) -> None:
        """A confirmed holder has agreed with others before, and has two votes instead of one."""
        self._label_means = label_means
        centred_means = np.array([entry.mean for entry in label_means])
        centred_means -= centred_means.mean(axis=0)
        # The pooled covariance includes a swap, so whitening would hide it.
        self._unwhitened_gram_matrix = centred_means @ centred_means.T
        self._gram_matrix = whiten(centred_means) @ centred_means.T
        self._labels, self._label_indices = np.unique(
            [entry.label for entry in label_means], return_inverse=True
        )
        self._holder_ids = np.array([entry.holder_id for entry in label_means])
        self._votes = np.array(
            [2.0 if entry.holder_id in confirmed_holder_ids else 1.0 for entry in label_means]
        )
        self._noise = self._estimate_sampling_noise()
        # Noise inflates the product of a mean with itself, but not that of two independent means.
        self._gram_matrix -= np.diag(self._noise)

    def assess_holders(self, exempt_holder_ids: Container[str]) -> dict[str, str]:
        """Return each holder's conflict by ID, or an empty string if its labels are confirmed.

        Holders with too little evidence for either are omitted. The worst conflicting holder
        loses its votes, and the rest are assessed again.
        """
        all_holder_ids: list[str] = list(dict.fromkeys(self._holder_ids.tolist()))
        holder_ids = [
            holder_id for holder_id in all_holder_ids if holder_id not in exempt_holder_ids
        ]
        cosine_limit = self._compute_swapped_cosine_limit()
        swaps = self._exclude_holders(holder_ids, partial(self._score_swap, cosine_limit))
        conflicts = self._exclude_holders(
            [holder_id for holder_id in holder_ids if holder_id not in swaps], self._score_holder
        )
        scores = {
            holder_id: score
            for holder_id in all_holder_ids
            if holder_id not in swaps | conflicts and (score := self._score_holder(holder_id))
        }
        confirmed_ids = [
            holder_id
            for holder_id, score in scores.items()
            if score.position >= _CONFIRMED_POSITION
        ]
        # If the remaining holders differ too, as cameras do, a holder that differs is not at fault.
        unconfirmed_count = len(scores) - len(confirmed_ids)
        if len(conflicts) + unconfirmed_count > max(1, len(confirmed_ids)):
            return swaps
        return swaps | conflicts | dict.fromkeys(set(confirmed_ids) & set(holder_ids), "")

    def _exclude_holders(
        self, holder_ids: Sequence[str], score_holder: Callable[[str], _ConsensusScore | None]
    ) -> dict[str, str]:
        """Remove the votes of the worst holder while any conflicts, and return the conflicts."""
        conflicts: dict[str, str] = {}

        def score_suspects(candidate_ids: Iterable[str]) -> dict[str, _ConsensusScore]:
            scores = {key: score_holder(key) for key in candidate_ids if key not in conflicts}
            return {
                holder_id: score
                for holder_id, score in scores.items()
                if score and score.position < _CONFLICT_POSITION
            }

        suspects = score_suspects(holder_ids)
        while suspects:
            worst_id = min(suspects, key=suspects.__getitem__)
            conflicts[worst_id] = suspects[worst_id].conflict
            self._votes[self._holder_ids == worst_id] = 0
            # All holders are scored again only once the suspects have been dealt with.
            suspects = score_suspects(suspects) or score_suspects(holder_ids)
        return conflicts

    def _compute_swapped_cosine_limit(self) -> float:
        """Return a cosine that the means of labels which merely look alike seldom fall below."""
        has_same_label = self._label_indices[:, None] == self._label_indices
        holder_counts = has_same_label.sum(axis=1)
        to_residuals = np.eye(len(holder_counts)) - has_same_label / holder_counts
        products = to_residuals @ self._unwhitened_gram_matrix @ to_residuals.T
        is_unrelated = ~has_same_label & (self._holder_ids[:, None] != self._holder_ids)
        first, second = np.nonzero(
            np.triu(is_unrelated & (np.minimum.outer(holder_counts, holder_counts) > 1))
        )
        if len(first) < _MIN_UNRELATED_PAIR_COUNT:
            return -np.inf
        squared_norms = products.diagonal() + 1e-12
        variance = np.mean(
            products[first, second] ** 2 / (squared_norms[first] * squared_norms[second])
        )
        return min(_MAX_SWAPPED_COSINE, _MAX_SWAPPED_DEVIATIONS * float(variance) ** 0.5)

    def _score_swap(self, cosine_limit: float, holder_id: str) -> _ConsensusScore | None:
        """Return the holder's most reversed pair of labels, if its cosine is below `cosine_limit`.

        The difference of two means does not depend on a shift that a camera gives to both.
        """
        consensus_weights, vote_totals = self._compute_consensus_weights(holder_id)
        indices = [
            int(index)
            for index in np.flatnonzero(self._holder_ids == holder_id)
            if vote_totals[self._label_indices[index]] >= _MIN_VOTES
            and self._label_means[int(index)].is_goal_label
        ]
        if len(indices) < 2:
            return None
        gram_matrix = self._unwhitened_gram_matrix
        weights = consensus_weights[self._label_indices[indices]]
        own_norms = _compute_difference_products(gram_matrix[np.ix_(indices, indices)])
        consensus_norms = _compute_difference_products(weights @ gram_matrix @ weights.T)
        products = _compute_difference_products(weights @ gram_matrix[:, indices])
        cosines = products / np.sqrt((own_norms * consensus_norms).clip(1e-24))
        if cosines.min() >= cosine_limit:
            return None
        first, second = (
            self._label_means[indices[index]].label
            for index in divmod(int(cosines.argmin()), len(indices))
        )
        return _ConsensusScore(float(cosines.min()), _describe_conflict(first, second))

    def _compute_consensus_weights(self, holder_id: str) -> tuple[Array, Array]:
        """Return each label's weights of the other holders' means, and its total of their votes."""
        votes = (np.arange(len(self._labels))[:, None] == self._label_indices) * self._votes
        votes[:, self._holder_ids == holder_id] = 0
        vote_totals = votes.sum(axis=1)
        return votes / vote_totals.clip(1)[:, None], vote_totals

    def _estimate_sampling_noise(self) -> Array:
        """Return each mean's squared error, from the quartile of holder pairs that agree best."""
        inverse_counts = np.array([1 / entry.sample_count for entry in self._label_means])
        squared_norms = self._gram_matrix.diagonal()
        has_same_label = self._label_indices[:, None] == self._label_indices
        first, second = np.nonzero(np.triu(has_same_label, 1))
        squared_distances = (
            squared_norms[first] + squared_norms[second] - 2 * self._gram_matrix[first, second]
        )
        variances = squared_distances / (inverse_counts[first] + inverse_counts[second])
        variance = np.sort(variances)[len(variances) // 4] if len(variances) else 0.0
        noise: Array = inverse_counts * variance
        return noise

    def _score_holder(self, holder_id: str) -> _ConsensusScore | None:
        """Return the lowest score of the holder's goal labels, or None if it cannot be assessed."""
        label_indices = self._label_indices
        own_indices = np.flatnonzero(self._holder_ids == holder_id)
        consensus_weights, vote_totals = self._compute_consensus_weights(holder_id)
        comparable_indices = [
            int(index) for index in own_indices if vote_totals[label_indices[index]] >= _MIN_VOTES
        ]
        assessed_indices = [
            index for index in comparable_indices if self._label_means[index].is_goal_label
        ]
        if not assessed_indices:
            return None
        cross_products = consensus_weights @ self._gram_matrix  # (consensus, mean)
        consensus_gram = cross_products @ consensus_weights.T  # (consensus, consensus)
        voted_label_indices = np.flatnonzero(vote_totals)

        def score_shifted_means(shift: Array | float) -> _ConsensusScore:
            return min(
                self._score_mean(
                    index, cross_products[:, index] - shift, consensus_gram, voted_label_indices
                )
                for index in assessed_indices
            )

        consensus_scores = (
            self._score_consensus(index, cross_products[label_indices[index]], own_indices)
            for index in assessed_indices
        )
        score = min(score_shifted_means(0.0), *consensus_scores)
        if score.position < _CONFLICT_POSITION and len(comparable_indices) > 1:
            # Another camera or sensor shifts all of a holder's means alike, which is no conflict.
            offsets = [
                cross_products[:, index] - consensus_gram[:, label_indices[index]]
                for index in comparable_indices
            ]
            if score_shifted_means(np.mean(offsets, axis=0)).position >= _CONFIRMED_POSITION:
                return None
        return score

    def _score_mean(
        self, mean_index: int, products: Array, consensus_gram: Array, voted_label_indices: Array
    ) -> _ConsensusScore:
        """Score a mean by its position from any other label's consensus to its own label's."""
        position, nearest_index = self._find_lowest_position(
            mean_index,
            self._label_indices[mean_index],
            voted_label_indices,
            products,
            consensus_gram,
        )
        label = self._label_means[mean_index].label
        return _ConsensusScore(position, _describe_conflict(label, self._labels[nearest_index]))

    def _score_consensus(
        self, mean_index: int, products: Array, own_indices: Array
    ) -> _ConsensusScore:
        """Score a label's consensus by its position from the holder's other means to this one."""
        position, nearest_index = self._find_lowest_position(
            mean_index, mean_index, own_indices, products, self._gram_matrix
        )
        conflict = _describe_conflict(
            self._label_means[nearest_index].label, self._label_means[mean_index].label
        )
        return _ConsensusScore(position, conflict)

    def _find_lowest_position(
        self,
        mean_index: int,
        right_index: int,
        wrong_indices: Array,
        products: Array,
        gram_matrix: Array,
    ) -> tuple[float, int]:
        """Return a point's lowest position, and the one of `wrong_indices` that gives it.

        `products` are the point's inner products with the references, and `gram_matrix` has theirs
        with each other. `mean_index` selects the sampling noise.
        """
        allowance = _NOISE_ALLOWANCE * self._noise[mean_index] + 1e-12
        squared_norms = gram_matrix.diagonal()[wrong_indices]
        cross_products = gram_matrix[right_index, wrong_indices]
        squared_gaps = gram_matrix[right_index, right_index] - 2 * cross_products + squared_norms
        projections = (
            products[right_index] - products[wrong_indices] - cross_products + squared_norms
        )
        positions = (projections + allowance) / (squared_gaps.clip(0) + allowance)
        return float(positions.min()), int(wrong_indices[positions.argmin()])


def _compute_difference_products(products: Array) -> Array:
    """Return (a[i] - a[j]) · (b[i] - b[j]) for each i and j, from `products` a[i] · b[j]."""
    diagonal = products.diagonal()
    difference_products: Array = diagonal[:, None] + diagonal - products - products.T
    return difference_products


def _describe_conflict(holder_label: str, consensus_label: str) -> str:
    return f"label {holder_label} on this peer resembles {consensus_label} on other nodes"
