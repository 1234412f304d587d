"""The program that does the benchmark's work, so that each measurement has a process of its own.

Its arguments are a kind of data or `training`, a duration in seconds, a number of threads, and
`engine.device`. For a kind of data, it prints the figures of the default model as JSON. For
`training`, it prints the monotonic time at the end of each step.
"""

import json
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import cast

from opl.cli.diagnostics.engine_probe import prepare_training
from opl.cli.diagnostics.trial_sample import (
    TRIAL_AUDIO_RATE_HZ,
    TRIAL_AUDIO_SECONDS,
    create_trial_sample,
)
from opl.protocol.schema import DataKind, DataSchema
from opl.trainers.core.model import Array
from opl.trainers.data.inputs import decode_input
from opl.trainers.data.sound import infer_waveform_schema
from opl.trainers.engines.interface import Engine
from opl.trainers.engines.load import load_engine
from opl.trainers.engines.options import DeviceName, GpuOptions
from opl.trainers.models.options import RecipeOptions
from opl.trainers.models.source import load_model

_SAMPLE_SHAPES: dict[DataKind, tuple[int, ...]] = {
    "image": (480, 640, 3),
    "text": (),
    "rows": (16,),
    "series": (128, 6),
}
_TRAINING_IMAGE_SIDE = 32
_TRAINING_BATCH_SIZE = 32


def main() -> None:
    task, seconds, thread_count, device = sys.argv[1:]
    engine = load_engine("ort", int(thread_count), GpuOptions(cast("DeviceName", device)))
    if task == "training":
        model, compute_gradient = prepare_training(
            engine, _TRAINING_IMAGE_SIDE, _TRAINING_BATCH_SIZE
        )
        for _ in _iter_durations(lambda: compute_gradient(model.weights), float(seconds)):
            print(time.monotonic(), flush=True)
        return
    start_time = time.monotonic()
    compute_features = prepare_default_model(engine, cast("DataKind", task))
    compute_features()
    load_seconds = time.monotonic() - start_time
    durations = list(_iter_durations(compute_features, float(seconds)))
    status_text = Path("/proc/self/status").read_text()
    kibibytes = dict(re.findall(r"(Vm\w+):\s+(\d+) kB", status_text))
    figures = {
        "provider": engine.provider,
        "load_seconds": round(load_seconds, 2),
        "prediction_milliseconds": round(1000 * statistics.median(durations), 2),
        "resident_megabytes": int(kibibytes["VmRSS"]) // 1024,
        "peak_megabytes": int(kibibytes["VmHWM"]) // 1024,
    }
    print(json.dumps(figures))


def prepare_default_model(engine: Engine, kind: DataKind) -> Callable[[], Array]:
    """Return a function that decodes a trial sample, and computes the default model's features."""
    if kind == "audio":
        sample_count = TRIAL_AUDIO_RATE_HZ * TRIAL_AUDIO_SECONDS
        schema = infer_waveform_schema((sample_count,), TRIAL_AUDIO_RATE_HZ)
    else:
        schema = DataSchema(kind=kind, shape=_SAMPLE_SHAPES[kind])
    trunk = load_model("small", schema, seed=0, options=RecipeOptions()).trunk
    recipe, tokenizer = trunk.architecture.recipe, trunk.tokenizer
    extractor = engine.create_extractor(trunk)
    content, suffix = create_trial_sample(recipe)
    return lambda: extractor(decode_input(content, f".{suffix}", recipe, tokenizer)[None])


def _iter_durations(function: Callable[[], object], total_seconds: float) -> Iterator[float]:
    """Call `function` at least once, and until `total_seconds` have passed."""
    deadline = time.monotonic() + total_seconds
    while True:
        start_time = time.monotonic()
        function()
        yield time.monotonic() - start_time
        if time.monotonic() >= deadline:
            return


if __name__ == "__main__":
    main()
