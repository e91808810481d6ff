"""The compare command: run paired tests on the predictions of runs or of other systems."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from textclf_torch import evaluation
from textclf_torch._core.atomic import replacing
from textclf_torch.data import ReadOptions
from textclf_torch.data.predictions import read_predictions
from textclf_torch.data.readers.request import normalize_name
from textclf_torch.data.sources import find_paths
from textclf_torch.data.writers.safe_csv import open_csv
from textclf_torch.errors import InputError
from textclf_torch.evaluation import Comparison, System
from textclf_torch.evaluation.comparing import data_sets
from textclf_torch.evaluation.results import ChangedRow, Changes
from textclf_torch.evaluation.slicing import text_lengths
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

_CHANGES_HEADER = ("baseline", "system", "change", *ChangedRow._fields)


def compare(runs: Any = None, folder: Any = None, **settings: Any) -> Comparison:
    """Test whether systems differ on the same test rows, and write the result and a report.

    Parameters
    ----------
    runs : list of paths
        Folders of runs or sweeps, globs, or files with label and predicted columns.
    folder : path, optional
        The folder to write to. By default it is a new folder in outputs/.
    **settings
        The command's settings, as in `metric="macro_f1", alpha=0.01`. With `fail_if_worse=True`,
        the result's `gate.failed` says whether a later system is worse than the first.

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
    paths = _by_unique_name(path for one in listed for path in _system_paths(one))
    if len(paths) < 2:
        raise InputError("There must be two or more systems to compare, as in `runs=[DIR,DIR]`.")
    run_folder.refuse_used(folder)
    systems = _read_systems(paths, options, request)
    comparison = evaluation.compare(
        systems.values(),
        metric=request.metric,
        label=request.label,
        fail_if_worse=request.fail_if_worse,
        correction=request.correction,
        alpha=request.alpha,
        **config.scoring.arguments,
    )
    _add_texts(comparison.changes, systems, paths)
    tables = []
    if comparison.data_sets:
        trained = {name: _training_settings(path) for name, path in paths.items()}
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
                (one.baseline, one.system, change, *row)
                for one in comparison.changes
                for change, rows in (("fixed", one.fixed), ("broken", one.broken))
                for row in rows
            )
        run_folder.write_json(folder / run_folder.COMPARISON, comparison.to_dict())
    return comparison


def write_paper_tables(folder: Path, tables: list[paper.PaperTable]) -> None:
    for name, render in (run_folder.LATEX, paper.latex), (run_folder.MARKDOWN, paper.markdown):
        with replacing(folder / name) as draft:
            text = "\n".join(map(render, tables))
            draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def _system_paths(name: str) -> Iterator[Path]:
    """Yield the run folders and files that an entry of `runs` names. A sweep yields its jobs."""
    for path in find_paths(name):
        if path.name == run_folder.MODEL and (path.parent / run_folder.PREDICTIONS).is_file():
            yield path.parent
        elif not path.is_dir() or (path / run_folder.PREDICTIONS).is_file():
            yield path
        elif (path / run_folder.SUMMARY).is_file():
            jobs = (file.parent for file in path.rglob(run_folder.PREDICTIONS))
            yield from sorted(jobs, key=lambda job: (len(str(job)), job))  # 9 comes before 10.
        else:
            raise InputError(
                f"{path} has no {run_folder.PREDICTIONS}. Give the folder of a finished train or "
                "evaluate run that had test rows, or a file with label and predicted columns."
            )


def _by_unique_name(paths: Iterable[Path]) -> dict[str, Path]:
    named, seen = {}, Counter[Path]()
    for path in paths:
        seen[path] += 1
        named[str(path) if seen[path] == 1 else f"{path} ({seen[path]})"] = path
    return named


def _read_systems(
    paths: dict[str, Path], options: ReadOptions, request: CompareSettings
) -> dict[str, System]:
    named = slice_columns(request.slices)
    slices = named if request.fail_if_worse else None
    systems = {
        name: read_system(name, paths[name], options, request.group, slices) for name in paths
    }
    if request.group and not any(one.groups for one in systems.values()):
        raise InputError(f'`group` names "{request.group}", but no system has that column.')
    found = {normalize_name(column) for one in systems.values() for column in one.slices}
    for column in named:
        if normalize_name(column) not in found:
            raise InputError(
                f'`slices` names "{column}", but no system has that column. A run has only the '
                "columns that `slices` named when it was trained or evaluated."
            )
    if request.slices is not None:
        for one in systems.values():
            if one.texts:
                one.slices.setdefault(TEXT_LENGTH, text_lengths(one.texts))
    return systems


def _training_settings(path: Path) -> dict[str, str]:
    """Return a run's settings by their keys, or none if it is not a training run."""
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
    """Read a run's predictions, or another system's file, as `read_predictions` does."""
    source, target, n_labels = None, None, 0
    if path.is_dir():
        read = read_predictions(
            path / run_folder.PREDICTIONS, slices=None if slices is None else ()
        )
        with suppress(OSError, ValueError, LookupError, TypeError):  # Old runs lack these keys.
            metrics = json.loads((path / run_folder.METRICS).read_bytes())
            n_labels = len(metrics["data"]["labels"])
            source = metrics["data"]["test_source"]
            target = metrics["target"]["metric"], metrics["target"]["label"]
    else:
        read = read_predictions(path, options, group, slices)
    rows = read.labels, read.predicted, read.text_hashes, read.groups, read.texts
    return System(name, *rows, source, read.slices, target, n_labels)


def _add_texts(changes: list[Changes], systems: dict[str, System], paths: dict[str, Path]) -> None:
    """Fill in the changed rows' texts, from the files that each baseline was tested on."""
    for name in dict.fromkeys(one.baseline for one in changes):
        if paths[name].is_dir() and (hashes := systems[name].text_hashes):
            lists = [rows for c in changes if c.baseline == name for rows in (c.fixed, c.broken)]
            texts = texts_by_hash(paths[name], {hashes[one.row] for rows in lists for one in rows})
            for rows in lists:
                rows[:] = [one._replace(text=texts.get(hashes[one.row], one.text)) for one in rows]
