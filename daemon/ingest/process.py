"""The ingest process: one `SourceRunner` for each source, and the daemon's commands to them."""

import socket
import threading
import time
from functools import partial

from pydantic import BaseModel, TypeAdapter

from opl.daemon.ingest import messages
from opl.daemon.ingest.runner import ClassifierFactory, SourceRunner, start_thread
from opl.daemon.runtime.ipc import encode_frame, read_frame_blocking

_COMMAND_ADAPTER: TypeAdapter[messages.IngestCommand] = TypeAdapter(messages.IngestCommand)
_STALL_CHECK_SECONDS = 10.0


def serve_daemon(connection: socket.socket) -> None:
    """Run until the daemon closes `connection`, which raises `EOFError`."""
    send_lock = threading.Lock()

    def send_message(message: BaseModel, payload: bytes = b"") -> None:
        with send_lock:
            connection.sendall(b"".join(encode_frame(message, payload)))

    read_message = partial(read_frame_blocking, connection.recv)
    config = messages.IngestConfig.model_validate_json(read_message()[0])
    classifier_factory = ClassifierFactory(config)
    runners = {
        name: SourceRunner(name, config, classifier_factory, send_message)
        for name in config.sources
    }

    def raise_on_stall() -> None:
        while True:
            time.sleep(_STALL_CHECK_SECONDS)
            for runner in runners.values():
                runner.raise_if_stalled()

    start_thread("watchdog", raise_on_stall)
    while True:
        match command := _COMMAND_ADAPTER.validate_json(read_message()[0]):
            case messages.SetModel():
                runners[command.source].set_model(command)
            case messages.SetSpeed():
                for runner in runners.values():
                    runner.speed = command.speed
            case messages.FetchSample():
                content, suffix = runners[command.source].encode_sample(command.input_id)
                reply = messages.SampleFetched(request_id=command.request_id, suffix=suffix)
                send_message(reply, content)
