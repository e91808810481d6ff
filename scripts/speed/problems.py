"""A training problem, its objective computed apart from every solver, and the solvers to race."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from liblinear import liblinear, liblinearutil
from scipy.sparse import csr_matrix
from scipy.special import logsumexp
from sklearn.linear_model import LogisticRegression
from threadpoolctl import ThreadpoolController

from textclf_torch import LinearClassifier
from textclf_torch._kernels.threads import thread_count

# Weights, (labels, features), and biases.
Model = tuple[np.ndarray, np.ndarray]
Solvers = dict[str, Callable[[float], Model]]
_LIBLINEAR = {"ovr": {"dual": 7, "primal": 0}, "svm": {"dual": 1, "primal": 2}}


@dataclass(frozen=True)
class Problem:
    """`targets` are class numbers, or a 0/1 matrix. Only the softmax model has a bias."""

    matrix: csr_matrix
    targets: np.ndarray
    model: str
    C: float
    penalty: str = "l2"

    @property
    def members(self) -> np.ndarray:
        """Whether each row has each label, (n, labels). Two classes make one label."""
        if self.targets.ndim == 2:
            return self.targets > 0
        n_classes = self.targets.max() + 1
        return self.targets[:, None] == np.arange(n_classes == 2, n_classes)

    def objective(self, model: Model) -> float:
        weights = model[0].astype(np.float64)
        scores = self.matrix @ weights.T + model[1]
        margins = np.where(self.members, scores, -scores)
        if self.model == "logistic":
            loss = logsumexp(scores, 1).sum() - scores[self.members].sum()
        elif self.model == "ovr":
            loss = np.logaddexp(0, -margins).sum()
        else:
            loss = (np.maximum(1 - margins, 0) ** 2).sum()
        size = abs(weights).sum() if self.penalty == "l1" else (weights**2).sum() / 2
        return float(loss + size / self.C) / len(scores)

    def ours(self, device: str, tolerance: float = LinearClassifier.tolerance) -> Model:
        options: dict[str, Any] = {"model": self.model, "C": self.C, "penalty": self.penalty}
        if self.targets.ndim == 2:
            # Tuning the thresholds takes more fits, and the peer tunes none.
            options["threshold"] = 0.5
        bias = self.model == "logistic"
        model = LinearClassifier(**options, bias=bias, tolerance=tolerance, device=device)
        model.fit(self.matrix, self.targets)
        return model.coef_, model.intercept_

    def sklearn(self, names: list[str]) -> Solvers:
        """`LogisticRegression` with these solvers, and where they use BLAS, its thread settings."""
        controller, single = ThreadpoolController(), self.matrix.astype(np.float32)

        def fit(solver: str, threads: int, tolerance: float) -> Model:
            options = {"C": self.C, "l1_ratio": float(self.penalty == "l1"), "tol": tolerance}
            model = LogisticRegression(**options, solver=solver, max_iter=1000, random_state=0)
            with controller.limit(limits=threads):
                model.fit(single, self.targets)
            return model.coef_, model.intercept_

        return {
            _name(solver, threads): partial(fit, solver, threads)
            for solver, threads in product(names, sorted({1, thread_count()}))
            if threads == 1 or not solver.startswith("sag")
        }

    def liblinear(self) -> Solvers:
        """LIBLINEAR's two solvers for this loss. It has no threads, so we share out the labels.

        The conversion to its format is left out of its time.
        """
        members, n_features = self.members, self.matrix.shape[1]
        shared = liblinear.problem(np.zeros(len(members)), self.matrix)
        labels = [shared.copy() for _ in members.T]
        for label, column in zip(labels, members.T, strict=True):
            label.y = (ctypes.c_double * len(column))(*np.where(column, 1.0, -1.0))

        def fit(solver: int, threads: int, tolerance: float) -> Model:
            def fit_label(label: Any) -> np.ndarray:
                model = liblinearutil.train(label, f"-q -s {solver} -c {self.C} -e {tolerance}")
                return np.ctypeslib.as_array(model.w, (n_features,)) * model.label[0]

            with ThreadPoolExecutor(threads) as pool:
                return np.array(list(pool.map(fit_label, labels))), np.zeros(len(labels))

        counts = sorted({1, min(thread_count(), len(labels))}, reverse=True)
        return {
            _name(name, threads): partial(fit, solver, threads)
            for (name, solver), threads in product(_LIBLINEAR[self.model].items(), counts)
        }


def _name(solver: str, threads: int) -> str:
    return solver if threads == 1 else f"{solver}, {threads} threads"
