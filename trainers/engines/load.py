"""Loads an engine by name.

Engines are imported on demand, because their builds of ONNX Runtime cannot share an environment.
"""

from collections.abc import Callable
from pkgutil import resolve_name

from opl.protocol.errors import InvalidInputError
from opl.trainers.engines.interface import Engine
from opl.trainers.engines.options import DEFAULT_GPU_OPTIONS, GpuOptions

_ENGINE_IMPORT_STRINGS = {
    "ort": "opl.trainers.engines.ort:OrtEngine",
    "ort-training": "opl.trainers.ort_training.engine:OrtTrainingEngine",
}


def load_engine(
    name: str,
    threads: int,
    gpu: GpuOptions = DEFAULT_GPU_OPTIONS,
    get_free_bytes: Callable[[], int] | None = None,
) -> Engine:
    """Create the engine `name`, which computes on at most `threads` threads.

    `get_free_bytes` returns the memory that starting CUDA may take. The default is half of what is
    available.
    """
    if name not in _ENGINE_IMPORT_STRINGS:
        raise InvalidInputError(
            f"there is no engine {name}; use {' or '.join(_ENGINE_IMPORT_STRINGS)}"
        )
    engine: Engine = resolve_name(_ENGINE_IMPORT_STRINGS[name])(threads, gpu, get_free_bytes)
    return engine
