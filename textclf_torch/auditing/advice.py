"""Turn an audit's findings into advice, the most urgent first. Most findings need no action."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from textclf_torch._core.formatting import count_of, listing, shorten
from textclf_torch.auditing.cross_validator import FEW_ROWS

Findings = dict[str, Any]
_Step = tuple[str, str, str]

# Leaks matter if they raise the test score by this much, or are this share of the test rows.
_LEAK_GAIN, _LEAK_SHARE = 0.005, 0.1
_INSEPARABLE = 0.25


def headline(audit: Findings) -> str:
    size = f"{count_of(audit['rows'], 'row')}, {count_of(audit['labels'], 'label')}."
    if (score := audit["score"]) is None:
        return f"{size} {audit['too_few_to_test']}"
    return (
        f"{size} Out of fold, "
        f"{_metric(audit)} is {score['value']:.3f} ({score['low']:.3f} to {score['high']:.3f})."
        f"{'' if actions(audit) else ' Nothing needs attention.'}"
    )


def actions(audit: Findings) -> list[dict[str, str]]:
    """Return steps, each with the `section` of the findings, what to `do`, and `why`."""
    checks = _no_signal, _leaks, _drift, _labels, _classes, _more_labels
    steps = (step for check in checks for step in check(audit))
    return [dict(zip(("section", "do", "why"), step, strict=True)) for step in steps]


def _learns(audit: Findings) -> bool:
    return bool(audit["score"] and audit["score"]["low"] > audit["baseline"])


def _no_signal(audit: Findings) -> Iterator[_Step]:
    if audit["score"] and not _learns(audit):
        yield (
            "score",
            "Add rows, or check the text and label columns.",
            f"The model is not clearly better than always predicting the commonest label, which "
            f"scores {audit['baseline']:.3f}. So it can say little about the labels.",
        )


def _leaks(audit: Findings) -> Iterator[_Step]:
    if not (leaks := audit["leaks"]) or not leaks["rows"]:
        return
    score, without = leaks["score_with"]["value"], (leaks["score_without"] or {}).get("value")
    many = leaks["rows"] >= _LEAK_SHARE * leaks["test_rows"]
    if many or without is None or score - without >= _LEAK_GAIN:
        rows = "rows that train would hold out" if leaks["held_out"] else "test rows"
        yield (
            "leaks",
            "Remove the copies before you trust a test score.",
            f"Of the {leaks['test_rows']:,} {rows}, {leaks['rows']:,} "
            f"{'has' if leaks['rows'] == 1 else 'have'} a duplicate among the training rows. "
            f"The test {_metric(audit)} is {score:.3f} with them"
            f"{'' if without is None else f', and {without:.3f} without'}.",
        )


def _drift(audit: Findings) -> Iterator[_Step]:
    if (drift := audit["drift"]) and drift["significant"]:
        auc = drift["auc"]["value"]
        terms = [one["term"] for one in drift["commoner"] if one["term"].isalnum()][:4]
        size = "slightly" if auc < 0.55 else "clearly" if auc < 0.75 else "greatly"
        yield (
            "drift",
            "Label the new texts in random_sample.csv, and test on them."
            if audit["to_label"]["sample_rows"]
            else "Label some of the new texts, and test on them.",
            f"They differ {size} from the training texts (AUC {auc:.2f}, where 0.5 is no drift)."
            f"{f' More of them have {_quoted(terms)}.' if terms else ''}",
        )


def _labels(audit: Findings) -> Iterator[_Step]:
    if likely := audit["suspects"]["likely_wrong"]:
        firsts = [one for one in audit["suspects"]["examples"] if one["likely_wrong"]]
        yield (
            "suspects",
            f"Check {count_of(likely, 'label')} that the model firmly disputes.",
            f"Start with {_places(firsts[:3])}. suspects.csv marks them all as likely_wrong.",
        )
    copies = audit["duplicates"]
    if texts := copies["contradicted_texts"]:
        yield (
            "duplicates",
            f"Settle the labels of {count_of(texts, 'repeated text')}.",
            "Copies of the same text have different labels. They come first in duplicates.csv.",
        )
    elif groups := copies["conflicting_groups"]:
        yield (
            "duplicates",
            f"Compare the labels in {count_of(groups, 'group')} of near-copies.",
            "Their labels differ, which is right only if the few changed words justify it. "
            "They come first in duplicates.csv.",
        )


def _classes(audit: Findings) -> Iterator[_Step]:
    pairs = [one["labels"] for one in audit["confused"] if one["share"] >= _INSEPARABLE]
    # With only two classes, a confused pair says no more than the score does.
    if pairs and _learns(audit) and audit["labels"] > 2:
        yield (
            "confused",
            f"Clarify or merge {count_of(len(pairs), 'pair')} of classes.",
            f"The model assigns a quarter or more of their rows to the other class: "
            f"{listing([' and '.join(_quoted([one]) for one in pair) for pair in pairs], 3)}.",
        )
    if small := list(audit["small_classes"]):
        yield (
            "small_classes",
            f"Add rows for {count_of(len(small), 'label')} with fewer than {FEW_ROWS} rows.",
            f"That is too few to learn or to judge: {_quoted(small)}. A label that is misspelt, or "
            "not needed, can be merged into another.",
        )


def _more_labels(audit: Findings) -> Iterator[_Step]:
    if (curve := audit["learning_curve"]) and curve["more_labels_pay"] == "likely":
        listed = audit["to_label"] and audit["to_label"]["rows"]
        yield (
            "learning_curve",
            "Label more texts, from the top of to_label.csv." if listed else "Label more texts.",
            f"The last doubling of the rows raised {_metric(audit)} by "
            f"{100 * curve['gain']['value']:.1f} points."
            f"{'' if audit['to_label'] else ' For suggestions, give texts with `input=FILE`.'}",
        )


def _places(rows: list[Findings]) -> str:
    """Return where some rows are, as in "lines 310, 12 of a.csv and line 4 of b.csv"."""
    by_file: dict[str | None, list[str]] = {}
    for row in rows:
        by_file.setdefault(row["file"], []).append(str(row["line"]))
    return " and ".join(
        f"line{'s' * (len(lines) > 1)} {', '.join(lines)}"
        + (f" of {shorten('/'.join(Path(file).parts[-2:]), 60)}" if file else "")
        for file, lines in by_file.items()
    )


def _metric(audit: Findings) -> str:
    return "micro-F1" if audit["multilabel"] else "accuracy"


def _quoted(names: list[str]) -> str:
    return listing([f'"{shorten(name)}"' for name in names], 4)
