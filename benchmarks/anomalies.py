"""Anomaly detection by real nodes that hold only normal samples.

    python -m benchmarks.anomalies DATA [--only NAME...] [--model M] [--pooled]

Three nodes share the normal samples, and the first classifies the test samples. With `--pooled`,
one node holds them all. For CWRU, the first 60% of each normal recording are the training windows.
"""

import tarfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks import harness
from opl.daemon.client import Sample

_NODE_COUNT = 3
_MVTEC_CATEGORIES = ("bottle", "carpet", "screw", "transistor")
_CWRU_TRAINING_FRACTION = 0.6


def measure_detector(
    name: str,
    data_paths: Sequence[Path],
    model_source: str | None,
    normal_samples: Sequence[Sample],
    faulty_samples: Sequence[Sample],
) -> float:
    """Run one node for each of `data_paths`, print its detection rates, and return its AUROC."""
    model_settings = {"model.source": model_source} if model_source else {}
    with harness.create_fleet("private") as daemons:
        for path in data_paths:
            daemons.add_node({"data.path": str(path), **model_settings})
        harness.run_until_settled(daemons)
        normal, faulty = (
            [daemons[0].client.predict(sample) for sample in samples]
            for samples in (normal_samples, faulty_samples)
        )
    differences = np.subtract.outer(
        [prediction["anomaly"] for prediction in faulty],
        [prediction["anomaly"] for prediction in normal],
    )
    auroc = float((np.sign(differences).mean() + 1) / 2)
    detection_rate, false_alarm_rate = (
        np.mean([prediction["unknown"] for prediction in group]) for group in (faulty, normal)
    )
    print(
        f"{name}: AUROC {auroc:.3f}, flagged {detection_rate:.1%} of {len(faulty)} faulty and "
        f"{false_alarm_rate:.1%} of {len(normal)} normal samples",
        flush=True,
    )
    return auroc


def measure_mvtec_category(
    data_directory: Path, category: str, node_count: int, model_source: str | None
) -> float:
    with (
        harness.create_temporary_directory() as root,
        tarfile.open(data_directory / "mvtec.tar") as archive,
    ):
        members = [member for member in archive if category in Path(member.name).parts]
        archive.extractall(root, members, filter="data")
        data_paths = [root / f"data{index}" for index in range(node_count)]
        training_paths = np.array(sorted(root.glob(f"{category}/train/good/*")))
        for data_path, paths in zip(
            data_paths, np.array_split(training_paths, node_count), strict=True
        ):
            (data_path / "good").mkdir(parents=True)
            for path in paths:
                path.rename(data_path / "good" / path.name)
        test_paths = sorted(root.glob(f"{category}/test/*/*"))
        normal_paths = [path for path in test_paths if path.parent.name == "good"]
        faulty_paths = [path for path in test_paths if path.parent.name != "good"]
        return measure_detector(category, data_paths, model_source, normal_paths, faulty_paths)


def measure_cwru(data_directory: Path, node_count: int, model_source: str | None) -> None:
    arrays = dict(np.load(data_directory / "cwru.npz"))
    windows = arrays["x"].astype(np.float32)
    is_normal = arrays["classes"][arrays["y"]] == "normal"
    training_parts, later_parts = [], []
    for load in np.unique(arrays["load"]):
        recording = windows[is_normal & (arrays["load"] == load)]
        training_count = int(_CWRU_TRAINING_FRACTION * len(recording))
        training_parts.append(recording[:training_count])
        later_parts.append(recording[training_count:])
    with harness.create_temporary_directory() as root:
        data_paths = [root / f"data{index}.npz" for index in range(node_count)]
        shares = np.array_split(np.concatenate(training_parts), node_count)
        for path, share in zip(data_paths, shares, strict=True):
            np.savez(path, x=share, y=np.zeros(len(share), int), classes=["normal"])
        later_windows = list(np.concatenate(later_parts))
        measure_detector("cwru", data_paths, model_source, later_windows, list(windows[~is_normal]))


def main() -> None:
    parser = harness.create_argument_parser(__doc__)
    names = (*_MVTEC_CATEGORIES, "cwru")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--model")
    parser.add_argument("--pooled", action="store_true")
    arguments = parser.parse_args()
    node_count = 1 if arguments.pooled else _NODE_COUNT
    aurocs = [
        measure_mvtec_category(arguments.data, category, node_count, arguments.model)
        for category in _MVTEC_CATEGORIES
        if category in arguments.only
    ]
    if aurocs:
        print(f"mvtec: mean AUROC {np.mean(aurocs):.3f}", flush=True)
    if "cwru" in arguments.only:
        measure_cwru(arguments.data, node_count, arguments.model)


if __name__ == "__main__":
    main()
