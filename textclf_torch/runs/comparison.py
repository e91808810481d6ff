"""The compare command: run paired tests on the predictions of runs or of other systems."""

import json
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from textclf_torch import evaluation
from textclf_torch._core.files import replacing
from textclf_torch._core.formatting import listing
from textclf_torch.data import ReadOptions
from textclf_torch.data.predictions import read_predictions
from textclf_torch.data.readers.request import normalize_name
from textclf_torch.data.sources import find_paths
from textclf_torch.data.writers.text import open_csv
from textclf_torch.errors import InputError
from textclf_torch.evaluation import Comparison, System
from textclf_torch.evaluation.comparing import data_sets
from textclf_torch.evaluation.comparing.results import ChangedRow, Changes
from textclf_torch.evaluation.slices import text_lengths
from textclf_torch.model.files import BEST
from textclf_torch.report import paper
from textclf_torch.report.comparison_pages import write_comparison_report
from textclf_torch.runs import run_folder
from textclf_torch.runs.rows.sources import texts_by_hash
from textclf_torch.settings.command_settings import (
    TEXT_LENGTH,
    CompareSettings,
    slice_columns,
)
from textclf_torch.settings.declaration import required
from textclf_torch.settings.run_config import RunConfig, keys

# The keys of the settings in which the runs of one system may differ, when they are averaged.
SEEDS = ("seed", "data.split_seed", "split_seed")
_CHANGES_HEADER = ("baseline", "system", "change", *ChangedRow._fields)


def compare(runs: Any = None, folder: Any = None, **settings: Any) -> Comparison:
    """Test whether systems differ on the same test rows, and write the result and a report.

    Parameters
    ----------
    runs : list of paths
        The systems to compare: folders of runs or sweeps, globs, or files of predictions with the
        columns `label` and `predicted`.
    folder : path, optional
        The folder to write to. By default it is a new folder in outputs/.
    **settings
        The command's settings, as in `metric="macro_f1", alpha=0.01`. With `fail_if_worse=True`,
        the result's `gate.failed` says whether a later system is worse than the first. With
        `average_seeds=True`, runs that differ only in `seed` or `split_seed` count as one system.

    Examples
    --------
    >>> compare(["outputs/tickets", "outputs/tickets"]).pairs[0].significant
    False
    """
    config = RunConfig.of("compare", settings | {"runs": runs})
    request = config.compare
    options = ReadOptions(label_separator=request.label_separator, encoding=request.encoding)
    folder = run_folder.choose(folder, "compare")
    listed = required(request.runs, "runs", "[DIR,DIR]")
    listed = listed if isinstance(listed, list) else [listed]
    paths = _by_unique_name(path for entry in listed for path in _system_paths(entry))
    if len(paths) < 2:
        raise InputError("There must be two or more systems to compare, as in `runs=[DIR,DIR]`.")
    run_folder.refuse_used(folder)
    systems = _read_systems(paths, options, request)
    shown = _names_of_means(paths) if request.average_seeds else {name: name for name in paths}
    metric: str = request.metric
    are_ordered = all(system.order for name, system in systems.items() if paths[name].is_dir())
    uses_default = "metric" not in config.given and not request.fail_if_worse
    if uses_default and are_ordered and any(system.order for system in systems.values()):
        metric = "quadratic_kappa"
    comparison = evaluation.compare(
        [replace(system, name=shown[name]) for name, system in systems.items()],
        metric=metric,
        label=request.label,
        fail_if_worse=request.fail_if_worse,
        average_seeds=request.average_seeds,
        correction=request.correction,
        alpha=request.alpha,
        **config.scoring.arguments,
    )
    comparison.notes.extend(_notes_on_means(shown))
    _add_texts(comparison.changes, systems, paths)
    tables = []
    if comparison.data_sets:
        trained = {shown[name]: _training_settings(path) for name, path in paths.items()}
        comparison = replace(comparison, data_sets=data_sets.of_comparison(comparison, trained))
        tables = [run_folder.LATEX, run_folder.MARKDOWN]
    with run_folder.claiming(
        folder, run_folder.to_yaml(config), also=[run_folder.CHANGES, *tables]
    ):
        if comparison.data_sets:
            write_paper_tables(folder, [paper.of_data_sets(comparison.data_sets)])
        with replacing(folder / run_folder.REPORT) as draft:
            write_comparison_report(draft, comparison)
        with open_csv(folder / run_folder.CHANGES, _CHANGES_HEADER) as writer:
            writer.write_rows(
                (changes.baseline, changes.system, kind, *row)
                for changes in comparison.changes
                for kind, rows in (("fixed", changes.fixed), ("broken", changes.broken))
                for row in rows
            )
        run_folder.write_json(folder / run_folder.COMPARISON, comparison.to_dict())
    return comparison


def write_paper_tables(folder: Path, tables: list[paper.PaperTable]) -> None:
    """Write the tables to table.tex and table.md in the folder."""
    for name, render in (run_folder.LATEX, paper.latex), (run_folder.MARKDOWN, paper.markdown):
        with replacing(folder / name) as draft:
            text = "\n".join(map(render, tables))
            draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def _system_paths(name: str) -> Iterator[Path]:
    """Yield the run folders and prediction files that one entry of `runs` stands for.

    A sweep's folder stands for all of its jobs, and a run's model folder stands for the run.
    """
    for path in find_paths(name):
        if path.name == run_folder.MODEL and (path.parent / run_folder.PREDICTIONS).is_file():
            yield path.parent
        elif not path.is_dir() or (path / run_folder.PREDICTIONS).is_file():
            yield path
        elif (path / run_folder.SUMMARY).is_file():
            folders = (file.parent for file in path.rglob(run_folder.PREDICTIONS))
            jobs = (job for job in folders if job.name.partition("-")[0] != BEST)
            yield from sorted(jobs, key=lambda job: (len(str(job)), job))  # 9 comes before 10.
        else:
            raise InputError(
                f"{path} has no {run_folder.PREDICTIONS}. Give the folder of a finished train or "
                "evaluate run that had test rows, or a file with label and predicted columns."
            )


def _by_unique_name(paths: Iterable[Path]) -> dict[str, Path]:
    """Name each system by its path. A path that is listed again gets a suffix such as " (2)"."""
    named = {}
    seen: Counter[Path] = Counter()
    for path in paths:
        seen[path] += 1
        named[str(path) if seen[path] == 1 else f"{path} ({seen[path]})"] = path
    return named


def _names_of_means(paths: dict[str, Path]) -> dict[str, str]:
    """Map each system's name to the name of the average that it joins under `average_seeds`.

    Runs that differ only in their seeds all map to one name, such as "outputs/a (3 seeds)". Any
    other run, or a file of predictions, keeps its own name.
    """
    groups: dict[Hashable, list[str]] = {}
    for name, path in paths.items():
        settings = _training_settings(path)
        unseeded = tuple(item for item in settings.items() if item[0] not in SEEDS)
        # The config of an evaluate run does not say how its model was trained.
        is_trained = unseeded and (path / run_folder.MODEL).is_dir()
        groups.setdefault(unseeded if is_trained else name, []).append(name)
    means: dict[str, str] = {}
    for names in groups.values():
        mean = names[0] if len(names) == 1 else f"{names[0]} ({len(names)} seeds)"
        means |= dict.fromkeys(names, mean)
    if len(groups) < 2:
        raise InputError(
            "These runs differ only in their seeds, so with `average_seeds` they are one system. "
            "Add the runs of another system to `runs`, or leave `average_seeds` unset."
        )
    return means


def _notes_on_means(means: dict[str, str]) -> list[str]:
    """Return a sentence for each seed-averaged system, listing the runs that it averages."""
    runs: dict[str, list[str]] = {}
    for name, mean in means.items():
        runs.setdefault(mean, []).append(name)
    return [
        f"{mean} is the mean of {listing(names, 10)}."
        for mean, names in runs.items()
        if len(names) > 1
    ]


def _read_systems(
    paths: dict[str, Path], options: ReadOptions, request: CompareSettings
) -> dict[str, System]:
    named = slice_columns(request.slices)
    slices = named if request.fail_if_worse else None
    systems = {
        name: read_system(name, paths[name], options, request.group, slices) for name in paths
    }
    if request.group and not any(system.groups for system in systems.values()):
        raise InputError(f'`group` names "{request.group}", but no system has that column.')
    available = {normalize_name(column) for system in systems.values() for column in system.slices}
    for column in named:
        if normalize_name(column) not in available:
            raise InputError(
                f'`slices` names "{column}", but no system has that column. A run has only the '
                "columns that `slices` named when it was trained or evaluated."
            )
    if request.slices is not None:
        for system in systems.values():
            if system.texts:
                system.slices.setdefault(TEXT_LENGTH, text_lengths(system.texts))
    return systems


def _training_settings(path: Path) -> dict[str, str]:
    """Return a run's settings as text, by their command-line keys, or {} if it has no config."""
    if (config := run_folder.config_of(path)) is None:
        return {}
    values = config.by_name()
    return {key.removesuffix(".name"): str(values[name]) for name, key in keys("train").items()}


def read_system(
    name: str,
    path: Path,
    options: ReadOptions | None = None,
    group: str | None = None,
    slices: Iterable[str] | None = None,
) -> System:
    """Read a `System` from a run's folder, or from another system's file of predictions.

    For a file, `options`, `group` and the column names in `slices` say how to read it. For a run,
    only whether `slices` is None matters: if not, the slice columns that the run saved are read.
    """
    source = target = order = None
    n_labels = 0
    if path.is_dir():
        read = read_predictions(
            path / run_folder.PREDICTIONS, slices=None if slices is None else ()
        )
        # These facts are optional. metrics.json may be missing, and most runs have no target.
        with suppress(OSError, ValueError, LookupError, TypeError):
            metrics = json.loads((path / run_folder.METRICS).read_bytes())
            n_labels = len(metrics["data"]["labels"])
            source = metrics["data"]["test_source"]
            order = metrics["data"]["labels"] if metrics["data"].get("ordered") else None
            target = metrics["target"]["metric"], metrics["target"]["label"]
    else:
        read = read_predictions(path, options, group, slices)
    return System(
        name,
        read.labels,
        read.predicted,
        text_hashes=read.text_hashes,
        groups=read.groups,
        texts=read.texts,
        source=source,
        slices=read.slices,
        target=target,
        n_labels=n_labels,
        order=order,
    )


def _add_texts(
    all_changes: list[Changes], systems: dict[str, System], paths: dict[str, Path]
) -> None:
    """Fill in the texts of the rows that a system fixed or broke relative to its baseline.

    A run saves only hashes of its test texts, so the texts are read again from the baseline's data
    files. `all_changes` is modified in place.
    """
    row_lists: dict[str, list[list[ChangedRow]]] = {}
    for changes in all_changes:
        row_lists.setdefault(changes.baseline, []).extend([changes.fixed, changes.broken])
    for baseline, lists in row_lists.items():
        hashes = systems[baseline].text_hashes
        if not hashes or not paths[baseline].is_dir():
            continue
        wanted = {hashes[changed.row] for rows in lists for changed in rows}
        texts = texts_by_hash(paths[baseline], wanted)
        for rows in lists:
            for place, changed in enumerate(rows):
                rows[place] = changed._replace(text=texts.get(hashes[changed.row], changed.text))
