import pytest

from textclf_torch._core import limits
from textclf_torch._core.copies import is_copied, text_hash
from textclf_torch.data import Corpus
from textclf_torch.data.checks import check_training_labels
from textclf_torch.data.copies import copy_keys
from textclf_torch.errors import DataWarning, InputError


def check(labels):
    check_training_labels(Corpus(["text"] * len(labels), labels))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", "a"], 'one class.*"a"'),
        ([["a"], ["a"]], "one class"),
        ([[], []], "`label=`"),
        ([*map(str, range(40)), "0", "1"], "unique.*40.*42"),
        ([*map(str, range(51))] * 3, "51 labels.*50"),
    ],
)
def test_unlearnable_labels_are_refused(labels, message, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LABELS", 50)
    with pytest.raises(InputError, match=message):
        check(labels)


@pytest.mark.parametrize("separator", ";、，")
def test_joined_labels_suggest_the_separator(separator):
    check(["spam", "spam", "ham", "1", "10", "Health, beauty"])
    with pytest.warns(DataWarning, match=f'label_separator="{separator}"'):
        check(["a", "b", f"a{separator} b"])


def test_a_blank_text_is_never_a_copy():
    train, test = copy_keys(["a", "b", ""]), copy_keys(["a", "a ", "c", ""])
    assert is_copied(test, train).tolist() == [True, True, False, False]


def test_text_hash_is_64_bit_blake2b():
    # printf abc | b2sum -l 64
    assert text_hash("abc") == text_hash(" abc\n") == "d8bb14d833d59559"
    assert text_hash("\ud83d") != text_hash("\ud83e")
