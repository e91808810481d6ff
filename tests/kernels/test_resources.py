"""Threads, forked children, and memory that runs out."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from textclf_torch import LinearClassifier, TextClassifier
from textclf_torch._kernels import threads
from textclf_torch.errors import OutOfMemoryError

FORKING = """
import multiprocessing, numpy as np
from textclf_torch import TextClassifier

random = np.random.default_rng(0)
texts = [" ".join(f"w{n}" for n in random.integers(3000, size=30)) for _ in range(3000)]
labels = random.integers(20, size=3000)
model = TextClassifier(C=1).fit(texts, labels)

def work():
    assert (model.predict(texts) == labels).mean() > 0.5
    assert TextClassifier(C=1).fit(texts, labels).score(texts, labels) > 0.5

child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
child.start()
child.join(120)
raise SystemExit(child.exitcode != 0)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_child_predicts_and_fits_after_its_parents_fit():
    done = subprocess.run([sys.executable, "-c", FORKING], cwd=Path(__file__).parents[2])
    assert done.returncode == 0


def test_a_fit_keeps_to_the_cores_that_it_is_allowed(problem, monkeypatch):
    """joblib counts the cores, by affinity and by a container's quota."""
    seen, before = [], torch.get_num_threads()

    def loss(scores, targets):
        seen.append((threads.thread_count(), torch.get_num_threads()))
        return torch.nn.functional.cross_entropy(scores, targets, reduction="none")

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("joblib.cpu_count", lambda: 1)
    monkeypatch.setattr(threads, "_allowed_cores", threads._allowed_cores.__wrapped__)
    LinearClassifier(loss=loss, C=1).fit(*problem())
    assert set(seen) == {(1, 1)} and torch.get_num_threads() == before


def test_a_job_in_the_pool_can_call_map_threads_itself(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    results = threads.map_threads(lambda n: threads.map_threads(abs, [-n, n]), [1, 2, 3])
    assert results == [[1, 1], [2, 2], [3, 3]]


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("features.ngrams.featurizer.count", "30 texts.*`n_buckets"),
        ("solvers.solve.build_optimizer", r"\d+ features.*3 labels.*`min_df"),
        ("features.ngrams.featurizer.NgramFeaturizer.score", "30 rows.*3 labels"),
    ],
)
@pytest.mark.parametrize("allocate", [bytearray, torch.empty])
def test_running_out_of_memory_names_the_cause(corpus, monkeypatch, place, message, allocate):
    monkeypatch.setattr(f"textclf_torch.{place}", lambda *_: allocate(2**50))
    with pytest.raises(OutOfMemoryError, match=message):
        TextClassifier().fit(*corpus(30)).predict(corpus(30)[0])
