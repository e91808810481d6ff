"""Fill the templates. Autoescape keeps users' text from becoming markup."""

import statistics
from collections.abc import Mapping, Sequence
from functools import cache
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from textclf_torch.evaluation import METRICS, Comparison, wording
from textclf_torch.phrasing import count_of, display_width, printable, shorten
from textclf_torch.report import charts
from textclf_torch.report.heatmap import READABLE_LABELS, heatmap
from textclf_torch.report.highlight import highlight
from textclf_torch.report.records import RunReport

_OVERVIEW_LABELS = 100


class ClassSize(NamedTuple):
    name: str
    train: int
    test: int


def write_run_report(path: str | PathLike[str], report: RunReport) -> None:
    evaluation = report.evaluation
    n_labels = len(evaluation.covered) if evaluation else 0
    overview = READABLE_LABELS < n_labels <= _OVERVIEW_LABELS
    curves = {name: charts.learning_curve(points) for name, points in report.curves.items()}
    sizes, top_terms = _class_sizes(report), report.top_terms
    if len(top_terms) > READABLE_LABELS:
        largest = {size.name: top_terms[size.name] for size in sizes if size.name in top_terms}
        top_terms = {**largest, **top_terms}
    _write(
        path,
        "run.html",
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
        mistakes=[(one, highlight(one.text, one.spans)) for one in report.mistakes],
    )


def write_comparison_report(path: str | PathLike[str], comparison: Comparison) -> None:
    metric = comparison.metric
    test_sets = []
    for systems in comparison.test_sets:
        pairs = [pair for pair in comparison.pairs if pair.test_set == systems[0].test_set]
        scores = [
            v for one in systems for v in (one.scores[metric], *one.intervals.get(metric, ()))
        ]
        gaps = [v for pair in pairs for v in (pair.difference, *(pair.interval or ()))]
        test_sets.append((systems, charts.axis(scores), pairs, charts.axis([-1e-3, 1e-3, *gaps])))
    _write(
        path,
        "comparison.html",
        title=f"Comparison of {len(comparison.systems)} systems",
        comparison=comparison,
        test_sets=test_sets,
        metrics=METRICS,
        notes=comparison.notes,
    )


def _class_sizes(report: RunReport) -> list[ClassSize]:
    """Return each label's training and test rows, the largest first."""
    train = {str(name): int(count) for name, count in report.train_counts.items()}
    classes = report.evaluation.per_class if report.evaluation else []
    test = {one.name: one.support for one in classes}
    sizes = [ClassSize(name, train.get(name, 0), test.get(name, 0)) for name in train | test]
    return sorted(sizes, key=lambda size: (-size.train, -size.test))


def _fold_rows(folds: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return a row for each fold, then the scores' mean and sample standard deviation."""
    rows = [{"fold": number, **fold} for number, fold in enumerate(folds, start=1)]
    if len(rows) < 2:
        return rows
    scores = {
        key: [float(row[key]) for row in rows]
        for key in rows[0]
        if all(_is_fractional(row.get(key)) for row in rows)
    }
    return rows + [
        {"fold": name, **{key: summarise(values) for key, values in scores.items()}}
        for name, summarise in (
            ("mean", statistics.fmean),
            ("standard deviation", statistics.stdev),
        )
    ]


def _is_fractional(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, Integral)


def _cell(value: Any) -> str:
    """Write any value of a fact or a table."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Integral):
        return f"{value:,}"
    if _is_fractional(value):
        return f"{value:.3f}" if value == 0 or 0.001 <= abs(value) < 1000 else f"{value:.4g}"
    if isinstance(value, Mapping):
        return ", ".join(f"{key}: {_cell(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(_cell, value)) or "(none)"
    return printable(str(value))


def _write(path: str | PathLike[str], template: str, **context: Any) -> None:
    page = _environment().get_template(template).render(context)
    Path(path).write_text(page, encoding="utf-8", errors="backslashreplace")


@cache
def _environment() -> Any:
    """Return the templates, which a sweep's jobs then compile only once."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        cell=_cell,
        score=lambda value: "–" if value is None else f"{value:.3f}",
        score_title=wording.score_title,
        interval=wording.interval_text,
        p=wording.p_number,
        shorten=shorten,
        columns=display_width,
        count_of=count_of,
    )
    environment.globals.update(UNIT=charts.UNIT, Line=charts.Line, axis=charts.axis)
    return environment
