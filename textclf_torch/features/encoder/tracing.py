"""Trace an encoder's network into an ONNX graph, for the export."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from textclf_torch._core.formatting import shorten
from textclf_torch.errors import InputError
from textclf_torch.features.encoder.encoding import Encoder
from textclf_torch.features.encoder.network import Network
from textclf_torch.features.encoder.windows import WindowTokenizer

if TYPE_CHECKING:
    from onnx import GraphProto


class TracedEncoder(NamedTuple):
    """An encoder ready for export: its ONNX graph, and the tokenizer that makes the graph's input.

    The graph computes `Network.pool_unpadded` in float32.
    """

    graph: "GraphProto"
    tokenizer: WindowTokenizer


class _Pooling(torch.nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.model = network.model  # This registers the weights, so that the exporter finds them.
        self.network = network

    def forward(self, ids: Tensor) -> Tensor:
        return self.network.pool_unpadded(ids)


def trace(encoder: Encoder, opset: int, max_weights: int) -> TracedEncoder:
    """Convert an encoder to an ONNX graph that accepts any batch size and sequence length.

    Raises InputError if the encoder has more than `max_weights` weights, or PyTorch cannot trace
    it.
    """
    pin = encoder.pin
    cpu = torch.device("cpu")
    network = Network(encoder.folder, pin.revision, encoder.recipe(), cpu, "float32", packed=False)
    size = sum(parameter.numel() for parameter in network.model.parameters())
    if size > max_weights:
        raise _refusal(pin.name, f"its {size:,} weights are past the limit of {max_weights:,}")
    if hasattr(network.model, "set_attn_implementation"):
        # Plain attention traces to fewer operators than the fused kind, and so runs faster.
        with _quietly():
            network.model.set_attn_implementation("eager")
    example = torch.ones((2, min(5, network.tokenizer.size)), dtype=torch.int64)
    try:
        with _quietly(), torch.no_grad():
            program = torch.onnx.export(
                _Pooling(network).eval(),
                (example,),
                input_names=["window_ids"],
                output_names=["pooled"],
                dynamic_shapes=[dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)],
                opset_version=opset,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise _refusal(pin.name, f"PyTorch cannot trace it ({shorten(cause, 200)})") from None
    assert program is not None
    return TracedEncoder(program.model_proto.graph, network.tokenizer)


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the ONNX exporter's warnings and log messages, which a user cannot act on."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous)


def _refusal(name: str, reason: str) -> InputError:
    return InputError(
        f"The encoder {name} cannot be exported: {reason}. Train with another `encoder`, or use "
        "the serve command, which takes any model."
    )
