"""Measures an encounter over emulated Bluetooth at 3 kB/s, between hosts with no IP route.

    python -m benchmarks.bluetooth DATA_DIRECTORY {cnn,pretrained} [--single-caller]

The learner holds CIFAR-10's labels 0 and 1, and its neighbour 2, 3 and 4. Each has learned its own
labels when a third device connects to the neighbour and stays silent. Times start there, as the
learner's adapter is powered on. The device reconnects whenever it is dropped. With
`--single-caller`, the neighbour cannot advertise while it is called, and the device calls once.
Needs root.
"""

import time
from pathlib import Path

import psutil

from benchmarks import harness
from opl.trainers.models import hub
from opl.trainers.models.options import get_default_model_source
from tests.system.bluetooth_emulation import SINGLE_CALLER_ADAPTER_INDEX
from tests.system.driver import get_model_labels
from tests.system.host_services import EmulatedBluetoothAdapters
from tests.system.namespaces import NetworkBridge

BYTES_PER_SECOND = 3000
IMAGES_PER_LABEL = 300
IDLE_SECONDS = 20
CALLER_ADAPTER_INDEX = 5
MODEL_SETTINGS = {"cnn": {"model.source": "cnn"}, "pretrained": {}}


def measure_encounter(data_directory: Path, model_name: str, is_single_caller: bool) -> None:
    adapter_indices = 0, SINGLE_CALLER_ADAPTER_INDEX if is_single_caller else 1
    labels = harness.read_cifar_labels(data_directory)[:5]
    with (
        EmulatedBluetoothAdapters(CALLER_ADAPTER_INDEX + 1, BYTES_PER_SECOND) as adapters,
        NetworkBridge(2) as hosts,
        harness.create_fleet() as daemons,
    ):
        adapters.start()
        hosts[0].disconnect_link()
        data_paths = harness.partition_cifar(
            data_directory, daemons.root, [(0, 1), (2, 3, 4)], IMAGES_PER_LABEL
        )
        for index, goal in enumerate((labels, labels[2:])):
            daemons.add_node(
                {
                    **hosts[index].settings,
                    **MODEL_SETTINGS[model_name],
                    "data.path": data_paths[index],
                    "network.bluetooth": f"hci{adapter_indices[index]}",
                    "learning.goal": goal,
                    "learning.max_steps": 0,
                }
            )
        learner, neighbour = daemons
        learner.start(*hosts[0].wrapper, *adapters.wrapper)
        harness.measure_time_until(
            lambda: get_model_labels(learner) and learner.get_status()["bluetooth"].startswith("on")
        )
        adapters.set_powered(0, False)
        neighbour.start(*hosts[1].wrapper, *adapters.wrapper)
        harness.measure_time_until(
            lambda: all(harness.is_settled(node) and get_model_labels(node) for node in daemons)
        )

        initial_cpu_seconds = harness.get_total_cpu_seconds(daemons)
        flags = () if is_single_caller else ("--repeat",)
        adapters.start_silent_caller(CALLER_ADAPTER_INDEX, adapter_indices[1], *flags)
        adapters.set_powered(0, True)
        discovery_seconds = harness.measure_time_until(lambda: learner.get_status()["peers"])
        total_seconds = discovery_seconds + harness.measure_time_until(
            lambda: get_model_labels(learner) == set(labels)
        )
        cpu_seconds = harness.get_total_cpu_seconds(daemons) - initial_cpu_seconds
        packets = adapters.read_transmitted("read", "write")
        served_model = learner.load_served_model()

        harness.measure_time_until(lambda: harness.is_settled(learner))
        time.sleep(5)
        (cpu_share,) = harness.measure_cpu_shares([learner], IDLE_SECONDS)
        resident_bytes = psutil.Process(learner.process.pid).memory_info().rss
        transferred_bytes = sum(map(len, packets))
        print(
            f"{model_name}: connected after {discovery_seconds:.1f} s, "
            f"and served all five labels after {total_seconds:.1f} s"
        )
        print(
            f"{transferred_bytes / 1000:.1f} kB in {len(packets)} operations; "
            f"{cpu_seconds:.1f} CPU s"
        )
        print(f"connected and idle: {cpu_share:.1%} of a core and {resident_bytes / 1e6:.0f} MB")
    with harness.open_catalog(data_directory / "cifar10_test.npz") as test_catalog:
        print(f"accuracy {harness.evaluate_model(served_model, test_catalog, labels).accuracy:.1%}")


def main() -> None:
    parser = harness.create_argument_parser(__doc__)
    parser.add_argument("models", nargs="+", choices=MODEL_SETTINGS)
    parser.add_argument("--single-caller", action="store_true")
    arguments = parser.parse_args()
    if "pretrained" in arguments.models:
        # The daemons have no route to the hub.
        hub.download_model(get_default_model_source("image"))
    for model_name in arguments.models:
        measure_encounter(arguments.data, model_name, arguments.single_caller)


if __name__ == "__main__":
    main()
