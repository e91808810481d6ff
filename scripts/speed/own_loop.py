"""The hidden layer of docs/guides/extending.md, on our layer and on `nn.Linear` with CSR input."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from speed.bench import Bench, Row, Rows
from speed.timing import warm_median
from textclf_torch import TextVectorizer
from textclf_torch.nn import SparseBatches, SparseLayer

HIDDEN, BATCH, LR = 128, 64, 0.05


def hidden_layer(bench: Bench) -> Rows:
    train, test = bench.banking77
    vectorizer, device = TextVectorizer(), bench.device
    features, unseen = vectorizer.fit_transform(train.texts), vectorizer.transform(test.texts)
    names, targets = np.unique(train.labels, return_inverse=True)
    torch.manual_seed(0)
    torch.sparse.check_sparse_tensor_invariants.disable()
    first = SparseLayer(features.shape[1], HIDDEN, sparse=True)
    ours = nn.Sequential(first, nn.ReLU(), nn.Linear(HIDDEN, len(names))).to(device)
    # Both sides start from the same weights, and see the same batches.
    theirs = copy.deepcopy(ours)
    theirs[0] = nn.Linear(features.shape[1], HIDDEN, device=device)
    theirs[0].load_state_dict({"weight": first.weight.T, "bias": first.bias})

    def csr_batches() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for rows, labels in SparseBatches(features, targets, BATCH, device=device):
            yield rows.tensor, labels

    own = warm_median(lambda: epoch(ours, SparseBatches(features, targets, BATCH, device=device)))
    peer = warm_median(lambda: epoch(theirs, csr_batches()))
    ((rows, _),) = SparseBatches(
        unseen, np.zeros(len(test)), len(test), shuffle=False, device=device
    )
    accuracies = [
        np.mean(names[model(batch).argmax(1).cpu()] == test.labels)
        for model, batch in ((own.result, rows), (peer.result, rows.tensor))
    ]
    assert abs(accuracies[0] - accuracies[1]) < 0.01
    notes = "{:,} features; accuracy {:.3f} and {:.3f}".format(features.shape[1], *accuracies)
    work = f"an epoch of a hidden layer of {HIDDEN} with Adagrad, Banking77"
    yield Row(work, own.seconds, "`nn.Linear`, CSR input", peer.seconds, notes)


def epoch(start: nn.Module, batches: Iterable[tuple[Any, torch.Tensor]]) -> nn.Module:
    model = copy.deepcopy(start)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=LR)
    for rows, targets in batches:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(rows), targets)
        loss.backward()
        optimizer.step()
    loss.item()  # Waits for a GPU.
    return model
