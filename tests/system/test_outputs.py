"""The `output` commands and a real daemon, with a real mosquitto that needs TLS and a password."""

import asyncio
import json
import signal
from contextlib import closing

from opl.daemon.network.mqtt import MqttBroker, connect_broker
from opl.daemon.storage.event_store import EventStore
from opl.lab.daemons import reserve_port
from tests.mosquitto import Mosquitto, requires_mosquitto
from tests.system.driver import (
    get_event_details,
    run_cli,
    run_cli_failure,
    start_node,
    wait_until,
)

PASSWORD = "secret pass/#@wörd"


def read_retained_messages(server):
    """Return the payloads that the broker retains, by the last level of their topics."""

    async def read_until_marker():
        payloads = {}
        broker = MqttBroker.from_url(server.url, PASSWORD, server.certificate_path)
        async with connect_broker(broker) as client:
            await client.subscribe_topic("#")
            await client.publish_message("marker", "")
            while str((message := await anext(client.messages)).topic) != "marker":
                if message.retain:
                    payloads[str(message.topic).rpartition("/")[2]] = message.payload.decode()
        return payloads

    return asyncio.run(read_until_marker())


@requires_mosquitto
def test_outputs_are_set_up_and_removed_with_no_secret_shown(fleet, tmp_path):
    node = start_node(fleet, name="garden")
    command = ("-n", node.directory.path, "output")
    with Mosquitto(tmp_path, PASSWORD, use_tls=True) as server:
        mqtt_command = (*command, "mqtt", server.url, f"--certificate={server.certificate_path}")
        shown_texts = [run_cli_failure(*command, "mqtt", "mqtt://a:secret@127.0.0.1")]
        assert "Not authorized" in run_cli_failure(*mqtt_command, input="wrong\n")
        assert "No output" in run_cli(*command, "list")
        shown_texts.append(run_cli(*mqtt_command, input=f"\ufeff{PASSWORD}\r\n"))
        document = wait_until(lambda: read_retained_messages(server).get("config"))
        assert json.loads(document)["device"]["name"] == "garden"

        node.stop(signal.SIGKILL)
        wait_until(lambda: read_retained_messages(server)["status"] == "offline")
        url = f"http://a:secret@127.0.0.1:{reserve_port()}/secret"
        shown_texts.append(run_cli(*command, "webhook", "--no-test", input=url))
        shown_texts.append(run_cli_failure(*command, "test"))
        assert "Connection refused" in shown_texts[-1]
        with closing(EventStore(node.directory.path / "events.db")) as events:
            events.set_cursor("the webhook 1", 0)
            events.add_event({"source": "door", "label": "fox", "start": 0.0, "snapshot": None})
        node.start()
        wait_until(lambda: read_retained_messages(server)["status"] == "online")
        wait_until(lambda: "cannot use the webhook" in str(node.get_status()))
        shown_texts += [run_cli(*command, "list"), str(node.get_status())]
        shown_texts += [node.directory.settings_path.read_text(), node.log_path.read_text()]
        shown_texts += get_event_details(node, "problem")
        assert "secret" not in "".join(shown_texts).replace(str(tmp_path), "")

        for name in ("mqtt", "webhook"):
            run_cli(*command, "remove", name)
        assert read_retained_messages(server) == {}
        assert json.loads(node.directory.secrets_path.read_text()) == {}
