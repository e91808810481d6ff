import doctest
import json
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from textclf_torch.evaluation import System, compare, encode, evaluate

MARKUP = "<script>alert(1)</script>"
GOLD, PREDICTED = [MARKUP, "b", "b", "b"], [MARKUP, MARKUP, "b", "b"]


@pytest.fixture(params=[0, 20], ids=["no intervals", "intervals"])
def results(request):
    systems = [System(MARKUP, GOLD, GOLD), System("other", GOLD, PREDICTED)]
    evaluation = evaluate(*encode(GOLD, PREDICTED), resamples=request.param)
    return evaluation, compare(systems, resamples=request.param)


def test_frames_have_a_row_for_each_label_or_pair(results):
    labels, pairs = (result.to_frame() for result in results)
    assert labels["name"].tolist() == [MARKUP, "b"]
    assert labels["recall"].tolist() == pytest.approx([1, 2 / 3])
    assert labels["recall_low"][1] == results[0].per_class[1].intervals["recall"].low
    assert pairs[["a", "b", "difference"]].to_numpy().tolist() == [[MARKUP, "other", 0.25]]
    assert ("difference_low" in pairs) == ("f1_low" in labels) == bool(results[0].intervals)


def test_notebook_html_escapes_users_text(results):
    pages = [result._repr_html_() for result in results]
    assert all("&lt;script&gt;" in page and "<script" not in page for page in pages)
    assert "0.750" in pages[0] and "text hashes" in pages[1]


def test_only_to_frame_needs_pandas(results, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    for result in results:
        assert "<table>" in result._repr_html_()
        assert json.loads(json.dumps(result.to_dict())) == result.to_dict()
        with pytest.raises(ImportError, match="pip install pandas"):
            result.to_frame()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("import textclf_torch.evaluation.intervals", {"numpy", "scipy"}),
        ("import textclf_torch.evaluation.coverage", {"scipy"}),
        ("from textclf_torch.evaluation import quick_scores", {"scipy"}),
        (
            "import os; from textclf_torch import evaluation as e, report as r;"
            "from textclf_torch.report.image import confusion_image;"
            "result = e.evaluate([0, 1], [0, 0], ['a', 'b']); confusion_image(result);"
            "r.write_run_report(os.devnull, r.RunReport(evaluation=result))",
            {"matplotlib", "sklearn", "torch", "pandas", "scipy.stats", "scipy.special"},
        ),
    ],
    ids=["settings", "coverage", "quick_scores", "report"],
)
def test_imports_stay_light(statement, unwanted):
    command = [sys.executable, "-c", f"{statement}; import sys; print(*sys.modules)"]
    modules = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2])
    assert not unwanted & set(modules.split())


@pytest.mark.parametrize(
    "module",
    [f"evaluation.{name}" for name in ("accumulator", "encoding", "summary")]
    + [f"evaluation.comparing.{name}" for name in ("comparison", "pairing")]
    + ["report.run_page"],
)
def test_the_docstrings_examples_run(module):
    failed, attempted = doctest.testmod(import_module(f"textclf_torch.{module}"))
    assert attempted and not failed
