"""Import optional libraries, and a package's public names, only when they are needed."""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from textclf_torch.errors import InputError

# As in pyproject.toml. Messages list these, since pip may not find this package in an index.
EXTRAS = {
    "encoders": ["transformers>=5.0", "huggingface_hub>=1.3", "tokenizers>=0.22"],
    "pandas": ["pandas>=2.2"],
    "remote": ["fsspec>=2024.6"],
    "launchers": ["hydra-joblib-launcher>=1.2", "hydra-submitit-launcher>=1.2"],
    "excel": ["xlsxwriter>=3.3.7"],
    "export": ["onnx>=1.17", "onnxscript>=0.5", "onnxruntime>=1.20", "tokenizers>=0.21"],
    "serve": ["fastapi>=0.115", "fastapi-offline>=1.7.3", "starlette>=0.40", "uvicorn>=0.30"],
}


def how_to_install(extra: str) -> str:
    packages = " ".join(f'"{one}"' for one in EXTRAS[extra])
    return f"In a clone, pip install '.[{extra}]' installs it. Anywhere: pip install {packages}"


def require(module: str, extra: str) -> ModuleType:
    """Import a module, or raise InputError with the pip command that installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs the {extra} extra, for {error.name}. {how_to_install(extra)}"
        ) from None


def lazy_names(package: str, modules: dict[str, str]) -> Callable[[str], Any]:
    """Return a package's `__getattr__`. `modules` maps each name to its module in textclf_torch."""

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"textclf_torch.{modules[name]}"), name)

    return find
