"""A `Table` probes each of its files once, and a table in memory is read as a file would be."""

import tempfile
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
import yaml

from tests.fixtures.commands import SMALL_SAMPLE
from textclf_torch import runs
from textclf_torch.data import ReadOptions, read_corpus
from textclf_torch.data.readers import delimited, formats
from textclf_torch.data.table import Table
from textclf_torch.errors import DataWarning, InputError

QUICK = {"tensorboard": False, "resamples": 0}


def test_probing_and_reading_check_a_files_quotes_once(save, monkeypatch):
    passes, parses = [], delimited._parses
    monkeypatch.setattr(delimited, "_parses", lambda *args: passes.append(args) or parses(*args))
    path = save('body\tlabel\tprice\n"late\ta\t1,5\nfee\tb\t2\n', "a.tsv")
    table = Table.of(path, ReadOptions())
    assert table.columns_present({"price": "numeric", "author": "group"}) == {"price": "numeric"}
    # Probes give no warning, so the read must still give this one.
    with pytest.warns(DataWarning, match="quoting"):
        rows = read_corpus(
            table, ReadOptions(text="body"), training=True, other={"price": "numeric"}
        )
    assert (rows.texts, rows.columns["price"], len(passes)) == (['"late', "fee"], ["1.5", "2"], 1)


def test_other_format_options_are_probed_afresh(save):
    table = Table.of(save("a~b\n1~2\n"), ReadOptions())
    assert not table.files[0].has_columns(["b"])
    assert Table.of(table, ReadOptions(delimiter="~")).files[0].has_columns(["b"])


def test_one_line_in_the_table_of_readers_adds_a_format(save, rows_of, tmp_path, monkeypatch):
    def read_pairs(path, options, request):
        label, text = path.read_text("utf-8").split(": ")
        yield request.from_unnamed(path, {"text": [text], "label": [label]})

    monkeypatch.setitem(formats.READERS, "yml", read_pairs)
    first = save("spam: win", "shards/1.yml")
    save("ham: hello", "shards/2.yml")
    assert rows_of(first) == rows_of(save("spam: win", "other"), format="yml") == [("win", "spam")]
    assert rows_of(first.parent) == [("win", "spam"), ("hello", "ham")]


@pytest.fixture
def frame(monkeypatch):
    """The sample as a DataFrame. Making a temporary folder for it fails the test."""
    make_folder = tempfile.mkdtemp

    def guarded(suffix=None, prefix=None, dir=None):
        assert prefix != "textclf-"
        return make_folder(suffix, prefix, dir)

    monkeypatch.setattr(tempfile, "mkdtemp", guarded)
    return pd.read_csv(SMALL_SAMPLE)


def test_every_command_takes_a_table_in_memory(frame):
    frame = frame.assign(mixed=[1, "a", None] * 100)
    from_file = runs.train(SMALL_SAMPLE, "file", **QUICK)
    assert runs.train(frame, "frame", **QUICK).metrics["test"] == from_file.metrics["test"]
    assert runs.evaluate("file", frame, **QUICK).metrics["test"]["rows"] == 300
    assert runs.audit(frame, input=frame[["text"]] + " again", n_folds=2).findings["score"]
    swept = runs.sweep({"C": [1, 10]}, train=frame, **QUICK)
    assert [job.error for job in swept.jobs] == [None, None]
    runs.predict("file", SMALL_SAMPLE, "a.csv", keep_columns=True)
    runs.predict("file", frame.drop(columns="mixed"), "b.csv", keep_columns=True)
    assert Path("a.csv").read_text("utf-8") == Path("b.csv").read_text("utf-8")


def test_a_run_says_that_its_rows_were_in_memory(frame):
    table = pa.table(frame)
    runs.train(table[::2], "run", test=table[1::2], streaming=True, n_buckets=1024, **QUICK)
    saved = yaml.safe_load(Path("run/config.yaml").read_text("utf-8"))["data"]["train"]
    assert saved == "<train table in memory>"
    for page in "run/report.html", "run/model/README.md":
        assert "a table in memory" in Path(page).read_text("utf-8")
    with pytest.raises(InputError, match=r"`train`.*table in memory.*again"):
        runs.train(saved)
    with pytest.raises(InputError, match=r'train table in memory.*"body"'):
        runs.train(table, text="body")


def test_one_table_does_not_replace_the_output_of_another(frame, trained):
    for _ in range(2):
        assert runs.predict(trained.folder, frame, "out/").rows == 300
    with pytest.warns(DataWarning, match="overwrite"), pytest.raises(InputError):
        runs.predict(trained.folder, frame[:10], "out/")
