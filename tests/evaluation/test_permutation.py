from itertools import product

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import f1_score

from textclf_torch.evaluation import System, compare, outcomes


def pair_of(gold, a, b, metric="macro_f1", **settings):
    systems = [System("a", gold, a), System("b", gold, b)]
    return compare(systems, metric=metric, **settings).pairs[0]


def guesses(random, gold, n_labels, skill):
    return np.where(
        random.random(len(gold)) < skill, gold, random.integers(n_labels, size=len(gold))
    )


@pytest.mark.parametrize("average", ["macro", "micro"])
def test_few_differing_rows_are_enumerated_exactly(average):
    random = np.random.default_rng(3)
    gold = random.random((12, 4)) < 0.5
    a = gold ^ (random.random(gold.shape) < 0.1)
    b = a.copy()
    b[:6] ^= np.eye(4, dtype=bool)[[0, 1, 2, 3, 0, 0]]
    gaps = []
    for swaps in product([False, True], repeat=6):
        swapped = np.r_[swaps, [False] * 6].astype(bool)[:, None]
        new_a, new_b = np.where(swapped, b, a), np.where(swapped, a, b)
        gaps.append(f1_score(gold, new_a, average=average) - f1_score(gold, new_b, average=average))
    expected = np.mean(np.abs(gaps) >= abs(gaps[0]) - 1e-12)
    assert 0 < expected < 1
    assert pair_of(gold, a, b, f"{average}_f1").permutation_p == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize(("n_labels", "max_distinct"), [(3, 10**6), (15, 10**6), (15, 20)])
def test_sampled_permutations_agree_with_scipy(monkeypatch, n_labels, max_distinct):
    monkeypatch.setattr(outcomes, "MAX_DISTINCT", max_distinct)
    random = np.random.default_rng(1)
    gold = random.integers(n_labels, size=400)
    a, b = (guesses(random, gold, n_labels, skill) for skill in (0.62, 0.6))

    def macro_f1(guess):
        matrix = np.bincount(n_labels * gold + guess, minlength=n_labels**2).reshape(n_labels, -1)
        return np.mean(2 * matrix.diagonal() / (matrix + matrix.T).sum(axis=0))

    expected = stats.permutation_test(
        (a, b),
        lambda x, y: abs(macro_f1(x) - macro_f1(y)),
        permutation_type="samples",
        alternative="greater",
        rng=np.random.default_rng(2),
    )
    assert 0.01 < expected.pvalue < 0.9
    assert pair_of(gold, a, b).permutation_p == pytest.approx(expected.pvalue, abs=0.025)


@pytest.mark.slow
def test_equal_systems_with_rare_labels_are_called_different_5_percent_of_the_time():
    shares = 1 / np.arange(1, 31)
    called = []
    for seed in range(400):
        random = np.random.default_rng(seed)
        gold = random.choice(30, 100, p=shares / shares.sum())
        a, b = (guesses(random, gold, 30, 0.7) for _ in range(2))
        called.append(pair_of(gold, a, b, resamples=200, seed=seed).significant)
    # Two standard errors of 400 trials are 0.022.
    assert np.mean(called) == pytest.approx(0.05, abs=0.022)


def test_the_verdict_rests_on_the_adjusted_permutation_p():
    random = np.random.default_rng(0)
    gold = random.integers(3, size=300)
    systems = [System(str(s), gold, guesses(random, gold, 3, s)) for s in (0.9, 0.4, 0.41)]
    pairs = compare(systems, metric="macro_f1", correction="bonferroni", resamples=999).pairs
    assert [pair.permutation_p_adjusted for pair in pairs[:2]] == pytest.approx([0.003] * 2)
    assert [pair.significant for pair in pairs] == [True, True, False]
    assert "permutation" in pairs[0].verdict and "<= 0.003" in pairs[0].verdict


def test_for_accuracy_it_is_mcnemars_exact_test():
    gold, a, b = list("xyxyxyxyxy"), list("xyxyxyxyxx"), list("yxyxyxxyxy")
    exact = pair_of(gold, a, b, "accuracy", resamples=0)
    assert exact.permutation_p == exact.mcnemar_p
    assert pair_of(gold, a, b, "micro_f1").permutation_p == pytest.approx(exact.mcnemar_p)
