import os
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import textclf_torch
from textclf_torch import TextVectorizer
from textclf_torch._core.limits import MAX_TEXT_CHARACTERS
from textclf_torch.errors import InputError
from textclf_torch.features.base import as_texts
from textclf_torch.settings.ngrams import check_ngrams

PACKAGE = Path(textclf_torch.__file__).parent


def run_python(code, folder, **environment):
    command = [sys.executable, "-B", "-c", code]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_containers_and_missing_values_give_the_same_texts():
    cells = ["a", None, float("nan"), pd.NA, np.str_("b"), 7]
    for texts in (cells, tuple(cells), iter(cells), np.array(cells, object), pd.Series(cells)):
        assert as_texts(texts) == ["a", "", "", "", "b", "7"]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ("one text", "single string"),
        (None, "NoneType"),
        ({"a": "b"}, "dict"),
        (pd.DataFrame({"title": ["a"], "body": ["b"]}), "one column"),
        (["a", b"b"], "index 1.*Decode"),
        ([["a", "b"]], "one string per row"),
        (["a", "b" * (MAX_TEXT_CHARACTERS + 1)], "index 1.*limit"),
        ([], "no texts"),
        (["", " \n"], "empty vocabulary"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_wrong_texts_are_refused_with_the_cause(texts, message):
    with pytest.raises(InputError, match=message):
        TextVectorizer().fit(texts)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ngrams": (1, 2)}, r"\bngrams\b.*word_ngrams"),
        ({"word_ngrams": (2, 1)}, "shortest,longest"),
        ({"char_ngrams": 3}, "shortest,longest"),
        ({"word_ngrams": None}, "no features"),
        ({"min_df": 1.5}, "fraction"),
        ({"min_df": 5, "max_df": 2}, "`min_df`.*`max_df`"),
        ({"max_features": 0}, "whole number"),
        ({"stop_words": "german"}, "english or a list"),
        ({"stop_words": [False]}, "Quote"),
        ({"token_pattern": "("}, "valid regular expression"),
        ({"token_pattern": "(a)(b)"}, "token_pattern.*group"),
        ({"patterns": ["!"]}, "mapping"),
        ({"select_k": 5}, "select_k.*`select`"),
        ({"vocabulary": ["a"], "n_buckets": 8}, "`vocabulary`.*`n_buckets`"),
        ({"vocabulary": ["a"], "min_df": 2}, "min_df.*vocabulary"),
        ({"weighting": "counts", "idf": "textbook"}, "idf.*weighting"),
    ],
)
def test_wrong_settings_are_refused_with_the_cause(settings, message):
    with pytest.raises(InputError, match=message):
        check_ngrams(**settings)


@pytest.mark.parametrize(
    ("settings", "labels", "message"),
    [
        ({"weighting": "bm25"}, None, "weighting.*tfidf"),
        ({"min_df": 3}, None, "empty vocabulary.*min_df"),
        ({"select": "chi2"}, None, "select.*labels"),
        ({"select": "chi2"}, [0, 1, 0], r"(?=.*\b2\b)(?=.*3 labels)"),
        ({"reduce": "pca", "n_components": 9}, None, r"\b1 components.*9.*`n_components`"),
        ({"vocabulary": ["Spam", "spam"]}, None, "twice"),
        ({"vocabulary": ["a"], "tokenizer": "sklearn"}, None, "0 tokens"),
    ],
)
def test_settings_that_do_not_suit_the_data_are_refused(settings, labels, message):
    with pytest.raises(InputError, match=message):
        TextVectorizer(**settings).fit(["a b", "b c"], labels)


def test_the_arguments_are_the_settings():
    assert TextVectorizer().get_params() == asdict(check_ngrams())


def test_transform_before_fit_is_refused():
    with pytest.raises(NotFittedError):
        TextVectorizer().transform(["a"])


def test_a_grid_search_over_a_pipeline_finds_the_setting_that_matters(labelled):
    pipeline = make_pipeline(TextVectorizer(), RidgeClassifier())
    grid = {"textvectorizer__stop_words": [["red", "green", "blue"], None]}
    search = GridSearchCV(pipeline, grid, cv=2).fit(pd.Series(labelled[0]), labelled[1])
    assert search.best_params_ == {"textvectorizer__stop_words": None}


def test_output_is_float32_csr_with_int32_indices_for_any_number_of_rows(labelled, options):
    vectorizer = TextVectorizer(**options).fit(*labelled)
    for texts in ([], [""], labelled[0]):
        matrix = vectorizer.transform(texts)
        assert matrix.shape == (len(texts), vectorizer.n_features_)
        assert (matrix.format, matrix.dtype) == ("csr", np.float32)
        assert matrix.indices.dtype == matrix.indptr.dtype == np.int32


def test_the_tensor_equals_the_matrix(texts):
    vectorizer = TextVectorizer().fit(texts)
    with torch.device("meta"):
        tensor = vectorizer.to_tensor(texts)
    assert tensor.layout == torch.sparse_csr
    np.testing.assert_array_equal(tensor.to_dense(), vectorizer.transform(texts).toarray())


def test_term_weights_give_the_same_scores(labelled, options):
    vectorizer = TextVectorizer(**options)
    matrix = vectorizer.fit_transform(*labelled)
    random = np.random.default_rng(0)
    weight, bias = random.normal(size=(3, matrix.shape[1])), random.normal(size=3)
    term_weight, term_bias = vectorizer.term_weights(weight, bias)
    scores = vectorizer.term_matrix(labelled[0]) @ term_weight.T + term_bias
    np.testing.assert_allclose(scores, matrix @ weight.T + bias, atol=1e-5)


@pytest.mark.slow
def test_checking_settings_imports_nothing_heavy():
    code = (
        "import sys; from textclf_torch.settings.ngrams import check_ngrams;"
        "check_ngrams(min_df=2);"
        "print(sorted({'numpy', 'numba', 'sklearn', 'torch'} & set(sys.modules)))"
    )
    assert run_python(code, PACKAGE.parent) == "[]"


@pytest.mark.slow
@pytest.mark.windows_lacks("an environment variable that moves the user's cache folder")
def test_the_kernels_import_and_run_where_no_cache_can_be_written(tmp_path):
    # Files stand where the cache folders would go: unlike permissions, that stops root too.
    copy = tmp_path / "textclf_torch"
    shutil.copytree(PACKAGE, copy, ignore=shutil.ignore_patterns("__pycache__"))
    blocked = copy / "features" / "ngrams" / "__pycache__"
    blocked.touch()
    code = (
        "import numpy as np;"
        "from textclf_torch.features.ngrams import count_matrix, featurizer;"
        "values = np.array([3, 1, 2]);"
        "count_matrix._insertion_sort(values);"
        "print(values, count_matrix._insertion_sort.stats.cache_path)"
    )
    folders = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked))
    assert run_python(code, tmp_path, **folders) == "[1 2 3] None"


@pytest.mark.parametrize("features", [{}, {"char_ngrams": (2, 4)}, {"n_buckets": 512}], ids=str)
def test_curly_quotes_give_the_terms_of_straight_ones(features):
    straight, curly = "I can't say \"l'été\"", "I can’t say “lʼété”"
    vectorizer = TextVectorizer(**features).fit([straight])
    assert (vectorizer.transform([curly]) != vectorizer.transform([straight])).nnz == 0
    assert vectorizer.term_spans(curly) == vectorizer.term_spans(straight)


def test_features_of_format_1_keep_curly_quotes_apart():
    description, arrays = TextVectorizer(straight_quotes=False).fit(["can’t", "can't"]).state()
    del description["settings"]["straight_quotes"]
    vectorizer = TextVectorizer.from_state(description | {"format": 1}, arrays)
    assert "’" in vectorizer.term_names(vectorizer.transform(["can’t"]).indices)
