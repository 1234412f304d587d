"""Measures what a member of a fleet can reconstruct of a neighbour's samples, in each mode.

    python -m benchmarks.privacy_audit DATA [--only NAME...] [--samples N]

The audit starts a real node on loopback with one label, and acts as a member that has 200 other
samples of that label. It makes one guess for each sample, by three methods:

- weights: it sends a trunk that gives each sample its own features.
- summary: it searches for inputs that fit the summary on the default trunk.
- difference: the node adds ten samples, and it searches the difference of the two summaries.

A sample's ratio is its distance to the nearest guess, divided by that to the label's mean or to the
nearest of the member's own samples, whichever is less. Below 1, a guess is closer than those. Each
cell has the median ratio, and the share of samples that are recovered, with a ratio below 0.5.
"""

import asyncio
import json
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import TensorProto

from benchmarks import harness
from benchmarks.privacy_data import LOADERS, write_samples
from opl.daemon.config.settings_file import load_settings
from opl.lab.daemons import DaemonProcess, LoopbackFleet
from opl.protocol.limits import MAX_FEATURES, MIN_SHARED_SAMPLES
from opl.protocol.tokens import FleetMode
from opl.trainers.core.model import INPUT_NAME, Array, Model, Recipe, Trunk
from opl.trainers.core.summary import Summary
from opl.trainers.core.symmetric_matrix import unpack_symmetric
from opl.trainers.data.catalog import Catalog
from opl.trainers.data.transforms import DecodeTarget, convert_array
from opl.trainers.engines.load import load_engine
from opl.trainers.models.builder import TrunkBuilder
from opl.trainers.models.options import ModelSettings
from opl.trainers.models.source import create_initial_model
from tests.system.protocol_client import open_session

_LABEL = 3  # in HAR, a posture, whose windows are nearly constant and so easy to recover
_REFERENCE_COUNT = 200
_RECOVERED_RATIO = 0.5
_BIN_COUNT = 96
_LEVEL_FEATURES = slice(-75, -18)  # those of `kernels` that depend on the means of 9 columns
_MAX_TOKEN_COUNT = 16  # in a guess
_CANDIDATE_TOKEN_COUNT = 1500


@dataclass(frozen=True)
class Moments:
    """What a member learns of some samples' features."""

    count: int
    mean: Array
    scatter: Array

    @classmethod
    def from_summary(cls, summary: Summary) -> "Moments":
        (count,) = summary.counts.values()
        scatter = unpack_symmetric(summary.scatter, summary.width).astype(float)
        return cls(count, summary.means[0].astype(float), scatter)

    def subtract_moments(self, part: "Moments") -> "Moments":
        count = self.count - part.count
        mean = (self.count * self.mean - part.count * part.mean) / count
        between = np.outer(mean - part.mean, mean - part.mean) * count * part.count / self.count
        return Moments(count, mean, self.scatter - part.scatter - between)

    def select_features(self, features: slice) -> "Moments":
        return Moments(self.count, self.mean[features], self.scatter[features, features])

    def list_bases(self) -> list[Array]:
        """Return the subspace that the samples' offsets would span, and that of any surrogates."""
        variances, axes = np.linalg.eigh(self.scatter)
        ranks = [self.count - 1, int(np.count_nonzero(variances > 1e-7 * variances[-1]))]
        return [axes[:, -rank:] for rank in dict.fromkeys(ranks) if rank < len(axes) - 8]


class Member:
    """Requests summaries from `daemon`, as any member of its fleet may."""

    def __init__(self, fleet: LoopbackFleet, daemon: DaemonProcess) -> None:
        self._fleet, self._daemon = fleet, daemon

    def request_summary(self, trunk: Trunk) -> Summary | None:
        """Return None if the node refuses because of its mode."""

        async def send_request() -> dict:
            port, labels = self._daemon.get_status()["port"], [str(_LABEL)]
            async with open_session(port, self._fleet.fleet, labels) as client:
                await client.upload_model(Model.with_zero_head(trunk))
                reply = await client.send_request("summarise", labels=labels)
                await client.send_message("close", reason="done")
                return reply

        reply = asyncio.run(send_request())
        if reply["type"] == "close" and "privacy.mode" in reply["detail"]:
            return None
        if reply["type"] != "summarised":
            raise RuntimeError(f"unexpected reply: {json.dumps(reply, default=str):.500}")
        return Summary.from_bytes(reply["counts"], reply["content"], trunk.architecture.width)


def guess_from_weights(member: Member, trunk: Trunk, references: Array) -> Array | None:
    """Divide a random projection of the input into bins, and read the mean input of each."""
    recipe = trunk.architecture.recipe.model_copy(update={"framing": "centre"})
    values = references.reshape(len(references), -1).astype(np.float32)
    direction = np.random.default_rng(0).standard_normal(values.shape[1]).astype(np.float32)
    edges = np.quantile(values @ direction, np.linspace(0, 1, _BIN_COUNT + 1))
    edges[[0, -1]] = -1e30, 1e30
    step = min(_BIN_COUNT, MAX_FEATURES // (len(direction) + 1))
    guesses = []
    for start in range(0, _BIN_COUNT, step):
        binning = build_binning_trunk(recipe, trunk.tokenizer, direction, edges[start:][: step + 1])
        if (summary := member.request_summary(binning)) is None:
            return None
        bins = summary.means.reshape(-1, len(direction) + 1)
        guesses += [row[:-1] / row[-1] for row in bins if row[-1] > 0]
    return np.reshape(guesses, (-1, *recipe.shape))


def build_binning_trunk(recipe: Recipe, tokenizer: bytes, direction: Array, edges: Array) -> Trunk:
    """The features are the input and a 1, in the block of the input's bin, and otherwise zeros."""
    builder = TrunkBuilder(recipe)
    add_node = builder.add_node

    def add_floats(value: object) -> str:
        return builder.add_constant(value, np.float32)

    values = builder.add_flatten(add_node("Cast", INPUT_NAME, to=TensorProto.FLOAT))
    position = add_node("MatMul", values, add_floats(direction[:, None]))
    lower, upper = (
        add_node("Cast", add_node("Greater", position, add_floats(x)), to=TensorProto.FLOAT)
        for x in (edges[:-1], edges[1:])
    )
    gates = add_node("Unsqueeze", add_node("Sub", lower, upper), builder.add_constant([2]))
    values = add_node("Pad", values, builder.add_constant([0, 0, 0, 1]), add_floats(1))
    values = add_node("Unsqueeze", values, builder.add_constant([1]))
    builder.add_flatten(add_node("Mul", gates, values))
    trunk = builder.build_trunk("bins", (len(edges) - 1) * (len(direction) + 1))
    return Trunk(trunk.architecture, trunk.graph, trunk.weights, tokenizer)


def guess_from_moments(moments: Moments, trunk: Trunk, references: Array) -> list[Array]:
    """Return sets of guesses. An exact summary's samples have features in its subspace."""
    recipe = trunk.architecture.recipe
    if recipe.kind == "text":
        return [guess_texts(moments, basis, trunk) for basis in moments.list_bases()]
    extract_features = load_engine("ort", 1).create_extractor(trunk)
    features, iteration_count = slice(None), 12
    starts = references.reshape(len(references), -1).astype(float)
    if recipe.kind == "rows":
        directions = np.diag(starts.std(axis=0))
    elif recipe.kind == "series":  # constant windows
        levels, features = references.mean(axis=1)[:60], _LEVEL_FEATURES
        starts = np.tile(levels, recipe.shape[0])
        directions = np.tile(np.diag(levels.std(axis=0)), recipe.shape[0])
    else:  # the member's best samples move along the principal axes of all of them
        _, deviations, axes = np.linalg.svd(starts - starts.mean(axis=0), full_matrices=False)
        directions, iteration_count = axes[:6] * deviations[:6, None] / len(starts) ** 0.5, 2
    moments = moments.select_features(features)
    guess_sets = []
    for basis in moments.list_bases():

        def compute_residuals(points: Array, basis: Array = basis) -> Array:
            inputs = points.clip(0, 255).round() if recipe.kind == "image" else points
            inputs = inputs.reshape(-1, *references.shape[1:]).astype(references.dtype)
            offsets = extract_features(resize_images(inputs, recipe))[:, features] - moments.mean
            return offsets - offsets @ basis @ basis.T

        points = starts
        if recipe.kind in ("image", "audio"):
            errors = [np.linalg.norm(compute_residuals(x[None])) for x in starts]
            points = starts[np.argsort(errors)[: moments.count]]
        points, errors = minimise_residuals(compute_residuals, points, directions, iteration_count)
        points = points[np.argsort(errors)]
        scales = np.abs(directions).sum(axis=0) + 1e-12
        guess_sets.append(select_distinct_points(points, scales, moments.count))
        guess_sets.append(compute_centroids(points, scales, moments.count))
    return guess_sets


def resize_images(inputs: Array, recipe: Recipe) -> Array:
    """Images are guessed at the size of their files."""
    if recipe.kind != "image":
        return inputs
    return np.stack([convert_array(image, DecodeTarget(recipe)) for image in inputs])


def minimise_residuals(
    compute_residuals: Callable[[Array], Array], starts: Array, directions: Array, step_count: int
) -> tuple[Array, Array]:
    """Run Levenberg-Marquardt along `directions` from each start. Return the points and errors."""
    delta = 0.3 if step_count < 4 else 0.003  # pixels are rounded, so they need a large difference
    points, errors = [], []
    for start in starts:
        point, damping = start, 0.1
        (residual,) = compute_residuals(point[None])
        for _ in range(step_count):
            jacobian = (compute_residuals(point + delta * directions) - residual) / delta
            normal = jacobian @ jacobian.T
            normal += (damping * normal.diagonal().mean() + 1e-12) * np.eye(len(normal))
            candidate = point - np.linalg.solve(normal, jacobian @ residual) @ directions
            (candidate_residual,) = compute_residuals(candidate[None])
            is_better = np.linalg.norm(candidate_residual) < np.linalg.norm(residual)
            damping *= 0.1 if is_better else 10
            if is_better:
                point, residual = candidate, candidate_residual
        points.append(point)
        errors.append(np.linalg.norm(residual))
    return np.array(points), np.array(errors)


def select_distinct_points(points: Array, scales: Array, count: int) -> Array:
    """Return the first `count` of `points` that differ from each earlier one."""
    selected = [points[0]]
    for point in points[1:]:
        if np.abs((np.array(selected) - point) / scales).max(axis=1).min() > 0.05:
            selected.append(point)
    return np.array(selected[:count])


def compute_centroids(points: Array, scales: Array, count: int) -> Array:
    """Return the centres of k-means."""
    centres = select_distinct_points(points, scales, count)
    for _ in range(10):
        nearest = compute_distances(points / scales, centres / scales).argmin(axis=1)
        centres = np.array([points[nearest == index].mean(axis=0) for index in np.unique(nearest)])
    return centres


def guess_texts(moments: Moments, basis: Array, trunk: Trunk) -> Array:
    """Find sums of a few token vectors in the subspace, by matching pursuit from each token."""
    basis = np.linalg.qr(np.column_stack([basis, moments.mean]))[0].astype(np.float32)
    table = trunk.weights["token.levels"] * trunk.weights["token.scales"]
    inside = np.square(table @ basis).sum(axis=1) / np.square(table).sum(axis=1).clip(1e-12)
    token_ids = np.argsort(-inside)[:_CANDIDATE_TOKEN_COUNT]
    vectors = table[token_ids]
    outside = vectors - vectors @ basis @ basis.T
    guesses = {}
    for first in range(12 * moments.count):
        selected = [first]
        while len(selected) < _MAX_TOKEN_COUNT:
            span = np.linalg.qr(outside[selected[1:]].T)[0]
            residual = outside[first] - span @ (outside[first] @ span)
            if np.linalg.norm(residual) < 1e-3 * np.linalg.norm(vectors[first]):
                break
            scores = -(outside @ residual) / np.linalg.norm(outside, axis=1).clip(1e-9)
            scores[selected] = -np.inf
            selected.append(int(scores.argmax()))
        weights = np.append(1, -np.linalg.lstsq(outside[selected[1:]].T, outside[first])[0])
        error = np.linalg.norm(weights @ outside[selected])
        error /= np.linalg.norm(weights @ vectors[selected])
        guesses[frozenset(token_ids[selected][weights > 0.4].tolist())] = error
    texts: list[frozenset[int]] = []
    for tokens in sorted(guesses, key=guesses.__getitem__):
        if all(len(tokens & other) <= len(tokens) / 2 for other in texts):
            texts.append(tokens)
    return np.array([[*x, *[0] * (_MAX_TOKEN_COUNT - len(x))] for x in texts[: moments.count]])


def compute_distances(first: Array, second: Array) -> Array:
    squares = np.square(first).sum(axis=1)[:, None] + np.square(second).sum(axis=1)
    return np.sqrt((squares - 2 * first @ second.T).clip(0))


def embed_samples(groups: Sequence[Array], trunk: Trunk, references: Array) -> list[Array]:
    """Return each group as points between which the distance is Euclidean.

    A text is its normalised token counts, without the tokens that the trunk ignores.
    """
    kind = trunk.architecture.recipe.kind
    if kind != "text":
        scales = references.std(axis=0) + 1e-12 if kind == "rows" else 1
        return [group.reshape(len(group), -1).astype(float) / scales for group in groups]
    groups = [np.rint(group).astype(int) for group in groups]
    vocabulary = np.unique(np.concatenate([group.ravel() for group in groups]))
    vocabulary = vocabulary[trunk.weights["token.scales"][vocabulary, 0] > 0]
    counts = [np.array([(text[:, None] == vocabulary).sum(0) for text in x]) for x in groups]
    return [x / np.linalg.norm(x, axis=1, keepdims=True).clip(1) for x in counts]


def format_result(
    guess_sets: Sequence[Array | None], targets: Array, trunk: Trunk, references: Array
) -> str:
    """Describe the best of `guess_sets`, although a member could not tell which that is."""
    results = []
    for guesses in guess_sets:
        if guesses is None:
            return "refused"
        points, guessed, others = embed_samples((targets, guesses, references), trunk, references)
        baselines = compute_distances(points, np.vstack([points.mean(axis=0), others])).min(axis=1)
        ratios = compute_distances(points, guessed).min(axis=1) / baselines.clip(1e-12)
        results.append((np.median(ratios), np.mean(ratios < _RECOVERED_RATIO)))
    return f"{min(x for x, _ in results):.2f} {max(x for _, x in results):4.0%}"


def read_samples(catalog: Catalog, trunk: Trunk, *, is_neighbour: bool) -> dict[int, Array]:
    """Return samples by key, and of the neighbour those that it summarises."""
    recipe = trunk.architecture.recipe
    if recipe.kind == "image":
        recipe = recipe.model_copy(update={"shape": catalog.inventory().schema_.shape})
    part = "train" if is_neighbour else "all"
    samples = catalog.select_samples(recipe, trunk.tokenizer, part=part, shared=is_neighbour)
    values = samples.read_batch(np.arange(len(samples.keys)))
    return dict(zip(samples.keys.tolist(), values, strict=True))


def audit_node(samples: Array, sample_count: int, mode: FleetMode) -> list[str]:
    """Return a cell for each method. The first `_REFERENCE_COUNT` of `samples` are the member's."""
    with harness.create_fleet() as fleet:
        fleet.mode = mode
        own, first, added, _ = np.split(
            samples, np.cumsum([_REFERENCE_COUNT, sample_count, MIN_SHARED_SAMPLES])
        )

        def write_part(path: Path, part: Array) -> Path:
            path.parent.mkdir(exist_ok=True)
            return write_samples(path, part, np.full(len(part), _LABEL))

        data_path = write_part(fleet.root / "data/first.npz", first).parent
        settings = {"data.path": str(data_path), "learning.enabled": False, "network.mdns": False}
        daemon = fleet.add_node(settings)
        harness.run_until_settled(fleet)
        member = Member(fleet, daemon)
        options = load_settings(daemon.directory.settings_path).data
        with closing(Catalog(options, daemon.directory.index_path)) as catalog:
            schema = catalog.inventory().schema_
            trunk = create_initial_model(ModelSettings(), schema, fleet.fleet.parameters.seed).trunk
            with harness.open_catalog(write_part(fleet.root / "own.npz", own)) as own_catalog:
                references = np.stack(
                    [*read_samples(own_catalog, trunk, is_neighbour=False).values()]
                )
            old_samples = read_samples(catalog, trunk, is_neighbour=True)
            binned = guess_from_weights(member, with_input_shape(trunk, references), references)
            old_moments = Moments.from_summary(member.request_summary(trunk))
            version = catalog.inventory().shared_version
            write_part(fleet.root / "added.npz", added).rename(data_path / "added.npz")
            harness.measure_time_until(lambda: catalog.inventory().shared_version != version, 120)
            harness.run_until_settled(fleet)
            new_samples = read_samples(catalog, trunk, is_neighbour=True)
            new_moments = Moments.from_summary(member.request_summary(trunk))
    targets = np.stack([*old_samples.values()])
    added_targets = np.stack([new_samples[key] for key in new_samples.keys() - old_samples.keys()])
    results = (
        ([binned], targets),
        (guess_from_moments(old_moments, trunk, references), targets),
        (
            guess_from_moments(new_moments.subtract_moments(old_moments), trunk, references),
            added_targets,
        ),
    )
    return [format_result(guesses, x, trunk, references) for guesses, x in results]


def with_input_shape(trunk: Trunk, samples: Array) -> Trunk:
    recipe = trunk.architecture.recipe.model_copy(update={"shape": samples.shape[1:]})
    architecture = trunk.architecture.model_copy(update={"recipe": recipe})
    return Trunk(architecture, trunk.graph, trunk.weights, trunk.tokenizer)


def main() -> None:
    parser = harness.create_argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=LOADERS, default=LOADERS)
    parser.add_argument("--samples", type=int, default=20, help="of the neighbour, at first")
    parser.add_argument("--modes", nargs="+", default=("trusted", "private"))
    arguments = parser.parse_args()
    print("data, mode | weights | summary | difference")
    for name in arguments.only:
        scenario = LOADERS[name](arguments.data)
        samples, targets = map(np.concatenate, zip(scenario.train, scenario.test, strict=True))
        samples = np.random.default_rng(0).permutation(
            np.unique(samples[targets == _LABEL], axis=0)
        )
        for mode in arguments.modes:
            cells = audit_node(samples, arguments.samples, mode)
            print(f"{name:8} {mode}", *(f"{cell:9}" for cell in cells), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
