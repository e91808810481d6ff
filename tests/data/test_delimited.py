import csv
import gzip
import unicodedata

import pytest

from textclf_torch._core import limits
from textclf_torch.errors import DataWarning, InputError

CLEAN = 'text,label\n"Late, again",délai\n"Say ""hi""\nCafé",ok\nFine,ok\n'
ROWS = [("Late, again", "délai"), ('Say "hi"\nCafé', "ok"), ("Fine", "ok")]


def delimited_by(delimiter):
    return CLEAN.replace(",", delimiter).replace(f"Late{delimiter}", "Late,")


AS_PEOPLE_SAVE_IT = {
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final line end": CLEAN.rstrip(),
    "semicolons": delimited_by(";"),
    "tabs": delimited_by("\t"),
    "pipes": delimited_by("|"),
    "spaces after commas": delimited_by(", "),
    "excel's sep line": "sep=;\n" + delimited_by(";"),
    "blank rows": "\n,\n" + CLEAN.replace("Fine", "\n,\n  \n,,,\nFine") + "\n\n",
    "header case and spaces": CLEAN.replace("text,label", " Text ,LABEL\xa0"),
    "spaces round labels": CLEAN.replace(",ok", ", ok "),
    "nfd": unicodedata.normalize("NFD", CLEAN),
    "trailing separators": 'text,label,\n"Late, again",délai,\n"Say ""hi""\nCafé",ok,\nFine,ok,\n',
    "other columns": ',label,x,text\n0,délai,,"Late, again"\n1,ok,,"Say ""hi""\nCafé"\n2,ok,,Fine',
}


@pytest.mark.parametrize("content", AS_PEOPLE_SAVE_IT.values(), ids=AS_PEOPLE_SAVE_IT)
def test_untidy_file_equals_the_clean_one(content, save, rows_of):
    assert rows_of(save(content)) == ROWS


@pytest.mark.parametrize("name", ["A.CSV", "a.txt", "export", "my [1] (données) 数据.csv"])
def test_file_name_does_not_matter(name, save, rows_of):
    assert rows_of(save(CLEAN, name)) == ROWS
    assert rows_of(save(gzip.compress(CLEAN.encode()), name + ".GZ")) == ROWS


def test_title_above_the_header_is_skipped_and_named(save, rows_of):
    with pytest.warns(DataWarning, match='"Ticket export".*row 4'):
        assert rows_of(save("Ticket export\nMade,Monday\n\n" + CLEAN)) == ROWS


def test_a_value_is_not_taken_for_the_header(save, texts_of):
    with pytest.raises(InputError, match="found: body, kind"):
        texts_of(save("body,kind\nhello,text\nbye,image\n"))


def test_values_stay_text(save, rows_of):
    values = ["NA", "None", "null", "007", "1.0", "nan", "TRUE", "[spam]", "'quoted'", "-1"]
    path = save("text,label\n" + "".join(f"{value},{value}\n" for value in values))
    assert rows_of(path) == [(value, value) for value in values]


def test_200_kb_cell_is_read_whole(save, rows_of):
    assert rows_of(save(f"text,label\n{'a b ' * 50_000},x\n")) == [("a b " * 50_000, "x")]


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", "text,label\n{},x\n"), ("a.jsonl", '{{"text": "{}", "label": "x"}}')],
)
def test_text_past_the_limit_is_refused(name, content, save, rows_of, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TEXT_CHARACTERS", 1000)
    with pytest.raises(InputError, match="1,000 characters"):
        rows_of(save(content.format("a" * 1001), name))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_need_the_option(encoding, save, rows_of):
    path = save(CLEAN.encode(encoding))
    with pytest.raises(InputError, match=r"rows\.csv.*utf-8.*`encoding="):
        rows_of(path)
    assert rows_of(path, encoding=encoding) == ROWS


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("header", [False, True])
def test_columns_name_a_file_with_or_without_a_header(delimiter, header, save, rows_of):
    content = delimited_by(delimiter)
    path = save(content if header else content.partition("\n")[2], "rows")
    assert rows_of(path, columns=["text", "label"]) == ROWS


def test_stray_quotes_in_a_tsv_are_text(save, rows_of):
    path = save('ham\t"Hi" he said, and left\nspam\t"Win, now\nham\tok, bye\n', "messages")
    expected = [('"Hi" he said, and left', "ham"), ('"Win, now', "spam"), ("ok, bye", "ham")]
    with pytest.warns(DataWarning, match="quoting=.none"):
        assert rows_of(path, columns=["label", "text"]) == expected
    assert rows_of(path, columns=["label", "text"], quoting="none") == expected


@pytest.mark.parametrize(
    "content",
    [
        'label,text\na,"open\nb,middle\na,5 feet 2"\nb,end\n',
        'label\ttext\na\t"open\nb\t5 feet 2"\nb\tend\n',
        'text,label\n"open,a\nmiddle,b\n5 feet 2",a\nend,b\n',
    ],
)
def test_rows_between_two_stray_quotes_do_not_merge_in_silence(content, save, rows_of):
    path = save(content)
    with pytest.warns(DataWarning, match=r"rows\.csv.*lines.*quoting=.none"):
        rows_of(path)
    assert len(rows_of(path, quoting="none")) == content.count("\n") - 1
    assert len(rows_of(path, quoting="csv")) == 2


def test_spilled_text_is_counted(save, rows_of):
    with pytest.warns(DataWarning, match=r"unnamed columns.*2 rows.*row 3"):
        assert len(rows_of(save("label,text,,\na,x,,\nb,y,z,\na,p,,q\n"))) == 3


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, r"rows\.csv.*empty"),
        ("text,label\n", {}, "no rows"),
        ("body;stars\nx;1\n", {}, r'"text" or "label" \(found: body, stars\).*`text='),
        ("Export\ntext,stars\nx,1\n", {}, r"found: text, stars\).*`label="),
        ("ham,hello\n", {}, r"`columns="),
        ("text,text,label\nx,a,b\n", {}, '2 columns.*"text"'),
        ('text,label\n"a\nb",x\n"open,y\nmore,z\n', {}, r"line 4.*quoting=.none"),
        ("a,b\n", {"columns": ["id", "text", "label"]}, "`columns`.*3.*2"),
        ("text,label\nx,\n", {}, "1 row.*no label"),
        (CLEAN, {"label": "Text"}, "`text`.*`label`"),
        (CLEAN, {"encoding": "utf-9"}, "`encoding=.utf-9"),
        (CLEAN, {"quoting": "maybe"}, "auto, csv, none"),
        (CLEAN, {"delimiter": "::"}, "`delimiter`"),
        (
            CLEAN,
            {"label_separator": ",", "multilabel": False},
            "`multilabel=False`.*`label_separator`",
        ),
        (CLEAN, {"label": ["label", "label"]}, '"label".*"délai".*`multilabel=False`'),
    ],
)
def test_mistakes_name_their_cause(content, options, message, save, rows_of):
    with pytest.raises(InputError, match=message):
        rows_of(save(content), **options)


@pytest.mark.parametrize("line", ["sep=~", "\ufeffSEP=~", '"sep=~"', "sep=~~"])
@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_a_sep_line_declares_any_delimiter(save, rows_of, texts_of, line, name):
    path = save(f"{line}\r\ntext~label\r\nlate, again~a\r\n", name)
    assert rows_of(path) == [("late, again", "a")]
    assert texts_of(path) == ["late, again"]
    assert rows_of(save(f"{line}\nlate~a\n", name), columns=["text", "label"]) == [("late", "a")]


def test_reading_neither_changes_nor_obeys_the_programs_limit_on_a_cell(save, rows_of):
    before = csv.field_size_limit(10)
    try:
        assert rows_of(save(f"text,label\n{'x' * 200_000},a\n")) == [("x" * 200_000, "a")]
        assert csv.field_size_limit() == 10
    finally:
        csv.field_size_limit(before)


def test_the_fence_of_a_code_block_is_not_a_row(save, rows_of):
    with pytest.warns(DataWarning, match="```csv.*row 2"):
        assert rows_of(save("```csv\ntext,a,b\nx,1,0\ny,0,1\n```\n"), label=["a", "b"]) == [
            ("x", ["a"]),
            ("y", ["b"]),
        ]
