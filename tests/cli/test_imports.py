"""What a command imports decides how soon it starts."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from textclf_torch.cli.help import CONF

pytestmark = pytest.mark.slow

PROBE = """
import importlib, json, shlex, sys
statuses = []
for line in sys.argv[1:]:
    command, *arguments = shlex.split(line)
    statuses.append(importlib.import_module("textclf_torch." + command).main(arguments))
print(json.dumps([statuses, list(sys.modules)]))
"""
OPTIONAL = {"sklearn", "transformers", "huggingface_hub", "matplotlib", "pandas", "pyarrow"}
NOT_FOR_A_SAVED_MODEL = {"torch", "tensorboard", "jinja2", "openpyxl", *OPTIONAL}


def imports_of(*lines):
    """Run command lines in one new process. Return their statuses, and the imported modules."""
    environment = os.environ | {"PYTHONPATH": str(CONF.parent)}
    done = subprocess.run(
        [sys.executable, "-c", PROBE, *lines], env=environment, capture_output=True, check=True
    )
    statuses, modules = json.loads(done.stdout.splitlines()[-1])
    return set(statuses), set(modules)


def test_help_imports_no_library():
    commands = "train", "predict", "evaluate", "compare", "explain"
    statuses, modules = imports_of(*(f"{command} --help" for command in commands))
    assert statuses == {0} and not modules & {"numpy", "hydra", "torch"}


def test_the_default_fit_imports_neither_sklearn_nor_pyplot():
    statuses, modules = imports_of("train", "audit")
    assert statuses == {0} and "torch" in modules
    assert not modules & OPTIONAL


def test_compare_imports_no_model(trained):
    statuses, modules = imports_of(
        shlex.join(["compare", f"runs={trained.folder},{trained.folder}"])
    )
    assert statuses == {0} and not modules & {"torch", "sklearn", "numba", "matplotlib"}


def test_predict_imports_no_torch_and_builds_no_sparse_matrix(trained, files):
    line = shlex.join(["predict", f"model={trained.folder}", f"input={files}/test.csv"])
    statuses, modules = imports_of(line)
    assert statuses == {0} and "numba" in modules
    assert not modules & {"scipy.sparse", "scipy.special", *NOT_FOR_A_SAVED_MODEL}


def test_explain_imports_no_torch_and_no_reporting(trained):
    line = shlex.join(["explain", f"model={trained.folder}"])
    statuses, modules = imports_of(line, f"{line} 'text=a late parcel'")
    assert statuses == {0} and "numba" in modules
    assert not modules & NOT_FOR_A_SAVED_MODEL
