"""`LinearClassifier` on unusual matrices, and scikit-learn's own checks."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn.utils.estimator_checks import parametrize_with_checks

from textclf_torch import LinearClassifier, load
from textclf_torch._kernels import products
from textclf_torch.errors import InputError

ROUNDING = "The solvers work in float32 and stop at a tolerance; the check asks for 1e-7."
BAYES = {"model": "naive_bayes"}
COUNTING_MODELS = [{"model": "nbsvm"}, BAYES, BAYES | {"variant": "binarized"}]
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": ROUNDING,
    "check_sample_weight_equivalence_on_sparse_data": ROUNDING,
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([LinearClassifier()], expected_failed_checks=lambda _: EXPECTED_FAILURES)
def test_sklearns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "options", [{}, {"model": "svm"}, BAYES | {"variant": "bernoulli"}], ids=str
)
def test_repeated_indices_add_up(problem, options):
    X, y = problem()
    parts = X.data.repeat(4) / 4, X.indices.repeat(4), X.indptr * 4
    repeated = sp.csr_matrix(parts, X.shape, dtype=np.float32)
    probabilities = LinearClassifier(**options).fit(repeated, y).predict_proba(repeated)
    expected = LinearClassifier(**options).fit(X, y).predict_proba(X)
    np.testing.assert_allclose(probabilities, expected, atol=1e-3)
    assert repeated.nnz == 4 * X.nnz


def test_a_frames_columns_are_matched_by_name(problem, tmp_path):
    X, y = problem()
    frame = pd.DataFrame(X.toarray()).add_prefix("c")
    reordered = frame.iloc[:, ::-1]
    model = LinearClassifier().fit(frame, y, validation=(reordered, y))
    assert model.result_.curves["validation/accuracy"][-1][1] == model.score(frame, y)
    model.save(tmp_path)
    assert list(load(tmp_path).feature_names_in_) == list(frame)
    expected = model.predict_proba(frame)
    np.testing.assert_allclose(load(tmp_path).predict_proba(reordered), expected, atol=1e-6)
    with pytest.raises(InputError, match="c0, other"):
        model.predict(frame.rename(columns={"c0": "other"}))


@pytest.mark.parametrize("scale", [1e20, -1e20])
def test_values_whose_squares_overflow_are_refused(problem, scale):
    X, y = problem()
    with pytest.raises(InputError, match=r"1e\+15"):
        LinearClassifier().fit(X * scale, y)


@pytest.mark.parametrize("options", COUNTING_MODELS, ids=str)
def test_models_that_count_refuse_negative_values(problem, options):
    X, y = problem()
    with pytest.raises(InputError, match="negative"):
        LinearClassifier(**options).fit(X.toarray() - 0.1, y)


@pytest.mark.slow
@pytest.mark.parametrize("k", [1, 5, 16, 37])
def test_the_compiled_product_equals_scipys(monkeypatch, k):
    monkeypatch.setattr(products, "_SMALL_PRODUCT", 0)
    X = sp.random(3000, 400, 0.1, "csr", dtype=np.float32, random_state=0)
    weights = np.random.default_rng(0).random((400, k), np.float32)
    np.testing.assert_allclose(products.multiply(X, weights), X @ weights, rtol=1e-5)
