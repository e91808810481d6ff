"""The plan of a fit, and its device and solver. tests/devices tests what then runs on a GPU."""

import pytest
import torch

from textclf_torch.errors import InputError
from textclf_torch.features.base import Inputs
from textclf_torch.features.ngrams import featurizer
from textclf_torch.settings.fit import FitSettings, TextSettings
from textclf_torch.settings.ngrams import check_ngrams
from textclf_torch.settings.solver_choice import choose_solver
from textclf_torch.training.device_choice import FitSize, choose_device
from textclf_torch.training.plan import FitPlan

SMALL, MEDIUM = FitSize(10_000, 25_000, 250_000, 4), FitSize(100_000, 500_000, 10_000_000, 4)
LARGE = FitSize(1_000_000, 2_000_000, 60_000_000, 4)


@pytest.mark.parametrize(
    ("options", "work", "expected"),
    [
        ({}, SMALL, "cpu"),
        ({}, MEDIUM, "cpu"),
        ({}, LARGE, "cuda"),
        ({}, LARGE._replace(outputs=100), "cpu"),
        ({"device": "cuda"}, LARGE._replace(outputs=100), "cuda"),
        ({}, LARGE._replace(values=10**9, storage="ranks"), "cpu"),
        ({}, LARGE._replace(values=10**9, storage="ranks", share=1 / 16), "cuda"),
        ({}, LARGE._replace(values=10**10, rows=10**9, storage="disk"), "cuda"),
        ({}, MEDIUM._replace(outputs=100), "cuda"),
        ({}, MEDIUM._replace(storage="disk"), "cuda"),
        ({"penalty": "l1"}, MEDIUM, "cuda"),
        ({"optimizer": "cg"}, MEDIUM, "cuda"),
        ({"model": "auto"}, MEDIUM, "cpu"),
        ({"model": "auto"}, MEDIUM._replace(outputs=20), "cuda"),
        ({"optimizer": "adam"}, SMALL, "cpu"),
        ({"optimizer": "adam"}, SMALL._replace(features=1_000_000), "cuda"),
        ({"optimizer": "adam", "lazy": True}, LARGE, "cpu"),
        ({"model": "naive_bayes"}, LARGE, "cpu"),
        ({"device": "cuda"}, SMALL, "cuda"),
        ({"device": "cpu"}, LARGE, "cpu"),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::textclf_torch.errors.DataWarning")
def test_auto_takes_a_gpu_only_for_work_that_repays_it_and_fits(
    monkeypatch, options, work, expected
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr("textclf_torch._core.device.gpu_problem", lambda _: None)
    monkeypatch.setattr("textclf_torch.training.device_choice.free_memory", lambda _: 8e9)
    assert choose_device(FitSettings(**options), work).type == expected


@pytest.mark.parametrize(
    ("options", "storage", "on_cpu", "on_gpu"),
    [
        ({}, "memory", "dual", "cg"),
        ({"penalty": "elastic_net", "l1_ratio": 0}, "memory", "dual", "cg"),
        ({}, "ranks", "lbfgs", "lbfgs"),
        ({"penalty": "l1"}, "ranks", "working_set", "working_set"),
        ({"penalty": "l1"}, "disk", "lbfgs", "lbfgs"),
        ({"penalty": "none"}, "memory", "lbfgs", "lbfgs"),
        ({"loss": "focal"}, "memory", "lbfgs", "lbfgs"),
        ({"optimizer": "cg"}, "memory", "cg", "cg"),
    ],
    ids=str,
)
def test_auto_takes_the_first_solver_that_supports_the_fit(options, storage, on_cpu, on_gpu):
    settings = FitSettings(**options)
    assert choose_solver(settings, storage, on_gpu=False) == on_cpu
    assert choose_solver(settings, storage, on_gpu=True) == on_gpu


@pytest.mark.parametrize("options", [{}, {"char_ngrams": (2, 5), "word_pairs": 6}], ids=str)
def test_the_work_is_estimated_before_counting(corpus, options):
    chosen, texts = check_ngrams(**options), corpus()[0]
    estimated = FitSize.of(Inputs(texts), 3, chosen.counting()).values
    counted = FitSize.of(
        Inputs(prepared={"ngrams": featurizer.count(chosen, texts)}), 3, None
    ).values
    assert 0.4 < estimated / counted < 2.5


@pytest.mark.parametrize(
    ("rows", "storage", "solver"),
    [
        ({}, "memory", "dual"),
        ({"streamed": True}, "memory", "dual"),
        ({"streamed": True, "distributed": True}, "ranks", "lbfgs"),
        ({"streamed": True, "distributed": True, "on_disk": True}, "disk", "lbfgs"),
    ],
    ids=str,
)
def test_a_plan_has_a_solver_for_its_storage(rows, storage, solver):
    plan = FitPlan.of(TextSettings(), **rows)
    assert (plan.storage, plan.solver) == (storage, solver)


def test_only_a_stream_needs_validation_rows_for_tuning():
    settings = TextSettings(calibrate=True)
    assert FitPlan.of(settings).validation_reason is None
    assert "`calibrate`" in FitPlan.of(settings, streamed=True).validation_reason
    assert "`patience`" in FitPlan.of(TextSettings(patience=2)).validation_reason


def test_a_resumed_fit_keeps_two_targets_that_a_new_fit_refuses():
    settings = TextSettings(target_recall=0.9, target_accuracy=0.9)
    assert FitPlan.of(settings, resumed=True).resumed
    with pytest.raises(InputError, match="target_recall"):
        FitPlan.of(settings)
