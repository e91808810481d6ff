import io
import os
import tracemalloc
from collections import Counter

import pandas as pd
import pytest

from tests.fixtures.commands import SMALL_SAMPLE
from textclf_torch.data import ReadOptions, iter_corpus, iter_texts, read_corpus
from textclf_torch.errors import DataWarning, InputError

GAPS = "id,text,label\n1,a,x\n2, ,y\n3,c,\n4,d\n,,\n\n5,e,y\n"


def test_training_drops_and_counts_rows_with_no_text_or_label(save, rows_of):
    with pytest.warns(DataWarning, match="1 row.*no text.*2 rows.*no label"):
        assert rows_of(save(GAPS)) == [("a", "x"), ("e", "y")]


def test_testing_keeps_empty_texts(save, rows_of):
    with pytest.warns(DataWarning, match="2 rows.*no label"):
        assert rows_of(save(GAPS), training=False) == [("a", "x"), (" ", "y"), ("e", "y")]


def test_prediction_keeps_every_row_with_its_id(save):
    batches = list(iter_texts(save(GAPS), ReadOptions(), id_column="ID", batch_size=4))
    assert batches == [(["a", " ", "c", "d"], ["1", "2", "3", "4"]), (["", "e"], ["", "5"])]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", 'one, "two"\r\n\r\ntext\r\n'),
        ("a.csv", 'text\none, "two"\n\ntext\n\n'),
        ("a.csv", 'text\n"one, ""two"""\n""\ntext'),
        ("a.txt", 'id\ttext\n1\tone, "two"\n2\t\n3\ttext\n'),
        ("a.jsonl", '{"text": "one, \\"two\\""}\n{"text": null}\n{"text": "text"}'),
    ],
)
def test_unlabelled_input_gives_one_text_a_row(name, content, save, texts_of):
    assert texts_of(save(content, name)) == ['one, "two"', "", "text"]


def test_dash_is_lines_of_standard_input(monkeypatch, texts_of, rows_of):
    stdin = io.TextIOWrapper(io.BytesIO("text\n\né\x0c\u2028x".encode()), encoding="ascii")
    monkeypatch.setattr("sys.stdin", stdin)
    assert texts_of("-") == ["text", "", "é\x0c\u2028x"]
    assert not stdin.closed
    with pytest.raises(InputError, match="pipe"):
        rows_of("-")


def test_text_columns_are_joined(save, rows_of):
    path = save("body,title,label\nb,t,x\nb,,y\n")
    assert rows_of(path, text=["title", "body"]) == [("t\nb", "x"), ("b", "y")]


def test_globs_literal_paths_and_home(save, tmp_path, rows_of, monkeypatch):
    monkeypatch.setenv("USERPROFILE" if os.name == "nt" else "HOME", str(tmp_path))
    for name in ["2", "1", "[1]"]:
        save(f"text,label\n{name},x\n", f"old [a]/{name}.csv")
    assert rows_of("~/old [a]/?.csv") == [("1", "x"), ("2", "x")]
    assert rows_of("~/old [a]/[1].csv") == [("[1]", "x")]
    with pytest.raises(InputError, match=r"3\.csv"):
        rows_of("~/3.csv")


@pytest.mark.parametrize("batch_size", [7, 2048, 3000, 9000])
def test_batches_are_full_and_in_order(batch_size, save):
    path = save("text,label\n" + "".join(f"{i},{i % 3}\n" for i in range(5000)))
    batches = list(iter_corpus(path, ReadOptions(), training=True, batch_size=batch_size))
    assert all(len(batch) == batch_size for batch in batches[:-1])
    assert [text for batch in batches for text in batch.texts] == list(map(str, range(5000)))
    assert [y for batch in batches for y in batch.labels] == [str(i % 3) for i in range(5000)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "header", "line"),
    [
        ("a.tsv", "text\tlabel\n", "some words\tx\n"),
        ("a.jsonl", "", '{"text": "some words", "label": "x"}\n'),
        ("a.txt", "", "__label__x some words\n"),
    ],
)
def test_streaming_memory_does_not_grow_with_the_file(name, header, line, save):
    def peak(n_rows):
        path = save(header + line * n_rows, name)
        tracemalloc.start()
        batches = iter_corpus(path, ReadOptions(), training=True, batch_size=500)
        assert sum(map(len, batches)) == n_rows
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(32_000) < 1.3 * peak(8_000)


def test_sample_equals_pandas_reading_of_it():
    corpus, frame = (
        read_corpus(SMALL_SAMPLE, ReadOptions(), training=True),
        pd.read_csv(SMALL_SAMPLE),
    )
    assert (corpus.texts, corpus.labels) == (list(frame.text), list(frame.label))
    assert len(set(corpus.texts)) == 300
    assert list(Counter(corpus.labels).values()) == [50] * 6
    assert corpus.take([2, 0]).texts == [frame.text[2], frame.text[0]]


GOEMOTIONS = {"columns": ["text", "label", "id"], "label_separator": ","}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "options", "counts", "n_labels"),
    [
        ("imdb/{}.parquet", {}, (25_000, 25_000), 2),
        ("banking77/{}.csv", {"label": "category"}, (10_003, 3_080), 77),
        ("trec/{}.csv", {}, (5_452, 500), 6),
        ("sst2/{}.csv", {}, (6_920, 1_821), 2),
        ("hotel_reviews_zh/{}.csv", {}, (6_212, 1_553), 2),
        ("goemotions/{}.tsv", GOEMOTIONS, (43_410, 5_427, 5_426), 28),
        ("reuters/{}.jsonl.gz", {"label": "labels"}, (7_770, 3_019), 90),
        ("cooking/{}.txt", {}, (12_404, 3_000), 736),
    ],
)
def test_public_sets_have_their_published_sizes(
    pattern, options, counts, n_labels, shared_data, rows_of
):
    labels = set()
    for part, count in zip(["train", "test", "dev"], counts, strict=False):
        rows = rows_of(shared_data / pattern.format(part), part == "train", **options)
        assert len(rows) == count
        labels.update(*(label if isinstance(label, list) else [label] for _, label in rows))
    assert len(labels) == n_labels


def test_sms_spam_in_both_forms(shared_data, rows_of):
    folder = shared_data / "sms_spam"
    with pytest.warns(DataWarning, match="`quoting"):
        assert len(rows_of(folder / "SMSSpamCollection", columns=["label", "text"])) == 5_574
    with pytest.warns(DataWarning, match="50 rows"):
        rows = rows_of(folder / "spam.csv", text="v2", label="v1", encoding="latin-1")
    assert len(rows) == 5_572
