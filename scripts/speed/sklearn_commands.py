"""What `train` and `predict` replace: a plain scikit-learn script, and its pickle.

python sklearn_commands.py train TRAIN TEST MODEL.pickle
python sklearn_commands.py predict MODEL.pickle < texts

The files are those of Banking77 (.csv), cooking (.txt), Reuters (.jsonl.gz) or IMDB (.parquet).
"""

import csv
import gzip
import json
import pickle
import sys
from pathlib import Path
from typing import Any


def read(path: str) -> tuple[list[str], list[Any]]:
    if path.endswith(".parquet"):
        from pyarrow import parquet

        table = parquet.read_table(path)
        return table["text"].to_pylist(), table["label"].to_pylist()
    if path.endswith(".gz"):
        with gzip.open(path) as lines:
            records = list(map(json.loads, lines))
        return [row["text"] for row in records], [row["labels"] for row in records]
    with open(path, encoding="utf-8", newline="") as file:
        if path.endswith(".csv"):
            rows = list(csv.DictReader(file))
            return [row["text"] for row in rows], [row["category"] for row in rows]
        words = [line.split() for line in file]
    texts = [" ".join(word for word in row if not word.startswith("__label__")) for row in words]
    return texts, [[word for word in row if word.startswith("__label__")] for row in words]


def train(training: str, test: str, model: str) -> None:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.metrics import classification_report
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import MultiLabelBinarizer
    from sklearn.svm import LinearSVC

    texts, labels = read(training)
    test_texts, test_labels = read(test)
    classifier = LinearSVC()
    if isinstance(labels[0], list):
        binarizer = MultiLabelBinarizer().fit(labels)
        labels, test_labels = binarizer.transform(labels), binarizer.transform(test_labels)
        classifier = OneVsRestClassifier(classifier)
    pipeline = make_pipeline(TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True), classifier)
    print(classification_report(test_labels, pipeline.fit(texts, labels).predict(test_texts)))
    Path(model).write_bytes(pickle.dumps(pipeline))


def predict(model: str) -> None:
    print(*pickle.loads(Path(model).read_bytes()).predict(sys.stdin.readlines()), sep="\n")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
