"""Write a run's report, and the card of the model that it trained."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from textclf_torch._core.atomic import replacing
from textclf_torch._core.formatting import listing
from textclf_torch.explanations.terms import top_terms
from textclf_torch.model.card import card
from textclf_torch.model.card_sections import file_name
from textclf_torch.model.files import CARD, MODEL
from textclf_torch.report import RunReport, write_run_report
from textclf_torch.runs import run_folder
from textclf_torch.runs.results.mistakes import IN_MEMORY, WorstMistakes
from textclf_torch.runs.results.summary import TARGET
from textclf_torch.runs.results.targets import target_scores
from textclf_torch.runs.results.trained import Trained
from textclf_torch.settings.data import DataSettings
from textclf_torch.settings.run_config import RunConfig

if TYPE_CHECKING:
    from textclf_torch.runs.results.run import Run


def write_pages(
    trained: Trained,
    config: RunConfig,
    run: "Run",
    worst: WorstMistakes,
) -> None:
    model, scoring = trained.model, config.scoring
    terms = top_terms(model, scoring.top_terms) if scoring.top_terms else {}
    activity = "Training" if config.command == "train" else "Evaluation"
    report = RunReport(
        title=f"{activity} on {_data_name(config.data)}",
        facts={title: text for title, text in run.facts.items() if title != TARGET},
        evaluation=run.evaluation,
        train_counts=trained.train_counts if trained.train_rows else {},
        curves=model.result.curves,
        folds=trained.cv.folds if trained.cv else (),
        top_terms=terms if any(terms.values()) else {},
        mistakes=worst.explained(),
        notes=run.metrics["warnings"],
        search=run.metrics.get("search", {}).get("tried", ()),
        shares=run.shares,
        targets=target_scores(model, run.evaluation),
        thresholds=worst.thresholds.result(run.evaluation) if run.evaluation else None,
    )
    with replacing(run.folder / run_folder.REPORT) as draft:
        write_run_report(draft, report)
    if config.command == "train":
        with replacing(run.folder / MODEL / CARD) as draft:
            draft.write_bytes(card(model, run.metrics, _file_names(config.data)))


def _file_names(data: DataSettings) -> dict[str, str]:
    """Name the source of each kind of rows, without the folders of this machine."""
    if data.newsgroups:
        return dict.fromkeys(("train", "test"), _data_name(data))
    names = {} if data.train else {"train": _data_name(data)}
    for role in "train", "validation", "test":
        if source := getattr(data, role):
            paths = source if isinstance(source, list) else [source]
            in_memory = paths[0].endswith(IN_MEMORY)
            names[role] = "a table in memory" if in_memory else listing([*map(file_name, paths)], 3)
    return names


def _data_name(data: DataSettings) -> str:
    if data.newsgroups:
        return "20 Newsgroups"
    sources = data.train, data.test, data.unlabelled, data.label_names
    if not (name := next(filter(None, sources), None)):
        return "the bundled sample"
    path = Path(name[0] if isinstance(name, list) else name)
    if path.name.endswith(IN_MEMORY):
        return "a table in memory"
    # A name such as train.csv does not say which data set this is.
    short = f"{path.parent.name}/{path.name}" if re.match(r"train|test", path.name) else path.name
    return f"{short} and {len(name) - 1} more" if isinstance(name, list) and name[1:] else short
