"""The on-disk cache of a tree's features."""

import errno
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from opl.daemon.scanning import scanned
from opl.protocol.errors import StorageError
from opl.protocol.schema import DataSchema
from opl.trainers.data.inventory import DataOptions
from opl.trainers.engines.load import load_engine
from opl.trainers.models.builtin import build_builtin_trunk
from opl.trainers.tree.features import _format_cache_name, extract_tree_features
from opl.trainers.tree.segments import CutPoint, find_cut_points

TRUNK = build_builtin_trunk("mlp", DataSchema(kind="rows", shape=(5,)), 0)


@pytest.fixture
def catalog(tmp_path):
    rows = np.random.default_rng(0).normal(size=(100, 5)).astype(np.float32)
    np.savez(tmp_path / "data.npz", x=rows, y=np.arange(100) % 2)
    with closing(scanned(DataOptions(path=tmp_path / "data.npz"), tmp_path / "index")) as catalog:
        yield catalog


def extract_last_level(catalog, cache_directory):
    features = extract_tree_features(
        load_engine("ort", 1),
        TRUNK,
        find_cut_points(TRUNK),
        catalog,
        cache_directory,
        on_progress=lambda fraction: None,
    )
    return features.levels[-1].copy()


def test_cache_file_name_is_stable():
    trunk = SimpleNamespace(digest="0" * 64)
    cuts = [CutPoint("relu1", (8, 4, 4)), CutPoint("features", (32,))]
    assert (
        _format_cache_name(trunk, cuts, np.array([0, 72, 104])) == "features-468d7ab178018832.npy"
    )


@pytest.mark.parametrize("size_bytes", [0, 20, 1000])
def test_truncated_cache_is_rebuilt(catalog, tmp_path, size_bytes):
    expected = extract_last_level(catalog, tmp_path)
    (path,) = tmp_path.glob("features-*.npy")
    path.write_bytes(path.read_bytes()[:size_bytes])
    assert np.array_equal(extract_last_level(catalog, tmp_path), expected)


def test_unreadable_cache_is_reported_and_kept(catalog, tmp_path, monkeypatch):
    extract_last_level(catalog, tmp_path)
    (path,) = tmp_path.glob("features-*.npy")
    inode = path.stat().st_ino

    def raise_io_error(path, mmap_mode):
        raise OSError(errno.EIO, "Input/output error", str(path))

    monkeypatch.setattr(np, "load", raise_io_error)
    with pytest.raises(StorageError, match=f"{path.name}: Input/output error"):
        extract_last_level(catalog, tmp_path)
    assert path.stat().st_ino == inode
