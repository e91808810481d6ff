"""The compare job: paired tests of runs, or of any system's predictions."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from textclf_torch import evaluation
from textclf_torch._core.atomic import replacing
from textclf_torch.data import ReadOptions
from textclf_torch.data.predictions import read_predictions
from textclf_torch.data.sources import find_files
from textclf_torch.data.writers.safe_csv import open_csv
from textclf_torch.errors import InputError
from textclf_torch.evaluation import Comparison, System
from textclf_torch.evaluation.results import ChangedRow, Changes
from textclf_torch.report.pages import write_comparison_report
from textclf_torch.runs import folder as names
from textclf_torch.runs.config_file import absolute, to_yaml
from textclf_torch.runs.rows.sources import texts_of
from textclf_torch.settings.commands import with_defaults
from textclf_torch.settings.declaration import pick
from textclf_torch.settings.jobs import BootstrapSettings, CompareSettings, required

_CHANGES = ("baseline", "system", "change", *ChangedRow._fields)


def compare(runs: Any = None, folder: Any = None, **settings: Any) -> Comparison:
    """Test whether systems differ on the same test rows, and write the result and a report.

    Parameters
    ----------
    runs : list of paths
        Folders of runs or sweeps, globs, or files with label and predicted columns.
    folder : path, optional
        Where to write. By default a new folder in outputs/.
    **settings
        The command's settings, as in `metric="macro_f1", alpha=0.01`.

    Examples
    --------
    >>> compare(["outputs/tickets", "outputs/tickets"]).pairs[0].significant
    False
    """
    values = with_defaults("compare", settings | {"runs": runs})
    tests, resampling, options = (
        CompareSettings.of(values),
        BootstrapSettings.of(values),
        pick(ReadOptions, values),
    )
    listed = required(tests.runs, "runs", "[DIR,DIR]")
    listed = listed if isinstance(listed, list) else [listed]
    found, folder = (
        [place for one in listed for place in _places(one)],
        names.chosen(folder, "compare"),
    )
    if len(found) < 2:
        raise InputError("There must be two or more systems to compare, as in `runs=[DIR,DIR]`.")
    saved = to_yaml("compare", values | {"runs": absolute(listed)})
    with names.claiming(folder, saved, also=[names.CHANGES]):
        test = {name: values[name] for name in ("metric", "correction", "alpha")}
        places = dict(_named(found))
        systems = {name: system_of(name, places[name], options, tests.group) for name in places}
        if tests.group and not any(one.groups for one in systems.values()):
            raise InputError(f'No file of predictions has the column "{tests.group}" of `group`.')
        comparison = evaluation.compare(systems.values(), **test, **resampling.arguments)
        _add_texts(comparison.changes, systems, places)
        with replacing(folder / names.REPORT) as draft:
            write_comparison_report(draft, comparison)
        with open_csv(folder / names.CHANGES, _CHANGES) as writer:
            writer.write_rows(
                (one.baseline, one.system, change, *row)
                for one in comparison.changes
                for change, rows in (("fixed", one.fixed), ("broken", one.broken))
                for row in rows
            )
        names.write_json(folder / names.COMPARISON, comparison.to_dict())
    return comparison


def _places(name: str) -> Iterator[Path]:
    """Yield the run folders and files that a name stands for. A sweep stands for its jobs."""
    for path in find_files(name):
        if path.name == names.MODEL and (path.parent / names.PREDICTIONS).is_file():
            yield path.parent
        elif not path.is_dir() or (path / names.PREDICTIONS).is_file():
            yield path
        elif (path / names.SUMMARY).is_file():
            yield from sorted(file.parent for file in path.rglob(names.PREDICTIONS))
        else:
            raise InputError(
                f"{path} has no {names.PREDICTIONS}. Give the folder of a finished train or "
                "evaluate run that had test rows, or a file with label and predicted columns."
            )


def _named(places: list[Path]) -> Iterator[tuple[str, Path]]:
    seen: Counter[Path] = Counter()
    for place in places:
        seen[place] += 1
        yield str(place) if seen[place] == 1 else f"{place} ({seen[place]})", place


def system_of(
    name: str, place: Path, options: ReadOptions | None = None, group: str | None = None
) -> System:
    """Read a run's predictions, or by `options` and `group` any system's file."""
    source = None
    if place.is_dir():
        read = read_predictions(place / names.PREDICTIONS)
        with suppress(OSError, ValueError, LookupError, TypeError):  # An older run has none.
            source = json.loads((place / names.METRICS).read_bytes())["data"]["test_source"]
    else:
        read = read_predictions(place, options, group)
    rows = read.labels, read.predicted, read.text_hashes, read.groups, read.texts
    return System(name, *rows, source)


def _add_texts(changes: list[Changes], systems: dict[str, System], places: dict[str, Path]) -> None:
    """Give the changed rows their texts, from the files that each baseline was tested on."""
    for name in dict.fromkeys(one.baseline for one in changes):
        if places[name].is_dir() and (hashes := systems[name].text_hashes):
            lists = [rows for c in changes if c.baseline == name for rows in (c.fixed, c.broken)]
            texts = texts_of(places[name], {hashes[one.row] for rows in lists for one in rows})
            for rows in lists:
                rows[:] = [one._replace(text=texts.get(hashes[one.row], one.text)) for one in rows]
