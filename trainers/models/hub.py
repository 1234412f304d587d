"""Downloads a pretrained trunk's files from the Hugging Face hub. Imports no ONNX library."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import (
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)

from opl.protocol.errors import InvalidInputError, UnavailableError
from opl.trainers.models.hub_layout import (
    BUILT_NETWORKS,
    CONFIG_FILE,
    ENCODER_FILES,
    PREPROCESSOR_FILE,
    TOKENIZER_FILE,
    WEIGHTS_FILE,
    read_hub_config,
)
from opl.trainers.models.hub_suggestions import suggest_nearest_model
from opl.trainers.models.options import parse_hub_source

_METADATA_TIMEOUT_SECONDS = 5
_NOT_PUBLISHED_STATUS_CODES = (401, 404)  # 401 is the answer for an unknown repository
_ADVICE_BY_STATUS_CODE = {
    403: "the hub or a proxy refuses access; a gated model needs HF_TOKEN",
    429: "the hub limits this address's requests; try again in a few minutes, or set HF_TOKEN",
}


def download_model(source: str) -> Path:
    """Return the directory with the files of the hub model `source`, downloading missing ones."""
    filename = parse_hub_source(source).filename
    if filename:
        with suggest_nearest_model(source):
            return _download_encoder(source, filename)
    with suggest_nearest_model(source):
        model_directory = _fetch_required_file(source, CONFIG_FILE).parent
    with suggest_nearest_model(source, model_directory):
        network = read_hub_config(model_directory).network
        is_buildable = network in BUILT_NETWORKS and not _find_cached_file(source, *ENCODER_FILES)
        if not (is_buildable and _fetch_file(source, WEIGHTS_FILE)):
            return _download_encoder(source, *ENCODER_FILES)
        if network == "model2vec":
            _fetch_required_file(source, TOKENIZER_FILE)
    return model_directory


def _download_encoder(source: str, *filenames: str) -> Path:
    """Fetch the first of the ONNX `filenames`, after the file that describes its input, if any."""
    try:
        _fetch_file(source, PREPROCESSOR_FILE, TOKENIZER_FILE)
    except UnavailableError:
        if not _find_cached_file(source, *filenames):
            raise
    return _get_snapshot_directory(_fetch_required_file(source, *filenames))


def find_cached_model(source: str) -> Path | None:
    """Return the directory of the hub model `source` if it is in the cache. Never download."""
    path = _find_cached_file(source, parse_hub_source(source).filename or CONFIG_FILE)
    return _get_snapshot_directory(path) if path else None


def _get_snapshot_directory(cached_path: Path) -> Path:
    return next(path for path in cached_path.parents if path.parent.name == "snapshots")


def _find_cached_file(source: str, *filenames: str) -> Path | None:
    repository, _, revision = parse_hub_source(source)
    with suppress(ValueError):
        for filename in filenames:
            cached_path = try_to_load_from_cache(repository, filename, revision=revision)
            if isinstance(cached_path, str):
                return Path(cached_path)
    return None


def _fetch_required_file(source: str, *filenames: str) -> Path:
    if path := _fetch_file(source, *filenames):
        return path
    raise InvalidInputError(f"the hub has no {' or '.join(filenames)} for {source}")


def _fetch_file(source: str, *filenames: str) -> Path | None:
    """Return the first of `filenames` that is cached, or download the first that is published."""
    if cached_path := _find_cached_file(source, *filenames):
        return cached_path
    repository, _, revision = parse_hub_source(source)
    # A branch may move between two files, so they are taken from the commit of the first.
    if first_path := _find_cached_file(source, CONFIG_FILE, PREPROCESSOR_FILE, TOKENIZER_FILE):
        revision = _get_snapshot_directory(first_path).name
    try:
        for filename in filenames:
            if _is_published(repository, filename, revision):
                return Path(hf_hub_download(repository, filename, revision=revision))
    except ValueError as error:
        raise InvalidInputError(
            f"model source {source} is not of the form hf:OWNER/NAME"
        ) from error
    except Exception as error:  # the error types depend on the client's HTTP library
        status_code = _get_status_code(error)
        if advice := _ADVICE_BY_STATUS_CODE.get(status_code):
            message = f"cannot download {source} (HTTP status {status_code}): {advice}"
            raise UnavailableError(message, reason="unsupported") from error
        raise UnavailableError(
            f"cannot download {source} ({type(error).__name__}): connect to the internet once, or "
            "give --model a directory copied from the hub, an ONNX file or a built-in such as cnn",
            reason="unsupported",
        ) from error
    return None


def _is_published(repository: str, filename: str, revision: str) -> bool:
    """Send one metadata request. Without a network, a download would retry for 30 seconds."""
    try:
        get_hf_file_metadata(
            hf_hub_url(repository, filename, revision=revision), timeout=_METADATA_TIMEOUT_SECONDS
        )
    except OSError as error:
        if _get_status_code(error) in _NOT_PUBLISHED_STATUS_CODES:
            return False
        raise
    return True


def _get_status_code(error: BaseException) -> int:
    """Return the HTTP status that caused `error`, or 0."""
    response = getattr(error, "response", None)
    if response is None:
        return _get_status_code(error.__cause__) if error.__cause__ else 0
    return int(response.status_code)
