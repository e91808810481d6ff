"""Import a library that only an extra installs."""

from importlib import import_module
from types import ModuleType

from textclf_torch.errors import InputError


def require(module: str, extra: str) -> ModuleType:
    """Return a module, or raise InputError with the line that installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs {error.name}, which the {extra} extra installs. "
            f"In a clone of textclf_torch: pip install '.[{extra}]'"
        ) from None
