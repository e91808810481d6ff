"""Measure what `max_megabytes` cost, by scoring the model with and without the limit."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from textclf_torch.data import Corpus
from textclf_torch.evaluation import Accumulator, Evaluation
from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model

Batch = tuple[Corpus, Inputs]


class SizeCost:
    """Compares a pruned model with the unlimited one. With no pruning, it scores nothing."""

    def __init__(self, model: Model) -> None:
        self.model, self.unlimited = model, model.details.unlimited
        model.details.unlimited = None
        self._tested = Accumulator(model.labels.names, resamples=0)

    def scoring_unlimited(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield each test batch and score the unlimited model on it, so one pass serves both."""
        for batch in batches:
            yield batch
            if self.unlimited:
                _score(self.unlimited, batch, self._tested)

    def metrics(self, test: Evaluation | None, validation: Batch | None) -> dict[str, Any]:
        """Return the `size` entry of metrics.json. Without test rows, it uses validation rows."""
        if self.model.details.size is None:
            return {}
        size = {"max_megabytes": self.model.settings["max_megabytes"], **self.model.details.size}
        if self.unlimited and test:
            part, small, large = "test", test, self._tested.result()
        elif self.unlimited and validation:
            part, names = "validation", self.model.labels.names
            small, large = (
                _score(one, validation, Accumulator(names, resamples=0)).result()
                for one in (self.model, self.unlimited)
            )
        else:
            return {"size": size}
        keys = ["precision_at_1", "micro_f1"] if small.multilabel else ["accuracy"]
        size[part], before = (
            {key: one.scores[key] for key in (*keys, "macro_f1")} for one in (small, large)
        )
        return {"size": size | {"unlimited": size["unlimited"] | {part: before}}}


def _score(model: Model, batch: Batch, totals: Accumulator) -> Accumulator:
    corpus, inputs = batch
    for start in range(0, len(corpus), model.batch_rows):
        end = min(start + model.batch_rows, len(corpus))
        answers = model.predict(inputs.take(np.arange(start, end)))
        totals.update_labels(corpus.labels[start:end], answers.served, answers.probabilities)
    return totals
