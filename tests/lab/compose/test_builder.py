"""The files that the Compose lab writes on the host. tests/machines runs its containers."""

import json

import numpy as np
import pytest

from opl.daemon.config.settings_file import build_settings, parse_assignments
from opl.hwprobe.probe import HardwareProbe
from opl.hwprobe.settings import HardwareSettings
from opl.lab.compose.builder import ComposeProjectBuilder, build_scenario
from opl.lab.compose.services import OVERHEATED_CELSIUS, set_temperature
from opl.lab.partitioning import PartitionedScenario
from opl.protocol.errors import InvalidInputError
from tests import fashion_mnist
from tests.machines.debian import CHECKOUT

SCENARIO_DIRECTORY = CHECKOUT / "deploy/scenarios"


def build_services(scenario, root, profiles=()):
    """Write the lab into `root`/lab for a host with one core, and return its services."""
    for name in ("lab", "partitions"):
        (root / name).mkdir()
    builder = ComposeProjectBuilder(root / "lab", "image", host_cores=1)
    text = builder.build_compose_file(PartitionedScenario(scenario, root / "partitions"), profiles)
    assert "$" not in text.replace("$$", "")
    return json.loads(text.replace("$$", "$"))["services"]


def parse_service_settings(service):
    assignments = (argument.removeprefix("--set=") for argument in service["command"])
    return build_settings(parse_assignments(assignments))


@pytest.mark.parametrize("node_count", [2, 3, 6, None, 40])
def test_each_goal_has_only_labels_of_other_nodes(node_count, tmp_path):
    nodes = PartitionedScenario(build_scenario(None, node_count, None, {}), tmp_path).nodes
    assert len(nodes) == (node_count or 7)
    held_labels = {label for node in nodes for label in node.partition}
    for node in nodes:
        goal = set(node.settings.learning.goal)
        assert len(goal) == len(node.partition) == 2
        assert goal <= held_labels - set(node.partition)
        assert sum(map(len, node.partition.values())) == (74 if node_count == 40 else 300)


def test_insufficient_data_is_rejected(tmp_path):
    with pytest.raises(InvalidInputError, match="600 samples of 'coat' are too few for the 80"):
        build_scenario(None, 200, None, {})
    data_path = fashion_mnist.write_npz(tmp_path / "small.npz", ["coat", "dress"], 19)
    with pytest.raises(InvalidInputError, match="2 labels with at least 20"):
        build_scenario(None, 2, data_path, {})


def test_data_directory_is_copied_and_labels_are_not_interpolated(tmp_path):
    data_path = fashion_mnist.write_image_directory(tmp_path / "photos", ["coat", "dress"], 40)
    label = '${home} "a" \\ é'
    (data_path / "coat").rename(data_path / label)
    scenario = build_scenario(None, 2, data_path, {"learning.max_steps": 5})
    settings = parse_service_settings(build_services(scenario, tmp_path)["node2"])
    assert set(settings.learning.goal) == {label, "dress"}
    assert (settings.learning.max_steps, settings.model.source) == (5, None)
    copied_paths = list(tmp_path.glob("lab/node*/data/*/*"))
    assert len({path.read_bytes() for path in copied_paths}) == len(copied_paths) == 80
    assert not any(path.is_symlink() for path in copied_paths)


def test_published_scenario_gets_boards_that_can_overheat(tmp_path):
    scenario_path = SCENARIO_DIRECTORY / "vgg16-average.toml"
    nodes = build_scenario(scenario_path, None, None, {}).nodes
    labels = sorted({label for node in nodes for label in node.labels})
    data_path = tmp_path / "cifar.npz"
    np.savez(data_path, x=np.zeros((3000, 2, 2), np.uint8), y=np.arange(3000) % 10, classes=labels)
    services = build_services(build_scenario(scenario_path, None, data_path, {}), tmp_path)
    assert len({service["ports"][0] for service in services.values()}) == 7
    for name, service in services.items():
        settings = parse_service_settings(service)
        assert (settings.model.source, settings.learning.strategy) == ("vgg16", "average")
        assert service["cpus"] <= 1
        sysfs_root = tmp_path / "lab" / name / "sys"
        set_temperature(sysfs_root, OVERHEATED_CELSIUS)
        probe = HardwareProbe(HardwareSettings(sysfs_root=sysfs_root))
        assert probe.board.family != "other"
        critical_celsius = probe.board.thermal_limits.critical_celsius
        assert probe.read_sensors().temperature_celsius > critical_celsius


def test_tree_profile_enables_role_on_eight_equal_boards(tmp_path):
    scenario = build_scenario(SCENARIO_DIRECTORY / "tree.toml", None, None, {})
    services = build_services(scenario, tmp_path, ["tree"]).values()
    assert [service["cpus"] for service in services] == [0.25] * 8
    assert all("--set=tree.serve=true" in service["command"] for service in services)


def test_flower_profile_has_two_edges_and_server_without_token(tmp_path):
    scenario = build_scenario(SCENARIO_DIRECTORY / "flower.toml", None, None, {})
    services = build_services(scenario, tmp_path, ["flower"])
    server = services.pop("flower")
    nodes = [parse_service_settings(service) for service in services.values()]
    assert [node.name for node in nodes if node.federation.superlink] == ["east", "west"]
    assert [node.edge.join for node in nodes if node.edge.join] == ["east"] * 4 + ["west"] * 4
    assert server["entrypoint"][-1] == "2" and "secrets" not in server
    assert [path.name for path in (tmp_path / "lab/shared").iterdir()] == ["ca.crt"]
    description = json.loads((tmp_path / "lab/flower/app/federation/model.json").read_text())
    assert set(description["labels"]) == set(fashion_mnist.LABELS)
