"""Turn an audit's findings into advice for the user. Only serious findings get advice."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from textclf_torch._core.formatting import count_of, listing, shorten
from textclf_torch.auditing.cross_validator import FEW_ROWS

# The content of audit.json.
Findings = dict[str, Any]

# Leaked test rows get advice if they raise the test score by this much, or are this share of the
# test set.
_LEAK_GAIN = 0.005
_LEAK_SHARE = 0.1
# Two classes get advice if this share of their rows are predicted as the other class.
_INSEPARABLE = 0.25


class _Action(NamedTuple):
    """A piece of advice: the `section` of the findings behind it, what to `do`, and `why`."""

    section: str
    do: str
    why: str


def headline(audit: Findings) -> str:
    """Return the audit's opening line: the size of the data, and its cross-validated score."""
    size = f"{count_of(audit['rows'], 'row')}, {count_of(audit['labels'], 'label')}."
    score = audit["score"]
    if score is None:
        return f"{size} {audit['too_few_to_test']}"
    interval = f"{score['low']:.3f} to {score['high']:.3f}"
    line = f"{size} The cross-validated {_metric(audit)} is {score['value']:.3f} ({interval})."
    return line if actions(audit) else f"{line} Nothing needs attention."


def actions(audit: Findings) -> list[dict[str, str]]:
    """Return the advice, most urgent first, as dicts with the keys "section", "do" and "why"."""
    checks = _no_signal, _leaks, _drift, _labels, _classes, _more_labels
    return [action._asdict() for check in checks for action in check(audit)]


def first_steps(to_label: Findings) -> list[dict[str, str]]:
    """Return the advice for texts that all lack labels, given the findings under "to_label"."""
    steps = [
        _Action(
            "to_label",
            f"Label {min(to_label['rows'], 200):,} texts from the top of to_label.csv.",
            "Each stands for a group of similar texts, so they teach more than random ones would. "
            "Then give that file to the train command as `train=FILE`.",
        )
    ]
    if n_sampled := to_label["sample_rows"]:
        do = f"Label all {n_sampled:,} texts of random_sample.csv."
        why = (
            "They show how good a model is. Add that file to your run with the update command, "
            "which can also choose the next texts to label."
        )
        steps.append(_Action("to_label", do, why))
    return [step._asdict() for step in steps]


def _beats_baseline(audit: Findings) -> bool:
    return bool(audit["score"] and audit["score"]["low"] > audit["baseline"])


def _no_signal(audit: Findings) -> Iterator[_Action]:
    if audit["score"] and not _beats_baseline(audit):
        yield _Action(
            "score",
            "Add rows, or check the text and label columns.",
            "The model is not clearly better than always predicting the commonest label, which "
            f"scores {audit['baseline']:.3f}. So the audit can say little about wrong labels.",
        )


def _leaks(audit: Findings) -> Iterator[_Action]:
    leaks = audit["leaks"]
    if not leaks or not leaks["rows"]:
        return
    score = leaks["score_with"]["value"]
    without = leaks["score_without"]["value"] if leaks["score_without"] else None
    many = leaks["rows"] >= _LEAK_SHARE * leaks["test_rows"]
    if many or without is None or score - without >= _LEAK_GAIN:
        rows = "rows that the train command would test on" if leaks["held_out"] else "test rows"
        scores = f"The test {_metric(audit)} is {score:.3f} with those rows"
        if without is not None:
            scores += f", and {without:.3f} without them"
        yield _Action(
            "leaks",
            "Remove the copies before you trust a test score.",
            f"Of the {leaks['test_rows']:,} {rows}, {leaks['rows']:,} "
            f"{'has' if leaks['rows'] == 1 else 'have'} a duplicate among the training rows. "
            f"{scores}.",
        )


def _drift(audit: Findings) -> Iterator[_Action]:
    drift = audit["drift"]
    if not drift or not drift["significant"]:
        return
    do = "Label some of the new texts, and test on them."
    if audit["to_label"]["sample_rows"]:
        do = "Label the new texts in random_sample.csv, and test on them."
    auc = drift["auc"]["value"]
    if auc < 0.55:
        size = "slightly"
    elif auc < 0.75:
        size = "clearly"
    else:
        size = "greatly"
    why = (
        f"The new texts differ {size} from the training texts: a classifier tells them apart with "
        f"an AUC of {auc:.2f}, where 0.5 would mean no difference."
    )
    words = [shifted["term"] for shifted in drift["commoner"] if shifted["term"].isalnum()]
    if words:
        why += f" These words are more common in the new texts: {_quoted(words[:4])}."
    yield _Action("drift", do, why)


def _labels(audit: Findings) -> Iterator[_Action]:
    if n_likely := audit["suspects"]["likely_wrong"]:
        worst = [suspect for suspect in audit["suspects"]["examples"] if suspect["likely_wrong"]]
        yield _Action(
            "suspects",
            f"Check {count_of(n_likely, 'label')} that the model strongly disagrees with.",
            f"Start with {_places(worst[:3])}. suspects.csv marks all such rows as likely_wrong.",
        )
    copies = audit["duplicates"]
    if n_texts := copies["contradicted_texts"]:
        yield _Action(
            "duplicates",
            f"Decide on the right label for {count_of(n_texts, 'repeated text')}.",
            "Copies of the same text have different labels. They come first in duplicates.csv.",
        )
    elif n_groups := copies["conflicting_groups"]:
        yield _Action(
            "duplicates",
            f"Compare the labels in {count_of(n_groups, 'group')} of near-copies.",
            "These texts are almost the same but have different labels, which is right only if "
            "the few changed words justify it. They come first in duplicates.csv.",
        )


def _classes(audit: Findings) -> Iterator[_Action]:
    pairs = [pair["labels"] for pair in audit["confused"] if pair["share"] >= _INSEPARABLE]
    # With only two classes, a confused pair says no more than the score does.
    if pairs and _beats_baseline(audit) and audit["labels"] > 2:
        named = [f"{_quoted([first])} and {_quoted([second])}" for first, second in pairs]
        yield _Action(
            "confused",
            f"Clarify or merge {count_of(len(pairs), 'pair')} of classes.",
            "The model gives a quarter or more of a pair's rows the label of the other class: "
            f"{listing(named, 3)}.",
        )
    if small := list(audit["small_classes"]):
        yield _Action(
            "small_classes",
            f"Add rows for {count_of(len(small), 'label')} with fewer than {FEW_ROWS} rows.",
            f"That is too few to learn a label or to measure it: {_quoted(small)}. A label that "
            "is misspelt, or not needed, can be merged into another.",
        )


def _more_labels(audit: Findings) -> Iterator[_Action]:
    curve = audit["learning_curve"]
    if not curve or curve["more_labels_pay"] != "likely":
        return
    do = "Label more texts."
    why = (
        f"Training on all of the rows instead of half raised {_metric(audit)} by "
        f"{100 * curve['gain']['value']:.1f} points."
    )
    if not audit["to_label"]:
        why += " For suggestions of what to label, give texts with `input=FILE`."
    elif audit["to_label"]["rows"]:
        do = "Label more texts, from the top of to_label.csv."
    yield _Action("learning_curve", do, why)


def _places(rows: list[dict[str, Any]]) -> str:
    """Return where some rows are, as in "rows 310, 12 of a.csv and row 4 of b.csv"."""
    by_file: dict[str | None, list[str]] = {}
    for row in rows:
        by_file.setdefault(row["file"], []).append(str(row["line"]))
    places = []
    for file, lines in by_file.items():
        place = f"{'rows' if len(lines) > 1 else 'row'} {', '.join(lines)}"
        if file:
            place += f" of {shorten('/'.join(Path(file).parts[-2:]), 60)}"
        places.append(place)
    return " and ".join(places)


def _metric(audit: Findings) -> str:
    return "micro-F1" if audit["multilabel"] else "accuracy"


def _quoted(names: list[str]) -> str:
    return listing([f'"{shorten(name)}"' for name in names], 4)
