"""Indexing and reading CSV, TSV and JSON Lines tables."""

import json

import numpy as np
import pytest

from opl.protocol.errors import InvalidInputError
from opl.trainers.core.model import Recipe
from tests.trainers.data.sample_files import (
    TEXT_RECIPE,
    build_tokenizer,
    encode_npy,
    read_all_samples,
    scan_catalog,
    write_file,
)

EXPECTED_VALUES = [[1.5, 1200.25], [-0.125, 3], [2, 40]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.csv", "a,b,label\n1.5,1200.25,cat\n-0.125,3,cat\n2,40,cat\n"),
        ("windows.csv", "\ufeffA, B ,LABEL\r\n1.5,1200.25,Cat\r\n-.125,3,cat \r\n2,4e1,CAT"),
        ("mac.csv", "a,b,class\r1.5,1200.25,cat\r-0.125,3,cat\r2,40,cat\r"),
        ("german.csv", "sep=;\na;b;label\n1,5;1.200,25;cat\n−0,125;3;cat\n2;40;cat\n"),
        ("grouped.csv", 'a,b,label\n150%,"$1,200.25",cat\n(0.125),3,cat\n２,40,cat\n'),
        (
            "title.csv",
            "Log,,\nSaved,today\n\na,b,label\n1.5,1200.25,cat\n,,\n0.125-,3,cat\n2,40,cat",
        ),
        ("total.csv", "label,a,b\ncat,1.5,1200.25\ncat,-0.125,3\ncat,2,40\nTotal,3,1243\n"),
        ("restarted.csv", "a,b,label\n1.5,1200.25,cat\n\0\0\na,b,label\n-0.125,3,cat\n2,40,cat,\n"),
        (
            "extras.tsv",
            "\tb\tSubject ID\twhen\ta\ttime (s)\tlabel\n0\t1200.25\t1\t1 Mar 2024\t1.5\t0\tcat\n"
            "1\t3\t1\t02/03/24\t-0.125\t1\tcat\n2\t40\t2\t2024-03-03\t2\t2\tcat\n",
        ),
        (
            "lines.jsonl",
            '{"a": 1.5, "b": 1200.25, "label": "cat"}\n\n{"B": "3", "a": -0.125, "label": "cat"}\n'
            '{"label": "cat", "a": 2, "b": 40}',
        ),
    ],
)
def test_table_dialects_give_equal_values(data_directory, start_catalog, name, content):
    catalog = start_catalog(write_file(data_directory / name, content))
    assert catalog.inventory().labels == {"cat": 3}
    assert sorted(catalog.inventory().schema_.columns) == ["a", "b"]
    recipe = Recipe(kind="rows", shape=(2,), columns=(" A", "b"))
    assert read_all_samples(catalog, recipe).tolist() == EXPECTED_VALUES


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (
            "a;label\n7;cat\n1.234;cat\n",
            "line 3: '1.234' in column 'a' could be 1.234 or 1234; set",
        ),
        ('a,label\n"1,234",cat\n', "line 2: '1,234' in column 'a' could be 1234 or 1.234"),
        ("a,kind\n1,cat\n", "set data.label_column to one of 'a', 'kind'"),
        ("a,class,target\n1,cat,2\n", "set data.label_column"),
        ("1,2,3\n4,5,6\n", "names the columns"),
        ("a,A,label\n1,2,cat\n", "two columns are named 'a'"),
        (b"a,label\n1,caf\xe9\x81\n", "UTF-8"),
        ("a,label\n1,cat\n".encode("utf-32"), "UTF-8"),
        ("a,label\n", "no rows"),
        pytest.param("a,label\n" + "1" * 2**21, "a line of more than", id="long line"),
        pytest.param(
            "a,label\n" + "".join(f"1,{n}\n" for n in range(1001)), "1000 labels", id="labels"
        ),
        pytest.param(",".join(f"c{n}" for n in range(5000)), "limit is 4096", id="columns"),
    ],
)
def test_invalid_table_reports_its_cause(data_directory, start_catalog, content, expected_message):
    assert (
        expected_message
        in start_catalog(write_file(data_directory / "table.csv", content)).inventory().problem
    )


def test_settings_resolve_ambiguity(data_directory, start_catalog):
    path = write_file(data_directory / "table.csv", "a;b;Kind\n1.234;5;7.0\n")
    catalog = start_catalog(path, decimal=",", label_column="kind ", columns=["A"])
    assert catalog.inventory().labels == {"7": 1}
    assert read_all_samples(catalog).tolist() == [[1234]]


def test_invalid_rows_are_listed_and_missing_values_are_imputed(data_directory, start_catalog):
    rows = ["1,n/a,red,cat", "about 2,2,red,cat", "3,3,red,", "4,4", "5,5,red,cat", ",,,cat"]
    catalog = start_catalog(
        write_file(data_directory / "table.csv", "\n".join(["a,b,colour,label", *rows]))
    )
    assert [skip.reason.partition(";")[0] for skip in catalog.inventory().skipped] == [
        "line 3: 'about 2' in column 'a' is not a number",
        "line 4: row has no label",
        "line 5: row has 2 cells, expected 4",
        "line 7: row has no values",
    ]
    recipe = Recipe(kind="rows", shape=(2,), mean=(8, 9))
    assert read_all_samples(catalog, recipe).tolist() == [[1, 9], [5, 5]]


def test_only_invalid_last_row_marks_table_incomplete(data_directory, start_catalog):
    for ending, waiting in (("", 0), ("3,r", 1)):
        write_file(data_directory / "table.csv", "a,colour,label\n1\n2,red,cat\n" + ending)
        inventory = start_catalog().inventory()
        assert (inventory.labels, inventory.waiting) == ({"cat": 1}, waiting)


def test_columns_are_matched_by_name_across_tables(data_directory, start_catalog):
    write_file(data_directory / "1.csv", "a,b,label\n1,2,cat\n3,4,cat\n")
    write_file(
        data_directory / "2.jsonl", json.dumps({"b": 6, "a": 5, "c": [0, 1], "label": "cat"})
    )
    write_file(data_directory / "3.csv", "a,label\n7,cat\n")
    write_file(data_directory / "cat/added.npy", encode_npy(np.array([7, 8])))
    write_file(data_directory / "cat/unlabelled.csv", "b,a\n10,9\n")
    catalog = start_catalog()
    assert read_all_samples(catalog).ravel().tolist() == list(range(1, 11))
    assert read_all_samples(catalog, Recipe(kind="rows", shape=(1,), columns=("b",))).sum() == 30
    assert "column 'b'" in catalog.inventory().skipped[0].reason
    with pytest.raises(InvalidInputError, match="needs column 'z'"):
        read_all_samples(catalog, Recipe(kind="rows", shape=(1,), columns=("z",)))


def test_text_table_is_tokenised(data_directory, start_catalog):
    content = 'id,stars,text,label\n1,5,"red, ""green""\nblue",a\n2,3,cafe\u0301,b\n'
    catalog = start_catalog(write_file(data_directory / "table.csv", content))
    assert catalog.inventory().schema_.kind == "text"
    assert read_all_samples(catalog, TEXT_RECIPE, tokenizer_json=build_tokenizer()).tolist() == [
        [2, 1, 1, 3],
        [5, 0, 0, 0],
    ]


def generate_log_rows(step_count, first_step=0):
    """Column `x` counts the steps. The label changes every 400, and the subject every 1,000."""
    return "".join(
        f"{step / 50},{step // 1000},{step},{np.sin(step / 9):.3f},{'ab'[step // 400 % 2]}\n"
        for step in range(first_step, first_step + step_count)
    )


def test_windows_span_one_label_one_subject_and_one_split(data_directory, start_catalog):
    path = write_file(
        data_directory / "log.csv", "time,subject,x,y,activity\n" + generate_log_rows(2500)
    )
    catalog = start_catalog(path, window=16, columns=["x", "y"])
    schema = catalog.inventory().schema_
    assert (schema.kind, schema.shape, schema.columns) == ("series", (16, 2), ("x", "y"))
    before = read_all_samples(catalog, part="held_out")[..., 0]
    with path.open("a") as file:
        file.write(generate_log_rows(700, first_step=2500))
    assert np.array_equal(read_all_samples(catalog, part="held_out")[..., 0], before)
    scan_catalog(catalog, [path])
    train, held_out = (
        read_all_samples(catalog, part=part)[..., 0] for part in ("train", "held_out")
    )
    assert set(before.ravel()) <= set(held_out.ravel())
    assert 0.07 < len(held_out) / len(train) < 0.16
    assert not set(train.ravel()) & set(held_out.ravel())
    assert (np.diff(train) == 1).all()
    assert (train[:, 0] // 400 == train[:, -1] // 400).all()
    assert (train[:, 0] // 1000 == train[:, -1] // 1000).all()


def test_series_is_detected_by_autocorrelation(data_directory, start_catalog):
    noise = np.random.default_rng(0).normal(size=(600, 2))
    for values, kind in ((noise, "rows"), (noise.cumsum(axis=0), "series")):
        rows = "".join(f"{a},{b},{row // 300}\n" for row, (a, b) in enumerate(values))
        path = write_file(data_directory / "table.csv", "a,b,label\n" + rows)
        assert start_catalog(path).inventory().schema_.kind == kind
        assert start_catalog(path, kind="rows").inventory().labels == {"0": 300, "1": 300}


def test_short_recording_is_one_window_with_interpolated_gaps(data_directory, start_catalog):
    rows = "".join(f"{step},{'' if step == 3 else step},0\n" for step in range(6))
    write_file(data_directory / "wave/1.csv", "timestamp,x,y\n" + rows)
    assert read_all_samples(start_catalog(window=8))[..., 0].tolist() == [[0, 1, 2, 3, 4, 5, 5, 4]]
