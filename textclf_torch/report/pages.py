"""Write the HTML reports from templates. Autoescape keeps users' text from becoming markup."""

import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any

from textclf_torch._core.formatting import count_of, display_width, printable, shorten
from textclf_torch.evaluation import Comparison, formatting
from textclf_torch.evaluation.scores import METRICS
from textclf_torch.report import charts
from textclf_torch.report.heatmap import READABLE_LABELS, heatmap
from textclf_torch.report.highlight import highlight
from textclf_torch.report.paper import PaperTable
from textclf_torch.report.records import RunReport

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
    _write(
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
        mistakes=[(one, highlight(one.text, one.spans)) for one in report.mistakes],
    )


def write_comparison_report(path: str | PathLike[str], comparison: Comparison) -> None:
    """Write the report of a result of `compare`."""
    metric, test_sets = comparison.metric, []
    for systems in comparison.test_sets:
        pairs = [pair for pair in comparison.pairs if pair.test_set == systems[0].test_set]
        scores = [v for s in systems for v in (s.scores[metric], *s.intervals.get(metric, ()))]
        gaps = [v for pair in pairs for v in (pair.difference, *(pair.interval or ()))]
        test_sets.append((systems, charts.axis(scores), pairs, charts.axis([-1e-3, 1e-3, *gaps])))
    title, notes = f"Comparison of {len(comparison.systems)} systems", comparison.notes
    _write(path, "comparison", title=title, comparison=comparison, test_sets=test_sets, notes=notes)


def write_audit_report(path: str | PathLike[str], audit: Mapping[str, Any]) -> None:
    """Write an audit's report, from the content of its audit.json."""
    line = None
    if curve := audit["learning_curve"]:
        points = [(one["rows"], one["value"]) for one in curve["points"]]
        ends = (one[end] for one in curve["points"] for end in ("low", "high"))
        line = charts.Line(charts.axis([0, points[-1][0]], 1), charts.axis(ends), points)
    _write(path, "audit", title="Data audit", audit=audit, line=line, notes=audit["notes"])


def write_sweep_report(
    path: Path,
    table: PaperTable,
    plots: Mapping[str, charts.ScorePlot],
    score: str,
    notes: Sequence[str],
) -> None:
    """Write a sweep's table, and a plot of the ranking score against each swept setting."""
    title = f"Sweep of {count_of(len(table.rows), 'setting')}"
    _write(path, "sweep", title=title, table=table, plots=plots, score=score, notes=notes)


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
    keys = [key for key in rows[0] if all(_is_fractional(row.get(key)) for row in rows)]
    scores = {key: [float(row[key]) for row in rows] for key in keys}
    for name, summarise in ("mean", statistics.fmean), ("standard deviation", statistics.stdev):
        rows.append({"fold": name, **{key: summarise(scores[key]) for key in keys}})
    return rows


def _is_fractional(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, Integral)


def _cell(value: Any) -> str:
    """Format any value for a table cell or the list of facts."""
    if value is None or (isinstance(value, str) and value.isprintable()):
        return value or ""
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
    page = _environment().get_template(f"{template}.html").render(context)
    Path(path).write_text(page, encoding="utf-8", errors="backslashreplace")


@cache
def _environment() -> Any:
    """Return the Jinja environment. Compiling takes longer than rendering, so it is cached."""
    import jinja2

    class Cache(jinja2.FileSystemBytecodeCache):
        def dump_bytecode(self, bucket: Any) -> None:
            with suppress(OSError):  # As with Python's own cache, the folder may be read-only.
                Path(self.directory).mkdir(exist_ok=True)
                super().dump_bytecode(bucket)

    folder = Path(__file__).parent
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder / "templates"),
        bytecode_cache=Cache(str(folder / "__pycache__"), f"%s.jinja-{jinja2.__version__}"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        cell=_cell,
        score=lambda value: "–" if value is None else f"{value:.3f}",
        score_title=formatting.score_title,
        interval=formatting.interval_text,
        p=formatting.p_number,
        shorten=shorten,
        file_name=lambda file: printable("/".join(Path(file).parts[-2:])),
        columns=display_width,
        count_of=count_of,
    )
    environment.globals.update(
        UNIT=charts.UNIT, Line=charts.Line, axis=charts.axis, metrics=METRICS
    )
    return environment
