"""Tests of the feature cache, and of summaries that are updated by what changed."""

import os
import time

import numpy as np
import pytest

from opl.protocol import messages
from opl.trainers.core.model import Architecture, Model, Recipe, Trunk
from opl.trainers.core.result_cache import RequestCaches
from opl.trainers.core.resumable import run_to_completion
from opl.trainers.core.summary import Summary
from opl.trainers.data.catalog import Catalog
from opl.trainers.data.inventory import DataOptions
from opl.trainers.features import FeatureSource
from opl.trainers.request_handler import RequestHandler, SampleScope

LABELS = ("a", "b", "c")
WIDTH = 6


class IdentityEngine:
    """Uses each row as its own features, and counts the work."""

    extractor_count = 0
    sample_count = 0

    def create_extractor(self, trunk):
        self.extractor_count += 1
        return self.extract_features

    def extract_features(self, batch):
        self.sample_count += len(batch)
        return batch


def create_model(weight=0.0):
    recipe = Recipe(kind="rows", shape=(WIDTH,))
    architecture = Architecture(name="identity", recipe=recipe, width=WIDTH, blocks=())
    return Model.with_zero_head(Trunk(architecture, b"", {"weight": np.array([weight])}), LABELS)


class CachingNode:
    """A data directory of rows, with a catalog that keeps their features."""

    def __init__(self, directory, seed=0):
        self.rng = np.random.default_rng(seed)
        self.engine = IdentityEngine()
        self.data_directory = directory / "data"
        self.index_directory = directory / "index"
        for label in LABELS:
            (self.data_directory / label).mkdir(parents=True)
        self.catalog = Catalog(DataOptions(path=self.data_directory), self.index_directory)
        for label in LABELS * 40:
            self.add_sample(label)
        self.scan_files()

    def add_sample(self, label, scale=1.0):
        path = self.data_directory / label / f"{self.rng.integers(1 << 60)}.npy"
        np.save(path, (scale * self.rng.normal(3, 1, WIDTH)).astype(np.float32))
        return path

    def scan_files(self):
        list(self.catalog.scan_files())

    def list_cache_files(self, pattern):
        return sorted((self.index_directory / "features").glob(pattern))

    def run_request(self, request, shared=False, model=None):
        model = model or create_model()
        scope = SampleScope(self.catalog, model.trunk, shared, "", self.catalog.cache)
        handler = RequestHandler(self.engine, model, scope, RequestCaches(), self.rng)
        return run_to_completion(handler.handle_request(request, b"", 1 << 28))

    def check_summary(self, shared=False, held_out=False, labels=LABELS):
        """Compare the summary with one that is computed directly from the files."""
        request = messages.SummaryRequest(labels=labels, held_out=held_out)
        part = "held_out" if held_out else "train"
        samples = self.catalog.select_samples(
            create_model().trunk.architecture.recipe, b"", part=part, shared=shared, labels=labels
        )
        if not samples.labels:
            return
        reply, content = self.run_request(request, shared)
        summary = Summary.from_bytes(reply.counts, content, WIDTH)
        rows = samples.read_batch(np.arange(len(samples.keys))).astype(np.float64)
        groups = [rows[samples.targets == index] for index in range(len(samples.labels))]
        means = np.array([group.mean(axis=0) for group in groups])
        offsets = rows - means[samples.targets]
        assert summary.counts == dict(zip(samples.labels, map(len, groups), strict=True))
        np.testing.assert_allclose(summary.means, means, rtol=1e-6)
        scatter = (offsets.T @ offsets)[np.tri(WIDTH, dtype=bool)]
        np.testing.assert_allclose(summary.scatter, scatter, atol=1e-6 * scatter.max())


@pytest.fixture(autouse=True)
def _save_checkpoints_often(monkeypatch):
    monkeypatch.setattr("opl.trainers.features._MIN_CHECKPOINT_CHANGE_COUNT", 32)


@pytest.fixture
def node(tmp_path):
    node = CachingNode(tmp_path)
    node.check_summary()
    node.check_summary(held_out=True)
    node.engine = IdentityEngine()
    yield node
    node.catalog.close()


@pytest.mark.parametrize(("seed", "feature_bytes"), [(0, None), (2, 8192)])
def test_summary_equals_fresh_one_after_any_history(tmp_path, seed, feature_bytes):
    node = CachingNode(tmp_path, seed)
    rng = node.rng
    if feature_bytes:
        node.catalog.cache.features._max_feature_bytes = feature_bytes
    outlier_paths = []
    for _ in range(25):
        paths = sorted(node.data_directory.glob("*/*"))
        selected_paths = rng.choice(paths, min(rng.choice([1, 1, 20]), len(paths) - 1), False)
        label = rng.choice(LABELS)
        match rng.choice(["add", "add", "copy", "relabel", "delete", "outlier", "corrupt"]):
            case "add":
                for _ in range(rng.choice([1, 40])):
                    node.add_sample(label)
            case "copy":
                path = selected_paths[0]
                path.with_name(f"0{path.name}").write_bytes(path.read_bytes())
            case "relabel":
                for path in selected_paths:
                    path.rename(node.data_directory / label / path.name)
            case "delete":
                for path in [*selected_paths, *outlier_paths]:
                    path.unlink(missing_ok=True)
            case "outlier":
                outlier_paths.append(node.add_sample(label, 10.0 ** rng.integers(2, 12)))
            case "corrupt":
                for path in node.list_cache_files("*"):
                    content = bytearray(path.read_bytes())
                    content[rng.integers(len(content))] ^= 0xFF
                    path.write_bytes(content)
        if rng.random() < 0.5:
            node.catalog.close()
        node.scan_files()
        node.check_summary()
        node.check_summary(held_out=True)
        node.check_summary(shared=True, labels=LABELS[: rng.integers(1, 4)])
    node.catalog.close()


@pytest.mark.parametrize("scale", [1e2, 1e4, 1e9])
@pytest.mark.parametrize("is_deleted", [False, True])
def test_outlier_in_checkpoint_leaves_no_trace(node, scale, is_deleted):
    outlier_paths = [node.add_sample("a", scale) for _ in range(3)]
    for _ in range(40):
        node.add_sample("b")
    node.scan_files()
    node.check_summary()
    (node.data_directory / "outliers").mkdir()
    for path in outlier_paths:
        if is_deleted:
            path.unlink()
        else:
            path.rename(node.data_directory / "outliers" / path.name)
    node.scan_files()
    node.check_summary()


def test_only_new_sample_runs_through_trunk_after_restart(node):
    relabelled_path, deleted_path, *_ = sorted((node.data_directory / "a").iterdir())
    relabelled_path.rename(node.data_directory / "b" / relabelled_path.name)
    deleted_path.unlink()
    node.catalog.close()
    node.scan_files()
    node.check_summary()
    node.check_summary(shared=True)
    reply, _ = node.run_request(messages.EvaluationRequest())
    assert tuple(reply.labels) == LABELS
    assert node.engine.extractor_count == 0

    (checkpoint_path,) = node.list_cache_files("*.npz")
    checkpoint_content = checkpoint_path.read_bytes()
    node.add_sample("c")
    node.scan_files()
    node.check_summary()
    node.check_summary(held_out=True)
    assert node.engine.sample_count == 1
    assert checkpoint_path.read_bytes() == checkpoint_content


def test_features_of_deleted_sample_are_erased(node):
    path = next((node.data_directory / "a").iterdir())
    feature_bytes = np.load(path).tobytes()
    (database_path,) = node.list_cache_files("*.db")
    assert feature_bytes in database_path.read_bytes()
    path.unlink()
    node.scan_files()
    assert feature_bytes not in database_path.read_bytes()


def test_trained_trunk_is_cached_only_once_it_is_long_lived(node):
    paths = node.list_cache_files("*.db")
    request = messages.SummaryRequest(labels=LABELS)
    for weight in range(1, 12):
        node.run_request(request, model=create_model(weight))
        node.run_request(messages.EvaluationRequest(), model=create_model(weight))
    assert node.list_cache_files("*.db") == paths
    for path in node.list_cache_files("*.seen"):
        os.utime(path, (time.time() - 3600,) * 2)
    node.run_request(request, model=create_model(11))
    assert len(node.list_cache_files("*.db")) == 2


def test_interleaved_jobs_compute_each_sample_once(tmp_path):
    node = CachingNode(tmp_path)
    trunk = create_model().trunk
    samples = node.catalog.select_samples(trunk.architecture.recipe, b"", part="all", shared=False)
    rows = np.arange(len(samples.keys))
    sources = [FeatureSource(node.engine, trunk, node.catalog.cache, may_admit=True) for _ in "ab"]
    jobs = [source.get_features(samples, rows, 0.0) for source in sources]
    for job in jobs:
        next(job)  # finds that the cache is empty
    for job in jobs:
        np.testing.assert_array_equal(run_to_completion(job), samples.read_batch(rows))
    assert node.engine.sample_count == len(rows)
