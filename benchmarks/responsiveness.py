"""Measures `Client.predict` latency on an idle and a training node, against plain ONNX Runtime.

python -m benchmarks.responsiveness DATA_DIRECTORY [--model MODEL]
"""

import time
from collections.abc import Callable

import numpy as np
import onnxruntime

from benchmarks import harness
from opl.daemon.config.settings_file import update_settings_file
from opl.trainers.models.export import export_model

CALL_COUNT = 600
WARM_UP_CALL_COUNT = 20
FRAME_INTERVAL_SECONDS = 0.01


def measure_latencies(*functions: Callable[[], object]) -> np.ndarray:
    """Interleave calls to `functions`. Return each one's median and 99th percentile, in ms."""
    durations = np.zeros((len(functions), WARM_UP_CALL_COUNT + CALL_COUNT))
    for call_index in range(durations.shape[1]):
        for function_index, function in enumerate(functions):
            time.sleep(FRAME_INTERVAL_SECONDS)
            start_time = time.perf_counter()
            function()
            durations[function_index, call_index] = time.perf_counter() - start_time
    return 1000 * np.percentile(durations[:, WARM_UP_CALL_COUNT:], [50, 99], axis=1).T


def main() -> None:
    parser = harness.create_argument_parser(__doc__)
    parser.add_argument("--model", default="cnn")
    arguments = parser.parse_args()
    latencies = {}
    with harness.create_fleet() as daemons:
        (data_path,) = harness.partition_cifar(arguments.data, daemons.root, [range(5)], 600)
        node = daemons.add_node(
            {"data.path": data_path, "model.source": arguments.model, "learning.max_steps": 0}
        )
        harness.run_until_settled(daemons)
        model = node.load_served_model()
        frame_shape = model.trunk.architecture.recipe.shape
        frame = np.random.default_rng(0).integers(0, 256, frame_shape, np.uint8)
        session_options = onnxruntime.SessionOptions()
        # Spinning threads would take the cores from the call that is timed next.
        session_options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(export_model(model), session_options)
        latencies["direct"], latencies["idle"] = measure_latencies(
            lambda: session.run(["scores"], {"input": frame[None]}),
            lambda: node.client.predict(frame),
        )

        update_settings_file(
            node.directory.settings_path, {"learning.max_steps": 20_000, "learning.blocks": "all"}
        )
        harness.measure_time_until(lambda: "training" in node.client.status()["activity"])
        (latencies["training"],) = measure_latencies(lambda: node.client.predict(frame))
        status = node.client.status()
        assert not status["settled"], f"training ended before the measurement did: {status}"
    for name, (median_ms, p99_ms) in latencies.items():
        print(f"{name:9} median {median_ms:.2f} ms, 99th percentile {p99_ms:.2f} ms")


if __name__ == "__main__":
    main()
