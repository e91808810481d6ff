"""Learn from label names and unlabelled texts, by logistic regression on an encoder's last layer.

The encoder's vector for each label's name counts as one more training row. Unlabelled texts are
used by self-training: the model predicts their labels, those predictions are smoothed over each
text's nearest neighbours, and the model is fitted again with the results as pseudo-labels.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from textclf_torch._core.labels import indicator
from textclf_torch._kernels.block_matrix import BlockMatrix
from textclf_torch._kernels.sparse import SparseRows
from textclf_torch.features.base import Inputs
from textclf_torch.features.encoder.encoding import Encoder
from textclf_torch.features.encoder.featurizer import EncoderFeaturizer
from textclf_torch.settings.fit import FitSettings, TextSettings
from textclf_torch.solvers.fits import Fit, Solution, Targets
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.solve import solve
from textclf_torch.training.device_choice import FitSize, choose_device
from textclf_torch.training.few_labels.neighbours import neighbour_graph, whitened_within_classes
from textclf_torch.training.rows import LabelledRows

# The logistic model's inverse penalty, and its (loose) convergence tolerance.
_C, _TOLERANCE = 50.0, 2e-2

# A name's vector is the mean over these phrasings, which is closer to real texts than the name is.
_PHRASINGS = "{}", "This is about {}.", "I have a question about {}."
# Names that predict every labelled row correctly are each worth this many rows.
_MAX_NAME_WEIGHT = 8.0
# If some label has no rows and must be learnt from its name, names are worth at least this many.
_MIN_NAME_WEIGHT = 2.0

# How many times the unlabelled texts are labelled. The model is refitted in between.
_ROUNDS = 3
# Probabilities are raised to this power before smoothing, so that a confident neighbour outweighs
# several uncertain ones.
_SHARPNESS = 2.0
# Smoothing takes `_STEPS` steps. In each, a text gets this share of its probabilities from its
# nearest neighbours, and the rest from the model's prediction.
_NEIGHBOURS, _STEPS, _FROM_NEIGHBOURS = 10, 10, 0.8
# How many labelled rows one pseudo-labelled text is worth, and the limit for all such texts.
_TEXT_WEIGHT, _TOTAL_WEIGHT = 0.1, 2000.0
# A fold only has to show whether self-training helps, so it uses at most this many of the texts.
_FOLD_TEXTS = 20_000


class PseudoLabels(NamedTuple):
    """The predicted class index of each unlabelled text, and that class's probability."""

    targets: np.ndarray
    confidence: np.ndarray

    @property
    def weights(self) -> np.ndarray:
        """Each text's sample weight, on a scale where a labelled row has weight 1."""
        return self.confidence * min(_TEXT_WEIGHT, _TOTAL_WEIGHT / len(self.targets))


class _Pool:
    """Unlabelled texts and their features, both as an array and as a matrix on the device."""

    def __init__(self, texts: Inputs, features: np.ndarray, device: torch.device) -> None:
        self.texts = texts
        self.features = features
        self.matrix = BlockMatrix.of([features], device)


class FewLabelLearner:
    """Fits models on labelled rows together with the label names and any unlabelled texts.

    `rows` and their unlabelled texts must already have the encoder's vectors. `texts[k]` is label
    k's name and description, from `preparing.label_texts`, or "" if the label is learnt from its
    rows alone.

    The learner keeps the names and the unlabelled texts, but not the labelled rows. Each method
    takes those as an argument, so a cross-validation fold never sees its held-out labels.
    """

    def __init__(self, settings: TextSettings, rows: LabelledRows, texts: list[str]) -> None:
        self.settings = settings
        self.labels = rows.labels
        self.unlabelled = rows.unlabelled
        self.texts = texts
        self.named = np.array([bool(text) for text in texts])
        # At least two labels need names, because we subtract the names' mean vector.
        if self.named.sum() < 2:
            self.named[:] = False
        self.block, self.name_vectors = self._encode_names(self.unlabelled or rows.inputs)
        n_layers, width = self.block.centre.shape
        self.scale = float(self.block.scale[0, 0]) * n_layers**0.5
        self.fit_settings = FitSettings(
            C=_C,
            tolerance=_TOLERANCE,
            optimizer="cg" if settings.optimizer == "cg" else "auto",
            device=settings.device,
            seed=settings.seed,
        )
        n_rows = len(rows) + len(self.unlabelled or ())
        size = FitSize(n_rows, width, n_rows * width, rows.labels.n_outputs)
        self.device = choose_device(self.fit_settings, size)

    def _encode_names(self, real_texts: Inputs) -> tuple[EncoderFeaturizer, np.ndarray]:
        """Return a featurizer fitted on `real_texts`, and a vector for each label's name.

        The vectors of short names lie apart from those of real texts. So they are shifted and
        scaled to have the same mean and spread as the texts.
        """
        encoder = Encoder.of(self.settings)
        if not self.named.any():
            block = EncoderFeaturizer.fit(encoder, real_texts.prepared["encoder"])
            return block, np.zeros((len(self.texts), *block.centre.shape), np.float32)
        phrased = [phrasing.format(text) for phrasing in _PHRASINGS for text in self.texts]
        vectors = np.mean(np.split(encoder.vectors(phrased), len(_PHRASINGS)), 0)
        reference = real_texts.prepared["encoder"] if len(real_texts) else vectors[self.named]
        block = EncoderFeaturizer.fit(encoder, reference)
        offsets = vectors - vectors[self.named].mean(0)
        offsets /= np.linalg.norm(offsets, axis=2, keepdims=True).clip(1e-6)
        return block, block.centre + offsets / (block.scale * len(block.centre) ** 0.5)

    @property
    def spreads(self) -> bool:
        """Whether self-training is possible. It needs unlabelled texts and single-label data."""
        return self.unlabelled is not None and not self.labels.multilabel

    def name_weights(self, rows: LabelledRows) -> np.ndarray:
        """Return the sample weight of each label's name, where one of `rows` has weight 1.

        Labels with no usable name get 0. All others get the same weight, which depends on how well
        the names alone predict `rows`.
        """
        weight = 0.0
        if len(rows) and self.named.any():
            weight = _MAX_NAME_WEIGHT * self._skill_of_names(rows) ** 2
        if (self.named & (rows.support == 0)).any() and rows.descriptions is not None:
            weight = max(weight, _MIN_NAME_WEIGHT)
        return weight * self.named

    def _skill_of_names(self, rows: LabelledRows) -> float:
        """Return how well the names alone classify `rows`, from 0 for chance to 1 for no errors.

        Each row is given the label whose name is most similar to it.
        """
        gold = indicator(rows.targets, len(self.named))[:, self.named]
        has_named_label = gold.any(1)
        if not has_named_label.any():
            return 0.0
        similarities = self._features(rows.inputs) @ self._name_features[self.named].T
        gold = gold[has_named_label]
        guesses = similarities[has_named_label].argmax(1)
        # Every label counts equally, so that guessing the largest class for all rows earns nothing.
        row_weights = (gold / gold.sum(0).clip(1)).sum(1)
        accuracy = np.average(gold[np.arange(len(gold)), guesses], weights=row_weights)
        chance = np.average(gold.mean(1), weights=row_weights)
        return float(max(0.0, accuracy - chance) / max(1 - chance, 1e-9))

    def member(
        self,
        rows: LabelledRows,
        block: EncoderFeaturizer,
        self_trained: bool,
        in_fold: bool,
        device: torch.device,
    ) -> Solution:
        """Fit a candidate model for `model=auto` to blend, on `rows` and the label names.

        If `self_trained`, it also learns from the unlabelled texts, or from a sample of them if
        `in_fold`. `block` is the search's encoder featurizer, which centres and scales the vectors
        differently from ours. The returned weights apply to `block`'s last-layer features.
        """
        solution = self._fit(rows)
        if self_trained:
            pool = self._fold_pool if in_fold else self._pool
            solution = self._fit(rows, pool, self._pseudo_labels(pool, rows, solution))
        weights, bias = (part.detach().cpu().numpy() for part in solution.linear.parameters())
        shift = (block.centre[0] - self.block.centre[0]) * self.scale
        bias = bias + weights @ shift
        weights = weights.T * (self.scale / block.scale[0, 0])
        return solution._replace(linear=SparseLinear.from_arrays(weights, bias, device))

    def with_extra_rows(
        self, rows: LabelledRows, *, self_trained: bool, in_fold: bool
    ) -> LabelledRows:
        """Return `rows` followed by a weighted row for each label's name, for any model to fit.

        If `self_trained`, the unlabelled texts follow too, with their pseudo-labels. If `in_fold`,
        only a sample of those texts is used.
        """
        weights = self.name_weights(rows)
        used = np.flatnonzero(weights)
        named = Inputs([self.texts[label] for label in used], {"encoder": self.name_vectors[used]})
        extended = rows.followed_by(named, self._targets(used), weights[used])
        if self_trained:
            pool = self._fold_pool if in_fold else self._pool
            pseudo = self._pseudo_labels(pool, rows, self._fit(rows))
            extended = extended.followed_by(pool.texts, pseudo.targets, pseudo.weights)
        return extended

    def _pseudo_labels(self, pool: _Pool, rows: LabelledRows, solution: Solution) -> PseudoLabels:
        """Label the unlabelled texts by self-training, from a `solution` fitted without them."""
        probabilities = self._probabilities(solution, pool)
        vectors = pool.matrix.dense
        graph = None
        if vectors is not None and len(vectors) > 1:
            vectors = whitened_within_classes(vectors, probabilities.argmax(1))
            graph = neighbour_graph(vectors, _NEIGHBOURS, self.settings.seed)
        pseudo = _smoothed_labels(graph, probabilities)
        del vectors, probabilities  # With a million texts, these take gigabytes.
        for _ in range(_ROUNDS - 1):
            solution = self._fit(rows, pool, pseudo)
            pseudo = _smoothed_labels(graph, self._probabilities(solution, pool))
        return pseudo

    def _probabilities(self, solution: Solution, pool: _Pool) -> Tensor:
        """Return softmax(`_SHARPNESS` * scores) for the unlabelled texts, (texts, classes)."""
        scores = solution.linear.scores(pool.matrix).mul_(_SHARPNESS)
        if self.labels.binary:
            scores = torch.cat([-scores, scores], 1) / 2
        return scores.softmax(1)

    def _fit(
        self, rows: LabelledRows, pool: _Pool | None = None, pseudo: PseudoLabels | None = None
    ) -> Solution:
        """Fit logistic regression on the names, the rows, and any pseudo-labelled `pool`."""
        name_weights = self.name_weights(rows)
        used = np.flatnonzero(name_weights)
        parts = [(self._name_features[used], self._targets(used), name_weights[used])]
        if len(rows):
            parts.append((self._features(rows.inputs), rows.targets, rows.relative_weights))
        if pool and pseudo:
            parts.append((pool.features, pseudo.targets, pseudo.weights))
        features, targets, weights = map(np.concatenate, zip(*parts, strict=True))
        matrix = BlockMatrix.of([features], self.device)
        fit = Fit(self.fit_settings, weights)
        return next(solve(matrix, Targets(self.labels, targets, self.device), [fit]))

    def _targets(self, labels: np.ndarray) -> np.ndarray:
        """Encode label indices as targets. Multilabel data needs a 0/1 matrix."""
        return indicator(labels, len(self.labels)) if self.labels.multilabel else labels

    def _features(self, inputs: Inputs) -> np.ndarray:
        """Return the encoder's last layer, centred and scaled to a mean squared norm of 1."""
        features = inputs.prepared["encoder"][:, 0] - self.block.centre[0]
        features *= self.scale
        return features

    @cached_property
    def _name_features(self) -> np.ndarray:
        return self._features(Inputs(prepared={"encoder": self.name_vectors}))

    @cached_property
    def _pool(self) -> _Pool:
        assert self.unlabelled is not None
        return _Pool(self.unlabelled, self._features(self.unlabelled), self.device)

    @cached_property
    def _fold_pool(self) -> _Pool:
        texts = fold_sample(self._pool.texts, self.settings.seed)
        if texts is self._pool.texts:
            return self._pool
        return _Pool(texts, self._features(texts), self.device)


def fold_sample(texts: Inputs, seed: int) -> Inputs:
    """Return the unlabelled texts that cross-validation uses: a random 20,000 at most."""
    if len(texts) <= _FOLD_TEXTS:
        return texts
    return texts.take(np.random.default_rng(seed).permutation(len(texts))[:_FOLD_TEXTS])


def _smoothed_labels(graph: SparseRows | None, probabilities: Tensor) -> PseudoLabels:
    """Average each text's class probabilities with its neighbours', and pick the likeliest class.

    This is label propagation over `graph`. `probabilities` has shape (texts, classes).
    """
    mixed = probabilities
    if graph is not None:
        for _ in range(_STEPS):
            mixed = (graph @ mixed).lerp_(probabilities, 1 - _FROM_NEIGHBOURS)
    # Divide each class by the square root of its total, so that a large class does not take over
    # the small ones. Dividing by the total itself would force the classes to be of equal size.
    mixed = mixed / mixed.sum(0).sqrt_().clamp_(min=1e-6)
    best, targets = mixed.max(1)
    return PseudoLabels(targets.cpu().numpy(), (best / mixed.sum(1)).cpu().numpy())
