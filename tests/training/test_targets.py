"""A target holds on new rows. If the data cannot support it, the model does not answer."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from statsmodels.stats.proportion import proportion_confint

from textclf_torch import TextClassifier, load, runs
from textclf_torch.errors import DataWarning, InputError
from textclf_torch.evaluation import encode, evaluate
from textclf_torch.training import target_thresholds


@given(
    st.lists(st.tuples(st.integers(1, 30), st.booleans()), min_size=1, max_size=80),
    st.sampled_from([0.31, 0.53, 0.71, 0.89]),
)
def test_the_threshold_is_between_rows_and_the_most_generous_with_wilsons_bound(rows, target):
    levels, right = map(np.array, zip(*rows, strict=True))
    probabilities, ones = levels / 31, np.ones(len(rows))

    def supports(hits, n):
        return n > 0 and proportion_confint(hits, n, 2 * norm.sf(1), "wilson")[0] >= target

    taken = [probabilities >= level for level in np.unique(probabilities)]
    for choose, size in (
        (target_thresholds.for_precision, lambda rows: rows.sum() + 1),
        (target_thresholds.for_recall, lambda _: right.sum()),
    ):
        good = [right[rows].sum() for rows in taken if supports(right[rows].sum(), size(rows))]
        threshold, best = choose(probabilities, right, ones, target)
        assert (threshold is not None) == bool(good) == (best >= target)
        if good:
            assert abs(probabilities - threshold).min() > 0.01
            hits = right[probabilities >= threshold].sum()
            assert hits == (max if choose is target_thresholds.for_precision else min)(good)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::textclf_torch.training.thresholds.UnsupportedTargetWarning")
@pytest.mark.parametrize("kind", ["precision", "recall", "accuracy"])
def test_the_answers_reach_a_target_on_average_with_few_rows(noisy, kind):
    (new, gold), counts = noisy(1500, ("no", "yes"), lean=0.4, seed=99), np.zeros(2)
    gold = np.array(gold)
    for seed in range(12):
        model = TextClassifier(**{f"target_{kind}": 0.9}).fit(
            *noisy(200, ("no", "yes"), lean=0.4, seed=seed)
        )
        given = model.predict(new)
        judged = {
            "precision": given == "yes",
            "recall": gold == "yes",
            "accuracy": np.isin(given, gold),
        }[kind]
        counts += (given == gold)[judged].sum(), judged.sum()
    assert counts[1] > 2000 and 0.9 <= counts[0] / counts[1] < 0.98


@pytest.fixture
def tags(noisy):
    def make(n_rows, seed):
        texts, labels = noisy(n_rows, lean=0.7, seed=seed)
        return texts, [
            [label, f"rare{row % 3}"] if row % 40 < 3 else [label]
            for row, label in enumerate(labels)
        ]

    return make


def test_a_tag_that_cannot_reach_a_precision_is_never_given(tags, tmp_path):
    with pytest.warns(DataWarning) as caught:
        TextClassifier(target_precision=0.9).fit(*tags(600, 0)).save(tmp_path / "model")
    assert len(caught) == 1 and '"rare0", "rare1", "rare2"' in str(caught[0].message)
    scored = load(tmp_path / "model").evaluate(*tags(600, 1), resamples=0)
    assert scored.scores["micro_precision"] > 0.9 and scored.scores["micro_recall"] > 0.8
    assert [label.predicted for label in scored.per_class[2:]] == [0, 0, 0]


def test_rare_tags_share_a_threshold_that_keeps_a_recall(tags):
    model = TextClassifier(target_recall=0.9).fit(*tags(280, 0))
    rare = model.evaluate(*tags(4000, 1), resamples=0).per_class[2:]
    assert len(set(model.decision_.thresholds[2:])) == 1
    assert sum(tag.hits for tag in rare) / sum(tag.support for tag in rare) > 0.88


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "never_given", "answer"),
    [("accuracy", [], ""), ("recall", [], ""), ("precision", ["yes"], "no")],
)
def test_an_unsupported_target_opens_the_summary_and_is_kept(
    train, run, noisy, write_csv, kind, never_given, answer
):
    write_csv("few.csv", zip(*noisy(60, ("no", "yes"), lean=0.8), strict=True))
    trained = train("data.train=few.csv", f"decision.target_{kind}=0.99")
    (unmet,) = trained.metrics["unsupported_targets"]
    first = trained.out.splitlines()[0]
    assert unmet["labels"] == never_given
    assert f"decision.target_{kind}=0.99" in first
    assert f" {int(100 * unmet['best']) / 100:g}" in first
    assert all(f'"{label}"' in first for label in never_given)
    assert {
        row["predicted"] for row in run("predict", f"model={trained.folder}", "input=few.csv").rows
    } == {answer}
    evaluated = runs.evaluate(trained.folder, "few.csv").summary().splitlines()[0]
    assert "target" in evaluated.lower()
    assert all(f'"{label}"' in evaluated for label in never_given)
    with pytest.raises(InputError, match=f"target_{kind}=0.99"):
        runs.export(trained.folder, "exported")
    lower = train("data.train=few.csv", f"decision.target_{kind}={unmet['best'] - 0.001}")
    assert "unsupported_targets" not in lower.metrics


@pytest.mark.parametrize(
    "setting", [{"target_recall": 0.9}, {"target_precision": 0.9}, {"threshold": 0.3}]
)
def test_a_target_needs_its_class_unless_the_labels_say(noisy, setting):
    with pytest.raises(InputError, match=r'`positive="offensive"`.*`positive="ok"`'):
        TextClassifier(**setting).fit(*noisy(50))
    for negative, positive in (0, 1), (False, True), ("no", "Yes"), ("false", "TRUE"), ("-1", "1"):
        model = TextClassifier(**setting).fit(*noisy(200, (positive, negative), lean=0.8))
        assert list(model.model_.thresholds) == [str(positive)]


def test_areas_are_for_the_rarer_class_unless_the_labels_say(noisy, train, write_csv):
    rows = noisy(400, shares=(0.2, 0.8))
    write_csv("posts.csv", zip(*rows, strict=True))
    for more in [], ["data.streaming=true"]:
        test = train("data.train=posts.csv", *more).metrics["test"]
        assert (
            test["positive"] == "offensive"
            and test["pr_auc"] == test["per_class"]["offensive"]["pr_auc"]
        )
    assert evaluate(*encode([1, 1, 0], [1, 1, 1])).positive == "1"


def test_targets_that_conflict_are_refused(train):
    error = train(
        "decision.target_recall=0.9",
        "decision.target_accuracy=0.9",
        "decision.positive=billing",
        status=1,
    ).err
    assert "decision.target_accuracy=0.9" in error and "decision.target_recall=0.9" in error
    with pytest.raises(InputError, match=r"target_accuracy.*target_recall"):
        TextClassifier(target_recall=0.9, target_accuracy=0.9).fit(["a", "b"], [0, 1])


@pytest.mark.parametrize("n_tags", [2, 12])
def test_tags_with_one_text_each_are_not_all_given(n_tags):
    texts, tags = [f"word{n}" for n in range(n_tags)], [[f"tag{n}"] for n in range(n_tags)]
    for model in "logistic", "auto":
        given = TextClassifier(model=model).fit(texts * 3, tags * 3).predict(texts)
        assert all(set(answer) <= set(gold) for answer, gold in zip(given, tags, strict=True))
