"""The compare command: paired tests of runs, or of any system's predictions."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from textclf_torch.atomic import replacing
from textclf_torch.cli import folder as names
from textclf_torch.cli import sections
from textclf_torch.cli.composition import Invocation, config_to_yaml
from textclf_torch.data import ReadOptions, find_files, read_predictions
from textclf_torch.errors import InputError
from textclf_torch.evaluation import System, compare, comparison_summary
from textclf_torch.evaluation.intervals import Bootstrap
from textclf_torch.report import write_comparison_report


@dataclass(frozen=True)
class Test:
    metric: str
    correction: str
    alpha: float


def run(invocation: Invocation) -> None:
    config, folder = invocation.config, invocation.folder
    sections.refuse_unknown(config, [*sections.names_of(Test), "runs", "bootstrap", "data"])
    test = sections.record(Test, config)
    bootstrap = sections.section_record(Bootstrap, config, "bootstrap")
    options = sections.read_options(config)
    runs = sections.required(config.get("runs"), "runs", "[DIR,DIR]")
    runs = [str(one) for one in runs] if isinstance(runs, list) else [str(runs)]
    found = [place for one in runs for place in _places(one)]
    if len(found) < 2:
        raise InputError("There must be two or more systems to compare, as in 'runs=[DIR,DIR]'.")

    config = config | {"runs": [sections.absolute(one) for one in runs]}
    with names.claiming(folder, config_to_yaml(config)):
        comparison = compare(list(_systems(found, options)), **vars(test), **vars(bootstrap))
        with replacing(folder / names.REPORT) as draft:
            write_comparison_report(draft, comparison)
        names.write_json(folder / names.COMPARISON, comparison.to_dict())
    print(f"{comparison_summary(comparison)}\n\nReport: {folder / names.REPORT}")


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
