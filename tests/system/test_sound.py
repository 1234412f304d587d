"""Waveform arrays through a real daemon, and the model for sound without a network."""

import os

import numpy as np
import pytest

from opl.protocol.errors import InvalidInputError
from tests.system.driver import get_model_labels, run_cli, start_node, wait_until
from tests.trainers.data.sample_files import encode_wav, generate_tone

# Read as 16 kHz, a "high" tone at 44.1 kHz would be a "low" one.
FREQUENCIES_HZ = {"low": 1000, "high": 2756}


def generate_clip(label, sample_rate, seed):
    rng = np.random.default_rng(seed)
    tone = generate_tone(FREQUENCIES_HZ[label] * rng.uniform(0.97, 1.03), sample_rate)
    return tone + rng.normal(0, 0.01, len(tone))


def test_waveform_arrays_are_learned_and_classified_at_their_rates(fleet, tmp_path):
    (tmp_path / "clips").mkdir()
    settings = {"model__source": "cnn1d", "data__path": str(tmp_path / "clips")}
    daemon = start_node(fleet, learning_enabled=True, **settings)
    wait_until(daemon.get_status)
    client = daemon.client
    for seed, label in enumerate([*FREQUENCIES_HZ] * 12):
        path = client.add_sample(label, generate_clip(label, 22_050, seed), sample_rate=22_050)
    assert path.suffix == ".wav"
    wait_until(lambda: set(get_model_labels(daemon)) == set(FREQUENCIES_HZ))
    for label in FREQUENCIES_HZ:
        for rate in (16_000, 44_100):
            assert (
                client.predict(generate_clip(label, rate, 99), sample_rate=rate)["label"] == label
            )
    with pytest.raises(InvalidInputError, match="has no sample rate"):
        client.predict(generate_clip("high", 44_100, 99))
    with pytest.raises(InvalidInputError, match="sample rate must be 1000 to"):
        client.predict(generate_clip("high", 44_100, 99), sample_rate=44.1)


def test_offline_init_for_sound_defaults_to_builtin(tmp_path):
    (tmp_path / "clips" / "low").mkdir(parents=True)
    content = encode_wav(generate_clip("low", 16_000, 0), 16_000)
    (tmp_path / "clips" / "low" / "a.wav").write_bytes(content)
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    run_cli("init", "node", "--data", "clips", cwd=tmp_path, env=environment)
    assert 'source = "cnn1d"' in (tmp_path / "node" / "opl.toml").read_text()
