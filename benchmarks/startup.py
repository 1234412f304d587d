"""Measures the time from launching `opld` until an mDNS browser on loopback resolves its advert.

python -m benchmarks.startup
"""

import queue
import time
from contextlib import closing
from statistics import median

import psutil
from zeroconf import ServiceBrowser, ServiceStateChange, Zeroconf

from benchmarks import harness
from opl.protocol.advert import MDNS_SERVICE_TYPE
from tests.system.driver import start_node, wait_until_settled

RUN_COUNT = 10


def main() -> None:
    elapsed_seconds, cpu_seconds = [], []
    resolution_times = queue.Queue()
    with harness.create_fleet() as daemons, closing(Zeroconf(interfaces=["127.0.0.1"])) as zeroconf:
        node = start_node(daemons, ["coat", "dress"], learning_enabled=True)
        node_id = wait_until_settled(node)["id"]
        node.stop()

        def record_resolution(name: str, state_change: ServiceStateChange, **_: object) -> None:
            is_new_advert = state_change is ServiceStateChange.Added and name.startswith(node_id)
            if is_new_advert and zeroconf.get_service_info(MDNS_SERVICE_TYPE, name):
                resolution_times.put(time.perf_counter())

        ServiceBrowser(zeroconf, MDNS_SERVICE_TYPE, [record_resolution])
        for _ in range(RUN_COUNT):
            start_time = time.perf_counter()
            node.start()
            elapsed_seconds.append(resolution_times.get(timeout=60) - start_time)
            cpu_times = psutil.Process(node.process.pid).cpu_times()
            cpu_seconds.append(cpu_times.user + cpu_times.system)
            wait_until_settled(node)
            node.stop()
    for description, values in (("elapsed", elapsed_seconds), ("of CPU time", cpu_seconds)):
        print(f"median {median(values):.2f} s, worst {max(values):.2f} s {description}")


if __name__ == "__main__":
    main()
