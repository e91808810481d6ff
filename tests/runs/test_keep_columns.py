import csv
import datetime as dt
import io
import json
import sys
from decimal import Decimal
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from textclf_torch import load, runs

OURS = ["predicted", "confidence", "no_known_feature"]
PARCEL = "Where is my parcel?"
NOON = dt.datetime(2024, 2, 29, 12, 30)


@pytest.fixture
def keep(run, trained, monkeypatch):
    """Batches have two rows, so that columns and types change between them."""
    monkeypatch.setattr("textclf_torch.model.model._BATCH_ROWS", 2)

    def keep(source, target, *overrides, status=0):
        request = f"model={trained.folder}", f"input={source}", f"output={target}"
        return run("predict", *request, "keep_columns=true", *overrides, status=status)

    return keep


def write_jsonl(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def table(path):
    """Return the header and the rows, read without this package's readers."""
    if path.endswith(".xlsx"):
        cells = list(openpyxl.load_workbook(path).active.iter_rows())
        assert not [
            cell for row in cells for cell in row if cell.data_type == "f" or cell.hyperlink
        ]
        return [[cell.value for cell in row] for row in cells]
    if path.endswith((".parquet", ".arrow", ".feather")):
        written = pq.read_table(path) if ".parquet" in path else pa.ipc.open_file(path).read_all()
        return [written.column_names, *(list(row.values()) for row in written.to_pylist())]
    with open(path, encoding="utf-8", newline="") as stream:
        if path.endswith(".jsonl"):
            records = [json.loads(line, parse_constant=pytest.fail) for line in stream]
            return [list(records[0]), *(list(record.values()) for record in records)]
        return list(csv.reader(stream, delimiter="\t" if path.endswith(".tsv") else ","))


def theirs(path):
    return [row[: -len(OURS)] for row in table(path)]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet", "arrow", "feather", "xlsx"])
def test_text_cells_come_back_as_they_were(keep, trained, write_csv, suffix):
    rows = [
        ["007", PARCEL, " padded "],
        ["1e5", 'I was charged\ttwice,\n"again"', "cafe\u0301 中文"],
        ["2024-01-02", "NA", "https://example.com"],
        ["-5", "refund", "<r>rich</r>"],
        ["TRUE", "my password", "{=A1}"],
    ]
    keep(write_csv("in.csv", rows, ("id", "text", "note")), f"out.{suffix}")
    header, *written = table(f"out.{suffix}")
    assert header == ["id", "text", "note", *OURS] and [row[:3] for row in written] == rows
    texts, model = [row[1] for row in rows], load(trained.folder)
    assert [row[3] for row in written] == model.predict(texts).tolist()
    confidences = [float(row[4]) for row in written]
    assert confidences == pytest.approx(model.predict_proba(texts).max(1), abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet", "xlsx"])
def test_no_cell_becomes_a_formula(keep, suffix):
    cells = ["=1+1", "+A1", "-A1", "@SUM(A1)"]
    write_jsonl("in.jsonl", [{"text": PARCEL, "=head": cell} for cell in cells])
    keep("in.jsonl", f"out.{suffix}")
    mark = "'" if suffix in ("csv", "tsv") else ""
    assert [row[1] for row in table(f"out.{suffix}")] == [mark + c for c in ["=head", *cells]]
    keep(f"out.{suffix}", "back.jsonl")
    assert [row[1] for row in table("back.jsonl")] == ["=head", *cells]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "xlsx"])
def test_a_clash_of_names_loses_nothing(keep, write_csv, suffix):
    header = ["text", "predicted", "input_predicted", "note", "note", "note_2"]
    rows = [[PARCEL, "a", "b", "c", "d", "e"]]
    result = keep(write_csv("in.csv", rows, header), f"out.{suffix}")
    header[1] = "input_input_predicted"
    header[4] = "note" if suffix in ("csv", "xlsx") else "note_3"
    assert theirs(f"out.{suffix}") == [header, *rows] and "input_input_predicted" in result.err


def test_unnamed_and_spilled_cells_are_kept(keep):
    Path("in.csv").write_text(",text\n0,late\n1,fee\n2,late, and broken\n")
    keep("in.csv", "out.csv")
    expected = [["", "text", ""], ["0", "late", ""], ["1", "fee", ""], ["2", "late", " and broken"]]
    assert theirs("out.csv") == expected


@pytest.fixture
def typed():
    columns = {
        "text": pa.array([PARCEL, None, "refund"], pa.large_string()),
        "small": pa.array([1, None, -3], pa.int8()),
        "id": pa.array([2**63 + 1, 2, 3], pa.uint64()),
        "share": pa.array([0.5, float("nan"), float("inf")], pa.float32()),
        "price": pa.array([Decimal("1.10"), None, Decimal("-2.00")]),
        "flag": [True, False, None],
        "day": [NOON.date(), dt.date(1850, 1, 1), None],
        "at": pa.array([NOON, None, None], pa.timestamp("ns")),
        "zoned": pa.array([NOON, None, None], pa.timestamp("us", "UTC")),
        "tags": [["a", "b"], [], None],
        "nested": [{"x": 1}, None, {"x": None}],
        "kind": pa.array(["a", "b", "a"]).dictionary_encode(),
        "fine": pa.array([1, None, None], pa.timestamp("ns")),
    }
    pq.write_table(pa.table(columns), "in.parquet")
    return pq.read_table("in.parquet")


def test_parquet_keeps_its_schema_and_values(keep, typed):
    keep("in.parquet", "out.parquet", "top_k=1")
    written = pq.read_table("out.parquet")
    kept = written.select(typed.column_names)
    assert kept.schema == typed.schema
    pd.testing.assert_frame_equal(kept.to_pandas(), typed.to_pandas())
    assert list(map(str, written.schema.types[-5:])) == [
        "string",
        "double",
        "bool",
        "string",
        "double",
    ]


def test_other_formats_keep_the_types_that_they_have(keep, typed):
    zoned, fine = "2024-02-29T12:30:00+00:00", "1970-01-01 00:00:00.000000001"
    keep("in.parquet", "out.jsonl")
    _, first, second, third = theirs("out.jsonl")
    assert first[1:8] == [1, 2**63 + 1, 0.5, "1.10", True, "2024-02-29", NOON.isoformat()]
    assert first[8:] == [zoned, ["a", "b"], {"x": 1}, "a", fine]
    assert (second[3], third[3]) == (None, "inf")
    keep("in.parquet", "out.xlsx")
    _, first, second, _ = theirs("out.xlsx")
    assert first[1:8] == [1, str(2**63 + 1), 0.5, 1.1, True, dt.datetime(2024, 2, 29), NOON]
    assert first[8:] == [zoned, '["a", "b"]', '{"x": 1}', "a", fine] and second[6] == "1850-01-01"


def test_pandas_gets_its_index_and_types_back(keep):
    frame = pd.DataFrame({"text": [PARCEL] * 3, "n": pd.array([1, None, 3], "Int64")}, list("xyz"))
    frame.to_parquet("in.parquet")
    keep("in.parquet", "out.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet").drop(columns=OURS), frame)


def test_a_workbook_keeps_its_cells_types(keep):
    rows = [
        ["text", "n", "when", "flag", "mixed", "time"],
        [PARCEL, 1, dt.datetime(2024, 1, 2), True, "007", dt.time(9, 30)],
        [404, 2, None, False, 7, None],
        ["refund", 2.5, NOON, None, None, None],
    ]
    book = openpyxl.Workbook()
    for row in [["A title"], *rows]:
        book.active.append(row)
    book.save("in.xlsx")
    keep("in.xlsx", "out.xlsx")
    assert repr(theirs("out.xlsx")) == repr(rows)
    keep("in.xlsx", "out.parquet")
    written = pq.read_table("out.parquet").to_pydict()
    assert written["when"] == [row[2] for row in rows[1:]] and written["n"] == [1, 2, 2.5]
    assert written["mixed"] == ["007", "7", None] and written["flag"] == [True, False, None]


def test_json_rows_may_bring_new_keys_and_types_late(keep):
    records = [
        {"text": PARCEL, "n": 1, "id": 2**60 + 1, "tags": [], "empty": {}, "huge": 10**30},
        {"text": "fee", "n": None, "id": 1, "tags": None},
        {"text": "\ud83d\0", "n": 0.5, "id": 0.5, "tags": ["a"], "late": {"k": [1]}},
    ]
    write_jsonl("in.jsonl", records)
    keep("in.jsonl", "out.jsonl")
    rows = map(json.loads, Path("out.jsonl").read_text("utf-8").splitlines())
    assert repr([dict(list(row.items())[: -len(OURS)]) for row in rows]) == repr(records)
    keep("in.jsonl", "out.parquet")
    written = pq.read_table("out.parquet").to_pydict()
    assert written["n"] == [1, None, 0.5] and written["id"] == [str(2**60 + 1), "1", "0.5"]
    assert written["tags"] == [[], None, ["a"]] and written["late"] == [None, None, {"k": [1]}]
    assert (written["empty"][0], written["huge"][0]) == ("{}", str(10**30))
    keep("in.jsonl", "out.xlsx")
    assert table("out.xlsx")[3][0].startswith("\\ud83d")


@pytest.mark.parametrize("batch_rows", [2, 8192])
def test_a_new_key_on_each_row_makes_no_square_table(keep, monkeypatch, batch_rows):
    monkeypatch.setattr("textclf_torch.model.model._BATCH_ROWS", batch_rows)
    write_jsonl("in.jsonl", [{"text": PARCEL, f"key {n}": n} for n in range(1100)])
    keep("in.jsonl", "out.jsonl")
    rows = map(json.loads, Path("out.jsonl").read_text("utf-8").splitlines())
    assert [list(row) for row in rows] == [["text", f"key {n}", *OURS] for n in range(1100)]
    for suffix in "csv", "parquet":
        error = keep("in.jsonl", f"out.{suffix}", status=1).err
        assert "1,000" in error and ".jsonl" in error


def test_rows_that_share_many_keys_are_kept(keep):
    write_jsonl("in.jsonl", [{"text": PARCEL} | {f"key {n}": n for n in range(3000)}] * 3)
    keep("in.jsonl", "out.csv")
    assert [len(row) for row in theirs("out.csv")] == [3001] * 4


def test_nested_objects_with_ever_new_keys_are_stored_as_json(trained):
    counts = [{"words": [{f"word {n}": n}]} for n in range(1100)]
    write_jsonl("in.jsonl", [{"text": PARCEL, "counts": cell} for cell in counts])
    runs.predict(trained.folder, "in.jsonl", "out.parquet", keep_columns=True)
    assert list(map(json.loads, pq.read_table("out.parquet")["counts"].to_pylist())) == counts


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_polars_categories_are_kept(keep, suffix):
    def batch(names):
        kinds = pa.DictionaryArray.from_arrays(
            pa.array([0, 1], pa.uint32()), pa.array(names, pa.string_view())
        )
        tags = pa.LargeListArray.from_arrays([0, 1, 2], kinds)
        texts = pa.array([PARCEL, "I was charged twice"], pa.string_view())
        return pa.record_batch({"text": texts, "kind": kinds, "tags": tags})

    with pa.ipc.new_stream("in.arrow", batch(["a", "b"]).schema) as writer:
        writer.write(batch(["a", "b"]))
        writer.write(batch(["c", "d"]))
    keep("in.arrow", f"out.{suffix}", "keep=billing")
    assert [row[1:] for row in theirs(f"out.{suffix}")[1:]] == [["b", ["b"]], ["d", ["d"]]]


@pytest.mark.parametrize("suffix", ["orc", "pkl", "xml", "csv.zip", "arrow.gz"])
def test_csv_is_never_written_under_another_formats_name(keep, write_csv, suffix):
    source = write_csv("in.csv", [[PARCEL]], ["text"])
    assert "cannot be written" in keep(source, f"out.{suffix}", status=1).err


def test_several_files_are_joined_by_column_name(keep, write_csv):
    write_csv("a.csv", [("1", PARCEL)], ("id", "text"))
    write_jsonl("b.jsonl", [{"text": "fee", "team": "x", "id": 2}])
    keep("[a.csv,b.jsonl]", "out.jsonl")
    assert theirs("out.jsonl") == [["id", "text", "team"], ["1", PARCEL, None], [2, "fee", "x"]]


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_a_table_with_no_rows_keeps_its_columns(keep, write_csv, suffix):
    keep(write_csv("in.csv", [], ("id", "text")), "empty.parquet")
    keep("empty.parquet", f"out.{suffix}")
    assert table(f"out.{suffix}") == [["id", "text", *["input_" + name for name in OURS], *OURS]]


def test_lines_folders_and_pipes_keep_what_they_have(keep, monkeypatch):
    Path("mail/late").mkdir(parents=True)
    Path("mail/late/1.txt").write_text(PARCEL)
    keep("mail", "out.csv")
    assert theirs("out.csv") == [["text", "label", "file"], [PARCEL, "late", "late/1.txt"]]
    with open("mail/late/1.txt") as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        keep("-", "out.parquet")
    keep("mail/late/1.txt", "out.jsonl")
    assert theirs("out.parquet") == theirs("out.jsonl") == [["text"], [PARCEL]]


def test_several_labels_stay_a_list_when_the_first_rows_abstain(tagged, write_csv):
    write_csv("in.csv", [[PARCEL]], ["text"])
    runs.predict(tagged.folder, "in.csv", "out.parquet", min_confidence=1.0)
    written = pq.read_table("out.parquet")
    assert written.column_names == OURS and written.schema[0].type == pa.list_(pa.string())
    assert written["predicted"].to_pylist() == [None]


def test_what_cannot_be_written_is_refused_and_leaves_the_earlier_file(
    keep, write_csv, monkeypatch
):
    Path("out.xlsx").write_text("earlier")
    write_csv("in.csv", [[PARCEL], ["fee"], ["long " * 7000]], ["text"])
    assert "32,767 characters" in keep("in.csv", "out.xlsx", "overwrite=true", status=1).err
    monkeypatch.setattr("textclf_torch.data.writers.workbook.MAX_ROWS", 2)
    assert "2 rows" in keep("in.csv", "out.xlsx", "overwrite=true", status=1).err
    monkeypatch.setitem(sys.modules, "xlsxwriter", None)
    assert "pip install '.[excel]'" in keep("in.csv", "out.xlsx", status=1).err
    assert Path("out.xlsx").read_text("utf-8") == "earlier"
    assert ".jsonl" in keep("in.csv", "out.json", status=1).err
    assert "id_column" in keep("in.csv", "out.csv", "id_column=text", status=1).err
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    assert "pipe" in keep("[in.csv,-]", "out.csv", status=1).err
