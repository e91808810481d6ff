"""No term of a newly trained model contains a long number from its training texts."""

import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from textclf_torch import TextClassifier, TextVectorizer, load
from textclf_torch.features.ngrams.tokenizer import Tokenizer
from textclf_torch.settings.ngrams import NgramSettings

TEXTS = [
    "Call 07700900123 now",
    "txt WIN to 87121 or call09061701461",
    "اتصل ٠٧٧٠٠٩٠٠١٢٣",
    "see you at 5",
]
LABELS = ["spam", "spam", "spam", "ham"]


@given(
    st.lists(
        st.lists(
            st.sampled_from(["1234", "987", "5", "a", " ", "-", "(", "\u2013", "é", "٣٤٥", "\xad"])
        ).map("".join)
    )
)
def test_the_kernel_folds_as_a_regular_expression_does(texts):
    expected = [
        re.sub(r"\d([ (\u2013-]{0,3}\d){6,}", "0000000", text.replace("\xad", "")) for text in texts
    ]
    tokenizer = Tokenizer(NgramSettings(), [])
    assert tokenizer.encode(texts).strings.decode() == expected == tokenizer.normalise(texts)
    for text, folded in zip(texts, expected, strict=True):
        assert len(tokenizer.origins(text)[0]) == len(folded.encode())


@pytest.mark.parametrize(
    "options",
    [{}, {"char_ngrams": (2, 9), "word_pairs": 2, "first_words": 2}, {"token_pattern": r"\S+"}],
    ids=str,
)
def test_no_term_holds_a_long_number(options):
    terms = " ".join(TextVectorizer(**options).fit(TEXTS).term_names())
    assert set(re.findall(r"\d{6,}", terms)) <= {"0" * 6, "0" * 7} and "87121" in terms
    assert "077" not in terms and "٠٧٧" not in terms


@pytest.mark.parametrize("options", [{"tokenizer": "sklearn"}, {"fold_numbers": False}], ids=str)
def test_folding_can_be_turned_off(options):
    assert "07700900123" in TextVectorizer(**options).fit(TEXTS).term_names()


def test_any_long_number_counts_alike_and_is_explained_whole():
    model = TextClassifier().fit(TEXTS, LABELS)
    first, second = model.predict_proba(["ring 5551234", "ring 123456789012"])
    np.testing.assert_array_equal(first, second)
    assert first[1] > model.predict_proba(["ring 555123"])[0, 1]
    spans = model.vectorizer_.term_spans("é 123456789012 now")
    assert {(start, end) for _, start, end in spans} == {(2, 14), (15, 18)}


def test_an_export_holds_no_long_number_and_says_what_it_holds(run):
    TextClassifier(features=TextVectorizer(char_ngrams=(2, 5))).fit(TEXTS, LABELS).save("model")
    said = run("export", "model=model", "output=exported").out
    assert "training text" in said and "features.min_df" in said
    assert "min_df" in Path("exported/README.md").read_text("utf-8")
    assert not any(b"07700900123" in file.read_bytes() for file in Path().rglob("*.*"))


def test_a_released_model_keeps_its_numbers_apart():
    for folder in Path(__file__).parents[1].glob("release/saved/format_[12]/models/*"):
        model = load(folder)
        if isinstance(model, TextClassifier):
            assert not model.vectorizer_.fold_numbers
            assert model.features is None or not model.features.fold_numbers
