"""Every public function and class documents its arguments, and has an example that runs."""

import doctest
import inspect
import json
import re
import shutil
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest

from textclf_torch import TextClassifier, TextVectorizer, runs
from textclf_torch.data import SAMPLE_PATH

TEXTS = ["Where is my parcel?", "I was charged twice", "The parcel is late", "Refund this charge"]
LABELS = ["delivery", "billing", "delivery", "billing"]


def public():
    """Yield the functions, methods and classes that interface.json pins, but for the errors."""
    pinned = json.loads(Path(__file__).with_name("interface.json").read_text("utf-8"))["python"]
    for name in pinned:
        found = resolve_name(name)
        if callable(found) and re.match(r"textclf_torch\.(?!errors)", found.__module__):
            yield name, found


PUBLIC = {code: name for name, code in public()}
each = pytest.mark.parametrize("code", PUBLIC, ids=PUBLIC.values())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    shutil.copy(SAMPLE_PATH, folder / "tickets.csv")
    runs.train(folder / "tickets.csv", folder / "outputs" / "tickets", resamples=20)
    return folder


@each
def test_every_argument_is_documented(code):
    documented = re.findall(r"^([\w*, ]+?)(?: :.*)?$", inspect.getdoc(code), re.MULTILINE)
    names = {name.strip("* ") for line in documented for name in line.split(",")}
    assert set(inspect.signature(code).parameters) - names <= {"self"}


@pytest.mark.slow
@each
def test_the_example_runs(code, folder, monkeypatch):
    monkeypatch.chdir(folder)
    names = {
        **vars(import_module(code.__module__)),
        **{"TextClassifier": TextClassifier, "TextVectorizer": TextVectorizer},
        **{"texts": TEXTS, "labels": LABELS, "model": TextClassifier().fit(TEXTS, LABELS)},
        "vectorizer": TextVectorizer(min_phrase_df=1).fit(["not bad"]),
    }
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(code), names, PUBLIC[code], None, 0)
    failed, _ = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert test.examples and not failed
