import csv
import io
import json
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import pytest

from textclf_torch.cli.composition import invocation_of
from textclf_torch.data import SAMPLE_PATH
from textclf_torch.runs.plan import make_plan

QUICK = ("report.tensorboard=false", "bootstrap.resamples=50")


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


class Result(NamedTuple):
    status: int
    out: str
    err: str
    folder: Path | None = None

    @property
    def rows(self):
        return parse_csv(self.out)

    @property
    def metrics(self):
        return json.loads(self.read("metrics.json"))

    def read(self, name):
        return (self.folder / name).read_text(encoding="utf-8")

    def table(self, name):
        return parse_csv(self.read(name))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def run():
    """Run a command in this process. A traceback fails the test."""

    def run(command, *arguments, status=0, folder=None):
        if folder is not None:
            folder = Path(folder).absolute()
            arguments += (f"hydra.{'sweep' if '-m' in arguments else 'run'}.dir={folder}",)
        out, err = io.StringIO(), io.StringIO()
        with redirect_stdout(out), redirect_stderr(err):
            found = import_module(f"textclf_torch.{command}").main(list(arguments))
        assert found == status, err.getvalue()
        return Result(found, out.getvalue(), err.getvalue(), folder)

    return run


@pytest.fixture(scope="session")
def train(run, tmp_path_factory):
    """Train into a new folder, without what takes most of a small run's time."""

    def train(*arguments, status=0):
        folder = tmp_path_factory.mktemp("train") / "run"
        return run("train", *QUICK, *arguments, status=status, folder=folder)

    return train


@pytest.fixture(scope="session")
def plan_of():
    def plan_of(*overrides):
        return make_plan(invocation_of("train", list(overrides)).settings(), Path("run"))

    return plan_of


@pytest.fixture(scope="session")
def write_csv():
    def write_csv(path, rows, header=("text", "label")):
        with open(path, "w", encoding="utf-8", newline="") as stream:
            csv.writer(stream).writerows([header, *rows])
        return path

    return write_csv


@pytest.fixture(scope="session")
def sample():
    """The bundled sample as (text, label) pairs."""
    return [(row["text"], row["label"]) for row in parse_csv(SAMPLE_PATH.read_text("utf-8"))]


@pytest.fixture(scope="session")
def files(sample, write_csv, tmp_path_factory):
    """A folder with the sample as train.csv and test.csv, and as tags.csv with two labels a row."""
    folder = tmp_path_factory.mktemp("files")
    write_csv(folder / "train.csv", sample[:220])
    write_csv(folder / "test.csv", sample[220:])
    tags = [(text, label + "|question" * ("?" in text)) for text, label in sample]
    write_csv(folder / "tags.csv", tags)
    return folder


@pytest.fixture(scope="session")
def trained(run, files, tmp_path_factory):
    """A run with default settings, which no test may change."""
    sources = f"data.train={files}/train.csv", f"data.test={files}/test.csv"
    return run("train", *sources, folder=tmp_path_factory.mktemp("trained"))


@pytest.fixture(scope="session")
def tagged(train, files):
    """A multilabel run."""
    return train(f"data.train={files}/tags.csv", "data.label_separator=|")
