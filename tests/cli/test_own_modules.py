"""An optimizer and a loss from the user's own module, by `_target_`."""

import sys
from pathlib import Path

import pytest

MODULE = """
import torch

class Sign(torch.optim.Optimizer):
    def __init__(self, parameters, lr, power=0.0):
        super().__init__(parameters, {"lr": lr, "power": power})

    def step(self, closure):
        closure()
        for group in self.param_groups:
            for p in group["params"]:
                p.data -= group["lr"] * p.grad.sign() * p.grad.abs() ** group["power"]

def squared(scores, targets, scale=1.0):
    return (scores - scale * torch.nn.functional.one_hot(targets, scores.shape[1])) ** 2
"""


@pytest.mark.slow
def test_such_a_run_repeats_and_predicts_where_the_module_is_missing(run, files, monkeypatch):
    Path("mine.py").write_text(MODULE)
    monkeypatch.syspath_prepend(Path.cwd())
    custom = "optimizer=custom optimizer._target_=mine.Sign optimizer.lr=0.1 optimizer.power=0.5"
    custom += " loss=custom loss._target_=mine.squared loss.scale=2 trainer.epochs=30"
    first = run("train", *custom.split(), "bootstrap.resamples=50", folder="first")
    test = first.metrics["test"]
    assert first.metrics["fit"]["solver"] == "Sign"
    assert test["accuracy"] > 2 * test["majority_baseline"]["accuracy"]
    assert "mine.squared(scale=2)" in first.read("model/model.json")
    assert b"train/loss" in next(Path("first/tensorboard").iterdir()).read_bytes()
    again = run("train", "--config-path", "first", folder="again")
    assert again.metrics["fit"] == first.metrics["fit"]
    del sys.modules["mine"]
    Path("mine.py").unlink()
    assert len(run("predict", "model=first", f"input={files}/test.csv").rows) == 80
    assert "mine" not in sys.modules


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("optimizer=custom", "optimizer._target_=torch.optim.Adagrad"),
        ("optimizer=custom optimizer._target_=torch.optim.Adagard", "Adagard"),
        ("optimizer=custom optimizer._target_=torch.optim.SGD optimizer.betas=1", "'betas'"),
        ("optimizer._target_=torch.optim.SGD", "optimizer=custom"),
        ("loss=custom loss._target_=no_such_module.loss", "no_such_module"),
        ("loss=focal loss.gamma=-1", "0 or more"),
        ("loss=focal model=auto", "model=auto"),
    ],
)
def test_a_wrong_target_or_argument_is_refused_before_data_is_read(train, overrides, words):
    Path("empty.csv").touch()
    assert words in train("data.train=empty.csv", *overrides.split(), status=1).err


def test_adagrad_reaches_its_accuracy_on_trec(train, shared_data):
    sources = (f"data.{part}={shared_data}/trec/{part}.csv" for part in ("train", "test"))
    custom = "optimizer=custom", "optimizer._target_=torch.optim.Adagrad", "optimizer.lr=0.5"
    assert train(*sources, *custom).metrics["test"]["accuracy"] >= 0.87
