"""Write the report of a run."""

import statistics
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

from textclf_torch.report import charts
from textclf_torch.report.heatmap import READABLE_LABELS, heatmap
from textclf_torch.report.highlight import highlight
from textclf_torch.report.records import RunReport
from textclf_torch.report.rendering import is_fractional, write_page

_OVERVIEW_LABELS = 100


def write_run_report(path: str | PathLike[str], report: RunReport) -> None:
    """Write a run's report: one HTML file that opens offline.

    Parameters
    ----------
    path, report
        The file to write, and its content.

    Examples
    --------
    >>> import os
    >>> write_run_report(os.devnull, RunReport(title="Spam filter"))
    """
    evaluation = report.evaluation
    n_labels = len(evaluation.covered) if evaluation else 0
    overview = READABLE_LABELS < n_labels <= _OVERVIEW_LABELS
    curves = {name: charts.learning_curve(points) for name, points in report.curves.items()}
    sizes, top_terms = _class_sizes(report), report.top_terms
    if len(top_terms) > READABLE_LABELS:
        largest = {one["name"]: top_terms[one["name"]] for one in sizes if one["name"] in top_terms}
        top_terms = {**largest, **top_terms}
    write_page(
        path,
        "run",
        title=report.title,
        report=report,
        evaluation=evaluation,
        notes=list(dict.fromkeys([*report.notes, *(evaluation.notes if evaluation else ())])),
        heatmap=evaluation and heatmap(evaluation),
        overview=evaluation and overview and heatmap(evaluation, n_labels),
        sizes=sizes,
        top_terms=top_terms,
        curves={name: line for name, line in curves.items() if line},
        folds=_fold_rows(report.folds),
        mistakes=[
            (one, highlight(one.text, one.spans if one.words_decided else ()))
            for one in report.mistakes
        ],
    )


def _class_sizes(report: RunReport) -> list[dict[str, Any]]:
    """Return each label's training and test rows, the largest first."""
    train = {str(name): int(count) for name, count in report.train_counts.items()}
    classes = report.evaluation.per_class if report.evaluation else []
    test = {one.name: one.support for one in classes}
    names = sorted(train | test, key=lambda name: (-train.get(name, 0), -test.get(name, 0)))
    return [{"name": one, "train": train.get(one, 0), "test": test.get(one, 0)} for one in names]


def _fold_rows(folds: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return a row for each fold, then the scores' mean and sample standard deviation."""
    rows = [{"fold": number, **fold} for number, fold in enumerate(folds, start=1)]
    if len(rows) < 2:
        return rows
    keys = [key for key in rows[0] if all(is_fractional(row.get(key)) for row in rows)]
    scores = {key: [float(row[key]) for row in rows] for key in keys}
    for name, summarise in ("mean", statistics.fmean), ("standard deviation", statistics.stdev):
        rows.append({"fold": name, **{key: summarise(scores[key]) for key in keys}})
    return rows
