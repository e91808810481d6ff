import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from textclf_torch._core.copies import text_hash
from textclf_torch.data import ReadOptions, iter_texts
from textclf_torch.data.predictions import read_predictions, write_predictions
from textclf_torch.data.writers.text import escape_cell, open_csv, unescape_cell
from textclf_torch.errors import InputError

cell = st.text("'=+-@\t\r\n\",; 1.ea", max_size=6)
label = cell.filter(lambda text: text.strip() == text != "" and "\r" not in text)


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-ve", "@sum", "\tx", "\r=1", "-1+1", "-", "-inf"])
def test_formulas_get_an_apostrophe(text):
    assert escape_cell(text) == "'" + text


@pytest.mark.parametrize("text", ["-1", "+0.5", "-1e-05", "-.5", "a=b", "'tis", ""])
def test_numbers_and_prose_are_left_alone(text):
    assert escape_cell(text) == unescape_cell(text) == text


@given(ids=st.lists(cell, min_size=1, max_size=8))
def test_any_cell_reads_back_unchanged(ids, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "out.csv"
    with open_csv(path, ["id", "text"]) as writer:
        writer.write_rows((value, "x") for value in ids)
    (batch,) = iter_texts(path, ReadOptions(quoting="csv"), id_column="id", batch_size=8)
    assert batch.ids == ids


@given(
    pairs=st.lists(st.tuples(label, label), min_size=1, max_size=5)
    | st.lists(st.tuples(*[st.lists(label, max_size=2, unique=True)] * 2), min_size=1, max_size=5)
)
def test_predictions_read_back_unchanged(pairs, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "predictions.csv"
    write_predictions(path, (("text", *pair, 0.5) for pair in pairs))
    read = read_predictions(path)
    assert list(zip(read.labels, read.predicted, strict=True)) == pairs
    assert read.text_hashes == [text_hash("text")] * len(pairs)


def test_predictions_file_has_the_documented_columns(tmp_path):
    write_predictions(tmp_path / "p.csv", [("a", ["é", np.int64(2)], [], np.float32(0.25))])
    assert list(csv.reader((tmp_path / "p.csv").read_text("utf-8").splitlines())) == [
        ["row", "text_hash", "label", "predicted", "confidence"],
        ["0", text_hash("a"), '["é", 2]', "[]", "0.25"],
    ]


def test_another_systems_predictions(save):
    read = read_predictions(save("\ufeffPredicted;Label\r\n a;a\r\n;b\r\n"))
    assert (read.labels, read.predicted, read.text_hashes) == (["a", "b"], ["a", ""], None)
    with_texts = save('{"text": "t", "label": 1, "predicted": 1}', "a.jsonl")
    assert read_predictions(with_texts).text_hashes == [text_hash("t")]
    with pytest.raises(InputError, match='"predicted"'):
        read_predictions(save("label,guess\na,a\n"))


def test_failed_write_leaves_the_earlier_file(save):
    path = save("earlier")
    with pytest.raises(KeyboardInterrupt), open_csv(path, ["a"]):
        raise KeyboardInterrupt
    assert [file.read_text("utf-8") for file in path.parent.iterdir()] == ["earlier"]
    with pytest.raises(InputError, match="Cannot write"), open_csv(path / "below.csv", ["a"]):
        pass


def test_no_path_means_standard_output(capsys):
    with open_csv(None, ["=a", "b"]) as writer:
        writer.write_rows([[-1.5, None]])
    assert capsys.readouterr().out == "'=a,b\n-1.5,\n"
