"""Check, import and describe a custom optimizer or loss.

The user gives either a Python object, or a mapping whose `_target_` is a dotted name to import, as
in Hydra. Only `resolve` imports anything. A saved model stores just the text from `describe`, so
loading a model never runs the user's code.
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
# In the config section of a custom optimizer or loss, these keys remain settings of this package.
# Every other key is passed to the user's class as an argument.
_OUR_KEYS = {"optimizer": ("lr", "schedule"), "loss": ()}
# The files in conf/ set these keys to null. A null is not passed on, so the class uses its default.
_OPTIONAL_KEYS = "momentum", "lazy", "tolerance", "gamma", "smoothing"
_EXAMPLES = {"optimizer": "torch.optim.Adagrad", "loss": "torch.nn.CrossEntropyLoss"}


def is_custom(value: Any) -> bool:
    """Whether an `optimizer` or `loss` setting is the user's own object or a `_target_` mapping."""
    return callable(value) or isinstance(value, Mapping)


def check(setting: str, value: Any) -> None:
    """Raise InputError unless the value is a built-in name, a callable or a `_target_` mapping.

    `setting` is "optimizer" or "loss". Nothing is imported.
    """
    if isinstance(value, Mapping) or (isinstance(value, str) and value == "custom"):
        if isinstance(value, str) or not isinstance(value.get(TARGET), str):
            raise InputError(
                f"A custom {setting} needs a {TARGET} to import, as in "
                f"{format_setting(setting, {TARGET: _EXAMPLES[setting]})}."
            )
    elif isinstance(value, str) and value.endswith(")"):
        raise InputError(
            f"A saved model only describes its {setting} as text ({value:.200}), and does not "
            f"store the object. To fit again, set `{setting}` to the class or function itself."
        )
    elif not (callable(value) or (isinstance(value, str) and value in NAMES[setting])):
        names = ", ".join(NAMES[setting])
        refuse(setting, value, f"one of {names}, or a class such as {_EXAMPLES[setting]}")


def resolve(setting: str, value: Any) -> tuple[Any, dict[str, Any]]:
    """Import a custom optimizer or loss if need be. Return it and its keyword arguments."""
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
    """Return a custom optimizer or loss as a mapping of `_target_` and arguments, for YAML.

    An instance cannot be imported by name, so its `_target_` is only a description of it.
    """
    target, arguments = _parts(value)
    return {TARGET: _name(target)} | {key: _plain(item) for key, item in arguments.items()}


def describe(value: Any, **extra_arguments: Any) -> str:
    """Return an optimizer or loss as text, such as "adam" or "torch.optim.Adagrad(eps=1e-08)"."""
    if not is_custom(value):
        return str(value)
    arguments = as_config(value) | {
        key: item for key, item in extra_arguments.items() if item is not None
    }
    name = arguments.pop(TARGET)
    return name if name.endswith(")") and not arguments else _call(name, arguments)


def from_sections(config: dict[str, Any]) -> dict[str, Any]:
    """Gather a custom optimizer's or loss's keys in a Hydra config under its section's `name`.

    For example, the section {"name": "custom", "_target_": "my.Loss", "margin": 2} becomes {"name":
    {"_target_": "my.Loss", "margin": 2}}, so that the whole loss is one setting.
    """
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
    """Flatten a custom optimizer or loss into its config section. This undoes `from_sections`.

    For example, {"name": {"_target_": x}} becomes {"name": "custom", "_target_": x}.
    """
    config = dict(config)
    for setting in NAMES.keys() & config.keys():
        section = config[setting]
        if is_custom(section["name"]):
            flattened = {"name": "custom", **as_config(section["name"])}
            for key in _OUR_KEYS[setting]:
                flattened[key] = flattened.get(key) if section[key] is None else section[key]
            config[setting] = flattened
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
