"""Import a library that only an extra installs."""

from importlib import import_module
from types import ModuleType

from textclf_torch.errors import InputError

# As in pyproject.toml. A line that named this package would need an index to have it.
EXTRAS = {
    "encoders": ["transformers>=5.0"],
    "launchers": ["hydra-joblib-launcher>=1.2", "hydra-submitit-launcher>=1.2"],
    "excel": ["xlsxwriter>=3.3.7"],
    "export": ["onnx>=1.17", "onnxruntime>=1.20", "tokenizers>=0.21"],
    "serve": ["fastapi>=0.115", "fastapi-offline>=1.7.3", "uvicorn>=0.30"],
}


def how_to_install(extra: str) -> str:
    packages = " ".join(f'"{one}"' for one in EXTRAS[extra])
    return f"In a clone, pip install '.[{extra}]' installs it. Anywhere: pip install {packages}"


def require(module: str, extra: str) -> ModuleType:
    """Return a module, or raise InputError with the line that installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs the {extra} extra, for {error.name}. {how_to_install(extra)}"
        ) from None
