"""An encoder in int8 stays close to float32, and a text's vector does not depend on its batch."""

import numpy as np
import pytest
import torch

from textclf_torch._core.device import CPU
from textclf_torch.features.encoder import encoding, linear_layers
from textclf_torch.features.encoder.encoding import Encoder
from textclf_torch.settings.fit import TextSettings

NAME = "sentence-transformers/all-MiniLM-L6-v2"
pytestmark = pytest.mark.skipif(not linear_layers.has_onednn(CPU), reason="needs an x86 CPU")


def encoder(precision, **more):
    settings = TextSettings(encoder=NAME, encoder_precision=precision, device="cpu", **more)
    found = Encoder.of(settings)
    found.cached = False
    return found


@pytest.mark.parametrize("bias", [True, False])
def test_a_layer_is_close_to_the_exact_product_for_tokens_of_any_scale(bias):
    torch.manual_seed(0)
    layer = torch.nn.Linear(96, 40, bias=bias)
    states = torch.randn(2, 4, 96) * torch.tensor([0, 1e-3, 1, 1e3])[:, None]
    with torch.inference_mode():
        exact = layer(states)
        linear_layers.speed_up(layer, "int8")
        errors = (layer(states) - exact).norm(dim=2)
    assert (errors <= 0.02 * exact.norm(dim=2)).all()


@pytest.mark.slow
def test_a_real_encoders_vectors_are_close_and_the_same_in_any_batch(sample):
    texts = [text for text, _ in sample[:120]]
    exact = encoder("float32").vectors(texts)
    rounded = encoder("int8")
    together = rounded.vectors(texts)
    assert 0.99 < (together * exact).sum(2).min() < 0.99999
    singly = np.concatenate([rounded.vectors([text]) for text in texts[::6]])
    np.testing.assert_allclose(singly, together[::6], atol=1e-6)


@pytest.mark.slow
def test_a_long_encoding_is_announced_first(sample, monkeypatch, capsys):
    monkeypatch.setattr(encoding, "_TIMED_CHARACTERS", 500)
    monkeypatch.setattr(encoding, "_BRIEF_SECONDS", 0)
    texts = list({text for text, _ in sample})
    encoder("int8", verbose=True).vectors(texts)
    assert f"Encoding {len(texts)} texts will take about" in capsys.readouterr().err
