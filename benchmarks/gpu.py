"""Gradients, training steps and forward passes on a GPU, beside the CPU and PyTorch.

    python -m benchmarks.gpu [gradients] [steps] [forward]

This interpreter needs onnxruntime-gpu, a CUDA build of PyTorch, timm and transformers. Weights are
random, so nothing is downloaded. Every time runs from a batch in host memory to a result in host
memory. PyTorch runs eagerly with cuDNN's autotuner, and with its default of TF32 convolutions.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import timm
import tokenizers
import torch
import transformers
from safetensors.torch import save_model

from benchmarks.step_backends import StepTaskSamples, read_task, write_task
from benchmarks.torch_models import build_torch_model
from opl.protocol.schema import DataSchema
from opl.trainers.core.optimisers import Sgd
from opl.trainers.engines.load import load_engine
from opl.trainers.engines.options import GpuOptions
from opl.trainers.engines.selection import Target
from opl.trainers.fit import Fit, Practice
from opl.trainers.models.options import RecipeOptions
from opl.trainers.models.source import load_model

_MODELS = ("cnn", "vgg16", "resnet26", "mobilenetv2", "cnn1d")
_BATCH_SIZE = 32
_THREAD_COUNT = 4
_MEMORY_LIMIT_BYTES = 2 << 30
_MEASUREMENT_SECONDS = 0.7
_LEARNING_RATE = 1e-4
_MOMENTUM = 0.9
_CUDA_TARGETS = (Target.CUDA, Target.CUDA_NATIVE_CONVOLUTIONS)


def create_engine(device, target=None):
    """Return an engine on `device`. With `target`, it uses that one instead of the fastest."""
    engine = load_engine("ort", _THREAD_COUNT, GpuOptions(device))
    if target:
        engine._selector.run_on_fastest = lambda key, targets, compute, *_: compute(target)
    return engine


def measure_milliseconds(run):
    for _ in range(3):
        run()
    durations = []
    while sum(durations) < _MEASUREMENT_SECONDS or len(durations) < 5:
        started_at = time.perf_counter()
        run()
        durations.append(time.perf_counter() - started_at)
    return 1000 * statistics.median(durations)


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def print_header(*columns):
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def compute_flat_gradient(engine, task, shared_statistics):
    model = task["model"]
    differentiator = engine.create_differentiator(
        model,
        model.trunk.architecture.block_names,
        shared_statistics=shared_statistics,
        memory_limit_bytes=_MEMORY_LIMIT_BYTES,
    )
    for rows in (slice(_BATCH_SIZE, None), slice(_BATCH_SIZE)):  # the second run reuses buffers
        result = differentiator.compute_gradient({}, (task["inputs"][rows],), task["targets"][rows])
    return result.gradients.flat


def compute_float64_gradient(task, shared_statistics):
    model = task["model"]
    module = build_torch_model(model).double().cuda().train(not shared_statistics)
    logits = module(torch.tensor(task["inputs"][:_BATCH_SIZE]).cuda())
    targets = torch.tensor(task["targets"][:_BATCH_SIZE]).cuda()
    torch.nn.functional.cross_entropy(logits, targets).backward()
    parameters = dict(module.named_parameters())
    names = model.get_trained_weight_names(model.trunk.architecture.block_names)
    return torch.cat([parameters[name].grad.flatten() for name in names]).cpu().numpy()


def report_gradients(directory):
    """Print the relative errors of whole gradients, for both forms of the convolutions."""
    print_header(
        "model", "statistics", "lowered, native against CPU", "CPU, lowered, native against float64"
    )
    for name in _MODELS:
        task = read_task(write_task(directory, name))
        has_batch_norm = bool(task["model"].trunk.architecture.statistics)
        for is_shared in (True, False) if has_batch_norm else (True,):
            cpu_gradient = compute_flat_gradient(create_engine("cpu"), task, is_shared)
            gradients = [
                compute_flat_gradient(create_engine("cuda", target), task, is_shared)
                for target in _CUDA_TARGETS
            ]
            exact_gradient = compute_float64_gradient(task, is_shared)
            print_row(
                name,
                "shared" if is_shared else "batch",
                ", ".join(f"{compute_relative_error(x, cpu_gradient):.1e}" for x in gradients),
                ", ".join(
                    f"{compute_relative_error(x, exact_gradient):.1e}"
                    for x in (cpu_gradient, *gradients)
                ),
            )


def create_opl_step(engine, task):
    model = task["model"]
    practice = Practice(
        engine,
        model,
        model.trunk.architecture.block_names,
        StepTaskSamples(model.head.labels, task["inputs"], task["targets"]),
        shared_statistics=False,
        memory=_MEMORY_LIMIT_BYTES,
        augment=False,
        rng=np.random.default_rng(0),
    )
    return Fit(practice, Sgd(_LEARNING_RATE, _MOMENTUM), _BATCH_SIZE).step


def create_torch_step(task):
    module = build_torch_model(task["model"]).cuda()
    optimiser = torch.optim.SGD(module.parameters(), _LEARNING_RATE, _MOMENTUM, fused=True)
    inputs = torch.tensor(task["inputs"][:_BATCH_SIZE])
    targets = torch.tensor(task["targets"][:_BATCH_SIZE])

    def run_step():
        optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(module(inputs.cuda()), targets.cuda())
        loss.backward()
        optimiser.step()
        return loss.item()

    return run_step


def report_steps(directory):
    print_header("model", "CPU", "lowered", "native", "auto", "PyTorch", "× PyTorch")
    for name in _MODELS:
        task = read_task(write_task(directory, name))
        engines = [create_engine("cpu"), *(create_engine("cuda", x) for x in _CUDA_TARGETS)]
        times = [measure_milliseconds(create_opl_step(engine, task)) for engine in engines]
        run_auto_step = create_opl_step(create_engine("auto"), task)
        deadline = time.perf_counter() + 3  # `auto` begins on the CPU
        while time.perf_counter() < deadline:
            run_auto_step()
        times += [measure_milliseconds(run) for run in (run_auto_step, create_torch_step(task))]
        print_row(name, *(f"{value:.2f}" for value in times), f"{times[-1] / times[-2]:.2f}")


def save_hub_model(directory, module, config):
    directory.mkdir()
    save_model(module, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(config))


def create_image_case(directory, name):
    """Return a trunk, a batch, and a function that computes such features in PyTorch."""
    if name == "dinov2-small":
        config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, patch_size=14)
        module = transformers.Dinov2Model(config)
        module.save_pretrained(directory)
    else:
        module = timm.create_model(name, num_classes=0)
        save_hub_model(directory, module, {"architecture": name})
    module.cuda().eval()
    schema = DataSchema(kind="image", shape=(224, 224, 3))
    trunk = load_model(str(directory), schema, seed=0, options=RecipeOptions()).trunk
    shape = (_BATCH_SIZE, *trunk.architecture.recipe.shape)

    def run_torch(images):
        output = module(((images.float() - 120) / 64).permute(0, 3, 1, 2))
        return getattr(output, "pooler_output", output)

    return trunk, np.random.default_rng(0).integers(0, 256, shape, np.uint8), run_torch


def create_audio_case(directory, _name):
    """Return the same for the two layers of whisper-tiny that opl uses, on 500 frames."""
    config = transformers.WhisperConfig(encoder_layers=2, max_source_positions=250)
    module = transformers.WhisperForConditionalGeneration(config)
    module.save_pretrained(directory)
    encoder = module.model.encoder.cuda().eval()
    schema = DataSchema(kind="audio", shape=(500, 64), sample_rate=16000)
    trunk = load_model(str(directory), schema, seed=0, options=RecipeOptions()).trunk
    shape = (_BATCH_SIZE, *trunk.architecture.recipe.shape)

    def run_torch(frames):
        return encoder(frames[..., : config.num_mel_bins].mT).last_hidden_state.mean(1)

    return trunk, np.random.default_rng(0).random(shape, np.float32), run_torch


def create_text_case(directory, _name):
    """Return the same for a table of token vectors with the shape of potion-base-32M."""
    table = torch.nn.Embedding(63_091, 512)
    save_hub_model(
        directory, torch.nn.ParameterDict({"embeddings": table.weight}), {"model_type": "model2vec"}
    )
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0}, "[PAD]"))
    tokenizer.add_special_tokens(["[PAD]"])
    tokenizer.save(str(directory / "tokenizer.json"))
    table.cuda()
    trunk = load_model(
        str(directory), DataSchema(kind="text", shape=()), seed=0, options=RecipeOptions()
    ).trunk
    shape = (_BATCH_SIZE, *trunk.architecture.recipe.shape)
    tokens = np.random.default_rng(0).integers(1, table.num_embeddings, shape, np.int32)
    return trunk, tokens, lambda tokens: torch.nn.functional.normalize(table(tokens).sum(1))


_FORWARD_CASES = {
    "mobilenetv3_large_100": create_image_case,
    "dinov2-small": create_image_case,
    "whisper-tiny": create_audio_case,
    "potion-base-32M": create_text_case,
}


def measure_forward_pass(trunk, inputs, run_torch):
    """Return the cells of one row of `report_forward_passes`."""
    on_cpu, on_gpu = (create_engine(x).create_extractor(trunk) for x in ("cpu", "cuda"))
    with torch.inference_mode():
        torch_ms = measure_milliseconds(lambda: run_torch(torch.from_numpy(inputs).cuda()).cpu())
    cpu_ms = measure_milliseconds(lambda: on_cpu(inputs))
    gpu_ms = measure_milliseconds(lambda: on_gpu(inputs))
    error = compute_relative_error(on_gpu(inputs), on_cpu(inputs))
    return *(f"{x:.2f}" for x in (cpu_ms, gpu_ms, torch_ms, torch_ms / gpu_ms)), f"{error:.1e}"


def report_forward_passes(directory):
    print_header("trunk", "batch", "CPU", "CUDA", "PyTorch", "× PyTorch", "error against CPU")
    for name, create_case in _FORWARD_CASES.items():
        trunk, inputs, run_torch = create_case(Path(directory, name), name)
        for size in (1, _BATCH_SIZE):
            print_row(name, size, *measure_forward_pass(trunk, inputs[:size], run_torch))


_REPORTS = {"gradients": report_gradients, "steps": report_steps, "forward": report_forward_passes}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="*", metavar="REPORT", help=", ".join(_REPORTS))
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}; milliseconds; {_THREAD_COUNT} CPU threads")
    with tempfile.TemporaryDirectory() as directory:
        for name in arguments.reports or _REPORTS:
            _REPORTS[name](directory)


if __name__ == "__main__":
    main()
