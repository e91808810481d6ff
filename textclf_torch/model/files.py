"""The names in a saved model's folder. Imports nothing heavy, so a wrong path shows at once."""

from pathlib import Path

from textclf_torch.errors import InputError

DESCRIPTION, WEIGHTS, FEATURES = "model.json", "weights.safetensors", "features.safetensors"
ENCODER = "encoder"
# A small model's two safetensors files have this after their names.
COMPRESSED = ".gz"
# In a run's folder, and in a sweep's.
MODEL, SUMMARY = "model", "summary.csv"


def find_model(folder: str | Path) -> Path:
    """Return the folder of a model, given that or the folder of its run."""
    path = Path(folder).expanduser()
    for place in path / MODEL, path:
        if (place / DESCRIPTION).is_file():
            return place
    if (path / SUMMARY).is_file():
        raise InputError(f"{folder} holds a sweep. Give a job's folder: {SUMMARY} ranks them.")
    raise InputError(
        f"There is no model in {folder}. Give the folder of a train run, or its model/."
    )
