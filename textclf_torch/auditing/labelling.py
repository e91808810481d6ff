"""Choose which unlabelled texts to label next.

A random sample makes an unbiased test set. The most useful training rows are the centres of
clusters: of all the texts at first, and later of the texts that the model is least sure of. Taking
just the least sure texts would spend a round of labelling on a few doubts, many times over.
"""

import heapq
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:  # These are slow to import, and `random_sample` is used without them.
    from textclf_torch.features.base import Inputs
    from textclf_torch.model.model import Model

# The largest random sample. A test set of this size measures accuracy to within about 7 points.
_MOST_ROWS = 200
# At least this many of the least sure texts are clustered. With no model, this many random ones.
_UNSURE_TEXTS = 1500
_RANDOM_TEXTS = 6000
# Texts are compared by this many characters from their start.
_COMPARED_CHARACTERS = 600
# A term that is in at least this share of the texts is cheaper to multiply as a dense column.
_DENSE_SHARE = 0.03


def random_sample(rows: np.ndarray, seed: int) -> np.ndarray:
    """Draw a fifth of the row indices in `rows`, but at most 200, in random order."""
    return np.random.default_rng(seed).choice(rows, min(_MOST_ROWS, len(rows) // 5), replace=False)


@dataclass(frozen=True)
class ChosenText:
    """A text to label. `index` is its position among the unlabelled texts.

    `margin` is the gap between the probabilities of the two likeliest labels, `predicted` and
    `alternative`. For a multilabel model, `margin` is the smallest distance of any label's
    probability from its threshold, and `alternative` is `predicted` with that label added or
    removed. All three are None if there is no model yet.
    """

    index: int
    predicted: str | list[str] | None = None
    alternative: str | list[str] | None = None
    margin: float | None = None


def choose_texts(
    model: "Model | None",
    inputs: "Inputs",
    rows: np.ndarray,
    most: int,
    seed: int,
    *,
    thresholds: np.ndarray | float | None = None,
    unsure_share: float = 1.0,
) -> list[ChosenText]:
    """Choose up to `most` of the texts whose indices are `rows`, the most useful first.

    `unsure_share` is the share of the clustered texts that are picked for their small margins. The
    others are picked at random. A model that learnt from its own guesses needs a share below 1,
    since it is sure of its early mistakes. A multilabel model needs `thresholds`.
    """
    candidates = np.random.default_rng(seed).permutation(rows)
    if model is None or not unsure_share:
        candidates = candidates[: max(_RANDOM_TEXTS, most)]
    elif len(rows) > (n_unsure := max(_UNSURE_TEXTS, 2 * most)):
        batches = np.array_split(candidates, -(-len(rows) // model.batch_rows))
        margins = [_margins(model.probabilities(inputs.take(b)), thresholds) for b in batches]
        unsure = np.argsort(np.concatenate(margins), kind="stable")[:n_unsure]
        others = np.delete(candidates, unsure)[: round(n_unsure / unsure_share) - n_unsure]
        candidates = np.concatenate([candidates[unsure], others])
    # More texts than can be clustered in a few seconds follow the clusters' centres, as they are.
    clustered, rest = np.split(candidates, [_RANDOM_TEXTS])
    texts = [inputs.texts[row][:_COMPARED_CHARACTERS] for row in clustered.tolist()]
    if model is not None and model.settings.text_pair:
        seconds = inputs.columns[model.settings.text_pair]
        texts = [f"{text}\n{seconds[row]}" for text, row in zip(texts, clustered, strict=True)]
    centres = cluster_centres(_similarities(texts), most) if texts else []
    chosen = np.concatenate([clustered[centres], rest])[:most]
    if model is None or not len(chosen):
        return list(map(ChosenText, chosen.tolist()))
    return _with_answers(model, inputs, chosen, thresholds)


def cluster_centres(similarities: np.ndarray, most: int) -> list[int]:
    """Return up to `most` cluster centres (k-medoids), given a symmetric matrix of similarities.

    Each step adds the text that most raises the sum, over all texts, of the similarity to the
    nearest centre. So the first n centres are a good choice for any n. A text's gain can only fall
    as centres are added, so it is recomputed only when the text comes to the top of the heap.
    """
    nearest = np.zeros(len(similarities), similarities.dtype)
    heap = [(-gain, row) for row, gain in enumerate(similarities.sum(1).tolist())]
    heapq.heapify(heap)
    centres: list[int] = []
    while heap and len(centres) < most:
        _, row = heapq.heappop(heap)
        gain = float(np.maximum(similarities[row] - nearest, 0).sum())
        if heap and gain < -heap[0][0]:
            heapq.heappush(heap, (-gain, row))
        else:
            centres.append(row)
            np.maximum(nearest, similarities[row], out=nearest)
    return centres


def _similarities(texts: list[str]) -> np.ndarray:
    """Return the cosine similarities of the texts' TF-IDF of words and character n-grams."""
    from textclf_torch.features.ngrams import featurizer
    from textclf_torch.settings.ngrams import NgramSettings

    settings = NgramSettings(char_ngrams=(2, 5))
    counts = featurizer.count(settings, texts)
    if not counts.nnz:
        return np.eye(len(texts), dtype=np.float32)
    matrix = featurizer.fit_counts(counts, None, settings)[1].tocsc()  # type: ignore[union-attr]
    frequencies = np.diff(matrix.indptr)
    is_common = frequencies >= _DENSE_SHARE * len(texts)
    common = matrix[:, is_common].toarray()
    rare = matrix[:, ~is_common & (frequencies > 1)].tocsr()
    similarities: np.ndarray = common @ common.T
    transposed = rare.T.tocsr()
    for start in range(0, len(texts), 500):
        similarities[start : start + 500] += (rare[start : start + 500] @ transposed).toarray()
    return similarities


def _margins(probabilities: np.ndarray, thresholds: np.ndarray | float | None) -> np.ndarray:
    if thresholds is not None:
        return np.asarray(np.abs(probabilities - thresholds).min(1))
    second, first = np.partition(probabilities, -2)[:, -2:].T
    return np.asarray(first - second)


def _with_answers(
    model: "Model", inputs: "Inputs", chosen: np.ndarray, thresholds: np.ndarray | float | None
) -> list[ChosenText]:
    names = np.array(model.labels.names, dtype=object)
    probabilities = model.probabilities(inputs.take(chosen))
    margins = _margins(probabilities, thresholds).tolist()
    texts = []
    for row, chances, margin in zip(chosen.tolist(), probabilities, margins, strict=True):
        if thresholds is None:
            predicted, alternative = names[np.argsort(-chances, kind="stable")[:2]]
        else:
            reached = chances >= thresholds
            changed = reached ^ (np.arange(len(names)) == np.abs(chances - thresholds).argmin())
            predicted, alternative = names[reached].tolist(), names[changed].tolist()
        texts.append(ChosenText(row, predicted, alternative, margin))
    return texts
