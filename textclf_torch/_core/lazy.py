"""Public names whose modules load on first use, so that a command imports only what it runs."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def lazy_names(package: str, modules: dict[str, str]) -> Callable[[str], Any]:
    """Return a package's `__getattr__`. `modules` has each name's module, below textclf_torch."""

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"textclf_torch.{modules[name]}"), name)

    return find
