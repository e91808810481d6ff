import csv

import numpy as np
import pytest

from tests.scale.processes import QUICK, metrics
from textclf_torch import train

TOPICS = ("food", "sport", "travel")


@pytest.fixture(scope="session")
def write_csv():
    def write(path, rows):
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *rows])

    return write


@pytest.fixture(scope="session")
def data(tmp_path_factory, write_csv):
    """600 rows sorted by label: whole, and in uneven shards that each lack a class."""
    folder, random = tmp_path_factory.mktemp("data"), np.random.default_rng(0)

    def rows(n_rows):
        for label in sorted(random.choice(TOPICS, n_rows).tolist()):
            topics = np.where(random.random(10) < 0.4, label, random.choice(TOPICS, 10))
            yield " ".join(f"{topic}{random.integers(12)}" for topic in topics), label

    whole = list(rows(600))
    write_csv(folder / "whole.csv", whole)
    write_csv(folder / "test.csv", rows(200))
    for number, part in enumerate([whole[:360], whole[360:480], [], whole[480:]]):
        write_csv(folder / f"part-{number}.csv", part)
    return folder


@pytest.fixture(scope="session")
def shards(data):
    return [f"data.train={data}/part-*.csv", f"data.test={data}/test.csv", *QUICK]


@pytest.fixture
def train_here(tmp_path):
    """Train in this process, and return the run's metrics."""

    def train_in(name, arguments):
        assert train.main([*arguments, f"hydra.run.dir={tmp_path / name}"]) == 0
        return metrics(tmp_path / name)

    return train_in
