"""Short summaries for the terminal."""

from textclf_torch._core.formatting import count_of, display_width, listing, printable, shorten
from textclf_torch.evaluation.comparing.data_sets import DataSetTable
from textclf_torch.evaluation.formatting import interval_text, p_number, score_title
from textclf_torch.evaluation.results import Changes, Comparison, Evaluation
from textclf_torch.evaluation.scores import METRICS

_ALL_LABELS_UP_TO = 25
_WEAKEST_LABELS = 10


def table_lines(rows: list[list[str]], first_width: int = 40) -> list[str]:
    """Return a table's lines: the first column left-aligned, and the others right-aligned."""
    rows = [[shorten(row[0], first_width), *row[1:]] for row in rows]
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
    lines += _slice_lines(evaluation) + _coverage_table(evaluation) + _probability_line(evaluation)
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
        if comparison.label is not None:
            shown.insert(0, comparison.metric)
            table[0].insert(1, comparison.title)
        for one in systems:
            cells = (f"{one.scores[m]:.3f} {interval_text(one.intervals.get(m))}" for m in shown)
            table.append([one.name, *(cell.rstrip() for cell in cells)])
        title = f"Test set {number}" if comparison.data_sets else "Test set"
        if (
            comparison.data_sets
            and (name := comparison.data_sets.data_sets[number - 1]) != title.lower()
        ):
            title += f" ({shorten(name)})"
        lines += [f"{title}: {count_of(systems[0].rows, 'row')}", "", *table_lines(table), ""]
        for pair in (pair for pair in comparison.pairs if pair.test_set == number):
            interval = f", {level} interval {interval_text(pair.interval)}" if pair.interval else ""
            difference = f"  {pair.a} minus {pair.b}: {pair.difference:+.4f}{interval}"
            lines += [printable(pair.verdict), printable(difference)]
        for changes in (one for one in comparison.changes if one.test_set == number):
            lines += _change_lines(changes)
        lines.append("")
    if comparison.data_sets:
        lines += [*data_set_lines(comparison.data_sets), ""]
    lines += [*map(printable, comparison.notes), *[""] * bool(comparison.notes)]
    return "\n".join(lines + _gate_lines(comparison)).rstrip()


def data_set_lines(table: DataSetTable) -> list[str]:
    cells = table_lines([list(map(shorten, table.header)), *table.rows], 60)
    return ["Systems by data sets:", "", *cells, "", table.caption, printable(table.verdict)]


def _gate_lines(comparison: Comparison) -> list[str]:
    if (gate := comparison.gate) is None:
        return []
    lines = [f"The gate {'failed' if gate.failed else 'passed'}. {comparison.gate_statement}"]
    for pair in dict.fromkeys((one.system, one.baseline) for one in gate.regressions):
        found = [one for one in gate.regressions if (one.system, one.baseline) == pair]
        table = [["worse on", "score", "rows", "before", "after", "corrected p"]]
        for one in found[:_ALL_LABELS_UP_TO]:
            scores = f"{one.before:.3f}", f"{one.after:.3f}", p_number(one.p_value)
            table.append([one.place, one.score_name, f"{one.rows:,}", *scores])
        lines += ["", printable("{} against {}:".format(*pair)), *table_lines(table, 87)]
        if more := len(found[_ALL_LABELS_UP_TO:]):
            lines.append(f"  The report lists {more:,} more.")
    return lines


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
        shown = sorted(covered, key=lambda one: (one.f1, -one.support))[:_WEAKEST_LABELS]
    table = [["label", "precision", "recall", "F1", "rows"]]
    for one in shown:
        scores = (f"{value:.3f}" for value in (one.precision, one.recall, one.f1))
        table.append([one.name, *scores, f"{one.support:,}"])
    cut = f"  The {len(shown)} of {len(covered):,} labels with the lowest F1."
    return table_lines(table) + ([cut] if len(shown) < len(covered) else [])


def _slice_lines(evaluation: Evaluation) -> list[str]:
    if not evaluation.slices:
        return []
    level = evaluation.bootstrap.level
    table = [["slice", "rows", "score", f"{level} interval", "other rows", "corrected p"]]
    for one in evaluation.weak_slices:
        score = f"{score_title(one.metric)} {getattr(one, one.metric):.3f}"
        scores = score, interval_text(one.intervals.get(one.metric))
        test = f"{one.others:.3f}", p_number(one.p_value)
        table.append([one.title, f"{one.rows:,}", *scores, *test])
    return [evaluation.slice_statement, "", *([*table_lines(table, 81), ""] if table[1:] else [])]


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
