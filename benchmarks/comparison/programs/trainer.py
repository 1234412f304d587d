"""opl's `cnn` and its augmentation in PyTorch, with as little overhead as possible.

Tensors are channels-last, which is fastest on a CPU. `torch.optim` is not used, since it imports
the compiler. The `check` program compares this module's outputs with opl's.
"""

import numpy as np
import torch
from torch.nn import functional

from benchmarks.comparison.programs import run_files

_MIRROR_PROBABILITY = 0.25
_MAX_SHIFT_PIXELS = 4
_EVALUATION_BATCH_SIZE = 32


def to_tensors(weights: list[np.ndarray]) -> list[torch.Tensor]:
    """Copy `weights` into float32 tensors, with convolution kernels in channels-last layout."""
    tensors = (torch.tensor(weight, dtype=torch.float32) for weight in weights)
    return [
        tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor
        for tensor in tensors
    ]


def augment_images(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Shift and mirror each image at random, with the same random draws as opl."""
    image_count, side = images.shape[:2]
    shift = _MAX_SHIFT_PIXELS
    padded_images = np.pad(images, ((0, 0), (shift, shift), (shift, shift), (0, 0)), "reflect")
    lefts = rng.integers(-shift, shift + 1, image_count) + shift
    directions = np.where(rng.random(image_count) < _MIRROR_PROBABILITY, -1, 1)
    tops = rng.integers(-shift, shift + 1, image_count) + shift
    crops = [
        image[top : top + side, left : left + side][:, ::direction]
        for image, top, left, direction in zip(padded_images, tops, lefts, directions, strict=True)
    ]
    return np.stack(crops)


class TorchNodeTrainer:
    """Trains and evaluates weights on the samples of the task's file `partition_name`.npz."""

    def __init__(self, partition_name: str, seed: int = 0) -> None:
        partition = run_files.read_arrays(partition_name)
        reference = run_files.read_arrays("reference")
        goal = reference["goal"].tolist()
        labels = partition["classes"][partition["y"]]
        self._images = partition["x"]
        self._targets = torch.tensor([goal.index(label) for label in labels])
        self._mean = torch.tensor(reference["mean"])
        self._std = torch.tensor(reference["std"])
        self._rng = np.random.default_rng([seed, *partition_name.encode()])
        self._remaining_rows = np.empty(0, int)  # of the current epoch

    @property
    def sample_count(self) -> int:
        return len(self._images)

    def compute_logits(self, weights: list[torch.Tensor], images: np.ndarray) -> torch.Tensor:
        """Run the model. `weights` has each convolution's kernel and bias, then the head's."""
        activations = ((torch.from_numpy(images) - self._mean) / self._std).permute(0, 3, 1, 2)
        for kernel, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
            activations = functional.conv2d(activations, kernel, bias, padding=1)
            activations = functional.max_pool2d(activations, 2).relu()
        return functional.linear(activations.flatten(1), *weights[-2:])

    def train_round(
        self, global_weights: list[np.ndarray], hyperparameters: run_files.BaselineHyperparameters
    ) -> list[np.ndarray]:
        """Return the weights after one round of SGD, with FedProx's proximal term if it is set."""
        weights = [tensor.requires_grad_() for tensor in to_tensors(global_weights)]
        proximal_centres = to_tensors(global_weights) if hyperparameters.proximal else []
        for _ in range(hyperparameters.steps):
            rows = self._draw_batch_rows(hyperparameters.batch)
            logits = self.compute_logits(weights, augment_images(self._images[rows], self._rng))
            loss = functional.cross_entropy(logits, self._targets[rows])
            gradients = torch.autograd.grad(loss, weights)
            with torch.no_grad():
                for weight, centre in zip(weights, proximal_centres, strict=False):
                    weight.lerp_(centre, hyperparameters.rate * hyperparameters.proximal)
                for weight, gradient in zip(weights, gradients, strict=True):
                    weight.sub_(gradient, alpha=hyperparameters.rate)
        return [weight.detach().contiguous().numpy() for weight in weights]

    def measure_accuracy(self, weights: list[np.ndarray]) -> float:
        tensors = to_tensors(weights)
        batches = np.array_split(self._images, self.sample_count // _EVALUATION_BATCH_SIZE)
        predictions = torch.cat(
            [self.compute_logits(tensors, batch).argmax(1) for batch in batches]
        )
        return float((predictions == self._targets).float().mean())

    def _draw_batch_rows(self, batch_size: int) -> np.ndarray:
        if len(self._remaining_rows) < batch_size:
            self._remaining_rows = self._rng.permutation(self.sample_count)
        rows, self._remaining_rows = np.split(self._remaining_rows, [batch_size])
        return rows
