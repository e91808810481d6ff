"""Fit words and bigrams to a JSON Lines file of [text, label]. Print seconds and peak megabytes.

The peak is counted from after the imports and the reading, and comes from Linux's /proc.
"""

import json
import re
import sys
import time
from pathlib import Path
from typing import Any

_C = 10


def make_model(side: str) -> Any:
    if side == "ours":
        import textclf_torch.training.fit  # noqa: F401  A fit would import it, and torch, later.
        from textclf_torch import TextClassifier, TextVectorizer

        return TextClassifier(
            features=TextVectorizer(tokenizer="sklearn", min_phrase_df=1), C=_C, device="cpu"
        )
    import numpy as np
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    features = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, dtype=np.float32)
    return make_pipeline(features, LogisticRegression(C=_C, solver="liblinear", dual=True))


def megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) * 1024 / 1e6


if __name__ == "__main__":
    model = make_model(sys.argv[1])
    with open(sys.argv[2]) as file:
        texts, labels = map(list, zip(*map(json.loads, file), strict=True))
    before = megabytes("VmRSS")
    # Loading the kernels counts as memory. As time, it would flatter the growth from a small set.
    model.fit([*texts[:20], *texts[-20:]], [*labels[:20], *labels[-20:]])
    started = time.perf_counter()
    model.fit(texts, labels)
    print(json.dumps([time.perf_counter() - started, megabytes("VmHWM") - before]))
