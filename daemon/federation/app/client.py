"""A PyTorch client for Flower's own SuperNode. opl nodes never run this file.

flower-supernode --node-config 'data="photos.npz" net="my_module:make_net"' …

`make_net(label_count)` returns a module whose `state_dict` has the arrays that README.md lists. Its
input is scaled float32 samples with their channels first. The .npz has the samples in `x`, their
labels in `y`, and optionally the labels' names in `classes`.
"""

import math
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch  # type: ignore[import-not-found]
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import adaptiveclipping_mod

HELD_OUT_INTERVAL = 10  # every tenth sample is held out
EVALUATION_BATCH_SIZE = 64

app = ClientApp()


@app.train()
def train_and_clip(message: Message, context: Context) -> Message:
    """Clip the update and report `norm_bit` if the server's strategy asks, as opl nodes do."""
    if "clipping_norm" in message.content["config"]:
        return adaptiveclipping_mod(message, context, train_model)
    return train_model(message, context)


def train_model(message: Message, context: Context) -> Message:
    config: Any = message.content["config"]
    model = load_model(message, context)
    samples, targets = load_dataset(context, config["labels"], is_held_out=False)
    if config["optimiser"] == "adam":
        optimiser = torch.optim.Adam(model.parameters(), config["lr"])
    else:
        optimiser = torch.optim.SGD(model.parameters(), config["lr"], momentum=0.9)
    sample_count = len(targets)
    batch_size = min(config["batch-size"], sample_count)
    step_count = config["local-epochs"] * math.ceil(sample_count / batch_size)
    step_count = min(step_count, config.get("local-steps", step_count))
    # Batches run on from one epoch into the next, so one more permutation fills the last ones.
    order = torch.cat([torch.randperm(sample_count) for _ in range(config["local-epochs"] + 1)])
    losses = []
    proximal_mu = config.get("proximal-mu", 0)
    anchors = {weight: weight.detach().clone() for weight in model.parameters() if proximal_mu}
    for indices in order.split(batch_size)[:step_count]:
        optimiser.zero_grad()
        logits = model(normalise_inputs(augment_images(samples[indices]), config))
        loss = torch.nn.functional.cross_entropy(logits, targets[indices])
        distance = sum((weight - anchor).square().sum() for weight, anchor in anchors.items())
        (loss + proximal_mu / 2 * distance).backward()
        optimiser.step()
        losses.append(loss.item())
    state_dict = model.state_dict()
    arrays = ArrayRecord({name: state_dict[name] for name in message.content["arrays"]})
    metrics = MetricRecord({"num-examples": sample_count, "train_loss": float(np.mean(losses))})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@app.evaluate()
def evaluate_model(message: Message, context: Context) -> Message:
    config: Any = message.content["config"]
    model = load_model(message, context).eval()
    samples, targets = load_dataset(context, config["labels"], is_held_out=True)
    with torch.no_grad():
        batches = samples.split(EVALUATION_BATCH_SIZE)
        logits = torch.cat([model(normalise_inputs(batch, config)) for batch in batches])
    metrics = {
        "num-examples": len(targets),
        "eval_loss": torch.nn.functional.cross_entropy(logits, targets).item(),
        "eval_acc": (logits.argmax(1) == targets).float().mean().item(),
    }
    return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=message)


def load_model(message: Message, context: Context) -> Any:
    """Return the module with the server's weights. Only those weights are trainable."""
    config: Any = message.content["config"]
    model = resolve_name(str(context.node_config["net"]))(len(config["labels"]))
    server_weights = message.content.array_records["arrays"].to_torch_state_dict()
    model.load_state_dict({**model.state_dict(), **server_weights})
    for name, parameter in model.named_parameters():
        parameter.requires_grad = name in server_weights
    return model


def load_dataset(context: Context, labels: list[str], *, is_held_out: bool) -> tuple[Any, Any]:
    """Return the training or held-out samples of `labels`, and each one's index in `labels`."""
    with np.load(str(context.node_config["data"])) as data:
        samples = data["x"]
        names = data["classes"][data["y"]] if "classes" in data else data["y"]
    indices_by_label = {label: index for index, label in enumerate(labels)}
    targets = np.array([indices_by_label.get(str(name).strip().casefold(), -1) for name in names])
    held_out_mask = np.arange(len(targets)) % HELD_OUT_INTERVAL == 0
    mask = (targets >= 0) & (held_out_mask == is_held_out)
    if not mask.any():
        split_name = "held-out" if is_held_out else "training"
        raise ValueError(
            f"the data has no {split_name} sample of the server's {len(labels)} labels"
        )
    if samples.dtype == np.uint8 and samples.ndim == 3:
        samples = samples[..., None]  # greyscale images get a channel axis
    return torch.from_numpy(samples[mask]), torch.from_numpy(targets[mask])


def normalise_inputs(batch: Any, config: Any) -> Any:
    """Scale `batch` by the config's `mean` and `std`, and put its channels first."""
    scaled = (batch.float() - torch.tensor(config["mean"])) / torch.tensor(config["std"])
    return scaled.movedim(-1, 1)


def augment_images(batch: Any) -> Any:
    """Shift images at random. They are not mirrored, which could swap labels such as left."""
    if batch.ndim != 4:
        return batch
    count, height, width, _ = batch.shape
    rows, columns = sample_shifted_indices(count, height), sample_shifted_indices(count, width)
    return batch[torch.arange(count)[:, None, None], rows[:, :, None], columns[:, None, :]]


def sample_shifted_indices(count: int, size: int) -> Any:
    """Return `count` rows of `range(size)`, shifted by up to `size // 8` with reflection."""
    max_shift = size // 8
    indices = (torch.arange(size) + torch.randint(-max_shift, max_shift + 1, (count, 1))).abs()
    return torch.minimum(indices, 2 * (size - 1) - indices)
