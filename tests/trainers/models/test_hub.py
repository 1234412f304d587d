"""Tests of the real hub client against a fake hub on the loopback interface.

The client reads its settings once per process, so each download runs in a subprocess.
"""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from opl.trainers.models.hub_suggestions import find_nearest_model

DOWNLOAD_SCRIPT = """
import sys
from opl.protocol.errors import OplError
from opl.trainers.models.hub import download_model
for source in sys.argv[1:]:
    try:
        print(download_model(source))
    except OplError as error:
        print(error)
"""


@pytest.fixture
def hub_server(hub_root):
    class FakeHubHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            repository, _, revision_and_name = self.path.strip("/").partition("/resolve/")
            revision, _, name = revision_and_name.partition("/")
            path = hub_root / repository / name
            content = path.read_bytes() if path.is_file() else b""
            is_refused = repository.startswith("status/")
            self.send_response(int(repository[-3:]) if is_refused else 200 if content else 404)
            # The branch moves once a model's configuration has been fetched.
            branch_commit = ("a" if name == "config.json" else "b") * 40
            self.send_header("X-Repo-Commit", branch_commit if revision == "main" else revision)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with HTTPServer(("127.0.0.1", 0), FakeHubHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_downloads_are_cached_and_errors_give_advice(hub_server, tmp_path):
    def download_models(*sources):
        endpoint = f"http://127.0.0.1:{hub_server.server_port}"
        environment = {
            "HF_HOME": str(tmp_path),
            "HF_ENDPOINT": endpoint,
            "PATH": os.environ["PATH"],
        }
        command = [sys.executable, "-c", DOWNLOAD_SCRIPT, *sources]
        return subprocess.check_output(command, env=environment, text=True, timeout=90).splitlines()

    image_directory, text_directory, mistyped_error, malformed_error = download_models(
        "hf:maker/image", "hf:maker/text", "hf:timm/resnet18", "hf:a/b/c"
    )
    assert {path.name for path in Path(image_directory).iterdir()} == {
        "config.json",
        "model.safetensors",
    }
    assert all(
        Path(text_directory, name).is_file() for name in ("onnx/model.onnx", "tokenizer.json")
    )
    assert mistyped_error.endswith("did you mean hf:timm/resnet18.a1_in1k?")
    assert "hf:OWNER/NAME" in malformed_error

    forbidden_error, throttled_error = download_models("hf:status/403", "hf:status/429")
    assert "(HTTP status 403): the hub or a proxy refuses access" in forbidden_error
    assert "(HTTP status 429): the hub limits" in throttled_error

    hub_server.shutdown()
    hub_server.server_close()
    cached_directory, offline_error = download_models("hf:maker/text", "hf:maker/other")
    assert cached_directory == text_directory
    assert "connect to the internet once" in offline_error


@pytest.mark.parametrize(
    ("source", "config_text", "expected_name"),
    [
        ("hf:microsoft/resnet-50", "", "resnet18"),
        ("hf:timm/mobilenetv4_hybrid_medium.e500_r224_in1k", "", "mobilenetv4"),
        ("hf:timm/efficientnet_b0.ra_in1k", "", "mobilenet"),
        ("hf:maker/fruit", '{"image_size": 224, "num_attention_heads": 3}', "dinov2"),
        ("hf:maker/news", '{"vocab_size": 9, "attention_heads": 2, "0": "image"}', "MiniLM"),
        ("hf:sentence-transformers/all-MiniLM-L12-v2", "", "MiniLM"),
        ("hf:minishlab/potoin-base-8M", "", "potion-base-8M"),
    ],
)
def test_nearest_model_takes_same_kind_of_data(source, config_text, expected_name):
    assert expected_name in find_nearest_model(source, config_text)
