"""What a release's manual shows must stay. interface.json pins those names and their defaults."""

import inspect
import json
from importlib import import_module
from pathlib import Path

import pytest

from tests.fixtures.commands import SMALL_SAMPLE
from textclf_torch import audit, compare, predict, train
from textclf_torch.cli.help import CONF
from textclf_torch.cli.messages import as_override_value
from textclf_torch.settings import run_config

PINNED = json.loads(Path(__file__).with_name("interface.json").read_text("utf-8"))


def arguments(function):
    """Return those that may go by position, in order, and then the rest, as `name=default`."""
    found = {"positional": [], "keyword": []}
    for parameter in inspect.signature(function).parameters.values():
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        found["keyword" if parameter.kind is parameter.KEYWORD_ONLY else "positional"].append(
            parameter.name + default
        )
    return found


def resolve(name):
    module, _, attributes = name.partition(":")
    found = import_module(module)
    for attribute in attributes.split("."):
        found = getattr(found, attribute)
    return found


def config_keys(command):
    defaults = run_config.defaults(command)
    return [
        f"{key.removesuffix('.name')}={as_override_value(defaults[name])}"
        for name, key in run_config.keys(command).items()
    ]


def config_options():
    return sorted(
        path.relative_to(CONF).with_suffix("").as_posix() for path in CONF.rglob("*.yaml")
    )


def keys(value, prefix=""):
    for key, item in value.items():
        yield prefix + key
        item = item[0] if item and isinstance(item, list) else item
        if isinstance(item, dict):
            yield from keys(item, f"{prefix}{key}.")


def outputs(folder):
    """Return the files of a sweep and of the other commands, with their keys or columns."""
    sweep = ["-m", "model=logistic,auto", "cv.folds=2", "data.validation_size=0.1"]
    assert train.main([*sweep, "bootstrap.resamples=20", f"hydra.sweep.dir={folder}/sweep"]) == 0
    assert compare.main([f"runs={folder}/sweep", f"hydra.run.dir={folder}/compared"]) == 0
    request = [f"model={folder}/sweep/0", f"input={SMALL_SAMPLE}", "top_k=1", "probabilities=true"]
    assert predict.main([*request, f"output={folder}/labels.csv"]) == 0
    files = f"data.train={SMALL_SAMPLE}", f"input={SMALL_SAMPLE}"
    assert audit.main([*files, f"hydra.run.dir={folder}/audit"]) == 0
    found = {}
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if path.suffix == ".json":
            found[name] = list(keys(json.loads(path.read_text("utf-8"))))
        elif path.suffix == ".csv":
            found[name] = path.read_text("utf-8").splitlines()[0].split(",")
        elif "tfevents" not in name:
            found[name] = []
    return found


@pytest.mark.parametrize("name", PINNED["python"])
def test_python_names_and_arguments_remain(name):
    pinned, found = PINNED["python"][name], resolve(name)
    if pinned is None:
        assert found is not None
        return
    now = arguments(found)
    # An argument may gain a default, since every call that worked before still works.
    for old, new in zip(pinned["positional"], now["positional"], strict=False):
        assert old in (new, new.partition("=")[0])
    assert len(now["positional"]) >= len(pinned["positional"])
    assert set(pinned["keyword"]) <= {*now["keyword"], *now["positional"]}
    added = {*now["keyword"], *now["positional"]} - {*pinned["keyword"], *pinned["positional"]}
    assert all("=" in argument for argument in added)


@pytest.mark.parametrize("command", PINNED["config"])
def test_config_keys_and_defaults_remain(command):
    assert set(PINNED["config"][command]) <= set(config_keys(command))


def test_config_options_remain():
    assert set(PINNED["options"]) <= set(config_options())


@pytest.mark.slow
def test_output_files_keep_their_keys_and_columns(tmp_path):
    found = outputs(tmp_path)
    for name, pinned in PINNED["outputs"].items():
        assert set(pinned) <= set(found[name]), name
