import numpy as np
import pytest
import scipy.sparse as sp
import torch

from textclf_torch import TextClassifier, TextVectorizer
from textclf_torch._core import limits
from textclf_torch._core.device import ALONE, Ranks
from textclf_torch.errors import InputError
from textclf_torch.solvers import solve
from textclf_torch.solvers.objective import disk_batches
from textclf_torch.solvers.objective.disk_batches import SortedEntries

HASHED = TextVectorizer(n_buckets=2048)


def sorted_batches(texts, labels):
    texts, labels = zip(*sorted(zip(texts, labels, strict=True), key=lambda r: r[1]), strict=True)
    return ((texts[i : i + 70], labels[i : i + 70]) for i in range(0, len(texts), 70))


@pytest.mark.slow
@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"class_weight": "balanced"}, 1e-4),
        ({"model": "svm"}, 1e-4),
        ({"penalty": "l1", "C": 1}, 1e-3),
        ({"optimizer": "sgd"}, 1e-2),
        ({"optimizer": "adam", "lazy": True}, 1e-2),
    ],
    ids=str,
)
def test_a_stream_sorted_by_label_reaches_the_in_memory_objective(
    corpus, tmp_path, monkeypatch, on_disk, options, tolerance
):
    monkeypatch.setattr(disk_batches, "CHUNK_NUMBERS", 4000)
    texts, labels = corpus(400)
    whole = TextClassifier(features=HASHED, **options).fit(texts, labels)
    model = TextClassifier(features=HASHED, **options)
    model.fit_stream(sorted_batches(texts, labels), scratch=tmp_path if on_disk else None)
    assert model.result_.objective == pytest.approx(whole.result_.objective, rel=tolerance)
    np.testing.assert_array_equal(model.vectorizer_.idf_, whole.vectorizer_.idf_)
    assert not list(tmp_path.iterdir())


def test_only_the_buckets_in_use_are_trained(corpus, tmp_path, monkeypatch):
    widths, usual = [], solve.build_optimizer

    def watched(solver, settings, linear, *others):
        widths.append(linear.in_features)
        return usual(solver, settings, linear, *others)

    monkeypatch.setattr(solve, "build_optimizer", watched)
    model = TextClassifier().fit_stream([corpus(100)], scratch=tmp_path)
    used = model.vectorizer_.idf_ != 0
    assert widths == [used.sum()] and used.sum() < 1000 and model.coef_.shape == (3, 2**20)
    assert (model.coef_.any(0) == used).all()


def test_threads_share_a_streams_chunks_and_reach_the_same_weights(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_batches, "CHUNK_NUMBERS", 2000)
    weights = []
    for threads in "1", "3":
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        model = TextClassifier(features=HASHED, C=1, tolerance=1e-8)
        weights.append(model.fit_stream(sorted_batches(*corpus(400)), scratch=tmp_path).coef_)
    np.testing.assert_allclose(*weights, atol=2e-3)


@pytest.mark.slow
def test_a_multilabel_stream_equals_the_in_memory_fit(corpus, tmp_path):
    texts, _ = corpus(200)
    labels = [[word for word in ("food1", "sport2") if word in text.split()] for text in texts]
    whole = TextClassifier(features=HASHED).fit(texts, labels)
    model = TextClassifier(features=HASHED)
    model.fit_stream(sorted_batches(texts, labels), scratch=tmp_path)
    np.testing.assert_allclose(model.predict_proba(texts), whole.predict_proba(texts), atol=0.01)


@pytest.mark.parametrize("options", [{"features": TextVectorizer()}, {"model": "auto"}], ids=str)
def test_what_cannot_stream_is_refused_before_reading(options):
    with pytest.raises(InputError, match=r"n_buckets|in memory"):
        TextClassifier(**options).fit_stream(1 / 0 for _ in "x")


def test_a_column_of_ids_is_refused_before_the_end_of_the_stream(monkeypatch):
    monkeypatch.setattr(limits, "MAX_LABELS", 100)
    batches = ((["a"] * 30, range(start, start + 30)) for start in range(0, 3000, 30))
    with pytest.raises(InputError, match="unique"):
        TextClassifier(features=HASHED).fit_stream(batches)
    assert next(batches)[1].start <= 150


@pytest.mark.parametrize(
    ("second", "cause"), [([["x"], ["y"]], "lists of labels"), (np.eye(2), "not a table")]
)
def test_labels_of_mixed_forms_are_refused(second, cause):
    batches = [(["a", "b"], ["x", "y"]), (["a", "b"], second)]
    with pytest.raises(InputError, match=cause):
        TextClassifier(features=HASHED).fit_stream(batches)


@pytest.mark.slow
@pytest.mark.parametrize(("n_rows", "k"), [(300, 1), (300, 3), (300, 16), (300, 35), (70_000, 3)])
def test_sorted_entries_multiply_as_scipy_does(n_rows, k):
    random = np.random.default_rng(0)
    # From columns that every row has to columns that none has.
    present = random.random((n_rows, 20)) < np.linspace(1, 0, 20) ** 4
    X = sp.csr_matrix(present * random.random(present.shape), dtype=np.float32)
    weights, slopes = (random.random((n, k), np.float32) for n in (20, n_rows))
    entries = SortedEntries.from_scipy(X)
    np.testing.assert_allclose(entries @ torch.from_numpy(weights), X @ weights, rtol=1e-5)
    total = entries.squared().add_transposed_product(torch.ones(20, k), torch.from_numpy(slopes))
    np.testing.assert_allclose(total, 1 + X.power(2).T @ slopes.astype(float), rtol=1e-4)


def test_a_common_terms_rows_are_not_lost_beside_a_large_total():
    entries = SortedEntries.from_scipy(sp.csr_matrix(np.ones((10_000, 1))))
    total = entries.add_transposed_product(torch.ones(1, 1), torch.full((10_000, 1), 1e-8))
    assert float(total) == pytest.approx(1.0001, abs=1e-6)


@pytest.mark.parametrize("max_slices", [256, 10])
def test_every_bucket_mixes_rows_from_all_parts_of_the_input(tmp_path, monkeypatch, max_slices):
    monkeypatch.setattr(disk_batches, "CHUNK_NUMBERS", 1000)
    monkeypatch.setattr(disk_batches, "_MAX_SLICES", max_slices)
    numbers = np.arange(1, 4001)
    pieces = [(sp.csr_matrix(part[:, None], dtype="f"), part) for part in np.split(numbers, 40)]
    with (tmp_path / "rows").open("w+b") as file:
        source = disk_batches.ShuffledSource(file, lambda *bucket: bucket, 4000, 1, ALONE)
        source.write(pieces, 4000, 4000, seed=0)
        buckets = list(source.chunks())
    assert len(buckets) == 21
    np.testing.assert_array_equal(np.sort(np.concatenate([rows for _, rows in buckets])), numbers)
    for matrix, rows in buckets:
        np.testing.assert_array_equal(matrix.data, rows)
        assert np.histogram(rows, 4, (1, 4001))[0].min() >= len(rows) / 8


@pytest.mark.slow
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_multilabel_stream_tunes_its_thresholds_as_memory_does(noisy, tmp_path, on_disk):
    def tagged(n_rows, seed):
        texts, labels = noisy(n_rows, labels=list("abcdefghij"), lean=0.2, seed=seed)
        return texts, [[label] for label in labels]

    (texts, labels), test = tagged(1500, 0), tagged(1000, 1)
    streamed = TextClassifier(features=HASHED, C=1)
    streamed.fit_stream(sorted_batches(texts, labels), scratch=tmp_path if on_disk else None)
    whole = TextClassifier(features=HASHED, C=1).fit(texts, labels)
    untuned = TextClassifier(features=HASHED, C=1, threshold=0.5).fit(texts, labels)
    tuned_f1, whole_f1, untuned_f1 = (
        model.evaluate(*test, resamples=0).scores["micro_f1"]
        for model in (streamed, whole, untuned)
    )
    assert tuned_f1 == pytest.approx(whole_f1, abs=0.03) and tuned_f1 > untuned_f1 + 0.15


def test_lazy_updates_are_refused_in_several_processes_before_reading(monkeypatch):
    monkeypatch.setattr(Ranks, "world", lambda: Ranks(0, 2))
    with pytest.raises(InputError, match="`lazy=True`"):
        TextClassifier(optimizer="sgd", lazy=True).fit_stream(1 / 0 for _ in "x")
