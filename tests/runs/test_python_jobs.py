"""The functions of `runs` do what the commands do, and name Python's arguments in errors."""

import json
from pathlib import Path

import pytest

from textclf_torch import TextClassifier, load, runs
from textclf_torch.errors import InputError

QUICK = {"tensorboard": False, "resamples": 50}


def test_train_gives_the_commands_scores(trained, files):
    run = runs.train(files / "train.csv", "run", test=files / "test.csv")
    assert run.to_dict()["test"] == trained.metrics["test"]
    assert list(run.to_frame()["name"]) == trained.metrics["data"]["labels"]
    assert "<table>" in run._repr_html_()


def test_a_config_written_from_python_repeats_on_the_command_line(run, files):
    first = runs.train(files / "train.csv", "first", C=0.5, min_df=2, word_ngrams=(1, 3), **QUICK)
    again = run("train", "--config-path", "first", folder="again")
    assert again.metrics["test"] == json.loads(json.dumps(first.metrics["test"]))


def test_the_estimator_evaluates_as_the_command_does(trained, sample):
    texts, labels = zip(*sample[220:], strict=True)
    assert load(trained.folder).evaluate(texts, labels).to_dict() == trained.metrics["test"]


def test_the_estimator_tabulates_as_the_command_does(run, trained, files, sample):
    request = f"model={trained.folder}", f"input={files}/test.csv", "top_k=2", "min_confidence=0.7"
    rows = run("predict", *request).rows
    texts = [text for text, _ in sample[220:]]
    table = load(trained.folder).predict_table(texts, top_k=2, min_confidence=0.7).records()
    assert [row["predicted"] or None for row in rows] == [row["predicted"] for row in table]
    assert [row["label_2"] for row in rows] == [row["label_2"] for row in table]
    assert None in {row["predicted"] for row in table}


def test_a_sweep_ranks_its_jobs_and_compare_takes_its_folder(files):
    sweep = runs.sweep({"C": [1e-4, 10]}, "sweep", train=files / "train.csv", **QUICK)
    assert list(sweep.to_frame()["C"]) == ["10", "0.0001"]
    assert runs.compare("sweep", "compared", resamples=200).pairs[0].significant


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: runs.train(min_df=-1), "`min_df=-1`"),
        (lambda: runs.train(model="naive_bayes", C=2), '`C=2`.*`model="naive'),
        (lambda: runs.train(n_folds=1), "`n_folds=1`"),
        (lambda: runs.train(no_such=1), "no_such"),
        (lambda: runs.predict(input="a.csv"), "`model`"),
        (lambda: TextClassifier(lr=0.1).fit(["a", "b"], [0, 1]), "`lr=0.1`"),
    ],
)
def test_errors_name_the_python_argument(call, words):
    with pytest.raises(InputError, match=words):
        call()
    assert not any(Path().iterdir())
