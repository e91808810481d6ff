"""Present an `Evaluation` as sections (see sections.py), and a `Comparison` as terminal text.

The terminal's summary, the HTML report and the model card all take their tables of test scores from
here. The sections about the rest of a run are in model/wording.py.
"""

from collections.abc import Sequence

from textclf_torch._core.formatting import count_of, listing, printable, shorten
from textclf_torch.evaluation.comparing.results import (
    Changes,
    Comparison,
    DataSetTable,
    Regression,
    SystemScores,
)
from textclf_torch.evaluation.formatting import (
    interval_text,
    p_number,
    p_text,
    points_text,
    score_title,
)
from textclf_torch.evaluation.results import ClassScores, Evaluation, SliceScores
from textclf_torch.evaluation.scores import METRICS
from textclf_torch.evaluation.sections import (
    Bars,
    Column,
    Definitions,
    Fact,
    Facts,
    Medium,
    Paragraph,
    Part,
    Score,
    Section,
    Sentences,
    TextTable,
    Tile,
    Tiles,
    as_text,
    table_lines,
)

# The terminal shows a table of up to this many rows in full, and cuts a longer one.
MAX_TERMINAL_ROWS = 25
# How many of the weakest labels or slices are listed where there is no room for all.
_N_WEAKEST = 10
# The table of scores starts with these, and then has any other score in the order of `scores`.
_FIRST_SCORES = "accuracy", "macro_f1", "macro_precision", "macro_recall"
# These scores do not lie between 0 and 1, so they get no bar.
_NOT_SHARES = "vote_log_loss", "mean_absolute_error"
_MEANINGS = {
    "precision_at_1": "Precision at k is the share of a row's k likeliest labels that are true.",
    "mean_absolute_error": "The mean absolute error counts the steps between an answer and the "
    "true label, so lower is better.",
    "quadratic_kappa": "Quadratic kappa is 1 for perfect answers and 0 for guessing, and a far "
    "miss costs more than a near one.",
    "vote_log_loss": "The vote log loss is the gap between the probabilities and the shares of the "
    "votes, so lower is better.",
}
_PROBABILITY_MEANINGS = {
    "PR area": "the mean precision over all thresholds, where 1 is perfect",
    "ROC area": "how often a label's own rows get a higher probability than other rows, where 0.5 "
    "is guessing",
    "log loss": "lower is better, and a confident mistake costs most",
    "calibration error": "the mean gap between a probability and how often it comes true",
}
_FIRST_MULTILABEL_SCORES = "micro_f1", "micro_precision", "micro_recall", *_FIRST_SCORES[1:]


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
    return as_text(evaluation_sections(evaluation, Medium.TERMINAL).values())


def evaluation_sections(evaluation: Evaluation, medium: Medium) -> dict[str, Section]:
    """Word the test scores for the terminal or the report, as sections in the terminal's order.

    The keys let the report's template place each section among its charts.
    """
    labels = _label_table_for(evaluation, medium)
    return {
        "test_set": Section("Test set", [_test_set(evaluation, medium)]),
        "out_of_scope": Section("Out of scope", _out_of_scope(evaluation, medium)),
        "scores": Section(
            "Scores", [score_table(evaluation, medium), score_meanings(evaluation, medium)]
        ),
        "labels": Section("Each label", [labels, *_commonest_mistakes(evaluation, medium)]),
        "slices": Section("Slices", _slices(evaluation, medium)),
        "abstaining": Section("Abstaining when unsure", _abstaining(evaluation, medium)),
        "probabilities": Section("Probabilities", _probabilities(evaluation, medium)),
        "notes": Section("Notes", [Sentences(evaluation.notes)]),
    }


def main_metrics(multilabel: bool) -> list[str]:
    """Return the keys of the scores that best sum up a task, the most important first."""
    return ["micro_f1", "macro_f1", "accuracy"] if multilabel else ["accuracy", "macro_f1"]


def task_score_title(key: str, multilabel: bool, beta: float = 1.0) -> str:
    """Name a score for a reader. Multilabel accuracy is "exact match": every label is right."""
    return "exact match" if key == "accuracy" and multilabel else score_title(key, beta)


def overall_score(evaluation: Evaluation, key: str) -> Score:
    """Return one score of all the test rows, such as "accuracy", with the score's interval."""
    return Score(evaluation.scores[key], evaluation.intervals.get(key))


def score_of(scores: ClassScores | SliceScores, key: str) -> Score:
    """Return one score of a label or a slice, such as its "recall", with the score's interval."""
    return Score(getattr(scores, key), scores.intervals.get(key))


def _score_and_interval(title: str, scores: list[Score], evaluation: Evaluation) -> list[Column]:
    """Return a column of scores, and a column of their intervals."""
    intervals = [interval_text(score.interval) for score in scores]
    interval_title = f"{evaluation.bootstrap.level} interval" if any(intervals) else ""
    return [
        Column(title, [score.number for score in scores], "main"),
        Column(interval_title, intervals, "soft"),
    ]


def _test_set(evaluation: Evaluation, medium: Medium) -> Part:
    """Give the size of the test set. The report shows the main scores beside it, in large type."""
    labels = count_of(len(evaluation.per_class), "label")
    if medium is Medium.TERMINAL:
        text = f"Test set: {count_of(evaluation.rows, 'row')}, {labels}"
        if evaluation.positive is not None:
            text += f", positive class {medium.quote(evaluation.positive)}"
        return Paragraph(text)
    tiles = [
        _tile(task_score_title(key, evaluation.multilabel), overall_score(evaluation, key))
        for key in main_metrics(evaluation.multilabel)
    ]
    if not evaluation.multilabel:
        baseline = Score(evaluation.baseline.accuracy).number
        tiles.append(Tile("baseline", baseline, "accuracy", is_result=False))
    detail = f"{labels}, {'any number' if evaluation.multilabel else 'one'} per row"
    return Tiles([*tiles, Tile("test rows", f"{evaluation.rows:,}", detail, is_result=False)])


def _tile(title: str, score: Score, comment: str = "") -> Tile:
    return Tile(title, score.number, interval_text(score.interval), comment)


def out_of_scope_tiles(evaluation: Evaluation) -> list[Tile]:
    """Return the scores of a model that has a label for texts which fit no other label."""
    scores = evaluation.out_of_scope
    if scores is None:
        return []
    about_recall = "The share of out-of-scope rows that get the out-of-scope label."
    if scores.recall is None:
        about_recall = "No test row is out of scope."
    return [
        _tile(
            "in-scope accuracy",
            Score(scores.in_scope_accuracy, scores.intervals.get("in_scope_accuracy")),
            "The share of in-scope rows that get the right label. Calling an in-scope row out of "
            "scope counts as a mistake.",
        ),
        _tile(
            "out-of-scope recall",
            Score(scores.recall, scores.intervals.get("recall")),
            about_recall,
        ),
        _tile(
            "ROC area",
            Score(scores.roc_auc),
            "The chance that the model finds a random out-of-scope row more likely to be out of "
            "scope than a random in-scope row.",
        ),
    ]


def out_of_scope_rule(label: str, medium: Medium) -> str:
    """Return the sentence that explains when the model predicts its out-of-scope `label`."""
    return f"The model answers {medium.quote(label)} when no other label scores high enough."


def _out_of_scope(evaluation: Evaluation, medium: Medium) -> list[Part]:
    # In the terminal, a run's summary gives these scores among its facts.
    if evaluation.out_of_scope is None or medium is Medium.TERMINAL:
        return []
    rule = out_of_scope_rule(evaluation.out_of_scope.label, medium)
    return [Paragraph(rule), Tiles(out_of_scope_tiles(evaluation))]


def score_table(evaluation: Evaluation, medium: Medium) -> TextTable:
    """Tabulate the overall test scores, beside those of always giving the most frequent label."""
    keys = main_metrics(evaluation.multilabel) if medium is Medium.CARD else _score_keys(evaluation)
    titles = [task_score_title(key, evaluation.multilabel, evaluation.beta) for key in keys]
    scores = [overall_score(evaluation, key) for key in keys]
    baseline = evaluation.baseline._asdict()
    baseline_cells = [Score(baseline[key]).number if key in baseline else "" for key in keys]
    columns: list[Column | Bars] = [
        Column("", titles, "name"),
        *_score_and_interval("score", scores, evaluation),
        Bars(
            [Score(None) if key in _NOT_SHARES else overall_score(evaluation, key) for key in keys],
            "plot",
        ),
        Column("baseline", baseline_cells, "soft"),
    ]
    return TextTable(columns).with_caption(*_about_the_scores(evaluation, medium))


def _score_keys(evaluation: Evaluation) -> list[str]:
    """Return the keys of the overall scores to show.

    Single-label data gets no micro averages, which repeat accuracy. F-beta is left out if beta = 1.
    """
    first = _FIRST_MULTILABEL_SCORES if evaluation.multilabel else _FIRST_SCORES
    keys = list(dict.fromkeys([*first, *evaluation.scores]))
    if not evaluation.multilabel:
        keys = [key for key in keys if not key.startswith("micro")]
    if evaluation.beta == 1:
        keys = [key for key in keys if not key.endswith("fbeta")]
    return keys


def score_meanings(evaluation: Evaluation, medium: Medium) -> Definitions:
    """Explain the scores of `score_table` for a reader who has not met them."""
    f_scores = "F1 combines the two"
    if evaluation.beta != 1 and medium is not Medium.CARD:
        f_beta = score_title("fbeta", evaluation.beta)
        f_scores += f", and {f_beta} counts recall {evaluation.beta:g} times as much as precision"
    sentences = [
        "A label's precision is the share of its predictions that are right, and its recall is the "
        f"share of its rows that the model finds. {f_scores}.",
        "A macro score is the mean over the labels, so a rare label counts as much as a common "
        "one.",
    ]
    if evaluation.multilabel:
        sentences.append(
            "A micro score pools the predictions of all labels. Exact match is the share of rows "
            "whose labels are all right."
        )
    if medium is not Medium.CARD:
        sentences += (text for key, text in _MEANINGS.items() if key in evaluation.scores)
    return Definitions(sentences)


def _about_the_scores(evaluation: Evaluation, medium: Medium) -> list[str]:
    most_frequent = "set of test labels" if evaluation.multilabel else "test label"
    if medium is Medium.CARD:
        # The baseline's label may occur only in the test rows, so a card does not name it.
        return [f"The baseline always answers the most frequent {most_frequent}."]
    answer = medium.quote(evaluation.baseline.label)
    sentences = [
        f"The baseline always answers {answer}, the most frequent {most_frequent}.",
        evaluation.macro_statement,
    ]
    if medium is Medium.TERMINAL:
        return sentences
    if evaluation.intervals:
        level, resamples = evaluation.bootstrap.level, evaluation.bootstrap.resamples
        sentences.append(
            f"The {level} intervals come from the bootstrap, which scores {resamples:,} random "
            "redraws of the test rows."
        )
    if evaluation.positive is not None:
        positive = medium.quote(evaluation.positive)
        sentences.append(f"The positive class, which the model looks for, is {positive}.")
    return sentences


def weakest_first(labels: Sequence[ClassScores]) -> list[ClassScores]:
    """Sort labels by F1, the lowest first. Of labels that tie, the one with more rows is first."""
    return sorted(labels, key=lambda label: (label.f1, -label.support))


def label_table(labels: Sequence[ClassScores], medium: Medium) -> TextTable:
    """Tabulate each label's number of test rows, precision, recall and F1."""
    columns: list[Column | Bars] = [
        Column("label", [medium.cell(label.name) for label in labels], "name"),
        Column("rows", [f"{label.support:,}" for label in labels]),
    ]
    for key in "precision", "recall", "f1":
        scores = [score_of(label, key) for label in labels]
        columns += [Column(score_title(key), scores), Bars(scores, "mini")]
    return TextTable(columns)


def _label_table_for(evaluation: Evaluation, medium: Medium) -> TextTable:
    """Tabulate all labels in the report. The terminal shows only the weakest of many labels."""
    labels = evaluation.covered
    if medium is Medium.TERMINAL:
        if len(labels) <= MAX_TERMINAL_ROWS:
            return label_table(labels, medium)
        caption = f"These are the {_N_WEAKEST} labels with the lowest F1, out of {len(labels):,}."
        return label_table(weakest_first(labels)[:_N_WEAKEST], medium).with_caption(caption)

    labels = weakest_first(labels)
    columns = list(label_table(labels, medium).columns)
    if evaluation.beta != 1:
        title = score_title("fbeta", evaluation.beta)
        columns.append(Column(title, [Score(label.fbeta) for label in labels]))
    if evaluation.probabilities:
        columns.append(Column("PR area", [Score(label.pr_auc) for label in labels]))
    caption = (
        "The labels with the lowest F1 come first. A wide screen draws each score and its "
        f"{evaluation.bootstrap.level} interval as a bar, on a scale from 0 to 1."
    )
    if evaluation.probabilities:
        caption += f" The PR area is {_PROBABILITY_MEANINGS['PR area']}."
    return TextTable(columns, caption)


def _commonest_mistakes(evaluation: Evaluation, medium: Medium) -> list[Part]:
    """Name the most confused labels in the terminal. The report has a section on them."""
    if medium is not Medium.TERMINAL or len(evaluation.per_class) <= 2:
        return []
    pairs = [pair for pair in evaluation.most_confused(3) if pair.rows > 1]
    if not pairs:
        return []
    mistakes = (
        f"{medium.quote(pair.label)} for {medium.quote(pair.predicted)} ({pair.rows:,} rows)"
        for pair in pairs
    )
    return [Paragraph(f"The model most often mistakes {'; '.join(mistakes)}.")]


def _slices(evaluation: Evaluation, medium: Medium) -> list[Part]:
    """Name the slices that score significantly worse. The report also tabulates every slice."""
    if not evaluation.slices:
        return []
    findings = [_weak_slice_sentence(weak) for weak in evaluation.weak_slices]
    if medium is Medium.TERMINAL:
        return [Paragraph(evaluation.slice_statement), Sentences(findings)]

    if n_more := len(findings[_N_WEAKEST:]):
        findings[_N_WEAKEST:] = [f"The tables below mark {n_more:,} more."]
    sentences = [
        "A slice is the set of test rows that share one value of a column.",
        evaluation.slice_statement,
        "A wide screen draws the intervals as bars, with a vertical line at the score of all rows.",
    ]
    if evaluation.positive is not None:
        sentences.append(f"Precision and recall are those of {medium.quote(evaluation.positive)}.")
    tables = [
        _slice_table(column, slices, evaluation)
        for column, slices in slices_by_column(evaluation).items()
    ]
    return [Paragraph(" ".join(sentences)), Sentences(findings), *tables]


def slices_by_column(evaluation: Evaluation) -> dict[str, list[SliceScores]]:
    by_column: dict[str, list[SliceScores]] = {}
    for scores in evaluation.slices:
        by_column.setdefault(scores.column, []).append(scores)
    return by_column


def _weak_slice_sentence(weak: SliceScores) -> str:
    return (
        f"The slice {weak.title} is worse: {score_title(weak.metric)} "
        f"{score_of(weak, weak.metric)} on {count_of(weak.rows, 'row')}, against "
        f"{Score(weak.others)} on the other rows (corrected {p_text(weak.p_value)})."
    )


def _slice_table(column: str, slices: list[SliceScores], evaluation: Evaluation) -> TextTable:
    """Tabulate the slices of one column, starting with those that are significantly worse."""
    slices = sorted(slices, key=lambda scores: not scores.worse)
    metric = evaluation.slice_metric
    tested = [score_of(scores, metric) for scores in slices]
    of_all_slices = [score_of(scores, metric) for scores in evaluation.slices]
    columns: list[Column | Bars] = [
        Column("value", [shorten(scores.value, 80) for scores in slices], "name"),
        Column("rows", [f"{scores.rows:,}" for scores in slices]),
        *_score_and_interval(score_title(metric), tested, evaluation),
        Bars(tested, "plot", reference=evaluation.scores[metric], also_fit=of_all_slices),
    ]
    other_keys = ["macro_f1"]
    if evaluation.positive is not None:
        other_keys += ["precision", "recall"]
    for key in other_keys:
        columns.append(Column(score_title(key), [score_of(scores, key) for scores in slices]))
    columns.append(Column("corrected p", [p_number(scores.p_value) for scores in slices], "soft"))
    if any(scores.worse for scores in slices):
        verdicts = [
            f"worse in {score_title(scores.metric)}" if scores.worse else "" for scores in slices
        ]
        columns.insert(2, Column("against other rows", verdicts, "wrong"))
    return TextTable(columns, heading=column)


def _abstaining(evaluation: Evaluation, medium: Medium) -> list[Part]:
    """Tabulate how many rows `predict` would answer at each `min_confidence`, and how well."""
    levels = evaluation.abstentions
    # A whole set of labels is seldom right, so for multilabel data the table's accuracies say
    # little, and the terminal leaves the table out.
    if not levels or (evaluation.multilabel and medium is Medium.TERMINAL):
        return []
    coverage = [Score(level.coverage) for level in levels]
    accuracy = [Score(level.accuracy, level.interval) for level in levels]
    accuracy_title = task_score_title("accuracy", evaluation.multilabel)
    columns: list[Column | Bars] = [
        Column("min_confidence", [f"{level.min_confidence:.4g}" for level in levels], "name"),
        Column("coverage", coverage),
        Bars(coverage, "share"),
        *_score_and_interval(accuracy_title, accuracy, evaluation),
    ]
    if medium is Medium.REPORT:
        columns.insert(1, Column("rows", [f"{level.rows:,}" for level in levels]))
    explanation = (
        "A row's confidence is the probability of its answer. With min_confidence, predict answers "
        "only the rows whose confidence reaches that value, and leaves the others empty. "
        f"Coverage is the share of rows answered, and {accuracy_title} counts only those rows."
    )
    return [Paragraph(explanation), TextTable(columns)]


def _probabilities(evaluation: Evaluation, medium: Medium) -> list[Part]:
    """Give the scores of the predicted probabilities, as opposed to the predicted labels."""
    scores = evaluation.probabilities
    if scores is None:
        return []
    values = [scores.pr_auc, scores.roc_auc, scores.log_loss, scores.calibration_error]
    facts = [
        Fact(title[0].upper() + title[1:], f"{value:.3f} ({meaning})")
        for (title, meaning), value in zip(_PROBABILITY_MEANINGS.items(), values, strict=True)
        if value is not None
    ]
    pooled = scores.micro_pr_auc, scores.micro_roc_auc
    if medium is Medium.REPORT and evaluation.positive is None and None not in pooled:
        text = "PR area {:.3f} and ROC area {:.3f}. The areas above are means over the labels."
        facts.append(Fact("All labels pooled", text.format(*pooled)))
    return [Facts(facts)]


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
    lines = []
    for systems in comparison.test_sets:
        lines += [*_test_set_lines(comparison, systems), ""]
    if comparison.data_sets:
        lines += [*data_set_lines(comparison.data_sets), ""]
    if comparison.notes:
        lines += [*map(printable, comparison.notes), ""]
    return "\n".join(lines + _gate_lines(comparison)).rstrip()


def _test_set_lines(comparison: Comparison, systems: list[SystemScores]) -> list[str]:
    """Give the verdict on each pair of systems that share a test set, and then their scores."""
    number, title = systems[0].test_set, "Test set"
    if comparison.data_sets:
        title += f" {number}"
        name = comparison.data_sets.data_sets[number - 1]
        if name != title.lower():
            title += f" ({shorten(name)})"
    lines = [f"{title}: {count_of(systems[0].rows, 'row')}", ""]
    for pair in comparison.pairs:
        if pair.test_set == number:
            ahead, behind, gain, interval = pair.lead
            text = f"  {ahead} scores {points_text(gain)} points over {behind}"
            if interval:
                text += f" (interval {points_text(interval.low)} to {points_text(interval.high)})"
            lines.append(printable(pair.verdict))
            if pair.differing_rows:
                lines.append(printable(f"{text}."))
    lines += ["", comparison.lead_statement, "", *_system_table(comparison, systems)]
    for changes in comparison.changes:
        if changes.test_set == number:
            lines += _change_lines(changes)
    return lines


def _system_table(comparison: Comparison, systems: list[SystemScores]) -> list[str]:
    titles = {metric: score_title(metric) for metric in METRICS}
    # With one label per row, micro F1 only repeats accuracy.
    if not systems[0].multilabel and comparison.metric != "micro_f1":
        del titles["micro_f1"]
    if comparison.label is not None:
        titles = {comparison.metric: comparison.title} | titles
    rows = [["", *titles.values()]]
    for system in systems:
        scores = (Score(system.scores[key], system.intervals.get(key)) for key in titles)
        rows.append([system.name, *map(str, scores)])
    return table_lines(rows)


def _change_lines(changes: Changes) -> list[str]:
    """Say how many rows a system fixed and broke, and which labels' F1 changed most."""
    if not (changes.labels or changes.fixed or changes.broken):
        return []
    counts = f"fixed {count_of(len(changes.fixed), 'row')} and broke {len(changes.broken):,}"
    lines = ["", printable(f"Compared with {changes.baseline}, {changes.system} {counts}.")]
    for title, labels in ("Gained", changes.gained), ("Lost", changes.lost):
        moves = [
            f"{shorten(change.label)} {change.after - change.before:+.3f}" for change in labels
        ]
        if moves:
            lines.append(f"  {title} in F1: {listing(moves, 3)}")
    return lines


def data_set_lines(table: DataSetTable) -> list[str]:
    """Return terminal lines with each system's score on each data set, and the overall verdict."""
    cells = table_lines([list(map(shorten, table.header)), *table.rows], 60)
    return ["Systems by data sets:", "", *cells, "", table.caption, printable(table.verdict)]


def _gate_lines(comparison: Comparison) -> list[str]:
    """Give the result of the `fail_if_worse` check, and tabulate each significant regression."""
    gate = comparison.gate
    if gate is None:
        return []
    by_pair: dict[tuple[str, str], list[Regression]] = {}
    for regression in gate.regressions:
        by_pair.setdefault((regression.system, regression.baseline), []).append(regression)
    lines = [f"The gate {'failed' if gate.failed else 'passed'}. {comparison.gate_statement}"]
    for (system, baseline), regressions in by_pair.items():
        rows = [["where", "score", "rows", "before", "after", "corrected p"]]
        for loss in regressions[:MAX_TERMINAL_ROWS]:
            numbers = f"{loss.rows:,}", f"{loss.before:.3f}", f"{loss.after:.3f}"
            rows.append([loss.place, loss.score_name, *numbers, p_number(loss.p_value)])
        lines += ["", printable(f"Where {system} is significantly worse than {baseline}:")]
        lines += table_lines(rows, 87)
        if n_more := len(regressions[MAX_TERMINAL_ROWS:]):
            lines.append(f"  The report lists {n_more:,} more.")
    return lines
