"""Test whether a sweep's winner is really the best. Held-out rows chose it, and test rows judge."""

import shlex
from pathlib import Path
from typing import Any

from textclf_torch._core.formatting import count_of, listing
from textclf_torch.evaluation import System
from textclf_torch.evaluation.comparing import data_sets, seeds
from textclf_torch.evaluation.comparing.significance import adjust_p_values
from textclf_torch.evaluation.formatting import p_text, score_title
from textclf_torch.evaluation.intervals import Bootstrap, Interval
from textclf_torch.report.comparison_pages import Winner
from textclf_torch.runs.comparison import read_system
from textclf_torch.runs.sweeps.ranking import Configuration, by_data_set


def add_tests(settings: list[Configuration]) -> None:
    """Add intervals and p-values to the ranked settings, with one correction over all data sets."""
    tests = [test for group in by_data_set(settings) for test in _tests(group)]
    p_values = adjust_p_values([p for *_, p in tests], "holm")
    for (setting, gap, _), p in zip(tests, p_values, strict=True):
        real = p < _alpha(setting)
        setting.p, setting.worse, setting.better = p, real and gap < 0, real and gap > 0


def _tests(settings: list[Configuration]) -> list[tuple[Configuration, float, float]]:
    """Return each setting that can be tested, its score minus the best one's, and the p-value."""
    chosen, tests = settings[0], []
    bootstrap, key = Bootstrap(**chosen.jobs[0].bootstrap), chosen.tested
    best_systems = _systems(chosen)
    for index, setting in enumerate(settings):
        systems = _systems(setting) if index else best_systems
        setting.intervals = {
            metric: Interval(*ends) for metric, ends in setting.jobs[0].intervals.items()
        }
        if len(systems) > 1 and setting.intervals:
            setting.intervals = seeds.mean_intervals(list(systems.values()), bootstrap)
        shared = [seed for seed in best_systems if seed in systems]
        if index and shared and not chosen.jobs[0].ranked_on_test:
            sides = [best_systems[seed] for seed in shared], [systems[seed] for seed in shared]
            if (p := seeds.paired_p(*sides, key.removeprefix("test_"), bootstrap)) is not None:
                own, best = (
                    sum(job.scores[key] for job in one.jobs if job.seeds in shared)
                    for one in (setting, chosen)
                )
                tests.append((setting, own - best, p))
    return tests


def _systems(setting: Configuration) -> dict[Any, System]:
    """Return the test predictions of each seed."""
    tested = (job for job in setting.jobs if "test_accuracy" in job.scores)
    return {job.seeds: read_system(str(job.number), Path(job.folder)) for job in tested}


def winners(settings: list[Configuration], swept: list[str]) -> list[Winner]:
    """Return the best job of each data set, unless the sweep is only over data sets."""
    sets, found = by_data_set(settings), []
    for chosen, *others in sets if len(sets) < len(settings) or len(sets) == 1 else ():
        best, first = (
            chosen.jobs[0],
            " (the first seed of the best setting)" * bool(chosen.jobs[1:]),
        )
        data = " ".join(f"{key}={value}" for key, value in chosen.data_set if key in swept)
        heading = f"{f'Best on {data}' if data else 'Best'}: job {best.number}{first}"
        overrides = shlex.join(one for one in best.overrides if not one.startswith("sweep"))
        verdict, clear = _verdict(chosen, others, swept), all(one.worse for one in others)
        found.append(Winner(heading, best.folder, overrides or "(none)", verdict, clear))
    return found


def _verdict(chosen: Configuration, others: list[Configuration], swept: list[str]) -> str:
    if not others:
        return ""
    if chosen.tested not in chosen.jobs[0].scores:
        return "There are no test rows, so its lead may be chance."
    if chosen.jobs[0].ranked_on_test:
        return "The test rows are the validation rows that chose it, so they cannot test its lead."

    def names(settings: list[Configuration]) -> str:
        shown = [_name(one, swept) + (f" ({p_text(one.p)})" if one.p else "") for one in settings]
        return listing(shown, 3)

    better = [one for one in others if one.better]
    close = [one for one in others if one.worse is False and not one.better]
    untested = [one for one in others if one.p is None]
    score, n_worse = title_of(chosen.tested), sum(bool(one.worse) for one in others)
    if n_worse == len(others):
        return f"Its lead is real: its {score} is significantly higher than every other setting's."
    sentences = {
        f"Its lead did not hold: {score} is significantly higher with {names(better)}.": better,
        f"Its lead may be chance: {score} is not significantly lower with {names(close)}.": close,
        f"It is significantly better than {count_of(n_worse, 'other setting')}.": n_worse,
        f"It could not be tested against {names(untested)}, since the test rows differ or the "
        "resamples are too few.": untested,
    }
    return " ".join(sentence for sentence, applies in sentences.items() if applies)


def over_data_sets(
    settings: list[Configuration], swept: list[str]
) -> data_sets.DataSetTable | None:
    """Return the table of settings by data sets, if there are several of each."""
    sets = by_data_set(settings)
    if not 1 < len(sets) < len(settings):
        return None
    columns, scores = [], []
    for chosen, *others in sets:
        has_test = all(chosen.tested in one.jobs[0].scores for one in (chosen, *others))
        scores.append(key := chosen.tested if has_test else chosen.ranked_by)
        tested = [one for one in others if one.p is not None]
        beaten = any(one.better for one in tested) if tested else None
        flags = [(chosen, beaten), *((one, one.worse) for one in others)]
        columns.append(
            {
                _name(one, swept): data_sets.Cell(one.mean(key), worse)
                for one, worse in flags
                if key in one.jobs[0].scores
            }
        )
    names = data_sets.data_set_names([dict(group[0].data_set) for group in sets])
    if len(set(scores)) > 1:
        names = [f"{name} ({title_of(key)})" for name, key in zip(names, scores, strict=True)]
    caption = (
        f"Scores are {' or '.join(dict.fromkeys(map(title_of, scores)))}. ↓ Significantly worse, "
        "in two-sided paired tests between each data set's chosen setting and its others, at "
        f"{_alpha(settings[0]):.3g} with Holm's correction over all data sets."
    )
    return data_sets.data_set_table(names, columns, caption)


def title_of(key: str) -> str:
    return score_title(key).replace("cv ", "cross-validated ")


def _name(setting: Configuration, swept: list[str]) -> str:
    """Name a setting by the values that were swept, apart from those that choose the data set."""
    own = (one for one in setting.values.items() if one[0] in swept and one not in setting.data_set)
    return " ".join(map("=".join, own)) or "(defaults)"


def _alpha(setting: Configuration) -> float:
    return float(1 - setting.jobs[0].bootstrap["confidence"])
