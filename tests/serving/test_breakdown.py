"""/explain splits a score by whole words and columns, and /model tells one model from another."""

import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from textclf_torch.explanations.breakdown import whole_words
from textclf_torch.features.base import Inputs

SPAN = st.tuples(st.integers(0, 19), st.integers(1, 8), st.floats(-5, 5))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.text("ab ,好", min_size=20, max_size=20), st.lists(SPAN, max_size=6))
def test_whole_words_equal_a_plain_loop(text, spans):
    spans = [(start, min(start + size, len(text)), share) for start, size, share in spans]
    expected = {word.span(): 0.0 for word in re.finditer(r"[ab]+|\S", text)}
    for start, end, share in spans:
        covered = [at for at in range(start, end) if text[at] != " "]
        for first, last in expected:
            expected[first, last] += sum(
                share / len(covered) for at in covered if first <= at < last
            )
    actual = {(start, end): share for start, end, share in whole_words(text, spans)}
    assert dict.fromkeys(expected, 0.0) | actual == pytest.approx(expected, abs=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["single", "binary", "multilabel"])
def test_the_words_and_the_bias_add_up_to_the_models_own_score(serving, fit, new_texts, task):
    model, texts = fit(task, features={"char_ngrams": (2, 4), "word_pairs": 2}), new_texts[-15:]
    scores = model.scores(Inputs(texts))
    scores = np.hstack([-scores, scores]) if task == "binary" else scores
    with serving(model) as client:
        answers = client.post("/explain", json={"texts": texts, "breakdown": True}).json()
    for row, answer in zip(scores, answers["predictions"], strict=True):
        by_label = dict(zip(model.labels.names, row, strict=True))
        for explained in answer["explanations"]:
            rival = model.labels.names[np.argsort(-row)[1]] if task == "single" else None
            assert explained["against"] == rival and explained["rest"] == pytest.approx(0, abs=1e-4)
            total = explained["bias"] + sum(share for *_, share in explained["words"])
            assert total == pytest.approx(
                by_label[explained["label"]] - by_label.get(rival, 0), abs=1e-4
            )


def test_each_column_has_its_state_and_the_contribution_of_its_term(serving, with_columns):
    cells = {"age": [70, None, " "], "channel": ["MAIL", "", "pigeon"]}
    with serving(with_columns) as client:
        body = {"texts": ["a note"] * 3, "columns": cells, "breakdown": True}
        answers = client.post("/explain", json=body).json()["predictions"]
        assert client.get("/model").json()["categories"] == {"channel": ["chat", "mail"]}
    explanations = [answer["explanations"][0] for answer in answers]
    states = [[column["state"] for column in explained["columns"]] for explained in explanations]
    assert states == [["given", "given"], ["empty", "empty"], ["empty", "unknown"]]
    for explained in explanations:
        for column in explained["columns"]:
            terms = [
                share for term, share in explained["terms"] if term.startswith(f"[{column['name']}")
            ]
            assert column["contribution"] == pytest.approx(sum(terms))


@pytest.mark.slow
def test_the_id_changes_with_the_weights_or_the_decision_and_not_with_a_restart(serving, model):
    def id_of(served, **limits):
        with serving(served, **limits) as client:
            header = client.post("/explain", json={"texts": []}).headers["Model-Id"]
            assert header == client.get("/model").json()["id"]
        return header

    careful = replace(model, decision=replace(model.decision, min_confidence=0.5))
    ids = [
        id_of(variant) for variant in (model, careful, replace(model, weights=2 * model.weights))
    ]
    assert len(set(ids)) == 3 and id_of(model, max_texts=5) == ids[0]
