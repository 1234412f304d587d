"""The client of a deployed tree, for programs on the board that deployed it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import cast

import numpy as np

from opl.daemon.api_types import Prediction
from opl.daemon.client import Client
from opl.daemon.tree.directory import TreeDirectory
from opl.daemon.tree.reports import TreeReport
from opl.protocol.limits import MEBIBYTE
from opl.protocol.tree import MAX_BATCH_SAMPLES
from opl.trainers.core.model import Array, Recipe
from opl.trainers.data.inputs import PredictionInput
from opl.trainers.tree.batches import compute_sample_bytes, format_sample_spec

_TARGET_BATCH_BYTES = 2 * MEBIBYTE


class TreeClient(Client):
    """A `Client` with the operations on a tree."""

    def deploy(self, tree_directory: TreeDirectory, pinned: Mapping[str, str]) -> TreeReport:
        """Deploy a trained tree. `pinned` gives a board's name or ID for some tree nodes."""
        tree = tree_directory.read_trained_tree().model_copy(
            update={"origin": None, "pinned": dict(pinned)}
        )
        for digest in tree_directory.list_shard_digests(tree):
            self._request_json("POST", "tree/shards", tree_directory.blob_store.read_blob(digest))
        return cast(
            TreeReport, self._request_json("POST", "tree/deploy", tree.model_dump_json().encode())
        )

    def tree(self) -> TreeReport:
        """Return the ID, the sample format and the boards of the deployed tree."""
        return cast(TreeReport, self._request_json("GET", "tree"))

    def classify(self, tree: str, batch: Array, *, is_cropped: bool = False) -> list[Prediction]:
        """Classify up to 64 samples, which were read for the tree with the ID `tree`.

        A tree that was trained on a part of each image requires `is_cropped`.
        """
        query = {"tree": tree, "form": format_sample_spec(batch.dtype, batch.shape[1:])}
        if is_cropped:
            query["cropped"] = "true"
        return cast(
            list[Prediction], self._request_json("POST", "tree/classify", batch.tobytes(), **query)
        )


def classify_stream(
    inputs: Iterable[PredictionInput],
    recipe: Recipe,
    classify: Callable[[Array], list[Prediction]],
    max_in_flight: int,
) -> Iterator[tuple[PredictionInput, Prediction | None]]:
    """Yield each input in order with its prediction, which is None for an unreadable input.

    Up to `max_in_flight` calls of `classify` run at once, in threads.
    """
    batch_size = min(MAX_BATCH_SAMPLES, max(1, _TARGET_BATCH_BYTES // compute_sample_bytes(recipe)))
    remaining_inputs = iter(inputs)
    pending: deque[tuple[list[PredictionInput], Future[list[Prediction]]]] = deque()

    def classify_readable(batch: list[PredictionInput]) -> list[Prediction]:
        samples = [item.sample for item in batch if item.sample is not None]
        return classify(np.stack(samples)) if samples else []

    executor = ThreadPoolExecutor(max_in_flight)
    try:
        while (batch := list(islice(remaining_inputs, batch_size))) or pending:
            if batch:
                pending.append((batch, executor.submit(classify_readable, batch)))
            # Reading runs ahead of the window, so that one slow batch does not empty it.
            if not batch or len(pending) > 2 * max_in_flight:
                oldest_batch, future = pending.popleft()
                predictions = iter(future.result())
                for item in oldest_batch:
                    prediction = None if item.sample is None else next(predictions)
                    if prediction and item.box:
                        prediction["box"] = item.box
                    yield item, prediction
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
