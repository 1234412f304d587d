"""A real node, mosquitto and Home Assistant, through restarts of each and an outage of the broker.

The node classifies pictures that appear in a directory. An automation in Home Assistant and a plain
subscriber must each get every event. Everything runs in a network namespace with only loopback.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
from paho.mqtt import client as paho
from PIL import Image

from benchmarks.harness import build_cli_command, create_fleet, measure_time_until
from opl.daemon.storage.event_store import EventStore
from opl.lab.daemons import LoopbackFleet
from tests.mosquitto import USERNAME, Mosquitto
from tests.system.host_services import run_background_process

PASSWORD = "benchmark"
COLOURS = {"cat": (150, 0, 0), "fox": (0, 0, 150)}
ENTITY_IDS = {
    "binary_sensor.garden_online",
    "event.garden_door_event",
    "image.garden_door_snapshot",
    "sensor.garden_door_label",
    *(f"binary_sensor.garden_door_{name}" for name in (*COLOURS, "unknown", "connected")),
}
# The trigger is the one in docs/outputs.md.
AUTOMATION = {
    "triggers": {
        "trigger": "event.received",
        "target": {"entity_id": "event.garden_door_event"},
        "options": {"event_type": list(COLOURS)},
    },
    "actions": {"event": "alert", "event_data": {"id": "{{ trigger.to_state.attributes.id }}"}},
    "mode": "queued",
}
OUTAGE_EVENT_INTERVAL_SECONDS = 10
DELIVERY_TIMEOUT_SECONDS = 120


class HomeAssistantProcess:
    def __init__(self, python_path: Path, directory: Path, broker_port: int) -> None:
        directory.mkdir()
        broker = {"broker": "127.0.0.1", "port": broker_port}
        broker |= {"username": USERNAME, "password": PASSWORD}
        options = {"broker": broker, "automations": [AUTOMATION]}
        (directory / "options.json").write_text(json.dumps(options))
        (directory / "configuration.yaml").touch()
        program_path = Path(__file__).with_name("home_assistant_core.py")
        self._command = (python_path, "-I", program_path, directory)
        self._log_path = directory / "log.jsonl"
        self._log_path.touch()
        self._process_stack = ExitStack()

    def start(self) -> None:
        start_count = len(self.list_records("started"))
        process = self._process_stack.enter_context(run_background_process(*self._command))
        measure_time_until(
            lambda: len(self.list_records("started")) > start_count or process.poll() is not None
        )
        if process.returncode is not None:
            raise RuntimeError(f"Home Assistant exited with status {process.returncode}")

    def stop(self) -> None:
        self._process_stack.close()

    def list_records(self, kind: str, since: float = 0) -> list[dict[str, Any]]:
        records = map(json.loads, self._log_path.read_text().split("\n")[:-1])
        return [record for record in records if record["kind"] == kind and record["time"] > since]

    def get_states(self, since: float = 0) -> dict[str, str | None]:
        """Return the latest state of each of the node's entities that has changed `since`."""
        states = {item["entity_id"]: item["state"] for item in self.list_records("state", since)}
        return {key: state for key, state in states.items() if not key.startswith("automation.")}

    def has_available_entities(self, since: float) -> bool:
        states = self.get_states()
        return (
            states.keys() == ENTITY_IDS
            and not {None, "unavailable"} & set(states.values())
            and self.get_states(since).get("binary_sensor.garden_online") == "on"
        )


class HomeAssistantScenario:
    def __init__(self, daemons: LoopbackFleet, python_path: Path, stack: ExitStack) -> None:
        root = daemons.root
        self._rng = np.random.default_rng(0)
        self._source_directory = root / "pictures"
        self._source_directory.mkdir()
        for label in COLOURS:
            (root / "data" / label).mkdir(parents=True)
            for index in range(30):
                self._write_picture(root / "data" / label / f"{index}.png", label)
        settings = {
            "name": "garden",
            "data.path": str(root / "data"),
            "model.source": "cnn",
            "learning.max_steps": 0,
            "prediction.false_alarm_rate": 1e-6,
            "sources.door.url": str(self._source_directory),
        }
        self.node = daemons.add_node(settings)
        self.node.start()
        self.broker = stack.enter_context(Mosquitto(root, PASSWORD))
        self.home_assistant = HomeAssistantProcess(python_path, root / "ha", self.broker.port)
        stack.callback(self.home_assistant.stop)
        self.home_assistant.start()
        daemons.wait_until_settled(600)
        self._events = stack.enter_context(closing(EventStore(self.node.directory.events_path)))
        self.subscriber_ids: list[int] = []
        stack.callback(self._start_subscriber().loop_stop)

    def list_event_ids(self) -> list[int]:
        return sorted(event["id"] for event in self._events.list_events(1000))

    def list_alert_ids(self) -> list[int]:
        return [record["id"] for record in self.home_assistant.list_records("alert")]

    def cause_event(self) -> None:
        """Show the source the other label, and wait until the node has stored an event."""
        event_count = len(self.list_event_ids())
        label = list(COLOURS)[event_count % len(COLOURS)]

        def show_picture() -> bool:
            if len(self.list_event_ids()) > event_count:
                return True
            self._write_picture(self._source_directory / f"{time.time_ns()}.png", label)
            return False

        measure_time_until(show_picture, poll_interval_seconds=1)

    def wait_for_delivery(self) -> float:
        def has_delivered_all() -> bool:
            received_ids = set(self.list_alert_ids()) & set(self.subscriber_ids)
            return received_ids >= set(self.list_event_ids())

        return measure_time_until(has_delivered_all, DELIVERY_TIMEOUT_SECONDS, 0.2)

    def run_step(self, name: str, operation: Callable[[], object]) -> None:
        """Run `operation`, and time the return of the entities and the delivery of all events."""
        start_time = time.time()
        operation()
        operation_seconds = time.time() - start_time
        entity_seconds = measure_time_until(
            lambda: self.home_assistant.has_available_entities(start_time), 120, 0.1
        )
        self.cause_event()
        self.wait_for_delivery()
        print(
            f"{name} ({operation_seconds:.1f} s): {len(ENTITY_IDS)} entities "
            f"{entity_seconds:.1f} s later, all {len(self.list_event_ids())} events delivered "
            f"{time.time() - start_time - operation_seconds:.1f} s later",
            flush=True,
        )

    def set_up_output(self) -> None:
        command = build_cli_command("-n", self.node.directory.path)
        command += ["output", "mqtt", self.broker.url, "--snapshots"]
        subprocess.run(command, input=PASSWORD.encode(), check=True, stdout=subprocess.DEVNULL)

    def restart_node(self) -> None:
        self.node.stop()
        self.node.start()
        measure_time_until(self.node.get_status, poll_interval_seconds=0.2)

    def restart_home_assistant(self) -> None:
        self.home_assistant.stop()
        self.cause_event()
        self.home_assistant.start()

    def interrupt_broker(self, outage_seconds: float) -> None:
        """Stop the broker, which keeps nothing. The node restarts during a long outage."""
        self.broker.stop()
        end_time = time.monotonic() + outage_seconds
        self.cause_event()
        for index in range(1, int(outage_seconds / OUTAGE_EVENT_INTERVAL_SECONDS)):
            if index == 5:
                self.restart_node()
            self.cause_event()
            due_time = end_time - outage_seconds + index * OUTAGE_EVENT_INTERVAL_SECONDS
            time.sleep(max(0, due_time - time.monotonic()))
        time.sleep(max(0, end_time - time.monotonic()))
        self.broker.start()

    def _write_picture(self, path: Path, label: str) -> None:
        pixels = self._rng.integers(0, 100, (32, 32, 3)) + COLOURS[label]
        Image.fromarray(pixels.astype(np.uint8)).save(path)

    def _start_subscriber(self) -> paho.Client:
        """Start a client with a clean session, which tries to reconnect every 5 s."""

        def record_message(_client: object, _data: object, message: paho.MQTTMessage) -> None:
            if (document := json.loads(message.payload))["phase"] == "start":
                self.subscriber_ids.append(document["id"])

        client = paho.Client(paho.CallbackAPIVersion.VERSION2)
        client.username_pw_set(USERNAME, PASSWORD)
        client.reconnect_delay_set(5, 5)
        client.on_connect = lambda *_: client.subscribe("opl/+/event", qos=1)
        client.on_message = record_message
        client.connect("127.0.0.1", self.broker.port)
        client.loop_start()
        return client


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=Path, help="the Python of Home Assistant's environment")
    parser.add_argument("--outage", type=float, default=120, help="its length in seconds")
    arguments = parser.parse_args()
    if not os.environ.get("OPL_BENCHMARK_IS_ISOLATED"):
        os.environ["OPL_BENCHMARK_IS_ISOLATED"] = "1"
        os.execvp("unshare", ["unshare", "--net", sys.executable, *sys.orig_argv[1:]])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with create_fleet() as daemons, ExitStack() as stack:
        scenario = HomeAssistantScenario(daemons, arguments.python.absolute(), stack)
        try:
            scenario.run_step("opl-cli output mqtt", scenario.set_up_output)
            scenario.run_step("restart of the node", scenario.restart_node)
            scenario.run_step("restart of Home Assistant", scenario.restart_home_assistant)
            scenario.run_step("restart of the broker", lambda: scenario.interrupt_broker(0))
            scenario.run_step("outage", lambda: scenario.interrupt_broker(arguments.outage))
        except TimeoutError:
            print(scenario.home_assistant.get_states(), scenario.node.log_path.read_text())
            raise
        finally:
            print(f"stored events: {scenario.list_event_ids()}")
            print(f"automation runs: {scenario.list_alert_ids()}")
            print(f"plain subscriber: {scenario.subscriber_ids}")


if __name__ == "__main__":
    main()
