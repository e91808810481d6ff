"""What `max_megabytes` cost: the small model's scores beside those that it would have had."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from textclf_torch.data import Corpus
from textclf_torch.evaluation import Accumulator, Evaluation
from textclf_torch.evaluation.formatting import score_title
from textclf_torch.features.base import Inputs
from textclf_torch.inference.model import Model

Batch = tuple[Corpus, Inputs]


class SizeCost:
    """Does nothing for a model that did not have to shrink."""

    def __init__(self, model: Model) -> None:
        self.model, self.unlimited = model, model.facts.pop("unlimited", None)
        self._tested = Accumulator(model.labels.names, resamples=0)

    def watching(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Pass the test rows on, which may be a stream, and score the unlimited model on them."""
        for batch in batches:
            yield batch
            if self.unlimited:
                _score(self.unlimited, batch, self._tested)

    def metrics(self, test: Evaluation | None, validation: Batch | None) -> dict[str, Any]:
        """Return the key `size` of metrics.json. With no test rows, it goes by validation rows."""
        if "size" not in self.model.facts:
            return {}
        size = {"max_megabytes": self.model.settings["max_megabytes"], **self.model.facts["size"]}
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


def size_facts(metrics: dict[str, Any]) -> dict[str, str]:
    """Return the summary's lines."""
    if not (size := metrics.get("size")):
        return {}
    large, own = size["unlimited"], f"{size['megabytes']:.3g} MB"
    if large["megabytes"] == size["megabytes"]:
        return {"Size": f"{own}; nothing was pruned"}
    before = f"{large['megabytes']:.4g} MB with {large['features']:,} features"
    cost = "unknown, with no test or validation rows"
    for part in size.keys() & {"test", "validation"}:
        changes = (
            f"{score_title(key)} {large[part][key]:.3f} to {value:.3f}"
            for key, value in size[part].items()
        )
        cost = f"{', '.join(changes)}, on the {part} rows"
    return {"Size": f"{own}, pruned from {before}", "Cost of pruning": cost}


def _score(model: Model, batch: Batch, totals: Accumulator) -> Accumulator:
    corpus, inputs = batch
    for start in range(0, len(corpus), model.batch_rows):
        end = min(start + model.batch_rows, len(corpus))
        found = model.predict(inputs.take(np.arange(start, end)))
        totals.update_labels(corpus.labels[start:end], found.served, found.probabilities)
    return totals
