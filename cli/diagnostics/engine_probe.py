"""A program that trains a tiny model for one step on the engine and device in its arguments.

It prints the execution provider that was used, then the one that was tried first. With `auto`, CUDA
is tried if the installed wheel has it.
"""

import sys
from collections.abc import Callable

import numpy as np

from opl.protocol.errors import InvalidInputError
from opl.protocol.limits import MEBIBYTE, MIN_BATCH_SIZE
from opl.protocol.schema import DataSchema
from opl.trainers.core.model import Model, Weights
from opl.trainers.engines.cuda import has_cuda_provider
from opl.trainers.engines.interface import BatchGradient, Engine
from opl.trainers.engines.load import load_engine
from opl.trainers.engines.options import GpuOptions
from opl.trainers.engines.runtime import CPU_PROVIDER, CUDA_PROVIDER
from opl.trainers.models.builtin import build_builtin_trunk

_IMAGE_SIDE = 8
_STEP_LENGTH = 0.01  # in weight space; short enough that the loss must decrease


def main() -> None:
    name, device, arena_bytes = sys.argv[1:]
    should_try_cuda = device == "cuda" or (device == "auto" and has_cuda_provider())
    try:
        gpu = GpuOptions("cuda" if should_try_cuda else "cpu", int(arena_bytes))
        engine = load_engine(name, 1, gpu)
    except InvalidInputError as error:
        if device != "auto" or not should_try_cuda:
            raise
        print(error.__cause__, file=sys.stderr)
        engine = load_engine(name, 1, GpuOptions("cpu"))
    check_training_step(engine)
    print(engine.provider, CUDA_PROVIDER if should_try_cuda else CPU_PROVIDER)


def check_training_step(engine: Engine) -> None:
    """Exit with a message unless a step against the gradient lowers the loss."""
    model, compute_gradient = prepare_training(engine, _IMAGE_SIDE, MIN_BATCH_SIZE)
    before = compute_gradient(model.weights)
    gradients = before.gradients
    learning_rate = _STEP_LENGTH / sum(np.linalg.norm(gradient) for gradient in gradients.values())
    updated_model = model.with_weights(
        {name: model.weights[name] - learning_rate * gradients[name] for name in gradients}
    )
    after = compute_gradient(updated_model.weights)
    if not after.loss < before.loss:
        sys.exit(f"incorrect gradients: a step changed the loss from {before.loss} to {after.loss}")


def prepare_training(
    engine: Engine, image_side: int, batch_size: int
) -> tuple[Model, Callable[[Weights], BatchGradient]]:
    """Return a `cnn`, and a function that differentiates its loss on a fixed batch of noise."""
    shape = (image_side, image_side, 3)
    trunk = build_builtin_trunk("cnn", DataSchema(kind="image", shape=shape), seed=0)
    model = Model.with_zero_head(trunk, ("a", "b"))
    blocks = trunk.architecture.block_names
    differentiator = engine.create_differentiator(
        model, blocks, shared_statistics=True, memory_limit_bytes=64 * MEBIBYTE
    )
    images = np.random.default_rng(0).integers(0, 256, (batch_size, *shape), np.uint8)
    inputs = differentiator.compute_prefix(images)
    targets = np.arange(batch_size) % 2
    return model, lambda weights: differentiator.compute_gradient(weights, inputs, targets)


if __name__ == "__main__":
    main()
