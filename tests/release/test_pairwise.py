"""Every pair of choices meets in some run, which works or is refused by name before it starts."""

import csv
import json
import random
from itertools import combinations, product

import numpy as np
import pytest
from fastapi.testclient import TestClient

from textclf_torch import load, runs
from textclf_torch.data import SAMPLE_PATH
from textclf_torch.errors import InputError
from textclf_torch.features.encoder import tracing
from textclf_torch.serving.server.app import create_app
from textclf_torch.settings.saved_model import ServerSettings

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
    },
    "rows": {
        "plain": {},
        "groups": {"group": "author"},
        "times": {"time": "day"},
        "weights": {"weight": "stars"},
    },
    "source": {"memory": {}, "streaming": {"streaming": True, "n_buckets": 4096}},
    "size": {"whole": {}, "small": {"max_megabytes": 0.03}},
    "use": {"predict": {}, "export": {}, "serve": {}},
}
# Choices that the manual says cannot go together, and the setting that the refusal must name.
REFUSED = {
    (one, other): name
    for ones, others, name in (
        ("naive_bayes auto", "lbfgs sgd lazy custom", "optimizer"),
        ("naive_bayes", "cg", "optimizer"),
        ("cg", "streaming", "optimizer"),
        ("nbsvm naive_bayes", "columns", "numeric"),
        ("nbsvm naive_bayes", "encoder", "encoder"),
        ("nbsvm naive_bayes auto", "streaming", "model"),
        ("columns", "streaming", "numeric"),
        ("encoder", "streaming", "encoder"),
        ("groups", "streaming", "group"),
        ("times", "streaming", "time"),
        ("weights", "streaming", "weight"),
    )
    for one, other in product(ones.split(), others.split())
}


def covering_cases():
    """Take, among seeded draws of cases that can run, whichever has the most pairs not yet met."""
    cases = [
        case for case in product(*FACTORS.values()) if not REFUSED.keys() & combinations(case, 2)
    ]
    unmet, draw = {pair for case in cases for pair in combinations(case, 2)}, random.Random(0)
    while unmet:
        wanted = set(min(unmet))
        drawn = draw.choices([case for case in cases if wanted <= set(case)], k=100)
        yield (best := max(drawn, key=lambda case: len(unmet.intersection(combinations(case, 2)))))
        unmet -= set(combinations(best, 2))


def settings_of(choices):
    known = {name: settings for factor in FACTORS.values() for name, settings in factor.items()}
    return {key: value for choice in choices for key, value in known[choice].items()}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    with SAMPLE_PATH.open(encoding="utf-8", newline="") as file:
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


@pytest.mark.parametrize("case", list(covering_cases()), ids="-".join)
@pytest.mark.filterwarnings("ignore")
def test_a_case_trains_and_gives_the_same_labels_however_it_is_used(case, table, tmp_path):
    (path, rows), folder = table, tmp_path / "run"
    run = runs.train(path, folder, resamples=20, tensorboard=False, **settings_of(case))
    assert run.metrics["test"]["roc_auc"] > 0.6
    if "small" in case:
        assert sum(file.stat().st_size for file in (folder / "model").iterdir()) <= 30_000
    model = load(folder)
    expected = np.array(model.predict(rows if "columns" in case else rows["text"]), object).tolist()
    if "export" in case and "streaming" in case:
        with pytest.raises(InputError, match="n_buckets"):
            runs.export(folder, tmp_path / "exported")
        assert not (tmp_path / "exported").exists()
    elif "export" in case:
        assert runs.export(folder, tmp_path / "exported").largest_difference < 1e-4
    elif "serve" in case:
        client = TestClient(create_app(model.model_, ServerSettings(), None), "http://localhost")
        columns = {name: rows[name] for name in ("stars", "channel")}
        for route in "/predict", "/explain":
            answer = client.post(route, json={"texts": rows["text"], "columns": columns}).json()
            assert [one["predicted"] for one in answer["predictions"]] == expected
    else:
        runs.predict(folder, path, output := tmp_path / "labelled.jsonl", keep_columns=True)
        found = [json.loads(line)["predicted"] for line in output.read_text("utf-8").splitlines()]
        assert found[: len(expected)] == expected


@pytest.mark.parametrize("pair", REFUSED, ids="-".join)
def test_a_pair_that_cannot_work_is_refused_by_name_before_reading(pair, tmp_path):
    (unreadable := tmp_path / "rows.parquet").write_text("not Parquet")
    with pytest.raises(InputError, match=f"`{REFUSED[pair]}"):
        runs.train(unreadable, tmp_path / "run", **settings_of(pair))
    assert not (tmp_path / "run").exists()
