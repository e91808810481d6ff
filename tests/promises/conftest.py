import numpy as np
import pytest

from tests.cli.conftest import _in_an_empty_folder, run, sample, train, write_csv  # noqa: F401


@pytest.fixture(scope="session")
def noisy():
    """Make texts that a model can know by heart, though their words say little of their labels."""

    def make(n_rows, labels=("offensive", "ok"), shares=None, lean=0.25, seed=0):
        random = np.random.default_rng(seed)
        classes = random.choice(len(labels), n_rows, p=shares)
        leaning = random.random((n_rows, 10)) < lean
        topics = np.where(
            leaning, classes[:, None], random.integers(len(labels), size=(n_rows, 10))
        )
        words, rare = (
            random.integers(12, size=(n_rows, 10)),
            random.integers(10**5, size=(n_rows, 4)),
        )
        texts = [
            " ".join(
                [*map("t{}w{}".format, topics[row], words[row]), *map("r{}".format, rare[row])]
            )
            for row in range(n_rows)
        ]
        return texts, [labels[one] for one in classes]

    return make
