"""Suggests the documented hub model that is nearest to one that cannot be loaded."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from difflib import SequenceMatcher
from pathlib import Path

from opl.protocol.errors import InvalidInputError
from opl.protocol.schema import DataKind
from opl.trainers.models.hub_layout import CONFIG_FILE
from opl.trainers.models.options import PINNED_REVISIONS, resolve_model_source

# Words of a model's name or configuration. The first pattern that matches gives its kind of data.
_KIND_PATTERNS: dict[DataKind, str] = {
    "audio": r"whisper|wav2vec|hubert|yamnet|audio|speech|num_mel_bins",
    "image": r"timm/|pretrained_cfg|image|vision|num_channels|(res|mobile|efficient)net|dino|yolo",
    "text": r"vocab_size|bert|minilm|potion|model2vec|sentence",
}
_TRANSFORMER_PATTERN = r"attention_heads|\b(vit|deit|swin|clip)|bert"
_MIN_NAME_SIMILARITY = 0.6
_MAX_CONFIG_BYTES = 1 << 20


@contextmanager
def suggest_nearest_model(source: str, model_directory: Path | None = None) -> Iterator[None]:
    """Append a suggestion to an `InvalidInputError` about `source`, unless that is documented."""
    try:
        yield
    except InvalidInputError as error:
        if source in PINNED_REVISIONS:
            raise
        config_text = ""
        with suppress(OSError):
            if model_directory:
                with (model_directory / CONFIG_FILE).open(errors="replace") as file:
                    config_text = file.read(_MAX_CONFIG_BYTES)
        nearest_source = find_nearest_model(source, config_text)
        raise InvalidInputError(f"{error}; did you mean {nearest_source}?") from error


def find_nearest_model(source: str, config_text: str = "") -> str:
    """Return the model for the same data with a similar name, or else with a similar size."""
    # Only the keys count: a value such as a label may hold any word.
    description = " ".join([source, *re.findall(r'"(\w+)"\s*:', config_text)]).lower()
    kind = _infer_kind(description)
    similarities = {
        candidate: _compute_similarity(_shorten_name(source), _shorten_name(candidate))
        for candidate in PINNED_REVISIONS
        if kind in (None, _infer_kind(candidate.lower()))
    }
    if similarities and (kind is None or max(similarities.values()) >= _MIN_NAME_SIMILARITY):
        return max(similarities, key=similarities.__getitem__)
    size = "large" if re.search(_TRANSFORMER_PATTERN, description) else "small"
    return resolve_model_source(size, kind or "image")


def _compute_similarity(name: str, other_name: str) -> float:
    """Compare two names, of which the first words, the families, count for half."""
    family, other_family = (re.split(r"[-_]", text)[0] for text in (name, other_name))
    family_ratio = SequenceMatcher(None, family, other_family).ratio()
    return (family_ratio + SequenceMatcher(None, name, other_name).ratio()) / 2


def _infer_kind(description: str) -> DataKind | None:
    matches = (kind for kind, pattern in _KIND_PATTERNS.items() if re.search(pattern, description))
    return next(matches, None)


def _shorten_name(source: str) -> str:
    """Return the name without its owner and its weights' tag."""
    return re.split(r"[:/]", source)[-1].split(".")[0].lower()[:100]
