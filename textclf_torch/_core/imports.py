"""Import optional libraries, and a package's public names, only when they are needed."""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

from textclf_torch.errors import InputError

# The packages of each optional extra, copied from pyproject.toml. Messages name the packages
# themselves, because `pip install textclf_torch[extra]` fails if no index has this package.
EXTRAS = {
    "encoders": ["transformers>=5.6", "huggingface_hub>=1.5", "tokenizers>=0.22.1"],
    "pandas": ["pandas>=2.2.2"],
    "remote": ["fsspec>=2024.6", "aiohttp>=3.12"],
    "launchers": ["hydra-joblib-launcher>=1.2", "hydra-submitit-launcher>=1.2"],
    "excel": ["xlsxwriter>=3.3.7"],
    "export": ["onnx>=1.17", "onnxscript>=0.6", "onnxruntime>=1.22", "tokenizers>=0.21"],
    "serve": ["fastapi>=0.115.3", "fastapi-offline>=1.7.3", "starlette>=0.40", "uvicorn>=0.30"],
}


def how_to_install(extra: str) -> str:
    """Return a sentence with the pip commands that install an optional extra."""
    packages = " ".join(f'"{package}"' for package in EXTRAS[extra])
    return (
        f"To install it, run pip install '.[{extra}]' in a clone of the repository, or run this "
        f"anywhere: pip install {packages}"
    )


def require(module: str, extra: str) -> ModuleType:
    """Import a module from an optional extra. If it is missing, say how to install the extra."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"The module {error.name} is not installed. This feature needs the {extra} extra, "
            f"which provides it. {how_to_install(extra)}"
        ) from None


def lazy_names(package: str, modules: dict[str, str]) -> Callable[[str], Any]:
    """Return a module-level `__getattr__` that imports each public name when it is first used.

    `modules` maps a name to the module that defines it, as in {"load": "estimators.loading"}.
    """

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"textclf_torch.{modules[name]}"), name)

    return find


def zstandard() -> Any:
    """Import the Zstandard module, which is in the standard library from Python 3.14 on."""
    return import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")


@contextmanager
def importing_in_background(module: str) -> Iterator[None]:
    """Import a module on another thread during the `with` block, and wait for it at the end."""
    # An import holds the GIL. By default, a thread would wait 5 ms for it after every kernel.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(1) as thread:
            job = thread.submit(import_module, module)
            yield
        job.result()
    finally:
        sys.setswitchinterval(interval)
