"""A server with an encoder answers the requests that wait for it in one batch."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from textclf_torch import TextClassifier
from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model
from textclf_torch.serving.server.answers import MAX_BATCH_CHARACTERS, Batcher
from textclf_torch.serving.server.messages import PredictRequest

pytestmark = pytest.mark.slow

TEXTS = ["Where is my parcel?", "I was charged twice", "The parcel is late", "Refund this"]


@pytest.fixture(scope="module")
def model():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    classifier = TextClassifier(encoder=name, encoder_precision="float32", numeric="age")
    return classifier.fit({"text": TEXTS, "age": [20, 70] * 2}, ["delivery", "billing"] * 2).model_


def body(texts, age=30, **options):
    return {"texts": texts, "columns": {"age": [age] * len(texts)}, **options}


@pytest.fixture
def queued(serving, model, monkeypatch):
    """Send requests in order while the model is busy. Return the responses and batch sizes."""
    sizes, busy, released = [], threading.Event(), threading.Event()
    predict, submit, arrived = Model.predict, Batcher.submit, threading.Semaphore(0)

    def held(self, inputs, **options):
        sizes.append(len(inputs))
        busy.set()
        assert released.wait(60)
        return predict(self, inputs, **options)

    def counted(*arguments):
        response = submit(*arguments)
        arrived.release()
        return response

    def queued(bodies, **settings):
        with (
            serving(model, **settings) as client,
            ThreadPoolExecutor(len(bodies) + 1) as pool,
            monkeypatch.context() as patch,
        ):
            patch.setattr(Model, "predict", held)
            patch.setattr(Batcher, "submit", counted)
            sent = []
            for request in body(["first"]), *bodies:
                sent.append(pool.submit(client.post, "/predict", json=request))
                # The first request reaches the model with no other in sight.
                assert arrived.acquire(timeout=60) and busy.wait(60)
            assert client.get("/health").is_success
            released.set()
            return [future.result() for future in sent[1:]], sizes[1:]

    return queued


def assert_answers(model, request, response):
    options = {name: request.get(name) for name in ("top_k", "min_confidence")}
    inputs = Inputs(request["texts"], columns=request["columns"])
    expected = model.predict(inputs, with_probabilities="probabilities" in request, **options)
    records = [pytest.approx(record, abs=1e-5) for record in expected.records()]
    assert response.json()["predictions"] == records


def test_waiting_requests_share_a_batch_and_keep_their_own_options(queued, model):
    bodies = [
        body(TEXTS[:1], top_k=2),
        body(TEXTS[1:], age=70, probabilities=True),
        body([]),
        body(["", "hello"], age=None, min_confidence=1.0),
    ]
    responses, sizes = queued(bodies)
    assert sizes == [6]
    for request, response in zip(bodies, responses, strict=True):
        assert_answers(model, request, response)


def test_a_bad_request_fails_alone_and_is_told_its_own_row(queued, model):
    bodies = [body(TEXTS), body(["a"], age="old"), body(TEXTS[:2])]
    responses, _ = queued(bodies)
    assert responses[1].status_code == 422
    assert re.search(r"\b[Rr]ow 1\b", responses[1].json()["detail"])
    for position in 0, 2:
        assert_answers(model, bodies[position], responses[position])


def test_a_batch_stays_within_the_limits(queued):
    long = body(["a" + " " * MAX_BATCH_CHARACTERS])
    responses, sizes = queued([body(TEXTS), body(["a"]), body(["b", "c"]), long], max_texts=5)
    assert sizes == [5, 2, 1] and all(response.is_success for response in responses)


def test_a_cancelled_request_is_skipped_and_an_empty_one_is_answered(model):
    released = threading.Event()
    with ThreadPoolExecutor(1) as worker:
        worker.submit(released.wait, 60)
        batcher = Batcher(model, worker, 10)
        cancelled = batcher.submit(Inputs(["a"], columns={"age": [1]}), PredictRequest(["a"]))
        empty = batcher.submit(Inputs([], columns={"age": []}), PredictRequest([]))
        assert cancelled.cancel()
        released.set()
        assert json.loads(empty.result(60)) == {"predictions": []}
