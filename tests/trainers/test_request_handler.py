"""Tests of the replies that a neighbour computes."""

import numpy as np
import pytest

from opl.protocol import messages
from opl.protocol.errors import InvalidInputError, SessionClosedError, UnavailableError
from opl.trainers.core.result_cache import RequestCaches
from opl.trainers.core.resumable import run_to_completion
from opl.trainers.engines.ort import OrtEngine
from opl.trainers.request_handler import RequestHandler, SampleScope
from tests import fashion_mnist
from tests.system.protocol_client import build_test_model
from tests.trainers.strategies.fake_learner import create_scanned_catalog

LABELS = ("coat", "dress", "pullover")


class ExtractorCountingEngine(OrtEngine):
    extractor_count = 0

    def create_extractor(self, trunk):
        self.extractor_count += 1
        return super().create_extractor(trunk)


@pytest.fixture
def catalog(tmp_path):
    data_path = fashion_mnist.write_npz(tmp_path / "data.npz", LABELS, 30, 0)
    return create_scanned_catalog(data_path, tmp_path / "index")


def create_handler(engine, model, catalog, shared=False):
    scope = SampleScope(catalog, model.trunk, shared=shared, version="")
    return RequestHandler(engine, model, scope, RequestCaches(), np.random.default_rng(0))


def compute_reply(handler, request):
    reply, _ = run_to_completion(handler.handle_request(request, b"", 1 << 28))
    return reply


def test_evaluation_loads_trunk_once_and_not_for_cached_labels(catalog):
    engine = ExtractorCountingEngine(1)
    handler = create_handler(engine, build_test_model(LABELS), catalog)
    first_reply = compute_reply(handler, messages.EvaluationRequest())
    second_reply = compute_reply(handler, messages.EvaluationRequest())
    assert tuple(first_reply.labels) == LABELS
    assert first_reply == second_reply
    assert engine.extractor_count == 1


def test_request_for_absent_labels_is_unavailable(catalog):
    handler = create_handler(OrtEngine(1), build_test_model(LABELS), catalog)
    with pytest.raises(UnavailableError, match="no training samples") as error_info:
        compute_reply(handler, messages.SummaryRequest(labels=("sandal",)))
    assert error_info.value.reason == "nothing_to_offer"


def test_gradient_request_for_label_missing_from_head_is_protocol_fault(catalog):
    model = build_test_model(("coat", "dress"))
    handler = create_handler(OrtEngine(1), model, catalog)
    request = messages.GradientRequest(blocks=(), shares={"pullover": 1.0}, batch=16)
    with pytest.raises(SessionClosedError, match="no label 'pullover'") as error_info:
        compute_reply(handler, request)
    assert error_info.value.reason == "fault"


def test_training_and_held_out_summaries_cover_all_samples(catalog):
    handler = create_handler(OrtEngine(1), build_test_model(LABELS), catalog)
    training = compute_reply(handler, messages.SummaryRequest(labels=LABELS)).counts
    held_out = compute_reply(handler, messages.SummaryRequest(labels=LABELS, held_out=True)).counts
    assert [training[label] + held_out[label] for label in LABELS] == [30, 30, 30]
    empty_request = messages.SummaryRequest(labels=("sandal",), held_out=True)
    assert compute_reply(handler, empty_request).counts == {}


def test_held_out_summary_is_refused_in_shared_scope(catalog):
    handler = create_handler(OrtEngine(1), build_test_model(LABELS), catalog, shared=True)
    with pytest.raises(InvalidInputError, match="held_out"):
        compute_reply(handler, messages.SummaryRequest(labels=LABELS, held_out=True))
