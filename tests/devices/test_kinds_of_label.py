"""Every kind of label gives the CPU's model on another device."""

import numpy as np
import pytest

from textclf_torch import TextClassifier

TOPICS = ["food", "sport", "travel"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["weak_labels", "votes", "label_order", "text_pair"])
def test_a_model_predicts_as_on_the_cpu(device, corpus, kind):
    texts, y = corpus(150, lean=0.5)
    X = {"text": texts, "second": texts[1:] + texts[:1], "source": y}
    value = {"weak_labels": "source", "votes": True, "label_order": TOPICS, "text_pair": "second"}
    if kind == "weak_labels":
        y = y[:60] + [None] * 90
    if kind == "votes":
        y = {topic: [text.count(topic) for text in texts] for topic in TOPICS}
    cpu, other = (
        TextClassifier(device=name, **{kind: value[kind]}).fit(X, y) for name in ("cpu", "cuda")
    )
    assert other.linear_.weight.device == device
    np.testing.assert_allclose(other.predict_proba(X), cpu.predict_proba(X), atol=0.06)
