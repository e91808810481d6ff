import pytest

from textclf_torch.data import ReadOptions, iter_texts, read_corpus


def pytest_collection_modifyitems(items):
    """Here, a warning about the data that a test does not expect is a failure."""
    for item in items:
        if item.path.parent.name == "data" and not item.get_closest_marker("filterwarnings"):
            item.add_marker(pytest.mark.filterwarnings("error::textclf_torch.errors.DataWarning"))


@pytest.fixture
def save(tmp_path):
    def save(content, name="rows.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture(scope="session")
def rows_of():
    def rows_of(path, training=True, **options):
        corpus = read_corpus(path, ReadOptions(**options), training=training)
        return list(zip(corpus.texts, corpus.labels, strict=True))

    return rows_of


@pytest.fixture(scope="session")
def texts_of():
    def texts_of(path, **options):
        batches = iter_texts(path, ReadOptions(**options), batch_size=2)
        return [text for batch in batches for text in batch.texts]

    return texts_of
