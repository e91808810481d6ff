import datetime
import gzip
import json

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from textclf_torch.data import ReadOptions, iter_texts
from textclf_torch.errors import DataWarning, InputError

WRITERS = {
    "a.csv": lambda frame, path: frame.to_csv(path, index=False),
    "indexed.csv.gz": lambda frame, path: frame.to_csv(path, sep=";", encoding="utf-8-sig"),
    "a.tsv": lambda frame, path: frame.to_csv(path, sep="\t", lineterminator="\r\n"),
    "columns.json": lambda frame, path: frame.to_json(path),
    "records.json.gz": lambda frame, path: frame.to_json(path, orient="records", indent=1),
    "wrapped.json": lambda frame, path: frame.to_json(path, orient="table"),
    "lines.json": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.jsonl": lambda frame, path: frame.to_json(
        path, orient="records", lines=True, force_ascii=False
    ),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
    "a.xlsx": lambda frame, path: frame.to_excel(path, index=False),
}
cell = st.text(' ,;|\t\n"\\ab01é中😀\u2028\x85', min_size=1, max_size=12).filter(str.strip)


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
@given(rows=st.lists(st.tuples(cell, cell.map(str.strip)), min_size=1, max_size=6))
def test_reads_back_whatever_pandas_wrote(name, rows, tmp_path_factory, rows_of):
    path = tmp_path_factory.getbasetemp() / name
    WRITERS[name](pd.DataFrame(rows, columns=["text", "label"]), path)
    assert rows_of(path, quoting="csv") == rows


@pytest.mark.filterwarnings("ignore::textclf_torch.errors.DataWarning")
@pytest.mark.parametrize("suffix", ["csv", "tsv", "json", "txt", "xlsx", "parquet", "csv.gz"])
@given(
    start=st.sampled_from([b"", b"text,label\n", b'{"text": "a", "label": ', b"__label__a "]),
    rest=st.binary(max_size=20) | st.text('ab1,\t\r\n"{}[]: \0', max_size=30).map(str.encode),
)
def test_any_bytes_give_rows_or_an_input_error(suffix, start, rest, tmp_path_factory, rows_of):
    path = tmp_path_factory.getbasetemp() / f"noise.{suffix}"
    path.write_bytes(start + rest)
    try:
        assert all(text.strip() for text, _ in rows_of(path))
    except InputError as error:
        assert path.name in str(error)


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.jsonl"])
@pytest.mark.parametrize("labels", [[1, 0, None], [1.0, 0.0, float("nan")]])
def test_number_one_equals_the_text_one(name, labels, tmp_path, rows_of):
    WRITERS[name](pd.DataFrame({"text": [7, 8, 9], "label": labels}), tmp_path / name)
    with pytest.warns(DataWarning, match="1 row with no label"):
        assert rows_of(tmp_path / name) == [("7", "1"), ("8", "0")]


def test_parquet_lists_categories_and_unmarked_strings(tmp_path, rows_of):
    kinds = pa.array(["x", "y"]).dictionary_encode()
    table = pa.table({"Text": ["é".encode(), b"b"], "label": [[1, 2], []], "kind": kinds})
    pq.write_table(table, tmp_path / "a.parquet")
    assert rows_of(tmp_path / "a.parquet", skip_unlabelled=False) == [("é", ["1", "2"]), ("b", [])]
    assert rows_of(tmp_path / "a.parquet", label="kind") == [("é", "x"), ("b", "y")]


def test_json_keys_may_vary_in_case(save, rows_of):
    path = save('{"text": "a", "label": "x"}\n\n{"Label": "y", "TEXT ": "b"}\n', "a.jsonl")
    assert rows_of(path) == [("a", "x"), ("b", "y")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "b"}\n{"text": }\n', "line 3.*JSON"),
        ("a.json", '["a", "b"]', r"a\.json.*object"),
        ("a.json", '[{"body": "a", "label": 1}]', "found: body, label"),
        ("a.json", '[{"text": {"en": "a"}, "label": 1}]', "'en'.*`text=`"),
        ("a.csv.gz", gzip.compress(b"text,label\n" * 99, mtime=0)[:-9], r"a\.csv\.gz"),
        ("a.numbers", "", r"\.numbers.*CSV"),
    ],
)
def test_damaged_files_name_their_cause(name, content, message, save, rows_of):
    with pytest.raises(InputError, match=message):
        rows_of(save(content, name))


def test_workbook_sheet_is_found_by_its_columns_or_its_name(tmp_path, rows_of, texts_of):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    book.active.append(["Notes"])
    for title, label in [("Old", datetime.datetime(2024, 1, 2)), ("New", 2.5)]:
        sheet = book.create_sheet(title)
        for row in [["text", "label"], ["a_x000D_\nb", label], [], ["c", "x"]]:
            sheet.append(row)
        sheet["A30"].number_format = "0.0"
    book.save(path)
    with pytest.warns(DataWarning, match='"Old".*`sheet='):
        assert rows_of(path) == [("a\nb", "2024-01-02"), ("c", "x")]
    assert rows_of(path, sheet="new") == [("a\nb", "2.5"), ("c", "x")]
    assert texts_of(path, sheet="New") == ["a\nb", "", "c"]
    with pytest.raises(InputError, match="found: Sheet, Old, New"):
        rows_of(path, sheet="Other")


def test_parquet_with_no_suffix_and_with_strings_as_bytes(tmp_path, rows_of):
    texts, labels = pa.array(["café".encode()], pa.large_binary()), pa.array([b"a"])
    pq.write_table(pa.table({"text": texts, "label": labels.dictionary_encode()}), tmp_path / "0")
    assert rows_of(tmp_path / "0") == [("café", "a")]


def test_a_line_of_spaces_is_a_blank_line(save, texts_of):
    assert texts_of(save("id,text\n1,a\n  \n2,\n")) == ["a", ""]


def test_fasttext_labels_may_stand_anywhere(save, rows_of, texts_of):
    path = save("__label__a one x__label__y\n\ntwo __label__b\r\n", "a.train")
    assert rows_of(path) == [("one x__label__y", "a"), ("two", "b")]
    assert texts_of(path) == ["one x__label__y", "", "two"]


def test_one_late_fasttext_row_makes_every_shard_multilabel(save, rows_of):
    save("no label\n" + "__label__a one\n" * 3000, "part-1.txt")
    shards = save("__label__a __label__b two\n", "part-2.txt").with_name("part-*.txt")
    rows = rows_of(shards, skip_unlabelled=False)
    assert rows[:2] + rows[-1:] == [("no label", []), ("one", ["a"]), ("two", ["a", "b"])]


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", "text,label\nx,a| b|a\ny,\nz,b\n", {"label_separator": "|"}),
        ("a.csv", "text,A,b\nx,1,TRUE\ny,0,\nz,0.0,1.0\n", {"label": ["a", "b"]}),
        ("a.csv", "text,label\nx,\"['a', 'b']\"\ny,[]\nz,b\n", {"multilabel": True}),
        ("a.json", json.dumps({"text": [*"xyz"], "label": [["a", "b"], None, "b"]}), {}),
    ],
)
def test_every_multilabel_form_gives_the_same_rows(name, content, options, save, rows_of):
    rows = rows_of(save(content, name), skip_unlabelled=False, **options)
    assert rows == [("x", ["a", "b"]), ("y", []), ("z", ["b"])]


def test_written_out_lists_are_ambiguous(save, rows_of):
    path = save('text,label\nx,"[0, 10]"\n')
    with pytest.warns(DataWarning, match="multilabel=False"):
        assert rows_of(path) == [("x", ["0", "10"])]
    assert rows_of(path, multilabel=False) == [("x", "[0, 10]")]


def test_a_folder_for_each_class(save, tmp_path, rows_of):
    for name in ["ham/1.txt", "ham/old/2", "spam/3.txt", "spam/.DS_Store", "README"]:
        save(f"\ufeff{name}\r\n", name)
    with pytest.warns(DataWarning, match="1 file.*README"):
        rows = rows_of(tmp_path)
    assert rows == [("ham/1.txt\n", "ham"), ("ham/old/2\n", "ham"), ("spam/3.txt\n", "spam")]
    (batch,) = iter_texts(tmp_path / "ham", ReadOptions(), id_column="file", batch_size=9)
    assert batch.ids == ["1.txt", "old/2"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.csv", "notes.txt"], r"\*\.csv"),
        (["train/a/1", "test/a/1"], "train.*test"),
        (["2024/a.csv", "2024/b.txt"], r"a\.csv.*table"),
        (["dataset_info.json", "notes.txt", "part-0.parquet"], r"\*\.parquet"),
        (["a/1.txt", "b/2.DOCX"], r"2\.DOCX.*\.txt"),
    ],
)
def test_folders_that_are_not_classes_are_refused(names, message, save, tmp_path, rows_of):
    for name in names:
        save("x", name)
    with pytest.raises(InputError, match=message):
        rows_of(tmp_path)
