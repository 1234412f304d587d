"""Compares the trunks that opl builds from the hub's weights with timm's and transformers'.

    python -m benchmarks.model_timm

Requires timm and transformers. Exits with status 1 if any value differs by more than 1e-3.
"""

import sys

import numpy as np
import timm
import torch
import transformers

from opl.protocol.schema import DataSchema
from opl.trainers.core.model import Recipe
from opl.trainers.data import sound
from opl.trainers.engines.load import load_engine
from opl.trainers.models.import_passes.input_adapter import create_probe_batch
from opl.trainers.models.options import PINNED_REVISIONS, RecipeOptions
from opl.trainers.models.source import load_model

_PHOTO_SCHEMA = DataSchema(kind="image", shape=(480, 640, 3))
_AUDIO_SCHEMA = DataSchema(kind="audio", shape=(128, 40), sample_rate=16_000)
_TOLERANCE = 1e-3


def compute_image_error(source):
    trunk = load_model(source, _PHOTO_SCHEMA, seed=0, options=RecipeOptions(size=(168, 294))).trunk
    recipe = trunk.architecture.recipe
    images = create_probe_batch(recipe, 4)
    actual = load_engine("ort", 1).create_extractor(trunk)(images)
    normalised = (torch.tensor(images) - torch.tensor(recipe.mean)) / torch.tensor(recipe.std)
    normalised = normalised.permute(0, 3, 1, 2)
    name = source.removeprefix("hf:")
    if name.startswith("timm/"):
        reference = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0)
        expected = reference.eval()(normalised)
    else:
        tokens = transformers.AutoModel.from_pretrained(name).eval()(normalised).last_hidden_state
        expected = torch.cat([tokens[:, 0], tokens[:, 1:].mean(dim=1)], dim=1)
    return np.abs(actual - expected.numpy()).max()


def compute_whisper_error(bands):
    """Compare a padded clip with equal frame weights against the unpadded clip in transformers."""
    trunk = load_model(
        "hf:openai/whisper-tiny", _AUDIO_SCHEMA, seed=0, options=RecipeOptions()
    ).trunk
    batch = np.zeros((1, *trunk.architecture.recipe.shape), np.float32)
    batch[0, : len(bands), : sound.WHISPER_BAND_COUNT] = bands
    batch[0, : len(bands), sound.WEIGHT_COLUMN] = 1
    (actual,) = load_engine("ort", 1).create_extractor(trunk)(batch)

    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder.eval()
    gelu = torch.nn.functional.gelu
    tokens = gelu(encoder.conv2(gelu(encoder.conv1(torch.tensor(bands.T)[None])))).permute(0, 2, 1)
    tokens = tokens + encoder.embed_positions.weight[: tokens.shape[1]]
    parts = []
    for layer in encoder.layers[:2]:
        tokens = layer(tokens, None)
        normalised = torch.nn.functional.layer_norm(tokens[0], tokens.shape[2:])
        parts += [normalised.mean(dim=0), 2 * normalised.std(dim=0, correction=0)]
    expected = torch.cat(parts).numpy()
    return np.abs(actual[: len(expected)] - expected).max()


def compute_audio_errors():
    noise = np.random.default_rng(0).normal(0, 0.02, 16_000)
    waveform = (noise + 0.3 * np.sin(0.02 * np.arange(16_000) ** 1.3)).astype(np.float32)
    whisper_extractor = transformers.WhisperFeatureExtractor()
    ast_extractor = transformers.ASTFeatureExtractor(do_normalize=False)
    expected_bands = {
        "whisper": whisper_extractor(waveform, sampling_rate=16_000)["input_features"][0].T,
        "kaldi": ast_extractor(waveform, sampling_rate=16_000)["input_values"][0],
    }
    errors = {"hf:openai/whisper-tiny": compute_whisper_error(expected_bands["whisper"][:100])}
    for front_end, expected in expected_bands.items():
        recipe = Recipe(kind="audio", shape=expected.shape, sample_rate=16_000, front_end=front_end)
        actual = sound.convert_waveform([waveform], 16_000, recipe)
        errors[f"front end {front_end}"] = np.abs(actual - expected).max()
    return errors


def main():
    torch.set_grad_enabled(False)
    sources = [source for source in PINNED_REVISIONS if "timm/" in source or "dinov2" in source]
    errors = {source: compute_image_error(source) for source in sources} | compute_audio_errors()
    for name, error in errors.items():
        print(f"{name}: {error:.1e}")
    return 1 if max(errors.values()) > _TOLERANCE else 0


if __name__ == "__main__":
    sys.exit(main())
