"""Fuzz target for the payloads of wire messages: vectors, summaries and each part of a model."""

from functools import partial
from pathlib import Path

from benchmarks.fuzz import FuzzParser
from benchmarks.fuzz.onnx_mutator import mutate_model
from opl.protocol.shards import ModelManifest, ModelPartName, compute_digest
from opl.trainers.core import serialization
from opl.trainers.core.summary import (
    Summary,
    SummaryAccumulator,
    pack_compact_summary,
    unpack_compact_summary,
)
from opl.trainers.models.validation import validate_trunk
from tests.trainers.models.factories import (
    EXPORTED_MODELS_DIRECTORY,
    create_random_array,
    import_onnx_file,
)

MODEL_NAMES = ("sklearn_mlp_binary", "torchscript_signal_fixed", "dynamo_residual_dynamic")
FEATURE_COUNT = 3
VECTOR_SIZE = 8


def check_model_part(
    parts: dict[ModelPartName, bytes], part_name: ModelPartName, content: bytes
) -> None:
    """Replace one part of a valid model, then unpack and validate it as a neighbour does."""
    shards = {}

    def store_shard(shard: bytes) -> str:
        digest = compute_digest(shard)
        shards[digest] = shard
        return digest

    manifest = ModelManifest.from_parts({**parts, part_name: content}, store_shard)
    validate_trunk(serialization.unpack_model(manifest, shards.__getitem__).trunk)


def check_mutated_graph(parts: dict[ModelPartName, bytes], edits: bytes) -> None:
    check_model_part(parts, "graph", mutate_model(parts["graph"], edits))


def create_parsers(_scratch_directory: Path) -> list[FuzzParser]:
    accumulator = SummaryAccumulator(FEATURE_COUNT)
    accumulator.add_samples("cat", create_random_array(10, FEATURE_COUNT))
    summary = accumulator.build_summary()
    parsers = [
        FuzzParser(
            "vector",
            partial(serialization.unpack_bfloat16, size=VECTOR_SIZE),
            [serialization.pack_bfloat16(create_random_array(VECTOR_SIZE))],
        ),
        FuzzParser(
            "int8",
            partial(serialization.unpack_int8, size=VECTOR_SIZE),
            [serialization.pack_int8(create_random_array(VECTOR_SIZE))],
        ),
        FuzzParser(
            "compact",
            partial(unpack_compact_summary, summary.counts, width=FEATURE_COUNT, rank=1),
            [pack_compact_summary(summary, 1)],
        ),
        FuzzParser(
            "summary",
            partial(Summary.from_bytes, summary.counts, width=FEATURE_COUNT),
            [summary.to_bytes()],
        ),
    ]
    for name in MODEL_NAMES:
        model = import_onnx_file(EXPORTED_MODELS_DIRECTORY / f"{name}.onnx")
        parts = serialization.pack_model(model)
        parsers.append(FuzzParser(f"{name}-fields", partial(check_mutated_graph, parts), [b""]))
        parsers += [
            FuzzParser(f"{name}-{part_name}", partial(check_model_part, parts, part_name), [seed])
            for part_name, seed in parts.items()
            if seed
        ]
    return parsers
