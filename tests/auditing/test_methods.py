"""The audit's methods, against plain versions and planted faults."""

import random
from itertools import combinations, pairwise

import numpy as np
import pytest
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components
from scipy.special import expit
from sklearn.metrics import f1_score
from statsmodels.stats.proportion import proportion_confint

from textclf_torch.auditing.cross_validator import HitCounts
from textclf_torch.auditing.drift import detect_drift
from textclf_torch.auditing.duplicates import duplicate_groups
from textclf_torch.auditing.label_noise import DisputeRule, likely_wrong
from textclf_torch.evaluation.units import Units


@pytest.mark.parametrize("similarity", [0.5, 0.8, 1])
def test_duplicate_groups_equal_those_of_comparing_all_pairs(similarity):
    draw, texts = random.Random(0), []
    for _ in range(60):
        words = [f"w{n}" for n in draw.sample(range(500), draw.randint(3, 30))]
        texts += [" ".join(words), " ".join(words[: -draw.randint(1, 2)]), " ".join(words[::-1])]
    texts += [f"  {text.upper()}" for text in texts[:9]]
    sets = [{*(words := text.lower().split()), *pairwise(words)} for text in texts]
    links = [
        (a, b)
        for a, b in combinations(range(len(texts)), 2)
        if len(sets[a] & sets[b]) / len(sets[a] | sets[b]) >= similarity
    ]
    graph = coo_matrix((np.ones(len(links)), np.transpose(links)), (len(texts),) * 2)
    parts = connected_components(graph, directed=False)[1].tolist()
    assert duplicate_groups(texts, similarity).tolist() == [parts.index(part) for part in parts]


def test_accuracy_has_wilsons_interval_and_several_labels_have_micro_f1():
    targets, decided = np.zeros(50, int), (np.arange(50) < 10).astype(int)
    value, interval = HitCounts.of(targets, decided, np.ones(50), Units.of(50)).estimate(0.9)
    assert (value, *interval) == pytest.approx((0.8, *proportion_confint(40, 50, 0.1, "wilson")))
    targets, decided = np.random.default_rng(0).random((2, 50, 4)) < 0.4
    score = HitCounts.of(targets, decided, np.ones(50), Units.of(50)).score
    assert score == pytest.approx(f1_score(targets, decided, average="micro"))


@pytest.mark.parametrize("share", [0, 0.03])
def test_dropped_labels_are_marked_though_the_model_is_shy_and_often_wrong(share):
    draw = np.random.default_rng(0)
    log_odds = draw.normal(-3, 4, (3000, 6))
    true = draw.random(log_odds.shape) < expit(log_odds)
    given, shy = true & (draw.random(true.shape) >= share), expit(log_odds / 1.5 - 1)
    marked, changed = likely_wrong(given, shy, DisputeRule(given, shy)), (given != true).any(1)
    # An 80% chance of noise takes log-odds above 4.9, which a tenth of the true labels have.
    assert changed.sum() / 20 <= marked.sum() <= changed.sum()
    assert (marked & changed).sum() >= 0.8 * marked.sum()


def drift(old, new):
    texts = old + new
    copies = Units.of_numbers(len(texts), duplicate_groups(texts, 0.8))
    return detect_drift(texts, np.arange(len(texts)) >= len(old), [copies])


@pytest.mark.slow
def test_random_parts_seldom_drift_even_with_repeats_on_one_side(sample):
    significant = 0
    for seed in range(40):
        texts = random.Random(seed).sample([text for text, _ in sample], 200)
        significant += drift(texts[:120], texts[120:] + texts[190:] * 5).significant
    # At a true rate of 5%, more than 5 of 40 has a chance of 1.4%.
    assert significant <= 5


def test_a_new_topic_drifts_and_its_terms_are_named(topics):
    old, new = topics(["cat", "dog"] * 150), topics(["cat", "dog", "eel"] * 60, seed=1)
    result = drift(*([text for text, _ in rows] for rows in (old, new)))
    assert result.significant and result.auc.interval.low > 0.5
    assert result.commoner and all(term.term.startswith("eel") for term in result.commoner)
    first = result.commoner[0]
    having = sum(first.term in text.split() for text, _ in new)
    assert (first.train, first.input) == (0, pytest.approx(having / len(new)))
