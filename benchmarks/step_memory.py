"""Peak memory of a process that trains with batches of 32, and the latency of its first step.

    python -m benchmarks.step_memory BASELINE_PYTHON [--threads N]

BASELINE_PYTHON has torch, and the same Python version as this interpreter. Every figure comes from
a new process. opl's process also imports the modules of a node's worker. PyTorch is reported with
the memory format that needs less memory.
"""

import argparse
import os
import sys
import tempfile

from benchmarks.step_backends import StepBackendProcess, write_task

_MEGABYTE = 10**6
_BATCH_SIZE = 32
_COMPARED_MODELS = ("cnn", "resnet26", "vgg16")  # at 32×32 pixels
_COMPARED_MEMORY_LIMIT_BYTES = 1000 * _MEGABYTE  # more than any of them needs
_LARGE_MODEL_MEMORY_LIMIT_BYTES = 220 * _MEGABYTE  # for mobilenetv2 at 224×224 pixels


def measure_opl(task_path, thread_count, memory_limit_bytes):
    """Return the peak bytes, and the seconds until the first step in a cold and a warm engine."""
    options = {"memory_limit_bytes": memory_limit_bytes}
    prepare_request = ("prepare_step", "opl", task_path, _BATCH_SIZE, options)
    with StepBackendProcess(sys.executable, thread_count) as backend:
        backend.send_request("import_worker_modules")
        cold_seconds = backend.send_request(*prepare_request)
        backend.send_request("measure_steps", 0)
        peak_bytes = backend.send_request("get_peak_bytes")
        warm_seconds = backend.send_request(*prepare_request)
    return peak_bytes, cold_seconds, warm_seconds


def measure_torch(python, task_path, thread_count, is_channels_last):
    """Return the peak bytes, without the modules of opl that a PyTorch program would not import."""
    options = {"is_channels_last": is_channels_last}
    with StepBackendProcess(python, thread_count) as backend:
        overhead_bytes = backend.send_request("measure_import_overhead")
        backend.send_request("prepare_step", "torch", task_path, _BATCH_SIZE, options)
        backend.send_request("measure_steps", 0)
        return backend.send_request("get_peak_bytes") - overhead_bytes


def measure_model(arguments, directory, model_name, image_size, memory_limit_bytes):
    """Print one row of the table. Only `_COMPARED_MODELS` are measured in PyTorch."""
    task_path = write_task(directory, model_name, image_size)
    opl_bytes, cold_seconds, warm_seconds = measure_opl(
        task_path, arguments.threads, memory_limit_bytes
    )
    torch_cells = "|"
    if model_name in _COMPARED_MODELS:
        torch_bytes = min(
            measure_torch(arguments.baseline, task_path, arguments.threads, is_channels_last)
            for is_channels_last in (False, True)
        )
        torch_cells = f"{torch_bytes / _MEGABYTE:.0f} | {opl_bytes / torch_bytes:.2f}"
    print(
        f"| {model_name} | {image_size} | {opl_bytes / _MEGABYTE:.0f} | {torch_cells} "
        f"| {cold_seconds:.2f} | {warm_seconds:.2f} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", metavar="BASELINE_PYTHON")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    print("| model | pixels | opl, MB | PyTorch, MB | ratio | first step, s | when cached, s |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as directory:
        for model_name in _COMPARED_MODELS:
            measure_model(arguments, directory, model_name, 32, _COMPARED_MEMORY_LIMIT_BYTES)
        measure_model(arguments, directory, "mobilenetv2", 224, _LARGE_MODEL_MEMORY_LIMIT_BYTES)


if __name__ == "__main__":
    main()
