"""Test a sweep's configurations against the best one, and write the tables and the report."""

from pathlib import Path
from typing import Any

from textclf_torch._core.atomic import replacing
from textclf_torch.data.writers.safe_csv import open_csv
from textclf_torch.evaluation import System
from textclf_torch.evaluation.comparing import seeds
from textclf_torch.evaluation.comparing.significance import adjust_p_values
from textclf_torch.evaluation.formatting import interval_text, score_title
from textclf_torch.evaluation.intervals import Bootstrap, Interval
from textclf_torch.report import charts, paper
from textclf_torch.report.comparison_pages import write_sweep_report
from textclf_torch.runs import run_folder
from textclf_torch.runs.comparison import read_system
from textclf_torch.runs.sweeps.ranking import Configuration, by_data_set, with_ranks


def write_tables(
    folder: Path, settings: list[Configuration], swept: list[str], notes: list[str]
) -> None:
    """Add intervals and p-values to the ranked `settings`, and write a row for each of them."""
    for group in by_data_set(settings):
        _test_against_best(group)
    rows = [_record(rank, one, swept) for rank, one in with_ranks(settings)]
    header = list(dict.fromkeys(key for row in rows for key in row))
    with open_csv(folder / run_folder.SETTINGS, header) as writer:
        writer.write_rows(map(row.get, header) for row in rows)
    table = _table(settings, swept)
    for name, render in (run_folder.LATEX, paper.latex), (run_folder.MARKDOWN, paper.markdown):
        with replacing(folder / name) as draft:
            draft.write_text(render(table), encoding="utf-8", errors="backslashreplace")
    plots = {
        key: charts.score_plot(
            [(one.values.get(key, ""), one.score, one.std(one.ranked_by) or 0) for one in settings]
        )
        for key in swept
    }
    with replacing(folder / run_folder.REPORT) as draft:
        write_sweep_report(draft, table, plots, _title(settings[0].ranked_by), notes)


def _test_against_best(settings: list[Configuration]) -> None:
    chosen = settings[0]
    bootstrap, key = Bootstrap(**chosen.jobs[0].bootstrap), _tested_key(chosen)
    best_systems, p_values = _systems(chosen), {}
    for index, setting in enumerate(settings):
        systems = _systems(setting) if index else best_systems
        setting.intervals = {
            metric: Interval(*ends) for metric, ends in setting.jobs[0].intervals.items()
        }
        if len(systems) > 1 and setting.intervals:
            setting.intervals = seeds.mean_intervals(list(systems.values()), bootstrap)
        if index and (shared := [seed for seed in best_systems if seed in systems]):
            sides = [best_systems[seed] for seed in shared], [systems[seed] for seed in shared]
            p_values[index] = seeds.paired_p(*sides, key.removeprefix("test_"), bootstrap)
    tested = {index: p for index, p in p_values.items() if p is not None}
    for index, p in zip(tested, adjust_p_values(list(tested.values()), "holm"), strict=True):
        lower = settings[index].mean(key) < chosen.mean(key)
        settings[index].p, settings[index].worse = p, lower and p < 1 - bootstrap.confidence


def _systems(setting: Configuration) -> dict[Any, System]:
    """Return the test predictions of each seed."""
    tested = (job for job in setting.jobs if "test_accuracy" in job.scores)
    return {job.seeds: read_system(str(job.number), Path(job.folder)) for job in tested}


def _tested_key(chosen: Configuration) -> str:
    return f"test_{chosen.ranked_by.partition('_')[2]}"


def _record(rank: int, setting: Configuration, swept: list[str]) -> dict[str, Any]:
    record: dict[str, Any] = {"rank": rank, **{key: setting.values.get(key) for key in swept}}
    record |= {"seeds": len(setting.jobs), "ranked_by": setting.ranked_by, "score": setting.score}
    record["score_std"] = setting.std(setting.ranked_by)
    for key in setting.jobs[0].scores:
        record |= {key: setting.mean(key), f"{key}_std": setting.std(key)}
        if key.startswith("test_"):
            low, high = setting.intervals.get(key.removeprefix("test_"), (None, None))
            record |= {f"{key}_low": low, f"{key}_high": high}
    jobs = [job.number for job in setting.jobs]
    return record | {"p_adjusted": setting.p, "significantly_worse": setting.worse, "jobs": jobs}


def _table(settings: list[Configuration], swept: list[str]) -> paper.PaperTable:
    chosen, key = settings[0], _tested_key(settings[0])
    shown = dict.fromkeys([key, "test_accuracy" if key == "test_macro_f1" else "test_macro_f1"])
    tests = [one for one in shown if any(one in setting.jobs[0].scores for setting in settings)]
    held_out = list(dict.fromkeys(setting.ranked_by for setting in settings))

    def cell(setting: Configuration, key: str) -> str:
        if key not in setting.jobs[0].scores:
            return ""
        if key in tests:
            after = interval_text(setting.intervals.get(key.removeprefix("test_")))
        else:
            after = "" if (std := setting.std(key)) is None else f"± {std:.3f}"
        return f"{setting.mean(key):.3f} {after}".strip()

    rows = [
        [*(one.values.get(key, "") for key in swept), *(cell(one, k) for k in held_out + tests)]
        for one in settings
    ]
    ranks = [rank for rank, _ in with_ranks(settings)]
    for row, setting, rank in zip(rows, settings, ranks, strict=True):
        if rank > 1 and key in setting.jobs[0].scores and key in chosen.jobs[0].scores:
            row[-len(tests)] += {False: " †", None: " ‡", True: ""}[setting.worse]
    # A data set's best row is bold if there is a runner-up, or if the table has no other row.
    bold = [0] if len(rows) == 1 else [row - 1 for row, rank in enumerate(ranks) if rank == 2]
    header = [*swept, *map(_title, held_out + tests)]
    return paper.PaperTable(header, rows, len(swept), _caption(settings, rows, bool(bold)), bold)


def _caption(settings: list[Configuration], rows: list[list[str]], has_bold: bool) -> str:
    chosen, marks = settings[0], {cell[-1:] for row in rows for cell in row[-2:]}
    level = chosen.jobs[0].bootstrap["confidence"]
    counts = sorted({len(setting.jobs) for setting in settings})
    n_seeds = " to ".join(dict.fromkeys(map(str, (counts[0], counts[-1]))))
    sentences = {
        "Each data set is ranked separately.": len(by_data_set(settings)) > 1,
        f"The setting in bold was chosen by {_title(chosen.ranked_by)}.": has_bold,
        f"Scores are means over {n_seeds} seeds, and ± is their standard deviation.": counts != [1],
        f"Brackets are {100 * level:g}% bootstrap intervals.": chosen.intervals,
        f"† Not significantly worse than the chosen setting in {_title(_tested_key(chosen))}, by "
        f"a two-sided paired test at {1 - level:.3g} with Holm's correction.": "†" in marks,
        "‡ Not tested, because the test rows differ or the resamples are too few.": "‡" in marks,
    }
    return " ".join(sentence for sentence, applies in sentences.items() if applies)


def _title(key: str) -> str:
    return score_title(key).replace("cv ", "cross-validated ")
