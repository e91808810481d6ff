import json
import re
from pathlib import Path

import pytest

MODES = pytest.mark.parametrize("mode", [(), ("data.streaming=true", "features.n_buckets=4096")])


def write(name, lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines), "utf-8")


@pytest.mark.slow
@MODES
def test_lists_of_parallel_files(mode, run, train, sample):
    for name, rows in {"a": sample[:100], "b (1)": sample[100:200], "c": sample[200:]}.items():
        write(f"{name}.txt", [" ".join(text.split()) for text, _ in rows])
        write(f"{name}.y", [label for _, label in rows])
    test = "data.test=c.txt", "data.test_labels=c.y", "data.exclude_labels=[billing]", *mode[:1]
    sources = "data.train=[a.txt,b (1).txt]", "data.train_labels=[a.y,b (1).y]"
    held = "data.validation=c.txt", "data.validation_labels=c.y"
    trained = train(*sources, *held, *test, *mode[1:])
    kept = [label for _, label in sample[200:] if label != "billing"]
    data = trained.metrics["data"]
    assert (data["train_rows"], data["validation_rows"]) == (250 - len(kept), len(kept))
    assert [row["label"] for row in trained.table("predictions.csv")] == kept
    again = run("evaluate", f"model={trained.folder}", *test, folder="again")
    assert again.metrics["test"]["accuracy"] == trained.metrics["test"]["accuracy"]
    assert len(run("predict", f"model={trained.folder}", "input=[a.txt,c.txt]").rows) == 200


@pytest.mark.slow
@MODES
@pytest.mark.parametrize(
    ("cells", "expected"), [([[0], [1, 2]], ["0", "1"]), ([[0, 0], [1, 1]], ["1"])]
)
def test_an_ambiguous_test_file_follows_the_training_file(cells, expected, mode, run, train):
    write("a.jsonl", [json.dumps({"text": f"w{i % 2}", "label": cells[i % 2]}) for i in range(20)])
    write("b.jsonl", [json.dumps({"text": "w1 again", "label": [0, 1]})])
    trained = train("data.train=a.jsonl", "data.test=b.jsonl", *mode)
    again = run("evaluate", f"model={trained.folder}", "data.test=b.jsonl", folder="again")
    for result in trained, again:
        assert json.loads(result.table("predictions.csv")[0]["label"]) == expected
    assert "label_vectors" not in trained.err


def test_quote_and_encoding_errors_reach_the_reader(run, trained):
    Path("a.csv").write_bytes(b"id,text\n'1,2',caf\xe9\n")
    request = f"model={trained.folder}", "input=a.csv", "data.quote='", "id_column=id"
    assert "data.encoding_errors=replace" in run("predict", *request, status=1).err
    assert run("predict", *request, "data.encoding_errors=replace").rows[0]["id"] == "1,2"


def test_labels_without_their_texts_are_refused(train):
    assert re.search(
        r"data\.train_labels.*data\.train\b", train("data.train_labels=a.txt", status=1).err
    )
