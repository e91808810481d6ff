import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer

from textclf_torch.errors import DataWarning, InputError
from textclf_torch.evaluation import Accumulator, encode, evaluate

pytestmark = pytest.mark.filterwarnings("error::textclf_torch.errors.DataWarning")

CLASSES = {
    "integers": np.arange(12),
    "negative": np.arange(-11, 3),
    "floats": np.arange(-2, 12) * 1.5,
    "float32": np.arange(12, dtype=np.float32) * np.float32(1.1),
    "booleans": np.array([False, True]),
    "text": np.array(["B", "a", "é", "好"]),
    "digits as text": np.unique(np.arange(12).astype(str)),
}
CONTAINERS = {
    "list": np.ndarray.tolist,
    "NumPy scalars": list,
    "array": np.array,
    "column": lambda labels: labels[:, None],
    "shuffled Series": lambda labels: pd.Series(labels, index=np.arange(len(labels))[::-1]),
    "categorical": lambda labels: pd.Categorical(labels, np.unique(labels)[::-1]),
    "DataFrame": lambda labels: pd.DataFrame({"label": labels}),
}


def roc_auc(*arguments):
    return evaluate(*arguments, resamples=0).probabilities.roc_auc


@pytest.mark.slow
@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("kind", CLASSES)
def test_columns_follow_the_order_of_classes(predictions, kind, container):
    classes, hold = CLASSES[kind], CONTAINERS[container]
    gold, predicted, _, scores = predictions(400, len(classes))
    encoded = encode(hold(classes[gold]), hold(classes[predicted]))
    assert encoded.names == [str(label) for label in classes.tolist()]
    stated = scores[:, 1] if len(classes) == 2 else scores
    expected = metrics.roc_auc_score(gold, stated, multi_class="ovr")
    assert roc_auc(*encoded, scores) == pytest.approx(expected)


def as_lists(matrix):
    return [np.flatnonzero(row).tolist() for row in matrix]


@pytest.mark.parametrize(
    "hold",
    [np.array, np.ndarray.tolist, pd.DataFrame, sparse.csr_array, as_lists],
    ids=lambda hold: hold.__name__,
)
def test_multilabel_columns_follow_the_order_of_classes(predictions, hold):
    gold, predicted, _, scores = predictions(400, 12, multilabel=True)
    assert (MultiLabelBinarizer().fit_transform(as_lists(gold)) == gold).all()
    for other in hold, np.array:
        encoded = encode(hold(gold.astype(int)), other(predicted.astype(int)))
        assert encoded.names == [str(label) for label in range(12)]
        assert (encoded.gold == gold).all() and (encoded.predicted == predicted).all()
        assert roc_auc(*encoded, scores) == pytest.approx(metrics.roc_auc_score(gold, scores))


@pytest.mark.parametrize("gold", [[10.0, 2.0, 1.0], ["10", "2", "1"], [10, 2, True]])
def test_a_number_is_one_label_however_it_is_typed(gold):
    for names in None, [1, 2, 10], ["1", "2", "10"]:
        encoded = encode(gold, [10, 10, 1], names)
        assert (encoded.gold.tolist(), encoded.predicted.tolist()) == ([2, 1, 0], [2, 2, 0])


def test_an_array_of_names_is_a_list_of_labels_a_row():
    encoded = encode(np.array([["b", "a"], ["c", "a"]]), [["a"], []])
    assert encoded.gold.tolist() == [[1, 1, 0], [1, 0, 1]]


SCORES = np.array([[0.8, 0.1, 0.1], [0.1, 0.1, 0.8], [0.2, 0.1, 0.7]])


@pytest.mark.parametrize(("gold", "predicted"), [("acc", "acc"), ("0bc", "acc")])
def test_a_class_missing_or_unseen_needs_the_names(gold, predicted):
    with pytest.raises(InputError, match=r"names=model\.classes_"):
        roc_auc(*encode(list(gold), list(predicted)), SCORES)
    result = evaluate(*encode(list(gold), list(predicted), list("abc")), SCORES, resamples=0)
    assert result.per_class[2].roc_auc == (1 if gold == "acc" else 0.5)


def test_an_unseen_class_in_place_of_a_missing_one_is_not_read_silently():
    gold, predicted, names = encode(["a", "c", "d"], ["a", "c", "c"])
    accumulator = Accumulator(names, resamples=0)
    accumulator.update(gold, predicted, SCORES)
    with pytest.warns(DataWarning, match=r"names=model\.classes_"):
        assert any('"d"' in note for note in accumulator.result().notes)


def test_integer_classes_read_back_as_text_are_not_read_silently(predictions):
    gold, predicted, _, scores = predictions(400, 12)
    with pytest.warns(DataWarning, match=r"names=model\.classes_"):
        roc_auc(*encode(gold.astype(str), predicted.astype(str)), scores)


def test_a_moved_threshold_raises_no_doubt(predictions):
    gold, _, _, scores = predictions(400, 2)
    area = roc_auc(*encode(gold, (scores[:, 1] > 0.1).astype(int)), scores)
    assert area == pytest.approx(metrics.roc_auc_score(gold, scores[:, 1]))


def test_a_data_frames_columns_are_read_by_name(predictions):
    gold, predicted, names, scores = predictions(100, 3, multilabel=True)
    truth, guess, stated = (
        pd.DataFrame(column, columns=names) for column in (gold, predicted, scores)
    )
    assert (encode(truth, guess[names[::-1]]).predicted == predicted).all()
    encoded = encode(truth[names[::-1]], guess, names)
    assert roc_auc(*encoded, stated[names[::-1]]) == roc_auc(gold, predicted, names, scores)
    with pytest.raises(InputError, match="columns"):
        roc_auc(*encoded, stated.rename(columns={"label0": "other"}))
