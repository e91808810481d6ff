"""The sections of a model's card, in Markdown.

A card is made to be shared. So it has no training text, term, category or other cell, and no
folder of the user's machine. Users' names go in code spans, where Markdown reads no markup or link.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from textclf_torch._core.formatting import count_of, listing, shorten
from textclf_torch.evaluation.coverage import NEVER
from textclf_torch.evaluation.formatting import score_title
from textclf_torch.model.model import Model
from textclf_torch.settings.declaration import settings_of
from textclf_torch.settings.ngrams import NgramSettings
from textclf_torch.settings.run_config import plain

_ROLES = {"train": "Training", "validation": "Validation", "test": "Test"}
# These settings may list words of the training texts.
_TERM_LISTS = "vocabulary", "stop_words", "patterns"
_BLOCKS = {
    "ngrams": "from n-grams",
    "encoder": "from a pretrained encoder",
    "columns": "from other columns",
    "matrix": "from a matrix",
}
_FEW_ROWS = 10


@dataclass(frozen=True)
class CardSections:
    """`metrics` is a run's metrics.json, and `files` names its files. Both may be empty."""

    model: Model
    metrics: Mapping[str, Any]
    files: Mapping[str, str]

    def all(self, n_rows: int) -> dict[str, str]:
        """Return each section's text by its title. A table or a list has at most `n_rows`."""
        return {
            "Use": 'Load it with `textclf_torch.load("FOLDER")`, or give a command `model=FOLDER`.',
            "Data": _bullets(self._data(n_rows)),
            "Scores": "\n\n".join(self._scores()),
            "Labels": self._labels(n_rows),
            "Slices": self._slices(n_rows),
            "Decision": _bullets(self._decision(n_rows)),
            "Settings": self._settings(),
            "Limits": _bullets(self._limits()),
        }

    @property
    def _test(self) -> Mapping[str, Any]:
        return self.metrics.get("test", {})

    @property
    def _few_labels(self) -> Mapping[str, Any]:
        return self.metrics.get("few_labels") or self.model.details.few_labels or {}

    def _data(self, n_rows: int) -> Iterator[str]:
        model, data, few = self.model, self.metrics.get("data", {}), self._few_labels
        if not data:
            yield "The model was saved from Python, which does not record where its rows came from."
        for role, title in _ROLES.items():
            if rows := data.get(f"{role}_rows"):
                held_out = "" if role == "train" else ", held out from the same data"
                source = f" of {_code(self.files[role])}" if role in self.files else held_out
                yield f"{title}: {count_of(rows, 'row')}{source}."
        if data.get("train_rows") == 0:
            yield "It was trained on no labelled rows."
        if few.get("name_weight"):
            yield "It learnt from the names or descriptions of its labels."
        if n_texts := few.get("unlabelled_used") and few["unlabelled_texts"]:
            yield f"It learnt from {count_of(n_texts, 'unlabelled text')}, which a model labelled."
        if model.settings.encoder_distill:
            yield "It was distilled from a model with an encoder, and needs no encoder itself."
        for role, names in model.columns.items():
            if names:
                yield f"{role.capitalize()} columns: {_codes(names, n_rows)}."
        blocks = (f"{one.n_features:,} {_BLOCKS[one.kind]}" for one in model.featurizers)
        yield f"Features: {', '.join(blocks)}."

    def _scores(self) -> Iterator[str]:
        test, multilabel = self._test, self.model.labels.multilabel
        keys = ["micro_f1"] * multilabel + ["accuracy", "macro_f1"]
        titles = {
            k: "exact match" if k == "accuracy" and multilabel else score_title(k) for k in keys
        }
        search = self.metrics.get("search") or self.model.details.search or {}
        others = {
            "On the test rows that are not copies of training rows": "test_without_copies",
            "On the validation rows, which may have tuned the model": "validation",
            "By cross-validation on the training rows": "cv",
        }
        found = {title: self.metrics.get(key) for title, key in others.items()}
        found["Out of fold, on the rows that chose the model"] = search.get("cv")
        if test:
            level = f"{100 * test['bootstrap']['confidence']:g}%"
            yield (
                f"These are on {count_of(test['rows'], 'test row')}, and brackets hold {level} "
                "intervals. The baseline always gives the commonest answer."
            )
            baseline = test["majority_baseline"]
            rows = [[titles[key], _score(test, key), f"{baseline[key]:.3f}"] for key in keys]
            if rejection := test.get("out_of_scope"):
                rows.append(["in-scope accuracy", _score(rejection, "in_scope_accuracy"), ""])
                rows.append(["out-of-scope recall", _score(rejection, "recall"), ""])
            if (answered := test["answered"]) and answered["rows"]:
                title = f"{titles['accuracy']} on the {answered['coverage']:.1%} that it answers"
                rows.append([title, _number(answered["accuracy"], answered["interval"]), ""])
            yield _table(["", "score", "baseline"], rows, len(rows))
        elif any(found.values()):
            yield "This model has no test score."
        else:
            yield "This model has no score here. Run `evaluate` on labelled rows before you use it."
        for title, scores in found.items():
            if scores:
                parts = (f"{titles[k]} {scores[k]:.3f}" for k in keys if scores.get(k) is not None)
                yield f"{title}: {', '.join(parts)}."

    def _labels(self, n_rows: int) -> str:
        labels = self.model.labels
        task = f"A row gets {'any number' if labels.multilabel else 'one'} of these labels"
        if not self._test:
            return f"{task}: {_codes(labels.names, n_rows)}."
        scores = self._test["per_class"]
        tested = [name for name in labels.names if scores[name]["support"]]
        tested.sort(key=lambda name: (scores[name]["f1"], -scores[name]["support"]))
        rows = [
            [
                _code(name),
                f"{scores[name]['support']:,}",
                *(_score(scores[name], key) for key in ("precision", "recall", "f1")),
            ]
            for name in tested
        ]
        rows += [
            [_code(one), "0", "", "", ""] for one in labels.names if not scores[one]["support"]
        ]
        header = ["label", "test rows", "precision", "recall", "F1"]
        return f"{task}. The weakest come first.\n\n{_table(header, rows, n_rows)}"

    def _slices(self, n_rows: int) -> str:
        """Summarize each column's slices. Their values are users' cells, and so are left out."""
        by_column: dict[str, list[Mapping[str, Any]]] = {}
        for scores in self._test.get("slices") or ():
            by_column.setdefault(scores["column"], []).append(scores)
        if not by_column:
            return ""
        keys = ["micro_f1" if self.model.labels.multilabel else "accuracy"]
        if target := self.model.positive and self.model.target_metric:
            keys.append(target)

        def span(slices: list[Mapping[str, Any]], key: str) -> str:
            values = [scores[key] for scores in slices if scores[key] is not None]
            return f"{min(values):.3f} to {max(values):.3f}" if values else ""

        rows = [
            [
                _code(column),
                f"{len(slices):,}",
                f"{sum(scores['worse'] for scores in slices):,}",
                *(span(slices, key) for key in keys),
            ]
            for column, slices in by_column.items()
        ]
        header = ["column", "slices", "significantly worse", *map(score_title, keys)]
        return (
            "A slice is the test rows that share a value of a column. The run's report names the "
            f"values, which this card leaves out.\n\n{_table(header, rows, n_rows)}"
        )

    def _decision(self, n_rows: int) -> Iterator[str]:
        model, least = self.model, self.model.decision.min_confidence
        thresholds = {name: one for name, one in model.thresholds.items() if one != NEVER}
        if not model.thresholds:
            yield "It gives the label with the highest score."
        elif thresholds:
            parts = [f"{one:.4g} for {_code(name)}" for name, one in thresholds.items()]
            yield f"The probability needed is {listing(parts, n_rows)}."
        if never := [name for name in model.thresholds if name not in thresholds]:
            names = _codes(never, n_rows)
            yield f"Its rows could not support the target, so it never gives {names}."
        if least == NEVER:
            yield "Its rows could not support the target, so it answers no row."
        elif least:
            yield f"It abstains below a confidence of {least:.4g}."
        for metric, target in model.settings.targets.by_metric().items():
            yield f"It was tuned on held-out rows for a target {metric} of {target:g}."
        if (label := model.settings.out_of_scope) is not None:
            yield f"The label {_code(label)} wins when no other label scores high enough."

    def _settings(self) -> str:
        settings, rows = self.model.settings, []
        for record in settings, settings.features or NgramSettings():
            for one in settings_of(record):
                value = plain(getattr(record, one.name))
                if one.key and (value != plain(one.default) or one.name == "model"):
                    rows.append([_code(one.key.removesuffix(".name")), _setting(one.name, value)])
        table = _table(["setting", "value"], rows, len(rows))
        return f"The settings that are not listed have their defaults.\n\n{table}"

    def _limits(self) -> Iterator[str]:
        model, test = self.model, self._test
        yield "It may do worse on rows from another source, language or time than its own."
        if not model.labels.multilabel and model.settings.out_of_scope is None:
            yield "It has no answer for a row that fits none of its labels."
        blended = model.settings.model == "auto" and not self._few_labels
        if not (blended or model.settings.calibrate):
            yield "Its probabilities were not calibrated."
        if worse := sum(bool(one["worse"]) for one in test.get("slices") or ()):
            yield f"It is significantly worse on {count_of(worse, 'slice')}."
        elif test and not test.get("slices"):
            yield "It was not scored on slices, so it may be weak on some groups of rows."
        if rare := sum(one["support"] < _FEW_ROWS for one in test.get("per_class", {}).values()):
            yield f"It has under {_FEW_ROWS} test rows for {count_of(rare, 'label')}."
        if copies := self.metrics.get("data", {}).get("test_rows_in_train"):
            yield f"Copies of training rows flatter the test scores: the test rows have {copies:,}."
        if not model.result.converged:
            yield "Training stopped before it converged."
        if model.ngram_block or model.column_block:
            yield "This card has no training text, but the other files may hold its words."


def _setting(name: str, value: Any) -> str:
    if name in _TERM_LISTS and isinstance(value, list | dict):
        return f"a list of {len(value):,}"
    text = str(value)
    if name in ("optimizer", "loss") and re.search(r"[/\\]", text):
        text = f"{text.partition('(')[0]}(...)"
    elif name in ("encoder", *_TERM_LISTS) and not re.fullmatch(r"\w[\w.-]*/[\w.-]+", text):
        text = file_name(text)
    return _code(text)


def file_name(path: str) -> str:
    """Return the last part of a path, or of a URL without its login and its query."""
    if "://" in path:
        return PurePosixPath(re.split("[?#]", path)[0].split("://")[-1].partition("/")[2]).name
    return PureWindowsPath(path).name


def _code(value: Any) -> str:
    text = shorten(str(value), 100)
    if not text.strip():
        return "(empty)"
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " * (text != text.strip("` "))
    return f"{fence}{pad}{text}{pad}{fence}"


def _codes(values: Sequence[str], most: int) -> str:
    return listing([_code(value) for value in values], most)


def _score(scores: Mapping[str, Any], key: str) -> str:
    return _number(scores[key], (scores.get("intervals") or {}).get(key))


def _number(value: float | None, interval: Sequence[float] | None) -> str:
    ends = f" [{interval[0]:.3f}, {interval[1]:.3f}]" if interval else ""
    return "" if value is None else f"{value:.3f}{ends}"


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _table(header: list[str], rows: list[list[str]], most: int) -> str:
    # A bar ends a cell even inside a code span, unless it is escaped.
    lines = [
        "| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |"
        for row in (header, ["---"] * len(header), *rows[:most])
    ]
    more = ["", f"These are the first {most:,} of {len(rows):,}."] if len(rows) > most else []
    return "\n".join(lines + more)
