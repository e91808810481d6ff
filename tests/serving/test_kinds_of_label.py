"""The server and predict's typed outputs give a model's answers for every kind of label."""

import pandas as pd
import pytest

from textclf_torch import TextClassifier, runs
from textclf_torch.features.base import Inputs


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ordered", "levels", "pairs"])
def test_the_server_and_a_parquet_file_have_the_models_answers(sample, serving, kind, tmp_path):
    texts, labels = map(list, zip(*sample, strict=True))
    table = pd.DataFrame({"text": texts, "second": texts[1:] + texts[:1]})
    settings = {
        "ordered": {"label_order": sorted(set(labels), reverse=True)},
        "levels": {"level_separator": "/"},
        "pairs": {"text_pair": "second"},
    }[kind]
    if kind == "levels":
        labels = [f"{label}/{row % 2}" for row, label in enumerate(labels)]
    classifier = TextClassifier(**settings).fit(table, labels)
    new = table[:20]
    columns = {"second": new.second.tolist()} if kind == "pairs" else {}
    inputs = Inputs(new.text.tolist(), columns=columns)
    expected = classifier.model_.predict(inputs, min_confidence=0.9).records()
    with serving(classifier.model_) as client:
        body = {"texts": inputs.texts, "columns": columns, "min_confidence": 0.9}
        assert client.post("/predict", json=body).json()["predictions"] == expected
        assert client.post("/explain", json=body | {"breakdown": True}).status_code == 200
    classifier.save(tmp_path / "model")
    new.to_csv(tmp_path / "new.csv", index=False)
    output = tmp_path / "answers.parquet"
    runs.predict(tmp_path / "model", tmp_path / "new.csv", output, min_confidence=0.9)
    written = pd.read_parquet(output).astype(object)
    assert written.where(written.notna(), None).to_dict("records") == expected
