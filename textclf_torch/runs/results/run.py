"""Test a model, gather a `RunResult`, and write it as metrics.json, a report and a model card."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from textclf_torch._core.compiling import clock
from textclf_torch._core.files import replacing
from textclf_torch._core.formatting import ResultTable
from textclf_torch.data import Corpus
from textclf_torch.evaluation import Evaluation, encode, quick_scores
from textclf_torch.evaluation.ordinal import quick_ordinal_scores
from textclf_torch.evaluation.sections import Medium, Section, as_text
from textclf_torch.explanations.terms import top_terms
from textclf_torch.features.base import Inputs
from textclf_torch.model.card import run_card
from textclf_torch.model.files import CARD, MODEL
from textclf_torch.model.model import Model
from textclf_torch.model.run_result import ClassShare, FoldScores, RowCounts, RunResult
from textclf_torch.model.wording import describe
from textclf_torch.report.run_page import write_result_report
from textclf_torch.runs import run_folder
from textclf_torch.runs.messages import respell_settings
from textclf_torch.runs.results.larger_model import LargerModel
from textclf_torch.runs.results.scoring import Scorer
from textclf_torch.runs.results.source_names import (
    data_set_name,
    file_names_by_role,
    path_as_typed,
)
from textclf_torch.runs.results.tensorboard import log_results
from textclf_torch.runs.results.texts_to_label import Pool, write_from_pool
from textclf_torch.runs.rows.dataset import weights_of
from textclf_torch.runs.rows.sources import source_id
from textclf_torch.settings.data import DataSettings
from textclf_torch.settings.run_config import RunConfig
from textclf_torch.solvers.tracking import TensorBoardTracker

_EXAMPLES_PER_LABEL = 3


@dataclass(frozen=True)
class Trained:
    """What train and evaluate pass to `write_results`: a model, and batches of its test rows.

    `train_rows` and the fields after it describe the training, so evaluate leaves them unset.
    """

    model: Model
    test: Iterable[tuple[Corpus, Inputs]] | None
    seconds: dict[str, float]
    train_rows: int | None = None
    train_counts: Mapping[str, int] = field(default_factory=dict)
    validation: tuple[Corpus, Inputs] | None = None
    # For each test row, whether it is a copy of a training row.
    copied: np.ndarray | None = None
    # The number of rows that are in no split, and any reason why no rows could be held out.
    left_out: int = 0
    too_few: str | None = None
    cv: FoldScores | None = None
    processes: int = 1
    unlabelled: Inputs | None = None
    # The texts from which to choose the next ones for the user to label.
    pool: Pool | None = None


@dataclass(frozen=True, repr=False)
class Run(ResultTable):
    """A finished run of train or evaluate. `to_frame` tabulates each label's test scores.

    Attributes
    ----------
    folder
        The folder that the run wrote.
    metrics
        The content of the run's metrics.json.
    evaluation
        The test scores, or None if the run had no test rows.
    sections
        The content of `summary`, by topic.
    """

    folder: Path
    metrics: dict[str, Any]
    evaluation: Evaluation | None
    sections: dict[str, Section]

    def summary(self) -> str:
        """Return the text that the command prints."""
        paths = f"Run folder: {self.folder}\nReport:     {self.folder / run_folder.REPORT}"
        return f"{as_text(self.sections.values())}\n\n{paths}"

    __repr__ = summary

    def to_dict(self) -> dict[str, Any]:
        """Return the content of metrics.json."""
        return self.metrics

    def records(self) -> list[dict[str, Any]]:
        """Return each label's test scores, or [] if the run had no test rows."""
        return self.evaluation.records() if self.evaluation else []

    def _headlines(self) -> list[str]:
        return as_text([self.sections["answer"]]).splitlines()

    def _footnotes(self) -> list[str]:
        return as_text([self.sections["next"], self.sections["details"]]).splitlines()


def write_results(
    trained: Trained,
    config: RunConfig,
    folder: Path,
    notes: list[str],
    tracker: TensorBoardTracker | None,
) -> Run:
    """Test the model, and write all of a run's results to its folder.

    `notes` is the list that collects the run's warnings, and it may still grow during this call.
    metrics.json is written last, so that its presence marks a finished run.
    """
    config = config.with_absolute_paths()
    result = _test_and_gather(trained, config, folder, notes)
    with replacing(folder / run_folder.REPORT) as draft:
        write_result_report(
            draft, result, describe(result, Medium.REPORT, respell=respell_settings)
        )
    if config.command == "train":
        with replacing(folder / MODEL / CARD) as draft:
            draft.write_bytes(run_card(result))
    if tracker:
        log_results(tracker, config, result)
    metrics = result.to_metrics()
    run_folder.write_json(folder / run_folder.METRICS, metrics)
    return Run(
        folder, metrics, result.test, describe(result, Medium.TERMINAL, respell=respell_settings)
    )


def _test_and_gather(
    trained: Trained, config: RunConfig, folder: Path, warnings: list[str]
) -> RunResult:
    """Score the model and return all that the run found.

    This also writes the files that have a row for each text: predictions.csv, and any texts for the
    user to label.
    """
    started, model = clock(), trained.model
    scorer = Scorer(model, config.scoring, config.data)
    unpruned = LargerModel(model, model.details.unlimited)
    teacher = LargerModel.of_student(model, model.details.teacher)
    # Drop these references, so that the unpruned model and the teacher can be freed after scoring.
    model.details.unlimited = model.details.teacher = None

    test, copied = None, trained.copied
    if trained.test is not None:
        batches = teacher.also_scoring(unpruned.also_scoring(trained.test))
        test = scorer.run(batches, folder / run_folder.PREDICTIONS, copied)
    validation = _validation_scores(trained, config.data)
    test_source = source_id(config, scorer.positions_checksum) if test else None
    pruning_scores = unpruned.scores(test, trained.validation)

    texts, pool = trained.unlabelled, trained.pool
    sample = pool.sample if pool else None
    to_label_file = sample_file = distillation = forecast = None
    shares, rounds = [], []
    if pool:
        to_label_file, sample_file = write_from_pool(
            pool, model, trained.train_rows or 0, config, folder
        )
    if texts and sample and not model.labels.multilabel:
        shares = _class_shares(model, texts, config.data.split_seed)
    if config.data.history and config.command == "train":
        from textclf_torch.runs.results import rounds as labelling

        test_rows = (rows for rows, _ in trained.test or ())
        rounds = labelling.rounds_so_far(config, folder, trained.train_rows or 0, test, test_rows)
        forecast = labelling.forecast(rounds, config.update.to_label)
    if texts and teacher.larger:
        distillation = teacher.distillation(model, test, trained.validation, texts.texts, sample)
    seconds = trained.seconds | {"evaluate": clock() - started}

    return RunResult(
        model=model,
        config=config,
        rows=RowCounts(
            train=trained.train_rows,
            validation=len(trained.validation[0]) if trained.validation else 0,
            test=test.rows if test else 0,
            test_copies=None if copied is None else int(copied.sum()),
            left_out=trained.left_out,
            too_few_to_test=trained.too_few,
        ),
        folder=path_as_typed(folder if config.command == "train" else config.saved.folder),
        pool_path=_pool_path(config),
        data_name=data_set_name(config.data),
        file_names=file_names_by_role(config.data),
        test_source=test_source,
        train_counts=trained.train_counts if trained.train_rows else {},
        processes=trained.processes,
        seconds=seconds,
        warnings=warnings,
        rounds=rounds,
        forecast=forecast,
        test=test,
        test_without_copies=scorer.without_copies,
        validation=validation,
        cv=trained.cv,
        pruning_scores=pruning_scores,
        distillation=distillation,
        to_label_file=to_label_file,
        sample_file=sample_file,
        sample_rows=len(sample) if sample else 0,
        shares=shares,
        top_terms=top_terms(model, config.scoring.top_terms) if config.scoring.top_terms else {},
        mistakes=scorer.mistakes.explained(),
        confused_rows=scorer.confused_rows.by_pair,
        thresholds=scorer.thresholds.result(test) if test else None,
    )


def _pool_path(config: RunConfig) -> str:
    """Return the one local path that the texts to label came from, or "" if there is none."""
    source = config.update.input or config.data.unlabelled
    return path_as_typed(source) if isinstance(source, str) and Path(source).exists() else ""


def _class_shares(model: Model, texts: Inputs, seed: int) -> list[ClassShare]:
    """Return the share of the texts that the model gives each label, the largest share first.

    The examples are drawn at random, since the most confident ones would flatter the model.
    """
    batches = np.array_split(np.arange(len(texts)), -(-len(texts) // model.batch_rows))
    decided = np.concatenate([model.predict(texts.take(rows)).decided for rows in batches])
    shuffled = np.random.default_rng(seed).permutation(len(texts))
    shares = []
    for label, name in enumerate(model.labels.names):
        rows = shuffled[decided[shuffled] == label]
        examples = [texts.texts[row] for row in rows[:_EXAMPLES_PER_LABEL]]
        shares.append(ClassShare(name, len(rows) / len(texts), examples))
    return sorted(shares, key=lambda share: -share.share)


def _validation_scores(trained: Trained, data: DataSettings) -> dict[str, float] | None:
    if trained.validation is None:
        return None
    corpus, inputs = trained.validation
    labels, weights = trained.model.labels, weights_of(corpus, data)
    answers = trained.model.predict(inputs).served
    gold, predicted, names = encode(corpus.labels, answers, labels.names)
    scores = quick_scores(gold, predicted, len(names), weights)
    if labels.ordered:
        scores |= quick_ordinal_scores(gold, predicted, len(labels), weights)
    return scores
