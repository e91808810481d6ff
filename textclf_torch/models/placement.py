"""Load a model for a device, and import PyTorch only if that is a GPU."""

from pathlib import Path

from textclf_torch._core.validation import Device, checked
from textclf_torch.inference import storage
from textclf_torch.inference.model import Model


def load_on(folder: str | Path, device: str) -> Model:
    """`auto` multiplies on the CPU, where that takes less time than starting a GPU.

    An encoder is worth a GPU, and takes one if there is any.
    """
    device = checked("device", device, Device)
    model = storage.load(Path(folder))
    if block := model.featurizer("encoder"):
        block.encoder.device = device
    if device.startswith("cuda"):
        from textclf_torch._core.device import resolve_device
        from textclf_torch.models.linear import SparseLinear

        model.layer = SparseLinear.from_arrays(model.weights, model.bias, resolve_device(device))
    return model
