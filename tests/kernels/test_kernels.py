"""The compiled kernels are compared with NumPy, SciPy and plain tensor operations."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from numba import njit
from numba.core.caching import _CacheLocator

from textclf_torch._core.device import CPU
from textclf_torch._kernels.intrinsics import row_tail
from textclf_torch._kernels.sparse import SparseRows
from textclf_torch._kernels.threads import kernel
from textclf_torch._kernels.torch_resources import aligned_zeros
from textclf_torch.solvers.objective.objective import Penalty
from textclf_torch.solvers.optimizers import simd
from textclf_torch.solvers.optimizers.lazy import apply_penalty


@njit
def formula(x, out, folds):
    for i in range(len(x)):
        value = simd.load(x, i)
        otherwise = 3 * simd.exp_negative(0 - abs(value))
        simd.store(out, i, simd.if_positive(value, 1 / (2 + value), otherwise))
        folds[i] = simd.total(min(value, 1.0)), simd.largest(value)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(320,), (20, 16)])
def test_one_formula_serves_numbers_and_vectors(shape):
    x = np.random.default_rng(0).uniform(-39, 10, shape).astype(np.float32)
    out, folds, rows = np.empty_like(x), np.empty((len(x), 2)), x.reshape(len(x), -1)
    formula(x, out, folds)
    np.testing.assert_allclose(out, np.where(x > 0, 1 / (2 + x), 3 * np.exp(x)), rtol=3e-6)
    np.testing.assert_allclose(folds, np.c_[rows.clip(max=1).sum(1), rows.max(1)], rtol=1e-6)


@pytest.mark.parametrize("n_labels", [1, 20, 36])
def test_scattered_gradient_and_norms_equal_scipy(n_labels):
    matrix = sp.random(40, 25, 0.1, "csr", dtype=np.float32, random_state=0)
    rows, slopes = SparseRows.from_scipy(matrix, CPU), torch.randn(40, n_labels)
    expected = matrix.T @ slopes.numpy()
    np.testing.assert_allclose(rows.transposed_product(slopes), expected, atol=1e-6)
    np.testing.assert_allclose(rows.squared_norms, matrix.power(2).sum(1), rtol=1e-6)


@pytest.mark.parametrize("penalty", [Penalty(), Penalty(l2=0.3), Penalty(0.2, 0.1)])
@pytest.mark.parametrize("rates", [[], [0.5, 2.0, 1.0, 0.5]])
def test_the_compiled_catch_up_equals_a_plain_one(penalty, rates):
    table, terms = torch.randn(9, 20), np.array([7, 0, 3, 7])
    actual, expected, last_visit = table.clone(), table.clone(), np.linspace(0, 2, 9)
    for term, rate in zip(terms[:3], rates or [1] * 3, strict=False):
        pending = (2 - last_visit[term]) * rate
        shrunk = torch.nn.functional.softshrink(table[term], pending * penalty.l1)
        expected[term] = shrunk * np.exp(-pending * penalty.l2)
    rule = 2.0, penalty.l1, penalty.l2, row_tail(20)
    apply_penalty(actual.numpy(), terms, np.array(rates, np.float32), last_visit, *rule)
    torch.testing.assert_close(actual, expected)
    assert last_visit[terms].tolist() == [2] * 4
    changed = (actual != table).any(1).nonzero().ravel().tolist()
    assert changed == ([] if penalty == Penalty() else [0, 3, 7])


@pytest.mark.parametrize("size", [1, 1000, 2_000_000])
def test_zeros_start_on_a_cache_line(size):
    array = aligned_zeros(size, 3)
    assert array.ctypes.data % 64 == 0 and array.shape == (size, 3) and not array.any()


def test_a_kernel_runs_where_no_folder_can_be_written(monkeypatch):
    def refuse(self):
        raise PermissionError

    monkeypatch.setattr(_CacheLocator, "ensure_cache_path", refuse)
    with pytest.raises(RuntimeError, match="cannot cache"):
        njit(cache=True)(lambda x: 2 * x)
    assert kernel(lambda x: 2 * x)(21) == 42


@pytest.mark.slow
def test_a_kernel_is_compiled_again_when_a_file_that_it_calls_into_changes(tmp_path):
    package = tmp_path / "pack"
    package.mkdir()
    head = f"from {kernel.__module__} import kernel\n"
    (package / "__init__.py").touch()
    (package / "middle.py").write_text(
        f"{head}from pack.inner import STEP\n@kernel\ndef step(x):\n    return x + STEP\n"
    )
    (package / "outer.py").write_text(
        f"{head}from pack.middle import step\n@kernel\ndef f(x):\n    return step(x)\n"
    )
    probe = "from pack.outer import f; print(f(0), len(f.stats.cache_hits))"
    root = str(Path(__file__).parents[2])

    def run(step):
        (package / "inner.py").write_text(f"STEP = {step}\n")
        command, environment = [sys.executable, "-B", "-c", probe], {"PYTHONPATH": root}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()

    assert [run(1), run(1), run(2)] == [["1", "0"], ["1", "1"], ["2", "0"]]
