"""The `output` commands, which send a node's events to an MQTT broker or a webhook."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from opl.cli.options import (
    PATH_TYPE,
    get_node_directory,
    json_option,
    load_node_settings,
    node_option,
    open_node_store,
    reload_daemon,
)
from opl.cli.output import print_line, print_result, print_table
from opl.protocol.errors import InvalidInputError, OplError, UnavailableError

if TYPE_CHECKING:
    from opl.daemon.config.outputs import MqttSettings
    from opl.daemon.config.settings import Settings
    from opl.daemon.network.mqtt import MqttBroker
    from opl.daemon.outputs.event_queue import EventEncoder, OutputName
    from opl.daemon.outputs.webhook import WebhookReceiver

_MAX_SECRET_BYTES = 4096

_certificate_option = click.option(
    "--certificate",
    "certificate_path",
    type=PATH_TYPE,
    metavar="FILE",
    help="The authority that signed the receiver's certificate, as PEM.",
)
_snapshots_option = click.option(
    "--snapshots", is_flag=True, help="Also send each event's picture, sound or readings."
)
_no_test_option = click.option(
    "--no-test", "should_skip_test", is_flag=True, help="Save without sending a test event."
)


@click.group()
def output() -> None:
    """Send events to an MQTT broker, Home Assistant or a webhook.

    \b
    Examples:
      opl-cli -n ~/node output mqtt mqtt://opl@broker.example.org
      opl-cli -n ~/node output webhook
      opl-cli -n ~/node output test
    """


@output.command()
@click.argument("url", metavar="mqtt[s]://[USER@]HOST[:PORT]")
@_certificate_option
@_snapshots_option
@click.option("--topic", metavar="T", help="The start of the node's topics. By default opl/ID.")
@click.option("--no-home-assistant", is_flag=True, help="Send nothing for Home Assistant.")
@_no_test_option
@node_option
def mqtt(
    url: str,
    certificate_path: Path | None,
    snapshots: bool,
    topic: str | None,
    no_home_assistant: bool,
    should_skip_test: bool,
) -> None:
    """Publish events to a broker. USER's password is asked for, or read from standard input.

    \b
    Examples:
      opl-cli -n ~/node output mqtt mqtt://opl@homeassistant.local --snapshots
      opl-cli -n ~/node output mqtt mqtts://opl@broker.example.org --certificate ca.crt < password
    """
    from opl.daemon.network.mqtt import MqttBroker

    settings = load_node_settings()
    options = {
        "url": url if "://" in url else f"mqtt://{url}",
        "certificate": certificate_path and str(certificate_path),
        "snapshots": snapshots,
        "topic": topic,
        "discovery_prefix": "" if no_home_assistant else settings.mqtt.discovery_prefix or None,
    }
    mqtt_options = _build_settings("mqtt", options).mqtt
    broker = MqttBroker.from_url(mqtt_options.url, "", certificate_path)
    _reject_unused_certificate(certificate_path, str(broker))
    password = _read_secret(f"Password of {broker.username}") if broker.username else ""
    broker = MqttBroker.from_url(mqtt_options.url, password, certificate_path)
    if not should_skip_test:
        _test_broker(broker, mqtt_options, settings)
    _enable_output(settings, "mqtt", options, password, str(broker))


@output.command()
@_certificate_option
@_snapshots_option
@click.option("--ends", is_flag=True, help="Also post when an event ends.")
@_no_test_option
@node_option
def webhook(
    certificate_path: Path | None, snapshots: bool, ends: bool, should_skip_test: bool
) -> None:
    """Post events as JSON. The URL is a secret, so it is asked for, or read from standard input.

    \b
    Examples:
      opl-cli -n ~/node output webhook
      opl-cli -n ~/node output webhook --snapshots < url.txt
    """
    from opl.daemon.outputs.webhook import WebhookReceiver

    settings = load_node_settings()
    options = {
        "enabled": True,
        "certificate": certificate_path and str(certificate_path),
        "snapshots": snapshots,
        "ends": ends,
    }
    url = _read_secret("URL")
    receiver = WebhookReceiver(url, _build_settings("webhook", options).webhook)
    _reject_unused_certificate(certificate_path, receiver.origin)
    if not should_skip_test:
        _test_webhook(receiver, settings)
    _enable_output(settings, "webhook", options, url, receiver.origin)


@output.command("list")
@node_option
@json_option
def list_outputs() -> None:
    """List the outputs. `opl-cli status` reports one whose receiver is away."""
    from opl.daemon.outputs.configuration import list_enabled_outputs
    from opl.daemon.outputs.webhook import WebhookReceiver

    settings = load_node_settings()
    entries = []
    for name in list_enabled_outputs(settings):
        receiver = settings.mqtt.url
        if name == "webhook":
            receiver = WebhookReceiver.load(get_node_directory(), settings.webhook).origin
        snapshots = getattr(settings, name).snapshots
        entries.append({"output": name, "receiver": receiver, "snapshots": snapshots})
    rows = [(e["output"], e["receiver"], "sent" if e["snapshots"] else "not sent") for e in entries]
    print_result(
        entries,
        lambda _: print_table(("output", "receiver", "snapshots"), rows, "No output is on."),
    )


@output.command("test")
@node_option
def send_test_events() -> None:
    """Send a test event to each output, and report the result."""
    from opl.daemon.outputs.configuration import list_enabled_outputs
    from opl.daemon.outputs.mqtt_publisher import load_broker
    from opl.daemon.outputs.webhook import WebhookReceiver

    settings, directory = load_node_settings(), get_node_directory()
    if not (names := list_enabled_outputs(settings)):
        raise InvalidInputError("no output is on; run `opl-cli output mqtt` or `output webhook`")
    failures = []
    for name in names:
        try:
            if name == "mqtt":
                _test_broker(load_broker(directory, settings.mqtt), settings.mqtt, settings)
            else:
                _test_webhook(WebhookReceiver.load(directory, settings.webhook), settings)
        except OplError as error:
            failures.append(str(error))
    if failures:
        raise UnavailableError("; ".join(failures))


@output.command()
@click.argument("name", type=click.Choice(("mqtt", "webhook")))
@node_option
def remove(name: "OutputName") -> None:
    """Switch an output off, and delete its secret. For mqtt, remove the Home Assistant device."""
    from opl.daemon.outputs import configuration
    from opl.daemon.outputs.mqtt_publisher import load_broker

    settings, directory = load_node_settings(), get_node_directory()
    if name not in configuration.list_enabled_outputs(settings):
        raise InvalidInputError(f"the {name} output is not on")
    broker = None
    try:
        broker = load_broker(directory, settings.mqtt) if name == "mqtt" else None
    except InvalidInputError as error:  # a lost certificate file must not prevent the removal
        _print_retention_warning(error)
    configuration.disable_output(directory, settings, name)
    reload_daemon()
    print_line(f"The {name} output is off.")
    if broker:
        with open_node_store(settings) as store:
            try:
                node_id = _create_encoder(settings).node_id
                configuration.clear_retained_messages(broker, store, node_id)
            except UnavailableError as error:
                _print_retention_warning(error)


def _print_retention_warning(error: OplError) -> None:
    print_line(f"The node's retained messages stay on the broker: {error}", to_stderr=True)


def _build_settings(name: "OutputName", options: dict[str, Any]) -> "Settings":
    from opl.daemon.config.settings_file import build_settings

    return build_settings({f"{name}.{key}": value for key, value in options.items()}, "output")


def _reject_unused_certificate(certificate_path: Path | None, origin: str) -> None:
    if certificate_path and not origin.startswith(("mqtts:", "https:")):
        raise InvalidInputError(f"--certificate needs mqtts:// or https://, got {origin}")


def _read_secret(prompt: str) -> str:
    """Ask for a secret without showing it, or read one line of standard input."""
    if sys.stdin.isatty():
        return str(click.prompt(prompt, hide_input=True, err=True))
    line = sys.stdin.buffer.readline(_MAX_SECRET_BYTES + 1)
    secret = line.decode("utf-8-sig", errors="replace").rstrip("\r\n")
    if not secret or len(line) > _MAX_SECRET_BYTES or "\ufffd" in secret or "\0" in secret:
        raise InvalidInputError(
            f"{prompt}: standard input must be one line of 1 to {_MAX_SECRET_BYTES} UTF-8 bytes"
        )
    return secret


def _create_encoder(settings: "Settings") -> "EventEncoder":
    from opl.daemon.config.credentials import read_member
    from opl.daemon.outputs.event_queue import EventEncoder

    return EventEncoder(read_member(get_node_directory()).identity.node_id, settings.name)


def _test_broker(broker: "MqttBroker", options: "MqttSettings", settings: "Settings") -> None:
    from opl.daemon.outputs.configuration import send_mqtt_test_event

    topic = send_mqtt_test_event(broker, options, _create_encoder(settings))
    print_line(f"{broker} accepted a test event on {topic}.")


def _test_webhook(receiver: "WebhookReceiver", settings: "Settings") -> None:
    import asyncio

    asyncio.run(receiver.post_document(_create_encoder(settings).encode_test_event()))
    print_line(f"{receiver.origin} accepted a test event.")


def _enable_output(
    settings: "Settings", name: "OutputName", options: dict[str, Any], secret: str, origin: str
) -> None:
    from opl.daemon.outputs.configuration import enable_output

    with open_node_store(settings) as store:
        enable_output(get_node_directory(), store, settings, name, options, secret)
    reload_daemon()
    print_line(f"Events go to {origin}, {'with' if options['snapshots'] else 'without'} snapshots.")


COMMANDS = (output,)
