"""Every pair of choices meets in some run, which works or is refused by name before it starts."""

import csv
import json
import random
import runpy
from itertools import combinations, product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from fastapi.testclient import TestClient

from tests.fixtures.commands import SMALL_SAMPLE
from textclf_torch import load, runs
from textclf_torch.errors import InputError
from textclf_torch.features.encoder import tracing
from textclf_torch.model.model import with_threshold
from textclf_torch.runs.saved_model import load_text_model
from textclf_torch.serving.server.app import create_app
from textclf_torch.settings.run_config import RunConfig
from textclf_torch.settings.saved_model import ServerSettings

pytestmark = pytest.mark.slow

# For each factor, its choices and their settings.
FACTORS = {
    "task": {
        "binary": {"label": "billing"},
        "classes": {"label": "label"},
        "multilabel": {"label": "tags", "label_separator": "|"},
    },
    "model": {
        name: {"model": name} for name in ("logistic", "ovr", "svm", "nbsvm", "naive_bayes", "auto")
    },
    "optimizer": {
        "default": {},
        "cg": {"optimizer": "cg"},
        "lbfgs": {"optimizer": "lbfgs", "tolerance": 1e-3},
        "sgd": {"optimizer": "sgd", "epochs": 30},
        "lazy": {"optimizer": "adam", "lazy": True, "epochs": 30},
        "custom": {"optimizer": {"_target_": "torch.optim.Adagrad"}, "lr": 0.5, "epochs": 30},
    },
    "blocks": {
        "ngrams": {},
        "columns": {"numeric": ["stars"], "categorical": ["channel"]},
        "encoder": {"encoder": "small"},
        "names": {"encoder": "small", "label_names": "names.txt"},
        "texts": {"encoder": "small", "unlabelled": "texts.txt"},
        "student": {"encoder": "small", "unlabelled": "texts.txt", "encoder_distill": True},
    },
    "rows": {
        "plain": {},
        "groups": {"group": "author"},
        "times": {"time": "day"},
        "weights": {"weight": "stars"},
    },
    "source": {"memory": {}, "streaming": {"streaming": True, "n_buckets": 4096}},
    "size": {"whole": {}, "small": {"max_megabytes": 0.03}},
    "scope": {"closed": {}, "open": {"out_of_scope": "product"}},
    "slices": {"overall": {}, "sliced": {"slices": ["channel"]}},
    "threshold": {"saved": {}, "moved": {}},
    "use": {"predict": {}, "shards": {}, "export": {}, "serve": {}},
}
ENCODERS = "encoder names texts student"
# Choices that the manual says cannot go together, and the setting that the refusal must name.
REFUSED = {
    (choice, other): name
    for choices, others, name in (
        ("naive_bayes auto", "lbfgs sgd lazy custom", "optimizer"),
        ("naive_bayes", "cg", "optimizer"),
        ("cg", "streaming", "optimizer"),
        ("nbsvm naive_bayes", "columns", "numeric"),
        ("nbsvm naive_bayes", ENCODERS, "encoder"),
        ("nbsvm naive_bayes auto", "streaming", "model"),
        ("columns", "streaming", "numeric"),
        (ENCODERS, "streaming", "encoder"),
        ("groups", "streaming", "group"),
        ("times", "streaming", "time"),
        ("weights", "streaming", "weight"),
    )
    for choice, other in product(choices.split(), others.split())
}
# These depend on the labels, so they are refused after reading.
REFUSED_LATER = {
    ("binary", "open"): "out_of_scope",
    ("multilabel", "open"): "out_of_scope",
    ("multilabel", "texts"): "unlabelled",
}


def covering_cases():
    """Take, among seeded draws of cases that can run, whichever has the most pairs not yet met."""
    refused, draw = REFUSED.keys() | REFUSED_LATER.keys(), random.Random(0)
    unmet = {pair for a, b in combinations(FACTORS.values(), 2) for pair in product(a, b)} - refused
    while unmet:
        wanted = set(min(unmet))
        choices = [sorted(wanted & factor.keys() or factor) for factor in FACTORS.values()]
        drawn = (tuple(map(draw.choice, choices)) for _ in range(400))
        drawn = [case for case in drawn if refused.isdisjoint(combinations(case, 2))]
        yield (best := max(drawn, key=lambda case: len(unmet.intersection(combinations(case, 2)))))
        unmet -= set(combinations(best, 2))


def settings_of(choices):
    known = {name: settings for factor in FACTORS.values() for name, settings in factor.items()}
    return {key: value for choice in choices for key, value in known[choice].items()}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    with SMALL_SAMPLE.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))[:180]
    for number, row in enumerate(rows):
        row["billing"] = "yes" if row["label"] in ("billing", "account", "returns") else "no"
        row["tags"] = row["label"] + "|question" * ("?" in row["text"])
        row |= {"stars": 1 + number % 3, "channel": "ab"[number % 2], "author": number // 3}
        row["day"] = number
    path = tmp_path_factory.mktemp("pairwise") / "rows.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path, {name: [row[name] for row in rows[:12]] for name in ("text", "stars", "channel")}


@pytest.fixture(scope="module", autouse=True)
def _trace_each_encoder_once():
    trace, traced = tracing.trace, {}

    def once(encoder, *limits):
        if encoder.pin not in traced:
            traced[encoder.pin] = trace(encoder, *limits)
        return traced[encoder.pin]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tracing, "trace", once)
        yield


@pytest.fixture(autouse=True)
def _names_and_texts(sample, request):
    names = ["yes", "no"] if "[binary" in request.node.name else {label for _, label in sample}
    Path("names.txt").write_text("\n".join(sorted(names)))
    Path("texts.txt").write_text(
        "\n".join(" ".join(text.split()) for text, _ in sample[180:]), "utf-8"
    )


@pytest.mark.parametrize("case", list(covering_cases()), ids="-".join)
@pytest.mark.filterwarnings("ignore")
def test_a_case_trains_and_gives_the_same_labels_however_it_is_used(case, table):
    (path, rows), folder = table, Path("run")
    run = runs.train(path, folder, resamples=20, tensorboard=False, **settings_of(case))
    test = run.metrics["test"]
    assert test["roc_auc"] > 0.6 and bool(test.get("out_of_scope")) == ("open" in case)
    by_channel = [scores["rows"] for scores in test["slices"] if scores["column"] == "channel"]
    assert sum(by_channel) == test["rows"] * ("sliced" in case)
    if "small" in case:
        assert sum(file.stat().st_size for file in (folder / "model").iterdir()) <= 30_000
    model, moved = load(folder), {}
    if "moved" in case:
        moved = {"threshold": 0.2, "positive": "yes" if "binary" in case else "billing"}
        model.model_ = with_threshold(model.model_, **moved)
    expected = np.array(model.predict(rows if "columns" in case else rows["text"]), object).tolist()
    if "export" in case and "streaming" in case:
        with pytest.raises(InputError, match="n_buckets"):
            runs.export(folder, "exported", **moved)
        assert not Path("exported").exists()
        return
    if "export" in case:
        runs.export(folder, "exported", **moved)
        exported = runpy.run_path("exported/predict.py")["Classifier"]("exported")
        columns = {name: rows[name] for name in model.model_.other_columns}
        answers = exported.predict_batch(rows["text"], columns=columns or None)
    elif "serve" in case:
        served = load_text_model(RunConfig.of("serve", {"model": folder} | moved).saved)
        client = TestClient(create_app(served, ServerSettings(), None), "http://localhost")
        request = {"texts": rows["text"], "columns": {n: rows[n] for n in ("stars", "channel")}}
        answers, explained = (
            client.post(route, json=request).json()["predictions"]
            for route in ("/predict", "/explain")
        )
        assert [answer["predicted"] for answer in explained] == expected
    elif "shards" in case:
        with pa.output_stream("in.jsonl.zst") as stream:
            stream.write("\n".join(map(json.dumps, pa.table(rows).to_pylist())).encode())
        assert runs.predict(folder, "in.*", "out/", **moved).shards == 1
        answers = map(json.loads, pa.input_stream("out/in.jsonl.zst").read().splitlines())
    else:
        runs.predict(folder, path, "out.jsonl", keep_columns=True, **moved)
        answers = map(json.loads, Path("out.jsonl").read_text("utf-8").splitlines()[:12])
    assert [answer["predicted"] for answer in answers] == expected


@pytest.mark.parametrize("pair", REFUSED_LATER, ids="-".join)
def test_a_pair_that_the_labels_rule_out_is_refused_by_name(pair, table):
    with pytest.raises(InputError, match=f"`{REFUSED_LATER[pair]}"):
        runs.train(table[0], "run", **settings_of(pair))
    assert not Path("run").exists()


@pytest.mark.parametrize("pair", REFUSED, ids="-".join)
def test_a_pair_that_cannot_work_is_refused_by_name_before_reading(pair, tmp_path):
    (unreadable := tmp_path / "rows.parquet").write_text("not Parquet")
    with pytest.raises(InputError, match=f"`{REFUSED[pair]}"):
        runs.train(unreadable, tmp_path / "run", **settings_of(pair))
    assert not (tmp_path / "run").exists()
