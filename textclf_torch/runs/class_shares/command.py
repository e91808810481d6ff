"""The shares command: predict for a whole corpus, and estimate each class's share of it."""

from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from textclf_torch._core.files import replacing
from textclf_torch._core.formatting import listing, shorten, warn
from textclf_torch.data import Corpus
from textclf_torch.data.corpus import LabelForm, concatenate
from textclf_torch.data.readers.request import normalize_name
from textclf_torch.data.row_filter import CHOSEN, RANDOM
from textclf_torch.data.sources import find_files
from textclf_torch.data.writers.text import open_csv
from textclf_torch.data.writers.values import without_clashes
from textclf_torch.errors import InputError
from textclf_torch.evaluation.sections import Medium
from textclf_torch.evaluation.shares import (
    CAUTION,
    ShareEstimates,
    best_slope,
    differences,
    labels_to_halve,
)
from textclf_torch.model.files import find_model
from textclf_torch.report.rendering import write_page
from textclf_torch.runs import run_folder
from textclf_torch.runs.class_shares.result import Record, Shares
from textclf_torch.runs.messages import collecting_warnings
from textclf_torch.runs.prediction.labeller import Labeller, reading_batches
from textclf_torch.runs.rows.given_labels import PREDICTED, fitting_table, read_given_labels
from textclf_torch.runs.rows.sources import accepts_tables
from textclf_torch.runs.saved_model import load_text_model
from textclf_torch.settings.declaration import required
from textclf_torch.settings.run_config import RunConfig
from textclf_torch.settings.saved_model import PredictSettings, SharesSettings

if TYPE_CHECKING:  # These modules are slow to import, and a mistake should be reported at once.
    from textclf_torch.model.decision import Predictions
    from textclf_torch.model.model import Model
    from textclf_torch.runs.class_shares.corpus_pass import CorpusPass

_FILES = run_folder.SHARES_TABLE, run_folder.SHARES_SAMPLE
# Unless `between` names a pair, every pair among this many of the commonest values is tested.
_MOST_COMPARED_VALUES = 12


@accepts_tables
def shares(model: Any = None, input: Any = None, folder: Any = None, **settings: Any) -> Shares:
    """Estimate each class's share of a corpus, and write a table, a page and a sample to label.

    Without `labelled`, the shares only count the model's answers, and can be far off. With it, they
    are corrected, and have intervals that hold however poor the model is.

    Parameters
    ----------
    model : path
        A training run's folder, or the model/ folder inside it.
    input : path, URL, list of them, or table
        The corpus, in any form that `predict` reads. It is streamed.
    folder : path, optional
        The folder to write to. By default it is a new folder in outputs/.
    **settings
        The command's other settings, as in `labelled="sample.csv", by="month"`.

    Examples
    --------
    >>> shares("outputs/tickets", "tickets.csv").shares["billing"]["interval"] is None
    True
    """
    config = RunConfig.of("shares", settings | {"model": model, "input": input})
    request = config.shares
    find_model(config.saved.folder)
    files = find_files(required(request.input, "input", "FILE"))
    folder = run_folder.choose(folder, "shares")
    with (
        run_folder.claiming(folder, run_folder.to_yaml(config), also=_FILES),
        collecting_warnings() as notes,
    ):
        from textclf_torch.runs.class_shares.corpus_pass import CorpusPass

        loaded = load_text_model(config.saved)
        labelled = _read_labelled(loaded, config)
        columns = {name: labelled.columns.get(name, []) for name in loaded.other_columns}
        predictions = loaded.predict(loaded.inputs(labelled.texts, columns))
        corpus = CorpusPass(loaded, request, labelled.texts, predictions.probabilities)
        extra = {} if request.by is None else {str(request.by): "by"}
        labeller = Labeller(
            loaded, replace(config, predict=PredictSettings(keep_columns=True)), extra
        )
        with reading_batches(labeller, files) as batches:
            for batch in batches:
                corpus.add(batch, labeller.label(batch)[0])
        if not corpus.rows.sum():
            raise InputError("`input` has no row with a text, so there are no shares to estimate.")
        labeller.report(consequence=", so they are not counted" if corpus.n_empty else "")
        sample = corpus.sample(labelled.texts)
        findings = _findings(corpus, labelled, predictions, config)
        result = Shares(folder, findings | {"sample_rows": len(sample), "notes": list(notes)})
        _write(result, sample)
    return result


def _read_labelled(model: "Model", config: RunConfig) -> Corpus:
    """Read the rows of the setting `labelled`. They are empty if that setting is unset."""
    request, options = config.shares, config.reading
    if request.labelled is None:
        return Corpus([], [])
    trained = run_folder.config_of(find_model(config.saved.folder).parent)
    inherited: Record = {
        role: names if len(names) > 1 else names[0]
        for role in ("text", "label")
        if (names := model.columns.get(role))
    }
    inherited["label_separator"] = trained.reading.label_separator if trained else None
    inherited = {name: value for name, value in inherited.items() if name not in config.given}
    options = replace(options, **inherited, trained_decimals=model.decimals)
    like = LabelForm(model.labels.multilabel, classes=tuple(model.labels.names))
    like = like._replace(level_separator=model.settings.level_separator)
    wanted = model.other_columns | ({} if request.by is None else {str(request.by): "by"})
    parts = []
    for file in find_files(request.labelled):
        table = fitting_table(file, options, "text", request.labelled_encoding)
        try:
            rows = Corpus([], [])
            if table.options.label != PREDICTED:
                rows = read_given_labels(table, like, wanted)
        except InputError as error:
            raise InputError(str(error).replace("`encoding", "`labelled_encoding")) from None
        _check_labelled_file(rows, file, model, request)
        blank = [""] * len(rows)
        rows = replace(rows, columns={name: rows.columns.get(name, blank) for name in wanted})
        parts.append(rows.take(row for row, text in enumerate(rows.texts) if text or wanted))
    return concatenate(parts)


def _check_labelled_file(rows: Corpus, file: Path, model: "Model", request: SharesSettings) -> None:
    if not rows:
        raise InputError(f'No row of {file} has a label. Fill in its column "label".')
    if missing := model.other_columns.keys() - rows.columns.keys():
        raise InputError(f'{file} has no column "{min(missing)}", which the model needs. Add it.')
    if any(rows.hard) and request.check_sample:
        raise InputError(
            f"The rows of {file} were chosen for being hard, so they are not a random sample. "
            f"Label {run_folder.SHARES_SAMPLE} instead, which this command writes without "
            "`labelled`."
        )
    if n_skipped := rows.positions[-1] + 1 - len(rows):
        warn(
            f"{file} has {n_skipped:,} rows with no label among its labelled rows. If they were "
            "skipped for being hard to label, the shares leave out that kind of text."
        )


def _findings(
    corpus: "CorpusPass", labelled: Corpus, predictions: "Predictions", config: RunConfig
) -> Record:
    """Return the content of shares.json, for the whole corpus and for each value of `by`."""
    request, n_rows = config.shares, int(corpus.rows.sum())
    names = list(predictions.labels.names)
    probabilities = truth = np.zeros((0, len(names)))
    values, slope = np.zeros(0, np.int64), 0.0
    if labelled:
        probabilities, truth, values, slope = _sample(corpus, labelled, predictions, names, config)
    padding = [(0, 0), (0, len(names) - corpus.answers.shape[1])]
    answers, sums = np.pad(corpus.answers, padding), np.pad(corpus.probabilities, padding)
    estimates: dict[int | None, ShareEstimates] = {}

    def describe(value: int | None) -> Record:
        """Return the shares in the rows with one value, or in all rows if `value` is None."""
        part = slice(None) if value is None else slice(value, value + 1)
        size = int(corpus.rows[part].sum())
        sampled = np.ones(len(values), bool) if value is None else values == value
        counted = best = answers[part].sum(0) / size
        intervals: list[Any] = [None] * len(names)
        if sampled.any():
            estimate = estimates[value] = ShareEstimates.of(
                sums[part].sum(0) / size, size, probabilities[sampled], truth[sampled], slope
            )
            best, intervals = estimate.shares, estimate.intervals(request.confidence).tolist()
            if not predictions.labels.multilabel:
                best = best / best.sum()  # An estimate below 0 was raised, which breaks the sum.
        columns = zip(names, best.tolist(), intervals, counted.tolist(), strict=True)
        by_label = {
            name: {"estimate": share, "interval": interval, "counted": count}
            for name, share, interval, count in columns
        }
        return {"rows": size, "labelled_rows": int(sampled.sum()), "shares": by_label}

    findings: Record = describe(None) | {
        "multilabel": predictions.labels.multilabel,
        "confidence": request.confidence,
        "caution": None if labelled else CAUTION,
        "labels_to_halve": labels_to_halve(len(values), n_rows) if labelled else None,
        "by": None,
        "differences": [],
    }
    if request.by is not None:
        order = sorted(range(len(corpus.values)), key=lambda value: _sort_key(corpus.values[value]))
        parts = {corpus.values[value]: describe(value) for value in order}
        findings["by"] = {"column": str(request.by), "values": parts}
        is_binary = len(names) == 2 and not predictions.labels.multilabel
        rarer = min(names, key=lambda name: findings["shares"][name]["estimate"])
        tested = {rarer} if is_binary else set(names)
        findings["differences"] = _differences(corpus, estimates, names, tested, request)
    return findings


def _sample(
    corpus: "CorpusPass",
    labelled: Corpus,
    predictions: "Predictions",
    names: list[str],
    config: RunConfig,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Check the sample, and return its probabilities, 0/1 truth, values of `by`, and best slope.

    A label that only the sample has is appended to `names`, and gets a probability of 0.
    """
    from textclf_torch.runs.class_shares import labelled_sample

    request = config.shares
    by = None if request.by is None else str(request.by)
    sample = labelled_sample.match_sample(labelled, corpus, by, request.check_sample)
    predictions, labelled = predictions.take(sample.rows), labelled.take(sample.rows)
    is_seen = labelled_sample.was_trained_on(labelled, config.saved.folder, corpus.rows.sum())
    if is_seen:
        warn(
            "The model was trained on the rows in `labelled`, so they cannot measure its bias. The "
            "shares come from those rows alone. A fresh sample would give narrower intervals."
        )
    if request.check_sample:
        labelled_sample.require_random(sample, None if is_seen else predictions, corpus)
    label_sets = [row if isinstance(row, list) else [row] for row in labelled.labels]
    if new := sorted({label for row in label_sets for label in row}.difference(names)):
        quoted = listing([f'"{shorten(label)}"' for label in new], 5)
        warn(f"`labelled` has labels that the model does not know: {quoted}. Check the spelling.")
    names += new
    column_of = {name: column for column, name in enumerate(names)}
    truth = np.zeros((len(labelled), len(names)))
    for row, labels in enumerate(label_sets):
        truth[row, [column_of[label] for label in labels]] = 1
    probabilities = np.pad(predictions.probabilities.astype(np.float64), [(0, 0), (0, len(new))])
    return probabilities, truth, sample.values, 0.0 if is_seen else best_slope(probabilities, truth)


def _differences(
    corpus: "CorpusPass",
    estimates: dict[int | None, ShareEstimates],
    names: list[str],
    tested: set[str],
    request: SharesSettings,
) -> list[Record]:
    """Test each label's difference between pairs of values, with Bonferroni's correction."""
    values = [value for value in np.argsort(-corpus.rows).tolist() if value in estimates]
    values = values[:_MOST_COMPARED_VALUES]
    if request.between:
        values = []
        for name in map(str, request.between):
            if (value := corpus.number_of(name)) is None:
                known = listing([f'"{shorten(value)}"' for value in corpus.values], 10)
                raise InputError(f'`between` names "{name}", but `by` has only the values {known}.')
            if value not in estimates:
                raise InputError(f'No labelled row has the value "{name}". Label more rows.')
            values.append(value)
    pairs = list(combinations(values, 2))
    n_tests = len(pairs) * len(tested)
    tests = []
    for first, second in pairs:
        level = 1 - (1 - request.confidence) / n_tests
        intervals, p_values = differences(estimates[first], estimates[second], level)
        gaps = estimates[first].shares - estimates[second].shares
        tests += [
            {
                "label": name,
                "first": corpus.values[first],
                "second": corpus.values[second],
                "difference": float(gaps[column]),
                "interval": intervals[column].tolist(),
                "p_value": min(float(p_values[column]) * n_tests, 1.0),
                "significant": bool(p_values[column] * n_tests < 1 - request.confidence),
            }
            for column, name in enumerate(names)
            if name in tested
        ]
    return tests


def _sort_key(value: str) -> tuple[float, str]:
    """Sort values that are numbers by size, so that month 10 comes after month 9."""
    is_number = value.replace(".", "", 1).isdecimal()
    return float(value) if is_number else float("inf"), value.casefold()


def _write(result: Shares, sample: list[Record]) -> None:
    """Write sample.csv, shares.csv, the report and shares.json."""
    names = list(dict.fromkeys(name for row in sample for name in row))
    clashing = [name for name in names if normalize_name(name) in ("label", CHOSEN)]
    header = [*without_clashes(names, clashing), "label", CHOSEN]
    with open_csv(result.folder / run_folder.SHARES_SAMPLE, header) as writer:
        writer.write_rows([*map(row.get, names), "", RANDOM] for row in sample)
    records = result.records()
    with open_csv(result.folder / run_folder.SHARES_TABLE, list(records[0])) as writer:
        writer.write_rows(record.values() for record in records)
    with replacing(result.folder / run_folder.REPORT) as draft:
        content = {"sections": result.sections(Medium.REPORT), "notes": result.findings["notes"]}
        write_page(draft, "shares", title="How common each class is", **content)
    run_folder.write_json(result.folder / run_folder.SHARES, result.findings)
