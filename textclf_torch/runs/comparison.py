"""The compare job: paired tests of runs, or of any system's predictions."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from textclf_torch import evaluation
from textclf_torch._core.atomic import replacing
from textclf_torch.data import ReadOptions, find_files, read_predictions
from textclf_torch.errors import InputError
from textclf_torch.evaluation import Comparison, System
from textclf_torch.report import write_comparison_report
from textclf_torch.runs import config
from textclf_torch.runs import folder as names
from textclf_torch.runs.options import PairedTests, Resampling, absolute, pick, required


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
    values = config.completed("compare", settings | {"runs": runs})
    tests, resampling, options = (
        PairedTests.of(values),
        Resampling.of(values),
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
    with names.claiming(folder, config.to_yaml("compare", values | {"runs": absolute(listed)})):
        test = {name: values[name] for name in ("metric", "correction", "alpha")}
        comparison = evaluation.compare(_systems(found, options), **test, **resampling.arguments)
        with replacing(folder / names.REPORT) as draft:
            write_comparison_report(draft, comparison)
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


def _systems(places: list[Path], options: ReadOptions) -> Iterator[System]:
    seen: Counter[Path] = Counter()
    for place in places:
        seen[place] += 1
        name = str(place) if seen[place] == 1 else f"{place} ({seen[place]})"
        if place.is_dir():
            read = read_predictions(place / names.PREDICTIONS)
        else:
            read = read_predictions(place, options)
        yield System(name, read.labels, read.predicted, read.text_hashes)
