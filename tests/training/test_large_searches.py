"""What `model=auto` does differently on a large data set. The limit is lowered to make one."""

import numpy as np
import pytest
import torch

from textclf_torch import TextClassifier, TextVectorizer
from textclf_torch._core.device import CPU
from textclf_torch.features.base import Inputs
from textclf_torch.settings.fit import TextSettings
from textclf_torch.training.auto import features, members, search
from textclf_torch.training.featurizing import count_on_host, prepare
from textclf_torch.training.rows import LabelledRows

TOPICS = tuple(f"topic{letter}" for letter in "abcdefghijklmnopqrst")
pytestmark = pytest.mark.slow


@pytest.fixture
def large(monkeypatch):
    def lower_the_limits():
        monkeypatch.setattr(search, "_LARGE_SEARCH", 0)
        monkeypatch.setattr(search, "_ROWS_IF_LARGE", 300)

    return lower_the_limits


def tagged(corpus, n_rows, seed):
    first, second = (corpus(n_rows, TOPICS, 0.5, 2 * seed + half) for half in (0, 1))
    texts = [f"{a} {b}" for a, b in zip(first[0], second[0], strict=True)]
    return texts, [sorted({a, b}) for a, b in zip(first[1], second[1], strict=True)]


@pytest.mark.parametrize("multilabel", [False, True])
def test_fitting_labels_in_parts_gives_the_scores_of_one_fit(corpus, monkeypatch, multilabel):
    texts, y = tagged(corpus, 300, 0) if multilabel else corpus(300, TOPICS)
    settings = TextSettings(model="auto", features=features.features_for(texts))
    rows = LabelledRows.of(prepare(settings, Inputs(texts)), y)
    design = members.DesignMatrix.fit(settings, CPU, None, rows)
    chosen = members.usable(members.MEMBERS, design.blocks)

    def scores():
        parts = list(design.solve(chosen, design.matrix))
        found = torch.full((len(chosen), len(texts), len(TOPICS)), torch.nan)
        for number, outputs, solution in parts:
            found[number, :, outputs] = solution.scores
        return found, len(parts)

    in_parts, n_parts = scores()
    monkeypatch.setattr(members.DesignMatrix, "_parts", lambda *_: [None])
    whole, n_fits = scores()
    assert n_parts > n_fits == len(chosen)
    np.testing.assert_allclose(in_parts, whole, atol=0.06)


def test_single_labels_are_scored_on_one_fold_and_lose_little(corpus, large):
    train, test = corpus(1200, TOPICS), corpus(3000, TOPICS, seed=1)
    full = TextClassifier(model="auto").fit(*train)
    large()
    quick = TextClassifier(model="auto").fit(*train)
    assert [len(model.search_["folds"]["rows"]) for model in (full, quick)] == [5, 1]
    assert quick.score(*test) > full.score(*test) - 0.02


def test_a_target_keeps_every_fold(corpus, large):
    large()
    model = TextClassifier(model="auto", target_accuracy=0.8).fit(*corpus(1200))
    assert sum(model.search_["folds"]["rows"]) == 1200


def test_multilabel_rows_keep_every_fold_and_drop_members(corpus, large):
    train, test = tagged(corpus, 900, 0), tagged(corpus, 1500, 1)
    full = TextClassifier(model="auto").fit(*train)
    large()
    quick = TextClassifier(model="auto").fit(*train)
    stages = [row["stage"] for row in quick.search_["tried"]]
    assert 0 < stages.count("blend") < stages.count("screening")
    assert sum(quick.search_["folds"]["rows"]) == 900
    assert quick.score(*test) > full.score(*test) - 0.03


def test_dropping_the_terms_of_one_text_early_changes_no_feature(noisy, monkeypatch):
    monkeypatch.setattr(features, "_MANY_ROWS", 50)
    texts, _ = noisy(400)
    counts = count_on_host(TextSettings(model="auto"), texts)
    fewer = features.without_single_terms(count_on_host(TextSettings(model="auto"), texts))
    assert len(fewer.terms) < len(counts.terms) / 2
    fold = np.arange(0, 400, 2)
    options = {name: value for name, value in counts.settings.items() if value is not None}
    first, second = (
        TextVectorizer(**options, min_df=2).fit_counts(part.take(fold)) for part in (counts, fewer)
    )
    assert (first != second).nnz == 0
