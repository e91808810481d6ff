"""The audit's files, and the command that writes them."""

import csv
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from textclf_torch.data import read_corpus
from textclf_torch.errors import InputError
from textclf_torch.settings.data import ReadOptions

MARKUP = '</p><script>alert(1)</script><img src="x">'


def table(path):
    with open(path, encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def write(path, rows):
    records = [{"text": text, "label": label} for text, label in rows]
    if path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, records)))
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix == ".txt":
        path.write_text("\n".join(f"__label__{label}" * bool(label) + f" {t}" for t, label in rows))
    elif path.suffix == ".xlsx":
        with xlsxwriter.Workbook(path) as book:
            sheet = book.add_worksheet()
            for number, row in enumerate([("text", "label"), *rows]):
                sheet.write_row(number, 0, row)
    else:
        with path.open("w", newline="") as stream:
            csv.writer(stream).writerows([("text", "label"), *rows])
    return path


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["csv", "xlsx", "jsonl", "parquet", "txt"])
def test_row_counts_the_rows_that_were_skipped(audit, topics, suffix):
    # More than a chunk of skipped rows, so that the count must carry over.
    skipped = [("", "cat"), ("no label", ""), ("", ""), *[("left out", "junk")] * 2100]
    rows = topics(["cat", "dog"] * 30)
    rows[5], rows[50] = (rows[5][0], "cat"), (rows[50][0], "dog")
    rows[20:20] = skipped + [("text", "label")] * (suffix == "csv")
    audited = audit(write(Path(f"rows.{suffix}"), rows), exclude_labels=["junk"])
    suspects = table(audited.folder / "suspects.csv")[:2]
    assert {int(row["row"]) for row in suspects} == {5, len(rows) - 10}
    assert all(rows[int(row["row"])] == (row["text"], row["label"]) for row in suspects)
    first_line = 2 if suffix in ("csv", "xlsx") else 1
    assert all(int(row["line"]) == int(row["row"]) + first_line for row in suspects)


def test_row_starts_again_in_each_file_and_a_line_break_in_a_cell_is_no_row(audit, topics):
    rows = [(text.replace(" ", "\n", 1), label) for text, label in topics(["cat", "dog"] * 30)]
    rows[44] = rows[44][0], "dog"
    files = write(Path("a.csv"), rows[:40]), write(Path("b.csv"), rows[40:])
    worst = audit(tuple(map(str, files))).suspects[0]
    assert (Path(worst["file"]).name, worst["row"], worst["text"]) == ("b.csv", 4, rows[44][0])


def test_the_page_the_text_and_the_file_give_the_spreadsheets_number(audit, topics):
    rows = topics(["cat", "dog"] * 60)
    rows[44] = rows[44][0], "dog"
    rows[10:10] = [()] * 3
    audited = audit(rows)
    shown = 1 + Path("train.csv").read_text("utf-8").splitlines().index(",".join(rows[47]))
    assert table(audited.folder / "suspects.csv")[0]["line"] == str(shown) == "49"
    assert "row 49" in audited.summary()
    assert "row 49" in (audited.folder / "report.html").read_text("utf-8")


def test_the_random_sample_is_apart_from_the_hard_cases_and_serves_as_a_test_set(
    audit, sample, write_csv
):
    train, fresh = sample[:200], [text for text, _ in sample[200:]]
    new = ["", train[0][0], *fresh, *(text.upper() for text in fresh)]
    audited = audit(train, new, to_label=1000)
    drawn, hard = (table(audited.folder / name) for name in ("random_sample.csv", "to_label.csv"))
    assert list(drawn[0]) == ["line", "text", "label", "file", "row", "textclf_chosen"]
    assert len(drawn) == audited.findings["to_label"]["sample_rows"] == len(fresh) // 5
    assert sorted(row["text"].lower() for row in drawn + hard) == sorted(map(str.lower, fresh))
    assert all(new[int(row["line"]) - 2] == row["text"] and not row["label"] for row in drawn)
    # No model has a say in the sample, so it keeps its share of the hard cases.
    assert audit(train, new, model="naive_bayes", to_label=5).random_sample == audited.random_sample

    labelled = [(row | {"label": dict(sample)[row["text"]]}).values() for row in drawn]
    again = audit(train, new, test=write_csv("test.csv", labelled, list(drawn[0])))
    assert again.findings["leaks"]["test_rows"] == len(drawn)
    offered = {row["text"].lower() for row in again.to_label + again.random_sample}
    assert offered.isdisjoint(row["text"].lower() for row in drawn)


def test_in_a_file_for_each_class_row_is_the_line(audit, topics):
    Path("classes").mkdir()
    cats, dogs = ([text for text, _ in topics([name] * 30)] for name in ("cat", "dog"))
    Path("classes/cat.txt").write_text("\n".join(cats[1:]))
    Path("classes/dog.txt").write_text("\n".join([*dogs, "", cats[0]]))
    worst = audit("classes").suspects[0]
    assert (Path(worst["file"]).name, worst["row"]) == ("dog.txt", 31)


def test_no_cell_is_a_formula_and_the_texts_read_back(audit, topics):
    rows = [(f"=cmd|{text}", f"@{label}") for text, label in topics(["cat", "dog"] * 30)]
    new = [f"+{text}" for text, _ in topics(["cat"] * 5, seed=1)]
    audited = audit([*rows, (rows[0][0], "@dog")], new)
    for name in "suspects.csv", "duplicates.csv", "to_label.csv", "random_sample.csv":
        cells = [cell for row in table(audited.folder / name) for cell in row.values()]
        assert any(cell.startswith("'") for cell in cells)
        assert not any(cell.startswith(("=", "+", "-", "@")) for cell in cells)
    again = read_corpus(audited.folder / "suspects.csv", ReadOptions(), training=False)
    assert again.texts == [row["text"] for row in audited.suspects]


@pytest.mark.slow
def test_the_command_only_reads_and_its_list_joins_the_training_file(run, sample, write_csv):
    train = Path(write_csv("train.csv", sample[:200], ("body", "topic")))
    new = Path(write_csv("new.csv", [[text] for text, _ in sample[200:]], ["body"]))
    before = [(file.read_bytes(), file.stat().st_mtime_ns) for file in (train, new)]
    columns = "data.text=body", "data.label=topic"
    done = run("audit", "data.train=train.csv", "input=new.csv", *columns, folder="out")
    assert before == [(file.read_bytes(), file.stat().st_mtime_ns) for file in (train, new)]
    assert {file.name for file in Path().iterdir()} == {"train.csv", "new.csv", "out"}
    assert json.loads(done.read("audit.json"))["drift"]["significant"] is False
    assert "to_label.csv" in done.out

    listed, known = done.table("to_label.csv"), dict(sample)
    labelled = [(row | {"topic": known[row["body"]]}).values() for row in listed[:20]]
    write_csv("more.csv", labelled, list(listed[0]))
    again = run("audit", "data.train=[train.csv,more.csv]", *columns, folder="again")
    assert again.out.startswith("220 rows") and "input=FILE" in again.out
    repeated = run("audit", "--config-path", "out", folder="repeated")
    assert repeated.out.replace(str(repeated.folder), str(done.folder)) == done.out


@pytest.mark.parametrize("name", ["suspects.csv", "to_label.csv", "random_sample.csv"])
def test_a_file_with_an_outputs_name_is_not_overwritten(run, sample, write_csv, name):
    content = Path(write_csv(name, sample)).read_bytes()
    assert name in run("audit", f"data.train={name}", folder=".", status=1).err
    assert Path(name).read_bytes() == content


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.streaming=true", "data.streaming=true"),
        ("audit.to_label=5", "input"),
        ("audit.similarity=0.1", "from 0.5 to 1"),
        ("data.train=tiny.csv input=missing.csv", "missing.csv"),
        ("data.train=tiny.csv input=blank.csv", "blank.csv"),
        ("model=naive_bayes penalty.C=1", "penalty.C"),
        ("-m penalty.C=1,2", "sweep"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(run, overrides, message):
    Path("blank.csv").write_text('text\n""\n')
    Path("tiny.csv").write_text("text,label\nlost card,a\nlate parcel,b\n")
    assert message in run("audit", *overrides.split(), folder="out", status=1).err
    assert not Path("out").exists()


def test_a_failed_write_gives_the_folder_back(audit, sample, monkeypatch):
    def fail(*_):
        raise InputError("The disk is full.")

    monkeypatch.setattr("textclf_torch.report.audit_page.write_audit_report", fail)
    with pytest.raises(InputError, match="full"):
        audit(sample[:30])
    assert [file.name for file in Path().iterdir()] == ["train.csv"]


@pytest.mark.slow
def test_in_a_browser_text_stays_text_and_fits_a_phone(audit, topics, write_csv, browser):
    def marked(labels, seed):
        return [(f"{text} {MARKUP}", label + MARKUP) for text, label in topics(labels, seed)]

    rows = marked(["cat", "cat", "dog", "eel"] * 50, 0) + marked(["f" * 200], 1)
    rows[:200:4] = [(text, MARKUP) for text, _ in rows[:200:4]]
    rows += [(text, "eel" + MARKUP) for text, _ in rows[2:42:4]]
    test = write_csv("<b>test.csv", rows[:9] + marked(["dog"] * 9, 2))
    audited = audit(rows, [text for text, _ in marked(["owl"] * 40, 3)], test=test, similarity=0.95)
    report = (audited.folder / "report.html").absolute().as_uri()
    page, requests = browser.new_page(viewport={"width": 360, "height": 700}), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(report)
    page.evaluate("document.querySelectorAll('details').forEach(box => box.open = true)")
    assert page.locator("script, img").count() == 0
    for section in "suspects", "duplicates", "leaks", "confused", "to_label":
        assert MARKUP in page.inner_text(f"#{section}")
    assert "<b>test.csv" in page.inner_text("#leaks") and "owl" in page.inner_text("#drift")
    assert page.locator("#learning_curve svg .interval").count() == 4
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert requests == [report]
