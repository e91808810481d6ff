"""Short summaries for the terminal."""

from textclf_torch._core.formatting import count_of, display_width, listing, printable, shorten
from textclf_torch.evaluation.formatting import interval_text, score_title
from textclf_torch.evaluation.results import Changes, Comparison, Evaluation
from textclf_torch.evaluation.scores import METRICS

_ALL_LABELS_UP_TO = 25
_LARGEST_LABELS = 10


def table_lines(rows: list[list[str]]) -> list[str]:
    """Return a table's lines: the first column left-aligned, and the others right-aligned."""
    rows = [[shorten(row[0]), *row[1:]] for row in rows]
    widths = [max(map(display_width, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        gaps = [" " * (width - display_width(x)) for x, width in zip(row, widths, strict=True)]
        cells = [gap + cell for gap, cell in zip(gaps[1:], row[1:], strict=True)]
        lines.append("  ".join(["", row[0] + gaps[0], *cells]).rstrip())
    return lines


def evaluation_summary(evaluation: Evaluation) -> str:
    """Return the scores, their intervals and the notes as plain text.

    Parameters
    ----------
    evaluation
        The result of `evaluate`.

    Examples
    --------
    >>> from textclf_torch.evaluation import evaluate
    >>> evaluation_summary(evaluate([0, 1], [0, 0], ["ham", "spam"])).splitlines()[0]
    'Test set: 2 rows, 2 labels, positive class "spam"'
    """
    heading = f"Test set: {count_of(evaluation.rows, 'row')}, "
    heading += count_of(len(evaluation.per_class), "label")
    if evaluation.positive is not None:
        heading += f', positive class "{shorten(evaluation.positive)}"'
    baseline = shorten(evaluation.baseline.label)
    lines = [heading, "", *_score_table(evaluation), "", *_class_table(evaluation), ""]
    lines += _coverage_table(evaluation) + _probability_line(evaluation)
    lines.append(f'The baseline always answers "{baseline}". {evaluation.macro_statement}')
    return "\n".join(lines + evaluation.notes)


def comparison_summary(comparison: Comparison) -> str:
    """Return each system's scores and each pair's verdict as plain text.

    Parameters
    ----------
    comparison
        The result of `compare`.

    Examples
    --------
    >>> from textclf_torch.evaluation import System, compare
    >>> text = comparison_summary(compare([System(name, [0, 1], [0, 0]) for name in "ab"]))
    """
    lines, level = [], comparison.bootstrap.level
    for systems in comparison.test_sets:
        number = systems[0].test_set
        # With one label per row, micro F1 only repeats accuracy.
        distinct = systems[0].multilabel or comparison.metric == "micro_f1"
        shown = [metric for metric in METRICS if distinct or metric != "micro_f1"]
        table = [["", *map(score_title, shown)]]
        for one in systems:
            cells = (f"{one.scores[m]:.3f} {interval_text(one.intervals.get(m))}" for m in shown)
            table.append([one.name, *(cell.rstrip() for cell in cells)])
        title = f"Test set {number}" if len(comparison.test_sets) > 1 else "Test set"
        lines += [f"{title}: {count_of(systems[0].rows, 'row')}", "", *table_lines(table), ""]
        for pair in (pair for pair in comparison.pairs if pair.test_set == number):
            interval = f", {level} interval {interval_text(pair.interval)}" if pair.interval else ""
            difference = f"  {pair.a} minus {pair.b}: {pair.difference:+.4f}{interval}"
            lines += [printable(pair.verdict), printable(difference)]
        for changes in (one for one in comparison.changes if one.test_set == number):
            lines += _change_lines(changes)
        lines.append("")
    return "\n".join(lines + [printable(note) for note in comparison.notes]).rstrip()


def _change_lines(changes: Changes) -> list[str]:
    if not (changes.labels or changes.fixed or changes.broken):
        return []
    counts = f"fixed {count_of(len(changes.fixed), 'row')} and broke {len(changes.broken):,}"
    lines = ["", printable(f"Against {changes.baseline}, {changes.system} {counts}.")]
    for title, labels in ("Gained", changes.gained), ("Lost", changes.lost):
        if moves := [f"{shorten(one.label)} {one.after - one.before:+.3f}" for one in labels]:
            lines.append(f"  {title} in F1: {listing(moves, 3)}")
    return lines


def _score_table(evaluation: Evaluation) -> list[str]:
    keys = ["accuracy", "macro_f1", "macro_precision", "macro_recall"]
    if evaluation.beta != 1:
        keys.append("macro_fbeta")
    if evaluation.multilabel:
        keys[:1] = ["micro_f1", "micro_precision", "micro_recall"]
        keys += ["accuracy", *(key for key in evaluation.scores if "_at_" in key)]
    level = f"{evaluation.bootstrap.level} interval" if evaluation.intervals else ""
    baseline = evaluation.baseline._asdict()
    table = [["", "score", level, "baseline"]]
    for key in keys:
        exact = key == "accuracy" and evaluation.multilabel
        title = "exact match" if exact else score_title(key, evaluation.beta)
        score = f"{evaluation.scores[key]:.3f}", interval_text(evaluation.intervals.get(key))
        table.append([title, *score, f"{baseline[key]:.3f}" if key in baseline else ""])
    return table_lines(table)


def _class_table(evaluation: Evaluation) -> list[str]:
    shown = covered = evaluation.covered
    if len(covered) > _ALL_LABELS_UP_TO:
        shown = sorted(covered, key=lambda one: (-one.support, one.f1))[:_LARGEST_LABELS]
    table = [["label", "precision", "recall", "F1", "rows"]]
    for one in shown:
        scores = (f"{value:.3f}" for value in (one.precision, one.recall, one.f1))
        table.append([one.name, *scores, f"{one.support:,}"])
    cut = f"  The largest {len(shown)} of {len(covered):,} labels. Ties go to the lowest F1."
    return table_lines(table) + ([cut] if len(shown) < len(covered) else [])


def _coverage_table(evaluation: Evaluation) -> list[str]:
    # A whole set of labels is seldom right, so the table would say little for multilabel data.
    if evaluation.multilabel or not evaluation.abstentions:
        return []
    table = [["min_confidence", "coverage", "accuracy", f"{evaluation.bootstrap.level} interval"]]
    for one in evaluation.abstentions:
        scores = f"{one.coverage:.3f}", f"{one.accuracy:.3f}"
        table.append([f"{one.min_confidence:.4g}", *scores, interval_text(one.interval)])
    return ["If predict abstains when unsure:", "", *table_lines(table), ""]


def _probability_line(evaluation: Evaluation) -> list[str]:
    titles = "PR area", "ROC area", "log loss", "calibration error"
    if (areas := evaluation.probabilities) is None:
        return []
    values = areas.pr_auc, areas.roc_auc, areas.log_loss, areas.calibration_error
    return [", ".join(f"{t} {v:.3f}" for t, v in zip(titles, values, strict=True) if v is not None)]
