"""Build the table of systems by data sets, and say which system is best over all of them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from textclf_torch._core.formatting import listing
from textclf_torch.evaluation.comparing.results import Comparison, DataSetTable

# A run's settings as text, by their keys on the command line.
Settings = Mapping[str, str]


class Cell(NamedTuple):
    """A system's score on one data set, and whether it is significantly `worse` than another's.

    `worse` is None if the score could not be tested.
    """

    score: float
    worse: bool | None


def data_set_table(
    names: Sequence[str], columns: Sequence[Mapping[str, Cell]], caption: str
) -> DataSetTable:
    """Build the table. For each data set in `names`, `columns` maps system names to their cells."""
    systems = list(dict.fromkeys(system for column in columns for system in column))
    cells = {system: [column.get(system) for column in columns] for system in systems}

    def rank(system: str) -> tuple[int, float]:
        """Systems that ran on every data set come first, and then the higher total score."""
        return cells[system].count(None), -sum(cell.score for cell in cells[system] if cell)

    systems.sort(key=rank)
    scores = [[cell.score if cell else None for cell in cells[system]] for system in systems]
    worse = [[cell.worse if cell else None for cell in cells[system]] for system in systems]
    if any(cell.worse is None for column in columns for cell in column.values()):
        caption += " ‡ Not tested."
    return DataSetTable(systems, list(names), scores, worse, _verdict(systems, worse), caption)


def _verdict(systems: list[str], worse: list[list[bool | None]]) -> str:
    sets = f"{len(worse[0])} data sets"
    unbeaten = {name: row for name, row in zip(systems, worse, strict=True) if True not in row}
    if not unbeaten:
        return f"No system wins everywhere: each is significantly worse on some of the {sets}."
    if untested := [name for name, row in unbeaten.items() if None in row]:
        return f"No verdict over the {sets}: {listing(untested, 5)} could not be tested on all."
    if len(unbeaten) == 1:
        return (
            f"Best over the {sets}: {next(iter(unbeaten))}. It is never significantly worse than "
            "another system, while each of the others is on some data set."
        )
    return (
        f"No clear winner over the {sets}. These systems are never significantly worse than "
        f"another: {listing(list(unbeaten), 5)}."
    )


def data_set_names(settings: Sequence[Settings]) -> list[str]:
    """Return a short name for each data set, or [] if their settings do not tell them all apart.

    The name is the part of the file's path that differs: /data/sms/train.csv and
    /data/trec/train.csv give "sms" and "trec". If those names are not distinct, every other setting
    that differs is added, as in "data.label=topic".
    """
    files, others = [], []
    for key in dict.fromkeys(key for data_set in settings for key in data_set):
        values = [data_set.get(key, "") for data_set in settings]
        if len(set(values)) == 1:
            continue
        if key.rpartition(".")[2] in ("train", "test"):
            files.append(_without_shared_ends(values))
        else:
            others.append([f"{key}={value}" for value in values])
    for parts in files[:1], files + others:
        names = list(map(" ".join, zip(*parts, strict=True)))
        if len(set(names)) == len(settings):
            return names
    return []


def _without_shared_ends(paths: list[str]) -> list[str]:
    """Remove the leading and the trailing parts that all of the paths have in common."""
    split = [path.split("/") for path in paths]
    for end in 0, -1:
        while min(map(len, split)) > 1 and len({parts[end] for parts in split}) == 1:
            for parts in split:
                del parts[end]
    return list(map("/".join, split))


def of_comparison(
    comparison: Comparison, settings: Mapping[str, Settings] | None = None
) -> DataSetTable | None:
    """Return the table of systems by data sets, or None if the comparison has only one test set.

    A row of the table holds one system's runs on different test sets. To find them, we try in turn:

    1. The words that differ between the names of a test set's runs. The runs sms_svm and sms_nb,
       and trec_svm and trec_nb, give the rows "svm" and "nb".
    2. The settings that differ between those runs, such as "model=svm". `settings` maps each run's
       name to its training settings.
    3. The order: the first run of each test set goes in the first row, and so on.
    """
    by_number: dict[int, list[str]] = {}
    for system in comparison.systems:
        by_number.setdefault(system.test_set, []).append(system.name)
    test_sets = list(by_number.values())
    if len(test_sets) < 2:
        return None
    trained = {system.name: (settings or {}).get(system.name, {}) for system in comparison.systems}
    words = {name: re.findall(r"[^\W_]+(?:\.\d+)?", name) for name in trained}
    overrides = {name: list(map("=".join, values.items())) for name, values in trained.items()}
    by_name = _distinguishing_titles(test_sets, words)
    by_settings = _distinguishing_titles(test_sets, overrides)
    # The jobs of a sweep have only numbers for names, so their settings make better titles.
    if by_settings and all(map(str.isdigit, by_name.values())):
        by_name = {}
    titles = by_name or by_settings

    test = f"a two-sided paired test at {comparison.alpha:g}"
    if comparison.correction != "none":
        test += f" with {comparison.correction.title()}'s correction over all pairs and data sets"
    caption = (
        f"Scores are {comparison.title}. ↓ Significantly worse than another system, by {test}."
    )
    if not titles:
        titles = _titles_by_order(test_sets)
        caption += " The systems of different data sets were matched by their order."

    losers = {
        pair.b if pair.better == pair.a else pair.a for pair in comparison.pairs if pair.better
    }
    scores = {system.name: system.scores[comparison.metric] for system in comparison.systems}
    columns = [
        {titles[name]: Cell(scores[name], name in losers) for name in names} for names in test_sets
    ]
    headings = _headings_from_names(test_sets, words) if by_name else []
    if not headings:
        data_settings = [
            {key: value for key, value in trained[names[0]].items() if key.startswith("data")}
            for names in test_sets
        ]
        headings = data_set_names(data_settings) or [f"test set {number}" for number in by_number]
    return data_set_table(headings, columns, caption)


def _distinguishing_titles(
    test_sets: list[list[str]], words: Mapping[str, list[str]]
) -> dict[str, str]:
    """Title each run by those of its `words` that are not common to all runs of its test set.

    For example, sms_svm and sms_nb get "svm" and "nb". The result is {} if two runs of a test set
    get the same title, or if no single test set has a run with each of the titles.
    """
    titles = {}
    for names in test_sets:
        shared = _shared_words(words[name] for name in names)
        for name in names:
            titles[name] = " ".join(word for word in words[name] if word not in shared) or "(base)"
    by_test_set = [{titles[name] for name in names} for names in test_sets]
    distinct = list(map(len, by_test_set)) == list(map(len, test_sets))
    complete = max(map(len, by_test_set)) == len(set(titles.values()))
    return titles if distinct and complete else {}


def _titles_by_order(test_sets: list[list[str]]) -> dict[str, str]:
    """Give the i-th systems of all test sets one title, which lists their names."""
    return {
        name: ", ".join(others[place] for others in test_sets if place < len(others))
        for names in test_sets
        for place, name in enumerate(names)
    }


def _headings_from_names(test_sets: list[list[str]], words: Mapping[str, list[str]]) -> list[str]:
    """Name each test set by the words that its runs' names share: "sms" for sms_svm and sms_nb.

    Words that all runs of all test sets have, such as a parent folder, are left out. The result is
    [] if a name would be empty, or the same as another.
    """
    shared = [_shared_words(words[name] for name in names) for names in test_sets]
    everywhere = _shared_words(shared)
    headings = [" ".join(word for word in common if word not in everywhere) for common in shared]
    return headings if all(headings) and len(set(headings)) == len(headings) else []


def _shared_words(lists: Iterable[list[str]]) -> list[str]:
    first, *rest = lists
    return [word for word in first if all(word in other for other in rest)]
