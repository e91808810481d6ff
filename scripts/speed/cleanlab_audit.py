"""Suspect labels as a cleanlab user finds them: 5 folds of a scikit-learn pipeline.

python cleanlab_audit.py TRAIN_CSV SUSPECTS_CSV SOLVER
"""

import csv
import sys

import numpy as np
from cleanlab.filter import find_label_issues
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline


def probabilities(texts: list[str], classes: np.ndarray, solver: str, C: float = 30) -> np.ndarray:
    pipeline = make_pipeline(
        TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True),
        LogisticRegression(
            C=C, solver=solver, tol=1e-2 if solver == "sag" else 1e-4, random_state=0
        ),
    )
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    return cross_val_predict(pipeline, texts, classes, cv=folds, method="predict_proba")


def main(train: str, output: str, solver: str) -> None:
    with open(train, encoding="utf-8", newline="") as stream:
        rows = list(csv.reader(stream))[1:]
    classes = np.unique([label for _, label in rows], return_inverse=True)[1]
    found = probabilities([text for text, _ in rows], classes, solver)
    suspects = find_label_issues(classes, found, return_indices_ranked_by="self_confidence")
    with open(output, "w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows([row, *rows[row]] for row in suspects)


if __name__ == "__main__":
    main(*sys.argv[1:])
