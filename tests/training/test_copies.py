"""No split judges a model on a copy of a row that it was trained on."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from textclf_torch import LinearClassifier, TextClassifier, TextVectorizer, runs
from textclf_torch._core.copies import normalize_text, text_hash
from textclf_torch._core.device import ALONE
from textclf_torch.data import ReadOptions, holdout
from textclf_torch.data.copies import copy_keys
from textclf_torch.data.splits import folds
from textclf_torch.errors import InputError
from textclf_torch.runs.training.stream import Stream
from textclf_torch.settings.data import DataSettings

SPELLINGS = str, str.upper, lambda text: "\u00a0" + text.replace(" ", "  ").replace("t", "\uff54")


@pytest.fixture
def tripled(noisy, write_csv):
    """A file in which each of 300 texts comes in three spellings."""
    rows = [
        (spell(text), label) for text, label in zip(*noisy(300), strict=True) for spell in SPELLINGS
    ]
    return write_csv("tripled.csv", rows), rows


def test_copies_are_equal_but_for_case_spacing_and_unicode():
    same = ["Don't pay the café", " DON\u2019T  pay\nthe cafe\u0301", "don't pay the caf\xadé"]
    keys = copy_keys([*same, "dont pay the café", "", " "])
    assert len(set(keys[:3])) == 1 and keys[3] != keys[0] and not keys[4:].any()


@pytest.mark.slow
@given(st.lists(st.tuples(*[st.integers(0, top) for top in (11, 1, 5)]), min_size=20, max_size=60))
@pytest.mark.parametrize("by", [None, "groups", "times"])
def test_no_split_has_a_text_on_both_sides_or_holds_one_out_twice(by, rows):
    numbers, labels, others = map(np.array, zip(*rows, strict=True))
    texts, options = [f"text {n}" for n in numbers], {by: others} if by else {}
    try:
        splits = [holdout(labels, 0.3, 0, copies=texts, **options)]
        splits += folds(labels, 3, 0, copies=texts, **options)
    except InputError:
        return
    for train, held in splits if len(set(texts)) > 1 else ():
        assert not set(numbers[train]) & set(numbers[held]) and len(set(numbers[held])) == len(held)
        assert by or set(numbers[train]) | set(numbers[held]) == set(numbers)
        assert by != "groups" or not set(others[train]) & set(others[held])


def test_rows_with_no_copies_are_split_as_before(noisy):
    texts, labels = noisy(100)
    np.testing.assert_equal(holdout(labels, 0.2, 3, copies=texts), holdout(labels, 0.2, 3))
    np.testing.assert_equal(folds(labels, 3, 3, copies=texts), folds(labels, 3, 3))


@pytest.mark.slow
def test_every_held_out_score_foretells_fresh_rows(train, tripled, noisy):
    settings = f"data.train={tripled[0]}", "model=auto", "cv.folds=3", "data.validation_size=0.2"
    kept, leaking = train(*settings), train(*settings[:1], "data.group_duplicates=false")
    scores = [kept.metrics[part]["accuracy"] for part in ("test", "validation", "cv")]
    scores.append(kept.metrics["search"]["cv"]["accuracy"])
    fresh = runs.evaluate(kept.folder, _file(noisy(1000, seed=1)), resamples=0).metrics["test"]
    assert scores == pytest.approx([fresh["accuracy"]] * 4, abs=0.12)
    assert leaking.metrics["test"]["accuracy"] > 0.95 > fresh["accuracy"] + 0.15
    data = kept.metrics["data"]
    assert (data["test_rows"], data["test_rows_in_train"], data["rows_left_out"]) == (60, 0, 216)
    assert data["train_rows"] + data["validation_rows"] + data["test_rows"] + 216 == 900


def _file(rows):
    with open("fresh.tsv", "w") as file:
        file.writelines(
            f"{text}\t{label}\n" for text, label in [("text", "label"), *zip(*rows, strict=True)]
        )
    return "fresh.tsv"


@pytest.mark.parametrize("form", ["texts", "counts", "matrix", "validation"])
def test_a_recall_target_holds_with_one_class_tripled(noisy, form):
    texts, labels = noisy(900, shares=(0.25, 0.75))
    rows = [
        row for row, label in enumerate(labels) for _ in range(3 if label == "offensive" else 1)
    ]
    texts, labels = [texts[row] for row in rows], [labels[row] for row in rows]
    (new, gold), options = noisy(2000, seed=1), {}
    model = TextClassifier(positive="offensive", target_recall=0.9)
    if form == "counts":
        texts = model.count(texts)
    elif form == "matrix":
        model, vectorizer = (
            LinearClassifier(positive="offensive", target_recall=0.9),
            TextVectorizer(),
        )
        texts, new = vectorizer.fit_transform(texts), vectorizer.transform(new)
    elif form == "validation":
        more = noisy(200, seed=2)
        options = {"validation": (texts + more[0], labels + more[1])}
    given = model.fit(texts, labels, **options).predict(new)[np.array(gold) == "offensive"]
    assert 0.88 < np.mean(given == "offensive") < 0.99


def test_the_audit_scores_each_text_once_and_never_from_memory(tripled):
    result = runs.audit(tripled[0], n_folds=3).findings
    assert (
        result["score"]["value"] < 0.8 and result["score"]["high"] - result["score"]["low"] > 0.09
    )
    assert result["leaks"]["rows"] == 0 and result["duplicates"]["exact_groups"] == 300


@pytest.mark.parametrize("streaming", [True, False])
def test_a_stream_keeps_copies_together(tripled, streaming):
    data = DataSettings(train=tripled[0], validation_size=0.2, streaming=streaming)
    stream = Stream(data, ReadOptions(), ALONE)
    trained = [normalize_text(text) for batch in stream.training_batches() for text in batch.texts]
    validation = list(map(normalize_text, stream.validation.texts))
    tested = [normalize_text(text) for batch in stream.test_batches(False) for text in batch.texts]
    assert len(trained) == 3 * len(set(trained)) and 40 < len(tested) < 80 and len(validation) > 30
    assert sorted([*set(trained), *validation, *tested]) == sorted(
        {normalize_text(t) for t, _ in tripled[1]}
    )


@pytest.mark.parametrize("streaming", ["false", "true"])
def test_a_validation_file_loses_its_copies(train, tripled, noisy, write_csv, streaming):
    write_csv("held.csv", [*tripled[1][:50], *zip(*noisy(40, seed=1), strict=True)])
    settings = f"data.train={tripled[0]}", "data.test_size=0", f"data.streaming={streaming}"
    assert train(*settings, "data.validation=held.csv").metrics["data"]["validation_rows"] == 40
    refusal = train(*settings, f"data.validation={tripled[0]}", status=1).err
    assert "validation" in refusal and "data.group_duplicates=false" in refusal


def test_a_test_file_is_scored_as_given_and_without_its_copies(train, tripled, noisy, write_csv):
    fresh = list(zip(*noisy(100, seed=1), strict=True))
    write_csv("test.csv", [(text.title(), label) for text, label in tripled[1][:100]] + fresh)
    result = train(f"data.train={tripled[0]}", "data.test=test.csv")
    rows, without = result.table("predictions.csv"), result.metrics["test_without_copies"]
    assert result.metrics["test"]["rows"] == 200 and rows[100]["text_hash"] == text_hash(
        fresh[0][0]
    )
    assert without["accuracy"] == np.mean([row["label"] == row["predicted"] for row in rows[100:]])
    assert f"{without['accuracy']:.3f}" in result.out and without["rows"] == 100


def test_with_other_columns_a_copy_is_a_whole_equal_row(train, write_csv):
    rows = [("n/a" if n % 2 else "", n, "high" if n >= 100 else "low") for n in range(200)]
    write_csv("table.csv", rows + rows[1::2], ("text", "size", "label"))
    metrics = train("data.train=table.csv", "data.numeric=size").metrics
    assert metrics["data"]["test_rows"] == 40 and metrics["test"]["accuracy"] > 0.9
    assert metrics["data"]["test_rows_in_train"] == 0 < metrics["data"]["rows_left_out"]


def letters(random, n_words):
    return " ".join("".join(random.choice(list("abcdefghijkl"), 4)) for _ in range(n_words))


@pytest.fixture(scope="module")
def retweeted(write_csv, tmp_path_factory):
    """1,000 texts with random labels, each written three times with another detail."""
    random, rows = np.random.default_rng(0), []
    for n in range(1000):
        text, label = letters(random, 12), random.choice(["a", "b"])
        forms = f"{text} https://t.co/x{n}", f"{text} #{n + 5000}", f"RT @user{n}: {text}"
        rows += [(form, label) for form in forms]
    return write_csv(tmp_path_factory.mktemp("retweeted") / "rows.csv", rows)


@pytest.mark.slow
@pytest.mark.parametrize("streaming", ["false", "true"])
def test_near_copies_with_random_labels_score_no_better_than_chance(train, retweeted, streaming):
    settings = f"data.train={retweeted}", f"data.streaming={streaming}", "bootstrap.resamples=1000"
    low, high = train(*settings).metrics["test"]["intervals"]["accuracy"]
    assert low < 0.5 < high
    leaking = train(*settings, "data.group_near_duplicates=false")
    assert leaking.metrics["test"]["accuracy"] > 0.9


def test_texts_from_two_templates_get_a_message_and_no_empty_test_set(train, write_csv):
    templates = {"order": "your order number {} has shipped", "code": "your login code is {} today"}
    rows = [(text.format(n), label) for label, text in templates.items() for n in range(100)]
    result = train(f"data.train={write_csv('templated.csv', rows)}")
    assert "test" not in result.metrics and result.metrics["data"]["train_rows"] == 200
    assert "data.group_near_duplicates=false" in result.out
