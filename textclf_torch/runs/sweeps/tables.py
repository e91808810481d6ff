"""Write a sweep's tables and its report."""

from pathlib import Path
from typing import Any

from textclf_torch._core.atomic import replacing
from textclf_torch.data.writers.safe_csv import open_csv
from textclf_torch.evaluation.formatting import interval_text
from textclf_torch.report import charts, paper
from textclf_torch.report.comparison_pages import write_sweep_report
from textclf_torch.runs import run_folder
from textclf_torch.runs.comparison import write_paper_tables
from textclf_torch.runs.sweeps import verdicts
from textclf_torch.runs.sweeps.ranking import Configuration, by_data_set, with_ranks
from textclf_torch.runs.sweeps.verdicts import title_of


def write_tables(
    folder: Path, settings: list[Configuration], swept: list[str], notes: list[str]
) -> None:
    """Write a row for each of the ranked and tested `settings`."""
    rows = [_record(rank, one, swept) for rank, one in with_ranks(settings)]
    header = list(dict.fromkeys(key for row in rows for key in row))
    with open_csv(folder / run_folder.SETTINGS, header) as writer:
        writer.write_rows(map(row.get, header) for row in rows)
    table, data_sets = _table(settings, swept), verdicts.over_data_sets(settings, swept)
    write_paper_tables(folder, [table, *([paper.of_data_sets(data_sets)] if data_sets else [])])
    plots = {
        key: charts.score_plot(
            [(one.values.get(key, ""), one.score, one.std(one.ranked_by) or 0) for one in settings]
        )
        for key in swept
    }
    with replacing(folder / run_folder.REPORT) as draft:
        score, winners = title_of(settings[0].ranked_by), verdicts.winners(settings, swept)
        write_sweep_report(draft, table, plots, score, notes, winners, data_sets)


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
    chosen, key = settings[0], settings[0].tested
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
    header = [*swept, *map(title_of, held_out + tests)]
    return paper.PaperTable(header, rows, len(swept), _caption(settings, rows, bool(bold)), bold)


def _caption(settings: list[Configuration], rows: list[list[str]], has_bold: bool) -> str:
    chosen, marks = settings[0], {cell[-1:] for row in rows for cell in row[-2:]}
    level = chosen.jobs[0].bootstrap["confidence"]
    counts = sorted({len(setting.jobs) for setting in settings})
    n_seeds = " to ".join(dict.fromkeys(map(str, (counts[0], counts[-1]))))
    sentences = {
        "Each data set is ranked separately.": len(by_data_set(settings)) > 1,
        f"The setting in bold was chosen by {title_of(chosen.ranked_by)}.": has_bold,
        f"Scores are means over {n_seeds} seeds, and ± is their standard deviation.": counts != [1],
        f"Brackets are {100 * level:g}% bootstrap intervals.": chosen.intervals,
        f"† Not significantly worse than the chosen setting in {title_of(chosen.tested)}, by "
        f"a two-sided paired test at {1 - level:.3g} with Holm's correction.": "†" in marks,
        "‡ Not tested, because the test rows differ or are the validation rows, or because the "
        "resamples are too few.": "‡" in marks,
    }
    return " ".join(sentence for sentence, applies in sentences.items() if applies)
