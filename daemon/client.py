"""A client of the control API, for programs on the same board as a node.

    with Client("~/node") as node:
        print(node.predict(Path("photo.jpg"))["label"])

This module must stay quick to import, so it loads neither pydantic nor numpy at the top level.
"""

import http.client
import io
import json
import os
import select
import socket
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, cast
from urllib.parse import urlencode

from opl.daemon.config.node_directory import NodeDirectory
from opl.protocol.errors import (
    InvalidInputError,
    NoModelError,
    OplError,
    StorageError,
    UnavailableError,
    WorkerError,
    format_error,
)

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from typing_extensions import Self

    from opl.daemon.api_types import (
        Added,
        Enrichment,
        Event,
        FleetNodeReport,
        PeerReport,
        Prediction,
        SampleChange,
        SampleReport,
        SessionReport,
        SourceEvent,
        SourceReport,
        Status,
    )

__all__ = ["Client", "NotRunning", "OplError", "ResponseTimeoutError"]

# A file, a text, an array, values by column name, or an encoded file's bytes with its extension.
Sample: TypeAlias = "Path | str | NDArray[Any] | Mapping[str, Any] | tuple[bytes, str]"

# Their responses may take minutes, or never end, so the timeout covers only sending the request.
_LONG_RUNNING_ENDPOINTS = frozenset({"adapt", "enrich", "events", "tree/deploy"})


class NotRunning(UnavailableError):
    """The node's daemon is not running, or it stopped before it responded."""


class ResponseTimeoutError(UnavailableError):
    """The node's daemon is running, but did not respond within the client's timeout."""


class Client:
    """A connection to a node that is reopened after a restart. Use one client for each thread.

    `node` is the node's directory. It defaults to `OPL_NODE`, then to the installed service's.
    `timeout` is in seconds, or None for no limit. It does not apply to `adapt`, `enrich` and
    `events`, which wait for as long as the node works on them.
    """

    def __init__(self, node: str | Path | None = None, timeout: float | None = 60.0) -> None:
        node_directory = NodeDirectory.open_selected(Path(node).expanduser() if node else None)
        self._connection = _ControlConnection(node_directory, timeout)

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def predict(self, sample: Sample, *, sample_rate: float | None = None) -> "Prediction":
        """Classify `sample` with the served model. A waveform array needs its `sample_rate`."""
        return cast("Prediction", self._post_sample("predict", sample, sample_rate))

    def add_sample(self, label: str, sample: Sample, *, sample_rate: float | None = None) -> Path:
        """Store `sample` under `label`, and return its path once it is synced to disk."""
        return Path(self.store_sample(label, sample, sample_rate=sample_rate)["path"])

    def store_sample(
        self, label: str, sample: Sample, *, sample_rate: float | None = None
    ) -> "Added":
        """Add `sample` as `add_sample` does, and return both its `path` and its `id`."""
        return cast("Added", self._post_sample("samples", sample, sample_rate, label=label))

    def list_samples(self, *labels: str) -> "list[SampleReport]":
        """Return the samples of `labels`, or all samples."""
        return cast("list[SampleReport]", self._request_json("GET", "samples", label=labels))

    def relabel_samples(
        self,
        new_label: str,
        *,
        ids: Iterable[str] = (),
        paths: Iterable[str | Path] = (),
        samples: Iterable[Sample] = (),
        labels: Iterable[str] = (),
    ) -> "list[SampleChange]":
        """Give `new_label` to the samples that match any argument, and move their files.

        `paths` are absolute or relative to the data directory. `samples` are matched by content.
        """
        body = self._encode_selection(ids, paths, samples, labels)
        changes = self._request_json("POST", "samples/relabel", body, label=new_label)
        return cast("list[SampleChange]", changes)

    def delete_samples(
        self,
        *,
        ids: Iterable[str] = (),
        paths: Iterable[str | Path] = (),
        samples: Iterable[Sample] = (),
        labels: Iterable[str] = (),
    ) -> "list[SampleChange]":
        """Delete samples, selected as in `relabel_samples`, and remove their files."""
        body = self._encode_selection(ids, paths, samples, labels)
        return cast("list[SampleChange]", self._request_json("POST", "samples/delete", body))

    def status(self) -> "Status":
        return cast("Status", self._request_json("GET", "status"))

    def peers(self, *, include_absent: bool = False) -> "list[PeerReport]":
        """Return the nodes in range, and with `include_absent` the other contributors too."""
        endpoint = "peers/all" if include_absent else "peers"
        return cast("list[PeerReport]", self._request_json("GET", endpoint))

    def get_fleet_status(self) -> "list[FleetNodeReport]":
        """Return the last status of each of the fleet's nodes, this one included."""
        return cast("list[FleetNodeReport]", self._request_json("GET", "fleet/status"))

    def sessions(self) -> "list[SessionReport]":
        return cast("list[SessionReport]", self._request_json("GET", "sessions"))

    def records(self, *, recent: bool = False) -> dict[str, Any]:
        """Return the timings, accuracies and temperatures that a report is built from."""
        return cast(
            "dict[str, Any]", self._request_json("GET", "records/recent" if recent else "records")
        )

    def adapt(self, blocks: Sequence[str] | None = None) -> dict[str, Any]:
        """Adapt to the node's own data, training `blocks` if given. This may take minutes."""
        query = {} if blocks is None else {"block": [*blocks, "head"]}
        return cast("dict[str, Any]", self._request_json("POST", "adapt", None, **query))

    def enrich(self) -> "Enrichment":
        """Enrich the newest samples from the node's server. The first call may take minutes."""
        return cast("Enrichment", self._request_json("POST", "enrich"))

    def create_login_code(self) -> str:
        """Return a code that logs one browser in to the dashboard, at `/login?code=CODE`."""
        return cast(str, self._request_json("POST", "dashboard/login")["code"])

    def revoke_logins(self) -> None:
        """Log every browser out of the dashboard."""
        self._request_json("POST", "dashboard/logout")

    def reload(self) -> None:
        """Make the node apply changed settings immediately."""
        self._request_json("POST", "reload")

    def list_sources(self) -> "list[SourceReport]":
        return cast("list[SourceReport]", self._request_json("GET", "sources"))

    def list_events(
        self, limit: int = 100, source: str = "", label: str = "", since: float = 0.0
    ) -> "list[SourceEvent]":
        """Return the sources' latest events, the newest first. `since` is a Unix time."""
        query = {"limit": limit, "source": source, "label": label, "since": since}
        return cast("list[SourceEvent]", self._request_json("GET", "sources/events", None, **query))

    def read_snapshot(self, event_id: int) -> bytes:
        """Return the sample file at which an event was recognised. Its `snapshot` is the format."""
        endpoint = "sources/snapshot"
        with self._connection.translate_errors(endpoint):
            return self._connection.send_request("GET", endpoint, None, {"id": event_id}).read()

    def events(self) -> "Iterator[Event]":
        """Return an iterator over the events that follow this call. It ends when the node stops."""
        connection = _ControlConnection(self._connection.node_directory, self._connection.timeout)
        with connection.translate_errors("events"):
            response = connection.send_request("GET", "events", None, {})

        def iterate_events() -> "Iterator[Event]":
            with closing(connection), suppress(http.client.IncompleteRead, ConnectionError):
                yield from map(json.loads, response)

        return iterate_events()

    def _request_json(
        self, method: str, endpoint: str, body: bytes | None = None, **query: object
    ) -> Any:
        """Send a request to `/v1/{endpoint}`, and return the response's decoded JSON body."""
        with self._connection.translate_errors(endpoint):
            return json.loads(self._connection.send_request(method, endpoint, body, query).read())

    def _post_sample(
        self, endpoint: str, sample: Sample, sample_rate: float | None, **query: str
    ) -> Any:
        if sample_rate is not None:
            query["sample_rate"] = str(sample_rate)
        content, extension = self._encode_sample(sample)
        try:
            return self._request_json("POST", endpoint, content, format=extension, **query)
        except OplError as error:
            # Unlike Path.is_file, this accepts a text that is too long to be a file name.
            if isinstance(sample, str) and os.path.isfile(sample):  # noqa: PTH113
                error.args = (f"{error}; a str is a text, so give a file as Path({sample!r})",)
            raise

    def _encode_selection(
        self,
        ids: Iterable[str],
        paths: Iterable[str | Path],
        samples: Iterable[Sample],
        labels: Iterable[str],
    ) -> bytes:
        from opl.trainers.data.hashing import hash_to_int64
        from opl.trainers.data.sample_lookup import format_sample_id

        for name, values in {
            "ids": ids,
            "paths": paths,
            "samples": samples,
            "labels": labels,
        }.items():
            if isinstance(values, str | Path):  # the characters of a label may be labels too
                raise InvalidInputError(f"{name} must be a list, got {values!r:.80}")
        keys = (hash_to_int64(self._encode_sample(sample)[0]) for sample in samples)
        selection = {
            "ids": [*ids, *map(format_sample_id, keys)],
            "paths": list(map(str, paths)),
            "labels": list(labels),
        }
        return json.dumps(selection).encode()

    def _encode_sample(self, sample: Sample) -> tuple[bytes, str]:
        """Return the content of a file that holds `sample`, and the file's extension."""
        if isinstance(sample, tuple) and sample and isinstance(sample[0], bytes):
            return sample
        if isinstance(sample, bytes):
            raise InvalidInputError(
                f"the sample is {len(sample)} bytes with no format; "
                'give the bytes of a file with its extension, as in (content, "jpg")'
            )
        if isinstance(sample, str):
            return sample.encode(), "txt"
        try:
            if isinstance(sample, os.PathLike):
                return Path(sample).read_bytes(), Path(sample).suffix
            import numpy as np

            if isinstance(sample, Mapping):
                sample = np.transpose(self._order_columns(sample))
            buffer = io.BytesIO()
            np.save(buffer, sample, allow_pickle=False)
        except (OSError, ValueError) as error:
            raise InvalidInputError(f"cannot send the sample: {format_error(error)}") from None
        return buffer.getvalue(), "npy"

    def _order_columns(self, sample: Mapping[str, Any]) -> list[Any]:
        """Return the values of `sample` in the order of the node's columns, if it has any."""
        values_by_column = {name.strip().casefold(): values for name, values in sample.items()}
        columns = self.status()["columns"]
        for column in columns:
            if column not in values_by_column:
                raise InvalidInputError(f"the sample lacks the column {column!r}")
        return [values_by_column[column] for column in columns or values_by_column]


class _ControlConnection(http.client.HTTPConnection):
    """A persistent HTTP connection to a node's Unix socket."""

    def __init__(self, node_directory: NodeDirectory, timeout_seconds: float | None) -> None:
        super().__init__("localhost", timeout=timeout_seconds)
        self.node_directory = node_directory

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        try:
            with self.node_directory.open_socket_address() as address:
                self.sock.connect(address)
        except (FileNotFoundError, ConnectionRefusedError):
            command = self.node_directory.start_command
            raise NotRunning(f"the node is not running; start it with `{command}`") from None
        except BlockingIOError:
            # With a timeout set, a Unix socket fails at once if the listener's backlog is full.
            raise UnavailableError(
                f"the node {self.node_directory.path} has too many pending connections"
            ) from None
        except PermissionError:
            raise StorageError(self.node_directory.permission_message) from None

    def send_request(
        self, method: str, endpoint: str, body: bytes | None, query: Mapping[str, object]
    ) -> http.client.HTTPResponse:
        """Return the response with its body unread, or raise the error that it reports."""
        if self.sock and self._is_closed_by_node():
            self.close()
        if self.sock:
            self.sock.settimeout(self.timeout)
        # The node may refuse a large body and disconnect before it is sent. Its response says why.
        with suppress(BrokenPipeError):
            self.request(method, f"/v1/{endpoint}?{urlencode(query, doseq=True)}", body)
        if endpoint in _LONG_RUNNING_ENDPOINTS:
            self.sock.settimeout(None)
        response = self.getresponse()
        if response.status != HTTPStatus.OK:
            raise _read_error(response)
        return response

    @contextmanager
    def translate_errors(self, endpoint: str) -> Iterator[None]:
        """Raise the block's transport failures as `OplError`s, and disconnect on any failure."""
        path = self.node_directory.path
        try:
            yield
        except BaseException as error:
            # Otherwise a late response would be read as the response to the next request.
            self.close()
            if isinstance(error, TimeoutError):
                raise ResponseTimeoutError(
                    f"the node {path} did not answer /v1/{endpoint} within {self.timeout} s"
                ) from None
            if isinstance(error, OSError | http.client.HTTPException):
                raise NotRunning(f"the node {path} did not answer: {error}") from None
            raise

    def _is_closed_by_node(self) -> bool:
        """Return whether the idle socket is readable, which it is only at the end of the stream."""
        poller = select.poll()  # select.select fails for descriptors from 1,024 up
        poller.register(self.sock, select.POLLIN)
        return bool(poller.poll(0))


def _read_error(response: http.client.HTTPResponse) -> OplError:
    """Return the error for the status of a failed `response`, with the node's message."""
    if response.headers.get_content_subtype() == "json":
        message = json.loads(response.read())["error"]
    else:
        message = f"the node answered with HTTP status {response.status} {response.reason}"
    if response.status == HTTPStatus.CONFLICT:
        error = NoModelError()
        error.args = (message,)
        return error
    if response.status == HTTPStatus.SERVICE_UNAVAILABLE:
        return UnavailableError(message)
    if response.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return WorkerError(message)
    return InvalidInputError(message)
