"""Counts the taps with which labelling from the review queue matches labelling at random.

    python -m benchmarks.review_taps DATA_DIRECTORY CACHE_DIRECTORY [--seeds SEED...]

Each seed holds out three of Karoo's ten cameras for testing. The frames of the other seven are
offered to one queue, in their recorded order, before the first label. A simulated person then
works through page after page of groups, and the head is solved after each page. The files have
no times, so a frame's number stands for its time in seconds.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks import harness
from benchmarks.cameras import extract_archive
from opl.protocol.schema import DataSchema
from opl.trainers.camera.live import LiveCamera
from opl.trainers.core.model import Array, Head
from opl.trainers.core.summary import SummaryAccumulator, solve_head
from opl.trainers.data.inputs import decode_frame
from opl.trainers.data.inventory import DataOptions
from opl.trainers.engines.load import load_engine
from opl.trainers.models.options import RecipeOptions
from opl.trainers.models.source import load_model
from opl.trainers.review.queue import ReviewCandidate, ReviewQueue, normalise_features

TEST_SITE_COUNT = 3
RANDOM_TAP_COUNTS = (30, 60, 120, 240)
RANDOM_REPEAT_COUNT = 3
NEW_LABEL_EXTRA_TAPS = 1  # for the text field; the keys of the name are not counted
BACKGROUND_FRAME_COUNT = 16


@dataclass(frozen=True)
class FrameSet:
    features: Array
    labels: Array
    sites: Array
    numbers: Array

    def select_rows(self, rows: Array) -> "FrameSet":
        return FrameSet(*(values[rows] for values in vars(self).values()))


def load_frames(data_directory: Path, cache_directory: Path) -> FrameSet:
    """Return the default model's features of each frame's foreground, as a live camera finds it."""
    cache_path = cache_directory / "karoo_review.npz"
    if not cache_path.exists():
        engine = load_engine("ort", 1)
        schema = DataSchema(kind="image", shape=(224, 320, 3))
        trunk = load_model("small", schema, seed=0, options=RecipeOptions()).trunk
        extractor = engine.create_extractor(trunk)
        features, labels, sites, numbers = [], [], [], []
        with harness.create_temporary_directory() as root:
            extract_archive(data_directory / "camera_traps_karoo.tar", root)
            for site in sorted(root.iterdir()):
                paths = sorted(site.glob("*/*.jpg"), key=lambda path: path.name)
                recipe = trunk.architecture.recipe
                frames = [decode_frame(path.read_bytes(), ".jpg", recipe) for path in paths]
                camera = LiveCamera(engine, trunk, DataOptions(view="foreground"))
                camera.observe_frames(frames[:BACKGROUND_FRAME_COUNT])
                features += [extractor(camera.crop_frame(f)[0].pixels[None])[0] for f in frames]
                labels += [path.parent.name for path in paths]
                sites += [site.name] * len(paths)
                numbers += [int(path.stem.rpartition("IMAG")[2]) for path in paths]
        np.savez(cache_path, features=features, labels=labels, sites=sites, numbers=numbers)
    return FrameSet(**np.load(cache_path))


def fit_head(frames: FrameSet) -> Head:
    accumulator = SummaryAccumulator(frames.features.shape[1])
    labels = tuple(map(str, np.unique(frames.labels)))
    for label in labels:
        accumulator.add_samples(label, frames.features[frames.labels == label])
    return solve_head(accumulator.build_summary(), labels)


def measure_mean_recall(head: Head, test: FrameSet) -> float:
    predictions = np.array(head.labels)[head.compute_logits(test.features).argmax(axis=1)]
    recalls = [np.mean(predictions[test.labels == label] == label) for label in set(test.labels)]
    return float(np.mean(recalls))


def label_at_random(pool: FrameSet, test: FrameSet, rng: np.random.Generator) -> list[float]:
    """Return the mean recall after each of `RANDOM_TAP_COUNTS`, at one tap a frame."""
    order = rng.permutation(len(pool.labels))
    tap_costs = np.ones(len(order), int)
    tap_costs[np.unique(pool.labels[order], return_index=True)[1]] += NEW_LABEL_EXTRA_TAPS
    return [
        measure_mean_recall(fit_head(pool.select_rows(order[tap_costs.cumsum() <= taps])), test)
        for taps in RANDOM_TAP_COUNTS
    ]


def iter_queue_taps(pool: FrameSet) -> Iterator[tuple[int, dict[int, str]]]:
    """Yield the taps of each step that a person takes, and the labels that it gives, by row.

    Leaving out a tile of another species than its group's commonest is a tap. So is the group's
    label, unless the suggestion is right. One last tap confirms a page's right suggestions.
    """
    queue = ReviewQueue()
    for row, features in enumerate(pool.features):
        site, seconds = str(pool.sites[row]), float(pool.numbers[row])
        candidate = ReviewCandidate(str(row), site, seconds, "", *normalise_features(features), {})
        if queue.evaluate_admission(candidate).is_admitted:
            queue.add_candidate(candidate)
    given_labels: dict[int, str] = {}
    while groups := queue.build_groups():
        confirmed_labels: dict[int, str] = {}
        for group in groups:
            tile_labels = [str(pool.labels[int(tile[0].id)]) for tile in group.tiles]
            ((label, match_count),) = Counter(tile_labels).most_common(1)
            candidates = [
                candidate
                for tile, tile_label in zip(group.tiles, tile_labels, strict=True)
                if tile_label == label
                for candidate in tile
            ]
            queue.mark_reviewed(candidates, label)
            labels = {int(candidate.id): label for candidate in candidates}
            tap_count = len(tile_labels) - match_count
            if label == group.suggestion:
                confirmed_labels |= labels
                yield tap_count, {}
            else:
                is_new = label not in given_labels.values()
                yield tap_count + 1 + NEW_LABEL_EXTRA_TAPS * is_new, labels
            given_labels |= labels
        yield bool(confirmed_labels), confirmed_labels
        queue.label_counts = Counter(given_labels.values())
        queue.update_predictions("", fit_head(select_labelled(pool, given_labels)))


def select_labelled(pool: FrameSet, labels_by_row: dict[int, str]) -> FrameSet:
    frames = pool.select_rows(np.array(list(labels_by_row)))
    return replace(frames, labels=np.array(list(labels_by_row.values())))


def label_from_queue(pool: FrameSet, test: FrameSet) -> tuple[list[float], int, int]:
    """Return the mean recall after half of each of `RANDOM_TAP_COUNTS`, and two counts.

    Those are of the labelled frames, and of those that were folded under another species.
    """
    given_labels: dict[int, str] = {}
    recalls, total_tap_count = [], 0
    for tap_count, labels in iter_queue_taps(pool):
        total_tap_count += tap_count
        if total_tap_count > RANDOM_TAP_COUNTS[len(recalls)] // 2:
            recalls.append(measure_mean_recall(fit_head(select_labelled(pool, given_labels)), test))
            if len(recalls) == len(RANDOM_TAP_COUNTS):
                break
        given_labels |= labels
    error_count = sum(label != pool.labels[row] for row, label in given_labels.items())
    return recalls, len(given_labels), int(error_count)


def split_frames(frames: FrameSet, rng: np.random.Generator) -> tuple[FrameSet, FrameSet]:
    test_sites = rng.choice(np.unique(frames.sites), TEST_SITE_COUNT, replace=False)
    is_test = np.isin(frames.sites, test_sites)
    return frames.select_rows(~is_test), frames.select_rows(is_test)


def main() -> None:
    parser = harness.create_argument_parser(__doc__, with_cache=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(12), metavar="SEED")
    arguments = parser.parse_args()
    frames = load_frames(arguments.data, arguments.cache)
    random_recalls, queue_results = [], []
    for seed in arguments.seeds:
        rng = np.random.default_rng(seed)
        pool, test = split_frames(frames, rng)
        repeats = [label_at_random(pool, test, rng) for _ in range(RANDOM_REPEAT_COUNT)]
        random_recalls.append(np.mean(repeats, axis=0))
        queue_results.append(label_from_queue(pool, test))
    queue_recalls, frame_counts, error_counts = zip(*queue_results, strict=True)
    gains = np.array(queue_recalls) - random_recalls
    for index, tap_count in enumerate(RANDOM_TAP_COUNTS):
        print(
            f"random, {tap_count} taps: {np.mean(random_recalls, axis=0)[index]:.1%};"
            f" queue, {tap_count // 2} taps: {np.mean(queue_recalls, axis=0)[index]:.1%};"
            f" difference {gains[:, index].mean():+.1%}"
            f" ± {gains[:, index].std(ddof=1) / len(gains) ** 0.5:.1%} (standard error)"
        )
    print(f"{sum(error_counts)} of {sum(frame_counts)} frames were folded under another species")


if __name__ == "__main__":
    main()
