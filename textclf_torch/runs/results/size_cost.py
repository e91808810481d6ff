"""What `max_megabytes` cost: the small model's scores beside those that it would have had."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from textclf_torch.data import Corpus
from textclf_torch.evaluation import Accumulator, Evaluation
from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model

Batch = tuple[Corpus, Inputs]


class SizeCost:
    """Does nothing for a model that did not have to shrink."""

    def __init__(self, model: Model) -> None:
        self.model, self.unlimited = model, model.details.unlimited
        model.details.unlimited = None
        self._tested = Accumulator(model.labels.names, resamples=0)

    def watching(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Pass the test rows on, which may be a stream, and score the unlimited model on them."""
        for batch in batches:
            yield batch
            if self.unlimited:
                _score(self.unlimited, batch, self._tested)

    def metrics(self, test: Evaluation | None, validation: Batch | None) -> dict[str, Any]:
        """Return the key `size` of metrics.json. With no test rows, it goes by validation rows."""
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
        found = model.predict(inputs.take(np.arange(start, end)))
        totals.update_labels(corpus.labels[start:end], found.served, found.probabilities)
    return totals
