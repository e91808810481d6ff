"""The steps of scripts/case_study.py in scikit-learn. Takes the same two arguments."""

import sys
import tarfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.datasets import _twenty_newsgroups as newsgroups
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from threadpoolctl import threadpool_limits

RESAMPLES = 1000
MODELS = {
    "A": make_pipeline(
        TfidfVectorizer(stop_words="english", max_features=5000), LogisticRegression(max_iter=1000)
    ),
    "B": make_pipeline(
        TfidfVectorizer(stop_words="english", max_features=20_000, ngram_range=(1, 2), min_df=2),
        LogisticRegression(C=0.5, l1_ratio=1, solver="saga", max_iter=1000, random_state=0),
    ),
}


def read(archive: str) -> dict[str, tuple[list[str], list[str]]]:
    parts: dict[str, tuple[list[str], list[str]]] = {"train": ([], []), "test": ([], [])}
    with tarfile.open(archive) as tar:
        for member in tar:
            if file := tar.extractfile(member):
                folder, group, _ = member.name.split("/")[-3:]
                body = newsgroups.strip_newsgroup_header(file.read().decode("latin-1"))
                texts, labels = parts[folder.rpartition("-")[2]]
                texts.append(
                    newsgroups.strip_newsgroup_quoting(newsgroups.strip_newsgroup_footer(body))
                )
                labels.append(group)
    return parts


def scores(gold: np.ndarray, predicted: np.ndarray) -> list[float]:
    macro = metrics.precision_recall_fscore_support(gold, predicted, average="macro")[:3]
    f2 = metrics.fbeta_score(gold, predicted, beta=2, average="macro")
    return [metrics.accuracy_score(gold, predicted), *macro, f2]


def case_study(archive: str, folder: Path) -> None:
    parts = read(archive)
    names, targets = np.unique(parts["train"][1], return_inverse=True)
    gold = np.searchsorted(names, parts["test"][1])
    draws = np.random.default_rng(0).integers(len(gold), size=(RESAMPLES, len(gold)))
    right, resampled = [], []
    for name, model in MODELS.items():
        predicted = model.fit(parts["train"][0], targets).predict(parts["test"][0])
        right.append(predicted == gold)
        resampled.append(np.array([scores(gold[rows], predicted[rows]) for rows in draws]))
        print(metrics.classification_report(gold, predicted, target_names=names))
        print(scores(gold, predicted), np.quantile(resampled[-1], [0.025, 0.975], axis=0))
        display = metrics.ConfusionMatrixDisplay.from_predictions(gold, predicted)
        display.figure_.savefig(folder / f"{name}.png")
    print(binomtest(int((right[0] > right[1]).sum()), int((right[0] != right[1]).sum())).pvalue)
    figure, axes = plt.subplots()
    axes.boxplot([values[:, 3] for values in (*resampled, resampled[0] - resampled[1])])
    figure.savefig(folder / "intervals.png")


if __name__ == "__main__":
    with threadpool_limits(1):
        case_study(sys.argv[1], Path(sys.argv[2]))
