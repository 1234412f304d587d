"""Splitting models into shards, and the validation of manifests."""

import random

import pytest

from opl.protocol import limits
from opl.protocol import messages as m
from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import SHARD_BYTES
from opl.protocol.shards import ModelManifest, compute_digest
from tests.protocol.example_messages import MANIFEST, MODEL_PARTS


def build_parts(**sizes):
    """Return the parts of MANIFEST, with the given ones declared to have other sizes."""
    resized_parts = {
        part: {"size": size, "shards": ["0" * 64] * -(-size // SHARD_BYTES)}
        for part, size in sizes.items()
    }
    return MANIFEST.model_dump()["parts"] | resized_parts


@pytest.mark.parametrize("size", [0, 1, SHARD_BYTES, SHARD_BYTES + 1, 3 * SHARD_BYTES])
def test_part_round_trips_through_shards(size):
    weights = random.Random(size).randbytes(size)
    shards = {}

    def store_shard(shard):
        shards[compute_digest(shard)] = shard
        return compute_digest(shard)

    manifest = ModelManifest.from_parts(MODEL_PARTS | {"weights": weights}, store_shard)
    assert manifest.assemble_part("weights", shards.get) == weights
    assert max(map(len, shards.values())) <= SHARD_BYTES


def test_identical_shards_are_listed_once():
    manifest = ModelManifest.from_parts(
        MODEL_PARTS | {"weights": bytes(4 * SHARD_BYTES)}, compute_digest
    )
    assert manifest.digests.count(compute_digest(bytes(SHARD_BYTES))) == 1


def test_part_with_wrong_size_is_rejected():
    with pytest.raises(InvalidInputError, match="graph has 6 bytes, but its manifest states 1"):
        MANIFEST.assemble_part("graph", lambda _: b"longer")


@pytest.mark.parametrize(
    ("parts", "expected_error"),
    [
        ({}, "has no architecture"),
        (build_parts(graph=limits.MAX_GRAPH_BYTES + 1), "graph is over 4 MiB"),
        (build_parts(weights=limits.MAX_MODEL_BYTES), "the model is over 512 MiB"),
        (build_parts() | {"head": {"size": 1, "shards": []}}, "1 bytes must have 1 shards, got 0"),
    ],
)
def test_invalid_manifest_is_rejected(parts, expected_error):
    with pytest.raises(ValueError, match=expected_error):
        ModelManifest(parts=parts)


def test_largest_manifest_fits_one_message():
    manifest = ModelManifest(parts=build_parts(weights=limits.MAX_MODEL_BYTES - 100))
    assert len(m.ManifestMessage(manifest=manifest).model_dump_json()) < limits.MAX_MESSAGE_BYTES
