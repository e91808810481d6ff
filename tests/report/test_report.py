import numpy as np
import pandas as pd
import pytest
from PIL import ImageFont

from textclf_torch.evaluation import System, compare, encode, evaluate
from textclf_torch.model.run_result import Mistake
from textclf_torch.report import RunReport, write_run_report
from textclf_torch.report.charts import EXCERPT, highlight
from textclf_torch.report.comparison_pages import write_comparison_report
from textclf_torch.report.image import confusion_image, drawable_names

MARKUP = "\"><script>document.title='ran'</script><img src=missing.png>"
MATHS = r"$\nosuchcommand{$"


def noisy_evaluation(names, multilabel=False):
    random = np.random.default_rng(0)
    gold = random.integers(len(names), size=1500)
    truth = np.eye(len(names), dtype=bool)[gold]
    scores = random.random(truth.shape) ** (2 * len(names)) + 0.5 * truth
    scores /= scores.sum(axis=1, keepdims=True)
    labels = (truth, scores > 0.3) if multilabel else (gold, scores.argmax(axis=1))
    return evaluate(*labels, names, scores, resamples=20)


@pytest.mark.slow
def test_in_a_browser_users_text_stays_text_and_nothing_is_fetched(tmp_path, browser):
    run, comparison = tmp_path / "run.html", tmp_path / "comparison.html"
    report = RunReport(
        title=MARKUP,
        facts={MARKUP: MARKUP},
        evaluation=noisy_evaluation([MARKUP, MATHS, "好评"]),
        train_counts={MARKUP: 3},
        curves={MARKUP: [(0, 1.0), (1, 0.5)]},
        folds=[{MARKUP: 0.5}, {MARKUP: 0.7}],
        top_terms={MARKUP: [(MARKUP, 1.0)]},
        mistakes=[Mistake(MARKUP, MARKUP, [MARKUP], 0.9, [(2, 10, 1.0)])],
        notes=[MARKUP],
        search=[{MARKUP: MARKUP}],
    )
    write_run_report(run, report)
    gold = ["a", "b"]
    write_comparison_report(
        comparison, compare([System(MARKUP, gold, gold), System(MATHS, gold, gold[::-1])])
    )
    page = browser.new_page(viewport={"width": 360, "height": 700})
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    for path in (comparison, run):
        page.goto(path.as_uri())
        assert page.locator("script, img").count() == 0
        assert MARKUP in page.inner_text("body") and MATHS in page.inner_text("body")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.title() == page.inner_text("article .text") == MARKUP
    assert page.inner_text("article mark") == "<script>"
    assert requests == [comparison.as_uri(), run.as_uri()]
    assert complaints == []


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("n_labels", "multilabel", "caption"),
    [(2, False, "All labels"), (77, False, "All 77 labels"), (736, True, "20 most confused of")],
)
def test_report_and_image_stay_small_with_many_labels(tmp_path, n_labels, multilabel, caption):
    names = [MATHS, *(f"标签{index}" for index in range(1, n_labels))]
    evaluation = noisy_evaluation(names, multilabel)
    write_run_report(tmp_path / "report.html", RunReport(evaluation=evaluation))
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert caption in page and all(name in page for name in names)
    assert evaluation.to_dict()["notes"][0] in page
    assert f"<strong>{evaluation.scores['macro_f1']:.3f}</strong>" in page
    assert len(page) < 1_000_000
    image = confusion_image(evaluation)
    assert image.dtype == np.uint8 and image.shape[2] == 3 and len(image) < 1400
    assert (image[..., 2] > image[..., 0]).mean() > 0.1


@pytest.mark.parametrize("labels", [["a"], [[]]])
def test_a_single_row_without_intervals_still_reports(tmp_path, labels):
    evaluation = evaluate(*encode(labels, labels, ["a", "b"]), [[1.0, 0.0]], resamples=0)
    write_run_report(tmp_path / "report.html", RunReport(evaluation=evaluation))
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<strong>1.000</strong>" in page and "bootstrap" not in page
    assert confusion_image(evaluation).shape[2] == 3


def test_only_the_sections_given_appear_and_folds_get_mean_and_spread(tmp_path):
    folds = [{"accuracy": 0.5}, {"accuracy": 0.7}, {"accuracy": 0.9}]
    curves = {"flat": [(1, 0.0)], "diverged": [(1, float("nan"))]}
    write_run_report(tmp_path / "report.html", RunReport(folds=folds, curves=curves))
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.count("<h2>") == 2 and "flat" in page and "diverged" not in page
    assert "mean</td><td>0.700" in page and "standard deviation</td><td>0.200" in page


def test_series_stand_in_for_mappings(tmp_path):
    counts = pd.Series([7, 7, 3, 7]).value_counts()
    report = RunReport(facts=pd.Series({"Owner": "support"}), train_counts=counts)
    write_run_report(tmp_path / "report.html", report)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<dd>support</dd>" in page and "train rows" in page


def test_overlapping_spans_add_up():
    pieces = highlight("not good at all", [(0, 8, 2.0), (4, 8, -3.0), (12, 15, 1.0)])
    assert pieces == [("not ", 4), ("good", -2), (" at ", 0), ("all", 2)]


def test_a_long_text_is_cut_around_its_evidence():
    pieces = highlight("x" * 5000 + "awful" + "y" * 5000, [(5000, 5005, 1.0)])
    assert ("awful", 4) in pieces
    assert sum(len(piece.text) for piece in pieces) == EXCERPT + 4


def test_labels_without_glyphs_become_numbers():
    font = ImageFont.load_default(13)
    assert drawable_names(["a b", "好评", "a\nb"], [0, 5, 6], font) == ["a b", "#5", r"a\nb"]


def test_the_image_has_true_labels_in_rows():
    image = confusion_image(evaluate([0, 1], [1, 1], ["a", "b"], resamples=0)).astype(int)
    rows, columns = np.nonzero(image[..., 2] - image[..., 0] > 100)
    assert np.ptp(rows) == pytest.approx(2 * np.ptp(columns), rel=0.05)
    assert columns.min() > image.shape[1] / 2
