"""Machine learning: data, models, engines and strategies, with no direct peer I/O."""

import os

# ONNX Runtime sends usage data and a device ID to its vendor unless this is set before it loads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
