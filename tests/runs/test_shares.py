"""The shares command: counts, the sample to label, corrected shares, and checks of the sample."""

import csv
import json
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from textclf_torch import runs
from textclf_torch.errors import DataWarning, InputError


def read(path):
    with open(path, encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def write(path, rows):
    with open(path, "w", encoding="utf-8", newline="") as stream:
        writer = csv.DictWriter(stream, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


@pytest.fixture(scope="module")
def model(noisy, tmp_path_factory):
    texts, labels = noisy(400, ("spam", "ham"), lean=0.4)
    folder = tmp_path_factory.mktemp("shares") / "run"
    table = pa.table({"text": texts, "label": labels})
    return runs.train(table, folder, tensorboard=False, resamples=0).folder


@pytest.fixture
def truth(noisy):
    """Write corpus.csv, in which spam is 5% of January and 40% of February. Return each label."""
    rows, labels = [], {}
    for month, share in (1, 0.05), (2, 0.4):
        texts, named = noisy(1500, ("spam", "ham"), (share, 1 - share), lean=0.4, seed=month)
        labels |= zip(texts, named, strict=True)
        rows += [
            {"id": f"{month}-{n}", "text": text, "date": f"2024-0{month}-{n % 28 + 1:02}"}
            for n, text in enumerate(texts)
        ]
    write("corpus.csv", rows)
    return labels


def fill(path, truth):
    return write(path, [row | {"label": truth[row["text"]]} for row in read(path)])


def test_without_labels_it_counts_answers_and_writes_a_sample(run, model, truth):
    done = run("shares", f"model={model}", "input=corpus.csv", "sample_size=50", folder="out")
    runs.predict(model, "corpus.csv", "predicted.csv")
    counts = Counter(row["predicted"] for row in read("predicted.csv"))
    found = json.loads(done.read("shares.json"))["shares"]
    assert {label: share["estimate"] for label, share in found.items()} == pytest.approx(
        {label: count / 3000 for label, count in counts.items()}
    )
    assert found["spam"]["interval"] is None
    assert "far off" in done.out and "far off" in done.read("report.html")
    sample, corpus = done.table("sample.csv"), read("corpus.csv")
    assert len(sample) == 50 and not any(row["label"] for row in sample)
    assert all({name: row[name] for name in corpus[0]} in corpus for row in sample)


def test_the_sample_does_not_depend_on_the_format_or_the_files(model, truth):
    corpus = read("corpus.csv")
    pq.write_table(pa.Table.from_pylist(corpus[:700]), "a.parquet")
    Path("b.jsonl").write_text("\n".join(map(json.dumps, corpus[700:])))
    whole, parts = (
        runs.shares(model, "corpus.csv", "a"),
        runs.shares(model, ["a.parquet", "b.jsonl"], "b"),
    )
    assert read("a/sample.csv") == read("b/sample.csv") and whole.shares == parts.shares


def test_labels_correct_the_shares_of_each_month_and_test_their_difference(model, truth):
    runs.shares(model, "corpus.csv", "first")
    labelled = fill("first/sample.csv", truth)
    result = runs.shares(
        model, "corpus.csv", "second", labelled=labelled, by="date", period="month"
    )
    low, high = result.shares["spam"]["interval"]
    assert low < list(truth.values()).count("spam") / 3000 < high
    assert sum(share["estimate"] for share in result.shares.values()) == pytest.approx(1)
    assert list(result.findings["by"]["values"]) == ["2024-01", "2024-02"]
    (test,) = result.findings["differences"]
    assert test["significant"] and test["interval"][0] < -0.35 < test["interval"][1]
    assert len(read("second/shares.csv")) == 6 and 'class="range"' in Path(
        "second/report.html"
    ).read_text("utf-8")
    # The next sample has only new rows, and a file that is given twice counts once.
    more = fill("second/sample.csv", truth)
    with pytest.warns(DataWarning, match="200 labelled rows"):
        both = runs.shares(model, "corpus.csv", "third", labelled=[labelled, more, more])
    assert both.findings["labelled_rows"] == 400
    assert both.shares["spam"]["interval"][1] - both.shares["spam"]["interval"][0] < high - low


@pytest.mark.parametrize("kind", ["the first rows", "one class", "hard rows", "another corpus"])
def test_rows_that_are_not_a_random_sample_are_refused(model, truth, kind):
    rows = [row | {"label": truth[row["text"]]} for row in read("corpus.csv")]
    chosen = {
        "the first rows": rows[:200],
        "one class": [row for row in rows if row["label"] == "spam"][::3],
        "hard rows": [row | {"textclf_chosen": "hard"} for row in rows[::15]],
        "another corpus": [row | {"text": f"{row['text']} t0w1"} for row in rows[::15]],
    }[kind]
    with pytest.raises(InputError, match=r"not a (random )?sample"):
        runs.shares(model, "corpus.csv", "out", labelled=write("chosen.csv", chosen))
    assert not Path("out").exists()


def test_a_sample_that_the_model_was_trained_on_is_used_alone(model, truth):
    runs.shares(model, "corpus.csv", "first")
    labelled = fill("first/sample.csv", truth)
    runs.train(labelled, "overfitted", test_size=0, tensorboard=False)
    with pytest.warns(DataWarning, match="trained on the rows"):
        result = runs.shares("overfitted", "corpus.csv", "out", labelled=labelled)
    counted = [row["label"] for row in read(labelled)].count("spam")
    assert result.shares["spam"]["estimate"] == pytest.approx(counted / 200)


def test_each_tag_gets_a_share_and_a_new_label_is_counted(tagged, sample):
    write("corpus.csv", [{"text": text} for text, _ in sample] + [{"text": ""}])
    tags = {text: f"{label}|extra" for text, label in sample}
    runs.shares(tagged.folder, "corpus.csv", "first", sample_size=1000)
    labelled = fill("first/sample.csv", tags)
    result = runs.shares(tagged.folder, "corpus.csv", "second", labelled=labelled)
    billing = sum(label == "billing" for _, label in sample) / len(sample)
    assert result.shares["billing"]["estimate"] == pytest.approx(billing)
    assert result.shares["extra"]["interval"] == [1, 1]


def test_a_column_with_too_many_values_is_refused(model, truth):
    with pytest.raises(InputError, match=r'"id" has over 1,000'):
        runs.shares(model, "corpus.csv", "out", by="id")
