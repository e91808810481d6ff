"""The server, run on loopback, must give the model's answers and enforce its limits."""

import json
import re
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from textclf_torch import runs, serve
from textclf_torch.errors import DataWarning, InputError
from textclf_torch.features.base import Inputs
from textclf_torch.model import storage
from textclf_torch.serving.server import answers, guards, process
from textclf_torch.settings.saved_model import ServerSettings

PARCEL = {"texts": ["Where is my parcel?"]}
BODY = json.dumps(PARCEL).encode()


@pytest.fixture(scope="module")
def client(serving, model):
    with serving(model, max_texts=200, max_characters=20_000, max_body_megabytes=0.1) as client:
        yield client


def post(client, path, **body):
    return client.post(path, content=json.dumps(body))


def open_post(port, *headers):
    """Open a request to /predict by hand, up to the end of its headers."""
    connection = socket.create_connection(("127.0.0.1", port), timeout=60)
    lines = "POST /predict HTTP/1.1", "Host: localhost", *headers, "", ""
    connection.sendall("\r\n".join(lines).encode())
    return connection


@pytest.mark.slow
@pytest.mark.parametrize("task", ["single", "multilabel"])
def test_answers_equal_the_models_singly_and_in_a_batch(serving, fit, new_texts, task):
    model, texts = fit(task, min_confidence=0.6), [*new_texts, "half \ud83d", "\udc00"]
    expected = model.predict(Inputs(texts)).records()
    assert {row["predicted"] is None for row in expected} == {True, False}
    with serving(model) as client, ThreadPoolExecutor(8) as clients:
        assert post(client, "/predict", texts=texts).json() == {"predictions": expected}
        singly = clients.map(lambda text: post(client, "/predict", texts=[text]).json(), texts)
        assert [answer["predictions"][0] for answer in singly] == expected
        more = post(client, "/predict", texts=texts, top_k=2, probabilities=True, min_confidence=0)
        full = model.predict(Inputs(texts), top_k=2, with_probabilities=True, min_confidence=0)
        assert more.json()["predictions"] == full.records()
        explained = post(client, "/explain", texts=texts).json()["predictions"]
        assert all(row.pop("explanations") for row in explained) and explained == expected


def test_a_saved_small_model_is_calibrated_and_abstains(serving, fit, save, new_texts):
    model = fit(model="svm", max_megabytes=0.008, calibrate=True, target_accuracy=0.75)
    expected = model.predict(Inputs(new_texts)).records()
    assert {row["predicted"] is None for row in expected} == {True, False}
    with serving(storage.load(save(model))) as client:
        assert post(client, "/predict", texts=new_texts).json()["predictions"] == expected
        assert client.get("/model").json()["min_confidence"] == model.decision.min_confidence


@pytest.mark.slow
def test_an_encoder_answers_and_keeps_nothing(serving, with_encoder, save, tmp_path, monkeypatch):
    monkeypatch.setenv("TEXTCLF_CACHE", str(tmp_path))
    texts = ["My package never came", "", "nul\0", "half \ud83d", "word " * 700]
    texts += [f"invoice {n}" for n in range(300)]
    with serving(storage.load(save(with_encoder))) as client:
        predicted = post(client, "/predict", texts=texts).json()["predictions"]
        explained = post(client, "/explain", texts=texts[:5]).json()["predictions"]
    assert not any(tmp_path.iterdir())
    expected = with_encoder.predict(Inputs(texts))
    assert predicted[0]["predicted"] == "delivery"
    assert [row["confidence"] for row in predicted] == pytest.approx(expected.confidence, abs=0.02)
    assert "package" in dict(explained[0]["explanations"][0]["terms"])


def test_a_model_of_columns_takes_them_from_the_request(serving, with_columns, save):
    rows = {"texts": ["a note"] * 3, "columns": {"age": [20, "70", None], "channel": ["fax"] * 3}}
    expected = with_columns.predict(Inputs(rows["texts"], columns=rows["columns"])).records()
    assert [row["predicted"] for row in expected[:2]] == ["young", "old"]
    with serving(storage.load(save(with_columns))) as client:
        assert post(client, "/predict", **rows).json()["predictions"] == expected
        (explained,) = post(client, "/explain", **rows).json()["predictions"][1]["explanations"]
        assert "[age = 70]" in dict(explained["terms"])
        missing = post(client, "/predict", **PARCEL)
        assert missing.status_code == 422 and "age" in missing.json()["detail"]
        odd = "old", "\ud83d", "\0", "", True, 10**400, 1e308, float("inf"), float("nan")
        for path, cell in product(("/predict", "/explain"), odd):
            number = post(client, path, texts=["a"], columns={"age": [cell], "channel": [None]})
            assert number.is_success or '"age"' in number.json()["detail"]
            category = post(client, path, texts=["a"], columns={"age": [1], "channel": [cell]})
            assert category.is_success


def test_an_explanation_adds_up_and_locates_its_words(client, model):
    text = "\U0001f44d my parcel"
    answer = post(client, "/explain", texts=[text], label="delivery", against="billing").json()
    (explained,) = answer["predictions"][0]["explanations"]
    scores = dict(zip(model.labels.names, model.scores(Inputs([text]))[0], strict=True))
    total = explained["bias"] + sum(share for _, share in explained["terms"])
    assert total == pytest.approx(scores["delivery"] - scores["billing"], abs=1e-5)
    assert "parcel" in [text[start:end] for start, end, _ in explained["spans"]]


@pytest.mark.parametrize(
    ("body", "status", "detail"),
    [
        (b"", 400, "not JSON"),
        (b'{"texts": ["\xff"]}', 400, "not JSON"),
        (b"[" * 50_000, 400, "not JSON"),
        (b'{"texts": [%s]}' % (b"9" * 5000), 400, "not JSON"),
        ({"text": "a"}, 422, "unknown field `text`"),
        ({"texts": "a"}, 422, "Expected `array`"),
        ({"texts": ["a", None]}, 422, r"texts\[1\]"),
        ({"texts": [], "\ud83d": 1}, 422, '"texts"'),
        ({"texts": ["a"], "min_confidence": float("nan")}, 422, "min_confidence"),
        ({"texts": ["a"], "top_k": 0}, 422, "top_k"),
        ({"texts": ["a"], "label": "\ud83d"}, 422, "label"),
        ({"texts": ["a"] * 201}, 413, "201 texts.*200.*max_texts"),
        ({"texts": ["", "a" * 20_001]}, 413, r"texts\[1\].*20,001.*max_characters"),
        ({"texts": ["a" + "\u0301\u0316" * 251]}, 413, "combining marks"),
        ({"texts": ["a" * 1000] * 100}, 413, "100,000.*max_body_megabytes"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_request_is_told_why(client, body, status, detail):
    for path in "/predict", "/explain":
        answer = client.post(path, content=body if isinstance(body, bytes) else json.dumps(body))
        assert answer.status_code == status and re.search(detail, answer.json()["detail"])


def test_requests_at_the_limits_are_answered(client):
    for texts in [], ["a"] * 200, ["a " * 10_000], ["a" + "\u0301" * 500]:
        for path in "/predict", "/explain":
            assert len(post(client, path, texts=texts).json()["predictions"]) == len(texts)
    assert post(client, "/predict", texts=["a " * 10_000, "b"]).status_code == 200
    assert post(client, "/explain", texts=["a " * 10_000, "b"]).status_code == 413


TEXT = st.text(st.characters() | st.sampled_from("\0\ud83d\udc00 aİ\u0301\xad"), max_size=8)
VALUE = st.none() | st.booleans() | st.integers() | st.floats() | TEXT
KEYS = ("columns", "top_k", "probabilities", "min_confidence", "label", "against")


@settings(max_examples=80)
@given(
    st.sampled_from(["/predict", "/explain"]),
    st.lists(TEXT, max_size=3),
    st.dictionaries(
        st.sampled_from(KEYS), VALUE | st.dictionaries(TEXT, st.lists(VALUE)), max_size=1
    ),
)
def test_no_request_gives_a_500(client, path, texts, more):
    status = post(client, path, texts=texts, **more).status_code
    assert status in ((200, 422) if more else (200,))


def test_a_large_body_is_refused_before_it_ends(client):
    with open_post(client.base_url.port, "Content-Length: 1000000000") as announced:
        assert announced.recv(12) == b"HTTP/1.1 413"
    with open_post(client.base_url.port, "Transfer-Encoding: chunked") as endless:
        endless.sendall(b"20000\r\n" + b" " * 0x20000 + b"\r\n")
        assert endless.recv(12) == b"HTTP/1.1 413"


def test_a_body_that_stalls_times_out(client, monkeypatch):
    monkeypatch.setattr(guards, "BODY_SECONDS", 0.01)
    with open_post(client.base_url.port, "Content-Length: 10") as stalled:
        assert stalled.recv(12) == b"HTTP/1.1 408"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "accepted", "refused"),
    [
        ({}, ["LocalHost", "[::1]:80", "127.0.0.1:9"], ["a.test", "localhost.a.test", "::1", ""]),
        ({"allowed_hosts": ["Proxy.test"]}, ["proxy.test:443", "localhost"], ["a.test"]),
        ({"host": "0.0.0.0"}, ["a.test"], []),
        ({"host": "0.0.0.0", "allowed_hosts": ["proxy.test"]}, ["proxy.test"], ["a.test"]),
    ],
)
def test_the_host_header_is_checked(serving, model, settings, accepted, refused):
    with serving(model, **settings) as client:
        for host in accepted + refused:
            for path in "/", "/model", "/openapi.json":
                status = client.get(path, headers={"Host": host}).status_code
                assert status == (200 if host in accepted else 400), host


def test_a_token_guards_every_route_that_reveals_the_model(serving, model):
    with serving(model, "s3cret") as client:
        for header in b"", b"Bearer s3cre", b"Basic s3cret", b"Bearer \xff", b"bearer s3cret":
            client.headers = {"Authorization": header}
            responses = [client.post(path, json=PARCEL) for path in ("/predict", "/explain")]
            statuses = {response.status_code for response in [*responses, client.get("/model")]}
            assert statuses == {200 if header == b"bearer s3cret" else 401}
        client.headers = {}
        assert client.get("/health").json() == {"status": "ok"}
        assert client.get("/openapi.json").json()["security"] == [{"token": []}]


def test_a_long_request_holds_up_neither_health_nor_a_short_one(client, monkeypatch):
    started, released, predictions = threading.Event(), threading.Event(), answers.predictions

    def blocking(model, inputs, request):
        if len(inputs.texts[0]) > 1000:
            started.set()
            assert released.wait(60)
        return predictions(model, inputs, request)

    monkeypatch.setattr(answers, "predictions", blocking)
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(post, client, "/predict", texts=["parcel " * 2000])
        assert started.wait(60)
        assert client.get("/health").is_success and post(client, "/predict", **PARCEL).is_success
        assert not long.done()
        released.set()
        assert long.result().is_success


def test_the_openapi_schema_describes_the_bodies(client):
    schema = client.get("/openapi.json").json()
    assert set(schema["paths"]) == {"/predict", "/explain", "/health", "/model"}
    for path, name in ("/predict", "PredictedRow"), ("/explain", "ExplainedRow"):
        body = schema["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        (answer,) = client.post(path, json=body["example"]).json()["predictions"]
        assert set(answer) == set(schema["components"]["schemas"][name]["required"])


@pytest.mark.slow
@pytest.mark.windows_lacks("POSIX signals")
def test_the_command_takes_its_token_and_finishes_a_request_on_sigterm(model, save, python):
    script = (
        "import sys; sys.modules.update(torch=None, sklearn=None); "
        "from textclf_torch import serve; sys.exit(serve.main(sys.argv[1:]))"
    )
    with python("-c", script, f"model={save(model)}", "port=0", TEXTCLF_TOKEN="s3cret") as child:
        url = httpx.URL(child.stdout.readline().decode().removeprefix("Serving on ").strip())
        assert url.host == "127.0.0.1"
        assert httpx.get(url.join("model"), trust_env=False, timeout=60).status_code == 401
        headers = "Authorization: Bearer s3cret", "Expect: 100-continue"
        with open_post(url.port, f"Content-Length: {len(BODY)}", *headers) as request:
            assert request.recv(100).startswith(b"HTTP/1.1 100")
            child.send_signal(signal.SIGTERM)
            with suppress(ConnectionError):
                while child.poll() is None:
                    socket.create_connection((url.host, url.port)).close()
                    time.sleep(0.02)
            request.sendall(BODY)
            answer = request.makefile("rb").read()
        assert answer.startswith(b"HTTP/1.1 200") and b'"predicted": "delivery"' in answer
        assert child.communicate(timeout=60) == (b"", b"") and child.returncode == 0


@pytest.mark.windows_lacks("POSIX signals")
def test_a_public_address_without_a_token_gets_a_warning(model, monkeypatch, recwarn):
    # The socket stays on loopback, but the server takes it for a public address.
    monkeypatch.setattr(process, "is_loopback", lambda _: False)
    handler = signal.getsignal(signal.SIGTERM)

    def run(token):
        process.run(model, ServerSettings(port=0), token, lambda _: signal.raise_signal(15))
        return [str(warning.message) for warning in recwarn if warning.category is DataWarning]

    assert run("s3cret") == []
    assert "TEXTCLF_TOKEN" in run(None)[0]
    assert signal.getsignal(signal.SIGTERM) == handler


def test_a_server_that_cannot_start_says_why(client, model, save, monkeypatch, capsys):
    saved = save(model)
    for override, message in [
        (f"port={client.base_url.port}", f"port {client.base_url.port}"),
        ("port=70000", "65535"),
        ("max_texts=0", "max_texts=0"),
    ]:
        assert serve.main([f"model={saved}", override]) == 1
        assert message in capsys.readouterr().err
    monkeypatch.setenv("TEXTCLF_TOKEN", "")
    with pytest.raises(InputError, match="TEXTCLF_TOKEN"):
        runs.serve(saved, port=0)
