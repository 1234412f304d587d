import numpy as np

from opl.protocol.schema import DataSchema
from opl.trainers.core.model import Model
from opl.trainers.engines.ort import OrtEngine
from opl.trainers.inference import Classifier
from opl.trainers.models.builtin import build_builtin_trunk
from tests.trainers.core.test_familiarity import solve_stored_head, summarise_holder


def test_score_falls_once_an_input_is_unknown():
    engine, rng = OrtEngine(1), np.random.default_rng(0)
    trunk = build_builtin_trunk("mlp", DataSchema(kind="rows", shape=(4,)), 0)
    extract_features = engine.create_extractor(trunk)
    features_by_label = {
        label: extract_features(rng.normal(mean, 1, (200, 4)).astype(np.float32))
        for label, mean in (("low", -4), ("high", 4))
    }
    classifier = Classifier(
        engine, Model(trunk, solve_stored_head(summarise_holder(features_by_label)))
    )
    # The rows move away from both labels, so the head alone is certain of each.
    rows = np.linspace([4] * 4, [12] * 4, 400, dtype=np.float32)
    results = classifier.classify_batch(rows)
    assert min(result["score"] for result in results if not result["unknown"]) > 0.99
    assert 0.3 < max(result["score"] for result in results if result["anomaly"] > 2) < 0.5
