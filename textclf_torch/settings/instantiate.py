"""A user's own optimizer or loss: a Python object, or a mapping with Hydra's `_target_`.

Only `resolve` imports anything. A saved model keeps the text of `describe`, which nothing resolves.
"""

import inspect
from collections.abc import Mapping
from functools import partial
from pkgutil import resolve_name
from typing import Any

from textclf_torch._core.validation import format_setting, refuse
from textclf_torch.errors import InputError

TARGET = "_target_"
SHIPPED_LOSSES = {
    "focal": "textclf_torch.losses.FocalLoss",
    "label_smoothing": "textclf_torch.losses.LabelSmoothing",
}
NAMES = {"optimizer": ("auto", "cg", "lbfgs", "sgd", "adam"), "loss": ("auto", *SHIPPED_LOSSES)}
# In a custom section these keys stay ours, and any other is an argument of the target.
_OUR_KEYS = {"optimizer": ("lr", "schedule"), "loss": ()}
# The options in conf/ set these to null, which leaves the argument to the target's own default.
_OPTIONAL_KEYS = "momentum", "lazy", "tolerance", "gamma", "smoothing"
_EXAMPLES = {"optimizer": "torch.optim.Adagrad", "loss": "torch.nn.CrossEntropyLoss"}


def is_custom(value: Any) -> bool:
    return callable(value) or isinstance(value, Mapping)


def check(setting: str, value: Any) -> None:
    """Refuse what is no name, object or target, without importing anything."""
    if isinstance(value, Mapping) or (isinstance(value, str) and value == "custom"):
        if isinstance(value, str) or not isinstance(value.get(TARGET), str):
            raise InputError(
                f"A custom {setting} needs a {TARGET} to import, as in "
                f"{format_setting(setting, {TARGET: _EXAMPLES[setting]})}."
            )
    elif isinstance(value, str) and value.endswith(")"):
        raise InputError(
            f"A saved model only describes its {setting}, {value:.200}. To fit again, give "
            f"`{setting}` itself."
        )
    elif not (callable(value) or (isinstance(value, str) and value in NAMES[setting])):
        names = ", ".join(NAMES[setting])
        refuse(setting, value, f"one of {names}, or a class such as {_EXAMPLES[setting]}")


def resolve(setting: str, value: Any) -> tuple[Any, dict[str, Any]]:
    """Return the class, function or object, and its keyword arguments."""
    target, arguments = _parts(value)
    if not isinstance(target, str):
        return target, arguments
    try:
        return resolve_name(target), arguments
    except Exception as error:  # A user's module may raise anything.
        raise InputError(
            f"Cannot import the {setting} {target}: {error}. Give a full name, such as "
            f"{_EXAMPLES[setting]}, from a module that is installed or in the current folder."
        ) from None


def as_config(value: Any) -> dict[str, Any]:
    """Return the target and its arguments as plain values. An instance has no name to import."""
    target, arguments = _parts(value)
    return {TARGET: _name(target)} | {key: _plain(item) for key, item in arguments.items()}


def describe(value: Any, **more: Any) -> str:
    """Return a built-in name, or a call such as `torch.optim.Adagrad(eps=1e-08)`."""
    if not is_custom(value):
        return str(value)
    arguments = as_config(value) | {key: item for key, item in more.items() if item is not None}
    name = arguments.pop(TARGET)
    return name if name.endswith(")") and not arguments else _call(name, arguments)


def from_sections(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config in which a custom section's `name` holds the target and its arguments."""
    config = dict(config)
    for setting in NAMES:
        if not isinstance(config.get(setting), dict):
            continue
        section = config[setting] = dict(config[setting])
        name, target = section.get("name"), section.pop(TARGET, None)
        if target is not None and name != "custom":
            raise InputError(
                f"{setting}.{TARGET} has no effect with {setting}={name}. Add {setting}=custom."
            )
        if name == "custom" or (setting == "loss" and name in tuple(SHIPPED_LOSSES)):
            custom = {TARGET: SHIPPED_LOSSES.get(name, target)}
            for key in [key for key in section if key not in ("name", *_OUR_KEYS[setting])]:
                if (value := section.pop(key)) is not None or key not in _OPTIONAL_KEYS:
                    custom[key] = value
            section["name"] = custom
    return config


def to_sections(config: dict[str, Any]) -> dict[str, Any]:
    """Undo `from_sections`."""
    config = dict(config)
    for setting in NAMES.keys() & config.keys():
        section = config[setting]
        if is_custom(section["name"]):
            own = {"name": "custom", **as_config(section["name"])}
            for key in _OUR_KEYS[setting]:
                own[key] = own.get(key) if section[key] is None else section[key]
            config[setting] = own
    return config


def _parts(value: Any) -> tuple[Any, dict[str, Any]]:
    if isinstance(value, Mapping):
        # Hydra's users mark an optimizer as _partial_, which it always is here.
        arguments = {key: item for key, item in value.items() if key not in (TARGET, "_partial_")}
        return value[TARGET], arguments
    if isinstance(value, partial) and not value.args:
        return value.func, dict(value.keywords)
    return (SHIPPED_LOSSES[value] if isinstance(value, str) else value), {}


def _name(target: Any) -> str:
    if isinstance(target, str):
        return target
    if inspect.isclass(target) or inspect.isroutine(target):
        return f"{target.__module__}.{target.__qualname__}"
    shown = {
        key: item
        for key, item in getattr(target, "__dict__", {}).items()
        if isinstance(item, int | float | str) and key[0] != "_" and key != "training"
    }
    return _call(_name(type(target)), shown)


def _call(name: str, arguments: Mapping[str, Any]) -> str:
    return f"{name}({', '.join(f'{key}={arguments[key]!r}' for key in sorted(arguments))})"


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    return value if isinstance(value, int | float | str | None) else _name(value)
