"""How near the sparse products come to the speed at which a device copies memory."""

from functools import partial

import torch
from zipf_corpus import documents

from speed.bench import Bench, Rows, amount, line
from speed.timing import finishing, warm_median
from textclf_torch import TextVectorizer
from textclf_torch._kernels.sparse import SparseRows
from textclf_torch._kernels.torch_resources import zeros

_DOCUMENTS, _LABELS, _COPIED_FLOATS = 1_000_000, 16, 2**27


def products(bench: Bench, scale: float = 1) -> Rows:
    texts = documents(int(scale * _DOCUMENTS))[0]
    matrix = TextVectorizer(word_ngrams=(1, 1), min_df=2).fit_transform(texts)
    place = torch.device(bench.device)
    source = torch.ones(int(scale * _COPIED_FLOATS), device=place)
    copy = partial(torch.zeros_like(source).copy_, source)
    bandwidth = 2 * source.nbytes / warm_median(finishing(copy, place)).seconds
    rows = SparseRows.from_scipy(matrix, place)
    for name, sparse in ("X W", rows), ("X' G", rows.T):
        dense = zeros(sparse.n_columns, _LABELS, device=place).add_(1)  # Allocated as in a fit.
        seconds = warm_median(finishing(partial(sparse.__matmul__, dense), place)).seconds
        # The least that must move: the matrix, the dense factor and the result, once each.
        moved = 8 * matrix.nnz + 4 * _LABELS * sum(matrix.shape)
        work = f"the product {name} on {place}, {matrix.nnz:,} non-zeros, {_LABELS} labels"
        peer = f"a copy: {bandwidth / 1e9:,.0f} GB/s"
        yield line(work, amount(seconds), peer, f"{moved / seconds / bandwidth:.0%}", "")
