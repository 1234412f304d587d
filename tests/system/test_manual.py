"""Every fenced block of the manual, run in order beside two real nodes.

A new page is picked up automatically. If it names a file, add that to `home_template`.
"""

import re
import shutil
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from opl.daemon.client import Client, OplError
from opl.daemon.config.authority import FleetAuthority
from opl.daemon.config.node_directory import NodeDirectory
from opl.daemon.storage.node_creation import create_node
from opl.lab.daemons import LoopbackFleet
from opl.protocol.identity import FleetIdentity
from opl.trainers.models.export import export_model
from tests.manual.page_runner import ENVIRONMENT, ManualPageRunner
from tests.manual.pages import PAGES, get_page_id, parse_code_blocks
from tests.system.driver import get_model_labels, wait_until, wait_until_settled

COLOURS = {"cat": (150, 0, 0), "dog": (0, 150, 0), "fox": (0, 0, 150)}
# Patterns that show that a page did what it says, beyond its commands' exit statuses.
EXPECTED_OUTPUT = {
    "README.md": [r"new\.jpg +dog"],
    "start.md": [r"opl2-\w+", r"labels +cat.*dog", r"new\.jpg +dog(.|\n)*new\.jpg +dog"],
    "fleet.md": [r"learning\.goal .*applied"],
    "api.md": [r'"label": ?"dog"', r'"openapi"', r"problem the earlier settings"],
    "adaptation.md": [r"wrote +foggy\.onnx"],
    "monitoring.md": [r"http://127\.0\.0\.1:\d+/", r"Wrote fleet\.html", r"timings\.csv"],
    "enrichment.md": [r"enriched +\d+ B up"],
    "outputs.md": [r"accepted a test event", r"mqtt output is off"],
    "tree.md": [r"dog/0\.jpg +dog", r"^dog$"],
    "models.md": [r"^dog$"],
}
SCENARIO_TOML = """
data = "pool"
test = "photos"
samples = 20
epochs = 0
nodes = [{labels = ["cat", "dog"]}]
"""


def write_photos(directory, labels, rng, count=30, fog=0):
    for label in labels:
        (directory / label).mkdir(parents=True)
        for number in range(count):
            pixels = rng.integers(0, 100, (8, 8, 3)) + COLOURS[label]
            pixels = pixels + fog * (255 - pixels)
            Image.fromarray(pixels.astype("uint8")).save(directory / label / f"{number}.jpg")
    return directory


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """The README's first board, which holds cats and has learned dogs from the second."""
    root, rng = tmp_path_factory.mktemp("boards"), np.random.default_rng(0)
    with LoopbackFleet(root) as daemons:
        for label in ("cat", "dog"):
            data = write_photos(root / label, [label], rng, 50)
            changes = {"data.path": str(data), "learning.enabled": label == "cat"}
            daemon = daemons.add_node({**changes, "model.source": "cnn"})
            daemon.start("env", *map("=".join, ENVIRONMENT.items()))
        wait_until(lambda: get_model_labels(daemons[0]) == {"cat", "dog"})
        yield daemons[0]
    assert "Traceback" not in "".join(daemon.log_path.read_text() for daemon in daemons)


@pytest.fixture(scope="module")
def home_template(tmp_path_factory, node):
    """The files that the pages assume."""
    home, rng = tmp_path_factory.mktemp("home_template"), np.random.default_rng(1)
    write_photos(home / "photos", ["cat", "dog"], rng)
    write_photos(home / "foggy", ["cat", "dog"], rng, fog=0.7)
    write_photos(home / "pool", COLOURS, rng)
    for name, label in (("new.jpg", "dog"), ("photo.jpg", "dog"), ("fox.jpg", "fox")):
        shutil.copy(home / "pool" / label / "0.jpg", home / name)
    for name in ("some-photos", "other-photos", "unsorted"):
        (home / name).symlink_to("photos")
    (home / "password.txt").write_text("a password\n")
    (home / "groups.txt").write_text("pet: cat, dog")
    for name in ("gateway", "camera1"):
        create_node(NodeDirectory(home / name), {"name": name}, FleetIdentity.generate_random())
    (home / "pets.onnx").write_bytes(export_model(node.load_served_model()))
    (home / "fleet.toml").write_text(SCENARIO_TOML)
    (home / "token.txt").write_text(FleetAuthority(node.directory).get_token())
    return home


@pytest.fixture
def restored_node(node, monkeypatch):
    """The shared node, whose settings are restored after the test."""
    settings, events = node.directory.settings_path.read_text(), Client.events

    def stream_one_event(client):
        """A program may follow events for ever, so the stream ends after one real event."""
        with closing(events(client)) as stream:
            node.directory.settings_path.write_text("a mistake")
            with pytest.raises(OplError):
                client.reload()
            yield next(event for event in stream if event["event"] == "problem")

    monkeypatch.setattr(Client, "events", stream_one_event)
    wait_until_settled(node)
    yield node
    if node.directory.settings_path.read_text() != settings:
        node.directory.settings_path.write_text(settings)
        node.client.reload()


@pytest.mark.parametrize("page", [*filter(parse_code_blocks, PAGES)], ids=get_page_id)
def test_page_examples_run(page, restored_node, home_template, tmp_path, monkeypatch):
    home = shutil.copytree(home_template, tmp_path / "home")
    if not any("init ~/node " in block.text for block in parse_code_blocks(page)):
        (home / "node").symlink_to(restored_node.directory.path)
    monkeypatch.chdir(home)
    monkeypatch.setenv("HOME", str(home))
    with closing(ManualPageRunner(home)) as runner:
        for block in parse_code_blocks(page):
            runner.run_block(block)
        runner.check_daemons()
    for expected in EXPECTED_OUTPUT.get(get_page_id(page), ()):
        assert re.search(expected, runner.output, re.MULTILINE), expected
