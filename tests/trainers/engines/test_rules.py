"""Every gradient rule is compared with central differences."""

import re

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from opl.protocol.errors import InvalidInputError
from opl.trainers.engines.rules import DIFFERENTIABLE_OP_TYPES
from tests.trainers.engines.graphs import (
    ENGINE,
    assert_gradient_matches_central_differences,
    compute_model_gradient,
    create_differentiator,
    create_model_from_text,
    create_random_batch,
)

IMAGE_SHAPE = (4, 5, 6)
SERIES_SHAPE = (5, 6)
HYPOTHESIS_SETTINGS = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def define_ints(name, *values):
    return f"{name} = Constant<value_ints = {list(values)}>();"


def define_float(name, value):
    return f"{name} = Constant<value = float {{{value}}}>();"


def create_case(text, shape=IMAGE_SHAPE, **options):
    """Return the arguments of `create_model_from_text`, identified by the end of `text`."""
    return pytest.param(text, shape, options, id=text.rpartition(";")[2].strip()[:60])


POSITIVE_INPUT = "s = Sigmoid(x);"
NORM_WEIGHT_SHAPES = {"w": (4,), "b": (4,)}
# The start of GroupNorm as PyTorch exports it.
GROUP_NORM_PREAMBLE = (
    define_ints("grouped", 0, 2, -1)
    + "one = Constant<value_floats = [1.0, 1.0]>(); zero = Constant<value_floats = [0.0, 0.0]>();"
    + "r = Reshape(x, grouped); shape = Shape(x);"
)
CASES = [
    *(
        create_case(f"y = {op_type}(x)")
        for op_type in (
            *("Abs", "Celu<alpha = 2.0>", "Cos", "Elu<alpha = 0.7>", "Erf", "Exp", "HardSigmoid"),
            *("HardSwish", "Identity", "LeakyRelu<alpha = 0.2>", "Neg", "Relu", "Selu", "Sigmoid"),
            *("Sin", "Softplus", "Softsign", "Tanh", "Cast<to = 1>", "Dropout"),
            *("Softmax<axis = 1>", "Softmax", "LogSoftmax<axis = 2>"),
            *("GlobalAveragePool", "GlobalMaxPool", "LRN<size = 3, alpha = 0.5>"),
            *("ReduceMean<axes = [2, -1]>", "ReduceMax<axes = [1], keepdims = 0>"),
            *("ReduceMin<axes = [3]>", "ReduceL2<axes = [1]>", "ReduceSumSquare<axes = [2]>"),
            "Transpose<perm = [0, 3, 1, 2]>",
        )
    ),
    *(
        create_case(f"{POSITIVE_INPUT} y = {op_type}(s)")
        for op_type in ("Log", "Reciprocal", "Sqrt")
    ),
    *(
        create_case(f"y = {op_type}(x, w)", w=weight_shape)
        for op_type in ("Add", "Sub", "Mul", "Max", "Min", "Sum", "Mean", "PRelu")
        for weight_shape in ((4, 1, 1), (6,))
    ),
    create_case("y = CastLike(x, w)", w=(1,)),
    create_case(f"{POSITIVE_INPUT} y = Div(w, s)", w=(6,)),
    create_case(f"{POSITIVE_INPUT} y = Pow(s, w)", w=(6,)),
    create_case(define_float("p", 2.0) + "y = Pow(x, p)"),
    create_case("p = Constant<value = int64 {3}>(); y = Pow(x, p)"),
    create_case(define_float("low", 0.0) + define_float("high", 1.0) + "y = Clip(x, low, high)"),
    create_case("y = Clip(x, , w)", w=()),
    create_case("c = Greater(x, w); y = Where(c, x, w)", w=(6,)),
    create_case(define_ints("axes", 1, 3) + "y = ReduceSum<keepdims = 0>(x, axes)"),
    create_case(define_ints("axes", 2) + "y = ReduceMean(x, axes)", opset=18),
    create_case(
        define_ints("shape", 0, 10, -1) + "r = Reshape(x, shape); y = Mul(r, w)", w=(10, 1)
    ),
    create_case(
        define_ints("axes", 2) + "u = Unsqueeze(x, axes); t = Tanh(u); y = Squeeze(t, axes)"
    ),
    create_case("f = Flatten(x); y = Gemm<alpha = 0.5, beta = 2.0>(f, w, b)", w=(120, 5), b=(5,)),
    create_case("f = Transpose(x); y = Gemm<transA = 1, transB = 1>(f, w)", (7,), w=(5, 7)),
    create_case("y = MatMul(x, w)", w=(6, 3)),
    create_case("y = MatMul(w, x)", w=(4, 3, 5)),
    create_case("y = MatMul(x, w)", w=(6,)),
    create_case('y = Einsum<equation = "nabc,cbd->ndab">(x, w)', w=(6, 5, 2)),
    create_case('y = Einsum<equation = "nabc,cd->nd">(x, w)', w=(6, 2)),
    create_case("t = Tanh(x); y = Concat<axis = 1>(x, t, x)"),
    create_case(
        define_ints("lengths", 1, 5) + "a, b = Split<axis = -1>(x, lengths); y = Mul(a, b)"
    ),
    create_case(
        define_ints("a", 1, -4)
        + define_ints("b", 3, 99)
        + define_ints("axes", 1, 3)
        + "y = Slice(x, a, b, axes)"
    ),
    create_case(
        define_ints("a", -1)
        + define_ints("b", -99)
        + define_ints("i", 2)
        + define_ints("steps", -2)
        + "y = Slice(x, a, b, i, steps)"
    ),
    create_case(define_ints("p", 0, 1, 0, 2, 0, 0, -1, 1) + "y = Pad(x, p)"),
    create_case(define_ints("p", 0, 0, 1, 2, 0, 0, 0, 1) + "y = Pad(x, p, w)", w=()),
    create_case(define_ints("p", 0, 0, 1, 2, 0, 0, 2, 1) + 'y = Pad<mode = "reflect">(x, p)'),
    create_case(define_ints("p", 0, 0, 1, 2, 0, 0, 2, 1) + 'y = Pad<mode = "edge">(x, p)'),
    create_case(define_ints("repeats", 1, 2, 1, 3) + "y = Tile(x, repeats)"),
    create_case("size = Shape(x); e = Expand(w, size); y = Mul(x, e)", w=(5, 1)),
    create_case(define_ints("indices", 2, -1, 2) + "y = Gather<axis = 2>(x, indices)"),
    create_case("ids = ArgMax<axis = 2>(input); y = Gather(w, ids)", SERIES_SHAPE, w=(5, 7)),
    create_case(
        "ids = ArgMax<axis = 2>(input); e = Gather<axis = 1>(w, ids); "
        "y = Transpose<perm = [1, 0, 2, 3]>(e)",
        SERIES_SHAPE,
        w=(2, 5),
    ),
    create_case(
        "y = BatchNormalization(x, w, b, m, v)",
        **NORM_WEIGHT_SHAPES,
        m=(4,),
        v=(4,),
        statistics=(("m", "v"),),
    ),
    create_case("y = InstanceNormalization(x, w, b)", **NORM_WEIGHT_SHAPES),
    create_case("y = LayerNormalization(x, w, b)", w=(6,), b=(6,)),
    create_case("y = LayerNormalization<axis = 2>(x, w)", w=(5, 6)),
    create_case(
        GROUP_NORM_PREAMBLE + "n = InstanceNormalization(r, one, zero) u = Reshape(n, shape) "
        "s = Mul(u, w) y = Add(s, b)",
        w=(4, 1, 1),
        b=(4, 1, 1),
    ),
    create_case(
        GROUP_NORM_PREAMBLE + "n = InstanceNormalization(r, p, q) u = Reshape(n, shape) "
        "s = Add(u, b) t = Mul(s, w) y = Add(t, u)",
        p=(2,),
        q=(2,),
        w=(4, 1, 1),
        b=(4, 1, 1),
    ),
    create_case("y = MaxPool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 1]>(x)"),
    create_case("y = MaxPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(x)"),
    create_case("y = MaxPool<kernel_shape = [2], dilations = [2]>(x)", SERIES_SHAPE),
    create_case("s = Add(x, w) r = Relu(s) y = MaxPool<kernel_shape = [2, 2]>(r)", w=(4, 1, 1)),
    create_case("s = Add(x, w) y = MaxPool<kernel_shape = [2, 2]>(s)", w=(6,)),
    create_case("y = AveragePool<kernel_shape = [3, 3], strides = [2, 1], pads = [1, 1, 1, 1]>(x)"),
    create_case(
        "y = AveragePool<kernel_shape = [3], pads = [1, 1], count_include_pad = 1>(x)", SERIES_SHAPE
    ),
    create_case(
        'y = AveragePool<kernel_shape = [2, 2], strides = [2, 2], auto_pad = "SAME_UPPER">(x)'
    ),
    create_case('y = Conv<auto_pad = "SAME_LOWER">(x, w, b)', w=(3, 4, 2, 2), b=(3,)),
    create_case("y = Conv<group = 4>(x, w)", w=(8, 1, 3, 3)),
    create_case(
        define_ints("shape", 0, 2, 2, 5, 6) + "r = Reshape(x, shape); y = Conv(r, w)",
        w=(3, 2, 2, 2, 3),
    ),
    create_case(  # squeeze and excite
        "p = GlobalAveragePool(x) c = Conv(p, w) s = Sigmoid(c) e = Mul(x, s) y = Add(x, e)",
        w=(4, 4, 1, 1),
    ),
    create_case(  # attention
        "q = MatMul(x, wq) k = MatMul(x, wk) kt = Transpose<perm = [0, 1, 3, 2]>(k) "
        "s = MatMul(q, kt) a = Softmax(s) y = MatMul(a, x)",
        wq=(6, 3),
        wk=(6, 3),
    ),
    create_case(  # pixels that stay in tile order through a norm, an activation and a residual sum
        "c = Conv<pads = [1, 1, 1, 1]>(x, w) n = InstanceNormalization(c, g, b) t = Tanh(n) "
        "r = Add(t, x) m = Mul(r, scale) y = Conv<pads = [1, 1, 1, 1]>(m, w)",
        (16, 8, 12),
        w=(16, 16, 3, 3),
        g=(16,),
        b=(16,),
        scale=(12,),
    ),
]


def get_max_supported_opset():
    runtime_version = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
    runtime_opset = 21 if runtime_version < (1, 25) else 24
    return min(onnx.defs.onnx_opset_version(), runtime_opset)


@pytest.mark.parametrize(("text", "shape", "options"), CASES)
def test_gradient_matches_central_differences(text, shape, options):
    if options.get("opset", 17) > get_max_supported_opset():
        pytest.skip("the operator is newer than this ONNX Runtime")
    assert_gradient_matches_central_differences(create_model_from_text(text, shape, **options))


def test_every_rule_has_case():
    tested_op_types = {
        op_type for case in CASES for op_type in re.findall(r"= (\w+)[<(]", case.values[0])
    }
    assert tested_op_types >= DIFFERENTIABLE_OP_TYPES


@st.composite
def draw_convolution(draw):
    """Return the text of a Conv, its input shape and its weight shape."""
    rank = draw(st.integers(1, 2))
    channel_count = draw(st.sampled_from([2, 16, 32]))
    group_count = draw(st.sampled_from([1, 1, 2, channel_count]))
    filter_count = draw(st.sampled_from([channel_count, channel_count, 2 * channel_count]))

    def draw_per_axis(*choices, count_per_axis=1):
        return [draw(st.sampled_from(choices)) for _ in range(rank * count_per_axis)]

    spatial_shape = draw_per_axis(1, 2, 4, 7, 8, 13)
    kernel_shape = draw_per_axis(3, 3, 3, 1, 2, 5)
    strides = draw_per_axis(1, 1, 1, 1, 2, 3)
    dilations = draw_per_axis(1, 1, 1, 1, 1, 2)
    pads = draw_per_axis(1, 1, 0, 2, count_per_axis=2)
    padded_shape = np.add(spatial_shape, pads[:rank]) + pads[rank:]
    assume(all(padded_shape > np.multiply(np.subtract(kernel_shape, 1), dilations)))
    attributes = (
        f"group = {group_count}, strides = {strides}, dilations = {dilations}, pads = {pads}"
    )
    weight_shape = (filter_count, channel_count // group_count, *kernel_shape)
    return f"y = Conv<{attributes}>(x, w, b)", (channel_count, *spatial_shape), weight_shape


@settings(HYPOTHESIS_SETTINGS, max_examples=150)
@given(draw_convolution(), st.sampled_from([1, 5, 16]))
def test_random_convolution_matches_central_differences(convolution, batch_size):
    text, shape, weight_shape = convolution
    model = create_model_from_text(text, shape, w=weight_shape, b=weight_shape[:1])
    fan_in = np.prod(weight_shape[1:])
    model = model.with_weights({"w": model.weights["w"] / np.float32(fan_in**0.5)})
    assert_gradient_matches_central_differences(model, batch_size, step_size=0.02, probe_count=8)


@HYPOTHESIS_SETTINGS
@given(
    st.sampled_from(["MaxPool<", "AveragePool<", "AveragePool<count_include_pad = 1,"]),
    st.tuples(st.integers(3, 7), st.integers(3, 7)),
    st.lists(st.integers(2, 3), min_size=2, max_size=2),
    st.lists(st.integers(1, 3), min_size=2, max_size=2),
    st.lists(st.integers(0, 1), min_size=4, max_size=4),
)
def test_random_pooling_matches_central_differences(
    operator_prefix, spatial_shape, kernel_shape, strides, pads
):
    attributes = f"kernel_shape = {kernel_shape}, strides = {strides}, pads = {pads}"
    model = create_model_from_text(f"y = {operator_prefix} {attributes}>(x)", (2, *spatial_shape))
    assert_gradient_matches_central_differences(model, 1, step_size=5e-4)


@pytest.mark.parametrize("shape", [IMAGE_SHAPE, SERIES_SHAPE, (4,)])
def test_batch_norm_with_batch_statistics_matches_training_mode(shape):
    options = {**dict.fromkeys("wbmv", shape[:1]), "statistics": (("m", "v"),)}
    model = create_model_from_text("y = BatchNormalization(x, w, b, m, v)", shape, **options)
    reference_model = create_model_from_text(
        "y, m2, v2 = BatchNormalization<training_mode = 1>(x, w, b, m, v)", shape, **options
    )
    assert_gradient_matches_central_differences(
        model, 6, reference_model=reference_model, shared_statistics=False
    )


def test_norm_gradient_is_accurate_for_large_mean():
    def compute_input_gradient(text):
        model = create_model_from_text(text, IMAGE_SHAPE, **NORM_WEIGHT_SHAPES)
        return compute_model_gradient(model, 3).gradients["offset"]

    actual = compute_input_gradient(
        define_float("mean", 3000.0) + "s = Add(x, mean); y = InstanceNormalization(s, w, b)"
    )
    expected = compute_input_gradient("y = InstanceNormalization(x, w, b)")
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_max_pool_tie_propagates_gradient_to_first_value_only():
    text = "y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)"
    model = create_model_from_text(text, (1, 2, 2))
    model = model.with_weights({"offset": np.zeros((2, 2, 1), np.float32)})
    inputs = np.ones((1, 2, 2, 1), np.float32)
    differentiator = create_differentiator(model, ("offset",))
    gradients = differentiator.compute_gradient({}, (inputs,), np.array([0])).gradients
    feature_gradient = gradients["head.bias"] @ model.head.weight
    np.testing.assert_allclose(gradients["offset"].ravel(), [*feature_gradient, 0, 0, 0], rtol=1e-5)


def test_dropout_applies_only_in_training():
    text = "training = Constant<value = bool {1}>(); y = Dropout(x, ratio, training)"
    model = create_model_from_text(define_float("ratio", 0.25) + text, (4000,))
    inputs, _ = create_random_batch(model, 1)
    x = inputs + model.weights["offset"]
    np.testing.assert_allclose(ENGINE.create_extractor(model.trunk)(inputs), x)

    gradients = compute_model_gradient(model, 1).gradients
    mask = gradients["offset"] != 0
    assert 0.7 < mask.mean() < 0.8
    feature_gradient = gradients["head.bias"] @ model.head.weight
    np.testing.assert_allclose(gradients["offset"], feature_gradient * mask / 0.75, atol=1e-6)
    training_features = gradients["head.weight"][0] / gradients["head.bias"][0]
    np.testing.assert_allclose(training_features, x[0] * mask / 0.75, atol=1e-4)


def test_error_names_operator_without_rule():
    with pytest.raises(InvalidInputError, match="operator Tan has no gradient"):
        compute_model_gradient(create_model_from_text("y = Tan(x)", IMAGE_SHAPE), 2)
