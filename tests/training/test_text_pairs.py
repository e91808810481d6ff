"""With `text_pair`, a model compares two texts, wherever it is trained or used."""

import numpy as np
import pandas as pd
import pytest

from tests.fixtures.exports import assert_same
from textclf_torch import TextClassifier, load, runs
from textclf_torch.errors import InputError
from textclf_torch.features.base import Inputs
from textclf_torch.features.pairs import PairFeaturizer
from textclf_torch.serving.export.predict import Classifier

WORDS = [f"{first}{second}x" for first in "bcdfghklmn" for second in "aeiou"]
OPTIONS = "data.text=premise", "data.text_pair=hypothesis"
COLUMNS = {"text": "premise", "text_pair": "hypothesis"}


def pairs(n_rows, seed):
    """The second text repeats some of the first's words, negates them, or has other words."""
    random, rows = np.random.default_rng(seed), []
    for label in random.choice(["follows", "contradicts", "unrelated"], n_rows):
        words = random.permutation(WORDS).tolist()
        second = words[8:12] if label == "unrelated" else words[:4]
        rows.append(
            (" ".join(words[:7]), "not " * (label == "contradicts") + " ".join(second), label)
        )
    return pd.DataFrame(rows, columns=["premise", "hypothesis", "label"])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    for seed, name in enumerate(["train", "test"]):
        pairs(300, seed).to_csv(folder / f"{name}.csv", index=False)
    return f"data.train={folder}/train.csv", f"data.test={folder}/test.csv"


@pytest.fixture(scope="module")
def compared(train, files):
    return train(*files, *OPTIONS)


def test_the_features_are_those_of_sets_of_words():
    inputs = Inputs(["the cat sat", "a dog", ""], columns={"second": ["the dog sat sat", None, ""]})
    block, features = PairFeaturizer.fit(inputs, "second")
    np.testing.assert_allclose(block.transform(inputs).toarray(), features.toarray(), atol=1e-6)
    row = features[0].toarray()[0]
    values = dict(zip(block.term_names(np.arange(len(row))), row, strict=True))
    words = {name: value for name, value in values.items() if value and name[0] != "["}
    shared = 0.5 / 2**0.5
    expected = {
        "both: the": shared,
        "both: sat": shared,
        "first only: cat": 1,
        "second only: dog": 1,
    }
    assert words == pytest.approx(expected)
    share = values["[words: share of the first]"] / block.scale[1] + block.centre[1]
    assert share == pytest.approx(2 / 3)


@pytest.mark.parametrize("model", ["logistic", "svm", "auto"])
def test_comparing_learns_what_joining_cannot(model):
    train, test = pairs(300, 0), pairs(300, 1)
    joined = TextClassifier(model="svm", text=["premise", "hypothesis"], features=None)
    fitted = TextClassifier(model=model, **COLUMNS).fit(train, train.label)
    assert (
        fitted.score(test, test.label)
        > 0.97
        > 0.85
        > joined.fit(train, train.label).score(test, test.label)
    )


def test_explanations_are_exact_and_name_the_side(run, compared):
    model = load(compared.folder)
    row = {"premise": "bax cex dix", "hypothesis": "not bax cex"}
    explained = model.explain(row, "contradicts")
    assert explained.terms[0][0] == "second only: not"
    scores = model.decision_function({name: [text] for name, text in row.items()})
    assert explained.score == pytest.approx(scores[0, 0], abs=1e-4)
    arguments = "text=bax cex dix", "columns={hypothesis:not bax cex}"
    assert "second only: not" in run("explain", f"model={compared.folder}", *arguments).out


def test_predict_and_evaluate_find_both_columns(run, compared, files):
    path = files[1].partition("=")[2]
    rows = run("predict", f"model={compared.folder}", f"input={path}").rows
    assert [row["predicted"] for row in rows] == load(compared.folder).predict(
        pairs(300, 1)
    ).tolist()
    again = run("evaluate", f"model={compared.folder}", files[1], folder="again")
    assert again.metrics["test"]["accuracy"] == compared.metrics["test"]["accuracy"] > 0.97


def test_rows_are_copies_only_if_both_texts_are(train, files, tmp_path):
    table = pairs(300, 0)
    table.assign(hypothesis=table.hypothesis.mask(table.index >= 10, "something else")).to_csv(
        tmp_path / "test.csv", index=False
    )
    result = train(files[0], f"data.test={tmp_path}/test.csv", *OPTIONS)
    assert result.metrics["data"]["test_rows_in_train"] == 10


@pytest.mark.slow
@pytest.mark.parametrize("encoder", [None, "sentence-transformers/all-MiniLM-L6-v2"])
def test_the_export_gives_the_same_answers(encoder, tmp_path):
    table = pairs(120, 0).assign(size=range(120))
    precision = {"encoder": encoder, "encoder_precision": "float32"} if encoder else {}
    model = TextClassifier(**COLUMNS, numeric="size", **precision).fit(table, table.label)
    model.save(tmp_path / "model")
    exported = Classifier(runs.export(tmp_path / "model", tmp_path / "export").folder)
    test = pairs(20, 1)
    texts = [*test.premise, "", "qqq"]
    columns = {"hypothesis": [*test.hypothesis, "bax", None], "size": [1] * 22}
    answers = exported.predict_batch(texts, True, columns)
    assert_same(answers, load(tmp_path / "model").model_.predict(Inputs(texts, columns=columns)))


@pytest.mark.slow
def test_the_audit_and_a_size_limit_work(train, files):
    found = runs.audit(files[0].partition("=")[2], "audit", **COLUMNS, n_folds=2).findings
    assert found["rows"] == 300 and found["suspects"]["likely_wrong"] == 0
    assert train(*files, *OPTIONS, "model.max_megabytes=0.017").metrics["test"]["accuracy"] > 0.95


def test_a_file_of_pairs_gets_a_hint(run, train, files):
    assert "data.text_pair=hypothesis" in run("train", *files, status=1, folder="run").err
    assert "data.text_pair=hypothesis" in train(*files, "data.text=[premise,hypothesis]").err


@pytest.mark.parametrize(
    "settings", [{"streaming": True}, {"model": "naive_bayes"}, {"text": "hypothesis"}]
)
def test_what_cannot_work_is_refused_by_name(files, settings):
    with pytest.raises(InputError, match="text_pair"):
        runs.train(files[0].partition("=")[2], "run", **COLUMNS | settings)
