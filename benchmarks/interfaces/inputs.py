"""Synthetic inputs in two sizes: images, a model file, and a node's history."""

import time
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.config.settings import StorageSettings
from opl.daemon.storage.database import NodeDatabase
from opl.daemon.storage.metric_records import (
    Heat,
    NodeRecords,
    RecordedRole,
    RecordedStep,
    Score,
    Timing,
)
from opl.daemon.storage.node_store import NodeStore
from opl.trainers.models.builder import create_onnx_model
from opl.trainers.strategies.interface import LOCAL_HOLDER_ID, Promotion

IMAGES_PER_LABEL = 12  # a label is shared only if it has at least 10
_SECONDS_PER_DAY = 86_400
_RECORDS_PER_DAY = 100  # of each kind


class ConvolutionLayer(NamedTuple):
    channel_count: int
    kernel_size: int
    stride: int


@dataclass(frozen=True)
class WorkloadSize:
    """The dimensions of a node's data, model, peer group and history."""

    name: str
    label_count: int
    image_side: int  # pixels
    layers: tuple[ConvolutionLayer, ...]
    peer_count: int
    history_days: int

    @property
    def labels(self) -> list[str]:
        return [f"label {index:02}" for index in range(self.label_count)]

    @property
    def feature_count(self) -> int:
        return self.layers[-1].channel_count

    @property
    def record_count(self) -> int:
        return self.history_days * _RECORDS_PER_DAY


SMALL_WORKLOAD = WorkloadSize(
    name="small",
    label_count=10,
    image_side=32,
    layers=(ConvolutionLayer(16, 3, 2), ConvolutionLayer(32, 3, 2), ConvolutionLayer(64, 3, 2)),
    peer_count=2,
    history_days=1,
)
LARGE_WORKLOAD = WorkloadSize(
    name="large",
    label_count=100,
    image_side=224,
    # 45 MB of weights that need little computation, so that opl's own costs dominate. 2,048 is the
    # largest feature count for which a summary holds the full covariance.
    layers=(
        ConvolutionLayer(16, 4, 4),
        ConvolutionLayer(32, 3, 2),
        ConvolutionLayer(64, 3, 2),
        ConvolutionLayer(128, 3, 2),
        ConvolutionLayer(512, 3, 2),
        ConvolutionLayer(1024, 3, 4),
        ConvolutionLayer(1856, 1, 1),
        ConvolutionLayer(2048, 1, 1),
    ),
    peer_count=50,
    history_days=365,
)


def write_images(size: WorkloadSize, directory: Path, images_per_label: int, seed: int) -> Path:
    """Write JPEG files that are each the sum of their label's colour pattern and a random one."""
    patterns = np.random.default_rng(0).integers(0, 128, (size.label_count, 8, 8, 3), np.uint8)
    rng = np.random.default_rng(seed)
    for label, pattern in zip(size.labels, patterns, strict=True):
        (directory / label).mkdir(parents=True)
        for index in range(images_per_label):
            image = Image.fromarray(pattern + rng.integers(0, 128, pattern.shape, np.uint8))
            image = image.resize((size.image_side, size.image_side), Image.Resampling.BILINEAR)
            image.save(directory / label / f"{index}.jpg")
    return directory


def write_model(size: WorkloadSize, path: Path) -> Path:
    """Write an untrained ONNX classifier, as another tool would export it."""
    rng = np.random.default_rng(0)
    nodes, weights = [], []

    def add_layer(operator: str, *weight_shape: int, **attributes: object) -> None:
        inputs = [nodes[-1].output[0] if nodes else "image"]
        if weight_shape:
            scale = float(2 / np.prod(weight_shape[1:])) ** 0.5
            values = rng.standard_normal(weight_shape, np.float32) * scale
            weight_name = f"weight{len(weights)}"
            inputs.append(weight_name)
            weights.append(numpy_helper.from_array(values, weight_name))
        nodes.append(helper.make_node(operator, inputs, [f"result{len(nodes)}"], **attributes))

    input_channel_count = 3
    for channel_count, kernel_size, stride in size.layers:
        padding = (kernel_size - 1) // 2 if stride < 4 else 0
        weight_shape = channel_count, input_channel_count, kernel_size, kernel_size
        add_layer("Conv", *weight_shape, strides=[stride] * 2, pads=[padding] * 4)
        add_layer("Relu")
        input_channel_count = channel_count
    add_layer("GlobalAveragePool")
    add_layer("Flatten")
    add_layer("Gemm", size.label_count, size.feature_count, transB=1)
    graph_input = helper.make_tensor_value_info(
        "image", TensorProto.FLOAT, ["batch", 3, size.image_side, size.image_side]
    )
    graph_output = helper.make_tensor_value_info(
        nodes[-1].output[0], TensorProto.FLOAT, ["batch", size.label_count]
    )
    graph = helper.make_graph(nodes, size.name, [graph_input], [graph_output], weights)
    path.write_bytes(create_onnx_model(graph).SerializeToString())
    return path


def write_node_history(size: WorkloadSize, directory: NodeDirectory, peer_ids: list[str]) -> None:
    """Add events, metrics, old versions and peers' summaries to a stopped node with a model."""
    timestamps = np.linspace(0, size.history_days * _SECONDS_PER_DAY, size.record_count).tolist()
    _write_events(size, directory, timestamps)
    quotas = StorageSettings(history=size.record_count)
    with closing(NodeStore(directory, quotas)) as store:
        store.measurements.add_records(
            _build_records(size, peer_ids, timestamps), size.record_count
        )
        version = store.get_served_version()
        model = store.load_model(version.stored)
        for _ in range(quotas.versions):
            promotion = Promotion(model, "older", version.label_accuracies, {})
            store.promote_model(promotion, version.stored.origin)
        _write_peer_summaries(size, store, version.stored.trunk, peer_ids)


def _write_events(size: WorkloadSize, directory: NodeDirectory, timestamps: list[float]) -> None:
    """Insert one history event for each timestamp, shifted so that the last is the current time."""
    detail = f"{IMAGES_PER_LABEL * size.label_count} samples of {', '.join(size.labels[:10])}"
    start_time = time.time() - timestamps[-1]
    with closing(NodeDatabase(directory.database_path)) as database, database.begin_transaction():
        for timestamp in timestamps:
            row = start_time + timestamp, "summary", "peer 0", detail
            database.execute_query("INSERT INTO history VALUES (NULL, ?, ?, ?, ?)", *row)


def _write_peer_summaries(
    size: WorkloadSize, store: NodeStore, trunk_digest: str, peer_ids: list[str]
) -> None:
    """Store a noisy copy of the node's own summary for each peer."""
    rng = np.random.default_rng(0)
    source = replace(store.get_summary_sources(trunk_digest)[LOCAL_HOLDER_ID], version="1")
    local_summary = store.load_summary(trunk_digest, LOCAL_HOLDER_ID, size.feature_count)
    for peer_id in peer_ids:
        noise = 1 + 0.02 * rng.standard_normal(local_summary.means.shape, np.float32)
        summary = replace(local_summary, means=local_summary.means * noise)
        store.set_summary(trunk_digest, peer_id, (source, summary))


def _build_records(size: WorkloadSize, peer_ids: list[str], timestamps: list[float]) -> NodeRecords:
    timing_keys = product(
        range(len(peer_ids)), get_args(RecordedRole), get_args(RecordedStep), ("nominal", "fair")
    )
    timings = [
        Timing(
            at=timestamp,
            peer=peer_ids[index],
            name=f"peer {index}",
            role=role,
            step=step,
            thermal=thermal,
            count=10,
            seconds=1.0,
            sent=10**6,
            received=10**6,
        )
        for timestamp, (index, role, step, thermal) in zip(timestamps, timing_keys, strict=False)
    ]
    scores = (
        Score(timestamp, -version_index, label, 0.5 + version_index * label_index % 50 / 100)
        for version_index, timestamp in enumerate(timestamps[:: size.label_count])
        for label_index, label in enumerate(size.labels)
    )
    thermal_records = [
        Heat(timestamp, 50 + index % 20, "nominal", duty=1, load=index % 10 / 10)
        for index, timestamp in enumerate(timestamps)
    ]
    score_records = list(islice(scores, size.record_count))
    return NodeRecords("", "", "", timings, score_records, thermal_records)
