"""Folders of shards, and dumps as Spark, Hive, Reddit and Common Crawl publish them."""

import gzip
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from textclf_torch import runs
from textclf_torch.data import ReadOptions, iter_texts
from textclf_torch.errors import DataWarning, InputError

ROWS = [("late parcel", "delivery"), ("wrong fee", "billing")]


def json_lines(rows):
    return "".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in rows)


def tsv(rows):
    return "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("part-0000{}", json_lines),
        ("00000{}_0", tsv),
        ("RC_2020-0{}", json_lines),
        ("202{}/a.tsv", tsv),
        ("_202{}/a.jsonl", json_lines),
    ],
)
def test_a_folder_of_shards_is_read_as_their_rows(save, rows_of, texts_of, name, form):
    for number, row in enumerate(ROWS):
        save(form([row]), "data/" + name.format(number))
    folder = save("", "data/_SUCCESS").parent
    assert rows_of(folder) == rows_of(f"{folder}/**") == ROWS
    assert texts_of(folder) == [text for text, _ in ROWS]


@pytest.mark.parametrize("form", [json_lines, tsv])
def test_tables_named_as_text_files_are_not_classes(save, rows_of, tmp_path, form):
    save(form(ROWS), "a.txt")
    save(form(ROWS), "b.txt")
    with pytest.raises(InputError, match=r"classes.*a\.txt"):
        rows_of(tmp_path)


@pytest.mark.parametrize("name", ["{}.tsv", "{}/part-00000", "{}-00000-of-00001.tsv"])
def test_a_folders_splits_are_not_mixed(save, rows_of, tmp_path, name):
    for split in "train", "test":
        save(tsv(ROWS), name.format(split))
    with pytest.raises(InputError, match="splits"):
        rows_of(tmp_path)


@pytest.mark.parametrize("name", ["part-00000", "2024/part-00000"])
def test_a_shard_among_other_files_is_no_class_and_no_text(save, rows_of, texts_of, tmp_path, name):
    save("one text\nanother\n", name).with_name("notes.txt").write_text("about the data")
    for read in rows_of, texts_of:
        with pytest.raises(InputError, match=r"part-00000.*pattern"):
            read(tmp_path)


def test_side_files_are_skipped_by_name(save, rows_of, tmp_path):
    save(json_lines(ROWS), "license_requests.jsonl")
    for name in "README.md", "SHA256SUMS", "dataset_info.json":
        save("about the data", name)
    with pytest.warns(DataWarning, match=r"README\.md, SHA256SUMS, dataset_info\.json"):
        assert rows_of(tmp_path) == ROWS


def test_a_pattern_names_the_folders_that_it_skips(save, rows_of, tmp_path):
    save(tsv(ROWS), "a.tsv")
    save(tsv(ROWS), "older/a.tsv")
    with pytest.warns(DataWarning, match="older"):
        assert rows_of(f"{tmp_path}/*") == ROWS


@pytest.mark.windows_lacks("symbolic links without special rights")
def test_links_in_a_circle_repeat_no_row(save, rows_of, tmp_path):
    folder = save(tsv(ROWS), "2024/a.tsv").parent
    (folder / "up").symlink_to(tmp_path)
    (tmp_path / "0 latest").symlink_to(folder)
    assert rows_of(tmp_path) == ROWS


@pytest.mark.parametrize("pattern", ["", "/*", "/**/*.parquet"])
def test_partition_folders_give_columns(tmp_path, rows_of, pattern):
    for year, label, text in (2023, "a%2Fb", "late"), (2024, "c", "fee"):
        (folder := tmp_path / f"year={year}" / f"label={label}").mkdir(parents=True)
        pq.write_table(pa.table({"text": [text]}), folder / "part-0.parquet")
    assert rows_of(f"{tmp_path}{pattern}") == [("late", "a/b"), ("fee", "c")]
    with pytest.warns(DataWarning, match="year"):
        assert rows_of(f"{tmp_path}{pattern}", where={"year": 2024}) == [("fee", "c")]


@pytest.mark.parametrize(
    ("name", "content"), [("a.tsv", tsv(ROWS[:1])), ("a.txt", "__label__delivery late parcel")]
)
def test_a_files_own_labels_win_over_its_folders_name(save, rows_of, name, content):
    assert rows_of(save(content, f"label=v2/{name}")) == ROWS[:1]


@pytest.mark.parametrize(
    ("name", "content"),
    [("0.csv", b""), ("0.jsonl", b"\n"), ("0.csv.gz", gzip.compress(b"", mtime=0))],
)
def test_an_empty_shard_is_skipped_by_name(save, rows_of, tmp_path, name, content):
    save(content, name)
    save(tsv(ROWS), "1.tsv")
    with pytest.warns(DataWarning, match=name):
        assert rows_of(f"{tmp_path}/*") == ROWS


@pytest.mark.parametrize("name", ["a.jsonl", "part-00000"])
@pytest.mark.parametrize("position", range(4))
def test_a_line_that_is_cut_short_can_be_skipped(save, rows_of, trained, name, position):
    lines = json_lines(ROWS * 2).splitlines(keepends=True)
    lines[position] = lines[position][:15] + "\n"
    file, line = save("".join(lines), name), f"line {position + 1}"
    with pytest.raises(InputError, match=f"{line}.*skip_bad_lines"):
        rows_of(file)
    with pytest.warns(DataWarning, match=line):
        kept = rows_of(file, skip_bad_lines=True)
    assert kept == [row for number, row in enumerate(ROWS * 2) if number != position]
    with pytest.warns(DataWarning, match=line):
        assert runs.predict(trained.folder, file, "out/", skip_bad_lines=True).rows == 3
    assert len(Path("out", name).read_text("utf-8").splitlines()) == 3


def test_zstd_with_a_long_window(save, rows_of):
    # The frame's header asks for a window of 2 GiB, and its one block is not compressed.
    content = json_lines(ROWS).encode()
    frame = bytes.fromhex("28b52ffd00a8") + (len(content) << 3 | 1).to_bytes(3, "little") + content
    skippable = bytes.fromhex("502a4d180400000001020304")
    assert rows_of(save(skippable + frame, "a.jsonl.zst")) == ROWS


def warc(kind, text):
    body = text.encode()
    head = f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Target-URI: https://example.org/{len(body)}\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body + b"\r\n\r\n"


PAGES = ["café\n\nWARC/1.0\nstill the page", "fee"]
RECORDS = [warc("warcinfo", "about: the crawl"), *(warc("conversion", page) for page in PAGES)]


@pytest.mark.parametrize("name", ["a.warc.wet.gz", "crawl.gz"])
def test_each_page_of_a_wet_file_is_a_row(save, name):
    file = save(b"".join(map(gzip.compress, RECORDS)), name)
    (batch,) = iter_texts(file, ReadOptions(), id_column="url", batch_size=9)
    assert batch.texts == PAGES and batch.ids[1] == "https://example.org/3"


def test_a_cut_wet_file_and_a_raw_crawl_are_refused(save, texts_of):
    whole = b"".join(RECORDS)
    for name, content in [
        ("a.wet", whole[:-6]),
        ("a.wet", whole[:-30]),
        ("a.wet.gz", gzip.compress(whole)[:-12]),
        ("a.wet", b"not a crawl\n"),
    ]:
        with pytest.raises(InputError, match=name):
            texts_of(save(content, name))
    with pytest.raises(InputError, match="WET"):
        texts_of(save(warc("response", "HTTP/1.1 200 OK"), "a.warc"))
