"""What `train` and `predict` replace: a plain scikit-learn script, and its pickle.

python sklearn_commands.py train TRAIN.csv TEST.csv MODEL.pickle
python sklearn_commands.py predict MODEL.pickle < texts
"""

import csv
import pickle
import sys
from pathlib import Path


def read(path: str) -> tuple[list[str], list[str]]:
    with open(path, encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [row["text"] for row in rows], [row["category"] for row in rows]


def train(training: str, test: str, model: str) -> None:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.metrics import classification_report
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import LinearSVC

    pipeline = make_pipeline(TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True), LinearSVC())
    texts, labels = read(test)
    print(classification_report(labels, pipeline.fit(*read(training)).predict(texts)))
    Path(model).write_bytes(pickle.dumps(pipeline))


def predict(model: str) -> None:
    print(*pickle.loads(Path(model).read_bytes()).predict(sys.stdin.readlines()), sep="\n")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
