"""What a command imports decides how soon it starts."""

import subprocess
import sys

import pytest

SCRIPT = """
import sys
from importlib import import_module

assert import_module(f"textclf_torch.{sys.argv[1]}").main(sys.argv[2:]) == 0
print(*sys.modules)
"""
NEVER = {"sklearn", "transformers", "huggingface_hub", "matplotlib", "pandas", "pyarrow"}


def imported(*arguments):
    done = subprocess.run([sys.executable, "-c", SCRIPT, *arguments], capture_output=True)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.decode().splitlines()[-1].split())


@pytest.mark.parametrize("command", ["train", "audit"])
def test_the_default_fit_imports_neither_sklearn_nor_pyplot(command):
    found = imported(command)
    assert "torch" in found
    assert not found & NEVER


@pytest.mark.parametrize("command", ["predict", "explain"])
def test_using_a_model_imports_neither_torch_nor_sklearn(trained, files, command):
    rows = f"input={files}/test.csv" if command == "predict" else "text=a late parcel"
    found = imported(command, f"model={trained.folder}", rows)
    assert "numba" in found
    assert not found & {"torch", *NEVER}
