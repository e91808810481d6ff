"""One table of systems by data sets, with a verdict over all of them."""

import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from textclf_torch._core.formatting import listing

if TYPE_CHECKING:
    from textclf_torch.evaluation.results import Comparison

# A run's settings as text, by key.
Settings = Mapping[str, str]


class Cell(NamedTuple):
    """A system's score on a data set. `worse` is None if the score could not be tested."""

    score: float
    worse: bool | None


@dataclass(frozen=True)
class DataSetTable:
    """Systems by data sets, the highest mean first.

    `scores` and `worse` have a row for each system, with None where it was not run or not tested.
    `worse` says whether it is significantly worse than another system on that data set.
    """

    systems: list[str]
    data_sets: list[str]
    scores: list[list[float | None]]
    worse: list[list[bool | None]]
    verdict: str
    caption: str

    @property
    def header(self) -> list[str]:
        return ["system", *self.data_sets, "mean", "worse on"]

    @property
    def rows(self) -> list[list[str]]:
        marks, rows = {True: "↓ ", False: "", None: "‡ "}, []
        for name, scores, worse in zip(self.systems, self.scores, self.worse, strict=True):
            pairs = zip(scores, worse, strict=True)
            cells = ["" if score is None else f"{marks[flag]}{score:.3f}" for score, flag in pairs]
            known = [score for score in scores if score is not None]
            mean = f"{statistics.fmean(known):.3f}" if known == scores else ""
            count = f"{worse.count(True)} of {len(worse) - worse.count(None)}"
            rows.append([name, *cells, mean, count])
        return rows


def data_set_table(
    names: Sequence[str], columns: Sequence[Mapping[str, Cell]], caption: str
) -> DataSetTable:
    """Return the table, given each data set's name and its cells by system."""
    by_system = {name: [one.get(name) for one in columns] for column in columns for name in column}

    def rank(name: str) -> tuple[int, float]:
        return by_system[name].count(None), -sum(one.score for one in by_system[name] if one)

    systems = sorted(by_system, key=rank)
    scores = [[one and one.score for one in by_system[name]] for name in systems]
    worse = [[one and one.worse for one in by_system[name]] for name in systems]
    if any(one.worse is None for column in columns for one in column.values()):
        caption += " ‡ Not tested."
    return DataSetTable(systems, list(names), scores, worse, _verdict(systems, worse), caption)


def _verdict(systems: list[str], worse: list[list[bool | None]]) -> str:
    sets = f"{len(worse[0])} data sets"
    unbeaten = {name: row for name, row in zip(systems, worse, strict=True) if True not in row}
    if not unbeaten:
        return f"No system wins everywhere: each is significantly worse on some of the {sets}."
    if untested := [name for name, row in unbeaten.items() if None in row]:
        return f"No verdict over the {sets}: not all of them tested {listing(untested, 5)}."
    if len(unbeaten) == 1:
        return (
            f"Best over the {sets}: {next(iter(unbeaten))}. It is never significantly worse than "
            "another system, and each of the others is."
        )
    return (
        f"No clear winner over the {sets}. These are never significantly worse than another "
        f"system: {listing(list(unbeaten), 5)}."
    )


def data_set_names(settings: Sequence[Settings]) -> list[str]:
    """Name data sets by the settings that differ, and a file by the part of its path that does."""
    files, others = [], []
    for key in dict.fromkeys(key for one in settings for key in one):
        values = [one.get(key, "") for one in settings]
        if len(set(values)) > 1 and key.rpartition(".")[2] in ("train", "test"):
            paths = [value.split("/") for value in values]
            for end in 0, -1:
                while min(map(len, paths)) > 1 and len({path[end] for path in paths}) == 1:
                    for path in paths:
                        del path[end]
            files.append(list(map("/".join, paths)))
        elif len(set(values)) > 1:
            others.append([f"{key}={value}" for value in values])
    for parts in files[:1], files + others:
        if len(set(names := list(map(" ".join, zip(*parts, strict=True))))) == len(settings):
            return names
    return []


def of_comparison(
    comparison: "Comparison", settings: Mapping[str, Settings] | None = None
) -> DataSetTable | None:
    """Return the table of a comparison with several test sets. `settings` are those of any runs.

    Two test sets have the same system if its name, or else its settings, differ from the other
    systems' in the same way. Failing both, the systems are matched in the order they were listed.
    """
    by_set: dict[int, list[str]] = {}
    for one in comparison.systems:
        by_set.setdefault(one.test_set, []).append(one.name)
    if len(sets := list(by_set.values())) < 2:
        return None
    known = {one.name: (settings or {}).get(one.name, {}) for one in comparison.systems}
    words = {name: re.findall(r"[^\W_]+(?:\.\d+)?", name) for name in known}
    by_name = _matched(sets, words)
    by_settings = _matched(sets, {k: [*map("=".join, one.items())] for k, one in known.items()})
    # The jobs of a sweep have only numbers for names.
    numbered = by_name and all(map(str.isdigit, by_name.values()))
    titles = (by_settings or by_name) if numbered else (by_name or by_settings)
    test = f"a two-sided paired test at {comparison.alpha:g}"
    if comparison.correction != "none":
        test += f" with {comparison.correction.title()}'s correction over all pairs and data sets"
    caption = (
        f"Scores are {comparison.title}. ↓ Significantly worse than another system, by {test}."
    )
    if not titles:
        places = {name: place for names in sets for place, name in enumerate(names)}
        titles = {
            name: ", ".join(names[place] for names in sets if names[place:])
            for name, place in places.items()
        }
        caption += " The systems of different data sets were matched by their order."
    losers = {
        pair.b if pair.better == pair.a else pair.a for pair in comparison.pairs if pair.better
    }
    scores = {one.name: one.scores[comparison.metric] for one in comparison.systems}
    columns = [{titles[one]: Cell(scores[one], one in losers) for one in names} for names in sets]
    shared = [_shared(words[name] for name in names) for names in sets]
    names = [" ".join(word for word in one if word not in _shared(shared)) for one in shared]
    if (numbered and by_settings) or not (by_name and all(names) and len(set(names)) == len(sets)):
        data = [{k: v for k, v in known[one[0]].items() if k.startswith("data")} for one in sets]
        names = data_set_names(data) or [f"test set {number}" for number in by_set]
    return data_set_table(names, columns, caption)


def _shared(lists: Iterable[list[str]]) -> list[str]:
    first, *rest = lists
    return [word for word in first if all(word in other for other in rest)]


def _matched(sets: list[list[str]], words: Mapping[str, list[str]]) -> dict[str, str]:
    """Title each system by the words that set it apart, if the test sets agree on those titles."""
    titles = {}
    for names in sets:
        shared = _shared(words[name] for name in names)
        for name in names:
            titles[name] = " ".join(word for word in words[name] if word not in shared) or "(base)"
    found = [{titles[name] for name in names} for names in sets]
    distinct = list(map(len, found)) == list(map(len, sets))
    return titles if distinct and all(one <= max(found, key=len) for one in found) else {}
