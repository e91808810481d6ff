import random
from itertools import count

import pytest

from textclf_torch import runs


@pytest.fixture(scope="session")
def topics():
    """Make distinct texts, each of three of its topic's eight words and five of any topic."""

    def topics(labels, seed=0):
        draw = random.Random(seed)

        def text(label):
            names = label.split("|")
            topical = [f"{name}{n}" for name in names for n in draw.sample(range(8), 3)]
            words = topical + [f"word{n}" for n in draw.sample(range(200), 5)]
            return " ".join(draw.sample(words, len(words)))

        return [(text(label), label) for label in labels]

    return topics


@pytest.fixture
def audit(write_csv):
    """Audit rows, or a file, with `new` as the unlabelled texts."""
    numbers = count()

    def audit(rows, new=None, header=("text", "label"), **settings):
        source = write_csv("train.csv", rows, header) if isinstance(rows, list) else rows
        if new is not None:
            settings["input"] = write_csv("new.csv", zip(new), ["text"])
        return runs.audit(source, f"audit{next(numbers)}", **settings)

    return audit
