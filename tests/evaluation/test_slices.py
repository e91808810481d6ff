import numpy as np
import pytest
from scipy.stats import fisher_exact
from sklearn.metrics import accuracy_score, f1_score, precision_score, recall_score
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.proportion import proportion_confint

from scripts.slice_statistics import KINDS, flagged
from textclf_torch.errors import InputError
from textclf_torch.evaluation import evaluate
from textclf_torch.evaluation.slices import with_slices


def sizes(cells, **options):
    y = np.arange(len(cells)) % 2
    result = evaluate(y, y, ["a", "b"], slices={"x": cells}, resamples=20, **options)
    return {part.value: part.rows for part in result.slices}, result.notes


@pytest.mark.parametrize("multilabel", [False, True])
def test_scores_match_sklearn(predictions, multilabel):
    gold, predicted, names, _ = predictions(400, 4, multilabel)
    column = np.arange(400) % 3
    result = evaluate(gold, predicted, names, slices={"x": column}, resamples=200)
    assert len(result.slices) == 3
    for part in result.slices:
        rows = column == int(part.value)
        assert part.accuracy == pytest.approx(accuracy_score(gold[rows], predicted[rows]))
        for mean in "macro", "micro":
            expected = f1_score(gold[rows], predicted[rows], average=mean)
            low, high = part.intervals[f"{mean}_f1"]
            assert low < getattr(part, f"{mean}_f1") == pytest.approx(expected) and expected < high
        assert part.others == pytest.approx(
            f1_score(gold[~rows], predicted[~rows], average="micro")
        )


@pytest.mark.slow
def test_tests_and_intervals_match_scipy_and_statsmodels(predictions):
    gold, predicted, names, _ = predictions(600, 2)
    column = np.arange(600) % 4
    predicted[(column == 2) & (np.arange(600) < 400)] = 0
    result = evaluate(gold, predicted, names, slices={"x": column}, positive="label1", resamples=0)
    right, raw = gold == predicted, []
    for part in result.slices:
        rows = column == int(part.value)
        table = [[right[side].sum(), (~right[side]).sum()] for side in (rows, ~rows)]
        raw.append(fisher_exact(table, alternative="less").pvalue)
        ends = proportion_confint(table[0][0], rows.sum(), method="wilson")
        assert part.intervals["accuracy"] == pytest.approx(ends)
        assert part.precision == pytest.approx(precision_score(gold[rows], predicted[rows]))
        assert part.recall == pytest.approx(recall_score(gold[rows], predicted[rows]))
    rejected, corrected, *_ = multipletests(raw, method="holm")
    assert [part.p_value for part in result.slices] == pytest.approx(corrected)
    assert (
        [part.worse for part in result.slices] == rejected.tolist() == [False, False, True, False]
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_false_flags_are_rare_and_a_weak_slice_is_found(kind):
    # Without the correction, about half of these test sets would have a flag.
    assert sum(bool(flagged(seed, kind)) for seed in range(40)) <= 4
    assert sum(("region", "1") in flagged(seed, kind, 0.3) for seed in range(5)) >= 4


def test_spellings_are_one_value_and_blanks_another():
    cells = ["Web", " web", "WEB", "Web", 3, "3.0", 3, None, float("nan"), " "]
    assert sizes(cells)[0] == {"Web": 4, "3": 3, "(blank)": 3}


def test_many_numbers_are_cut_at_their_quartiles():
    assert sizes([*range(1, 101), "", "n/a"])[0] == {
        **{"up to 25": 25, "over 25, up to 50": 25, "over 50, up to 75": 25, "over 75": 25},
        **{"(blank)": 1, "n/a": 1},
    }


def test_a_column_of_ids_keeps_only_its_frequent_values():
    counts, notes = sizes([f"id{n}" for n in range(500)] + ["regular"] * 10)
    assert counts == {"regular": 10, "(other)": 500} and '"x"' in notes[-1] and "100" in notes[-1]


@pytest.mark.parametrize("n_groups", [1, 2])
def test_one_group_is_too_few_to_flag(n_groups):
    gold, groups = np.arange(400) % 2, np.arange(400) // 40
    weak = groups < n_groups
    predicted = np.where(weak & (np.arange(400) % 3 > 0), 1 - gold, gold)
    options = {"slices": {"x": weak}, "resamples": 50}
    assert evaluate(gold, predicted, ["a", "b"], **options).weak_slices
    result = evaluate(gold, predicted, ["a", "b"], groups=groups, **options)
    # The chance that two given groups are the worst of ten is 1 in 45.
    assert len(result.weak_slices) == n_groups - 1
    assert ("one group" in result.notes[-1]) == (n_groups == 1)


def test_an_abstention_is_wrong_in_its_slice(predictions):
    result = evaluate(*predictions(200, 3), min_confidence=0.6, slices={"x": [0] * 200})
    assert result.slices[0].accuracy == result.scores["accuracy"] < 0.6
    assert (result.slices[0].others, result.slices[0].p_value) == (None, 1)


def test_batches_do_not_change_the_slices_of_a_sampled_column(predictions, monkeypatch):
    monkeypatch.setattr("textclf_torch.evaluation.slices._SAMPLE_ROWS", 50)
    gold, predicted, names, _ = predictions(400, 3, multilabel=True)
    cells = list(map(str, range(400)))
    whole = evaluate(gold, predicted, names, slices={"x": cells}, resamples=50)
    parts = [slice(start, start + 30) for start in range(0, 400, 30)]
    batches = [(gold[part], predicted[part], {"x": cells[part]}) for part in parts]
    assert with_slices(whole, lambda: batches).slices == whole.slices
    assert all(50 < part.rows < 150 for part in whole.slices)


@pytest.mark.parametrize("slices", [["a", "b"], {"x": ["a"]}])
def test_slices_must_be_whole_columns(slices):
    with pytest.raises(InputError, match="`slices` must"):
        evaluate([0, 1], [0, 1], ["a", "b"], slices=slices)
