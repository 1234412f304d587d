"""Measures learning from fixed cameras, and from ordinary photos, on real nodes.

    python -m benchmarks.cameras DATA_DIRECTORY traps [--model NAME] [--orders SEED...]
    python -m benchmarks.cameras DATA_DIRECTORY scene [--model NAME]
    python -m benchmarks.cameras DATA_DIRECTORY photos [--model NAME]

traps: each of ten cameras holds three of seven species, and is tested on its frames of the others.
Order 0 has the labels sorted, and any other is the seed of a shuffle.
scene: one camera learns whether a zone is occupied, and is tested on later frames. Needs `av`.
photos: five nodes hold a fifth of the breeds in oxford_pets each.
"""

import csv
import math
import random
import shutil
import tarfile
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks import harness
from opl.daemon.api_types import Prediction
from opl.lab.daemons import DaemonProcess, LoopbackFleet
from opl.protocol.schema import DataSchema
from opl.trainers.camera.samples import CameraSource
from opl.trainers.core.model import Model
from opl.trainers.data.inventory import DataOptions
from opl.trainers.engines.load import load_engine
from opl.trainers.inference import Classifier
from opl.trainers.models.options import RecipeOptions
from opl.trainers.models.source import load_model

LABELS_PER_CAMERA = 3
PHOTO_NODE_COUNT = 5
POLL_INTERVAL_SECONDS = 3
RELEASED_DEFAULT_SOURCE = "hf:timm/mobilenetv3_small_100.lamb_in1k"
# Left, top, right and bottom, in pixels. A zone is occupied if the centre of a person is in it.
ZONES = ((0, 150, 256, 400), (600, 200, 768, 450), (380, 150, 520, 260))
SCENE_SIZE = (768, 576)
SCENE_TRAINING_FRAMES = range(0, 480, 2)
SCENE_TEST_FRAMES = range(500, 795, 2)


def extract_archive(path: Path, output_directory: Path) -> Path:
    with tarfile.open(path) as archive:
        archive.extractall(output_directory, filter="data")
    return output_directory


def add_node(
    daemons: LoopbackFleet, paths: Iterable[Path], settings: Mapping[str, Any]
) -> DaemonProcess:
    """Add a node with copies of `paths`, each labelled by the name of its directory."""
    data_directory = daemons.root / f"data{len(daemons)}"
    for path in paths:
        (data_directory / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, data_directory / path.parent.name)
    return daemons.add_node({"data.path": str(data_directory), "engine.threads": 1, **settings})


def wait_until_learned(daemons: LoopbackFleet) -> None:
    # Frequent status requests to ten nodes would take the CPU from their low-priority workers.
    harness.run_until_settled(daemons, on_poll=lambda _: time.sleep(POLL_INTERVAL_SECONDS))


def predict_files(daemon: DaemonProcess, paths: Iterable[Path]) -> dict[Path, Prediction]:
    """Classify `paths` in the order of their names, which is the order of recording."""
    return {path: daemon.client.predict(path) for path in sorted(paths, key=lambda path: path.name)}


def compute_mean_recall(predictions: Mapping[Path, Prediction]) -> float:
    outcomes: dict[str, list[bool]] = {}
    for path, prediction in predictions.items():
        outcomes.setdefault(path.parent.name, []).append(prediction["label"] == path.parent.name)
    return mean(map(mean, outcomes.values()))


def measure_frame_cost(daemon: DaemonProcess, data_directory: Path, paths: list[Path]) -> str:
    """Report the CPU time from a file's bytes to its label, beside that of the released default."""
    engine = load_engine("ort", 1)
    model = daemon.load_served_model()
    schema = DataSchema(kind="image", shape=(224, 224, 3))
    trunk = load_model(RELEASED_DEFAULT_SOURCE, schema, seed=0, options=RecipeOptions()).trunk
    recipe = trunk.architecture.recipe.model_copy(update={"framing": "centre"})
    trunk = replace(trunk, architecture=trunk.architecture.model_copy(update={"recipe": recipe}))
    source = CameraSource(DataOptions(path=data_directory), daemon.directory.index_path)
    classifiers = (
        Classifier(engine, model, source),
        Classifier(engine, Model.with_zero_head(trunk, model.head.labels)),
    )
    seconds: tuple[list[float], ...] = ([], [])
    for path in paths:
        for classifier, classifier_seconds in zip(classifiers, seconds, strict=True):
            start_time = time.thread_time()
            classifier.classify_file(path.read_bytes(), path.suffix, ())
            classifier_seconds.append(time.thread_time() - start_time)
    current, released = (1000 * mean(values[1:]) for values in seconds)
    return f"{current:.1f} ms a frame, {current / released:.1f} times the released {released:.1f}"


def measure_traps(frames_directory: Path, settings: Mapping[str, Any], order: int) -> str:
    labels = sorted({path.name for path in frames_directory.glob("*/*")})
    if order:
        random.Random(order).shuffle(labels)
    with harness.create_fleet("private") as daemons:
        test_paths = []
        for index, site in enumerate(sorted(frames_directory.iterdir())):
            first = LABELS_PER_CAMERA * index
            held = {labels[(first + offset) % len(labels)] for offset in range(LABELS_PER_CAMERA)}
            paths = sorted(site.glob("*/*.jpg"))
            add_node(daemons, (path for path in paths if path.parent.name in held), settings)
            test_paths.append([path for path in paths if path.parent.name not in held])
        wait_until_learned(daemons)
        statuses = [daemon.client.status() for daemon in daemons]
        conflict_count = sum(
            "resembles" in peer["note"] for daemon in daemons for peer in daemon.client.peers()
        )
        predictions: dict[Path, Prediction] = {}
        for daemon, paths in zip(daemons, test_paths, strict=True):
            predictions |= predict_files(daemon, paths)
        cost = measure_frame_cost(daemons[0], daemons.root / "data0", test_paths[0])
    results = predictions.values()
    estimates = [
        accuracy
        for status in statuses
        for label, accuracy in status["model"]["accuracy"].items()
        if label not in status["data"]["labels"]
    ]
    return (
        f"mean recall {compute_mean_recall(predictions):.1%} on {len(results)} frames;"
        f" mean score {mean(result['score'] for result in results):.1%};"
        f" status {mean(estimates or [math.nan]):.1%} for the labels that a node lacks;"
        f" unknown {mean(result['unknown'] for result in results):.1%};"
        f" with a box {mean(bool(result['box']) for result in results):.1%};"
        f" {conflict_count} label conflicts; {cost}"
    )


def write_scene_frames(data_directory: Path, zone: tuple[int, ...], root: Path) -> dict[int, Path]:
    """Write the frames that the scene task uses into a directory for each label."""
    import av

    left, top, right, bottom = zone
    with (data_directory / "pets09_s2l1.csv").open() as table:
        occupied_indices = {
            int(row["frame"])
            for row in csv.DictReader(table)
            if left < float(row["x"]) + float(row["width"]) / 2 < right
            and top < float(row["y"]) + float(row["height"]) / 2 < bottom
        }
    paths = {}
    with av.open(data_directory / "pets09_s2l1.mp4") as video:
        for index, frame in enumerate(video.decode(video=0)):
            if index in SCENE_TRAINING_FRAMES or index in SCENE_TEST_FRAMES:
                label = "occupied" if index in occupied_indices else "clear"
                paths[index] = root / label / f"{index:04}.jpg"
                paths[index].parent.mkdir(exist_ok=True)
                frame.to_image().save(paths[index], quality=90)
    return paths


def measure_scene(data_directory: Path, settings: Mapping[str, Any], zone: tuple[int, ...]) -> str:
    region = [pixels / size for pixels, size in zip(zone, SCENE_SIZE * 2, strict=True)]
    choices = {
        "auto": {},
        "frame": {"data.view": "frame"},
        "foreground": {"data.view": "foreground"},
        "the zone as region": {"data.region": region},
    }
    reports = []
    with harness.create_temporary_directory() as root:
        paths = write_scene_frames(data_directory, zone, root)
        for name, choice in choices.items():
            with harness.create_fleet("private") as daemons:
                daemon = add_node(daemons, map(paths.get, SCENE_TRAINING_FRAMES), settings | choice)
                wait_until_learned(daemons)
                predictions = predict_files(daemon, map(paths.get, SCENE_TEST_FRAMES))
            reports.append(f"{name} {compute_mean_recall(predictions):.1%}")
    return ", ".join(reports)


def measure_photos(photos_directory: Path, settings: Mapping[str, Any]) -> str:
    label_directories = sorted((photos_directory / "train").iterdir())
    with harness.create_fleet("private") as daemons:
        for index in range(PHOTO_NODE_COUNT):
            directories = label_directories[index::PHOTO_NODE_COUNT]
            add_node(daemons, (path for entry in directories for path in entry.iterdir()), settings)
        wait_until_learned(daemons)
        predictions = predict_files(daemons[0], photos_directory.glob("test/*/*"))
    box_count = sum(bool(prediction["box"]) for prediction in predictions.values())
    return f"{compute_mean_recall(predictions):.1%} of {len(predictions)}; {box_count} cropped"


def main() -> None:
    parser = harness.create_argument_parser(__doc__)
    parser.add_argument("task", choices=("traps", "scene", "photos"))
    parser.add_argument("--model", help="small, large or another model source")
    parser.add_argument("--orders", type=int, nargs="+", default=[0], metavar="SEED")
    arguments = parser.parse_args()
    settings = {"model.source": arguments.model} if arguments.model else {}
    with harness.create_temporary_directory() as root:
        if arguments.task == "traps":
            extract_archive(arguments.data / "camera_traps_karoo.tar", root)
            for order in arguments.orders:
                print(f"order {order}: {measure_traps(root, settings, order)}", flush=True)
        elif arguments.task == "scene":
            for zone in ZONES:
                print(f"zone {zone}: {measure_scene(arguments.data, settings, zone)}", flush=True)
        else:
            extract_archive(arguments.data / "oxford_pets.tar", root)
            print(measure_photos(root, settings))


if __name__ == "__main__":
    main()
