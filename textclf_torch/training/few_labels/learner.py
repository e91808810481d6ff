"""Self-training: a logistic model on the encoder's last layer, from rows, names and other texts.

Each label's name is one more row. The model then labels the unlabelled texts, those labels are
smoothed over each text's nearest neighbours, and the model is fitted again with them. Every method
takes the labelled rows as an argument, so a fold's model never learns from the fold's own labels.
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
from textclf_torch.features.encoder.featurizer import Encoder, EncoderFeaturizer
from textclf_torch.settings.fit import FitSettings, TextSettings
from textclf_torch.solvers.fits import Fit, Solution, Targets
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.solve import solve
from textclf_torch.training.device_choice import FitSize, choose_device
from textclf_torch.training.few_labels import names
from textclf_torch.training.few_labels.neighbours import neighbour_graph, whitened_within_classes
from textclf_torch.training.rows import LabelledRows

# Probabilities are squared before they are spread, so that a sure neighbour outweighs unsure ones.
_C, _TOLERANCE, _SHARPNESS = 50.0, 2e-2, 2.0
_NEIGHBOURS, _ROUNDS, _STEPS, _FROM_NEIGHBOURS = 10, 3, 10, 0.8
# What one model-labelled text is worth in rows, and the most that all of them are worth together.
_TEXT_WEIGHT, _TOTAL_WEIGHT = 0.1, 2000.0
# What a name is worth at least, when some label has no rows to be learnt from.
_NAME_WEIGHT = 2.0
# A fold only has to judge the method, so it learns from at most this many of the texts.
_FOLD_TEXTS = 20_000


class ModelLabels(NamedTuple):
    """A class index for each unlabelled text, and the probability that it is right."""

    targets: np.ndarray
    confidence: np.ndarray

    @property
    def weights(self) -> np.ndarray:
        return self.confidence * min(_TEXT_WEIGHT, _TOTAL_WEIGHT / len(self.targets))


class Pool:
    """Unlabelled texts, with their features on the host and on a device."""

    def __init__(self, texts: Inputs, features: np.ndarray, device: torch.device) -> None:
        self.texts, self.features = texts, features
        self.matrix = BlockMatrix.of([features], device)


def fold_sample(texts: Inputs, seed: int) -> Inputs:
    """Return the unlabelled texts that a fold learns from."""
    if len(texts) <= _FOLD_TEXTS:
        return texts
    return texts.take(np.random.default_rng(seed).permutation(len(texts))[:_FOLD_TEXTS])


def _spread(graph: SparseRows | None, probabilities: Tensor) -> ModelLabels:
    """Mix each text's (n, classes) probabilities with its neighbours', and take the best."""
    mixed = probabilities
    if graph is not None:
        for _ in range(_STEPS):
            mixed = (graph @ mixed).lerp_(probabilities, 1 - _FROM_NEIGHBOURS)
    # This keeps one class from swallowing others. Dividing by the total itself would force
    # classes of equal size.
    mixed = mixed / mixed.sum(0).sqrt_().clamp_(min=1e-6)
    best, targets = mixed.max(1)
    return ModelLabels(targets.cpu().numpy(), (best / mixed.sum(1)).cpu().numpy())


class FewLabelLearner:
    """Takes rows whose inputs, and unlabelled texts if any, have the encoder's vectors."""

    def __init__(self, settings: TextSettings, rows: LabelledRows, texts: list[str]) -> None:
        """`texts` stand for the labels. A label whose text is "" is learnt from its rows alone."""
        self.settings, self.labels, self.unlabelled = settings, rows.labels, rows.unlabelled
        self.texts, self.named = texts, np.array(list(map(bool, texts)))
        self.named &= self.named.sum() > 1  # A name is centred among the others.
        encoder = Encoder.of(settings)
        vectors = None
        if self.named.any():
            phrased = [phrasing.format(text) for phrasing in names.PHRASINGS for text in texts]
            vectors = np.mean(np.split(encoder.vectors(phrased), len(names.PHRASINGS)), 0)
        known = self.unlabelled or rows.inputs
        reference = known.prepared["encoder"] if len(known) else vectors[self.named]  # type: ignore[index]
        self.block = block = EncoderFeaturizer.fit(encoder, reference)
        self.name_vectors = np.zeros((len(texts), *block.centre.shape), np.float32)
        if vectors is not None:
            # Names lie apart from real texts, so they are moved to the texts' centre and spread.
            offsets = vectors - vectors[self.named].mean(0)
            offsets /= np.linalg.norm(offsets, axis=2, keepdims=True).clip(1e-6)
            self.name_vectors = block.centre + offsets / (block.scale * len(block.centre) ** 0.5)
        self.scale = float(block.scale[0, 0]) * len(block.centre) ** 0.5
        n_rows, width = len(rows) + len(self.unlabelled or ()), block.centre.shape[1]
        size = FitSize(n_rows, width, n_rows * width, rows.labels.n_outputs)
        self.fit_settings = FitSettings(
            C=_C,
            tolerance=_TOLERANCE,
            optimizer="cg" if settings.optimizer == "cg" else "auto",
            device=settings.device,
            seed=settings.seed,
        )
        self.device = choose_device(self.fit_settings, size)

    @property
    def spreads(self) -> bool:
        """Whether there are unlabelled texts to spread labels over."""
        return self.unlabelled is not None and not self.labels.multilabel

    def name_weights(self, rows: LabelledRows) -> np.ndarray:
        """Return how many of these rows each label's name is worth, (labels,)."""
        weight = 0.0
        if len(rows) and self.named.any():
            similarities = self._features(rows.inputs) @ self._name_features.T
            weight = names.weight_of_names(similarities, rows, self.named)
        if (self.named & (rows.support == 0)).any() and rows.descriptions is not None:
            weight = max(weight, _NAME_WEIGHT)
        return weight * self.named

    def member(
        self,
        rows: LabelledRows,
        block: EncoderFeaturizer,
        self_trained: bool,
        in_fold: bool,
        device: torch.device,
    ) -> Solution:
        """Fit a member of `model=auto`, as a layer over the last layer's columns of `block`."""
        solution = self._fit(rows)
        if self_trained:
            pool = self._sample if in_fold else self._pool
            solution = self._fit(rows, pool, self._labels_of(pool, rows, solution))
        weights, bias = (part.detach().cpu().numpy() for part in solution.linear.parameters())
        shift = (block.centre[0] - self.block.centre[0]) * self.scale
        weights, bias = weights.T * (self.scale / block.scale[0, 0]), bias + weights @ shift
        return solution._replace(linear=SparseLinear.from_arrays(weights, bias, device))

    def with_extra_rows(
        self, rows: LabelledRows, *, self_trained: bool, in_fold: bool
    ) -> LabelledRows:
        """Add a row for each name and, if `self_trained`, for each unlabelled text."""
        weights = self.name_weights(rows)
        used = np.flatnonzero(weights)
        named = Inputs([self.texts[i] for i in used], {"encoder": self.name_vectors[used]})
        extended = rows.followed_by(named, self._targets(used), weights[used])
        if self_trained:
            pool = self._sample if in_fold else self._pool
            found = self._labels_of(pool, rows, self._fit(rows))
            extended = extended.followed_by(pool.texts, found.targets, found.weights)
        return extended

    def _labels_of(self, pool: Pool, rows: LabelledRows, solution: Solution) -> ModelLabels:
        """Label the pool, starting from a model that has not seen it."""
        probabilities, vectors, graph = self._probabilities(solution, pool), pool.matrix.dense, None
        if vectors is not None and len(vectors) > 1:
            vectors = whitened_within_classes(vectors, probabilities.argmax(1))
            graph = neighbour_graph(vectors, _NEIGHBOURS, self.settings.seed)
        found = _spread(graph, probabilities)
        del vectors, probabilities  # With a million texts, these take gigabytes.
        for _ in range(_ROUNDS - 1):
            found = _spread(graph, self._probabilities(self._fit(rows, pool, found), pool))
        return found

    def _probabilities(self, solution: Solution, pool: Pool) -> Tensor:
        scores = solution.linear.scores(pool.matrix).mul_(_SHARPNESS)
        return (torch.cat([-scores, scores], 1) / 2 if self.labels.binary else scores).softmax(1)

    def _fit(
        self, rows: LabelledRows, pool: Pool | None = None, found: ModelLabels | None = None
    ) -> Solution:
        name_weights = self.name_weights(rows)
        used = np.flatnonzero(name_weights)
        parts = [(self._name_features[used], self._targets(used), name_weights[used])]
        if len(rows):
            parts.append((self._features(rows.inputs), rows.targets, rows.relative_weights))
        if pool and found:
            parts.append((pool.features, found.targets, found.weights))
        features, targets, weights = map(np.concatenate, zip(*parts, strict=True))
        matrix, fit = BlockMatrix.of([features], self.device), Fit(self.fit_settings, weights)
        return next(solve(matrix, Targets(self.labels, targets, self.device), [fit]))

    def _targets(self, labels: np.ndarray) -> np.ndarray:
        return indicator(labels, len(self.labels)) if self.labels.multilabel else labels

    def _features(self, inputs: Inputs) -> np.ndarray:
        """Return the last layer, centred, and scaled to a mean squared norm of 1."""
        features = inputs.prepared["encoder"][:, 0] - self.block.centre[0]
        features *= self.scale
        return features

    @cached_property
    def _name_features(self) -> np.ndarray:
        return self._features(Inputs(prepared={"encoder": self.name_vectors}))

    @cached_property
    def _pool(self) -> Pool:
        assert self.unlabelled is not None
        return Pool(self.unlabelled, self._features(self.unlabelled), self.device)

    @cached_property
    def _sample(self) -> Pool:
        texts = fold_sample(self._pool.texts, self.settings.seed)
        return (
            self._pool
            if texts is self._pool.texts
            else Pool(texts, self._features(texts), self.device)
        )
