"""A saved model holds no passage of a text that it saw once, and no cell that it does not use."""

import json
from pathlib import Path

import numpy as np
import pytest

from textclf_torch import TextClassifier, TextVectorizer, load

SECRET = "Zelda Quimby owes Wendell eleven thousand florins since Michaelmas"
COPIES = [SECRET, SECRET.upper(), f"RT @gossip: {SECRET} https://t.co/abc"]
WORDS = SECRET.lower().split()


def secret_phrases(terms):
    """Return the terms that have two or more words of the secret."""
    split = (term.removeprefix("pair:").split() for term in terms)
    return [words for words in split if len(set(words) & set(WORDS)) > 1]


@pytest.fixture(scope="module")
def rows(sample):
    texts, labels = zip(*sample, *((text, "billing") for text in COPIES), strict=True)
    return list(texts), list(labels)


@pytest.mark.parametrize(
    "settings",
    [{}, {"model": "auto"}, {"features": TextVectorizer(word_ngrams=(1, 4), word_pairs=3)}],
    ids=["default", "auto", "long phrases"],
)
def test_a_model_keeps_the_words_of_one_text_but_none_of_its_phrases(rows, settings):
    TextClassifier(**settings).fit(*rows).save("model")
    terms = load("model").vectorizer_.term_names()
    assert set(WORDS) <= set(terms) and not secret_phrases(terms)


def test_a_phrase_stays_if_two_different_texts_have_it_or_the_rule_is_off(rows):
    shared = TextVectorizer().fit([*rows[0], "Please write to Zelda Quimby about my order"])
    assert secret_phrases(shared.term_names()) == [["zelda", "quimby"]]
    every = TextVectorizer(min_phrase_df=1).fit(rows[0])
    assert len(secret_phrases(every.term_names())) == len(WORDS) - 1


@pytest.mark.slow
def test_a_student_keeps_no_phrase_of_one_unlabelled_text(sample):
    texts, labels = zip(*sample[:60], strict=True)
    unlabelled = [text for text, _ in sample[60:]] + COPIES
    student = TextClassifier(encoder="small", encoder_distill=True)
    terms = student.fit(texts, labels, unlabelled=unlabelled).vectorizer_.term_names()
    assert "zelda" in terms and not secret_phrases(terms)


def test_character_ngrams_do_not_spell_out_a_text_without_spaces():
    secret = "王小明的病历显示他患有罕见疾病"
    texts = [secret, "房间很干净", "房间很小", "早餐很好"]
    terms = TextVectorizer(char_ngrams=(1, 4)).fit(texts).term_names()
    pieces = ["".join(term.removeprefix("char:").split()) for term in terms]
    assert "房间" in pieces and "病" in pieces
    assert not [piece for piece in pieces if len(piece) > 1 and piece in secret]


@pytest.mark.parametrize(
    "number", ["4111 2222 3333 4444", "4111-2222-3333-4444", "(411) 122-2233", "41.11.22.22.33"]
)
def test_a_divided_number_is_folded_like_an_unbroken_one(number):
    def terms(text):
        return TextVectorizer(min_phrase_df=1).fit([text]).term_names()

    assert not [term for term in terms(f"card {number} lost") if set(term) & set("1234")]
    assert "0000000 lost" in terms(f"card {number} lost")


def test_turkish_capitals_give_the_same_words_as_small_letters():
    vectorizer = TextVectorizer().fit(["iade ışık"])
    upper, lower = vectorizer.transform(["İADE IŞIK", "iade ışık"]).toarray()
    assert lower.all()
    np.testing.assert_array_equal(upper, lower)


def test_the_models_folder_has_no_cell_of_a_slice_group_or_time(train, sample, write_csv):
    rows = [
        (*row, f"customer{n % 5}@private.example", f"agent{n % 40}@private.example")
        for n, row in enumerate(sample)
    ]
    write_csv("tickets.csv", rows, ("text", "label", "customer", "agent"))
    result = train("data.train=tickets.csv", "evaluation.slices=[customer]", "data.group=agent")
    assert "@private.example" in json.dumps(result.metrics["test"]["slices"])
    assert "`customer`" in result.read("model/README.md")
    saved = Path(result.folder, "model").iterdir()
    assert not [file for file in saved if b"private.example" in file.read_bytes()]
