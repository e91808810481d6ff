"""The names of a saved model's files, and a function that finds a model's folder.

This module imports nothing heavy, so a command can report a wrong path before NumPy or numba loads.
"""

from pathlib import Path

from textclf_torch._core.files import expand_home
from textclf_torch.errors import InputError

DESCRIPTION = "model.json"
WEIGHTS = "weights.safetensors"
FEATURES = "features.safetensors"
CARD = "README.md"
# The subfolder with a copy of the pretrained encoder's files, if `encoder_copy` asked for one.
ENCODER = "encoder"
# A model that was pruned to a size limit has this suffix on both of its safetensors files.
GZIP = ".gz"
# A large model whose weights were rounded has this one. Zstandard is many times faster than gzip.
ZSTD = ".zst"
# The subfolder of a training run that holds the model.
MODEL = "model"
# The table that ranks a sweep's jobs. A folder with this file is a sweep, and not a single run.
SUMMARY = "summary.csv"
# The subfolder of a sweep in which its winner is trained again, with the validation rows.
BEST = "best"


def find_model(folder: str | Path) -> Path:
    """Return the folder that holds model.json: either `folder`/model or `folder` itself."""
    path = expand_home(folder)
    for candidate in path / MODEL, path:
        if (candidate / DESCRIPTION).is_file():
            return candidate
    if (path / SUMMARY).is_file():
        refitted = f" The winner, trained again on all its rows, is in {path / BEST}."
        raise InputError(
            f"{folder} holds a sweep, which has a model for each of its jobs. Give the subfolder "
            f"of one job. The sweep's {SUMMARY} ranks the jobs by score."
            + (refitted if (path / BEST).is_dir() else "")
        )
    raise InputError(
        f"There is no model in {folder}. Give the folder that the train command wrote, or the "
        f"{MODEL}/ folder inside it."
    )
