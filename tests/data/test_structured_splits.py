from datetime import date, datetime

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from textclf_torch.data import holdout
from textclf_torch.data.splits import folds
from textclf_torch.errors import InputError

ROWS = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 9), st.integers(0, 20)), min_size=6)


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
        ({"times": ["2024-01-01", "03/04/2024"] * 2}, '"03/04/2024" cannot be read'),
        ({"times": [1, 2, "", 4]}, '"" cannot be read'),
        ({"times": [5] * 4}, "the same time"),
        ({"groups": "abab"}, "a value for each of the 4 rows"),
        ({"groups": list("abab")}, "all the rows of some label"),
    ],
)
def test_what_cannot_be_split_is_refused(given, words):
    with pytest.raises(InputError, match=words):
        holdout([0, 1, 0, 1], 0.5, 0, **given)
