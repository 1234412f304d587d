"""The options of an engine, which settings can import without loading NumPy."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from opl.protocol.limits import MEBIBYTE

DeviceName: TypeAlias = Literal["auto", "cpu", "cuda"]


@dataclass(frozen=True)
class GpuOptions:
    """Whether an engine uses a GPU, and how much of its memory."""

    device: DeviceName = "auto"
    arena_bytes: int = 512 * MEBIBYTE  # the first engine that starts CUDA decides for the process


DEFAULT_GPU_OPTIONS = GpuOptions()
