"""Save and restore fitted n-grams as JSON and arrays, as docs/model-format.md describes.

Kernels do not check their indices, so everything read back is checked here.
"""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from textclf_torch.errors import InputError
from textclf_torch.features.base import Arrays
from textclf_torch.features.ngrams.blocks import Block, Terms, initial_terms
from textclf_torch.features.ngrams.buckets import Buckets
from textclf_torch.features.ngrams.lexicon import PADDING, Lexicon
from textclf_torch.features.ngrams.patterns import PatternBlock
from textclf_torch.features.ngrams.phrases import Phrases
from textclf_torch.features.reduction import Reduction
from textclf_torch.features.weighting import scheme_of
from textclf_torch.settings.ngrams import OLD_FORMAT_VALUES, NgramSettings, check_ngrams

FORMAT = 4
Parts = tuple[NgramSettings, Terms, np.ndarray, Reduction | None]


def dump(
    settings: NgramSettings, terms: Terms, idf: np.ndarray, reduction: Reduction | None
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    values = {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in asdict(settings).items()
    }
    arrays = {"idf": idf, **(reduction._asdict() if reduction else {})}
    for block in terms.blocks:
        arrays |= {f"{block.name}.{name}": array for name, array in block.terms.arrays().items()}
    stop_words = list(terms.tokenizer.stop_words)
    return {"format": FORMAT, "settings": values, "stop_words": stop_words}, arrays


def restore(description: Any, arrays: Arrays) -> Parts:
    version = description.get("format") if isinstance(description, Mapping) else None
    if isinstance(version, int) and version > FORMAT:
        raise InputError(
            f"The features were saved in format {version}, and this version reads up to {FORMAT}. "
            "Upgrade textclf_torch."
        )
    try:
        _require(version in range(1, FORMAT + 1), "the format number")
        return _restore(description, arrays)
    except (KeyError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise InputError(
            f"The saved features are damaged ({cause}). Copy the model again, or train it again."
        ) from error


def _restore(description: Mapping[str, Any], arrays: Arrays) -> Parts:
    settings = check_ngrams(**OLD_FORMAT_VALUES | description["settings"])
    scheme_of(settings)
    stop_words = description["stop_words"]
    _require(type(stop_words) is list and set(map(type, stop_words)) <= {str}, "the stop words")
    initial = initial_terms(settings, stop_words)
    blocks = [replace(block, terms=_terms(block, arrays)) for block in initial.blocks]
    terms = Terms(initial.tokenizer, blocks)
    idf = _array(arrays, "idf", np.float32, 1).copy()  # The copy is on huge pages.
    _require(len(idf) == len(terms) > 0 and idf.min() >= 0, "idf")
    if not settings.reduce:
        return settings, terms, idf, None
    projection = _array(arrays, "projection", np.float32, 2)
    offset = _array(arrays, "offset", np.float32, 1)
    _require(projection.shape == (len(terms), len(offset)), "projection")
    return settings, terms, idf, Reduction(projection, offset)


def _terms(block: Block, arrays: Arrays) -> Any:
    if isinstance(block.terms, Buckets):
        name = f"{block.name}.kept"
        if name not in arrays:
            return block.terms
        kept = _array(arrays, name, np.int32, 1)
        edges = np.concatenate([[-1], kept, [block.terms.n_buckets]])
        _require((np.diff(edges) > 0).all(), name)
        return Buckets(block.terms.n_buckets, kept)
    strings = _lexicon(arrays, block.name)
    if isinstance(block, PatternBlock):
        _require(set(strings.strings.decode()) <= set(block.patterns), "the pattern names")
    if not isinstance(block.terms, Phrases):
        return strings
    name = f"{block.name}.grams"
    grams = _array(arrays, name, np.int32, 2)
    _require(grams.shape[1] == block.terms.grams.shape[1], name)
    in_range = grams.min(initial=0) >= -1 and grams.max(initial=-1) < len(strings)
    _require(in_range and grams[:, 0].min(initial=0) >= 0, name)
    return Phrases(strings, grams)


def _lexicon(arrays: Arrays, block: str) -> Lexicon:
    utf8 = _array(arrays, f"{block}.utf8", np.uint8, 1)
    offsets = _array(arrays, f"{block}.offsets", np.int64, 1)
    covers = len(offsets) > 0 and offsets[0] == 0 and offsets[-1] == len(utf8)
    _require(covers and (offsets[1:] >= offsets[:-1]).all(), f"{block}.offsets")
    data = np.concatenate([utf8, np.zeros(PADDING, np.uint8)])
    _require((data[offsets] & 0xC0 != 0x80).all(), f"{block}.offsets")
    utf8.tobytes().decode("utf-8", "surrogatepass")
    return Lexicon(data, offsets)


def _array(arrays: Arrays, name: str, dtype: type, ndim: int) -> np.ndarray:
    array = np.require(arrays[name], requirements=["C", "A", "W"])
    _require(array.dtype == dtype and array.ndim == ndim, f"the type or shape of {name}")
    _require(array.dtype.kind != "f" or np.isfinite(array).all(), name)
    return array


def _require(condition: Any, what: str) -> None:
    if not condition:
        raise ValueError(f"check failed on {what}")
