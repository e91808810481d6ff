import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.test_imports import imports_of

# A command line, and the setting, value or advice that its message must name.
MISTAKES = {
    "train rows.csv": "key=value",
    "train --data.train=rows.csv": "no dashes",
    "train data=rows.csv": "data.train=FILE",
    "train min_confidence=0.9": "decision.target_accuracy",
    "train C=1": "penalty.C",
    "train optimizer.weight_decay=0.1": "penalty=weight_decay",
    "train optimizer.learning_rate=0.1": "optimizer.lr",
    "train optimizer.nesterov=true": "--help",
    "train trainer.epcohs=3": "trainer.epochs",
    "train model.svm=true": "model=svm",
    "train +bogus=1": "bogus",
    "train model=bert": "naive_bayes",
    "train penalty=null": "none",
    "train penalty.C=1,2": " -m",
    "train penalty.C=abc": "above 0",
    "train penalty.C=1 penalty.strength=1": "penalty.strength",
    "train optimizer.lr=0.1": "optimizer=auto",
    "train model=naive_bayes features.reduce=lsa": "features.reduce",
    "train features.word_ngrams=(1,2)": "brackets",
    "train cv=5": "cv.KEY=VALUE",
    "train cv.folds=2.5": "whole number",
    "train data.test_size=20": "fraction",
    "train data.train=missing.csv": "missing.csv",
    "train data.test=rows.csv": "data.train",
    "train data.train=rows.csv data.label=team": "text, label",
    "train data.train=rows.csv data.text=a data.label=b": "data.label=",
    "train data.train=rows.csv": "class",
    "train data=newsgroups data.archive=missing.tar.gz": "data.archive",
    "train bootstrap.confidence=95": "0.95",
    "train hydra.run.dir=": "empty",
    "train hydra.run.dir=rows.csv": "is a file",
    "train hydra.sweep.dir=sweep": " -m",
    "train -m hydra.run.dir=run": "hydra.sweep.dir",
    "predict input=rows.csv": "model=DIR",
    "predict model= input=rows.csv": "empty",
    "predict model=missing input=rows.csv": "missing",
    "predict text=hello": "input=-",
    "predict top_k=0": "1 or more",
    "predict -m top_k=1,2": "sweep",
    "evaluate model=missing data.test=rows.csv": "missing",
    "evaluate input=rows.csv": "data.test",
    "evaluate min_confidence=0.8": "report",
    "compare runs=[rows.csv]": "two",
    "compare runs=[rows.csv,rows.csv]": '"predicted"',
    "explain model=missing": "missing",
}


@pytest.fixture(autouse=True)
def _rows(_in_an_empty_folder, write_csv):
    write_csv("rows.csv", [("good", "a"), ("fine", "a")])


@pytest.mark.slow
@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_gets_one_line_and_leaves_nothing(run, line):
    result = run(*shlex.split(line), status=1)
    assert result.out == "" and result.err.startswith("Error: ") and result.err.count("\n") == 1
    assert MISTAKES[line] in result.err
    assert [path.name for path in Path().rglob("*") if path.is_file()] == ["rows.csv"]


def test_a_header_with_one_right_name_gets_no_advice_on_titles(run):
    assert "title" not in run("train", "data.train=rows.csv", "data.label=team", status=1).err


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["joblib", "local", "slurm"])
def test_a_launcher_without_its_extra_gives_the_line_that_installs_it(launcher, tmp_path):
    hidden = "import hydra_plugins; hydra_plugins.__path__ = []; from textclf_torch import train"
    code = f"{hidden}; train.main(['-m', 'hydra/launcher={launcher}', 'penalty.C=1,2'])"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert 'pip install "hydra-joblib-launcher' in done.stderr


@pytest.mark.slow
def test_mistakes_are_found_before_the_slow_imports():
    statuses, modules = imports_of(*MISTAKES)
    slow = {"torch", "sklearn", "numba", "pandas", "matplotlib", "scipy.stats", "tensorboard"}
    assert statuses == {1} and not modules & slow
