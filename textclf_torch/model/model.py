"""`Model`: blocks of features, one layer's weights, and a rule from scores to labels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import accumulate, pairwise
from operator import or_
from typing import TYPE_CHECKING, Any

import numpy as np

from textclf_torch._core.gpu_failures import with_cpu_fallback
from textclf_torch._core.labels import LabelSet
from textclf_torch._core.out_of_memory import explain_out_of_memory
from textclf_torch._core.validation import Fraction, checked
from textclf_torch._kernels.packed_texts import PackedTexts, Texts
from textclf_torch._kernels.products import multiply
from textclf_torch.features.base import Featurizer, Inputs
from textclf_torch.features.ngrams.featurizer import NgramFeaturizer
from textclf_torch.model.decision import Decision
from textclf_torch.model.predictions import Predictions
from textclf_torch.settings.fit import TextSettings

if TYPE_CHECKING:
    from textclf_torch.features.columns import ColumnFeaturizer
    from textclf_torch.features.encoder.featurizer import EncoderFeaturizer
    from textclf_torch.features.matrix import MatrixFeaturizer
    from textclf_torch.solvers.linear import SparseLinear
    from textclf_torch.training.thresholds import UnsupportedTarget

# Learning curves by name, such as "train/loss", as (step, value) pairs.
Curves = dict[str, list[tuple[int, float]]]
_BATCH_ROWS, _BATCH_SCORES = 8192, 4_000_000


@dataclass(frozen=True)
class FitResult:
    """How a fit ended. `objective` is None if the solver minimises nothing, as in Naive Bayes."""

    solver: str
    objective: float | None
    converged: bool
    steps: int
    stop_reason: str
    nonzero_weights: int
    curves: Curves = field(default_factory=dict, repr=False)


@dataclass(eq=False, repr=False)
class FitDetails:
    """Facts about the training run. They are not saved, so a loaded model has the defaults."""

    device: str | None = None
    feature_seconds: float = 0.0
    fit_seconds: float = 0.0
    # What model="auto" tried and chose, as metrics.json has it.
    search: dict[str, Any] | None = None
    # Under max_megabytes: the sizes as metrics.json has them, and the model before it was pruned.
    size: dict[str, Any] | None = None
    unlimited: "Model | None" = None
    # What was learnt from label names and unlabelled texts, as metrics.json has it.
    few_labels: dict[str, Any] | None = None
    # Under encoder_distill: the model with the encoder, which labelled the student's texts.
    teacher: "Model | None" = None
    # For a student: its decision without any threshold or target, since its teacher has none.
    untargeted_decision: Decision | None = None
    unsupported_targets: "list[UnsupportedTarget]" = field(default_factory=list)
    # After streaming: the number of training rows, and the number that have each label.
    n_rows: int | None = None
    label_rows: list[int] = field(default_factory=list)

    @property
    def seconds(self) -> dict[str, float]:
        return {"features": self.feature_seconds, "fit": self.fit_seconds}


@dataclass(eq=False, repr=False)
class Model:
    """scores = features @ weights + bias, with float32 weights of shape (features, outputs).

    `settings` are those of the fit, in which a user's own optimizer or loss is only described.
    `columns` has the names of the training file's columns by their role, such as "text".
    `layer` is an `nn.Linear` with the weights on a GPU. If it is set, prediction runs there.
    A pruned model's n-gram weights are multiples of `weight_step`, and are saved packed.
    """

    featurizers: list[Featurizer]
    weights: np.ndarray
    bias: np.ndarray
    labels: LabelSet
    decision: Decision
    result: FitResult
    settings: TextSettings = field(default_factory=TextSettings)
    columns: dict[str, list[str]] = field(default_factory=dict)
    details: FitDetails = field(default_factory=FitDetails)
    layer: "SparseLinear | None" = None
    weight_step: float | None = None

    def __getstate__(self) -> dict[str, Any]:
        # The weights are on the host too, so a pickle opens on a machine with no GPU.
        return vars(self) | {"layer": None}

    @property
    def ngram_block(self) -> NgramFeaturizer | None:
        """The featurizer of n-grams, if the model has one."""
        return self._block("ngrams")

    @property
    def encoder_block(self) -> "EncoderFeaturizer | None":
        """The featurizer that runs a pretrained encoder, if the model has one."""
        return self._block("encoder")

    @property
    def column_block(self) -> "ColumnFeaturizer | None":
        """The featurizer of numeric and categorical columns, if the model has one."""
        return self._block("columns")

    @property
    def matrix_block(self) -> "MatrixFeaturizer | None":
        """The only featurizer of a `LinearClassifier`, which takes a matrix in place of texts."""
        return self._block("matrix")

    def _block(self, kind: str) -> Any:
        return next((block for block in self.featurizers if block.kind == kind), None)

    @property
    def other_columns(self) -> dict[str, str]:
        """The columns that the model needs besides the text, each with its role."""
        roles = "numeric", "categorical"
        return {name: role for role in roles for name in self.columns.get(role, ())}

    @property
    def decimals(self) -> dict[str, str]:
        """The decimal mark that each numeric column had in the training file, where it had one."""
        block = self.column_block
        return block.decimals if block else {}

    def weights_by_block(self) -> list[np.ndarray]:
        """Return views of `weights`, one for each featurizer."""
        edges = accumulate((one.n_features for one in self.featurizers), initial=0)
        return [self.weights[start:stop] for start, stop in pairwise(edges)]

    @property
    def batch_rows(self) -> int:
        """How many rows to predict at a time. More labels mean fewer rows, to bound the memory."""
        return max(1, min(_BATCH_ROWS, _BATCH_SCORES // len(self.labels)))

    @property
    def thresholds(self) -> dict[str, float]:
        """The probability at which each label is predicted, for labels that have a threshold."""
        thresholds, positive = self.decision.thresholds, self.decision.positive
        if thresholds is None:
            return {}
        names = self.labels.names
        names = names if self.labels.multilabel else [names[positive or 0]]
        return dict(zip(names, thresholds.tolist(), strict=True))

    @property
    def threshold_label(self) -> int | None:
        """The position of the one label that the user named, or that a lone threshold is for."""
        if (named := self.settings.positive) is not None:
            return self.labels.index(named, "`positive`")
        return self.decision.positive if self.thresholds and not self.labels.multilabel else None

    @property
    def target_metric(self) -> str | None:
        """The score that the thresholds were tuned to reach: "precision", "recall" or None."""
        target = self.settings.targets.for_label
        return target.metric if target else None

    @property
    def positive(self) -> str | None:
        """A binary model's positive label, if the user named one or the model has a threshold."""
        chosen = self.decision.thresholds is not None or self.settings.positive is not None
        position = self.decision.positive if chosen and self.decision.link == "binary" else None
        return None if position is None else self.labels.names[position]

    def inputs(self, texts: Texts, columns: Mapping[str, Sequence[Any]]) -> Inputs:
        """Return rows to predict for. Packed texts become strings only for an encoder."""
        if isinstance(texts, PackedTexts) and not self.encoder_block:
            return Inputs(packed=texts, columns=columns)
        return Inputs(list(texts), columns=columns)

    def scores(self, inputs: Inputs) -> np.ndarray:
        """Return the scores, shape (rows, outputs)."""
        return self._score(inputs)[0]

    def probabilities(self, inputs: Inputs) -> np.ndarray:
        """Return the probabilities, shape (rows, labels)."""
        return self.decision.probabilities(self.scores(inputs))

    def predict(self, inputs: Inputs, **options: Any) -> Predictions:
        """Return each row's labels and confidence. `options` are those of `Predictions`."""
        scores, known_by_block = self._score(inputs)
        known = reduce(or_, (is_known() for is_known in known_by_block))
        probabilities = self.decision.probabilities(scores)
        decided = self.decision.decide(probabilities)
        if options.get("min_confidence") is None:
            options["min_confidence"] = self.decision.min_confidence
        else:
            checked("min_confidence", options["min_confidence"], Fraction | None)
        return Predictions(self.labels, probabilities, decided, known, **options)

    def _score(self, inputs: Inputs) -> tuple[np.ndarray, list[Callable[[], np.ndarray]]]:
        """Return the scores, and for each block a function that gives its `is_known`."""

        def on_cpu() -> tuple[np.ndarray, list[Callable[[], np.ndarray]]]:
            self.layer = None
            return self._score_with(None, inputs.on_host())

        # A loaded model has no `details.device`, and is on a GPU only if the user named that GPU.
        automatic = self.details.device is not None and self.settings.device == "auto"
        return with_cpu_fallback(
            lambda: self._score_with(self.layer, inputs), on_cpu, allowed=automatic
        )

    def _score_with(
        self, layer: "SparseLinear | None", inputs: Inputs
    ) -> tuple[np.ndarray, list[Callable[[], np.ndarray]]]:
        activity = f"scoring {len(inputs):,} rows for {len(self.labels):,} labels"
        with explain_out_of_memory(activity, "Score fewer at a time, as `streaming=True` does."):
            if layer is not None:
                blocks, scores = layer.blocks_and_scores(self.featurizers, inputs)
                pairs = zip(self.featurizers, blocks, strict=True)
                return scores, [partial(one.is_known, inputs, block) for one, block in pairs]
            parts, known = zip(
                *map(partial(_score_block, inputs), self.featurizers, self.weights_by_block()),
                strict=True,
            )
            return sum(parts, self.bias), list(known)


def _score_block(
    inputs: Inputs, featurizer: Featurizer, weights: np.ndarray
) -> tuple[np.ndarray, Callable[[], np.ndarray]]:
    if isinstance(featurizer, NgramFeaturizer) and featurizer.kind not in inputs.prepared:
        scores, known = featurizer.score(inputs.any_texts, weights)
        return scores, lambda: known
    block = featurizer.transform(inputs)
    scores = block @ weights if isinstance(block, np.ndarray) else multiply(block, weights)
    return scores, partial(featurizer.is_known, inputs, block)
