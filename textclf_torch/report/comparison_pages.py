"""Write the HTML reports of a comparison and of a sweep."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from textclf_torch._core.formatting import count_of
from textclf_torch.evaluation import Comparison
from textclf_torch.evaluation.comparing.results import DataSetTable
from textclf_torch.report import charts
from textclf_torch.report.paper import PaperTable
from textclf_torch.report.rendering import write_page


class Winner(NamedTuple):
    """A sweep's best job on one data set, as the report and the terminal describe that job.

    `overrides` are the command-line settings that reproduce the job. `verdict` says how the job
    compares with the others, and `clear` is true if it is significantly better than all of them.
    `refit` says where the job's settings were trained again with the validation rows, if they were.
    """

    heading: str
    folder: str
    overrides: str
    verdict: str
    clear: bool
    refit: str = ""


def write_comparison_report(path: str | PathLike[str], comparison: Comparison) -> None:
    """Write the report of a result of `compare`."""
    metric = comparison.metric
    test_sets = []
    for systems in comparison.test_sets:
        pairs = [pair for pair in comparison.pairs if pair.test_set == systems[0].test_set]
        scores = []
        for system in systems:
            scores += [system.scores[metric], *system.intervals.get(metric, ())]
        differences = [-0.1, 0.1]  # These keep zero on the axis.
        for pair in pairs:
            differences += [100 * gain for gain in (pair.lead.gain, *(pair.lead.interval or ()))]
        test_sets.append((systems, charts.axis(scores), pairs, charts.axis(differences)))
    title = f"Comparison of {len(comparison.systems)} systems"
    if table := comparison.data_sets:
        title = f"Comparison of {len(table.systems)} systems on {len(table.data_sets)} data sets"
    write_page(
        path,
        "comparison",
        title=title,
        comparison=comparison,
        test_sets=test_sets,
        notes=comparison.notes,
    )


def write_sweep_report(
    path: Path,
    table: PaperTable,
    plots: Mapping[str, charts.ScorePlot],
    score: str,
    notes: Sequence[str],
    winners: Sequence[Winner],
    data_sets: DataSetTable | None,
) -> None:
    """Write a sweep's winners, its tables, and a plot of the score against each swept setting."""
    title = f"Sweep of {count_of(len(table.rows), 'setting')}"
    write_page(
        path,
        "sweep",
        title=title,
        score=score,
        notes=notes,
        table=table,
        plots=plots,
        winners=winners,
        data_sets=data_sets,
    )
