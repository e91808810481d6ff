import statistics

import numpy as np
import pytest
from sklearn.model_selection import cross_val_score

from textclf_torch import TextClassifier, TextVectorizer, load
from textclf_torch.cross_validation import cross_validate
from textclf_torch.data.splits import folds
from textclf_torch.training import cross_validation


def test_the_command_equals_sklearn_on_the_training_rows_alone(train, trained, files, sample):
    result = train(f"data.train={files}/train.csv", f"data.test={files}/test.csv", "cv.folds=3")
    texts, labels = map(list, zip(*sample[:220], strict=True))
    expected = cross_val_score(TextClassifier(), texts, labels, cv=folds(labels, 3, seed=0))
    cv = result.metrics["cv"]
    assert [fold["accuracy"] for fold in cv["folds"]] == pytest.approx(expected)
    assert cv["accuracy"] == pytest.approx(expected.mean()) and 0 < cv["macro_f1"] < 1
    assert cv["std"]["accuracy"] == pytest.approx(statistics.stdev(expected))
    assert np.array_equal(load(result.folder).coef_, load(trained.folder).coef_)


def test_fold_vocabulary_excludes_held_out_text(monkeypatch):
    texts, labels = [f"only{row} shared" for row in range(12)], ["a", "b"] * 6
    vocabularies, fit = [], cross_validation.fit

    def noting(*arguments):
        model = fit(*arguments)
        vocabularies.append(set(TextVectorizer.of(model.featurizers[0]).get_feature_names_out()))
        return model

    monkeypatch.setattr(cross_validation, "fit", noting)
    cross_validate(TextClassifier(features=TextVectorizer(word_ngrams=(1, 1))), texts, labels, 3)
    assert vocabularies == [
        {"shared", *(f"only{row}" for row in split.train)} for split in folds(labels, 3, seed=0)
    ]


def test_shuffled_labels_with_chi2_selection_score_chance(train, write_csv):
    random = np.random.default_rng(0)
    texts = [" ".join(f"w{n}" for n in random.integers(3000, size=60)) for _ in range(300)]
    labels = random.permutation(["a", "b"] * 150).tolist()
    rows = write_csv("noise.csv", zip(texts, labels, strict=True))
    settings = "features.select=chi2 features.select_k=200 features.word_ngrams=[1,1] cv.folds=5"
    result = train(f"data.train={rows}", "data.test_size=0", *settings.split())
    assert result.metrics["cv"]["accuracy"] == pytest.approx(0.5, abs=0.08)

    # Selecting features on all rows first does beat chance, so this test can detect that leak.
    leaked = list(load(result.folder).vectorizer_.get_feature_names_out())
    model = TextClassifier(features=TextVectorizer(vocabulary=leaked))
    assert cross_validate(model, texts, labels).mean("accuracy") > 0.75


def test_plain_folds_and_multilabel(train, files):
    tags = f"data.train={files}/tags.csv", "data.label_separator=|"
    cv = train(*tags, "cv.folds=2", "cv.stratified=false").metrics["cv"]
    assert [fold["rows"] for fold in cv["folds"]] == [120, 120] and cv["micro_f1"] > 0.5
