"""A saved model's file names. This module loads fast, so a wrong path is reported at once."""

from pathlib import Path

from textclf_torch._core.cache_folder import expand_home
from textclf_torch.errors import InputError

DESCRIPTION, WEIGHTS, FEATURES = "model.json", "weights.safetensors", "features.safetensors"
ENCODER, CARD = "encoder", "README.md"
# The suffix of a pruned model's two safetensors files.
GZIP = ".gz"
# A run's folder holds the first, and a sweep's folder holds the second.
MODEL, SUMMARY = "model", "summary.csv"


def find_model(folder: str | Path) -> Path:
    """Return the folder of a model, given either that folder or the folder of its run."""
    path = expand_home(folder)
    for place in path / MODEL, path:
        if (place / DESCRIPTION).is_file():
            return place
    if (path / SUMMARY).is_file():
        raise InputError(f"{folder} holds a sweep. Give a job's folder: {SUMMARY} ranks them.")
    raise InputError(f"There is no model in {folder}. Give a train run's folder, or its model/.")
