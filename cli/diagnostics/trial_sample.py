"""Generated sample files, with which a check can run any model without reading the user's data."""

import io
import wave

import numpy as np

from opl.trainers.core.model import Recipe

TRIAL_AUDIO_RATE_HZ = 16_000
TRIAL_AUDIO_SECONDS = 2

_TRIAL_TEXT = "A fox crossed the yard shortly after midnight, and left by the eastern gate."


def create_trial_sample(recipe: Recipe, column_count: int = 0) -> tuple[bytes, str]:
    """Return the content and suffix of a file that a model with `recipe` accepts.

    `column_count` is that of the node's rows or series, if it differs from the model's.
    """
    if recipe.kind == "text":
        return _TRIAL_TEXT.encode(), "txt"
    generator = np.random.default_rng(0)
    buffer = io.BytesIO()
    if recipe.kind == "audio":
        waveform = generator.integers(-3000, 3000, TRIAL_AUDIO_RATE_HZ * TRIAL_AUDIO_SECONDS)
        with wave.open(buffer, "wb") as file:
            file.setparams((1, 2, TRIAL_AUDIO_RATE_HZ, 0, "NONE", ""))
            file.writeframes(waveform.astype("<i2").tobytes())
        return buffer.getvalue(), "wav"
    if recipe.kind == "image":
        np.save(buffer, generator.integers(0, 256, recipe.shape, np.uint8))
    else:
        np.save(buffer, generator.random((*recipe.shape[:-1], column_count or recipe.shape[-1])))
    return buffer.getvalue(), "npy"
