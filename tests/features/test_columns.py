import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from textclf_torch import TextClassifier, load
from textclf_torch.cross_validation import cross_validate
from textclf_torch.errors import InputError
from textclf_torch.features.base import Inputs
from textclf_torch.features.columns import ColumnFeaturizer

COLUMNS = {"numeric": ["age"], "categorical": ["channel"]}
OVERRIDES = "data.text=body", "data.numeric=[age]", "data.categorical=channel"


def assert_names(message, *facts):
    assert [fact for fact in facts if fact.lower() not in message.lower()] == [], message


@pytest.fixture(scope="module")
def table():
    """The label depends on the age and the channel, and not on the text."""
    random = np.random.default_rng(0)
    age = random.choice([20.0, 25, 60, 70, np.nan], 200)
    channel = random.choice(["mail", "phone", "chat", None], 200)
    body = [f"note {n}" for n in random.integers(9, size=200)]
    label = np.where((age > 40) | (channel == "phone"), "call", "write")
    return pd.DataFrame({"body": body, "age": age, "channel": channel, "label": label})


@pytest.fixture(scope="module")
def model(table):
    return TextClassifier(text="body", **COLUMNS).fit(table, table.label)


@pytest.fixture(scope="module")
def trained(train, table, tmp_path_factory):
    table.to_csv(path := tmp_path_factory.mktemp("table") / "rows.csv", index=False)
    return train(f"data.train={path}", "data.test_size=0", *OVERRIDES)


def test_features_equal_sklearns_scaler_and_encoder(table):
    full = table.dropna()
    inputs = Inputs(list(full.body), columns=full.to_dict("list"))
    actual = ColumnFeaturizer.fit(inputs, **COLUMNS).transform(inputs).toarray() * 2**0.5
    np.testing.assert_allclose(actual[:, :1], StandardScaler().fit_transform(full[["age"]]), 1e-5)
    expected = OneHotEncoder(sparse_output=False).fit_transform(full[["channel"]])
    np.testing.assert_allclose(actual[:, 2:], expected, 1e-6)


@pytest.mark.parametrize("name", ["logistic", "ovr", "svm", "auto"])
def test_the_columns_carry_what_the_text_lacks(table, name):
    options = {"model": name, "text": "body"}
    scores = [
        TextClassifier(**options, **more)
        .fit(table[:150], table.label[:150])
        .score(table[150:], table.label[150:])
        for more in ({}, COLUMNS)
    ]
    assert scores[0] < 0.75 and scores[1] > 0.95


def test_empty_cells_unseen_categories_and_outliers_give_finite_scores(model):
    rows = {"body": ["", "", "", ""], "age": [None, "NA", 1e30, 1e6], "channel": ["", "fax"] * 2}
    scores = model.decision_function(pd.DataFrame(rows))
    assert np.isfinite(scores).all() and abs(scores).max() < 100
    unknown = model.predict_table(rows).to_dict()["no_known_feature"]
    assert unknown == [True, True, False, False]


def test_columns_are_found_by_name_in_any_order_and_type(model, table):
    other = table.convert_dtypes()[["channel", "label", "age", "body"]].rename(columns=str.upper)
    np.testing.assert_array_equal(model.predict_proba(other), model.predict_proba(table))
    with pytest.raises(InputError, match='"age"'):
        model.predict(table.drop(columns="age"))
    with pytest.raises(InputError, match='"age"'):
        model.predict(["note 1"])


def test_each_fold_learns_its_own_scaling(table, monkeypatch):
    means, fit = [], ColumnFeaturizer.fit

    def recording_fit(*arguments, **options):
        means.append((fitted := fit(*arguments, **options)).numeric["age"][0])
        return fitted

    monkeypatch.setattr(ColumnFeaturizer, "fit", recording_fit)
    cross_validate(TextClassifier(text="body", **COLUMNS), table, table.label, 3)
    assert len({*means, table.age.mean()}) == 4


def test_an_explanation_names_the_columns_and_adds_up(model, table):
    row = {"body": "note 1", "age": 70, "channel": "chat"}
    explanation = model.explain(row, "write")
    assert {"[age = 70]", "[channel = chat]", "note"} <= dict(explanation.terms).keys()
    assert explanation.score == pytest.approx(
        model.decision_function(pd.DataFrame([row]))[0], abs=1e-4
    )
    assert {"[age]", "[channel = phone]"} <= dict(model.top_terms(3)["call"]).keys()


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "xlsx"])
def test_the_commands_find_the_saved_columns_in_every_format(run, trained, model, table, suffix):
    path, rows = f"new.{suffix}", table[table.columns[::-1]]
    if suffix == "jsonl":
        rows.to_json(path, orient="records", lines=True)
    else:
        getattr(rows, f"to_{suffix.replace('xlsx', 'excel')}")(path, index=False)
    predicted = run("predict", f"model={trained.folder}", f"input={path}").rows
    expected = model.predict_proba(table).max(1)
    np.testing.assert_allclose([float(row["confidence"]) for row in predicted], expected, atol=1e-4)
    kept = run("predict", f"model={trained.folder}", f"input={path}", "keep_columns=true").rows
    assert [row["confidence"] for row in kept] == [row["confidence"] for row in predicted]
    assert [row["channel"] for row in kept] == list(table.channel.fillna(""))
    for streaming in "true", "false":
        request = f"model={trained.folder}", f"data.test={path}", f"data.streaming={streaming}"
        assert run("evaluate", *request, folder=streaming).metrics["test"]["accuracy"] > 0.95


def test_a_model_of_the_command_takes_a_dataframe(trained, model, table):
    actual = load(trained.folder).predict_proba(table)
    np.testing.assert_allclose(actual, model.predict_proba(table), atol=1e-4)


def test_explain_takes_the_rows_columns(run, trained):
    request = f"model={trained.folder}", "text=note 1"
    output = json.loads(run("explain", *request, "columns={age:70,channel:}", "json=true").out)
    assert {"[age = 70]", "[channel is empty]"} <= dict(output["explanations"][0]["terms"]).keys()
    assert_names(run("explain", *request, status=1).err, "columns=", "age", "channel")


@pytest.mark.parametrize("cell", ["thirty", "1,5,2", "12 kg", "inf", "1_000", "1e999"])
def test_a_cell_that_is_no_number_is_refused_with_its_row_and_column(train, table, model, cell):
    rows = table.astype({"age": object})
    rows.loc[6, "age"], rows.loc[2, "label"] = cell, None
    rows.to_csv("bad.csv", index=False)
    facts = "row 7", f'"{cell}"', '"age"'
    assert_names(train("data.train=bad.csv", *OVERRIDES, status=1).err, "bad.csv", *facts)
    with pytest.raises(InputError) as refusal:
        model.predict(rows)
    assert_names(str(refusal.value), *facts)


@pytest.mark.parametrize(
    ("overrides", "facts"),
    [
        ("data.numeric=age model=nbsvm", ["model=nbsvm", "data.numeric"]),
        ("data.categorical=[a] data.streaming=true", ["data.categorical", "stream"]),
        ("data.numeric=a data.categorical=a", ['"a"', "data.numeric", "data.categorical"]),
        ("data.categorical=Label", ['"Label"']),
    ],
)
def test_what_cannot_work_is_refused_before_reading(train, overrides, facts):
    Path("empty.csv").touch()
    assert_names(train("data.train=empty.csv", *overrides.split(), status=1).err, *facts)


def test_a_small_model_keeps_its_columns_whole(train, table):
    words = np.random.default_rng(0).integers(3000, size=(len(table), 12))
    wordy = table.assign(body=[" ".join(f"w{n}" for n in row) for row in words])
    wordy.to_csv("rows.csv", index=False)
    limits = "model.max_megabytes=0.005", "decision.target_accuracy=0.9", "decision.calibrate=true"
    folder = train("data.train=rows.csv", "data.test_size=0", *OVERRIDES, *limits).folder / "model"
    assert sum(file.stat().st_size for file in folder.iterdir()) <= 5000
    small = load(folder)
    assert small.model_.columns == {"text": ["body"], "label": ["label"], **COLUMNS}
    assert small.score(table, table.label) > 0.95


def test_a_row_with_columns_and_no_text_is_trained_on_as_in_python(train, table, tmp_path):
    table = table.assign(body=table.body.where(table.index % 4 > 0))
    table.to_csv(path := tmp_path / "rows.csv", index=False)
    run = train(f"data.train={path}", "data.test_size=0", *OVERRIDES)
    expected = TextClassifier(text="body", **COLUMNS).fit(table, table.label).predict_proba(table)
    np.testing.assert_allclose(load(run.folder).predict_proba(table), expected, atol=1e-4)


def test_a_category_whose_name_ends_in_is_empty_is_not_an_empty_cell():
    rows = Inputs(["", ""], columns={"fault": ["box is empty", ""]})
    featurizer = ColumnFeaturizer.fit(rows, [], ["fault"])
    assert featurizer.is_known(rows, featurizer.transform(rows)).tolist() == [True, False]
