"""Reading texts as buffers gives the rows and the errors of reading them as strings."""

import json
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from textclf_torch._kernels.packed_texts import PackedTexts
from textclf_torch.data import ReadOptions
from textclf_torch.data.readers import json_records
from textclf_torch.data.readers.request import ColumnRequest
from textclf_torch.data.reading import iter_batches, iter_unlabelled
from textclf_torch.errors import InputError

TEXTS = ["plain", "", None, "cafe\u0301\r\nbar\r", "酒店 👩", "nul\0"]


def batches(name, other=(), **options):
    reading = ReadOptions(**options)
    other = dict.fromkeys(other, "id_column")
    request = ColumnRequest(reading.text_columns, other=other, keep_blank=True, packed=True)
    return list(iter_batches(Path(name), reading, request))


def outcome(read):
    try:
        return [
            row
            for batch in read()
            for row in zip(batch.texts, *batch.columns.values(), strict=True)
        ]
    except InputError as error:
        return str(error)


def assert_same(name, other=(), **options):
    roles = dict.fromkeys(other, "id_column")
    expected = outcome(lambda: iter_unlabelled(name, ReadOptions(**options), roles, 100))
    assert outcome(lambda: batches(name, other, **options)) == expected
    return expected


def is_packed(name, other=(), **options):
    return all(isinstance(batch.texts, PackedTexts) for batch in batches(name, other, **options))


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
@pytest.mark.parametrize("kind", ["string", "large_string", "binary", "string_view", "dictionary"])
def test_every_arrow_type_of_text_stays_packed(suffix, kind):
    column = pa.array(TEXTS).dictionary_encode() if kind == "dictionary" else pa.array(TEXTS, kind)
    table = pa.table({"Text": column, "id": range(len(TEXTS))})
    pq.write_table(table, "a.parquet")
    with pa.ipc.new_file("a.arrow", table.schema) as writer:
        writer.write_table(table, 4)
    assert assert_same(f"a.{suffix}", ["id"])[3] == ("café\nbar\n", "3")
    assert is_packed(f"a.{suffix}", ["id"])


def test_nested_joined_and_other_columns():
    rows = [{"meta": {"Body": text, "n": 1.0}, "tags": [text], "title": "t"} for text in TEXTS]
    pq.write_table(pa.Table.from_pylist([*rows, {"title": "no meta"}]), "a.parquet")
    for text in "meta.body", "meta.n", "tags.0", ["title", "meta.body"], "tags", "meta", "missing":
        assert_same("a.parquet", text=text)
    assert_same("a.parquet", ["title"], text="title")
    assert is_packed("a.parquet", text="meta.body")


@pytest.mark.parametrize("kind", [pa.binary(), pa.string()])
def test_bytes_that_are_not_utf8_are_refused(kind):
    pq.write_table(pa.table({"text": pa.array([b"fine", b"caf\xe9"]).view(kind)}), "a.parquet")
    assert "a.parquet" in assert_same("a.parquet")


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_the_limit_counts_characters(name, monkeypatch):
    monkeypatch.setattr("textclf_torch._core.limits.MAX_TEXT_CHARACTERS", 5)
    for text, is_refused in ("酒" * 5, False), ("a" * 6, True):
        pq.write_table(pa.table({"text": ["a", text]}), "a.parquet")
        Path("a.jsonl").write_text(f'{{"text": "a"}}\n{json.dumps({"text": text})}\n')
        assert ("5 characters" in assert_same(name)) == is_refused


def test_plain_json_lines_stay_packed():
    rows = [{"id": n, "text": text or "", "any": [n, "a"][n % 2]} for n, text in enumerate(TEXTS)]
    Path("a.jsonl").write_bytes("\r\n".join(map(json.dumps, rows)).encode())
    assert assert_same("a.jsonl", ["id"])[3] == ("café\nbar\n", "3")
    assert is_packed("a.jsonl", ["id"])
    Path("a.jsonl").write_bytes("\r".join(map(json.dumps, rows)).encode())
    assert len(assert_same("a.jsonl")) == len(rows)


ODD_LINES = [
    *(b"", b"  ", b"{}", b'{"text": null, "id": null}', b'{"TEXT": "upper", "id": 1}'),
    *(b'{"text": 1.0, "id": 1.0}', b'{"text": "a", "id": "007"}', b'{"text": "a", "id": true}'),
    *(
        b'{"text": "\\ud83d", "id": 1}',
        b'{"text": "\\udc00", "id": 1}',
        b' {"text": "a", "id": 1} ',
    ),
    *(b'{"text": "a", "text": "b", "id": 1}', b'{"text": "a", "id": 100000000000000000000}'),
    *(b'\xef\xbb\xbf{"text": "a", "id": 1}', b'{"text": "a", "id": 1, "x": NaN}'),
    *(b'{"text": "2024-01-02", "id": -0}', b'[{"text": "a", "id": 1}, {"text": "b", "id": 2}]'),
    b'{"text": "' + b"long " * 50 + b'", "id": 1}',
]
BAD_LINES = [
    *(b'{"text": "a", "id": 1} {"text": "b", "id": 2}', b'{"text": "a",\n"id": 1}', b"7"),
    *(b'{"text": "caf\xe9", "id": 1}', b'{"text": "a", "id": 1, "x": "\xff"}', b'{"text": "a",}'),
    *(b'{"text": ["a"], "id": 1}', b'{"text": "a\tb", "id": 1}', b'{"text": "cut'),
]
usual_lines = st.text(max_size=20).map(lambda text: json.dumps({"text": text, "id": 5}).encode())


@pytest.mark.slow
@settings(max_examples=200)
@given(
    st.lists(usual_lines | st.sampled_from(ODD_LINES), max_size=6),
    st.lists(st.sampled_from(BAD_LINES), max_size=1),
    st.sampled_from([16, 100, 10_000]),
    st.sampled_from([[], ["id"]]),
    st.sampled_from(["strict", "replace"]),
)
def test_any_json_lines_are_read_as_python_reads_them(lines, bad, block, other, errors):
    start = [b'{"text": "first", "id": 0}'] * 2
    Path("a.jsonl").write_bytes(b"\n".join([*start, *lines, *bad, *start]))
    with patch.object(json_records, "_BLOCK_BYTES", block):
        assert_same("a.jsonl", other, encoding_errors=errors)
