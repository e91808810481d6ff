"""A custom optimizer or loss is a section of keys in a config, and one value in Python."""

from typing import Any

from textclf_torch._core.targets import NAMES, SHIPPED_LOSSES, TARGET, as_config, is_custom
from textclf_torch.errors import InputError

# The keys that stay ours in a custom section. Any other is an argument of its target.
_OURS = {"optimizer": ("lr", "schedule"), "loss": ()}


def folded(config: dict[str, Any]) -> dict[str, Any]:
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
            others = [key for key in section if key not in ("name", *_OURS[setting])]
            arguments = {key: section.pop(key) for key in others}
            section["name"] = {TARGET: SHIPPED_LOSSES.get(name, target), **arguments}
    return config


def unfolded(config: dict[str, Any]) -> dict[str, Any]:
    """Undo `folded`."""
    config = dict(config)
    for setting in NAMES.keys() & config.keys():
        section = config[setting]
        if is_custom(section["name"]):
            own = {"name": "custom", **as_config(section["name"])}
            for key in _OURS[setting]:
                own[key] = own.get(key) if section[key] is None else section[key]
            config[setting] = own
    return config
