"""`threshold` and `positive` on a saved model must act as they do in training."""

import pickle
from pathlib import Path

import httpx
import pyarrow as pa
import pytest

from textclf_torch import BatchScorer, runs
from textclf_torch.errors import DataWarning, InputError
from textclf_torch.serving.export.predict import Classifier

QUICK = {"tensorboard": False, "resamples": 0}
LABELS = {
    "evident": lambda text, label: "yes" if label == "billing" else "no",
    "binary": lambda text, label: "billing" if label == "billing" else "rest",
    "multiclass": lambda text, label: label,
    "multilabel": lambda text, label: label + "|question" * ("?" in text),
}


@pytest.fixture
def fit(sample, write_csv):
    """Return a function that writes a task's files, and trains into a folder."""

    def fit(task, folder, **settings):
        rows = [(text, LABELS[task](text, label)) for text, label in sample]
        write_csv("train.csv", rows[:220])
        write_csv("test.csv", rows[220:])
        separator = {"label_separator": "|"} if task == "multilabel" else {}
        return runs.train("train.csv", folder, test="test.csv", **QUICK, **separator, **settings)

    return fit


def labelled(model, **settings):
    runs.predict(model, "test.csv", "out.csv", overwrite=True, **settings)
    return Path("out.csv").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "saved", "moved"),
    [
        ("evident", {}, {"threshold": 0.1}),
        ("evident", {"target_recall": 0.999}, {"threshold": 0.1}),
        ("binary", {"positive": "billing", "target_recall": 0.8}, {"threshold": 0.05}),
        ("binary", {"positive": "rest", "threshold": 0.2}, {"positive": "billing", "threshold": 0}),
        ("multiclass", {}, {"positive": "billing", "threshold": 0.05}),
        ("multilabel", {}, {"threshold": 0.1}),
        ("multilabel", {}, {"positive": "billing", "threshold": 0.02}),
        ("multilabel", {"positive": "billing", "threshold": 0.9}, {"threshold": 0.02}),
    ],
)
def test_predict_and_evaluate_equal_a_model_trained_so(fit, task, saved, moved):
    fit(task, "saved", **saved)
    expected = fit(task, "expected", **{"positive": saved.get("positive")} | moved)
    before = {file: file.read_bytes() for file in Path("saved/model").iterdir()}
    assert labelled("saved", **moved) == labelled("expected") != labelled("saved")
    separator = {"label_separator": "|"} if task == "multilabel" else {}
    evaluated = runs.evaluate("saved", "test.csv", "again", **QUICK, **separator, **moved)
    assert evaluated.metrics["test"] == expected.metrics["test"]
    assert evaluated.metrics["thresholds"] == expected.metrics["thresholds"]
    for text in evaluated.summary(), Path("again/report.html").read_text("utf-8"):
        assert "aiming at" not in text and "Target" not in text
    assert before == {file: file.read_bytes() for file in Path("saved/model").iterdir()}


def test_export_serve_the_scorer_and_shards_take_it_too(fit, run, sample, monkeypatch):
    moved, texts = {"positive": "billing", "threshold": 0.05}, [text for text, _ in sample[220:]]
    overrides = "model=saved", "decision.positive=billing", "decision.threshold=0.05"
    fit("multiclass", "saved")
    fit("multiclass", "expected", **moved)
    table = pa.table({"text": texts})
    expected = BatchScorer("expected")(table)["predicted"].to_pylist()
    assert (
        pickle.loads(pickle.dumps(BatchScorer("saved", **moved)))(table)[1].to_pylist() == expected
    )
    assert BatchScorer("saved")(table)["predicted"].to_pylist() != expected

    run("export", *overrides, "output=exported")
    assert [
        answer["predicted"] for answer in Classifier("exported").predict_batch(texts)
    ] == expected

    def ask(model, settings, token, announce):
        from starlette.testclient import TestClient

        from textclf_torch.serving.server.app import create_app

        with TestClient(create_app(model, settings, token), "http://127.0.0.1") as client:
            answers.append(client.post("/predict", json={"texts": texts}))

    answers: list[httpx.Response] = []
    monkeypatch.setattr("textclf_torch.serving.server.process.run", ask)
    run("serve", *overrides)
    assert [answer["predicted"] for answer in answers[0].json()["predictions"]] == expected

    changes = {}, moved, moved, moved | {"threshold": 0.0}, {}
    counts = [runs.predict("saved", "test.csv", "shards/", **change) for change in changes]
    assert [count.skipped for count in counts] == [0, 0, 1, 0, 0]


def test_positive_alone_names_a_binary_models_class(fit):
    fit("binary", "saved")
    evaluated = runs.evaluate("saved", "test.csv", positive="rest", **QUICK)
    assert evaluated.metrics["test"] == fit("binary", "expected", positive="rest").metrics["test"]


def test_a_target_for_accuracy_is_not_claimed_under_another_threshold(fit):
    least = fit("evident", "saved", target_accuracy=0.85).metrics["min_confidence"]
    with pytest.warns(DataWarning, match=r"accuracy.*0\.85"):
        labelled("saved", threshold=0.2)
    evaluated = runs.evaluate("saved", "test.csv", threshold=0.2, **QUICK)
    assert evaluated.metrics["min_confidence"] == least and "aiming at" not in evaluated.summary()


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("decision.threshold=0.3", "decision.positive=account"),
        ("decision.threshold=30", "decision.threshold"),
        ("decision.positive=billing", "decision.threshold"),
        ("decision.positive=nothing", "nothing"),
    ],
)
def test_a_threshold_that_cannot_apply_is_refused(run, trained, files, override, named):
    request = f"model={trained.folder}", f"input={files}/test.csv"
    assert named in run("predict", *request, override, status=1).err


def test_the_scorer_refuses_a_wrong_threshold_before_it_is_sent_to_workers(trained):
    with pytest.raises(InputError, match="threshold"):
        BatchScorer(trained.folder, threshold=30)


def test_explain_says_when_a_threshold_kept_the_likeliest_label_back(train, run):
    model = train("decision.positive=billing", "decision.threshold=0.999").folder
    explained = run("explain", f"model={model}", "text=I was charged twice").out.splitlines()[0]
    assert "billing is likelier" in explained and "threshold of 0.999" in explained
