"""Write a sweep's settings.csv, table.tex, table.md and report.html."""

from pathlib import Path
from typing import Any

from textclf_torch._core.files import replacing
from textclf_torch.data.writers.text import open_csv
from textclf_torch.evaluation.formatting import interval_text
from textclf_torch.report import charts, paper
from textclf_torch.report.comparison_pages import write_sweep_report
from textclf_torch.runs import run_folder
from textclf_torch.runs.comparison import write_paper_tables
from textclf_torch.runs.sweeps.ranking import (
    Configuration,
    by_data_set,
    over_data_sets,
    title_of,
    winners,
    with_ranks,
)

# The mark after a test score, by whether the configuration is significantly worse than the winner.
_MARKS = {True: "", False: " †", None: " ‡"}


def write_tables(
    folder: Path, configurations: list[Configuration], swept: list[str], notes: list[str]
) -> None:
    """Write the tables and the report, once the configurations are ranked and tested.

    `swept` has the keys of the settings that vary between the configurations.
    """
    rows = [
        _csv_row(rank, configuration, swept) for rank, configuration in with_ranks(configurations)
    ]
    header = list(dict.fromkeys(key for row in rows for key in row))
    with open_csv(folder / run_folder.SETTINGS, header) as writer:
        writer.write_rows(map(row.get, header) for row in rows)
    table = _paper_table(configurations, swept)
    data_sets = over_data_sets(configurations, swept)
    write_paper_tables(folder, [table, paper.of_data_sets(data_sets)] if data_sets else [table])
    plots = {key: _score_plot(configurations, key) for key in swept}
    with replacing(folder / run_folder.REPORT) as draft:
        score = title_of(configurations[0].ranked_by)
        best = winners(configurations, swept)
        write_sweep_report(draft, table, plots, score, notes, best, data_sets)


def _csv_row(rank: int, configuration: Configuration, swept: list[str]) -> dict[str, Any]:
    row: dict[str, Any] = {
        "rank": rank,
        **{key: configuration.values.get(key) for key in swept},
        "seeds": len(configuration.jobs),
        "ranked_by": configuration.ranked_by,
        "score": configuration.score,
        "score_std": configuration.std(configuration.ranked_by),
    }
    for key in configuration.jobs[0].scores:
        row |= {key: configuration.mean(key), f"{key}_std": configuration.std(key)}
        if key.startswith("test_"):
            low, high = configuration.intervals.get(key.removeprefix("test_"), (None, None))
            row |= {f"{key}_low": low, f"{key}_high": high}
    return row | {
        "p_adjusted": configuration.p,
        "significantly_worse": configuration.worse,
        "jobs": [job.number for job in configuration.jobs],
    }


def _score_plot(configurations: list[Configuration], key: str) -> charts.ScorePlot:
    """Plot the ranking score, and its spread over seeds, against the values of one setting."""
    points = []
    for configuration in configurations:
        spread = configuration.std(configuration.ranked_by) or 0
        points.append((configuration.values.get(key, ""), configuration.score, spread))
    return charts.score_plot(points)


def _paper_table(configurations: list[Configuration], swept: list[str]) -> paper.PaperTable:
    """Return a row for each configuration: its swept values, ranking score and two test scores."""
    winner = configurations[0]
    tested = winner.tested
    second = "test_accuracy" if tested == "test_macro_f1" else "test_macro_f1"
    available = {key for configuration in configurations for key in configuration.jobs[0].scores}
    test_keys = [key for key in (tested, second) if key in available]
    held_out_keys = list(dict.fromkeys(configuration.ranked_by for configuration in configurations))
    keys = held_out_keys + test_keys

    rows, bold = [], []
    for index, (rank, configuration) in enumerate(with_ranks(configurations)):
        row = [configuration.values.get(key, "") for key in swept]
        row += [_score_cell(configuration, key) for key in keys]
        if rank > 1 and tested in configuration.jobs[0].scores and tested in winner.jobs[0].scores:
            row[-len(test_keys)] += _MARKS[configuration.worse]
        rows.append(row)
        # A data set's winner is bold only if it had a runner-up to beat.
        if rank == 2:
            bold.append(index - 1)
    if len(rows) == 1:
        bold = [0]
    caption = _caption(configurations, rows, bool(bold))
    return paper.PaperTable([*swept, *map(title_of, keys)], rows, len(swept), caption, bold)


def _score_cell(configuration: Configuration, key: str) -> str:
    """Format a test score with its interval, or a held-out score with its spread over seeds."""
    if key not in configuration.jobs[0].scores:
        return ""
    if key.startswith("test_"):
        spread = interval_text(configuration.intervals.get(key.removeprefix("test_")))
    else:
        std = configuration.std(key)
        spread = "" if std is None else f"± {std:.3f}"
    return f"{configuration.mean(key):.3f} {spread}".strip()


def _caption(configurations: list[Configuration], rows: list[list[str]], has_bold: bool) -> str:
    """Explain the bold type, the brackets and the marks that the table's `rows` contain."""
    winner = configurations[0]
    level = winner.jobs[0].bootstrap["confidence"]
    marks = {cell[-1:] for row in rows for cell in row[-2:]}
    counts = [len(configuration.jobs) for configuration in configurations]
    sentences = []
    if len(by_data_set(configurations)) > 1:
        sentences.append("Each data set is ranked separately.")
    if has_bold:
        sentences.append(f"The setting in bold was chosen by {title_of(winner.ranked_by)}.")
    if max(counts) > 1:
        n_seeds = max(counts) if min(counts) == max(counts) else f"{min(counts)} to {max(counts)}"
        sentences.append(
            f"Scores are means over {n_seeds} seeds, and ± is their standard deviation."
        )
    if winner.intervals:
        sentences.append(f"Brackets are {100 * level:g}% bootstrap intervals.")
    if "†" in marks:
        sentences.append(
            f"† Not significantly worse than the chosen setting in {title_of(winner.tested)}, by "
            f"a two-sided paired test at {1 - level:.3g} with Holm's correction."
        )
    if "‡" in marks:
        sentences.append(
            "‡ Not tested, because the test rows differ or are also the validation rows, or "
            "because there are too few resamples."
        )
    return " ".join(sentences)
