import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from textclf_torch.cli.help import CONF

# A command line, and what its message must say.
MISTAKES = {
    "train rows.csv": "key=value",
    "train --data.train=rows.csv": "no dashes",
    "train data=rows.csv": "data.train=FILE",
    "train min_confidence=0.9": "decision.target_accuracy",
    "train C=1": "Did you mean penalty.C",
    "train optimizer.weight_decay=0.1": "Did you mean penalty=weight_decay?",
    "train optimizer.learning_rate=0.1": "Did you mean optimizer.lr?",
    "train optimizer.nesterov=true": "--help lists",
    "train trainer.epcohs=3": "Did you mean trainer.epochs?",
    "train model.svm=true": "Did you mean model=svm?",
    "train +bogus=1": "no setting bogus",
    "train model=bert": "naive_bayes",
    "train penalty=null": "none",
    "train penalty.C=1,2": "Add -m",
    "train penalty.C=abc": "a number above 0",
    "train penalty.C=1 penalty.strength=1": "Keep one",
    "train optimizer.lr=0.1": "no effect with optimizer=auto",
    "train model=naive_bayes features.reduce=lsa": "features.reduce",
    "train features.word_ngrams=(1,2)": "brackets",
    "train cv=5": "cv.KEY=VALUE",
    "train cv.folds=2.5": "whole number",
    "train data.test_size=20": "fraction",
    "train data.train=missing.csv": "missing.csv",
    "train data.test=rows.csv": "without data.train",
    "train data.train=rows.csv data.label=team": "(found: text, label)",
    "train data.train=rows.csv data.text=a data.label=b": "data.text=NAME data.label=NAME",
    "train data.train=rows.csv": "class",
    "train data=newsgroups data.archive=missing.tar.gz": "data.archive",
    "train bootstrap.confidence=95": "0.95",
    "train hydra.run.dir=": "is empty",
    "train hydra.run.dir=rows.csv": "is a file",
    "train hydra.sweep.dir=sweep": "Add -m",
    "train -m hydra.run.dir=run": "hydra.sweep.dir",
    "predict input=rows.csv": "model=DIR",
    "predict model= input=rows.csv": "is empty",
    "predict model=missing input=rows.csv": "no model in missing",
    "predict text=hello": "input=-",
    "predict top_k=0": "1 or more",
    "predict -m top_k=1,2": "Only train",
    "evaluate model=missing data.test=rows.csv": "no model in missing",
    "evaluate input=rows.csv": "data.test",
    "evaluate min_confidence=0.8": "report shows",
    "compare runs=[rows.csv]": "two or more",
    "compare runs=[rows.csv,rows.csv]": 'no column "predicted"',
    "explain model=missing": "no model in missing",
}

PROBE = """
import importlib, json, shlex, sys
statuses = []
for line in sys.argv[1:]:
    command, *arguments = shlex.split(line)
    statuses.append(importlib.import_module("textclf_torch." + command).main(arguments))
print(json.dumps([statuses, list(sys.modules)]))
"""


@pytest.fixture(autouse=True)
def _rows(_in_an_empty_folder, write_csv):
    write_csv("rows.csv", [("good", "a"), ("fine", "a")])


def imports_of(*lines):
    """Return the statuses of command lines, and the modules that a new process needs for them."""
    environment = os.environ | {"PYTHONPATH": str(CONF.parent)}
    done = subprocess.run(
        [sys.executable, "-c", PROBE, *lines], env=environment, capture_output=True, check=True
    )
    statuses, modules = json.loads(done.stdout.splitlines()[-1])
    return set(statuses), set(modules)


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_gets_one_line_and_leaves_nothing(run, line):
    result = run(*shlex.split(line), status=1)
    assert result.out == "" and result.err.startswith("Error: ") and result.err.count("\n") == 1
    assert MISTAKES[line] in result.err
    assert [path.name for path in Path().rglob("*") if path.is_file()] == ["rows.csv"]


def test_a_header_with_one_right_name_gets_no_advice_on_titles(run):
    assert "title" not in run("train", "data.train=rows.csv", "data.label=team", status=1).err


@pytest.mark.parametrize("launcher", ["joblib", "local", "slurm"])
def test_a_launcher_without_its_extra_gives_the_line_that_installs_it(launcher, tmp_path):
    hidden = "import hydra_plugins; hydra_plugins.__path__ = []; from textclf_torch import train"
    code = f"{hidden}; train.main(['-m', 'hydra/launcher={launcher}', 'penalty.C=1,2'])"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert 'pip install "hydra-joblib-launcher' in done.stderr


def test_help_imports_no_library():
    commands = "train", "predict", "evaluate", "compare", "explain"
    statuses, modules = imports_of(*(f"{command} --help" for command in commands))
    assert statuses == {0} and not modules & {"numpy", "hydra", "torch"}


def test_mistakes_are_found_before_the_slow_imports():
    statuses, modules = imports_of(*MISTAKES)
    slow = {"torch", "sklearn", "numba", "pandas", "matplotlib", "scipy.stats", "tensorboard"}
    assert statuses == {1} and not modules & slow


def test_compare_imports_no_model(trained):
    statuses, modules = imports_of(f"compare runs={trained.folder},{trained.folder}")
    assert statuses == {0} and not modules & {"torch", "sklearn", "numba", "matplotlib"}


def test_predict_and_explain_import_no_reporting(trained):
    model = f"model={trained.folder}"
    statuses, modules = imports_of(f"predict {model} input=rows.csv", f"explain {model}")
    unused = {"tensorboard", "matplotlib", "jinja2", "openpyxl", "torch._dynamo"}
    assert statuses == {0} and not modules & unused


def test_predict_builds_no_matrix_and_so_imports_none_of_scipys_parts(trained):
    statuses, modules = imports_of(f"predict model={trained.folder} input=rows.csv")
    assert statuses == {0} and not modules & {"scipy.sparse", "scipy.special", "torch"}
