"""`Corpus.lines` is the number that a spreadsheet or an editor shows beside a row."""

import json

import openpyxl
import pyarrow.parquet
import pytest

from textclf_torch.data import ReadOptions, iter_corpus, read_corpus
from textclf_torch.data.readers.request import CHUNK_ROWS

pytestmark = pytest.mark.filterwarnings("ignore::textclf_torch.errors.DataWarning")


def record(line):
    return json.dumps({"text": f"at {line}", "label": "a"})


# Each text ends with the number that is shown beside it.
FILES = {
    "plain.csv": "text,label\nat 2,a\nat 3,b\n",
    "gaps.csv": "Export\n\ntext,label\nat 4,a\n\n,\nunlabelled,\n \ntext,label\nat 10,b\n",
    "tall.csv": 'text,label\n"one\ncell\nat 2",a\nat 3,b\n',
    "excel.csv": "sep=;\ntext;label\nat 2;a\n",
    "long.tsv": "text\tlabel\n\n" + "".join(f"at {n}\ta\n" for n in range(3, CHUNK_ROWS + 9)),
    "gaps.jsonl": f"\n{record(2)}\n\n\n{record(5)}\n",
    "lists.jsonl": '["text", "label"]\n\n["at 3", "a"]\n["at 4", "b"]\n',
    "document.json": f"[{record(1)}, {record(2)}]",
    "fasttext.txt": "__label__a at 1\n\n__label__b at 3\n",
}


def assert_numbered(corpus):
    assert corpus.lines == [int(text.split()[-1]) for text in corpus.texts] != []


@pytest.mark.parametrize("name", FILES)
def test_lines_count_titles_headers_and_blank_and_skipped_rows(tmp_path, name):
    (tmp_path / name).write_text(FILES[name])
    corpus = read_corpus([tmp_path / name], ReadOptions(), training=True)
    assert_numbered(corpus)
    assert_numbered(corpus.take([len(corpus) - 1, 0]))


def test_each_file_has_its_own_lines_in_a_stream_too(tmp_path):
    files = [tmp_path / name for name in ("plain.csv", "gaps.csv", "gaps.jsonl")]
    for file in files:
        file.write_text(FILES[file.name])
    batches = list(iter_corpus(files, ReadOptions(), training=True, batch_size=4))
    assert [batch.lines for batch in batches] == [[2, 3, 4, 10], [2, 5]]


def test_a_workbooks_lines_are_its_row_numbers(tmp_path):
    book = openpyxl.Workbook()
    for row, text in {3: "text", 4: "at 4", 7: "at 7"}.items():
        book.active[f"B{row}"], book.active[f"C{row}"] = text, "label" if row == 3 else "a"
    book.save(tmp_path / "book.xlsx")
    assert_numbered(read_corpus(tmp_path / "book.xlsx", ReadOptions(), training=True))


def test_parquet_counts_from_one(tmp_path):
    table = pyarrow.table({"text": ["at 1", "", "at 3"], "label": ["a", "a", "b"]})
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    assert_numbered(read_corpus(tmp_path / "rows.parquet", ReadOptions(), training=True))


def test_with_a_file_of_labels_the_line_is_in_that_file(tmp_path):
    (tmp_path / "texts.txt").write_text("at 2\nat 3\n")
    (labels := tmp_path / "labels.csv").write_text("label\na\nb\n")
    corpus = read_corpus(tmp_path / "texts.txt", ReadOptions(), training=True, labels=labels)
    assert_numbered(corpus)
    assert (corpus.files, corpus.positions) == ([str(labels)] * 2, [0, 1])
