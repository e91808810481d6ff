import itertools

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import expit, log_softmax
from sklearn.metrics import f1_score

from textclf_torch import LinearClassifier, TextClassifier, TextVectorizer, load
from textclf_torch._core.device import CPU
from textclf_torch.cross_validation import cross_validate
from textclf_torch.errors import ConvergenceWarning, InputError
from textclf_torch.features.base import Inputs
from textclf_torch.features.device.blocks import matrix_of
from textclf_torch.settings.fit import TextSettings
from textclf_torch.solvers.solve import solve
from textclf_torch.training.auto import blend, members, search
from textclf_torch.training.auto.blend import BlendEvaluator
from textclf_torch.training.auto.features import features_for
from textclf_torch.training.auto.members import DesignMatrix
from textclf_torch.training.featurizing import prepare
from textclf_torch.training.rows import LabelledRows


def auto(**options):
    return TextClassifier(model="auto", **options)


@pytest.fixture(scope="module")
def fitted(corpus):
    return auto().fit(*corpus(600))


@pytest.mark.parametrize("softmax", [True, False])
def test_blend_reaches_the_optimum_that_scipy_finds(softmax):
    random = np.random.default_rng(0)
    truth = random.normal(0, 2, (3000, 4))
    noisy = (
        truth + (random.gumbel if softmax else random.logistic)(size=truth.shape) + [0, 1, 0, -1]
    )
    gold = noisy == noisy.max(1, keepdims=True) if softmax else noisy > 0
    # A good member, a worse one on another scale, and one that is wrong on purpose.
    scores = np.stack([truth, 30 * truth + 9, -truth]) + random.normal(size=(3, 3000, 4)) * [
        [[1]],
        [[60]],
        [[1]],
    ]

    def loss(theta):
        z = np.tensordot(theta[:3], scores, 1) + theta[3:]
        logs = log_softmax(z, 1)[gold] if softmax else np.log(expit(np.where(gold, z, -z)))
        return -logs.sum() / len(z)

    best = minimize(loss, np.zeros(7), bounds=[(0, None)] * 3 + [(None, None)] * 4)
    problem = blend.BlendProblem(
        torch.tensor(scores).float(), gold, np.zeros(3000), softmax=softmax
    )
    solution = problem.solve(np.ones((3000, 1)))
    assert loss(np.concatenate(solution)) == pytest.approx(best.fun, rel=1e-3)
    assert solution.weights[2] == 0


@pytest.mark.parametrize("topics", [("a", "b"), ("a", "b", "c")])
def test_one_layer_equals_the_sum_of_the_members(corpus, topics):
    texts, y = corpus(200, topics)
    settings = TextSettings(model="auto", features=features_for(texts))
    rows = LabelledRows.of(prepare(settings, Inputs(texts)), y)
    design = DesignMatrix.fit(settings, CPU, None, rows)
    chosen = members.usable(members.MEMBERS, ["words", "characters"])
    mixture = blend.Blend(np.linspace(0.1, 1, len(chosen)), np.arange(1 if len(topics) == 2 else 3))
    matrix = design.transform(rows.inputs)
    columns = [
        np.concatenate(design.columns(member) or [range(matrix.n_columns)]) for member in chosen
    ]
    each = torch.zeros(len(chosen), len(texts), rows.labels.n_outputs)
    for number, outputs, solution in design.solve(chosen):
        each[number, :, outputs] = solution.linear.scores(matrix.take_columns(columns[number]))
    expected = mixture.apply(each)
    linear = search.Search(settings, rows, 0.0, None)._refit(chosen, mixture, design)
    if len(topics) > 2:
        expected -= expected.mean(1, keepdims=True)
    scores = linear.scores(matrix_of(design.featurizers, Inputs(texts), CPU))
    np.testing.assert_allclose(scores, expected, atol=1e-3)


@pytest.mark.slow
def test_it_is_one_linear_layer_that_explains_saves_and_repeats(corpus, fitted, tmp_path):
    texts = corpus(50, seed=1)[0]
    scores = fitted.decision_function(texts)
    assert isinstance(fitted.linear_, torch.nn.Linear)
    assert fitted.explain(texts[0], "food").score == pytest.approx(scores[0, 0], abs=1e-4)
    fitted.save(tmp_path / "model")
    np.testing.assert_array_equal(load(tmp_path / "model").decision_function(texts), scores)
    np.testing.assert_array_equal(auto().fit(*corpus(600)).decision_function(texts), scores)


def test_its_report_and_its_confidence_foretell_new_rows(corpus, fitted):
    texts, labels = corpus(3000, seed=1)
    accuracy = fitted.score(texts, labels)
    assert accuracy > TextClassifier().fit(*corpus(600)).score(texts, labels)
    assert fitted.search_["cv"]["accuracy"] == pytest.approx(accuracy, abs=0.05)
    assert fitted.predict_proba(texts).max(1).mean() == pytest.approx(accuracy, abs=0.04)
    shares = [row["share"] for row in fitted.search_["tried"] if row["stage"] == "blend"]
    assert len(shares) == 9 and sum(shares) == pytest.approx(1)


def test_shuffled_labels_report_chance(corpus):
    texts, labels = corpus(900)
    model = auto().fit(texts, np.random.default_rng(0).permutation(labels))
    assert model.search_["cv"]["accuracy"] == pytest.approx(1 / 3, abs=0.05)
    assert model.predict_proba(corpus(300, seed=1)[0]).max(1).mean() < 0.42


def test_it_finds_the_block_that_a_task_needs():
    random = np.random.default_rng(0)
    words = np.array(["who", "where", "is", "the", "man", "town", "old", "new", "big", "far"])
    rows = [random.permutation(words).tolist() for _ in range(600)]
    labels = ["who" in row[:4] for row in rows]
    model = auto().fit([" ".join(row) for row in rows], labels)
    assert model.vectorizer_.first_words == 4
    assert model.search_["cv"]["accuracy"] > 0.98


def test_features_follow_the_script_and_the_length():
    assert features_for(["房间很干净，服务很好"] * 3).char_ngrams == (1, 3)
    assert features_for(["das Zimmer war sauber"] * 3).char_ngrams == (2, 5)
    assert features_for(["das Zimmer war sauber " * 50] * 3).char_ngrams == (3, 5)


def test_given_features_are_kept(corpus):
    features = TextVectorizer(word_ngrams=None, char_ngrams=(3, 4), max_features=50)
    model = auto(features=features).fit(*corpus())
    assert model.coef_.shape == (3, 50)
    assert {row["features"] for row in model.search_["tried"]} == {"characters"}


@pytest.mark.parametrize("n_rows", [2, 6, 20])
def test_few_rows_and_classes_smaller_than_the_folds(n_rows):
    kinds = [("lost card", "card"), ("late parcel", "parcel"), ("wrong password", "login")]
    rows = [kinds[2], *itertools.islice(itertools.cycle(kinds[:2]), n_rows - 1)]
    texts = [f"{text} number {i}" for i, (text, _) in enumerate(rows)]
    model = auto().fit(texts, [label for _, label in rows])
    assert model.predict(["my card is lost"])[0] == "card"
    np.testing.assert_allclose(model.predict_proba(texts).sum(1), 1)


def test_multilabel_thresholds_hold_up_on_a_rare_label(corpus):
    def rows(seed):
        texts, labels = corpus(400, lean=0.7, seed=seed)
        rare = [i % 80 == 0 for i in range(400)]
        return (
            [
                f"{text} zebra crossing" if on else text
                for text, on in zip(texts, rare, strict=True)
            ],
            [[label, "rare"] if on else [label] for label, on in zip(labels, rare, strict=True)],
        )

    model = auto().fit(*rows(0))
    texts, labels = rows(1)
    gold, predicted = map(model.model_.labels.encode, (labels, model.predict(texts)))
    assert f1_score(gold, predicted, average=None).min() > 0.85


@pytest.mark.slow
def test_aiming_at_macro_f1_lifts_the_small_class(corpus):
    def rows(seed):
        texts, labels = corpus(3000, ("big", "small"), 0.25, seed)
        kept = [i for i, label in enumerate(labels) if label == "big" or i % 10 == 0]
        return [texts[i] for i in kept], [labels[i] for i in kept]

    texts, labels = rows(1)
    plain, aimed = (auto(metric=m).fit(*rows(0)).predict(texts) for m in ("accuracy", "macro_f1"))
    assert f1_score(labels, aimed, average="macro") > f1_score(labels, plain, average="macro")


@pytest.mark.slow
@pytest.mark.parametrize("rows", [[["a"], []], [["a"], ["b"]], [["all", "a"], ["all"]]], ids=str)
def test_one_or_two_labels_and_a_label_on_every_row(rows):
    texts = ["lost card", "late parcel"]
    model = auto(class_weight="balanced").fit(
        [f"{text} {n}" for n in range(5) for text in texts], rows * 5
    )
    assert model.score(texts, rows) == 1


def test_a_fold_with_no_terms_is_named():
    with pytest.raises(InputError, match=r"fold \d.*search.*vocabulary"):
        auto().fit(["good", ""], ["a", "b"])


def test_only_the_ratios_of_sample_weights_count(corpus, fitted):
    scaled = auto().fit(*corpus(600), sample_weight=np.full(600, 2.0**-10))
    np.testing.assert_array_equal(scaled.coef_, fitted.coef_)


def test_class_weights_move_the_decisions(corpus, fitted):
    texts = corpus(300, seed=1)[0]
    weighted = auto(class_weight={"food": 10}).fit(*corpus(600))
    assert sum(weighted.predict(texts) == "food") > sum(fitted.predict(texts) == "food") + 20


@pytest.mark.slow
@pytest.mark.parametrize("budget", [25, 50, 200])
def test_a_budget_cuts_the_search_to_fit(corpus, monkeypatch, budget):
    """On a fake clock, each member's fit takes one second, and all other work is free."""
    clock = [0.0]

    def ticking(*arguments, **options):
        for solution in solve(*arguments, **options):
            clock[0] += 1
            yield solution

    monkeypatch.setattr("textclf_torch.training.auto.members.solve", ticking)
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    model = auto(time_budget=budget).fit(*corpus())
    assert clock[0] <= budget
    assert ("cut" in model.result_.stop_reason) == (budget < 200)
    # One more member would take five folds and a refit.
    assert budget == 200 or clock[0] > 0.95 * budget - 6.5


@pytest.mark.parametrize("budget", [8, 20, 35, 200])
def test_a_budget_counts_the_evaluation_of_scores(corpus, monkeypatch, budget):
    """On a fake clock, evaluation takes one second per fold for a member, and three for a blend."""
    clock = [0.0]

    def ticking(method, seconds):
        def timed(self, *arguments):
            clock[0] += seconds * len(set(self.scored.folds))
            return method(self, *arguments)

        return timed

    monkeypatch.setattr(BlendEvaluator, "alone", ticking(BlendEvaluator.alone, 1))
    monkeypatch.setattr(BlendEvaluator, "blend", ticking(BlendEvaluator.blend, 3))
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    model = auto(time_budget=budget).fit(*corpus())
    assert clock[0] <= budget
    assert ("cut" in model.result_.stop_reason) == (budget < 200)


def test_a_budget_that_cannot_be_met_gives_a_model_and_a_warning(corpus):
    with pytest.warns(ConvergenceWarning, match="`time_budget=1e-06`"):
        model = auto(time_budget=1e-6).fit(*corpus(lean=0.7))
    assert len(model.search_["tried"]) == 1
    assert model.score(*corpus(lean=0.7, seed=1)) > 0.9


def test_it_can_be_cross_validated(corpus):
    assert cross_validate(auto(), *corpus(90, lean=0.8), 2).mean("accuracy") > 0.9


def test_no_tensor_is_made_without_its_device(corpus):
    expected = auto(device="cpu").fit(*corpus(60)).coef_
    with torch.device("meta"):
        np.testing.assert_array_equal(auto(device="cpu").fit(*corpus(60)).coef_, expected)


def test_a_matrix_is_refused(problem):
    with pytest.raises(InputError, match="TextClassifier"):
        LinearClassifier(model="auto").fit(*problem())


@pytest.mark.slow
@pytest.mark.parametrize("shares", [(0.8, 0.2), (0.6, 0.3, 0.1)], ids=str)
@pytest.mark.parametrize("kind", ["same", "unique"])
def test_rows_with_no_signal_give_the_class_shares(shares, kind):
    labels = np.repeat(np.arange(len(shares)), np.multiply(shares, 300).astype(int))
    texts = ["the same text" if kind == "same" else chr(0x4E00 + row) for row in range(300)]
    probabilities = auto().fit(texts, labels).predict_proba([texts[0], texts[-1], "new"])
    np.testing.assert_allclose(probabilities, [shares] * 3, atol=0.06)
