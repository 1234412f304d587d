"""Partitioning a data set among a scenario's nodes."""

from itertools import product

import numpy as np
import pytest

from opl.lab.partitioning import DatasetPartitioner, PartitionedScenario
from opl.protocol.errors import InvalidInputError
from tests import fashion_mnist
from tests.lab.scenarios import create_scenario
from tests.trainers.data.sample_files import write_file


def partition_scenario(root, **scenario_values):
    return PartitionedScenario(create_scenario(root, **scenario_values), root)


def test_files_that_node_ignores_are_not_partitioned(tmp_path):
    sample_names = ("Cat/1.png", "Cat/more/2.PNG", "a%2Fb/1.png")
    ignored_names = (
        ".git/HEAD.txt",
        "__MACOSX/Cat/1.png",
        "Cat/Thumbs.db",
        "Cat/README.md",
        "top.png",
    )
    for name in (*sample_names, *ignored_names):
        write_file(tmp_path / name, b"content")
    assert DatasetPartitioner(tmp_path, 0).remaining_counts == {"cat": 2, "a/b": 1}


def test_random_labels_use_all_data_in_disjoint_partitions(tmp_path):
    nodes = [{"count": 50, "random_labels": 1, "random_goal": 3, "name": "van"}]
    scenario = partition_scenario(tmp_path, nodes=nodes, samples=60)
    rows = np.concatenate([rows for node in scenario.nodes for rows in node.partition.values()])
    assert len(set(rows)) == len(rows) == 3000
    assert scenario.nodes[-1].settings.name == "van50"
    for node in scenario.nodes:
        goal = scenario.get_goal(node)
        assert len({*node.partition, *goal}) == len(goal) == 3


def test_more_samples_than_available_require_overlap(tmp_path):
    nodes = [{"count": 60, "random_labels": 1, "random_goal": 3}]
    with pytest.raises(InvalidInputError, match="too few labels with 60 samples left"):
        partition_scenario(tmp_path, nodes=nodes, samples=60)
    scenario = partition_scenario(tmp_path, nodes=nodes, samples=60, overlap=True)
    assert [len(node.partition) for node in scenario.nodes] == [1] * 60


def test_mislabelled_node_has_its_labels_swapped(tmp_path):
    fashion_mnist.write_image_directory(tmp_path / "train", ["trouser", "coat"], 3)
    nodes = [{"labels": ["coat", "trouser"], "mislabelled": True}]
    (node,) = partition_scenario(tmp_path, data="train", samples=3, nodes=nodes).nodes
    links = (node.settings.data.path / "coat").rglob("*.png")
    assert [link.resolve().parent.name for link in links] == ["trouser"] * 3


@pytest.mark.parametrize(
    "template",
    ["{split}/{label}/{index}.png", "{split}/{label}.{index}.png", "{label}/{split}/{index}.png"],
)
def test_only_the_training_split_is_partitioned(tmp_path, template):
    for split, label, index in product(("train", "test"), ("oak", "elm"), range(3)):
        name = template.format(split=split, label=label, index=index)
        write_file(tmp_path / "source" / name, f"{split} {label}")
    partitioner = DatasetPartitioner(tmp_path / "source", 0)
    assert partitioner.remaining_counts == {"elm": 3, "oak": 3}
    partition = partitioner.allocate_partition(["oak"], 3)
    output_directory = partitioner.write_partitions([partition], tmp_path / "node")
    assert [link.read_text() for link in output_directory.rglob("*.png")] == ["train oak"] * 3
    assert DatasetPartitioner(output_directory, 0).remaining_counts == {"oak": 3}
