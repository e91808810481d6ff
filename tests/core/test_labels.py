import pytest

from textclf_torch._core.labels import LabelSet, label_key
from textclf_torch.errors import InputError

ENGLAND, SCOTLAND = (
    "\U0001f3f4" + "".join(chr(0xE0000 + ord(letter)) for letter in code) + "\U000e007f"
    for code in ("gbeng", "gbsct")
)


@pytest.mark.parametrize(
    "spellings",
    [
        [
            "late fee",
            "Late Fee",
            " late\xa0 fee",
            "late fee.",
            "late fee .",
            "\u202alate fee\u200f",
        ],
        ["spam", "ｓｐａｍ", "sp\xadam", "spam。", "\ufeffspam\u200b"],
        ["-1", "-1.0", "-1.00", "-1."],
        ["iade", "İade", "İADE"],
        ["straße", "STRASSE"],
        ["\u2764", "\u2764\ufe0f"],
    ],
)
def test_spellings_of_one_label_share_a_key(spellings):
    assert len(set(map(label_key, spellings))) == 1


def test_different_labels_have_different_keys():
    labels = ["", ".", "..", "...", "1", "10", "01", "1.1", "1.10", "E11", "E11.0", "c", "c#"]
    labels += ["a b", "ab", "resume", "résumé", "kır", "kir", ENGLAND, SCOTLAND]
    assert len(set(map(label_key, labels))) == len(labels)


def test_a_setting_names_a_label_in_any_spelling_that_fits_only_one():
    labels = LabelSet.from_classes(["1", "Billing", "billing", "login"], "single")
    named = [1, "1.0", "Billing", "billing", "LOGIN."]
    assert [labels.index(label, "`positive`") for label in named] == [0, 0, 1, 2, 3]
    with pytest.raises(InputError, match=r"BILLING.*Billing, billing"):
        labels.index("BILLING", "`positive`")
