"""Waits for a server to listen, since all of a run's processes are launched at once."""

import socket
import time

_RETRY_INTERVAL_SECONDS = 0.02


def wait_for_port(port: int) -> None:
    while True:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(_RETRY_INTERVAL_SECONDS)
