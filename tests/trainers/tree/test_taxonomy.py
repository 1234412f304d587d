"""Taxonomies from files and from nested directories."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opl.protocol.errors import InvalidInputError
from opl.trainers.tree.taxonomy import build_directory_taxonomy, parse_taxonomy, read_taxonomy

LABELS = ("cat", "dog", "oak", "trout")
TAXONOMY = "animal: pet, trout\npet: cat, dog\nplant: oak\n"
DEEP_GROUPS = "g0: plant\n" + "".join(f"g{depth + 1}: g{depth}\n" for depth in range(3000))


def to_nested_names(node):
    if not node.children:
        return node.name
    return {node.name: [to_nested_names(child) for child in node.children]}


def test_groups_nest_and_single_member_group_has_no_router():
    expected = {"all": [{"animal": [{"pet": ["cat", "dog"]}, "trout"]}, "oak"]}
    assert to_nested_names(parse_taxonomy(TAXONOMY, LABELS)) == expected


@pytest.mark.parametrize(
    "content",
    [
        TAXONOMY.upper().replace("\n", "\r\n").encode("utf-8-sig"),
        TAXONOMY.replace(",", ";").encode(),
        TAXONOMY.replace(", ", "\t").encode(),
        b'"animal: pet, trout"\n"pet: cat"," dog"\n"",""\nplant: oak',
        b"# mine\n\n animal : pet,\nanimal: trout\n,,\npet: cat, dog\nplant: oak",
    ],
)
def test_editor_and_spreadsheet_formats_are_accepted(tmp_path, content):
    path = tmp_path / "taxonomy.txt"
    path.write_bytes(content)
    assert read_taxonomy(path, LABELS) == parse_taxonomy(TAXONOMY, LABELS)


def test_non_utf8_file_is_rejected(tmp_path):
    path = tmp_path / "taxonomy.txt"
    path.write_text(TAXONOMY, "utf-16")
    with pytest.raises(InvalidInputError, match="save it again with the encoding UTF-8"):
        read_taxonomy(path, LABELS)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (TAXONOMY + "pet: animal", "cycle: (pet|animal) is in (pet|animal) is in"),
        (TAXONOMY + "plant: Dog", "line 4: dog is listed twice, in pet and in plant"),
        ("pet: cat, dog", "lacks these labels of the data: oak, trout"),
        (TAXONOMY + "pet: dgo", "no samples of: dgo"),
        ("cat: dog, oak, trout", "cannot be groups: cat"),
        ("My labels\n" + TAXONOMY, "line 1: 'My labels' lacks a group or its members"),
        ("", "lists no groups"),
        (TAXONOMY + DEEP_GROUPS, "groups deep"),
    ],
    ids=lambda text: text[-20:],
)
def test_invalid_taxonomy_reports_its_cause(text, expected_message):
    with pytest.raises(InvalidInputError, match=expected_message):
        parse_taxonomy(text, LABELS)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("xyza"), st.sampled_from("abcxyz")), max_size=7))
def test_arbitrary_edges_give_complete_tree_or_error(edges):
    text = "\n".join(f"{group}: {member}" for group, member in edges)
    try:
        root = parse_taxonomy(text, {"a", "b"})
    except InvalidInputError:
        return
    assert sorted(node.name for node in root.iter_nodes() if not node.children) == ["a", "b"]


def create_sample_file(directory):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "1.jpg").touch()


@pytest.fixture
def nested_data(tmp_path):
    for directory in ("Animal/pet/cat", "Animal/pet/dog", "Animal/trout", "plant/oak"):
        create_sample_file(tmp_path / directory)
    return tmp_path


def test_nested_directories_give_same_taxonomy_as_file(nested_data):
    assert build_directory_taxonomy(nested_data, LABELS) == parse_taxonomy(TAXONOMY, LABELS)


@pytest.mark.parametrize(
    ("directory", "expected_message"),
    [
        ("plant/Cat", "label cat has two directories: Animal/pet/cat and plant/Cat"),
        ("Animal", "Animal contains both files and directories"),
    ],
)
def test_ambiguous_directories_are_rejected(nested_data, directory, expected_message):
    create_sample_file(nested_data / directory)
    with pytest.raises(InvalidInputError, match=expected_message):
        build_directory_taxonomy(nested_data, LABELS)
