"""Put a `RunResult` into words, for the terminal's summary, the report and the model card.

`describe` lists the sections of each output in order. The outputs share their sentences, which come
from headline.py and run_facts.py, and their tables of test scores, which come from
evaluation/summary.py.

A model card is meant to be shared. So it must not show any training text, any value from a data
column (such as the value that defines a slice of the test rows), or any local folder.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from textclf_torch._core.formatting import count_of, listing, shorten
from textclf_torch.evaluation import Evaluation
from textclf_torch.evaluation.coverage import NEVER
from textclf_torch.evaluation.formatting import file_name, score_title
from textclf_torch.evaluation.results import SliceScores
from textclf_torch.evaluation.sections import (
    Column,
    Fact,
    Facts,
    Medium,
    Paragraph,
    Part,
    Section,
    Sentences,
    Steps,
    TextTable,
    code_span,
    table_lines,
)
from textclf_torch.evaluation.shares import CAUTION
from textclf_torch.evaluation.summary import (
    MAX_TERMINAL_ROWS,
    evaluation_sections,
    label_table,
    out_of_scope_rule,
    score_meanings,
    score_table,
    slices_by_column,
    weakest_first,
)
from textclf_torch.model.headline import answer, next_steps, threshold_step
from textclf_torch.model.run_facts import RunFacts
from textclf_torch.model.run_result import ClassShare, RunResult
from textclf_torch.settings.declaration import settings_of
from textclf_torch.settings.ngrams import NgramSettings
from textclf_torch.settings.run_config import plain

# These settings may list words of the training texts, so a card gives only the lists' lengths.
_TERM_LISTS = "vocabulary", "stop_words", "patterns"
_FEATURE_SOURCES = {
    "ngrams": "n-grams",
    "encoder": "a pretrained encoder",
    "pairs": "comparing two texts",
    "columns": "other columns",
    "matrix": "a matrix",
}
# A card warns of labels that have fewer test rows than this.
_FEW_TEST_ROWS = 10


def describe(
    result: RunResult, medium: Medium, *, max_items: int = 10, respell: Callable[[str], str] = str
) -> dict[str, Section]:
    """Return the sections that `medium` shows for a result, in order, each under a short key.

    `max_items` limits lists of names, and the rows of a card's tables. `respell` is applied to
    sentences that name settings, so that a command can turn `test=FILE` into data.test=FILE.
    """
    facts = RunFacts(result, medium, max_items, respell)
    if medium is Medium.CARD:
        return _CardSections(facts).all()

    # A target is what the user asked for, so it comes even before the main score.
    targets = facts.unsupported_targets()
    if medium is Medium.TERMINAL:  # The report shows the targets' scores in large type.
        targets += facts.targets()
    results = [
        *facts.not_tested(),
        *facts.rounds(),
        *facts.answered_rows(),
        *facts.threshold_label_scores(),
        *facts.out_of_scope_scores(),
        *facts.levels(),
        *facts.weak_labels(),
        *facts.other_scores(),
        *facts.distillation(),
    ]
    steps = Steps(next_steps(result, medium, respell), "What to do next:")
    sections = {
        "answer": Section("Result", [Facts(targets), Sentences(answer(result)), Facts(results)]),
        "next": Section("What to do next", [steps] if steps.steps else []),
    }
    if result.test:
        # The user has already seen the run's warnings, and some of them are notes too.
        notes = [note for note in result.test.notes if note not in result.warnings]
        sections |= evaluation_sections(replace(result.test, notes=notes), medium)
    if medium is Medium.TERMINAL:
        sections.pop("test_set", None)  # The answer has the number of test rows.
    elif result.thresholds:
        advice: Part = Steps(
            [threshold_step(result, goal, medium) for goal in result.thresholds.advice]
        )
        if result.model.settings.targets.for_label and not result.model.details.unsupported_targets:
            advice = Paragraph(
                "The model's own threshold was tuned for your target, so no other is recommended."
            )
        sections["thresholds"] = Section("Thresholds", [advice])
    details = [
        *facts.rows(),
        *facts.splits_and_weights(),
        *facts.model(),
        *facts.few_labels(),
        *facts.decision(),
        *facts.abstaining(),
        *facts.calibration(),
        *facts.size(),
        *facts.fit(),
    ]
    return sections | {
        "shares": share_section(result.shares, medium),
        "details": Section("How the model was made", [Facts(details)]),
    }


def share_section(shares: Sequence[ClassShare], medium: Medium) -> Section:
    """Give each label's predicted share of the unlabelled texts, with a random example.

    The report's template adds the shares and examples itself. If there are many labels, the
    terminal shows only the largest and the smallest shares.
    """
    title = "How the model labels the unlabelled texts"
    if not shares:
        return Section(title)
    if medium is Medium.REPORT:
        explanation = (
            f"{CAUTION} The examples are drawn at random. If a share or an example looks wrong, "
            "improve that label's description, or label some texts."
        )
        return Section(title, [Paragraph(explanation)])
    shown = shares if len(shares) <= MAX_TERMINAL_ROWS else [*shares[:10], *shares[-5:]]
    rows = [["label", "share"], *([share.label, f"{share.share:.1%}"] for share in shown)]
    examples = ["example", *(share.examples[0] if share.examples else "" for share in shown)]
    lines = [
        f"{line}  {shorten(' '.join(example.split()), 60)}".rstrip()
        for line, example in zip(table_lines(rows), examples, strict=True)
    ]
    if len(shown) < len(shares):
        lines.append(f"  These are the 10 largest and 5 smallest of {len(shares):,} labels.")
    return Section(title, [Paragraph(f"{title}:"), Sentences(lines), Paragraph(CAUTION)])


class _CardSections:
    """Builds a model card's sections, from the shareable `RunFacts` and some card-only text."""

    def __init__(self, facts: RunFacts) -> None:
        self.facts, self.result, self.model = facts, facts.result, facts.result.model

    def all(self) -> dict[str, Section]:
        use = (
            'Load the model with `textclf_torch.load("FOLDER")`, or give a command `model=FOLDER`.'
        )
        return {
            "use": Section("Use", [Paragraph(use)]),
            "data": Section("Data", [Facts(self._data())]),
            "scores": Section("Scores", self._scores()),
            "labels": Section("Labels", self._labels()),
            "slices": Section("Slices", self._slices()),
            "decision": Section("Decision", [Facts(self._decision())]),
            "settings": Section("Settings", [self._settings()]),
            "limits": Section("Limits", [Sentences(self._limits())]),
        }

    def _data(self) -> list[Fact]:
        model, rows, files = self.model, self.result.rows, self.result.file_names
        facts = self.facts.rows()
        if rows is None:
            facts.append(Fact("Rows", "not recorded, since the model was saved from Python"))
        else:
            counts = {"train": rows.train, "validation": rows.validation, "test": rows.test}
            for role, count in counts.items():
                if count:
                    source = "held out from the training data"
                    if role in files:
                        source = f"from {code_span(files[role])}"
                    facts.append(Fact(f"{role.capitalize()} rows", source))
            if rows.train == 0:
                facts.append(Fact("Train rows", "none; the model had no labelled rows"))
        facts += self.facts.few_labels()
        if model.settings.encoder_distill:
            text = "a model with an encoder taught this one, which needs no encoder itself"
            facts.append(Fact("Distillation", text))
        for role, names in model.columns.items():
            if names:
                facts.append(
                    Fact(f"{role.replace('_', ' ').capitalize()} columns", self.facts.quoted(names))
                )
        blocks = (
            f"{block.n_features:,} from {_FEATURE_SOURCES[block.kind]}"
            for block in model.featurizers
        )
        return [*facts, Fact("Features", ", ".join(blocks))]

    def _scores(self) -> list[Part]:
        facts, test = self.facts, self.result.test
        others = [*facts.out_of_scope_scores(), *facts.answered_rows(), *facts.other_scores()]
        others += facts.unseen_rows() + facts.levels() + facts.weak_labels()
        if test:
            rows = f"These scores are on {count_of(test.rows, 'test row')}."
            table = score_table(test, Medium.CARD)
            table = replace(table, caption=f"{rows} {table.caption}")
            return [table, score_meanings(test, Medium.CARD), Facts(others)]
        if others:
            return [Paragraph("This model has no test score."), Facts(others)]
        advice = "Run `evaluate` on labelled rows before you use the model."
        return [Paragraph(f"This model has no score here. {advice}")]

    def _labels(self) -> list[Part]:
        labels, test = self.model.labels, self.result.test
        task = f"A row gets {'any number' if labels.multilabel else 'one'} of these labels"
        if test is None:
            return [Paragraph(f"{task}: {self.facts.quoted(labels.names)}.")]
        # The evaluation lists the model's labels first, then any that occur only in the test rows.
        known = test.per_class[: len(labels)]
        tested = weakest_first([label for label in known if label.support])
        shown = tested[: self.facts.max_items]
        caption = f"{task}. The scores are on the test rows, with the lowest F1 first."
        parts: list[Part] = [
            label_table(shown, Medium.CARD).with_caption(caption, self._cut_note(len(tested)))
        ]
        if untested := [label.name for label in known if not label.support]:
            parts.append(
                Paragraph(f"These labels have no test rows: {self.facts.quoted(untested)}.")
            )
        return parts

    def _cut_note(self, n_rows: int) -> str:
        shown = self.facts.max_items
        return f"The table has the first {shown:,} of {n_rows:,}." if n_rows > shown else ""

    def _slices(self) -> list[Part]:
        """Tabulate the range of scores over each column's slices (test rows that share a value)."""
        test = self.result.test
        if test is None or not test.slices:
            return []
        by_column = slices_by_column(test)
        names = list(by_column)[: self.facts.max_items]
        slices = [by_column[name] for name in names]
        n_worse = [sum(scores.worse for scores in of_column) for of_column in slices]
        columns = [
            Column("column", [code_span(name) for name in names]),
            Column("slices", [f"{len(of_column):,}" for of_column in slices]),
            Column("slices that score significantly worse", [f"{count:,}" for count in n_worse]),
        ]
        keys = [test.slice_metric]
        if self.model.positive and self.model.target_metric:
            keys.append(self.model.target_metric)
        for key in keys:
            ranges = [_score_range(of_column, key) for of_column in slices]
            columns.append(Column(score_title(key), ranges))
        caption = (
            "A slice is the set of test rows that share one value of a column. The table counts "
            "the slices that score worse than the other rows, and gives the range of the slices' "
            "scores. Only the run's report names the values."
        )
        return [TextTable(columns).with_caption(caption, self._cut_note(len(by_column)))]

    def _decision(self) -> list[Fact]:
        model, facts = self.model, self.facts.decision()
        if not model.thresholds:
            rule = "gives the label with the highest score"
            if model.decision.median:
                rule = "gives the median of its probabilities over the ordered labels"
            if model.labels.multilabel:
                rule = "gives each label when its probability is at least 0.5"
            facts.append(Fact("Decision", rule))
        usable = [
            f"{threshold:.4g} for {code_span(label)}"
            for label, threshold in model.thresholds.items()
            if threshold != NEVER
        ]
        if usable and model.labels.multilabel:
            facts.append(Fact("Thresholds", listing(usable, self.facts.max_items)))
        facts += self.facts.unsupported_targets() + self.facts.abstaining()
        if (label := model.settings.out_of_scope) is not None:
            facts.append(Fact("Out of scope", out_of_scope_rule(str(label), Medium.CARD)))
        return facts

    def _settings(self) -> TextTable:
        keys, values = [], []
        for record in self.model.settings, self.model.settings.features or NgramSettings():
            for setting in settings_of(record):
                value = plain(getattr(record, setting.name))
                if setting.key and (value != plain(setting.default) or setting.name == "model"):
                    keys.append(code_span(setting.key.removesuffix(".name")))
                    values.append(_shareable_setting(setting.name, value))
        caption = "The settings that are not listed have their defaults."
        return TextTable([Column("setting", keys), Column("value", values)], caption)

    def _limits(self) -> list[str]:
        model, test, rows = self.model, self.result.test, self.result.rows
        limits = [
            "The model may do worse on rows from another source, language or time than its "
            "training rows."
        ]
        if not model.labels.multilabel and model.settings.out_of_scope is None:
            limits.append("The model has no label for a row that fits none of its classes.")
        # `model="auto"` calibrates its blend of models, unless it had too few labelled rows.
        calibrated_blend = model.settings.model == "auto" and not self.result.few_labels
        if not (calibrated_blend or model.settings.calibrate):
            limits.append("The model's probabilities were not calibrated.")
        if test:
            limits += _limits_of_the_test(test)
        if rows and rows.test_copies:
            limits.append(
                "The test scores may be too high, because the test set has "
                f"{count_of(rows.test_copies, 'row')} copied from the training rows."
            )
        if not model.result.converged:
            limits.append("Training stopped before it converged.")
        if model.ngram_block or model.column_block:
            limits.append(
                "This card has no training text, but the model's other files may hold its words."
            )
        return limits


def _limits_of_the_test(test: Evaluation) -> list[str]:
    limits = []
    if test.weak_slices:
        slices = count_of(len(test.weak_slices), "slice")
        limits.append(f"The model is significantly worse on {slices} than on the other rows.")
    elif not test.slices:
        limits.append("The model was not scored on slices, so it may be weak on some kinds of row.")
    if n_rare := sum(label.support < _FEW_TEST_ROWS for label in test.per_class):
        limits.append(
            f"The scores of {count_of(n_rare, 'label')} rest on under {_FEW_TEST_ROWS} test rows."
        )
    return limits


def _score_range(slices: list[SliceScores], key: str) -> str:
    values = [value for scores in slices if (value := getattr(scores, key)) is not None]
    return f"{min(values):.3f} to {max(values):.3f}" if values else ""


def _shareable_setting(name: str, value: Any) -> str:
    """Write a setting's value in Markdown, without any local folder or word of a training text."""
    if name in _TERM_LISTS and isinstance(value, list | dict):
        return f"a list of {len(value):,}"
    text = str(value)
    is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", text)  # Such as "intfloat/e5-small".
    if name in ("optimizer", "loss") and re.search(r"[/\\]", text):
        text = f"{text.partition('(')[0]}(...)"
    elif name in ("encoder", *_TERM_LISTS) and not is_hub_name:
        text = file_name(text)
    return code_span(text)
