"""Fuzz target for the import of users' ONNX files, seeded with the output of real exporters."""

import shutil
from functools import partial
from pathlib import Path

from benchmarks.fuzz import FuzzParser
from benchmarks.fuzz.findings import MAX_INPUT_BYTES
from benchmarks.fuzz.onnx_mutator import mutate_model
from opl.trainers.models.export import export_model
from opl.trainers.models.import_passes.labels import collect_label_lists, select_labels
from opl.trainers.models.import_passes.mutable_graph import MutableGraph
from tests.trainers.models.factories import (
    EXPORTED_MODELS_DIRECTORY,
    create_random_array,
    import_onnx_file,
    write_onnx_file,
)

_SINGLE_SAMPLE_GRAPH = """(float[1, 3, 4, 4] x) => (float[3] y) {
    a = ImageScaler<scale = 0.5, bias = [1.0, 2.0, 3.0]>(x)  b = Conv(a, kernel)  m = ReduceMean(b)
    c = Sub(b, m)  d = Squeeze(c)  e = ReduceMax<axes = [1, 2], keepdims = 0>(d)
    y = MatMul(e, w) }"""


def import_model_bytes(path: Path, content: bytes) -> None:
    path.write_bytes(content)
    import_onnx_file(path)


def import_mutated_model(path: Path, model_bytes: bytes, edits: bytes) -> None:
    import_model_bytes(path, mutate_model(model_bytes, edits))


def parse_label_text(path: Path, content: bytes) -> None:
    """Read `content` both as the model's metadata and as a label file beside it."""
    path.with_name("labels.txt").write_bytes(content)
    metadata = {"names": content.decode(errors="replace")}
    for label_lists in (collect_label_lists(MutableGraph([], {}, {}, ""), metadata), []):
        assert len(set(select_labels(label_lists, path, 3, is_required=True))) == 3


def create_parsers(scratch_directory: Path) -> list[FuzzParser]:
    for weights_path in EXPORTED_MODELS_DIRECTORY.glob("*.data"):
        shutil.copy(weights_path, scratch_directory)
    seeds = [
        seed_path.read_bytes()
        for seed_path in sorted(EXPORTED_MODELS_DIRECTORY.glob("*.onnx"))
        if "forest" not in seed_path.name
    ]
    imported_model = import_onnx_file(EXPORTED_MODELS_DIRECTORY / "sklearn_mlp_binary.onnx")
    seeds.append(export_model(imported_model))
    metadata = {"Image.BitmapPixelFormat": "Bgr8", "names": "a,b,a"}
    weights = {"w": create_random_array(3, 3), "kernel": create_random_array(3, 3, 1, 1)}
    seed_path = scratch_directory / "seed.onnx"
    seeds.append(
        write_onnx_file(seed_path, _SINGLE_SAMPLE_GRAPH, 9, metadata, **weights).read_bytes()
    )
    small_seeds = [seed for seed in seeds if len(seed) < MAX_INPUT_BYTES]

    path = scratch_directory / "model.onnx"
    parsers = [FuzzParser("bytes", partial(import_model_bytes, path), small_seeds)]
    parsers += [
        FuzzParser(f"fields{index}", partial(import_mutated_model, path, seed), [b""])
        for index, seed in enumerate(seeds)
    ]
    (scratch_directory / "labels").mkdir()
    parse_labels = partial(parse_label_text, scratch_directory / "labels/model.onnx")
    label_seeds = [b"0 a\n1 b\n2 c\n", b"{0: 'a',\n1: 'b',\n2: 'a'}"]
    return [*parsers, FuzzParser("labels", parse_labels, label_seeds)]
