"""CUDA's options and graphs. The tests marked `requires_gpu` run only with onnxruntime-gpu."""

import weakref

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings

from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import MEBIBYTE
from opl.trainers.core.model import INPUT_NAME
from opl.trainers.core.weight_vector import WeightLayout
from opl.trainers.engines import cuda
from opl.trainers.engines.load import load_engine
from opl.trainers.engines.options import GpuOptions
from opl.trainers.engines.rules import NATIVE_CONVOLUTION_RULES
from opl.trainers.engines.runtime import CPU_PROVIDER, CUDA_PROVIDER, OrtSession
from opl.trainers.engines.step import TARGETS_INPUT_NAME, FrozenPrefix, build_step_graph
from tests.trainers.engines.graphs import (
    LABELS,
    assert_close,
    compute_model_gradient,
    create_builtin_model,
    create_differentiator,
    create_model_from_text,
    create_random_batch,
    get_block_names,
)
from tests.trainers.engines.test_rules import CASES, HYPOTHESIS_SETTINGS, draw_convolution

CPU_ENGINE = load_engine("ort", 1, GpuOptions("cpu"))

requires_gpu = pytest.mark.skipif(not cuda.has_cuda_provider(), reason="needs onnxruntime-gpu")
ignore_duplicate_provider = pytest.mark.filterwarnings("ignore:Duplicate provider")
requires_cpu_build = pytest.mark.skipif(cuda.has_cuda_provider(), reason="needs a CPU-only build")


def build_step_model(model, batch_size, rules):
    step = build_step_graph(
        model,
        get_block_names(model),
        FrozenPrefix(),
        batch_size,
        shared_statistics=True,
        rules=rules,
    )
    return onnx.load_model_from_string(step.graph)


def assert_native_convolutions_match_cpu(model, run_step):
    """Compare the gradient that `run_step(step_model, feeds)` returns with the CPU engine's."""
    inputs, targets = create_random_batch(model, 3)
    encoded_targets = np.eye(len(LABELS), dtype=np.float32)[targets] / len(targets)
    feeds = model.weights | {INPUT_NAME: inputs, TARGETS_INPUT_NAME: encoded_targets}
    (output,) = run_step(build_step_model(model, 3, NATIVE_CONVOLUTION_RULES), feeds)
    expected = compute_model_gradient(model, 3, engine=CPU_ENGINE).gradients
    layout = WeightLayout({name: value.shape for name, value in expected.items()})
    assert_close(layout.create_views(output), expected, 1e-3)


def create_convolution_model(convolution):
    text, shape, weight_shape = convolution
    model = create_model_from_text(text, shape, w=weight_shape, b=weight_shape[:1])
    scale = np.float32(np.prod(weight_shape[1:]) ** -0.5)
    return model.with_weights({"w": scale * model.weights["w"]})


@HYPOTHESIS_SETTINGS
@given(draw_convolution())
def test_native_convolution_gradient_matches_lowered(convolution):
    assert_native_convolutions_match_cpu(
        create_convolution_model(convolution),
        lambda step, feeds: OrtSession(step.SerializeToString(), 1, optimise=False).run(feeds),
    )


@pytest.mark.parametrize("name", ["cnn", "cnn1d"])
def test_native_rules_keep_convolution_operators(name):
    step_model = build_step_model(create_builtin_model(name), 2, NATIVE_CONVOLUTION_RULES)
    op_types = [node.op_type for node in step_model.graph.node]
    assert (op_types.count("Conv"), op_types.count("ConvTranspose")) == (3, 2)


def test_cuda_is_given_bounded_shared_arena_and_no_tf32(monkeypatch):
    """ONNX Runtime's CUDA entry points are replaced, and record their arguments."""
    arena_calls, session_calls = [], []

    def record_session(model, options, providers, **keywords):
        session_calls.append((options, providers[0], keywords))
        raise RuntimeError("no driver")

    monkeypatch.setattr(cuda, "has_cuda_provider", lambda: True)
    monkeypatch.setattr(onnxruntime, "OrtArenaCfg", dict)
    monkeypatch.setattr(onnxruntime, "InferenceSession", record_session)
    monkeypatch.setattr(
        onnxruntime, "create_and_register_allocator_v2", lambda *values: arena_calls.append(values)
    )
    device = cuda.CudaDevice()
    for _ in range(2):  # the second attempt repeats the error, and registers no second arena
        with pytest.raises(InvalidInputError, match="no driver"):
            device.create_arena(64 * MEBIBYTE)
    assert device.allocated_bytes == 0

    ((provider, _, _, arena_config),) = arena_calls
    assert provider == CUDA_PROVIDER
    assert arena_config["max_mem"] == arena_config["initial_chunk_size_bytes"] == 64 * MEBIBYTE
    ((options, (provider, provider_options), keywords),) = session_calls
    assert (provider, provider_options["use_tf32"]) == (CUDA_PROVIDER, "0")
    assert keywords == {"enable_fallback": False}
    for key in ("use_env_allocators", "use_device_allocator_for_initializers"):
        assert options.get_session_config_entry(f"session.{key}") == "1"


@requires_cpu_build
def test_device_cuda_without_gpu_build_is_error():
    with pytest.raises(InvalidInputError, match=r"engine\.device is cuda.*onnxruntime-gpu"):
        load_engine("ort", 1, GpuOptions("cuda"), lambda: 1 << 40)


@requires_cpu_build
def test_cuda_is_not_started_beyond_memory_budget():
    with pytest.raises(InvalidInputError, match="600 MiB is the limit"):
        load_engine("ort", 1, GpuOptions("cuda"), lambda: 600 * MEBIBYTE)


@requires_cpu_build
def test_auto_continues_on_cpu_if_cuda_is_listed_but_fails(monkeypatch, caplog):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA_PROVIDER])
    monkeypatch.setattr(cuda.get_cuda_device(), "_start_error_message", "")
    monkeypatch.setattr("opl.trainers.engines.selection._MIN_CPU_SECONDS", 0)
    engine = load_engine("ort", 1)
    model = create_builtin_model("cnn")
    inputs, _ = create_random_batch(model, 2)
    np.testing.assert_array_equal(
        engine.create_extractor(model.trunk)(inputs),
        CPU_ENGINE.create_extractor(model.trunk)(inputs),
    )
    actual, expected = (compute_model_gradient(model, 2, engine=x) for x in (engine, CPU_ENGINE))
    assert_close(actual.gradients, expected.gradients, 0)
    assert (engine.provider, engine.gpu_bytes) == (CPU_PROVIDER, 0)
    assert "cuda is not used" in caplog.text


@pytest.fixture
def gpu_engine(monkeypatch):
    """An engine on the GPU. Without one, its sessions and their buffers are on the CPU."""
    if not cuda.has_cuda_provider():
        monkeypatch.setattr(cuda, "_DEVICE_TYPE", "cpu")
        monkeypatch.setattr(cuda, "CUDA_PROVIDER", CPU_PROVIDER)
        monkeypatch.setattr(cuda.get_cuda_device(), "arena_bytes", GpuOptions().arena_bytes)
        monkeypatch.setattr(cuda.get_cuda_device(), "sessions", weakref.WeakSet())
    return load_engine("ort", 1, GpuOptions("cuda"))


@requires_gpu
@pytest.mark.parametrize(("text", "shape", "options"), CASES)
def test_rule_on_gpu_matches_cpu(gpu_engine, text, shape, options):
    model = create_model_from_text(text, shape, **options)
    actual, expected = (
        compute_model_gradient(model, 3, engine=x) for x in (gpu_engine, CPU_ENGINE)
    )
    assert_close(actual.gradients, expected.gradients, 1e-3)


@requires_gpu
@pytest.mark.usefixtures("gpu_engine")
def test_native_convolution_on_gpu_matches_cpu():
    @settings(HYPOTHESIS_SETTINGS)
    @given(draw_convolution())
    def check_convolution(convolution):
        assert_native_convolutions_match_cpu(
            create_convolution_model(convolution),
            lambda step, feeds: cuda.CudaSession(step, optimise=False).run(feeds),
        )

    check_convolution()


@ignore_duplicate_provider
def test_interleaved_sessions_follow_new_weights_and_batches(gpu_engine):
    """Sessions share the arena, and models with one graph share a step and its frozen weights."""
    rng = np.random.default_rng(0)
    for name in 2 * ["cnn", "cnn1d"]:
        model = create_builtin_model(name)
        model = model.with_weights(
            {key: x * np.float32(rng.uniform(0.9, 1.1)) for key, x in model.weights.items()}
        )
        inputs, targets = create_random_batch(model, 37)
        rows = rng.permutation(37)[:8]
        results = []
        for engine in (gpu_engine, CPU_ENGINE):
            extract = engine.create_extractor(model.trunk)
            # The blocks between the first and the last are frozen.
            blocks = get_block_names(model)[0], get_block_names(model)[-1]
            differentiator = create_differentiator(model, blocks, engine=engine)
            first_features = extract(inputs)
            gradients = differentiator.compute_gradient(
                {}, (inputs[rows],), targets[rows]
            ).gradients
            features = [first_features, extract(inputs[:1]), extract(inputs[rows])]
            results.append(gradients | {"features": np.concatenate(features)})
        assert_close(*results, 1e-3)
    assert gpu_engine.gpu_bytes > GpuOptions().arena_bytes


@requires_gpu
@pytest.mark.usefixtures("gpu_engine")
def test_arena_refuses_tensor_beyond_its_size():
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["": 17]>
        large (float[1] x) => (float[1] y) <int64[1] size = {200000000}> {
            expanded = Expand(x, size)
            y = ReduceSum(expanded)
        }"""
    )
    with pytest.raises(InvalidInputError, match="Available memory"):
        cuda.CudaSession(model, optimise=False).run({"x": np.ones(1, np.float32)})
