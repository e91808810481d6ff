"""Run an audit's checks, and report each finding by its rows in the user's files."""

from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from textclf_torch._core.copies import normalize_text
from textclf_torch._core.device import check_device
from textclf_torch._core.groups import group_numbers
from textclf_torch.auditing import advice
from textclf_torch.auditing.confusion import confused_pairs
from textclf_torch.auditing.cross_validator import (
    FEW_ROWS,
    LOOSE_TOLERANCE,
    CrossValidator,
    Estimate,
    Outcomes,
    break_even,
    class_sizes,
    is_held_out,
    likeliest,
)
from textclf_torch.auditing.drift import detect_drift
from textclf_torch.auditing.duplicates import duplicate_groups, rows_by_group, split_groups
from textclf_torch.auditing.learning_curve import learning_curve
from textclf_torch.auditing.random_sample import random_sample
from textclf_torch.auditing.suspects import find_suspects
from textclf_torch.auditing.uncertainty import least_certain
from textclf_torch.auditing.variety import varied
from textclf_torch.data import Corpus
from textclf_torch.evaluation.units import Units
from textclf_torch.features.base import Inputs
from textclf_torch.runs.rows.dataset import Dataset, Workspace
from textclf_torch.runs.training.fitting import fit_in_memory, training_rows
from textclf_torch.settings.command_settings import FoldSettings, RecoverySettings
from textclf_torch.settings.fit import TextSettings, takes_minibatches
from textclf_torch.settings.models import kind_of
from textclf_torch.settings.run_config import RunConfig, keys
from textclf_torch.training.featurizing import prepare
from textclf_torch.training.out_of_fold import scored_splits

Record = dict[str, Any]

_SUSPECTS_SHOWN, _EXAMPLES_SHOWN, _GROUP_ROWS_SHOWN = 20, 5, 4
# The page opens with this many suspects. Weaker ones fill any gap.
_FIRST_SUSPECTS = 6
_EXCERPT_LENGTH, _DIGITS = 400, 6


class Auditor:
    """`whole` is the unsplit training file, `split` is train's split, and `new` is unlabelled."""

    def __init__(
        self, config: RunConfig, whole: Dataset, split: Dataset, new: Corpus | None
    ) -> None:
        check_device(config.fit.device)
        self.config, self.request, self.split, self.new = config, config.audit, split, new
        self.corpus, self.test = whole.train, whole.test or Corpus([], [])
        self.validator = CrossValidator(
            _fold_settings(config.fit, self.corpus.multilabel),
            config.cv.n_folds or CrossValidator.n_folds,
            config.data.split_seed,
            config.cv.stratified,
            config.scoring.confidence,
        )
        rows = training_rows(self.corpus, config)
        self.rows = replace(rows, inputs=prepare(config.fit, rows.inputs, rows.labels.n_outputs))
        self.texts = self.corpus.texts + self.test.texts
        self.cells = self._feature_cells(self.corpus) + self._feature_cells(self.test)
        self.duplicate_of = split_groups(
            duplicate_groups(self.texts, self.request.similarity), self.cells
        )

    def run(self) -> tuple[Record, list[Record], list[Record], list[Record], list[Record]]:
        """Return the findings, then the suspects, duplicates, texts to label and random sample."""
        rows, names = self.rows, self.rows.labels.names
        probabilities = self.validator.probabilities(rows, "the audit")
        decided = likeliest(rows.targets, probabilities)
        sizes = class_sizes(rows.targets, len(names))
        baseline = likeliest(rows.targets, np.broadcast_to(sizes, probabilities.shape))
        suspects, duplicates = self._suspects(probabilities), self._duplicates()
        splits = self.validator.splits(rows)
        # Only held-out rows are scored. That leaves out repeated copies, the earliest times, and
        # the rows that were chosen for being hard.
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
            "score": None if too_few else self._score(Outcomes.of_rows(held_out, decided[scored])),
            "baseline": Outcomes.of_rows(held_out, baseline[scored]).score,
            "suspects": {
                "rows": len(suspects),
                "likely_wrong": sum(one["likely_wrong"] for one in suspects),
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
            unlabelled = self._unlabelled_groups(self.new, copies)
            # The sample is drawn first. Without the hard cases, it would flatter the model.
            groups_found, firsts = np.unique(unlabelled, return_index=True)
            sampled = random_sample(firsts[groups_found >= 0], self.config.data.split_seed)
            sample = [_new_record(self.new, row) for row in sampled.tolist()]
            unlabelled[np.isin(unlabelled, unlabelled[sampled])] = -1
            to_label = self._to_label(self.new, unlabelled, probabilities)
            findings["drift"] = self._drift(self.new, groups)
            findings["to_label"] = {
                "input_rows": len(self.new),
                "rows": len(to_label),
                "sample_rows": len(sample),
                "examples": _excerpts(to_label[:_EXAMPLES_SHOWN]),
            }
        opening = {"headline": advice.headline(findings), "actions": advice.actions(findings)}
        copied = [row for rows in duplicates for row in rows]
        return opening | findings, suspects, copied, to_label, sample

    def _feature_cells(self, corpus: Corpus) -> list[tuple[str, ...]]:
        """Return each row's cells in the feature columns. Rows that differ there are not copies."""
        columns = [corpus.columns.get(name, ()) for name in self.config.fit.other_columns]
        return list(zip(*columns, strict=True)) if columns else [()] * len(corpus)

    def _group_cells(self, corpus: Corpus) -> list[str]:
        """Return each row's cell of `group`, or empty strings if there is no such column."""
        return corpus.columns.get(self.config.data.group or "", [""] * len(corpus))

    def _score(self, outcomes: Outcomes) -> Record:
        return _estimate(outcomes.estimate(self.validator.confidence))

    def _suspects(self, probabilities: np.ndarray) -> list[Record]:
        return [
            _record(self.corpus, one.index)
            | {
                "likelier_label": one.likelier,
                "likely_wrong": one.likely_wrong,
                "probability": float(f"{one.probability:.{_DIGITS}g}"),
                "likelier_probability": round(one.likelier_probability, _DIGITS),
                "words": one.words,
            }
            for one in find_suspects(self.rows, self.validator, probabilities)
        ]

    def _duplicates(self) -> list[list[Record]]:
        """Return the rows of each group of copies. Groups with conflicting labels come first."""
        groups, n_train = [], len(self.corpus)
        for group in rows_by_group(self.duplicate_of):
            rows = [
                _record(self.corpus, row) | {"part": "train"}
                if row < n_train
                else _record(self.test, row - n_train) | {"part": "test"}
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
            # One row of each label comes first, so that truncation cannot hide the conflict.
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
        """Score train's model on its test rows, with and without copies of training rows."""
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
                _excerpts([_record(test, row), _record(train, seen[tested[row]])])
                for row in np.flatnonzero(leaked)[:_EXAMPLES_SHOWN].tolist()
            ],
        }
        if leaked.any():
            no_checkpoints = RecoverySettings(checkpoint_seconds=None)
            config = replace(self.config, cv=FoldSettings(), recovery=no_checkpoints)
            trained = fit_in_memory(config, Path(), self.split, Workspace(), None)
            ((_, inputs),) = trained.test or ()
            targets = trained.model.labels.encode(test.labels)
            columns = targets, trained.model.predict(inputs).given, np.ones(len(test))
            groups = test.columns.get(self.config.data.group or "")
            units = Units.of(len(test), groups, np.array(tested, np.uint64) + np.uint64(1)).numbers
            for key, kept in ("score_with", np.ones_like(leaked)), ("score_without", ~leaked):
                if kept.any():
                    leaks[key] = self._score(Outcomes.of(*(one[kept] for one in (*columns, units))))
        return leaks

    def _confused(self, decided: np.ndarray, probabilities: np.ndarray) -> list[Record]:
        return [
            asdict(pair)
            | {
                "labels": [self.rows.labels.names[label] for label in pair.labels],
                "examples": [
                    _excerpts([_record(self.corpus, row) for row in rows]) for rows in pair.examples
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

    def _unlabelled_groups(self, new: Corpus, groups: np.ndarray) -> np.ndarray:
        """Return each new text's group of copies, or -1 if it is empty or copies a labelled row."""
        new_groups = groups[len(self.texts) :]
        # A group's number is the index of its first text, so low numbers are labelled texts.
        wanted = (new_groups >= len(self.texts)) & np.array([bool(t.strip()) for t in new.texts])
        return np.where(wanted, new_groups, -1)

    def _to_label(self, new: Corpus, groups: np.ndarray, probabilities: np.ndarray) -> list[Record]:
        rows = self.rows
        chosen = least_certain(
            self.validator.fit(rows),
            Inputs(new.texts, columns=new.columns),
            groups,
            self.request.to_label,
            break_even(rows.targets, probabilities) if rows.labels.multilabel else None,
        )
        return [
            _new_record(new, one.index)
            | {"predicted": one.predicted, "alternative": one.alternative}
            | {"margin": round(one.margin, _DIGITS)}
            for one in chosen
        ]

    def _drift(self, new: Corpus, groups: np.ndarray) -> Record:
        texts, n_train = self.texts + new.texts, len(self.corpus)
        # Rows that were chosen for being hard differ from any input, though nothing has drifted.
        typical = range(n_train) if self.rows.hard is None else np.flatnonzero(~self.rows.hard)
        rows = [*typical, *range(len(self.texts), len(texts))]
        kept = np.array([row for row in rows if texts[row].strip()])
        level, validator = self.request.significance, self.validator
        cells = [one for part in (self.corpus, self.test, new) for one in self._group_cells(part)]
        drift = detect_drift(
            [texts[row] for row in kept],
            kept >= n_train,
            groups[kept],
            level,
            validator.confidence,
            validator.seed,
            group_numbers(cells, len(cells))[kept],
        )
        tested = {"tested": drift is not None, "significant": False, "significance": level}
        return tested | (asdict(drift) | {"auc": _estimate(drift.auc)} if drift else {})


def _fold_settings(settings: TextSettings, multilabel: bool) -> TextSettings:
    """Turn off tuning and loosen the tolerance, as the checks need only rough probabilities."""
    names = [name for name, key in keys("train").items() if key.startswith("decision.")]
    names += ["max_megabytes"] + ["metric"] * (kind_of(settings).method != "search")
    changes = {name: getattr(TextSettings, name) for name in names}
    if kind_of(settings).method == "objective" and not takes_minibatches(settings):
        changes["tolerance"] = max(settings.tolerance, LOOSE_TOLERANCE)
    changes["threshold"] = 0.5 if multilabel else None
    return replace(settings, **changes)


def _record(corpus: Corpus, index: int) -> Record:
    return {
        "line": corpus.lines[index] if corpus.lines else index + 1,
        "row": corpus.positions[index] if corpus.positions else index,
        "text": corpus.texts[index],
        "label": corpus.labels[index],
        "file": corpus.files[index] if corpus.files else None,
    }


def _new_record(new: Corpus, index: int) -> Record:
    return _record(new, index) | {
        "columns": {name: one[index] for name, one in new.columns.items()}
    }


def _varied_examples(suspects: list[Record]) -> list[Record]:
    """Return a suspect of each pattern, the likely wrong first. `alike` counts the others."""
    likely = [one for one in suspects if one["likely_wrong"]]
    groups = varied(likely, _SUSPECTS_SHOWN)
    if len(groups) < _FIRST_SUSPECTS:
        weaker = [one for one in suspects if not one["likely_wrong"]]
        more = varied(likely + weaker, len(groups) + _FIRST_SUSPECTS)
        groups += [rows for rows in more if not rows[0]["likely_wrong"]]
        del groups[_FIRST_SUSPECTS:]
    return _excerpts([first | {"alike": len(others)} for first, *others in groups])


def _labels(record: Record) -> Any:
    return frozenset(label) if isinstance(label := record["label"], list) else label


def _contradicted_texts(rows: list[Record]) -> int:
    """Count the texts whose exact copies have different labels."""
    if not rows[0]["conflicting"]:
        return 0
    texts = Counter(
        text for text, _ in {(normalize_text(row["text"]), _labels(row)) for row in rows}
    )
    return sum(n_labels > 1 for n_labels in texts.values())


def _excerpts(records: list[Record]) -> list[Record]:
    return [
        one | {"text": one["text"][:_EXCERPT_LENGTH] + " …" * (len(one["text"]) > _EXCERPT_LENGTH)}
        for one in records
    ]


def _estimate(estimate: Estimate) -> Record:
    return {"value": estimate.value, **estimate.interval._asdict()}
