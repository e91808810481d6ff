"""`predict` and `export` replace only what they wrote."""

import signal
import warnings

import pytest
import xlsxwriter

from textclf_torch import runs
from textclf_torch.errors import InputError


@pytest.fixture
def predict(model, save, tmp_path):
    (new := tmp_path / "new.csv").write_text("id,text\n1,Where is my parcel?\n")
    saved = save(model)
    return lambda output, **more: runs.predict(saved, new, output, **more)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet", "arrow", "xlsx", "txt"])
def test_an_earlier_output_is_replaced(predict, tmp_path, suffix):
    (output := tmp_path / f"out.{suffix}").touch()
    ranked = {"top_k": 2, "probabilities": True}
    for more in ranked, {}, {"id_column": "id"}, {"keep_columns": True}, {}:
        assert predict(output, **more).rows == 1


@pytest.mark.parametrize(
    "content",
    [
        b"text,label\nlost card,billing\n",
        b"row,text,label,predicted,alternative,margin\n0,hello,billing,billing,returns,0.1\n",
        b"predicted,confidence,no_known_feature,checked\nbilling,0.9,false,returns\n",
        b"predicted,confidence,no_known_feature\nbilling,0.9,false,a note beside it\n",
        b"predicted,confidence,no_known_feature,label_2\nbilling,0.9,false,returns\n",
        b"predicted,confidence,no_known_feature\nbilling,0.9,false\n",
        b"\xff\xfe\x00 not a table",
    ],
)
def test_another_file_is_kept_unless_asked(predict, tmp_path, content):
    (output := tmp_path / "out.csv").write_bytes(content)
    with pytest.raises(InputError, match="overwrite=True"):
        predict(output)
    assert output.read_bytes() == content
    predict(output, overwrite=True)
    assert "delivery" in output.read_text("utf-8")


def test_labels_typed_into_a_kept_column_are_kept(model, save, tmp_path):
    (new := tmp_path / "new.csv").write_text("text,label\nlate parcel,\n")
    request = save(model), new, (output := tmp_path / "out.csv")
    for _ in range(2):
        runs.predict(*request, keep_columns=True)
    output.write_text(output.read_text("utf-8").replace("parcel,,", "parcel,delivery,"))
    with pytest.raises(InputError, match="overwrite=True"):
        runs.predict(*request, keep_columns=True)


def test_a_workbook_with_a_second_sheet_is_kept(predict, tmp_path):
    with xlsxwriter.Workbook(output := tmp_path / "out.xlsx") as book:
        book.add_worksheet().write_row(0, 0, ["predicted", "confidence", "no_known_feature"])
        book.add_worksheet().write(0, 0, "my notes")
    with pytest.raises(InputError, match="overwrite=True"):
        predict(output)


@pytest.mark.parametrize("name", ["predict.py", "export.json"])
def test_an_edited_export_is_kept_unless_asked(model, save, tmp_path, name):
    saved, file = save(model), tmp_path / "exported" / name
    for _ in range(2):
        runs.export(saved, file.parent)
    file.write_text(
        edited := file.read_text("utf-8").replace("billing", "money").replace("def ", "def  ")
    )
    with pytest.raises(InputError, match="overwrite=True"):
        runs.export(saved, file.parent)
    assert file.read_text("utf-8") == edited
    runs.export(saved, file.parent, overwrite=True)
    assert file.read_text("utf-8") != edited


@pytest.mark.slow
@pytest.mark.windows_lacks("POSIX signals")
def test_sigterm_leaves_no_draft(python, tmp_path):
    program = f"""
import pathlib, time
from textclf_torch._core.files import replacing
with replacing(pathlib.Path({str(tmp_path / "out.csv")!r})) as draft:
    draft.write_text("half")
    print(flush=True)
    while True:
        time.sleep(0.05)
"""
    with python("-c", program) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGTERM)
        assert child.wait(60) == 143
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_a_corrected_label_is_kept_unless_asked(predict, model, tmp_path, suffix):
    predict(output := tmp_path / f"out.{suffix}")
    written = output.read_text("utf-8")
    given = next(name for name in model.labels.names if name in written)
    output.write_text(corrected := written.replace(given, given[::-1]))
    with pytest.raises(InputError, match="edited"):
        predict(output)
    assert output.read_text("utf-8") == corrected
    predict(output, overwrite=True)
    predict(output)
    assert output.read_text("utf-8") == written


@pytest.mark.parametrize("output", ["out.csv", ""])
def test_corrections_are_recognised_in_a_renamed_folder_without_the_cache(
    predict, tmp_path, monkeypatch, output
):
    predict(f"{tmp_path}/first/{output}")
    folder = (tmp_path / "first").rename(tmp_path / "second")
    monkeypatch.setenv("TEXTCLF_CACHE", str(tmp_path / "new cache"))
    assert predict(f"{folder}/{output}", top_k=1).rows == 1
    (file,) = folder.glob("*.csv")
    file.write_text(corrected := file.read_text("utf-8").replace("delivery", "accounts"))
    folder = folder.rename(tmp_path / "third")
    with pytest.raises(InputError), warnings.catch_warnings(action="ignore"):
        predict(f"{folder}/{output}", top_k=1)
    assert (folder / file.name).read_text("utf-8") == corrected


def test_corrections_that_are_saved_during_a_run_are_kept(predict, tmp_path, interrupt):
    predict(output := tmp_path / "out.csv")
    corrected = output.read_text("utf-8").replace("delivery", "billing")
    interrupt(lambda: output.write_text(corrected))
    with pytest.raises(InputError, match="edited"):
        predict(output)
    assert output.read_text("utf-8") == corrected


def test_predict_needs_no_cache_that_it_can_write(predict, tmp_path, monkeypatch):
    (blocked := tmp_path / "file").touch()
    monkeypatch.setenv("TEXTCLF_CACHE", str(blocked))
    assert [predict(tmp_path / "out.csv").rows for _ in range(2)] == [1, 1]
