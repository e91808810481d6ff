"""Write and read a run's config.yaml, with which the run can be repeated from any folder."""

import os
import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from textclf_torch.errors import InputError
from textclf_torch.settings.commands import Values, from_config, plain, to_config


def to_yaml(command: str, values: Values) -> str:
    return OmegaConf.to_yaml(plain(to_config(command, values), literal))


def read_config(command: str, file: Path) -> Values:
    try:
        config: Any = OmegaConf.to_container(OmegaConf.load(file), resolve=True)
    except (OmegaConfBaseException, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {file}: {' '.join(str(error).split())}") from None
    return from_config(command, config)


def literal(text: str) -> str:
    """Escape `${`, which OmegaConf would read as an interpolation."""
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", text)


def absolute(path: Any) -> Any:
    if isinstance(path, list):
        return list(map(absolute, path))
    return path if path == "-" else os.path.abspath(os.path.expanduser(path))
