"""Benchmarks of opl. Each runnable module's docstring says what it measures and how to run it."""

import os

# Some benchmarks import ONNX Runtime before opl, which would otherwise set this.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
