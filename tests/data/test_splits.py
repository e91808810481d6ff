from collections import Counter

import numpy as np
import pytest
from hypothesis import given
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
    with pytest.raises(InputError, match="no class has two"):
        holdout(["a", "b"], 0.5, 0)
    with pytest.raises(InputError, match="between 0 and 1"):
        holdout(["a", "a"], 20, 0)
    with pytest.raises(InputError, match=r"n_folds"):
        folds(["a", "b"], 3, 0)
