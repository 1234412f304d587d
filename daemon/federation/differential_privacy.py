"""A client's part in a server's differential privacy: clipping, and declining other requests."""

import math
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from opl.daemon.federation.tasks import FlowerConfig
from opl.protocol.errors import InvalidInputError
from opl.trainers.core.model import Array, Weights

CLIPPING_NORM_KEY = "clipping_norm"
NORM_BIT_KEY = "norm_bit"

_WORD_PATTERN = re.compile("[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# Matches names whose words are joined by underscores. These are the terms of Flower's secure
# aggregation and local privacy, and of Opacus and TensorFlow Privacy.
_PRIVACY_NAME_PATTERN = re.compile(
    "(^|_)(l?dp(sgd)?|epsilon|noise|priva(cy|te)|sensitivity|clip(ping)?|max_grad_norm"
    "|sec_?agg(plus)?|secure)(_|$)"
)
_RELATIVE_MARGIN = 1e-5  # for a server that computes the norm in float32


class ClippedUpdate(NamedTuple):
    arrays: dict[str, Array]
    was_clipped: bool


def reject_unknown_privacy_requests(config: FlowerConfig, record_names: Iterable[str]) -> None:
    """Raise `InvalidInputError` if a key or a config record asks for privacy other than clipping.

    The server would take a reply as protected. A key that is 0, false or empty asks for nothing.
    """
    set_keys = [key for key, value in config.items() if value and key != CLIPPING_NORM_KEY]
    for name in (*record_names, *set_keys):
        if _PRIVACY_NAME_PATTERN.search("_".join(_WORD_PATTERN.findall(name)).lower()):
            raise InvalidInputError(
                f"the config's {name!r:.80} requests a privacy mechanism that opl does not "
                f"implement; it supports only `{CLIPPING_NORM_KEY}`"
            )


def clip_update(
    trained_arrays: Weights, server_arrays: Weights, names: Collection[str], clipping_norm: float
) -> ClippedUpdate:
    """Scale the change of the arrays in `names` to an L2 norm of at most `clipping_norm`.

    The bound holds for the returned float32 values, also if the server's own were float64.
    """

    def compute_delta(name: str) -> Array:
        return np.asarray(np.subtract(trained_arrays[name], server_arrays[name], dtype=np.float64))

    weight_norm = _compute_norm(server_arrays[name] for name in names)
    # Each value is rounded twice, by at most half of this epsilon: on receipt, and in the result.
    rounding_norm = float(np.finfo(np.float32).eps) * weight_norm
    max_norm = (1 - _RELATIVE_MARGIN) * clipping_norm - rounding_norm
    if max_norm <= 0:
        raise InvalidInputError(
            f"{CLIPPING_NORM_KEY} must exceed {rounding_norm:.2g}, the float32 rounding error of "
            f"these weights, got {clipping_norm:g}"
        )
    delta_norm = _compute_norm(map(compute_delta, names))
    if not math.isfinite(delta_norm):
        raise InvalidInputError(f"training diverged: the update has the norm {delta_norm}")
    arrays = dict(trained_arrays)
    if delta_norm > max_norm:
        for name in names:
            clipped = server_arrays[name] + max_norm / delta_norm * compute_delta(name)
            arrays[name] = np.asarray(clipped, np.float32)
    return ClippedUpdate(arrays, delta_norm > max_norm)


def _compute_norm(arrays: Iterable[Array]) -> float:
    return math.sqrt(sum(np.square(array, dtype=np.float64).sum() for array in arrays))
