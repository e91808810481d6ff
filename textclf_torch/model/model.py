"""`Model`, a fitted linear classifier, and `with_threshold`, which changes a model's threshold."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from itertools import accumulate, pairwise
from operator import or_
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from textclf_torch._core.failures import explain_out_of_memory, with_cpu_fallback
from textclf_torch._core.formatting import warn
from textclf_torch._core.labels import LabelSet, infer_positive_class
from textclf_torch._core.levels import Level, Parents, levels_of
from textclf_torch._core.validation import Fraction, checked, format_setting
from textclf_torch._kernels.packed_texts import PackedTexts, Texts
from textclf_torch._kernels.products import multiply
from textclf_torch.errors import InputError
from textclf_torch.evaluation.coverage import NEVER
from textclf_torch.features.base import Featurizer, Inputs
from textclf_torch.features.encoder.gate import gate_openness
from textclf_torch.features.ngrams.featurizer import NgramFeaturizer
from textclf_torch.model.decision import Decision, Predictions, UnsupportedTarget
from textclf_torch.settings.fit import TextSettings

if TYPE_CHECKING:
    import torch

    from textclf_torch._kernels.block_matrix import Block
    from textclf_torch.features.columns import ColumnFeaturizer
    from textclf_torch.features.encoder.featurizer import EncoderFeaturizer
    from textclf_torch.features.matrix import MatrixFeaturizer
    from textclf_torch.features.pairs import PairFeaturizer

# Learning curves by name, such as "train/loss", as (step, value) pairs.
Curves = dict[str, list[tuple[int, float]]]
# A batch to predict has at most this many rows, and at most this many scores (rows x labels).
_BATCH_ROWS = 8192
_BATCH_SCORES = 4_000_000


@dataclass(frozen=True)
class FitResult:
    """How the solver's run ended: whether it converged, after how many steps, and why it stopped.

    `objective` is the final value of the loss plus the penalty. It is None for a model that is
    computed directly and minimises nothing, such as Naive Bayes.
    """

    solver: str
    objective: float | None
    converged: bool
    steps: int
    stop_reason: str
    nonzero_weights: int
    curves: Curves = field(default_factory=dict, repr=False)


@dataclass(eq=False, repr=False)
class FitDetails:
    """Facts about the training run, for its report. They are not saved with the model."""

    device: str | None = None
    feature_seconds: float = 0.0
    fit_seconds: float = 0.0
    # The candidates that model="auto" tried and the blend that it chose, for metrics.json.
    search: dict[str, Any] | None = None
    # With `max_megabytes`: the model's size and scores before and after pruning, for metrics.json.
    size: dict[str, Any] | None = None
    # With `max_megabytes`: the full model, as it was before pruning.
    unlimited: "Model | None" = None
    # How the fit used label names and unlabelled texts, for metrics.json.
    few_labels: dict[str, Any] | None = None
    # With `weak_labels`: the accuracy of each source and of the model, for metrics.json.
    weak_labels: dict[str, Any] | None = None
    # With `encoder_distill`: the encoder model that labelled the texts that this model learnt from.
    teacher: "Model | None" = None
    # With `encoder_distill`: this model's decision rule without the user's thresholds and targets.
    # The teacher has none of those, so this is the rule under which the two can be compared.
    untargeted_decision: Decision | None = None
    # The targets, such as `target_precision`, that the held-out rows could not support.
    unsupported_targets: list[UnsupportedTarget] = field(default_factory=list)
    # After a streamed fit: the number of training rows, and how many of them have each label.
    n_rows: int | None = None
    label_rows: list[int] = field(default_factory=list)

    @property
    def seconds(self) -> dict[str, float]:
        return {"features": self.feature_seconds, "fit": self.fit_seconds}


class DeviceLayer(Protocol):
    """A PyTorch layer that holds a copy of a model's weights on a GPU, and scores rows there.

    `solvers.linear.SparseLinear` implements this. `Model` knows only the protocol, so that it can
    load and predict without PyTorch.
    """

    @property
    def bias(self) -> "torch.Tensor": ...

    def blocks_and_scores(
        self, featurizers: list[Featurizer], inputs: Inputs
    ) -> "tuple[list[Block], np.ndarray]":
        """Return each featurizer's features on the layer's device, and the scores in NumPy."""


class _Scored(NamedTuple):
    """The scores of some rows, and a deferred call of `is_known` for each featurizer.

    Each call returns a mask of the rows that have a feature seen in training. The calls are
    deferred because callers that want only scores or probabilities never need the masks.
    """

    scores: np.ndarray
    known_checks: list[Callable[[], np.ndarray]]


@dataclass(eq=False, repr=False)
class Model:
    """A fitted linear classifier: scores = features @ weights + bias.

    Each of `featurizers` gives one block of feature columns, such as n-grams or an encoder's
    vector. `weights` is float32 of shape (features, outputs). A binary model has one output, and
    any other has an output for each label. `decision` turns the scores into labels.

    `settings` are the settings of the fit. A user's own optimizer or loss appears there only as a
    description, and not as an object. `columns` gives the training file's column names by role, as
    in {"text": ["title", "body"], "numeric": ["age"]}. If `layer` is set, prediction runs on that
    layer's GPU. `weight_step` is set for a model that was rounded, or pruned to a size limit: its
    n-gram weights are whole multiples of that step, so they can be saved as small integers.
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
    layer: DeviceLayer | None = None
    weight_step: float | None = None

    def __getstate__(self) -> dict[str, Any]:
        # Leave out the GPU's copy of the weights, so that the pickle also opens without a GPU.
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
    def pair_block(self) -> "PairFeaturizer | None":
        """The featurizer that compares two texts, if the model has one."""
        return self._block("pairs")

    @property
    def matrix_block(self) -> "MatrixFeaturizer | None":
        """The only featurizer of a `LinearClassifier`, which takes a matrix in place of texts."""
        return self._block("matrix")

    def _block(self, kind: str) -> Any:
        return next((block for block in self.featurizers if block.kind == kind), None)

    @property
    def other_columns(self) -> dict[str, str]:
        """The input columns needed besides the text, each mapped to the setting that named it."""
        roles = "text_pair", "numeric", "categorical"
        return {name: role for role in roles for name in self.columns.get(role, ())}

    @property
    def decimals(self) -> dict[str, str]:
        """The decimal mark ("." or ",") of each numeric column that had one in training."""
        block = self.column_block
        return block.decimals if block else {}

    def weights_by_block(self) -> list[np.ndarray]:
        """Split `weights` into the rows that belong to each featurizer. The parts are views."""
        edges = accumulate((block.n_features for block in self.featurizers), initial=0)
        return [self.weights[start:stop] for start, stop in pairwise(edges)]

    @property
    def batch_rows(self) -> int:
        """How many rows to predict at a time. More labels mean fewer rows, to bound the memory."""
        return max(1, min(_BATCH_ROWS, _BATCH_SCORES // len(self.labels)))

    @property
    def thresholds(self) -> dict[str, float]:
        """The probability that each label needs to be predicted, for labels with a threshold."""
        if self.decision.thresholds is None:
            return {}
        names = self.labels.names
        if not self.labels.multilabel:
            names = [names[self.decision.positive or 0]]
        return dict(zip(names, self.decision.thresholds.tolist(), strict=True))

    @property
    def threshold_label(self) -> int | None:
        """The index of the label that a threshold, or a target precision or recall, applies to.

        This is the label named by the `positive` setting. Without that setting, it is
        `decision.positive` for a single-label model that has a threshold, and otherwise None.
        """
        if self.settings.positive is not None:
            return self.labels.index(self.settings.positive, "`positive`")
        if self.thresholds and not self.labels.multilabel:
            return self.decision.positive
        return None

    @property
    def target_metric(self) -> str | None:
        """The metric that the thresholds were tuned to reach: "precision", "recall" or None."""
        target = self.settings.targets.for_label
        return target.metric if target else None

    @property
    def positive(self) -> str | None:
        """A binary model's positive label, if the user named one or the model has a threshold."""
        decision = self.decision
        if decision.link != "binary" or decision.positive is None:
            return None
        if decision.thresholds is None and self.settings.positive is None:
            return None
        return self.labels.names[decision.positive]

    @cached_property
    def levels(self) -> list[Level]:
        """The levels of the labels from the top down, or [] if the labels have none."""
        separator = self.settings.level_separator
        return levels_of(self.labels.names, separator) if separator else []

    @property
    def level_names(self) -> list[str]:
        """The name of each level: its column in the training file, or else its number from 1."""
        columns = self.columns.get("label", [])
        numbers = [str(depth + 1) for depth in range(len(self.levels))]
        return columns[: len(numbers)] if len(columns) > 1 else numbers

    def parents(self, min_confidence: float | None = None) -> Parents | None:
        """Return the rule for answering with a parent, or None if the model never does so.

        A `min_confidence` replaces the tuned confidence of every level.
        """
        above = self.levels[:-1]
        needed = self.decision.parent_confidences
        if min_confidence is not None:
            needed = [min_confidence] * len(above)
        return Parents(above, needed) if above and needed else None

    def inputs(self, texts: Texts, columns: Mapping[str, Sequence[Any]]) -> Inputs:
        """Wrap texts and the other columns' cells as the `Inputs` that `predict` takes.

        `PackedTexts`, which share one UTF-8 buffer, are decoded into Python strings only if the
        model has an encoder or compares pairs. The n-gram kernels read the buffer directly.
        """
        if isinstance(texts, PackedTexts) and not (self.encoder_block or self.pair_block):
            return Inputs(packed=texts, columns=columns)
        return Inputs(list(texts), columns=columns)

    def scores(self, inputs: Inputs) -> np.ndarray:
        """Return the raw linear scores (logits), shape (rows, outputs)."""
        return self._score(inputs).scores

    def probabilities(self, inputs: Inputs) -> np.ndarray:
        """Return the probabilities, shape (rows, labels)."""
        return self.decision.probabilities(self.scores(inputs))

    def predict(
        self,
        inputs: Inputs,
        *,
        min_confidence: float | None = None,
        top_k: int | None = None,
        with_probabilities: bool = False,
    ) -> Predictions:
        """Return each row's predicted labels, probabilities and confidence.

        `min_confidence` overrides the confidence below which the model abstains. `top_k` and
        `with_probabilities` add columns to the result's table.
        """
        scores, known_checks = self._score(inputs)
        probabilities = self.decision.probabilities(scores)
        checked("min_confidence", min_confidence, Fraction | None)
        parents = self.parents(min_confidence)
        if min_confidence is None:
            min_confidence = self.decision.min_confidence
        return Predictions(
            self.labels,
            probabilities,
            decided=self.decision.decide(probabilities),
            has_known_feature=reduce(or_, (is_known() for is_known in known_checks)),
            min_confidence=min_confidence,
            top_k=top_k,
            with_probabilities=with_probabilities,
            parents=parents,
        )

    def with_gate(self, inputs: Inputs) -> Inputs:
        """If the encoder runs only on unsure rows, add how much of it each of these rows gets."""
        block = self.encoder_block
        if block is None or block.gate is None or "gate" in inputs.prepared:
            return inputs
        scores, on_host = self.bias, inputs.on_host()
        for featurizer, weights in zip(self.featurizers, self.weights_by_block(), strict=True):
            if featurizer is not block:
                scores = scores + _score_block(on_host, featurizer, weights)[0]
        return inputs.with_prepared("gate", gate_openness(scores, block.gate))

    def _score(self, inputs: Inputs) -> _Scored:
        """Score the rows. If a GPU that `device="auto"` chose fails, move to the CPU for good."""
        inputs = self.with_gate(inputs)

        def on_cpu() -> _Scored:
            self.layer = None
            return self._score_with(None, inputs.on_host())

        # A loaded model has no `details.device`. It is on a GPU only if the user asked for that
        # GPU by name, so a failure there is reported.
        automatic = self.details.device is not None and self.settings.device == "auto"
        return with_cpu_fallback(
            lambda: self._score_with(self.layer, inputs), on_cpu, allowed=automatic
        )

    def _score_with(self, layer: DeviceLayer | None, inputs: Inputs) -> _Scored:
        """Score the rows with `layer` on its device, or on the CPU if `layer` is None."""
        activity = f"scoring {len(inputs):,} rows for {len(self.labels):,} labels"
        advice = "Score fewer rows at a time, as `streaming=True` does."
        known_checks: list[Callable[[], np.ndarray]] = []
        with explain_out_of_memory(activity, advice):
            if layer is not None:
                blocks, scores = layer.blocks_and_scores(self.featurizers, inputs)
                for featurizer, block in zip(self.featurizers, blocks, strict=True):
                    known_checks.append(partial(featurizer.is_known, inputs, block))
                return _Scored(scores, known_checks)
            scores = self.bias
            for featurizer, weights in zip(self.featurizers, self.weights_by_block(), strict=True):
                block_scores, is_known = _score_block(inputs, featurizer, weights)
                scores = scores + block_scores
                known_checks.append(is_known)
            return _Scored(scores, known_checks)


def _score_block(
    inputs: Inputs, featurizer: Featurizer, weights: np.ndarray
) -> tuple[np.ndarray, Callable[[], np.ndarray]]:
    """Return one featurizer's part of the scores, and its entry for `_Scored.known_checks`."""
    if isinstance(featurizer, NgramFeaturizer) and featurizer.kind not in inputs.prepared:
        # This kernel adds up the weights of each text's terms, without building a feature matrix.
        scores, known = featurizer.score(inputs.any_texts, weights)
        return scores, lambda: known
    block = featurizer.transform(inputs)
    scores = block @ weights if isinstance(block, np.ndarray) else multiply(block, weights)
    return scores, partial(featurizer.is_known, inputs, block)


def with_threshold(model: Model, threshold: float | None, positive: Any) -> Model:
    """Return a model that decides as if it had been trained with this `threshold` and `positive`.

    `positive` is the label that the threshold applies to, and defaults to the one from training.
    A multilabel model's other labels keep their thresholds. The new model's settings have no
    targets such as `target_precision`, since the new threshold was not tuned to reach them.
    """
    labels = model.labels
    if threshold is not None and model.decision.median:
        raise InputError(
            "A model of ordered labels answers with the median label, so it takes no `threshold`. "
            'Filter on its column "expected" instead.'
        )
    label = model.threshold_label if positive is None else labels.index(positive, "`positive`")
    if threshold is None:
        return _with_positive(model, label, positive)
    if labels.multilabel:
        thresholds = np.array([model.thresholds.get(name, 0.5) for name in labels.names])
        if label is None:
            thresholds[:] = threshold
        else:
            thresholds[label] = threshold
        decision = replace(model.decision, thresholds=thresholds)
    else:
        if label is None:
            label = _infer_threshold_class(labels)
        decision = replace(model.decision, thresholds=np.array([float(threshold)]), positive=label)
    if (accuracy := model.settings.target_accuracy) is not None:
        warn(
            "The model still abstains below the confidence that was tuned in training. That "
            "confidence was tuned without the new `threshold`, so the model may miss the accuracy "
            f"of {accuracy:g} that it was trained for."
        )
    elif decision.min_confidence == NEVER:
        # The model abstained on every row only because it missed a `target_recall`, which the new
        # threshold replaces.
        decision = replace(decision, min_confidence=None)
    settings = replace(
        model.settings,
        threshold=threshold,
        positive=None if label is None else labels.names[label],
        target_precision=None,
        target_recall=None,
        target_accuracy=None,
    )
    return replace(model, decision=decision, settings=settings)


def _with_positive(model: Model, label: int | None, positive: Any) -> Model:
    """Make `positive`, whose index is `label`, the positive class without setting a threshold."""
    if label == model.threshold_label:
        return model
    if not model.labels.binary or model.thresholds:
        raise InputError(
            "`positive` names the label that a threshold applies to, but no threshold was given "
            "for this label. Give `threshold` too."
        )
    decision = replace(model.decision, positive=label)
    return replace(model, decision=decision, settings=replace(model.settings, positive=positive))


def _infer_threshold_class(labels: LabelSet) -> int:
    """Return the index of the positive class in a pair such as no/yes, or raise InputError."""
    if labels.binary and (label := infer_positive_class(labels.names)) is not None:
        return label
    choices = " or ".join(format_setting("positive", name) for name in labels.names[:2])
    raise InputError(
        f"A threshold applies to one class, and it is not clear which of the model's {len(labels)} "
        f"classes you mean. Name the class, as in {choices}."
    )
