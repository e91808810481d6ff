"""Tables and folders as other tools export them."""

import json
import mailbox
from email.message import EmailMessage

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from textclf_torch import train
from textclf_torch.errors import DataWarning, InputError

ROWS = [("late parcel", "delivery"), ("wrong fee", "billing")]


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet", "rows.feather"])
def test_a_dotted_path_leads_into_nested_values(save, rows_of, name):
    records = [
        {"in": {"text": a}, "votes": [{"tag": b}], "a": {"b": "x"}, "a.b": b} for a, b in ROWS
    ]
    path = save(lines(*records), name)
    write = {".parquet": pa.parquet.write_table, ".feather": pa.feather.write_feather}
    write.get(path.suffix, lambda *_: None)(pa.Table.from_pylist(records), path)
    for label in "votes.0.tag", "Votes.-1.tag", "a.b":
        assert rows_of(path, text="in.text", label=label) == ROWS
    with pytest.raises(InputError, match=r'no column "in\.body"'):
        rows_of(path, text="in.body", label="a.b")


def test_where_keeps_some_rows_and_counts_the_others(save, rows_of, tmp_path):
    path = save("text,label,state\nlate parcel,delivery,Done\nhm,x,open\nwrong fee,billing,3.0\n")
    with pytest.warns(DataWarning, match='1 row.*"state"'):
        assert rows_of(path, where={"state": ["done", 3]}) == ROWS
    run = tmp_path / "run"
    assert not train.main(
        [f"data.train={path}", "data.where={state:[done,3]}", f"hydra.run.dir={run}"]
    )
    assert json.loads((run / "metrics.json").read_text("utf-8"))["data"]["labels"] == [
        "billing",
        "delivery",
    ]


def test_columns_of_names_are_tags_or_one_class(save, rows_of):
    path = save("text,a,b\none,red,big\ntwo,blue,\n")
    assert rows_of(path, label=["a", "b"]) == [("one", ["red", "big"]), ("two", ["blue"])]
    assert rows_of(path, label=["a", "b"], multilabel=False) == [
        ("one", "red/big"),
        ("two", "blue"),
    ]
    with pytest.warns(DataWarning, match='2 columns.*"label"'):
        repeated = rows_of(save("text,label,label\none,red,big\ntwo,blue,\n"))
    assert repeated == [("one", ["red", "big"]), ("two", ["blue"])]


@pytest.mark.parametrize(
    "cells", ["y,n\nb,n,y", "x,\nb,,x", "0.3,0.7\nb,0.1,0.2", "1,0\nb,1,maybe"]
)
def test_marks_and_scores_in_label_columns_are_not_tags(save, rows_of, cells):
    with pytest.raises(InputError, match=r"`label`.*0 and 1"):
        rows_of(save(f"text,a,b\na,{cells}\n"), label=["a", "b"])


def test_only_accepted_and_submitted_answers_count(save, rows_of):
    answers = [*((*row, "accept") for row in ROWS), ("a", "b", "reject"), ("a", "b", "ignore")]
    records = ({"text": a, "label": b, "answer": c, "_view_id": "x"} for a, b, c in answers)
    with pytest.warns(DataWarning, match="2 rows.*accept"):
        assert rows_of(save(lines(*records), "a.jsonl")) == ROWS
    status = ["discarded", "submitted", "submitted"]
    records = ({"text": a, "l": ["x", b, b], "l.status": status} for a, b in ROWS)
    assert rows_of(save(lines(*records), "b.jsonl"), label="l") == ROWS
    cells = "".join(f'{a},"{[a, b, b]}","{status}"\n' for a, b in ROWS)
    assert rows_of(save(f"text,l,l.status\n{cells}"), label="l") == ROWS


@pytest.mark.parametrize("third", ["", '"{""ImportId"":""a""}",b,c,d\n'])
def test_a_surveys_second_header_is_skipped(save, rows_of, third):
    body = "".join(f"2024-03-01,{a},{b},3\n" for a, b in ROWS * 3)
    path = save(f"day,text,label,score\nStart,What went wrong?,Which team?,Rate us\n{third}{body}")
    with pytest.warns(DataWarning, match="Start.*header"):
        assert rows_of(path) == ROWS * 3


def test_a_first_row_with_unknown_numbers_is_not_a_header(save, rows_of):
    body = "".join(f"{a},{b},1,2\n" for a, b in ROWS * 3)
    assert len(rows_of(save(f"text,label,x,y\nhello,other,NA,null\n{body}"))) == 7
    assert len(rows_of(save(f"text,label,x,y\nhello,billing,unknown,free\n{body}"))) == 7


def message(text, **how):
    mail = EmailMessage()
    mail["Subject"] = "Café"
    mail.set_content(text, **how)
    mail.add_attachment(b"secret", maintype="application", subtype="pdf")
    return mail


def test_mail_is_its_subject_and_decoded_body(save, rows_of, texts_of, tmp_path):
    html = "<style>p {}</style><p>wrong <b>fee</b></p>"
    mails = message("late parcel", cte="base64", charset="latin-1"), message(html, subtype="html")
    (tmp_path / "boxes").mkdir()
    for mail, (_, label) in zip(mails, ROWS, strict=True):
        save(bytes(mail), f"files/{label}/1.eml")
        box = mailbox.mbox(tmp_path / "boxes" / f"{label}.mbox")
        box.add(mail), box.add(mail), box.close()
    expected = sorted((f"Café\n{text}", label) for text, label in ROWS)
    assert sorted(rows_of(tmp_path / "files")) == expected
    assert sorted(rows_of(tmp_path / "boxes")) == sorted(expected * 2)
    assert texts_of(tmp_path / "boxes" / "billing.mbox") == ["Café\nwrong fee"] * 2
    with pytest.raises(InputError, match=r"not\.mbox.*From"):
        texts_of(save("hello\n", "not.mbox"))


@pytest.mark.parametrize(("name", "kind"), [("{}/x.json", r"x\.json.*table"), ("{}.yml", "YAML")])
def test_structured_files_in_a_folder_are_not_texts(save, rows_of, tmp_path, name, kind):
    for label in "ab":
        save("{}", "data/" + name.format(label))
    save("a text", "data/" + name.format("a").replace(".json", ".txt").replace(".yml", ".txt"))
    with pytest.raises(InputError, match=kind):
        rows_of(tmp_path / "data")


def test_a_saved_data_set_gives_its_class_names(save, rows_of, tmp_path):
    names = {"names": ["billing", "delivery"], "_type": "ClassLabel"}
    save(json.dumps({"features": {"label": names}}), "all/train/dataset_info.json")
    save(json.dumps({"_data_files": [{"filename": "a.arrow"}]}), "all/train/state.json")
    save("{}", "all/dataset_dict.json")
    table = pa.table({"text": [text for text, _ in ROWS], "label": [1, 0]})
    with pa.ipc.new_stream(tmp_path / "all/train/a.arrow", table.schema) as writer:
        writer.write_table(table)
    assert rows_of(tmp_path / "all/train") == ROWS
    with pytest.raises(InputError, match=r"splits.*train"):
        rows_of(tmp_path / "all")


def test_apostrophes_as_quotes_are_pointed_out(save, rows_of):
    path = save('a;\'"Help", I wrote; twice\'\nb;"Not again": late\n')
    with pytest.raises(InputError, match='`quote="\'"`'):
        rows_of(path, columns=["label", "text"], delimiter=";")


@pytest.mark.parametrize(
    "rest",
    [
        "Content-Type: text/plain; name*\n\nlate parcel",
        "Content-Type: text/html; charset=nonsense\n\n<![ x]>late <![foo bar]>parcel",
        "Content-Type: multipart/mixed; boundary=never\n\nlate parcel",
        "Content-Type: multipart/alternative; boundary=b\n\n--b\n\n\n"
        "--b\nContent-Type: text/html\n\nlate parcel\n--b--",
    ],
)
def test_malformed_mail_keeps_its_body(save, texts_of, rest):
    assert texts_of(save(f"Subject: Hi\n{rest}\n", "one.eml")) == ["Hi\nlate parcel"]


def test_a_bodys_line_that_starts_with_from_starts_no_message(save, texts_of):
    mail = "From a Mon Mar  4 10:00:00 2024\nSubject: Hi\n\nOk.\n\nFrom now on we pay.\nBye\n\n"
    # Python's mailbox keeps one more blank line on Windows.
    texts = [text.replace("\n\n\n", "\n\n") for text in texts_of(save(mail * 2, "a.mbox"))]
    assert texts == ["Hi\nOk.\n\nFrom now on we pay.\nBye"] * 2
