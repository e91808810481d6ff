"""Encoding beside sentence-transformers' defaults, with the cache off."""

import statistics
from functools import partial
from typing import Any

import numpy as np
import torch

from speed.bench import Bench, Row, Rows, line
from speed.timing import once
from textclf_torch import TextClassifier
from textclf_torch.features.encoder.encoding import Encoder
from textclf_torch.features.encoder.network import resolve_precision
from textclf_torch.settings.fit import TextSettings

_ROUNDS = 3


def encoding(bench: Bench) -> Rows:
    from sentence_transformers import SentenceTransformer

    texts = bench.banking77.test.texts[::3]
    fastest = resolve_precision("auto", torch.device(bench.device))
    precisions: list[Any] = list(dict.fromkeys(["float32", fastest]))
    if bench.device == "cpu":
        precisions.append("int8")
    encoders = [
        Encoder.of(TextSettings(encoder="small", encoder_precision=precision, device=bench.device))
        for precision in precisions
    ]
    peer = SentenceTransformer(str(encoders[0].folder), device=bench.device)
    theirs = partial(peer.encode, prompt=encoders[0].pin.prefix, normalize_embeddings=True)
    theirs(texts[:50])
    for encoder in encoders:
        encoder.cached = False
        encoder.vectors(texts[:50])
        sides = partial(encoder.vectors, texts), partial(theirs, texts)
        rounds = [[once(side) for side in sides] for _ in range(_ROUNDS)]
        ours, other = (
            statistics.median(timings[side].seconds for timings in rounds) for side in (0, 1)
        )
        cosine = (rounds[0][0].result[:, 0] * rounds[0][1].result).sum(1).min()
        work = f"`encoder=small` in {encoder.precision}, {len(texts):,} Banking77 texts"
        yield Row(work, ours, "sentence-transformers", other, f"least cosine {cosine:.4f}")
    for precision in precisions[1:]:
        work = f"predictions that {precision} leaves unchanged"
        yield line(work, _agreement(bench, precision), "", "", "")


def _agreement(bench: Bench, precision: str) -> str:
    """Train in float32, and label the test rows in float32 and in `precision`."""
    train, test = bench.banking77
    classifier = TextClassifier(encoder="small", encoder_precision="float32", device=bench.device)
    exact = classifier.fit(train.texts, train.labels).predict(test.texts)
    assert classifier.model_.encoder_block
    classifier.model_.encoder_block.encoder.precision = precision
    return f"{np.mean(classifier.predict(test.texts) == exact):.2%}"
