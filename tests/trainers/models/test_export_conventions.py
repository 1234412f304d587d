"""Pixel formats, label files, inputs without a channel axis, and an implied batch of 1."""

import random
import re
from functools import partial

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from opl.protocol.errors import InvalidInputError
from opl.protocol.schema import normalise_label
from opl.trainers.data.inputs import find_image_schema, read_inputs
from opl.trainers.data.inventory import DataOptions
from opl.trainers.models.import_passes.input_adapter import create_probe_batch
from opl.trainers.models.import_passes.labels import select_labels
from opl.trainers.models.importer import import_model
from opl.trainers.models.options import RecipeOptions
from tests.trainers.data.sample_files import encode_image, generate_pixels, write_file
from tests.trainers.models.factories import (
    IMAGE_SCHEMA,
    compute_logits,
    create_random_array,
    import_onnx_file,
    write_onnx_file,
)

IDENTITY = np.eye(3, dtype=np.float32)


def write_channel_mean_model(directory, metadata=None, first_node="s = Identity(x)"):
    graph = f"""(float[1, 3, 4, 4] x) => (float[1, 3] y) {{
        {first_node}  p = GlobalAveragePool(s)  f = Flatten(p)  y = MatMul(f, w) }}"""
    return write_onnx_file(directory / "net.onnx", graph, 8, metadata, w=IDENTITY)


@pytest.mark.parametrize(
    ("metadata", "first_node", "expected_logits"),
    [
        ({"Image.BitmapPixelFormat": "Bgr8"}, "s = Identity(x)", [1, 0.2, 0]),
        ({"Image.BitmapPixelFormat": "Rgb8"}, "s = Identity(x)", [0, 0.2, 1]),
        ({"image.nominalpixelrange": "NORMALIZED_1_1"}, "s = Identity(x)", [-1, -0.6, 1]),
        ({"Image.NominalPixelRange": "NominalRange_16_235"}, "s = Identity(x)", [16, 59.8, 235]),
        (
            {"image.bitmappixelformat": "BGR8"},
            "s = ImageScaler<scale = 1.0, bias = [-100.0, -50.0, -10.0]>(x)",
            [155, 1, -10],
        ),
        ({}, "s = ImageScaler<scale = 0.01>(x)", [0, 0.51, 2.55]),
    ],
)
def test_declared_pixel_format_is_applied(tmp_path, metadata, first_node, expected_logits):
    model = import_onnx_file(write_channel_mean_model(tmp_path, metadata, first_node))
    pixels = np.tile(np.uint8([0, 51, 255]), (2, 4, 4, 1))
    assert np.allclose(compute_logits(model, pixels), expected_logits, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "text", "expected_labels"),
    [
        ("labels.txt", "\ufeffNut\r\nWing Nut\r\nnut\r\n\r\n", ("nut", "wing nut", "nut (2)")),
        ("labels.txt", "tür\r\nöl\r\nx".encode("utf-16"), ("tür", "öl", "x")),
        ("classes.txt", "2: c\n0: a\n1: b", ("a", "b", "c")),
        ("net_labels.txt", "1\tÄhre\n\n2\tb\n\n3\tc\n", ("ähre", "b", "c")),
        ("labels.txt", "1 euro\n2 euro\n3 euro", ("1 euro", "2 euro", "3 euro")),
    ],
)
def test_labels_are_read_from_file_beside_model(tmp_path, name, text, expected_labels):
    write_file(tmp_path / name, text)
    assert import_onnx_file(write_channel_mean_model(tmp_path)).head.labels == expected_labels


def test_label_file_of_another_length_is_an_error_only_for_prediction(tmp_path):
    write_file(tmp_path / "labels.txt", "a\nb\n")
    path = write_channel_mean_model(tmp_path)
    with pytest.raises(InvalidInputError, match="2 names, but the model has 3 outputs"):
        import_onnx_file(path)
    assert import_onnx_file(path, IMAGE_SCHEMA).head.labels == ("0", "1", "2")
    path = write_channel_mean_model(tmp_path, {"names": "{0: 'x', 1: 'y', 2: 'z'}"})
    assert import_onnx_file(path).head.labels == ("x", "y", "z")


def test_any_names_give_distinct_labels_and_keep_first_occurrences(tmp_path):
    rng = random.Random(0)
    names = ["a", "A ", "a (2)", "", "1", "01", "ß" * 200, "x" * 200, "\ud800", b"\xff", 7, None]
    for _ in range(300):
        chosen = rng.choices(names, k=rng.randint(1, 9))
        labels = select_labels([chosen], tmp_path / "net.onnx", len(chosen), is_required=True)
        assert len(set(labels)) == len(chosen)
        assert [normalise_label(label) for label in labels] == list(labels)
        if "a" in chosen and "A " not in chosen:
            assert labels[chosen.index("a")] == "a"


def import_for_photos(directory, input_shape, body="f = Flatten(x)", **options):
    value_count = np.prod(input_shape)
    graph = f"""(float[N, {str(input_shape)[1:-1]}] x) => (float[N, 2] y) {{
        {body}  y = MatMul(f, w) }}"""
    weight = create_random_array(value_count, 2)
    path = write_onnx_file(directory / "net.onnx", graph, w=weight, image=[-1, 10, 20, 3])
    write_file(directory / "photos/a.txt", "a note")
    write_file(directory / "photos/b.jpg", encode_image(generate_pixels(0, 100), "JPEG"))
    model = import_model(
        path,
        RecipeOptions(**options),
        find_image_schema=lambda: find_image_schema(directory / "photos", DataOptions()),
    )
    return model, weight


@pytest.mark.parametrize(
    ("input_shape", "arguments", "expected_shape"),
    [
        ([20, 20], {}, (20, 20, 1)),
        ([12, 30], {"size": (12, 30)}, (12, 30, 1)),
        ([400], {}, (20, 20, 1)),
        ([300], {"layout": "channels_last"}, (10, 10, 3)),
        ([600], {"body": "r = Reshape(x, image)  f = Flatten(r)"}, (10, 20, 3)),
    ],
)
def test_input_without_channel_axis_takes_photos(tmp_path, input_shape, arguments, expected_shape):
    model, weight = import_for_photos(tmp_path, input_shape, **arguments)
    recipe = model.trunk.architecture.recipe
    assert (recipe.kind, recipe.shape) == ("image", expected_shape)
    images = create_probe_batch(recipe, 3)
    expected = images.reshape(3, -1) / 255 @ weight
    assert np.allclose(compute_logits(model, images), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("input_shape", "setting"), [([300], "layout"), ([360], "size"), ([12, 30], "size")]
)
def test_ambiguous_image_input_names_setting(tmp_path, input_shape, setting):
    with pytest.raises(InvalidInputError, match=f"set model.{setting}"):
        import_for_photos(tmp_path, input_shape)


# Each maps `a` to `b`, of shape (1, 6, 2, 2), by way of tensors that have no batch axis.
SINGLE_SAMPLE_STAGES = [
    "f = Flatten<axis = 0>(a)  g = Softmax(f)  b = Reshape(g, full)",
    "m = ReduceMean(a)  b = Sub(a, m)",
    "q = Abs(a)  m = ReduceMax<keepdims = 0>(q)  b = Div(a, m)",
    "q = Mul(a, a)  m = ReduceSum(q)  r = Sqrt(m)  b = Div(a, r)",
    "s = Squeeze(a)  t = Softmax<axis = 0>(s)  b = Unsqueeze(t, zero)",
    "s = Squeeze(a, zero)  t = Transpose(s)  u = Tanh(t)  b = Reshape(u, full)",
    "s = Gather(a, first)  m = ReduceMean<axes = [1, 2]>(s)  t = Mul(s, m)  b = Unsqueeze(t, zero)",
    "s = Squeeze(a)  l, r = Split(s)  t = Concat<axis = 0>(r, l)  b = Unsqueeze(t, zero)",
    "s = Squeeze(a)  t = Slice(s, zero, one)  b = Add(a, t)",
    "m = ReduceMean<axes = [0, 2, 3]>(a)  b = Sub(a, m)",
]
SINGLE_SAMPLE_HEADS = [
    "f = Flatten<axis = 0>(a)  y = Gemm(f, w)",
    "f = Reshape(a, flat)  g = MatMul(f, w)  y = Add(g, bias)",
    "f = Reshape(a, flat)  y = MatMul(transposed, f)",
]


@pytest.mark.parametrize("seed", range(len(SINGLE_SAMPLE_STAGES)))
def test_graph_with_implied_batch_of_one_gives_same_logits_in_batches(tmp_path, seed):
    rng = random.Random(seed)
    bodies = [
        SINGLE_SAMPLE_STAGES[seed],
        rng.choice(SINGLE_SAMPLE_STAGES[:-1]),
        rng.choice(SINGLE_SAMPLE_HEADS),
    ]
    nodes = "a0 = Conv(x, kernel)"
    for index, body in enumerate(bodies):
        body = re.sub(r"\bb\b", f"a{index + 1}", body)
        nodes += "  " + re.sub(r"\b([a-v])\b", rf"\g<1>{index}", body)
    weight = create_random_array(24, 3)
    path = write_onnx_file(
        tmp_path / "net.onnx",
        f"(float[1, 3, 4, 4] x) => (float[] y) {{ {nodes} }}",
        kernel=create_random_array(6, 3, 3, 3),
        w=weight,
        transposed=weight.T,
        bias=create_random_array(3),
        full=[1, 6, 2, 2],
        flat=[-1],
        zero=[0],
        one=[1],
        first=0,
    )
    model = import_onnx_file(path)
    assert model.trunk.architecture.width == 24
    images = create_probe_batch(model.trunk.architecture.recipe, 5)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options)
    inputs = images.transpose(0, 3, 1, 2)[:, None].astype(np.float32) / 255
    expected = [session.run(None, {"x": sample})[0].ravel() for sample in inputs]
    assert np.allclose(compute_logits(model, images), expected, rtol=1e-3, atol=1e-3)
    assert model.trunk.architecture.blocks, model.trunk.architecture.frozen


def test_narrow_16_bit_images_need_a_pixel_range(tmp_path):
    graph = """(float[N, 1, 8, 8] x) => (float[N, 2] y) {
        p = GlobalAveragePool(x)  f = Flatten(p)  y = MatMul(f, w) }"""
    model_path = write_onnx_file(tmp_path / "model.onnx", graph, w=np.float32([[1, -1]]))
    image_path = tmp_path / "frame.png"

    def read_pixels(values, **options):
        Image.fromarray(np.tile(np.uint16(values), (8, 4))).save(image_path)
        find_schema = partial(find_image_schema, image_path, DataOptions())
        model = import_model(model_path, RecipeOptions(**options), find_image_schema=find_schema)
        (entry,) = read_inputs(image_path, model.trunk.architecture.recipe, b"", DataOptions())
        return entry.sample[0, :2, 0].tolist()

    with pytest.raises(InvalidInputError, match=r"16 bits .* set model\.pixel_range"):
        read_pixels([200, 800])
    assert read_pixels([200, 800], pixel_range=(0, 1020)) == [50, 200]
    assert read_pixels([50 << 8, 200 << 8]) == [50, 200]
