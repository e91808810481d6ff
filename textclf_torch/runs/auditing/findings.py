"""Run the audit's checks, and describe each finding by its rows in the user's files."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from textclf_torch._core.copies import normalize_text
from textclf_torch._core.device import check_device
from textclf_torch.auditing import advice
from textclf_torch.auditing.cross_validator import (
    FEW_ROWS,
    LOOSE_TOLERANCE,
    CrossValidator,
    Estimate,
    HitCounts,
    break_even,
    class_sizes,
    is_held_out,
    learning_curve,
    likeliest,
)
from textclf_torch.auditing.drift import detect_drift
from textclf_torch.auditing.duplicates import duplicate_groups, rows_by_group, split_groups
from textclf_torch.auditing.labelling import choose_texts, random_sample
from textclf_torch.auditing.suspects import confused_pairs, find_suspects, varied
from textclf_torch.data import Corpus
from textclf_torch.evaluation.units import Units
from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model
from textclf_torch.runs.results.texts_to_label import chosen_records, row_record, unlabelled_record
from textclf_torch.runs.rows.dataset import Dataset, Workspace
from textclf_torch.runs.training.fitting import fit_in_memory, training_rows
from textclf_torch.settings.command_settings import FoldSettings, RecoverySettings
from textclf_torch.settings.fit import TextSettings, kind_of, takes_minibatches
from textclf_torch.settings.run_config import RunConfig, keys
from textclf_torch.training.featurizing import prepare
from textclf_torch.training.out_of_fold import scored_splits

Record = dict[str, Any]

# How many suspects, examples of other findings, and rows of a group of copies audit.json shows.
_SUSPECTS_SHOWN = 20
_EXAMPLES_SHOWN = 5
_GROUP_ROWS_SHOWN = 4
# The report opens with this many suspects. If fewer are likely wrong, weaker ones fill the list.
_FIRST_SUSPECTS = 6
# Examples are cut to this many characters, and probabilities to this many digits.
_EXCERPT_LENGTH = 400
_DIGITS = 6
# The keys of audit.json that are null if no row has a label.
_CHECKS = (
    "score",
    "suspects",
    "duplicates",
    "leaks",
    "confused",
    "small_classes",
    "learning_curve",
    "drift",
)


class AuditContent(NamedTuple):
    """The content of audit.json, and the rows of each of the audit's CSV files."""

    findings: Record
    suspects: list[Record]
    duplicates: list[Record]
    to_label: list[Record]
    random_sample: list[Record]


class Auditor:
    """Runs all of the audit's checks on one data set.

    `whole` is the data before any split: all the training rows, plus the test file's rows if the
    user gave one. `split` is the same data as the train command would split it, which the check for
    leaks needs. `new` has the unlabelled texts of the setting `input`.
    """

    def __init__(
        self, config: RunConfig, whole: Dataset, split: Dataset, new: Corpus | None
    ) -> None:
        check_device(config.fit.device)
        self.config = config
        self.request = config.audit
        self.split = split
        self.new = new
        self.corpus = whole.train
        self.test = whole.test or Corpus([], [])
        self.validator = CrossValidator(
            _fold_settings(config.fit, self.corpus.multilabel),
            config.cv.n_folds or CrossValidator.n_folds,
            config.data.split_seed,
            config.cv.stratified,
            config.scoring.confidence,
        )
        rows = training_rows(self.corpus, config)
        self.rows = replace(rows, inputs=prepare(config.fit, rows.inputs, rows.labels.n_outputs))
        # These three have an entry for each training row, and then for each row of the test file.
        self.texts = self.corpus.texts + self.test.texts
        self.cells = self._feature_cells(self.corpus) + self._feature_cells(self.test)
        self.duplicate_of = split_groups(
            duplicate_groups(self.texts, self.request.similarity), self.cells
        )

    def run(self) -> AuditContent:
        rows = self.rows
        names = rows.labels.names
        probabilities = self.validator.probabilities(rows, "the audit")
        decided = likeliest(rows.targets, probabilities)
        sizes = class_sizes(rows.targets, len(names))
        baseline = likeliest(rows.targets, np.broadcast_to(sizes, probabilities.shape))
        suspects = self._suspects(probabilities)
        duplicates = self._duplicates()
        splits = self.validator.splits(rows)
        # The score uses only the rows that ordinary cross-validation would score. That leaves out
        # repeats of a text, the earliest rows by time, and rows that came from to_label.csv.
        scored = np.flatnonzero(is_held_out(scored_splits(rows, splits) or splits, len(rows)))
        held_out = rows if len(scored) == len(rows) else rows.take(scored)
        too_few = self.split.too_few
        findings = {
            "rows": len(rows),
            "labels": len(names),
            "multilabel": rows.labels.multilabel,
            "model": self.config.fit.model,
            "folds": len(splits),
            "confidence": self.validator.confidence,
            "metric": "micro_f1" if rows.labels.multilabel else "accuracy",
            "too_few_to_test": too_few,
            "score": None if too_few else self._score(HitCounts.of_rows(held_out, decided[scored])),
            "baseline": HitCounts.of_rows(held_out, baseline[scored]).score,
            "suspects": {
                "rows": len(suspects),
                "likely_wrong": sum(suspect["likely_wrong"] for suspect in suspects),
                "examples": _varied_examples(suspects),
            },
            "duplicates": self._duplicates_summary(duplicates),
            "leaks": self._leaks(),
            "confused": self._confused(decided, probabilities),
            "small_classes": {
                names[label]: int(sizes[label])
                for label in np.argsort(sizes, kind="stable")
                if sizes[label] < FEW_ROWS
            },
            "learning_curve": self._learning_curve(),
            "drift": None,
            "to_label": None,
        }
        to_label: list[Record] = []
        sample: list[Record] = []
        if self.new is not None:
            groups = duplicate_groups(self.texts + self.new.texts, self.request.similarity)
            copies = split_groups(groups, self.cells + self._feature_cells(self.new))
            to_label, sample, findings["to_label"] = _texts_to_label(
                self.new,
                copies[len(self.texts) :] - len(self.texts),
                self.config,
                self.validator.fit(rows),
                break_even(rows.targets, probabilities) if rows.labels.multilabel else None,
            )
            findings["drift"] = self._drift(self.new, groups)
        opening = {"headline": advice.headline(findings), "actions": advice.actions(findings)}
        copied = [row for rows in duplicates for row in rows]
        return AuditContent(opening | findings, suspects, copied, to_label, sample)

    def _feature_cells(self, corpus: Corpus) -> list[tuple[str, ...]]:
        """Return each row's cells in the numeric and categorical feature columns.

        Two rows with the same text count as copies only if these cells are equal too.
        """
        columns = [corpus.columns.get(name, ()) for name in self.config.fit.other_columns]
        return list(zip(*columns, strict=True)) if columns else [()] * len(corpus)

    def _group_cells(self, corpus: Corpus) -> list[str]:
        """Return each row's cell in the `group` column, or empty strings if there is none."""
        return corpus.columns.get(self.config.data.group or "", [""] * len(corpus))

    def _score(self, hits: HitCounts) -> Record:
        return _estimate(hits.estimate(self.validator.confidence))

    def _suspects(self, probabilities: np.ndarray) -> list[Record]:
        return [
            row_record(self.corpus, suspect.index)
            | {
                "likelier_label": suspect.likelier,
                "likely_wrong": suspect.likely_wrong,
                "probability": float(f"{suspect.probability:.{_DIGITS}g}"),
                "likelier_probability": round(suspect.likelier_probability, _DIGITS),
                "words": suspect.words,
                "columns": self._identifying_cells(suspect.index),
            }
            for suspect in find_suspects(self.rows, self.validator, probabilities)
        ]

    def _identifying_cells(self, row: int) -> Record:
        """Return a row's id and its other features, by which `update` finds the row again."""
        rows = self.corpus
        cells = {self.config.data.id_column or "id": rows.ids[row]} if rows.ids else {}
        return cells | {name: rows.columns[name][row] for name in self.config.fit.other_columns}

    def _duplicates(self) -> list[list[Record]]:
        """Return the rows of each group of copies. Groups with conflicting labels come first."""
        groups = []
        n_train = len(self.corpus)
        for group in rows_by_group(self.duplicate_of):
            rows = [
                row_record(self.corpus, row) | {"part": "train"}
                if row < n_train
                else row_record(self.test, row - n_train) | {"part": "test"}
                for row in group.tolist()
            ]
            texts = {normalize_text(row["text"]) for row in rows}
            facts = {"exact": len(texts) == 1, "conflicting": len(set(map(_labels, rows))) > 1}
            if texts != {""}:
                groups.append([row | facts for row in rows])
        groups.sort(key=lambda rows: (not _contradicted_texts(rows), not rows[0]["conflicting"]))
        return [[{"group": number} | row for row in rows] for number, rows in enumerate(groups)]

    def _duplicates_summary(self, groups: list[list[Record]]) -> Record:
        conflicts = [rows for rows in groups if rows[0]["conflicting"]]

        def example(rows: list[Record]) -> Record:
            # Show one row of each label first, so that cutting the list cannot hide the conflict.
            firsts = list({_labels(row): row for row in reversed(rows)}.values())[::-1]
            rest = [row for row in rows[: 2 * _GROUP_ROWS_SHOWN] if row not in firsts]
            return {"size": len(rows), "rows": _excerpts((firsts + rest)[:_GROUP_ROWS_SHOWN])}

        return {
            "similarity": self.request.similarity,
            "groups": len(groups),
            "exact_groups": sum(rows[0]["exact"] for rows in groups),
            "rows": sum(map(len, groups)),
            "conflicting_groups": len(conflicts),
            "contradicted_texts": sum(map(_contradicted_texts, conflicts)),
            "examples": [example(rows) for rows in (conflicts or groups)[:_EXAMPLES_SHOWN]],
        }

    def _leaks(self) -> Record | None:
        """Report the test rows that are copies of training rows. Return None with no test rows.

        If there are such copies, fit the model that the train command would fit, and score it on
        the test rows both with and without the copies.
        """
        train, test = self.split.train, self.split.test
        if test is None:
            return None
        contents = zip(self.texts, self.cells, strict=True)
        group_of = dict(zip(contents, self.duplicate_of, strict=True))
        trained_on, tested = (
            [group_of[key] for key in zip(part.texts, self._feature_cells(part), strict=True)]
            for part in (train, test)
        )
        seen = {group: row for row, group in enumerate(trained_on) if train.texts[row].strip()}
        leaked = np.array([group in seen for group in tested])
        leaks: Record = {
            "held_out": bool(self.config.data.held_out_share),
            "test_rows": len(test),
            "rows": int(leaked.sum()),
            "score_with": None,
            "score_without": None,
            "examples": [
                _excerpts([row_record(test, row), row_record(train, seen[tested[row]])])
                for row in np.flatnonzero(leaked)[:_EXAMPLES_SHOWN].tolist()
            ],
        }
        if leaked.any():
            no_checkpoints = RecoverySettings(checkpoint_seconds=None)
            config = replace(self.config, cv=FoldSettings(), recovery=no_checkpoints)
            trained = fit_in_memory(config, Path(), self.split, Workspace(), None)
            ((_, inputs),) = trained.test or ()
            targets = trained.model.labels.encode(test.labels)
            predicted = trained.model.predict(inputs).given
            groups = test.columns.get(self.config.data.group or "")
            # A copy key of 0 would mean that the row has no copies, so the keys start at 1.
            units = Units.of(len(test), groups, np.array(tested, np.uint64) + np.uint64(1))
            for key, kept in ("score_with", np.ones_like(leaked)), ("score_without", ~leaked):
                if kept.any():
                    weights = np.ones(kept.sum())
                    hits = HitCounts.of(targets[kept], predicted[kept], weights, units.take(kept))
                    leaks[key] = self._score(hits)
        return leaks

    def _confused(self, decided: np.ndarray, probabilities: np.ndarray) -> list[Record]:
        return [
            asdict(pair)
            | {
                "labels": [self.rows.labels.names[label] for label in pair.labels],
                "examples": [
                    _excerpts([row_record(self.corpus, row) for row in rows])
                    for rows in pair.examples
                ],
            }
            for pair in confused_pairs(self.rows.targets, decided, probabilities)
        ]

    def _learning_curve(self) -> Record | None:
        # Copies are dropped: they add no information, and would leak between folds.
        distinct = np.flatnonzero(self.duplicate_of[: len(self.rows)] == np.arange(len(self.rows)))
        curve = learning_curve(self.rows.take(distinct), self.validator)
        if curve is None:
            return None
        return {
            "points": [{"rows": rows, **_estimate(score)} for rows, score in curve.points],
            "gain": _estimate(curve.gain),
            "more_labels_pay": curve.more_labels_pay,
        }

    def _drift(self, new: Corpus, groups: np.ndarray) -> Record:
        texts = self.texts + new.texts
        n_train = len(self.corpus)
        # Rows that came from to_label.csv are unusually hard, and would look like drift.
        typical = range(n_train) if self.rows.hard is None else np.flatnonzero(~self.rows.hard)
        rows = [*typical, *range(len(self.texts), len(texts))]
        kept = np.array([row for row in rows if texts[row].strip()])
        level = self.request.significance
        cells = [cell for part in (self.corpus, self.test, new) for cell in self._group_cells(part)]
        units = Units.of_numbers(len(texts), groups), Units.of(len(texts), cells)
        drift = detect_drift(
            [texts[row] for row in kept],
            kept >= n_train,
            [grouping.take(kept) for grouping in units],
            level,
            self.validator.confidence,
            self.validator.seed,
        )
        tested = {"tested": drift is not None, "significant": False, "significance": level}
        return tested | (asdict(drift) | {"auc": _estimate(drift.auc)} if drift else {})


def first_texts_to_label(new: Corpus, config: RunConfig) -> AuditContent:
    """Audit texts of which none has a label yet. That only chooses the first ones to label."""
    copies = duplicate_groups(new.texts, config.audit.similarity)
    if columns := [new.columns[name] for name in config.fit.other_columns]:
        copies = split_groups(copies, list(zip(*columns, strict=True)))
    to_label, sample, summary = _texts_to_label(new, copies, config, None, None)
    findings: Record = dict.fromkeys(_CHECKS) | {"rows": 0, "labels": 0, "to_label": summary}
    headline = f"None of the {len(new):,} texts has a label yet, so there is nothing to check."
    opening = {"headline": headline, "actions": advice.first_steps(summary)}
    return AuditContent(opening | findings, [], [], to_label, sample)


def _texts_to_label(
    new: Corpus, copies: np.ndarray, config: RunConfig, model: Model | None, threshold: float | None
) -> tuple[list[Record], list[Record], Record]:
    """Return the rows of to_label.csv and of random_sample.csv, and their summary for audit.json.

    `copies` has the index of each new text's first copy, which is negative if that is labelled.
    """
    has_text = np.array([bool(text.strip()) for text in new.texts])
    eligible = np.flatnonzero((copies == np.arange(len(new))) & has_text)
    # The random sample is drawn before the uncertain texts are taken out. Without those texts, it
    # would be too easy a test set.
    seed = config.data.split_seed
    sampled = random_sample(eligible, seed)
    inputs, rest = Inputs(new.texts, columns=new.columns), np.setdiff1d(eligible, sampled)
    chosen = choose_texts(model, inputs, rest, config.audit.to_label, seed, thresholds=threshold)
    to_label = chosen_records(new, chosen)
    summary = {
        "input_rows": len(new),
        "rows": len(to_label),
        "sample_rows": len(sampled),
        "examples": _excerpts(to_label[:_EXAMPLES_SHOWN]),
    }
    return to_label, [unlabelled_record(new, row) for row in sampled.tolist()], summary


def _fold_settings(settings: TextSettings, multilabel: bool) -> TextSettings:
    """Return the user's settings, simplified for the audit's many fits.

    The checks need only rough probabilities. So threshold tuning, calibration and the size limit
    are turned off, and the solver's tolerance is loosened.
    """
    names = [name for name, key in keys("train").items() if key.startswith("decision.")]
    names.append("max_megabytes")
    if kind_of(settings).method != "search":
        names.append("metric")
    changes = {name: getattr(TextSettings, name) for name in names}
    if kind_of(settings).method == "objective" and not takes_minibatches(settings):
        changes["tolerance"] = max(settings.tolerance, LOOSE_TOLERANCE)
    changes["threshold"] = 0.5 if multilabel else None
    return replace(settings, **changes)


def _varied_examples(suspects: list[Record]) -> list[Record]:
    """Choose which suspects (rows whose label may be wrong) the report shows.

    Those marked "likely_wrong" come first. Similar suspects are grouped, and one of each group is
    returned. Its key "alike" holds the number of other suspects in its group.
    """
    likely = [suspect for suspect in suspects if suspect["likely_wrong"]]
    groups = varied(likely, _SUSPECTS_SHOWN)
    if len(groups) < _FIRST_SUSPECTS:
        weaker = [suspect for suspect in suspects if not suspect["likely_wrong"]]
        more = varied(likely + weaker, len(groups) + _FIRST_SUSPECTS)
        groups += [rows for rows in more if not rows[0]["likely_wrong"]]
        del groups[_FIRST_SUSPECTS:]
    return _excerpts([first | {"alike": len(others)} for first, *others in groups])


def _labels(record: Record) -> Hashable:
    """Return a record's label, or its list of labels as a set, so that order does not matter."""
    label = record["label"]
    return frozenset(label) if isinstance(label, list) else label


def _contradicted_texts(rows: list[Record]) -> int:
    """Count the texts in a duplicate group whose exact copies have different labels."""
    if not rows[0]["conflicting"]:
        return 0
    texts = Counter(
        text for text, _ in {(normalize_text(row["text"]), _labels(row)) for row in rows}
    )
    return sum(n_labels > 1 for n_labels in texts.values())


def _excerpts(records: list[Record]) -> list[Record]:
    """Return the records with their long texts cut short, to show as examples."""
    return [
        record | {"text": record["text"][:_EXCERPT_LENGTH] + " …"}
        if len(record["text"]) > _EXCERPT_LENGTH
        else dict(record)
        for record in records
    ]


def _estimate(estimate: Estimate) -> Record:
    return {"value": estimate.value, **estimate.interval._asdict()}
