"""Time of a complete training step in opl, PyTorch and onnxruntime-training, interleaved.

    python -m benchmarks.step_speed BASELINE_PYTHON [--threads N] [--models NAME...]

BASELINE_PYTHON has torch and onnxruntime-training, and the same Python version as this interpreter.
"exported" is opl on the ONNX file that PyTorch exports for the same model. PyTorch is reported with
its faster memory format.
"""

import argparse
import os
import statistics
import sys
import tempfile
from contextlib import ExitStack

from benchmarks.step_backends import StepBackendProcess, write_task

_MODELS = ("cnn", "vgg16", "resnet26", "mobilenetv2", "cnn1d")
_BATCH_SIZES = (32, 8)
_ROUND_COUNT = 5
_TIME_SLICE_SECONDS = 0.35  # for each backend in each round
# The baselines allocate every tensor anew, and are much faster if malloc never releases memory.
_BASELINE_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}
# Each backend's framework, and the options of its step function.
_BACKEND_CONFIGS = {
    "opl": ("opl", {}),
    "exported": ("opl", {"should_use_export": True}),
    "torch": ("torch", {"is_channels_last": False}),
    "torch, channels last": ("torch", {"is_channels_last": True}),
    "ort-training": ("ort-training", {}),
}


def start_backends(stack, baseline_python, thread_count):
    backends = {}
    for name, (framework, _) in _BACKEND_CONFIGS.items():
        if framework == "opl":
            backend = StepBackendProcess(sys.executable, thread_count)
        else:
            backend = StepBackendProcess(baseline_python, thread_count, _BASELINE_ENVIRONMENT)
        backends[name] = stack.enter_context(backend)
    return backends


def measure_step_milliseconds(backends, task_path, batch_size):
    """Return each backend's median step time."""
    for name, backend in backends.items():
        framework, options = _BACKEND_CONFIGS[name]
        backend.send_request("prepare_step", framework, task_path, batch_size, options)
    durations_by_backend = {name: [] for name in backends}
    for _ in range(_ROUND_COUNT):
        for name, backend in backends.items():
            durations = backend.send_request("measure_steps", _TIME_SLICE_SECONDS)
            durations_by_backend[name] += durations[1:]  # the first step has cold CPU caches
    return {
        name: 1000 * statistics.median(durations)
        for name, durations in durations_by_backend.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", metavar="BASELINE_PYTHON")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--models", nargs="+", choices=_MODELS, default=_MODELS)
    arguments = parser.parse_args()
    print(f"Milliseconds per step, on {arguments.threads} threads\n")
    print(
        "| model | batch | opl | exported | PyTorch | ort-training | × PyTorch | × ort-training |"
    )
    print("|---" * 8 + "|")
    torch_speedups = []
    ort_speedups = []
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        backends = start_backends(stack, arguments.baseline, arguments.threads)
        for model_name in arguments.models:
            task_path = write_task(directory, model_name)
            backends["torch"].send_request("export_model", task_path)
            for batch_size in _BATCH_SIZES:
                step_ms = measure_step_milliseconds(backends, task_path, batch_size)
                torch_ms = min(step_ms["torch"], step_ms["torch, channels last"])
                torch_speedups.append(torch_ms / step_ms["opl"])
                ort_speedups.append(step_ms["ort-training"] / step_ms["opl"])
                print(
                    f"| {model_name} | {batch_size} | {step_ms['opl']:.1f} "
                    f"| {step_ms['exported']:.1f} | {torch_ms:.1f} | {step_ms['ort-training']:.1f} "
                    f"| {torch_speedups[-1]:.2f} | {ort_speedups[-1]:.2f} |",
                    flush=True,
                )
    print(
        f"| geometric mean | | | | | | {statistics.geometric_mean(torch_speedups):.2f} "
        f"| {statistics.geometric_mean(ort_speedups):.2f} |"
    )


if __name__ == "__main__":
    main()
