import json
import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import httpx
import pytest
import uvicorn

from tests.fixtures.commands import SMALL_SAMPLE
from tests.fixtures.exports import as_json_lines
from textclf_torch import TextClassifier, TextVectorizer
from textclf_torch.data import ReadOptions, read_corpus
from textclf_torch.model import storage
from textclf_torch.serving.server.app import create_app
from textclf_torch.serving.server.process import TimedConnection, listen
from textclf_torch.settings.saved_model import ServerSettings

ROOT = Path(__file__).resolve().parents[2]
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
SCRIPTS = {
    "房间很干净，服务不错": "delivery",
    "ΟΔΟΣ ΣΤΟ İstanbul ㋿ Ｗｉｄｅ": "billing",
    "สวัสดีครับ नमस्ते مرحبا 한국어": "returns",
    "\U0001f44d\U0001f3fd \U0001f469\u200d\U0001f4bb \U0001f1eb\U0001f1f7 a\u200bb\0c": "technical",
    "cut in half \ud83d": "billing",
}


@pytest.fixture(scope="session")
def corpus():
    """The sample's texts and labels, with some in other scripts."""
    sample = read_corpus(SMALL_SAMPLE, ReadOptions(), training=False)
    return [*sample.texts[:200], *SCRIPTS], [*sample.labels[:200], *SCRIPTS.values()]


@pytest.fixture(scope="session")
def new_texts():
    held_out = read_corpus(SMALL_SAMPLE, ReadOptions(), training=False).texts[200:]
    scripts = list(SCRIPTS)[:-1]
    return [*held_out, *scripts, " ".join(held_out), "", " ", "a", "\0", "zzzqqq", "the"]


@pytest.fixture(scope="session")
def fit(corpus):
    """Return a function that fits a `Model` for a task: "single", "binary" or "multilabel"."""

    def fit(task="single", min_confidence=None, **settings):
        texts, labels = corpus
        if "features" in settings:
            settings["features"] = TextVectorizer(**settings["features"])
        if task == "binary":
            labels = ["yes" if label == "billing" else "no" for label in labels]
        if task == "multilabel":
            labels = [
                [label, "question"] if "?" in text else [label]
                for label, text in zip(labels, texts, strict=True)
            ]
        model = TextClassifier(**settings).fit(texts, labels).model_
        if min_confidence is not None:
            model.decision = replace(model.decision, min_confidence=min_confidence)
        return model

    return fit


@pytest.fixture(scope="session")
def model(fit):
    return fit()


@pytest.fixture(scope="session")
def with_encoder():
    texts = ["Where is my parcel?", "I was charged twice", "The parcel is late", "Refund this"]
    classifier = TextClassifier(encoder="sentence-transformers/all-MiniLM-L6-v2")
    return classifier.fit(texts, ["delivery", "billing"] * 2).model_


@pytest.fixture(scope="session")
def with_columns():
    """A model with numeric and categorical columns, whose label depends only on the age."""
    table = {"text": ["a note"] * 12, "age": [20, 70] * 6, "channel": ["mail", "chat", None] * 4}
    classifier = TextClassifier(numeric="age", categorical="channel")
    return classifier.fit(table, ["young", "old"] * 6).model_


@pytest.fixture(scope="session")
def save(tmp_path_factory):
    def save(model):
        storage.save(model, folder := tmp_path_factory.mktemp("saved") / "model")
        return folder

    return save


@pytest.fixture(scope="session")
def serving():
    """Run the app on a thread, at a free port of loopback, and yield a client of it."""

    @contextmanager
    def serving(model, token=None, **settings):
        app = create_app(model, ServerSettings(**settings), token)
        config = uvicorn.Config(app, http=TimedConnection, log_config=None, ws="none")
        server = uvicorn.Server(config)
        with listen(ServerSettings(port=settings.get("port", 0))) as listener:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            try:
                with httpx.Client(base_url=url, trust_env=False, timeout=120) as client:
                    yield client
            finally:
                server.should_exit = True
                thread.join()

    return serving


@pytest.fixture(scope="session")
def python():
    """Start Python on this copy of the package, with pipes."""

    @contextmanager
    def python(*arguments, **environment):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        variables = os.environ | {"PYTHONPATH": str(ROOT)} | environment
        with subprocess.Popen([sys.executable, *arguments], env=variables, **pipes) as child:
            try:
                yield child
            finally:
                child.kill()

    return python


@pytest.fixture
def node(cache):
    """Return a function that gives the answers of the README's Node example for some `Inputs`."""
    if not shutil.which("npm"):
        pytest.skip("npm is not on PATH")
    page = (ROOT / "textclf_torch" / "serving" / "export" / "README.md").read_text("utf-8")
    # The two test processes may install at the same time, so each has a folder.
    place = cache.mkdir(f"node_{os.environ.get('PYTEST_XDIST_WORKER', 'main')}")
    install = re.search(r"^npm install .*", page, re.MULTILINE)[0].split()
    if not (place / "package-lock.json").exists():
        subprocess.run([*install, "--prefix", place], check=True)
    (place / "classify.cjs").write_text(re.search(r"```js\n(.*?)```", page, re.DOTALL)[1], "utf-8")

    def node(folder, inputs):
        command = ["node", place / "classify.cjs", folder, *as_json_lines(inputs)]
        return list(map(json.loads, subprocess.check_output(command).splitlines()))

    return node
