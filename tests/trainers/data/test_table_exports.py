"""Tables as loggers, spreadsheets and statistics programs export them."""

import io
import json
import zipfile

import numpy as np
import pytest

from opl.trainers.core.model import Recipe
from opl.trainers.data.categories import encode_category
from opl.trainers.data.inputs import read_inputs
from opl.trainers.data.inventory import DataOptions
from opl.trainers.data.tables import json_documents
from opl.trainers.data.tables.clocks import estimate_rate_hz
from tests.trainers.data.sample_files import (
    TEXT_RECIPE,
    build_catalog_recipe,
    build_tokenizer,
    encode_npy,
    encode_workbook,
    format_table,
    get_sample_keys,
    read_all_samples,
    scan_catalog,
    to_sorted_bytes,
    write_file,
)


def to_records(rows):
    return [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]


def to_columns(rows):
    return {column[0]: column[1:] for column in zip(*rows, strict=True)}


def format_r_table(rows, separator):
    named_rows = [
        [f'"{number}"', *row[:-1], f'"{row[-1]}"'] for number, row in enumerate(rows[1:], 1)
    ]
    return format_table([[f'"{name}"' for name in rows[0]], *named_rows], separator)


def generate_wave(rng, period_rows, row_count=96, column_count=2):
    phases = 2 * np.pi * np.arange(row_count)[:, None] / period_rows + rng.uniform(
        0, 6, column_count
    )
    return (np.sin(phases) + rng.normal(0, 0.05, phases.shape)).round(3)


def predict_samples(path, recipe):
    inputs = list(read_inputs(path, recipe, b"", DataOptions()))
    assert [entry.error for entry in inputs] == [""] * len(inputs)
    return np.stack([entry.sample for entry in inputs])


ENCODERS = {
    "utf16.tsv": lambda rows: format_table(rows, "\t").encode("utf-16"),
    "utf16be.csv": lambda rows: format_table(rows).encode("utf-16-be"),
    "excel.csv": lambda rows: format_table(rows, ";").replace(".", ",").encode("cp1252"),
    "r.csv": lambda rows: format_r_table(rows, ","),
    "r.txt": lambda rows: format_r_table(rows, " "),
    "book.xlsx": lambda rows: encode_workbook(
        {"Notes": [["Kept cool"], ["By Jo"]], "Data": [["Title"], [], *rows]}
    ),
    "records.json": lambda rows: json.dumps(to_records(rows), indent=1),
    "lines.json": lambda rows: "\n".join(map(json.dumps, to_records(rows))).encode("utf-8-sig"),
    "wrapped.json": lambda rows: json.dumps(
        {"tags": [{}], "result": {"rows": to_records(rows)}}
    ).encode("utf-16"),
    "arrays.json": json.dumps,
    "split.json": lambda rows: json.dumps({"data": rows[1:], "columns": rows[0]}),
    "columns.json": lambda rows: json.dumps(to_columns(rows)),
    "pandas.json": lambda rows: json.dumps(
        {name: dict(enumerate(cells)) for name, cells in to_columns(rows).items()}
    ),
}


def generate_table(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(0, 10.0 ** rng.integers(0, 4), (rng.integers(12, 40), rng.integers(2, 5)))
    names = ["größe °c", "b", "c", "d"][: values.shape[1]]
    labels = [("café", "thé")[index % 2] for index in range(len(values))]
    rows = [
        [*row, label]
        for row, label in zip(values.round(seed % 4 + 1).tolist(), labels, strict=True)
    ]
    return [[*names, "label"], *rows]


@pytest.mark.parametrize("name", ENCODERS)
def test_containers_give_the_samples_and_keys_of_plain_csv(data_directory, start_catalog, name):
    for seed in range(4):
        rows = generate_table(seed + 4 * len(name))
        catalog = start_catalog(write_file(data_directory / "plain.csv", format_table(rows)))
        expected = catalog.inventory().labels, get_sample_keys(catalog, "all")
        catalog = start_catalog(write_file(data_directory / name, ENCODERS[name](rows)))
        assert (catalog.inventory().labels, get_sample_keys(catalog, "all")) == expected
        assert catalog.inventory().skipped == ()
        samples = predict_samples(data_directory / name, build_catalog_recipe(catalog))
        assert samples.tolist() == np.float32([row[:-1] for row in rows[1:]]).tolist()
        assert to_sorted_bytes(read_all_samples(catalog)) == to_sorted_bytes(samples)


@pytest.mark.parametrize("seed", range(8))
def test_missing_header_loses_no_row(data_directory, start_catalog, seed):
    rows = generate_table(seed)[1:]
    label_first = [[row[-1], *row[:-1]] for row in rows]
    content = format_table(label_first if seed % 2 else rows, ",\t ;"[seed // 2])
    catalog = start_catalog(write_file(data_directory / "rows.data", content), decimal=".")
    assert sorted(catalog.inventory().labels) == ["café", "thé"]
    assert to_sorted_bytes(read_all_samples(catalog)) == to_sorted_bytes(
        np.float32([row[:-1] for row in rows])
    )


@pytest.mark.parametrize("header", ["0,1,2", "400.5,410,label"])
def test_numbers_may_name_columns(data_directory, start_catalog, header):
    write_file(data_directory / "7/rows.csv", f"{header}\n5,1,7\n2,8,7\n")
    assert start_catalog().inventory().labels == {"7": 2}


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252", "utf-8-sig"])
def test_text_file_is_decoded(data_directory, start_catalog, encoding):
    write_file(data_directory / "a/1.txt", "red café".encode(encoding))
    samples = read_all_samples(start_catalog(), TEXT_RECIPE, tokenizer_json=build_tokenizer())
    assert samples.tolist() == [[2, 5, 0, 0]]


def test_encoding_is_found_after_a_long_start_in_ascii(data_directory, start_catalog):
    content = "a,label\n" + "1.5,tea\n2.5,cocoa\n" * 1200 + "3.5,café\n"
    path = write_file(data_directory / "rows.csv", content.encode("cp1252"))
    assert start_catalog(path).inventory().labels["café"] == 1


ROWS = np.arange(300)
JITTER = np.random.default_rng(0).random(300)
COLUMNS = {
    "q": (ROWS, True),
    "zeitpunkt": (np.cumsum(-np.log(JITTER)), True),
    "jittery": (ROWS * 20 + JITTER * 8, True),
    "overflowing": (ROWS % 64, True),
    "coarse": (ROWS // 10, True),
    "remaining": (900 - 3 * ROWS, True),
    "shuffled": (1.7e12 + JITTER * 1e9, True),
    "sorted": (np.sort(JITTER), False),
    "age": (np.sort(JITTER * 40).round(), False),
    "slow": (np.sin(ROWS / 180), False),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_clocks_are_recognised_by_their_values(data_directory, start_catalog, name):
    values, is_clock = COLUMNS[name]
    noise = np.random.default_rng(1).normal(size=300).round(2)
    rows = zip(values.round(5), noise, ROWS % 2, strict=True)
    path = write_file(data_directory / "table.csv", format_table([[name, "v", "label"], *rows]))
    inventory = start_catalog(path).inventory()
    assert inventory.schema_.columns == (("v",) if is_clock else (name, "v"))
    assert inventory.inferred.get("unused columns") == (
        f"{name} (clock or counter)" if is_clock else None
    )
    assert inventory.skipped == ()


@pytest.mark.parametrize(
    ("name", "first_time", "step", "rate_hz"),
    [
        ("t", 0, 0.02, 50),
        ("timestamp", 0, 16, 62.5),
        ("time", 1.7e18, 1e7, 100),
        ("uptime_us", 5, 2500, 400),
        ("time", 0, 1, 0),
    ],
)
def test_rate_follows_from_the_time_column(
    data_directory, start_catalog, name, first_time, step, rate_hz
):
    rows = np.column_stack([first_time + step * ROWS, np.sin(ROWS / 3)]).tolist()
    write_file(data_directory / "a/log.csv", format_table([[name, "v"], *rows]))
    assert start_catalog().inventory().schema_.rate_hz == rate_hz


def test_tables_are_read_alike_in_any_order(data_directory, start_catalog):
    rng = np.random.default_rng(0)
    tables = {
        "idle": rng.normal(size=(96, 2)).round(3),
        "walk": generate_wave(rng, 20),
        "warm": np.column_stack([ROWS[:96] / 8, generate_wave(rng, 30)[:, 0]]),
    }
    for order in (["idle", "walk", "warm"], ["warm", "idle", "walk"]):
        root = data_directory / order[0]
        root.mkdir()
        catalog = start_catalog(root, window=16)
        for label in order:
            path = write_file(root / label / "log.csv", format_table([["a", "b"], *tables[label]]))
            inventory = scan_catalog(catalog, [path])
        assert (inventory.labels, inventory.schema_.shape) == (dict.fromkeys(tables, 10), (16, 2))


def test_categories_match_between_nodes_and_in_prediction(data_directory, start_catalog):
    def write_rows(name, materials):
        rows = [
            [index * 7 % 5, materials[index % len(materials)], "g", index % 3]
            for index in range(24)
        ]
        return write_file(
            data_directory / name, format_table([["mass", "material", "unit", "label"], *rows])
        )

    catalog = start_catalog(write_rows("first.csv", ["steel", "brass"]))
    schema, recipe = catalog.inventory().schema_, build_catalog_recipe(catalog)
    assert catalog.inventory().inferred["columns"] == "mass, material (categorical)"
    assert len(get_sample_keys(catalog, "all")) == 5 * 2
    catalog = start_catalog(write_rows("second.csv", ["Brass "]))
    assert catalog.inventory().schema_.columns == schema.columns
    assert {tuple(row[1:]) for row in read_all_samples(catalog, recipe)} == {
        encode_category("brass")
    }

    samples = predict_samples(
        write_file(data_directory / "new.csv", "material,mass\nSTEEL,1\ntin,2\n,3\n"), recipe
    )
    assert [tuple(row[1:]) for row in samples] == [
        encode_category("steel"),
        encode_category("tin"),
        (0,) * 32,
    ]
    assert np.flatnonzero(encode_category("steel")).tolist() == [
        2,
        24,
        25,
    ]  # stored in trained models
    # Programs and models that know only the numbers keep working.
    write_file(data_directory / "node/9/added.npy", encode_npy(np.array([7.0])))
    write_rows("node/rows.csv", ["steel", "brass"])
    catalog = start_catalog(data_directory / "node")
    assert read_all_samples(catalog)[-1].tolist() == [7] + [0] * 32
    assert read_all_samples(catalog, Recipe(kind="rows", shape=(1,))).shape == (25, 1)


def test_column_that_repeats_the_label_is_not_used(data_directory, start_catalog):
    rows = [[index % 5, f"part {index}", "ab"[index % 2], index % 2] for index in range(20)]
    path = write_file(
        data_directory / "t.csv", format_table([["v", "part", "class_name", "label"], *rows])
    )
    unused_columns = start_catalog(path).inventory().inferred["unused columns"]
    assert unused_columns == "part (identifier), class_name (repeats the label)"


def test_names_of_people_do_not_make_a_table_text(data_directory, start_catalog):
    rows = [[f"Ms Jo Smith{n}", n * n % 7, n % 3, "ab"[n % 2], n % 5] for n in range(20)]
    path = write_file(
        data_directory / "t.csv", format_table([["name", "age", "deck", "port", "label"], *rows])
    )
    assert start_catalog(path).inventory().inferred["columns"] == "age, deck, port (categorical)"


def write_sensors(directory, container, readings):
    """Write `readings`, which has the rows of time in seconds and value for each sensor."""
    long_rows = [[time, name, value] for name, rows in readings.items() for time, value in rows]
    if container == "files":
        for name, rows in readings.items():
            stamped_rows = [
                [1_700_000_000 * 10**9 + round(time * 1e9), time, value] for time, value in rows
            ]
            write_file(
                directory / f"take/{name}.csv",
                format_table([["time", "seconds_elapsed", "x"], *stamped_rows]),
            )
        write_file(directory / "take/Metadata.csv", "version,device name\n3,phone\n")
        write_file(directory / "take/Barometer.csv", "")
        write_file(directory / "take/meta/time.csv", "event,experiment time\nSTART,0\n")
    elif container == "prefixed files":
        for name, rows in readings.items():
            write_file(directory / f"run2_{name}.csv", format_table([["t", "x"], *rows]))
    elif container == "sheets":
        sheets = {name: [["Time (s)", "x"], *rows] for name, rows in readings.items()}
        write_file(
            directory / "take.xlsx",
            encode_workbook(sheets | {"Metadata Device": [["a", "b"], [1, 2]]}),
        )
    elif container == "interleaved":
        write_file(
            directory / "take.csv", format_table([["time", "type", "x"], *sorted(long_rows)])
        )
    else:
        records = to_records([["time", "sensor", "x"], *long_rows])
        write_file(
            directory / "take.json", json.dumps([*records, {"sensor": "Metadata", "version": "3"}])
        )


@pytest.mark.parametrize(
    "container", ["files", "prefixed files", "sheets", "interleaved", "blocks"]
)
def test_sensors_are_aligned_by_time(data_directory, start_catalog, container):
    rng = np.random.default_rng(len(container))
    readings = {}
    for name, rate_hz in (("Accelerometer", 100), ("Gyroscope", rng.uniform(40, 70))):
        times = (
            (np.arange(2 * int(rate_hz)) + rng.uniform(0, 0.3, 2 * int(rate_hz))) / rate_hz
        ).round(5)
        readings[name] = np.column_stack([times, np.sin(9 * times).round(5)]).tolist()
    write_sensors(data_directory / "walk", container, readings)
    catalog = start_catalog(window=16)
    inventory = catalog.inventory()
    assert (inventory.labels, inventory.skipped) == ({"walk": 21}, ())
    assert inventory.schema_.columns == ("accelerometer.x", "gyroscope.x")
    assert inventory.schema_.rate_hz == pytest.approx(100, abs=1)
    samples = read_all_samples(catalog)
    assert np.abs(samples[..., 0] - samples[..., 1]).mean() < 0.005
    assert np.array_equal(predict_samples(data_directory, build_catalog_recipe(catalog)), samples)


def test_recording_follows_changes_to_any_of_its_files(data_directory, start_catalog):
    def write_sensor(name, offset):
        rows = np.column_stack([ROWS[:64] / 50, offset + np.sin(ROWS[:64])]).round(4)
        return [
            write_file(data_directory / f"walk/{name}.csv", format_table([["time", "x"], *rows]))
        ]

    write_sensor("acc", 0)
    catalog = start_catalog(window=16)
    for offset in (10, 20):
        inventory = scan_catalog(catalog, write_sensor("gyro", offset))
        assert inventory.labels == {"walk": 7}
        assert read_all_samples(catalog).mean(axis=(0, 1)).round().tolist() == [0, offset]
    (data_directory / "walk/acc.csv").unlink()
    assert scan_catalog(catalog, [data_directory / "walk/acc.csv"]).schema_.columns == ("x",)
    write_sensor("acc", 0)
    assert start_catalog(window=16, merge_sensors=False).inventory().labels == {"walk": 14}


def test_start_time_in_a_recording_directory_is_not_part_of_the_label(
    data_directory, start_catalog
):
    for name in ("Walk-2026-04-11_08-30-00", "walk 2026-04-12 09-00-00"):
        write_file(data_directory / name / "Accelerometer.csv", "x,y\n1,5\n")
    assert start_catalog().inventory().labels == {"walk": 2}


def test_takes_with_equal_times_are_not_sensors(data_directory, start_catalog):
    for seed, name in enumerate(("ann", "bob", "acc_1", "acc_2")):
        rows = np.column_stack(
            [1.7e9 + ROWS[:16], generate_wave(np.random.default_rng(seed), 9, 16)]
        )
        write_file(data_directory / f"walk/{name}.csv", format_table([["time", "x", "y"], *rows]))
    assert start_catalog(window=16).inventory().labels == {"walk": 4}


@pytest.mark.parametrize("container", ["edge impulse", "recordings", "sheets", "files", "keys"])
def test_recordings_get_their_labels(data_directory, start_catalog, container):
    rng = np.random.default_rng(0)
    takes = {"tap": generate_wave(rng, 12).tolist(), "rub": generate_wave(rng, 30).tolist()}
    for label, steps in takes.items():
        if container == "edge impulse":
            payload = {
                "values": steps,
                "interval_ms": 10,
                "sensors": [{"name": "A"}, {"name": "B"}],
            }
            write_file(
                data_directory / f"{label}.3r7u.json",
                json.dumps({"protected": {}, "payload": payload}),
            )
        elif container == "files":
            write_file(data_directory / f"{label}_01.csv", format_table([["a", "b"], *steps]))
    if container == "recordings":
        records = [
            {"label": label, "samples": to_records([["a", "b"], *steps])}
            for label, steps in takes.items()
        ]
        write_file(data_directory / "all.json", json.dumps(records))
    elif container == "keys":
        write_file(data_directory / "all.json", json.dumps(takes))
    elif container == "sheets":
        write_file(
            data_directory / "all.xlsx",
            encode_workbook({label: [["a", "b"], *takes[label]] for label in takes}),
        )
    catalog = start_catalog(window=16)
    assert catalog.inventory().labels == {"rub": 10, "tap": 10}
    assert read_all_samples(catalog)[0].tolist() == np.float32(takes["rub"][:16]).tolist()


def build_workbook_bomb():
    stream = io.BytesIO(encode_workbook({"Data": [["a", "label"], [1, 2]]}))
    with zipfile.ZipFile(stream, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings2.xml", b"<si/>" * 10**6)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("name", "build_content", "expected_message"),
    [
        ("a.xlsx", build_workbook_bomb, "unpacks to 5000000 bytes"),
        ("a.xlsx", lambda: b"PK", "incomplete, damaged or encrypted"),
        (
            "a.xlsx",
            lambda: encode_workbook({"A": [["a", "label"], [1, 2]], "B": [["b", "label"], [1, 2]]}),
            "data.sheet",
        ),
        ("a.json", lambda: "[" * 100_000, "32 levels"),
        ("a.json", lambda: '[{"a": 1, "label": 2}, {"a"', "not valid JSON"),
        ("a.json", lambda: '{"a": 1}', "no array"),
        ("a.json", lambda: '{"images": [{"id": 1}], "boxes": [{"x": 2}]}', "different fields"),
        ("a.csv", lambda: "1,5,0\n4,2,1\n", "has no header"),
        ("a.tar.gz", lambda: b"?", "unpack the archive"),
    ],
)
def test_unusable_export_reports_its_cause(
    data_directory, start_catalog, name, build_content, expected_message
):
    write_file(data_directory / name, build_content())
    assert expected_message in start_catalog().inventory().problem


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("cp1251", ("норма", "брак")),
        ("cp1253", ("γάτα", "σκύλος")),
        ("cp1250", ("dąb", "wiąz")),
        ("cp932", ("ねずみ", "うさぎ")),
        ("gbk", ("走路", "跑步")),
        ("cp949", ("정상", "이상")),
    ],
)
def test_other_code_pages_are_refused(data_directory, start_catalog, encoding, labels):
    rows = [["mass", "label"], *([index * 7 % 5, labels[index % 2]] for index in range(12))]
    path = write_file(data_directory / "rows.csv", format_table(rows).encode(encoding))
    assert "save it again with the encoding UTF-8" in start_catalog(path).inventory().problem


@pytest.mark.parametrize("label", ["grün", "maçã", "hämärää"])
def test_western_european_words_are_accepted(data_directory, start_catalog, label):
    content = f"m³h,label\n1.5,{label}\n2.5,{label}\n".encode("cp1252")
    path = write_file(data_directory / "rows.csv", content)
    assert start_catalog(path).inventory().labels == {label: 2}


def test_nan_in_json_is_a_missing_value(data_directory, start_catalog):
    rows = generate_table(0)
    rows[3][0] = float("nan")
    catalog = start_catalog(write_file(data_directory / "rows.json", json.dumps(to_records(rows))))
    assert sum(catalog.inventory().labels.values()) == len(rows) - 1
    assert catalog.inventory().skipped == ()


@pytest.mark.parametrize("chunk_bytes", [1, 2, 7, 50])
def test_only_non_finite_numbers_become_null(monkeypatch, chunk_bytes):
    monkeypatch.setattr(json_documents, "_CHUNK_BYTES", chunk_bytes)
    rng = np.random.default_rng(chunk_bytes)
    values = [np.nan, np.inf, -np.inf, -1.5, "NaN", 'a "NaN', "-Infinity\\", "\\" * 70 + '"', ""]
    document = json.dumps([values[index] for index in rng.integers(len(values), size=2000)])
    chunks = json_documents._iter_standard_chunks(io.BytesIO(document.encode()))
    expected = json.loads(document, parse_constant=lambda _: None)
    assert b"".join(chunks).decode() == json.dumps(expected)


def test_parts_of_a_date_are_not_features(data_directory, start_catalog):
    rng = np.random.default_rng(0)
    for day, label in enumerate(("idle", "busy"), 1):
        steps = enumerate(generate_wave(rng, 20, 256).tolist())
        rows = [[2026, 3, day, 9 + step // 60, step % 60, *values] for step, values in steps]
        header = ["Year", "Month", "Day", "Hour", "Minute", "a", "b"]
        write_file(data_directory / label / "log.csv", format_table([header, *rows]))
    inventory = start_catalog().inventory()
    assert (inventory.schema_.columns, inventory.labels) == (("a", "b"), {"busy": 3, "idle": 3})


def test_submission_example_is_not_data(data_directory, start_catalog):
    write_file(data_directory / "train.csv", format_table(generate_table(0)))
    write_file(data_directory / "gender_submission.csv", "id,label\n1,café\n2,thé\n")
    assert start_catalog().inventory().skipped == ()


def test_numeric_code_of_the_label_is_not_a_feature(data_directory, start_catalog):
    rows = [[index * 7 % 5, index % 2, index % 2, ("off", "on")[index % 2]] for index in range(20)]
    content = format_table([["mass", "valve", "Target", "label"], *rows])
    path = write_file(data_directory / "rows.csv", content)
    assert start_catalog(path).inventory().schema_.columns == ("mass", "valve")
    assert start_catalog(path, columns=("target",)).inventory().schema_.columns == ("target",)


@pytest.mark.parametrize(("step", "expected_hz"), [(1 / 86_400, 1), (1 / 8640, 0.1), (0.01, 100)])
def test_serial_days_of_a_spreadsheet_are_told_from_seconds(step, expected_hz):
    cells = [f"{46_000.5 + index * step:.8f}" for index in range(100)]
    assert estimate_rate_hz("time", cells) == expected_hz
