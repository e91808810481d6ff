"""The GPU's solver on a CPU: its iterations and its time, beside the dual solver."""

from functools import partial
from typing import Any

from speed.bench import Bench, Row, Rows
from speed.timing import median, warm_median
from textclf_torch import LinearClassifier, TextVectorizer


def conjugate_gradients(bench: Bench) -> Rows:
    for name, sets in (
        ("20 Newsgroups", bench.newsgroups),
        ("IMDB", bench.imdb),
        ("Banking77", bench.banking77),
        ("Reuters", bench.reuters),
    ):
        matrix, labels = TextVectorizer().fit_transform(sets.train.texts), sets.train.labels
        # Tuning the thresholds would take more fits.
        options: dict[str, Any] = {"threshold": 0.5} if sets.train.multilabel else {}
        for model in "logistic", "svm":
            dual = LinearClassifier(model=model, device="cpu", **options)
            ours = LinearClassifier(model=model, device=bench.device, optimizer="cg", **options)
            peer = warm_median(partial(dual.fit, matrix, labels)).seconds
            own = median(partial(ours.fit, matrix, labels)).seconds
            excess = ours.result_.objective / dual.result_.objective - 1
            notes = f"{ours.result_.steps} iterations; the objective differs by {excess:.0e}"
            yield Row(f"`cg`, {model}, {name}", own, "the dual solver", peer, notes)
