"""The predict command: a row of CSV for each input row, written as it is ready."""

import os
import select
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from textclf_torch.cli import sections
from textclf_torch.cli.composition import Invocation
from textclf_torch.cli.folder import is_run_output, require_model
from textclf_torch.cli.help import IDLE_IN_PREDICT
from textclf_torch.cli.messages import say
from textclf_torch.cli.reminder import reminding_of_training
from textclf_torch.cli.sections import require, required
from textclf_torch.data import ReadOptions, TextBatch, find_files, iter_texts, open_csv
from textclf_torch.errors import InputError
from textclf_torch.phrasing import count_of, warn

if TYPE_CHECKING:
    from textclf_torch.cli.answers import Answers

_DIGITS = 6


@dataclass(frozen=True)
class Request:
    model: str | None = None
    input: str | list[str] | None = None
    output: str | None = None
    id_column: str | None = None
    top_k: int | None = None
    probabilities: bool = False
    min_confidence: float | None = None

    def __post_init__(self) -> None:
        require(self.top_k is None or self.top_k > 0, "top_k", self.top_k, "1 or more")
        fraction = 0 <= (self.min_confidence or 0) <= 1
        require(fraction, "min_confidence", self.min_confidence, "from 0 to 1")

    def is_sure(self, answers: "Answers") -> np.ndarray:
        return answers.confidence >= (self.min_confidence or 0)


def run(invocation: Invocation) -> None:
    config = invocation.config
    sections.refuse_unknown(config, [*sections.names_of(Request), "data", "trainer"])
    streaming = sections.section(config, "data").pop("streaming", True)
    require(streaming is True, "data.streaming", streaming, "true, since predict always streams")
    request, options = sections.record(Request, config), sections.read_options(config)
    device = sections.section_record(sections.Device, config, "trainer").device
    folder = require_model(required(request.model, "model", "DIR"))
    source = required(request.input, "input", "FILE (or input=- for standard input)")
    output = None if request.output == "-" else request.output
    _refuse_overwriting(find_files(source), output)

    from textclf_torch.cli.answers import answer, batch_rows, load_text_model

    model = load_text_model(folder, device)
    names = model.labels_.names
    batches = _batches(source, options, request.id_column, batch_rows(model))
    # A file that cannot be read should fail before a header is written.
    with reminding_of_training(folder, options, IDLE_IN_PREDICT):
        first = list(islice(batches, 1))
    n_rows = n_unknown = n_unsure = 0
    with open_csv(output, _header(request, names)) as writer:
        for batch in chain(first, batches):
            answers = answer(model, batch.texts)
            writer.write_rows(zip(*_columns(request, names, batch, answers), strict=True))
            n_rows += len(batch.texts)
            n_unknown += int((~answers.has_known_feature).sum())
            n_unsure += int((~request.is_sure(answers)).sum())
    if n_unknown:
        warn(
            f"{n_unknown:,} of {n_rows:,} texts have no feature that the model knows, so their "
            "label rests on the bias alone. The column no_known_feature marks them."
        )
    if n_unsure:
        say(
            f"Abstained on {n_unsure:,} of {count_of(n_rows, 'row')} ({n_unsure / n_rows:.1%}), "
            f"below min_confidence={request.min_confidence:g}"
        )
    if output is not None:
        say(f"Wrote {count_of(n_rows, 'row')} to {output}")


def _refuse_overwriting(inputs: list[Path], output: str | None) -> None:
    target = Path(output or "").expanduser()
    if output is not None and target.is_dir():
        raise InputError(f"output={output} is a folder. Give a file, such as predictions.csv.")
    if target.is_file():
        found = [file.stat() for file in inputs if file.exists()]
        if Path("-") in inputs:
            with suppress(OSError):  # A test or a notebook may have a stream with no descriptor.
                found.append(os.fstat(sys.stdin.fileno()))
        if any(os.path.samestat(one, target.stat()) for one in found):
            raise InputError(f"output={output} would overwrite the input. Choose another file.")
    if output is not None and is_run_output(target):
        raise InputError(
            f"output={output} is part of a model, or a run's own test results. Choose another file."
        )
    if target.suffix.lower() in (".xlsx", ".parquet", ".json", ".jsonl", ".tsv", ".gz"):
        raise InputError(f"predict writes CSV, so output={output} should end in .csv.")


def _batches(
    source: str | list[str], options: ReadOptions, id_column: str | None, size: int
) -> Iterator[TextBatch]:
    """Yield full batches or, from standard input, whatever has come when no more is waiting."""
    if source != "-":
        yield from iter_texts(source, options, id_column=id_column, batch_size=size)
        return
    texts: list[str] = []
    ids: list[str] = []
    for row in iter_texts(source, options, id_column=id_column, batch_size=1):
        texts += row.texts
        ids += row.ids or []
        if len(texts) == size or os.name != "posix" or not select.select([sys.stdin], [], [], 0)[0]:
            yield TextBatch(texts, ids)
            texts, ids = [], []
    if texts:
        yield TextBatch(texts, ids)


def _header(request: Request, names: list[str]) -> list[str]:
    header = ["predicted", "confidence", "no_known_feature"]
    for rank in range(1, min(request.top_k or 0, len(names)) + 1):
        header += [f"label_{rank}", f"confidence_{rank}"]
    header += [f"probability_{name}" for name in names if request.probabilities]
    if (name := request.id_column) is not None:
        header.insert(0, f"input_{name}" if name in header else name)
    return header


def _columns(
    request: Request, names: list[str], batch: TextBatch, answers: "Answers"
) -> Iterator[list[Any]]:
    if request.id_column is not None:
        yield batch.ids or []
    sure = request.is_sure(answers).tolist()
    yield [label if given else None for label, given in zip(answers.predicted, sure, strict=True)]
    yield answers.confidence.round(_DIGITS).tolist()
    yield np.where(answers.has_known_feature, "false", "true").tolist()
    if request.top_k:
        ranked = np.argsort(-answers.probabilities, axis=1, kind="stable")[:, : request.top_k]
        best = np.take_along_axis(answers.probabilities, ranked, 1).round(_DIGITS)
        for positions, probabilities in zip(ranked.T.tolist(), best.T.tolist(), strict=True):
            yield [names[position] for position in positions]
            yield probabilities
    if request.probabilities:
        yield from answers.probabilities.round(_DIGITS + 3).T.tolist()
