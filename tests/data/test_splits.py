from collections import Counter
from datetime import date, datetime

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.preprocessing import MultiLabelBinarizer

from textclf_torch.data import holdout
from textclf_torch.data.splits import folds
from textclf_torch.errors import InputError

classes = st.lists(st.sampled_from("aaaabbcdefg"), min_size=8, max_size=60)
label_lists = st.lists(
    st.lists(st.sampled_from("abcde"), max_size=3, unique=True), min_size=8, max_size=40
).filter(any)

ROWS = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 9), st.integers(0, 20)), min_size=6)


@given(classes, st.floats(0.01, 0.99), st.integers(0, 99))
def test_holdout_is_stratified_and_trains_on_every_class(labels, fraction, seed):
    train, held = holdout(labels, fraction, seed)
    assert sorted([*train, *held]) == list(range(len(labels)))
    assert len(held) and {labels[i] for i in train} == set(labels)
    counts = Counter(labels[i] for i in held)
    assert all(abs(counts[c] - fraction * n) <= 1 for c, n in Counter(labels).items())


def test_holdout_size_is_right_with_many_small_classes():
    assert len(holdout(np.repeat(np.arange(100), 2), 0.2, 0).held) == 40


def test_split_follows_the_seed_and_not_the_coding_of_labels():
    codes = np.random.default_rng(0).integers(0, 12, 200)
    held = holdout(codes, 0.2, 1).held.tolist()
    assert held == holdout(list(map(str, codes)), 0.2, 1).held.tolist()
    assert held != holdout(codes, 0.2, 2).held.tolist()


@given(label_lists)
def test_lists_and_matrices_split_alike_and_every_label_is_trained(labels):
    matrix = MultiLabelBinarizer().fit_transform(labels)
    train = holdout(labels, 0.3, 0).train
    for form in (matrix, matrix.astype(np.float32), sparse.csr_matrix(matrix)):
        assert holdout(form, 0.3, 0).train.tolist() == train.tolist()
    assert matrix[train][:, matrix.sum(0) == 1].any(0).all()


@given(classes | label_lists, st.integers(2, 8), st.booleans())
def test_folds_hold_each_row_out_once(labels, n_folds, stratified):
    splits, rows = folds(labels, n_folds, 0, stratified), list(range(len(labels)))
    assert sorted(np.concatenate([held for _, held in splits])) == rows
    assert all(sorted([*train, *held]) == rows for train, held in splits)
    assert np.ptp([len(held) for _, held in splits]) <= 1


@given(classes, st.integers(2, 8))
def test_folds_share_each_class_evenly(labels, n_folds):
    counts = [Counter(labels[i] for i in held) for _, held in folds(labels, n_folds, 3)]
    assert all(np.ptp([count[label] for count in counts]) <= 1 for label in labels)


def test_impossible_splits_are_refused():
    with pytest.raises(InputError, match=r"held out.*class"):
        holdout(["a", "b"], 0.5, 0)
    with pytest.raises(InputError, match=r"0 and 1.*20"):
        holdout(["a", "a"], 20, 0)
    with pytest.raises(InputError, match=r"n_folds"):
        folds(["a", "b"], 3, 0)


@given(ROWS, st.booleans(), st.booleans(), st.booleans())
def test_splits_keep_groups_whole_and_never_train_on_later_rows(rows, grouped, timed, folded):
    labels, groups, times = np.array(rows).T
    given = {"groups": groups if grouped else None, "times": times if timed else None}
    try:
        splits = folds(labels, 3, 0, **given) if folded else [holdout(labels, 0.3, 0, **given)]
    except InputError:
        assume(False)
    for train, held in splits:
        assert len(train) and len(held) and not set(train) & set(held)
        assert not grouped or not set(groups[train]) & set(groups[held])
        assert not timed or times[train].max() < times[held].min()
        assert timed or len(train) + len(held) == len(rows)
    held = np.concatenate([split.held for split in splits])
    assert len(set(held)) == len(held) and (timed or not folded or len(held) == len(rows))


def test_whole_groups_keep_the_share_and_the_classes():
    groups = np.arange(300).repeat(np.random.default_rng(0).integers(1, 12, 300))
    labels = np.minimum(groups % 10, 2)
    sizes = np.bincount(labels)
    for split in holdout(labels, 0.2, 0, groups=groups), *folds(labels, 5, 0, groups=groups):
        np.testing.assert_allclose(np.bincount(labels[split.held]) / sizes, 0.2, atol=0.05)
    assert set(holdout(labels, 0.2, 1, groups=groups).held) != set(split.held)


def test_rows_with_no_group_stand_alone():
    assert len(holdout([0, 1] * 5, 0.4, 0, groups=[None, "", np.nan, " ", None] * 2).held) == 4


@pytest.mark.parametrize(
    "times",
    [
        ["9", "10", "2", "1.5"],
        ["2024-9-30", "2024/10/01", "2024-02", "2023-12-31 23:59"],
        ["2024-01-01T13:00+02:00", "2024-01-01T12:00Z", date(2024, 1, 1), datetime(2020, 1, 1)],
        np.array(["2024-01-02", "2024-01-03", "2024-01-01", "2023-01-01"], "datetime64[ns]"),
    ],
)
def test_times_are_ordered_as_times_and_not_as_text(times):
    assert holdout([0, 1, 0, 1], 0.25, 0, times=times).held.tolist() == [1]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"times": ["2024-01-01", "03/04/2024"] * 2}, '"03/04/2024"'),
        ({"times": [1, 2, "", 4]}, '""'),
        ({"times": [5] * 4}, "4 rows.*time"),
        ({"groups": "abab"}, "4 rows"),
        ({"groups": list("abab")}, "2 groups"),
    ],
)
def test_what_cannot_be_split_is_refused(given, words):
    with pytest.raises(InputError, match=words):
        holdout([0, 1, 0, 1], 0.5, 0, **given)
