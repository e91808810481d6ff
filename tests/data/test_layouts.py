import gzip
import json
import zipfile

import openpyxl
import pytest
import xlwt

from textclf_torch.data import ReadOptions, read_corpus
from textclf_torch.errors import DataWarning, InputError

ROWS = [("one, two", "a"), ("three", "b")]


@pytest.mark.parametrize("header", ["text,label", '\ufeff"text","label"', "\ufeffText, LABEL"])
def test_joined_exports_lose_their_second_header(header, save, rows_of, texts_of):
    path = save(f'\ufefftext,label\n"one, two",a\n{header}\nthree,b\n')
    with pytest.warns(DataWarning, match="1 repeat.*header"):
        assert rows_of(path) == ROWS
        assert texts_of(path) == ["one, two", "three"]


def test_joined_exports_with_moved_columns_are_refused(save, rows_of):
    with pytest.raises(InputError, match='"label,text"'):
        rows_of(save("text,label\none,a\nlabel,text\nb,two\n"))


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "line", "options"),
    [
        ("a.csv", '"{}",{}', {"columns": ["text", "label"]}),
        ("a.csv", "'{}',{}", {"columns": ["text", "label"], "quote": "'"}),
        ("a.jsonl", '{{"text": "{}", "label": "{}"}}', {}),
        ("a.jsonl", '["{}", "{}"]', {"columns": ["text", "label"]}),
        ("a.txt", "__label__{1} {0}", {}),
    ],
)
def test_a_byte_order_mark_may_start_any_row(name, line, options, end, save, rows_of):
    content = "".join(f"\ufeff{line.format(*row)}{end}" for row in ROWS)
    assert rows_of(save(content, name), **options) == ROWS


def test_json_rows_may_be_lists_under_the_keys_of_splits(save, rows_of):
    path = save(json.dumps({"train": ROWS, "val": ROWS[1:]}), "a.json")
    assert rows_of(path, sheet="val", columns=["text", "label"]) == ROWS[1:]
    for sheet in None, "dev":
        with pytest.raises(InputError, match=r"train, val.*`sheet"):
            rows_of(path, sheet=sheet)
    with pytest.raises(InputError, match="`columns="):
        rows_of(path, sheet="val")
    assert rows_of(save(json.dumps([["Text", "label"], *ROWS]), "a.json")) == ROWS
    with pytest.raises(InputError, match="3 cells"):
        rows_of(save(json.dumps([*ROWS, [*"abc"]]), "a.json"), columns=["text", "label"])


@pytest.mark.parametrize("names", [("a.txt", "b.TXT"), ("reviews.a", "reviews.b")])
def test_a_file_for_each_class(names, save, tmp_path, rows_of):
    for name, (text, _) in zip(names, ROWS, strict=True):
        save(f"{text}\r\n\r\n", name)
    save("About the data", "README.md")
    with pytest.warns(DataWarning, match="README.md"):
        assert rows_of(tmp_path) == ROWS


@pytest.mark.parametrize(
    ("names", "line"), [(("train.txt", "test.txt"), "x"), (("1.txt", "2.txt"), "__label__a x")]
)
def test_splits_and_shards_are_not_classes(names, line, save, tmp_path, rows_of):
    for name in names:
        save(line, name)
    with pytest.raises(InputError, match=r"classes.*\.txt"):
        rows_of(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"), [("y.txt", "a\nb\n\n"), ("y.csv", "a\nb"), ("y.csv", "id,label\n1,a\n2,b")]
)
def test_labels_in_a_file_of_their_own(name, content, save):
    labels = save(content, name)
    corpus = read_corpus(save("one\rtwo\n3\n", "x"), ReadOptions(), training=True, labels=labels)
    assert (corpus.texts, corpus.labels) == (["one\ntwo", "3"], ["a", "b"])
    for texts in "1\n", "1\n2\n3\n4\n":
        with pytest.raises(InputError, match=r"[14] texts?.*[23] labels"):
            read_corpus(save(texts, "x"), ReadOptions(), training=True, labels=labels)


def test_a_list_of_files_is_read_in_its_order(save, rows_of):
    files = [save('text,label\n"one, two",a', "z.csv"), save("__label__b three", "a.txt")]
    assert rows_of(files) == ROWS


def test_a_lone_carriage_return_stays_in_its_line(save, rows_of, texts_of):
    assert texts_of(save("one\rtwo\nthree\n", "a.txt")) == ["one\ntwo", "three"]
    assert rows_of(save("__label__a one\rtwo\r\n", "a.txt")) == [("one\ntwo", "a")]


def test_fasttext_label_without_its_space_is_refused(save, rows_of):
    with pytest.raises(InputError, match=r"__label__a,one.*space"):
        rows_of(save("__label__a,one two\n__label__b,three\n", "a.txt"))


@pytest.mark.parametrize(("name", "pack"), [("a.csv", bytes), ("a.csv.gz", gzip.compress)])
def test_a_bad_byte_is_placed_and_can_be_replaced(name, pack, save, rows_of):
    path = save(pack(("text,label\n" + "\ufffd,a\n" * 5000).encode() + b"caf\xe9,b\n"), name)
    with pytest.raises(InputError, match=r'line 5,002.*encoding_errors="replace"'):
        rows_of(path)
    assert rows_of(path, encoding_errors="replace")[-1] == ("caf\ufffd", "b")


def test_one_bad_file_in_a_folder_is_not_blamed_on_all(save, tmp_path, rows_of):
    save("café", "a/1.txt")
    save(b"\ncaf\xe9", "b/2.txt")
    with pytest.raises(InputError, match=r"2\.txt.*line 2") as error:
        rows_of(tmp_path)
    assert "cp1252" not in str(error.value)


def test_workbook_with_merged_error_and_escaped_cells(tmp_path, rows_of):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    book.active.title, book.active.sheet_state = "old", "hidden"
    for row in [["text", "label"], ["stale", "a"]]:
        book.active.append(row)
    sheet = book.create_sheet("new")
    for row in [[], ["text", "label"], ["a_x005F_x000D_b", "a"], ["c"], ["d", "#N/A"]]:
        sheet.append([None, *row])
    sheet.merge_cells("C3:C4")
    book.active = sheet
    book.save(path)
    with pytest.warns(DataWarning, match="1 row.*no label"):
        assert rows_of(path) == [("a_x000D_b", "a"), ("c", "a")]
    assert rows_of(path, sheet="old") == [("stale", "a")]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"<fill><patternFill", b"<fill/><fill><patternFill"),
        (
            b"schemas.openxmlformats.org/spreadsheetml/2006/main",
            b"purl.oclc.org/ooxml/spreadsheetml/main",
        ),
    ],
)
def test_workbooks_from_other_programs(old, new, tmp_path, rows_of):
    book = openpyxl.Workbook()
    for row in [("text", "label"), *ROWS]:
        book.active.append(row)
    book.save(tmp_path / "a.zip")
    with zipfile.ZipFile(tmp_path / "a.zip") as a, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as b:
        for name in a.namelist():
            b.writestr(name, a.read(name).replace(old, new))
    assert rows_of(tmp_path / "b.xlsx") == ROWS


def test_a_workbook_of_excel_97_is_read(tmp_path, rows_of):
    book = xlwt.Workbook()
    sheet = book.add_sheet("rows")
    for row, cells in enumerate([("text", "a", "b"), ("é", 1, 0), ("y", False, True)]):
        for column, cell in enumerate(cells):
            sheet.write(row, column, cell)
    book.save(tmp_path / "a.xls")
    assert rows_of(tmp_path / "a.xls", label="a") == [("é", "1"), ("y", "False")]
    assert rows_of(tmp_path / "a.xls", label=["a", "b"]) == [("é", ["a"]), ("y", ["b"])]


def test_an_error_among_a_workbooks_tags_is_not_a_row_without_tags(tmp_path, rows_of):
    book = openpyxl.Workbook()
    for row in [("text", "label"), ("x", "a,b"), ("y", "#REF!")]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    with pytest.warns(DataWarning, match="1 row.*error"):
        assert rows_of(tmp_path / "a.xlsx", label_separator=",") == [("x", ["a", "b"])]
