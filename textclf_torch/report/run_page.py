"""Write the HTML report of a run of train or evaluate, or of a user's own `RunReport`.

The page's facts and tables of scores are `Section`s, which the terminal and the model card show
too. Its charts and lists of examples exist only in HTML. templates/run.html lays out both kinds.
"""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, NamedTuple

from textclf_torch.evaluation import Evaluation
from textclf_torch.evaluation.intervals import Interval
from textclf_torch.evaluation.results import Confusion
from textclf_torch.evaluation.sections import Fact, Facts, Medium, Section
from textclf_torch.evaluation.summary import evaluation_sections
from textclf_torch.model.run_facts import target_scores
from textclf_torch.model.run_result import (
    ClassShare,
    Example,
    Mistake,
    Round,
    RunResult,
    TargetScore,
    Thresholds,
)
from textclf_torch.model.wording import share_section
from textclf_torch.report import charts
from textclf_torch.report.rendering import cell_text, is_fractional, write_page

# Up to this many labels, the whole confusion matrix is offered in small type below its excerpt.
_MAX_WHOLE_MATRIX = 100
_N_CONFUSIONS = 10


@dataclass(frozen=True)
class RunReport:
    """The content of `write_run_report`'s page. A section with no content is left out.

    Parameters
    ----------
    title
        The page's heading.
    facts
        Named values to show under the heading, such as `{"Owner": "support"}`.
    evaluation
        The result of `evaluate`.
    train_counts
        Each label's number of training rows.
    curves
        The (step, value) points of each learning curve, by the curve's name.
    folds
        For each cross-validation fold, its scores by name.
    top_terms
        Each label's strongest (term, weight) pairs.
    mistakes
        Wrong predictions to show as examples.
    notes
        Warnings to show near the top of the page.
    search
        For each candidate model that a search tried, its settings and scores by name.
    shares
        For a model with no test score: the fraction of unlabelled texts that got each label.
    targets
        The test scores that the user set a goal for, as with `target_recall`. They are shown first.
    thresholds
        The precision and recall that other probability thresholds would give.

    Examples
    --------
    >>> report = RunReport(title="Spam filter", train_counts={"ham": 90, "spam": 10})
    """

    title: str = "Text classifier"
    facts: Mapping[str, Any] = field(default_factory=dict)
    evaluation: Evaluation | None = None
    train_counts: Mapping[str, int] = field(default_factory=dict)
    curves: Mapping[str, Sequence[tuple[float, float]]] = field(default_factory=dict)
    folds: Sequence[Mapping[str, Any]] = ()
    top_terms: Mapping[str, Sequence[tuple[str, float]]] = field(default_factory=dict)
    mistakes: Sequence[Mistake] = ()
    notes: Sequence[str] = ()
    search: Sequence[Mapping[str, Any]] = ()
    shares: Sequence[ClassShare] = ()
    targets: Sequence[TargetScore] = ()
    thresholds: Thresholds | None = None


def write_run_report(path: str | PathLike[str], report: RunReport) -> None:
    """Write a report on a classifier, as one HTML file that opens offline.

    Parameters
    ----------
    path
        The file to write.
    report
        The page's content.

    Examples
    --------
    >>> import os
    >>> write_run_report(os.devnull, RunReport(title="Spam filter"))
    """
    facts = [Fact(name, cell_text(value)) for name, value in report.facts.items()]
    sections = {
        "answer": Section("Result", [Facts(facts)]),
        "shares": share_section(report.shares, Medium.REPORT),
    }
    if report.evaluation:
        sections |= evaluation_sections(report.evaluation, Medium.REPORT)
    _write(path, report, sections)


def write_result_report(
    path: str | PathLike[str], result: RunResult, sections: Mapping[str, Section]
) -> None:
    """Write a run's report.html. `sections` come from `model.wording.describe`."""
    trained = result.config is not None and result.config.command == "train"
    report = RunReport(
        title=f"{'Training' if trained else 'Evaluation'} on {result.data_name}",
        evaluation=result.test,
        train_counts=result.train_counts,
        curves=result.model.result.curves,
        folds=result.cv.folds if result.cv else (),
        top_terms=result.top_terms if any(result.top_terms.values()) else {},
        mistakes=result.mistakes,
        notes=result.warnings,
        search=result.search.tried if result.search else (),
        shares=result.shares,
        targets=target_scores(result),
        thresholds=result.thresholds,
    )
    _write(path, report, sections, result.rounds, result.confused_rows)


def _write(
    path: str | PathLike[str],
    report: RunReport,
    sections: Mapping[str, Section],
    rounds: Sequence[Round] = (),
    confused_rows: Mapping[tuple[str, str], Sequence[Example]] | None = None,
) -> None:
    evaluation, notes = report.evaluation, list(report.notes)
    heatmap = whole_heatmap = None
    if evaluation:
        notes += evaluation.notes
        heatmap = charts.heatmap(evaluation)
        if heatmap.is_excerpt and len(evaluation.covered) <= _MAX_WHOLE_MATRIX:
            whole_heatmap = charts.heatmap(evaluation, _MAX_WHOLE_MATRIX)
    sizes = _class_sizes(report)
    top_terms = report.top_terms
    if len(top_terms) > charts.READABLE_LABELS:
        by_size = {size.name: top_terms[size.name] for size in sizes if size.name in top_terms}
        top_terms = {**by_size, **top_terms}
    curves = {name: charts.learning_curve(points) for name, points in report.curves.items()}
    write_page(
        path,
        "run",
        title=report.title,
        report=report,
        sections=sections,
        evaluation=evaluation,
        notes=list(dict.fromkeys(notes)),
        confusions=_confusions(evaluation, confused_rows or {}) if evaluation else [],
        heatmap=heatmap,
        whole_heatmap=whole_heatmap,
        sizes=sizes,
        rounds=rounds,
        round_charts=_round_charts(rounds),
        top_terms=top_terms,
        curves={name: line for name, line in curves.items() if line},
        folds=_fold_rows(report.folds),
        mistakes=[
            (
                mistake,
                charts.highlight(mistake.text, mistake.spans if mistake.words_decided else ()),
            )
            for mistake in report.mistakes
        ],
    )


def _confusions(
    evaluation: Evaluation, examples: Mapping[tuple[str, str], Sequence[Example]]
) -> list[tuple[Confusion, int, Sequence[Example]]]:
    """Return the commonest confusions, each with its true label's number of rows and examples."""
    if len(evaluation.per_class) <= 2:  # Two classes can only be confused with each other.
        return []
    support = {label.name: label.support for label in evaluation.per_class}
    return [
        (pair, support[pair.label], examples.get((pair.label, pair.predicted), ()))
        for pair in evaluation.most_confused(_N_CONFUSIONS)
    ]


def _round_charts(rounds: Sequence[Round]) -> dict[str, tuple[charts.Line, list[Interval]]]:
    """Chart each round's score and interval, against its number and against its training rows."""
    scored = [(entry, entry.score) for entry in rounds if entry.score is not None]
    if not scored:
        return {}
    intervals = [entry.interval or Interval(score, score) for entry, score in scored]
    y = charts.axis((bound for interval in intervals for bound in interval), 0.01)
    lines = {}
    for title, name in ("round", "round"), ("labelled training rows", "train_rows"):
        points = [(getattr(entry, name), score) for entry, score in scored]
        x = charts.axis([0, 1, *(place for place, _ in points)], 1)
        lines[title] = charts.Line(x, y, points), intervals
    return lines


class _ClassSize(NamedTuple):
    name: str
    train: int
    test: int


def _class_sizes(report: RunReport) -> list[_ClassSize]:
    """Return each label's numbers of training and test rows, the largest label first."""
    train = {str(name): int(count) for name, count in report.train_counts.items()}
    labels = report.evaluation.per_class if report.evaluation else []
    test = {label.name: label.support for label in labels}
    sizes = [_ClassSize(name, train.get(name, 0), test.get(name, 0)) for name in train | test]
    return sorted(sizes, key=lambda size: (-size.train, -size.test))


def _fold_rows(folds: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return a table's rows: one for each fold, and then the mean and sample standard deviation."""
    rows = [{"fold": number, **fold} for number, fold in enumerate(folds, start=1)]
    if len(rows) < 2:
        return rows
    keys = [key for key in rows[0] if all(is_fractional(row.get(key)) for row in rows)]
    scores = {key: [float(row[key]) for row in rows] for key in keys}
    for name, summarise in ("mean", statistics.fmean), ("standard deviation", statistics.stdev):
        rows.append({"fold": name, **{key: summarise(scores[key]) for key in keys}})
    return rows
