"""An export reads numeric and categorical columns as its model does, or refuses the cell."""

import json
import math
from contextlib import suppress
from dataclasses import replace
from datetime import date
from decimal import Decimal
from itertools import product

import numpy as np
import onnx
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.fixtures.exports import as_json_lines, assert_same, known_characters
from textclf_torch import TextClassifier, runs
from textclf_torch._core.groups_and_times import normalize_category
from textclf_torch.data.cells import as_label, as_numbers
from textclf_torch.features.base import Inputs
from textclf_torch.serving.export import vocabulary
from textclf_torch.serving.export.folder import write_export
from textclf_torch.serving.export.predict import Classifier, cell_number, load_tokenizer

SHOPS = ["Straße", "3", "it's  big", "ΟΔΟΣ", None, "[UNK]", "true", "10", "a\nb"]
SPELLINGS = ["STRASSE", " straße\t", "3.00", "３", "IT\u2019S\xa0BIG", "οδοσ", "", "[unk]", "TRUE"]
SPELLINGS += ["1", "10.0", "a\r\nb", "unseen", "\u200b", *SHOPS]
AGES = [20, 45.5, -1e9, 1e99, None]
COLUMNS = {"numeric": ["age", "constant"], "categorical": ["shop", "size"]}


def table(shops, ages):
    shop, age = map(list, zip(*product(shops, ages), strict=True))
    return {"age": age, "constant": [7] * len(age), "shop": shop, "size": shop[1:] + shop[:1]}


def fitted(**settings):
    cells = table(SHOPS, [20, 30, 70, None])
    labels = np.random.default_rng(0).choice(["a", "b", "c"], len(cells["age"]))
    texts = {"title": ["hello"] * len(labels), "body": [f"{label} note" for label in labels]}
    return TextClassifier(text=list(texts), **settings).fit(texts | cells, labels).model_


def rows(shops=SPELLINGS, ages=AGES):
    cells = table(shops, ages)
    return Inputs([("", "a note")[n % 2] for n in range(len(cells["age"]))], columns=cells)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    model = fitted(**COLUMNS)
    return model, write_export(model, tmp_path_factory.mktemp("columns")).folder


@pytest.mark.slow
@pytest.mark.parametrize("case", ["both", "numeric", "categorical", "exact spellings"])
def test_every_kind_of_cell_gives_the_models_answers(case, tmp_path):
    model = fitted(**{case: COLUMNS[case]} if case in COLUMNS else COLUMNS)
    if case == "exact spellings":
        model.featurizers[1] = replace(model.featurizers[1], folded=False)
    for _ in range(2 if case == "both" else 1):  # The second export replaces the first.
        classifier = Classifier(write_export(model, tmp_path).folder)
    shops = [*SPELLINGS, 3, 3.0, True, math.nan, np.int64(10), Decimal("10.0")]
    inputs = rows(shops, [*AGES, " 3e1", "N/A", "", True, math.nan, np.float32(0.1)])
    expected = model.predict(inputs)
    assert_same(classifier.predict_batch(inputs.texts, True, inputs.columns), expected)
    assert not expected.has_known_feature.all()
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)


@pytest.mark.slow
def test_the_node_example_reads_columns(exported, node):
    assert_same(node(exported[1], rows()), exported[0].predict(rows()))


def test_every_character_that_python_knows_is_folded_alike(tmp_path):
    tried = known_characters()
    cells = ["a".join(tried[start : start + 20]) for start in range(0, len(tried), 20)]
    keys = [normalize_category(as_label(cell)).lower() for cell in cells]
    ids = {key: number for number, key in enumerate(dict.fromkeys([" ", *keys]))}
    (file := tmp_path / "t.json").write_text(json.dumps(vocabulary.category_tokenizer(ids, True)))
    tokenizer, pairs = load_tokenizer(file), zip(cells, keys, strict=True)
    assert [cell for cell, key in pairs if tokenizer.encode(cell).ids != [ids[key]]] == []


@settings(max_examples=500)
@given(st.text("0123456789.,+-eE %$_٣", max_size=7) | st.floats() | st.integers())
@example("1e101")
@example("1" + "0" * 400 + "e-400")
@example("infinity")
def test_a_number_is_read_as_the_model_reads_it_or_refused(cell):
    number = None
    with suppress(ValueError):
        number = cell_number(cell, "age")
    if number is not None:
        np.testing.assert_array_equal([number], as_numbers([cell], "age"))
    else:
        assert isinstance(cell, str) or abs(cell) > 1e100


def test_a_missing_column_or_an_unreadable_cell_is_named(exported):
    classifier, cells = Classifier(exported[1]), {"constant": 1, "shop": "3", "size": None}
    for more, message in [
        ({}, '"age"'),
        ({"age": "$30"}, r'"age".*\$30'),
        ({"age": 1, "shop": date(2024, 1, 1)}, '"shop".*date'),
    ]:
        with pytest.raises(ValueError, match=message):
            classifier.predict("a note", columns=cells | more)
    with pytest.raises(ValueError, match=r'"age".*1 cell.*2 texts'):
        classifier.predict_batch(["a", "b"], columns={"age": [1]})
    with pytest.raises(ValueError, match="single string"):
        classifier.predict_batch("a note")


@pytest.mark.slow
def test_the_script_reads_json_lines_as_the_predict_command_does(exported, save, python, tmp_path):
    model, folder = exported
    records = [json.loads(line) for line in as_json_lines(rows()) * 6]
    records = [
        {"title": "hello", "body": record.pop("text") or None, **record} for record in records
    ]
    (source := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, records)) + "\n\n")
    with pytest.warns(match="categor"):
        runs.predict(save(model), source, output := tmp_path / "labelled.jsonl")
    with python(folder / "predict.py") as child:
        out, err = child.communicate(source.read_bytes())
    assert (child.returncode, err) == (0, b"")
    expected = [json.loads(line) for line in output.read_text("utf-8").splitlines()]
    assert list(map(json.loads, out.splitlines())) == [pytest.approx(x, abs=1e-5) for x in expected]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "message"),
    [("plain text", "JSON object"), ('{"age": 1}', '"title", "body"')],
)
def test_the_script_answers_the_lines_before_a_bad_one(exported, python, line, message):
    good = as_json_lines(rows())[:2]
    with python(exported[1] / "predict.py") as child:
        out, err = child.communicate("\n".join([*good, line, *good]).encode())
    assert child.returncode == 1 and len(out.splitlines()) == 2
    assert b"line 3" in err and message in err.decode()
