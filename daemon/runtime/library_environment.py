"""Environment variables that configure opl's libraries. Child processes inherit them."""

import os
from importlib import import_module


def set_library_environment() -> None:
    """Set the variables that are not already set. Call this before importing the libraries."""
    # ONNX Runtime has its own threads, so a BLAS thread pool would only spin and use memory.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Plugin discovery reads every installed package's metadata, in every process.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")


def import_aiohttp() -> None:
    """Import it without the system's CA bundle, which costs time and memory and is never used."""
    bundle_path = os.environ.get("SSL_CERT_FILE")
    os.environ["SSL_CERT_FILE"] = os.devnull
    import_module("aiohttp")
    del os.environ["SSL_CERT_FILE"]
    if bundle_path:
        os.environ["SSL_CERT_FILE"] = bundle_path
