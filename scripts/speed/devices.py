"""How near the sparse products come to the memory's speed, and a GPU against our own CPU fit."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from zipf_corpus import write_corpus

from speed.bench import Bench, Row, Rows, amount, line
from speed.timing import warm_median
from textclf_torch import LinearClassifier, TextVectorizer
from textclf_torch._kernels.memory import zeros
from textclf_torch._kernels.sparse import SparseRows
from textclf_torch.data import ReadOptions, read_corpus

_DOCUMENTS, _LABELS, _COPIED_FLOATS = 1_000_000, 16, 2**27


def device(bench: Bench) -> Rows:
    with TemporaryDirectory() as folder:
        write_corpus(Path(folder, "shards"), _DOCUMENTS, seed=0)
        corpus = read_corpus(Path(folder, "shards", "*.csv"), ReadOptions(), training=True)
    matrix = TextVectorizer(word_ngrams=(1, 1), min_df=2).fit_transform(corpus.texts)
    place = torch.device(bench.device)
    source = torch.ones(_COPIED_FLOATS, device=place)
    copy = partial(torch.zeros_like(source).copy_, source)
    bandwidth = 2 * source.nbytes / _seconds(copy, place)
    rows = SparseRows.from_scipy(matrix, place)
    for name, sparse in ("X W", rows), ("X' G", rows.T):
        dense = zeros(sparse.n_columns, _LABELS, device=place).add_(1)  # Allocated as in a fit.
        seconds = _seconds(partial(sparse.__matmul__, dense), place)
        # The least that must move: the matrix, the dense factor and the result, once each.
        moved = 8 * matrix.nnz + 4 * _LABELS * sum(matrix.shape)
        notes = f"{moved / seconds / bandwidth:.0%} of a copy's {bandwidth / 1e9:.0f} GB/s"
        work = f"the product {name} on {place}, {matrix.nnz:,} non-zeros, {_LABELS} labels"
        yield line(work, amount(seconds), "", "", notes)
    if place.type == "cuda":
        gpu, cpu = (
            _seconds(partial(LinearClassifier(device=name).fit, matrix, corpus.labels), place)
            for name in (bench.device, "cpu")
        )
        yield Row(f"L2 softmax on {place}, {_DOCUMENTS:,} documents", gpu, "our CPU fit", cpu)


def _seconds(work: Callable[[], Any], place: torch.device) -> float:
    def finished() -> None:
        work()
        torch.get_device_module(place).synchronize(place)

    return warm_median(finished).seconds
