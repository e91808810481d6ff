import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.preprocessing import normalize


@pytest.fixture(scope="session")
def problem():
    """Make a TF-IDF-like matrix with noisy, unbalanced classes that depend on it."""

    def make(n_classes=3, n_rows=300, n_features=40, multilabel=False, seed=0):
        random = np.random.default_rng(seed)
        X = normalize(sp.random(n_rows, n_features, 0.15, "csr", random_state=random))
        scores = X @ random.normal(0, 3, (n_features, n_classes))
        scores += random.gumbel(size=scores.shape) + np.linspace(0, 1, n_classes)
        return X, (scores > 2).astype(int) if multilabel else scores.argmax(1)

    return make


@pytest.fixture(scope="session")
def corpus():
    """Make texts whose words lean towards their topic's."""

    def make(n_rows=300, topics=("food", "sport", "travel"), lean=0.3, seed=0):
        random = np.random.default_rng(seed)
        labels = [topics[index] for index in random.integers(len(topics), size=n_rows)]
        texts = [
            " ".join(
                f"{label if random.random() < lean else random.choice(topics)}{random.integers(12)}"
                for _ in range(10)
            )
            for label in labels
        ]
        return texts, labels

    return make
