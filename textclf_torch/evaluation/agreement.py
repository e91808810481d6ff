"""Krippendorff's alpha, which measures how well several people or models agree on labels."""

import numpy as np
from scipy import sparse


def krippendorffs_alpha(votes: np.ndarray) -> float | None:
    """Return alpha for nominal labels: 1 for full agreement, and 0 for that of chance.

    `votes` has class indices, shape (rows, sources), with -1 for no vote. Alpha is 1 - D / E, where
    D is the share of disagreeing pairs of votes within a row, and E is that share among all votes.
    Only rows with two votes or more count. The result is None if their votes are all the same.
    """
    votes = votes[(votes >= 0).sum(1) > 1]
    rows, sources = (votes >= 0).nonzero()
    if len(np.unique(votes[rows, sources])) < 2:
        return None
    counts = sparse.csr_array((np.ones(len(rows)), (rows, votes[rows, sources])))
    per_row, per_class, total = counts.sum(axis=1), counts.sum(axis=0), len(rows)
    observed = ((per_row**2 - (counts * counts).sum(axis=1)) / (per_row - 1)).sum() / total
    expected = (total**2 - (per_class**2).sum()) / (total * (total - 1))
    return float(1 - observed / expected)
