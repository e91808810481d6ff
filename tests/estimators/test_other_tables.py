"""Columns and tables of polars and Arrow, and the conventions of scikit-learn's transformers."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.compose import ColumnTransformer

from textclf_torch import LinearClassifier, TextClassifier, TextVectorizer, runs
from textclf_torch.errors import InputError

pl = pytest.importorskip("polars")
each_library = pytest.mark.parametrize("make", [pa.table, pl.DataFrame], ids=["arrow", "polars"])


@pytest.fixture(scope="module")
def columns(corpus):
    texts, labels = corpus(90)
    return {
        "text": [None, *texts[1:]],
        "label": labels,
        "tags": [[label, "long"][: 1 + n % 2] for n, label in enumerate(labels)],
        "size": [float(n % 5) for n in range(90)],
        "author": [f"a{n % 30}" for n in range(90)],
        **{topic: [int(label == topic) for label in labels] for topic in ("food", "sport")},
    }


@each_library
@pytest.mark.parametrize("target", ["label", "tags"])
def test_columns_and_tables_give_the_model_that_lists_give(columns, make, target):
    table = make(columns)
    for settings, X, plain in (
        ({}, table["text"], columns["text"]),
        ({"numeric": "size"}, table, columns),
    ):
        model = TextClassifier(**settings)
        model.fit(X, table[target], sample_weight=table["size"], groups=table["author"])
        expected = TextClassifier(**settings)
        expected.fit(
            plain, columns[target], sample_weight=columns["size"], groups=columns["author"]
        )
        np.testing.assert_array_equal(model.predict_proba(X), expected.predict_proba(plain))
        assert model.score(X, table[target]) == expected.score(plain, columns[target])
        scored = model.evaluate(X, table[target], groups=table["author"], resamples=10)
        assert scored.groups == 30


@each_library
def test_a_table_serves_as_labels_as_votes_and_as_a_matrix(columns, make):
    flags = {name: columns[name] for name in ("food", "sport")}
    assert TextClassifier().fit(columns["text"], make(flags)).predict(["food1"]).shape == (1, 2)
    assert TextClassifier(votes=True).fit(columns["text"], make(flags)).classes_.tolist() == list(
        flags
    )
    linear = LinearClassifier().fit(make(flags), make(columns)["label"])
    assert linear.feature_names_in_.tolist() == list(flags)


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame])
def test_a_column_transformer_may_list_the_text_column(columns, make):
    table = make({name: columns[name] for name in ("text", "size")})
    listed = ColumnTransformer([("words", TextVectorizer(), ["text"])], sparse_threshold=1)
    matrix = listed.set_output(transform="default").fit_transform(table)
    assert (matrix != TextVectorizer().fit_transform(columns["text"])).nnz == 0
    with pytest.raises(InputError, match="sparse"):
        listed.set_output(transform="pandas")


@pytest.mark.parametrize("n_buckets", [None, 2**18])
def test_the_space_around_a_word_is_no_known_feature(columns, n_buckets):
    features = TextVectorizer(char_ngrams=(1, 3), n_buckets=n_buckets)
    model = TextClassifier(features=features).fit(columns["text"], columns["label"])
    texts = ["包裹", "жук жук", "food1", "f"]
    for inputs in texts, model.count(texts):
        table = model.predict_table(inputs).to_dict()
        assert table["no_known_feature"] == [True, True, False, False]


@pytest.mark.slow
def test_an_export_agrees_on_what_is_known(columns):
    table = pa.table({name: columns[name] for name in ("text", "label")})
    runs.train(table, "run", char_ngrams=(1, 3), tensorboard=False)
    runs.export("run", "exported")
    from textclf_torch.serving.export import predict

    answers = predict.Classifier("exported")
    assert [answers.predict(text)["no_known_feature"] for text in ("包裹", "f")] == [True, False]
