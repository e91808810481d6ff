"""The prediction-powered estimate of class shares, and its interval."""

import numpy as np
import pytest
from scipy.special import expit

from textclf_torch.evaluation.shares import ShareEstimates, best_slope, differences, labels_to_halve


def population(share, skill, seed=0, n_rows=20_000):
    """Return biased probabilities and the truth. With a skill of 0, the model knows nothing."""
    random = np.random.default_rng(seed)
    truth = (random.random((n_rows, 1)) < share).astype(float)
    return expit(random.normal(size=truth.shape) + skill * (truth - 0.5) + 1), truth


def estimate(probabilities, truth, random, n_rows=200):
    rows = random.choice(len(truth), n_rows, replace=False)
    slope = best_slope(probabilities[rows], truth[rows])
    return ShareEstimates.of(
        probabilities.mean(0), len(truth), probabilities[rows], truth[rows], slope
    )


@pytest.mark.parametrize("skill", [-3, 0, 3])
@pytest.mark.parametrize("share", [0.01, 0.05, 0.4])
def test_the_interval_holds_however_poor_the_model(share, skill):
    probabilities, truth = population(share, skill)
    random = np.random.default_rng(1)
    bounds = np.array(
        [estimate(probabilities, truth, random).intervals(0.95)[0] for _ in range(600)]
    )
    assert np.mean((bounds[:, 0] <= truth.mean()) & (truth.mean() <= bounds[:, 1])) >= 0.925


def test_a_good_model_narrows_the_interval():
    widths = [
        np.ptp(estimate(*population(0.4, skill), np.random.default_rng(1)).intervals(0.95))
        for skill in (0, 4)
    ]
    assert widths[1] < 0.6 * widths[0]


def test_a_corpus_that_is_all_labelled_has_its_exact_share():
    probabilities, truth = population(0.3, 2, n_rows=100)
    whole = estimate(probabilities, truth, np.random.default_rng(0), 100)
    np.testing.assert_allclose(whole.intervals(0.95), truth.mean())


def test_equal_shares_differ_significantly_in_about_one_test_of_twenty():
    probabilities, truth = population(0.3, 2)
    random = np.random.default_rng(2)
    tests = [
        differences(*(estimate(probabilities, truth, random, 100) for _ in range(2)), 0.95)
        for _ in range(400)
    ]
    assert 0.02 < np.mean([p[0] < 0.05 for _, p in tests]) < 0.08
    assert all((p[0] < 0.05) == (bounds[0].prod() > 0) for bounds, p in tests)


def test_halving_takes_four_times_the_labels_or_fewer_in_a_small_corpus():
    assert labels_to_halve(200, 10**9) == 600
    assert labels_to_halve(200, 1000) == 300
