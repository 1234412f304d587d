"""The backend processes that `step_speed` and `step_memory` compare on complete SGD steps.

A backend runs under its own interpreter, and replies to each line of JSON with one line of JSON.
Libraries are imported inside functions, so that a backend's memory includes only those it uses.
"""

import functools
import json
import math
import os
import pickle
import site
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.process_memory import read_resident_bytes

_LEARNING_RATE = 1e-4
_MOMENTUM = 0.9
_SAMPLE_COUNT = 64
_LABEL_COUNT = 10


class StepBackendProcess:
    """A child process that runs a `StepBackendServer` under the interpreter `python`."""

    def __init__(self, python, thread_count, environment=None):
        # A baseline interpreter finds opl and pydantic in these directories, after its own.
        command = [python, "-m", __name__, str(thread_count), *site.getsitepackages()]
        self._stderr_file = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr_file,
            text=True,
            env={**os.environ, **(environment or {})},
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()
        self._stderr_file.close()

    def send_request(self, method_name, *arguments):
        """Call a method of the server and return its result. Exit if the backend fails."""
        request = json.dumps([method_name, *arguments], default=str)
        print(request, file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if line.startswith("["):  # exporters print other lines
                return json.loads(line)[0]
        self._stderr_file.seek(0)
        sys.exit(f"backend request {request} failed:\n{self._stderr_file.read()[-3000:]}")


def write_task(directory, model_name, image_size=32):
    """Save a built-in model and random samples for all backends, and return the file's path."""
    import numpy as np

    from opl.protocol.schema import DataSchema
    from opl.trainers.core.model import Model
    from opl.trainers.models.builtin import build_builtin_trunk

    rng = np.random.default_rng(0)
    if model_name == "cnn1d":
        schema = DataSchema(kind="series", shape=(128, 9))
        inputs = rng.normal(size=(_SAMPLE_COUNT, *schema.shape)).astype(np.float32)
    else:
        schema = DataSchema(kind="image", shape=(image_size, image_size, 3))
        inputs = rng.integers(0, 256, (_SAMPLE_COUNT, *schema.shape), np.uint8)
    labels = tuple(map(str, range(_LABEL_COUNT)))
    model = Model.with_zero_head(build_builtin_trunk(model_name, schema, 0), labels)
    # Exporters merge equal weights, such as those of untrained normalisation layers.
    perturbed_weights = {
        name: weight + rng.uniform(0, 0.01, weight.shape).astype(weight.dtype)
        for name, weight in model.weights.items()
    }
    task = {
        "model": model.with_weights(perturbed_weights),
        "schema": schema,
        "inputs": inputs,
        "targets": rng.integers(0, _LABEL_COUNT, _SAMPLE_COUNT),
    }
    task_path = Path(directory, f"{model_name}-{image_size}.task")
    task_path.write_bytes(pickle.dumps(task))
    return task_path


def read_task(task_path):
    return pickle.loads(Path(task_path).read_bytes())


class StepTaskSamples:
    """An implementation of `Samples` for a task's arrays."""

    def __init__(self, labels, inputs, targets):
        self.labels = labels
        self.targets = targets
        self.keys = range(len(targets))
        self._inputs = inputs

    def read_batch(self, rows):
        return self._inputs[rows]


@functools.cache
def get_opl_engine(thread_count):
    from opl.trainers.engines.load import load_engine

    return load_engine("ort", thread_count)


def create_opl_step(
    task_path, batch_size, thread_count, *, should_use_export=False, memory_limit_bytes=1 << 30
):
    """Return opl's step function. With `should_use_export`, train the file exported by PyTorch."""
    import numpy as np

    from opl.trainers.core.optimisers import Sgd
    from opl.trainers.fit import Fit, Practice

    task = read_task(task_path)
    model = task["model"]
    if should_use_export:
        from opl.trainers.models.importer import import_model
        from opl.trainers.models.options import RecipeOptions

        model = import_model(Path(task_path).with_suffix(".onnx"), RecipeOptions(), task["schema"])
    practice = Practice(
        get_opl_engine(thread_count),
        model,
        model.trunk.architecture.block_names,
        StepTaskSamples(model.head.labels, task["inputs"], task["targets"]),
        shared_statistics=False,
        memory=memory_limit_bytes,
        augment=False,
        rng=np.random.default_rng(0),
    )
    return Fit(practice, Sgd(_LEARNING_RATE, _MOMENTUM), batch_size).step


def create_torch_step(task_path, batch_size, thread_count, *, is_channels_last):
    import torch

    from benchmarks.torch_models import build_torch_model

    torch.set_num_threads(thread_count)
    task = read_task(task_path)
    module = build_torch_model(task["model"])
    if is_channels_last:
        module.to(memory_format=torch.channels_last)
    else:
        module.recipe.register_forward_hook(lambda _, __, scaled: scaled.contiguous())
    optimiser = torch.optim.SGD(module.parameters(), _LEARNING_RATE, _MOMENTUM, fused=True)
    inputs = torch.tensor(task["inputs"][:batch_size])
    targets = torch.tensor(task["targets"][:batch_size])

    def run_step():
        optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(module(inputs), targets)
        loss.backward()
        optimiser.step()
        return loss.item()

    return run_step


def compute_group_norm_as_layer_norm(layer, inputs):
    """Apply the GroupNorm `layer` in a form that onnxruntime-training fuses.

    It cannot differentiate GroupNorm as PyTorch exports it.
    """
    import torch

    sample_shape = [int(size) for size in inputs.shape[1:]]
    group_size = math.prod(sample_shape) // layer.num_groups
    normalised = torch.nn.functional.layer_norm(inputs.reshape(-1, group_size), [group_size])
    return normalised.reshape(-1, *sample_shape) * layer.weight + layer.bias


def export_torch_model(task, output_path, batch_size, *, is_training):
    """Export the PyTorch model without its input scaling.

    Return a scaled batch, and the names of the trainable weights.
    """
    import torch

    from benchmarks.torch_models import build_torch_model

    module = build_torch_model(task["model"])
    for layer in module.modules():
        if is_training and isinstance(layer, torch.nn.GroupNorm):
            for weight in layer.parameters():
                weight.data = weight.data[:, None, None]
            layer.forward = functools.partial(compute_group_norm_as_layer_norm, layer)
    scaled_inputs = module.recipe(torch.tensor(task["inputs"][:batch_size])).contiguous()
    torch.onnx.export(
        module[1:],
        (scaled_inputs,),
        output_path,
        dynamo=False,
        opset_version=17,
        training=torch.onnx.TrainingMode.TRAINING if is_training else torch.onnx.TrainingMode.EVAL,
        do_constant_folding=is_training,  # in evaluation mode, folding would remove BatchNorm
    )
    return scaled_inputs.numpy(), [name for name, _ in module.named_parameters()]


def create_ort_training_step(task_path, batch_size, thread_count):
    import onnx
    import onnxruntime
    from onnxruntime.training import api, artifacts

    onnxruntime.set_default_logger_severity(3)
    task = read_task(task_path)
    directory = Path(task_path).with_suffix(".artifacts")
    directory.mkdir(exist_ok=True)
    model_path = directory / "exported.onnx"
    inputs, trained_names = export_torch_model(task, model_path, batch_size, is_training=True)
    exported = onnx.load(model_path)
    for node in exported.graph.node:
        if node.op_type == "LayerNormalization":  # its gradient needs the optional outputs
            node.output.extend([f"{node.name}.mean", f"{node.name}.gain"])
    initializer_names = [initializer.name for initializer in exported.graph.initializer]
    artifacts.generate_artifacts(
        exported,
        requires_grad=trained_names,
        frozen_params=[name for name in initializer_names if name not in trained_names],
        loss=artifacts.LossType.CrossEntropyLoss,
        optimizer=artifacts.OptimType.SGD,  # it has no momentum, so it does less work than opl's
        artifact_directory=directory,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.add_session_config_entry("session.force_spinning_stop", "1")
    state = api.CheckpointState.load_checkpoint(directory / "checkpoint")
    module = api.Module(directory / "training_model.onnx", state, session_options=options)
    optimiser = api.Optimizer(directory / "optimizer_model.onnx", module)
    optimiser.set_learning_rate(_LEARNING_RATE)
    targets = task["targets"][:batch_size]

    def run_step():
        loss = module(inputs, targets)
        optimiser.step()
        module.lazy_reset_grad()
        return float(loss)

    return run_step


_STEP_FACTORIES = {
    "opl": create_opl_step,
    "torch": create_torch_step,
    "ort-training": create_ort_training_step,
}


class StepBackendServer:
    """The methods that `StepBackendProcess.send_request` calls by name."""

    def __init__(self, thread_count):
        self._thread_count = thread_count
        self._run_step = None

    def export_model(self, task_path):
        """Write the ONNX file that `create_opl_step` reads with `should_use_export`."""
        output_path = Path(task_path).with_suffix(".onnx")
        export_torch_model(read_task(task_path), output_path, 1, is_training=False)

    def prepare_step(self, framework, task_path, batch_size, options):
        """Create and run the first step, and return its duration in seconds, with the imports."""
        start_time = time.perf_counter()
        self._run_step = None  # frees the previous model before the next one is created
        create_step = _STEP_FACTORIES[framework]
        self._run_step = create_step(task_path, batch_size, self._thread_count, **options)
        self._run_step()
        return time.perf_counter() - start_time

    def measure_steps(self, min_seconds):
        """Run at least two steps for at least `min_seconds`, and return each one's seconds."""
        durations = []
        while sum(durations) < min_seconds or len(durations) < 2:
            start_time = time.perf_counter()
            self._run_step()
            durations.append(time.perf_counter() - start_time)
        return durations

    def measure_import_overhead(self):
        """Return the bytes that the imports for `read_task` add to a PyTorch process."""
        import torch  # noqa: F401

        initial_bytes = read_resident_bytes("VmRSS")
        import opl.trainers.core.model  # noqa: F401

        return read_resident_bytes("VmRSS") - initial_bytes

    def import_worker_modules(self):
        """Import the modules of a node's worker, so that the peak memory includes them."""
        import opl.daemon.worker.executor  # noqa: F401

    def get_peak_bytes(self):
        return read_resident_bytes()


def main():
    thread_count, *site_directories = sys.argv[1:]
    for directory in site_directories:
        site.addsitedir(directory)
    server = StepBackendServer(int(thread_count))
    for line in sys.stdin:
        method_name, *arguments = json.loads(line)
        print(json.dumps([getattr(server, method_name)(*arguments)]), flush=True)


if __name__ == "__main__":
    main()
