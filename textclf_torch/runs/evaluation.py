"""The evaluate command: score a saved model on labelled rows."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

from textclf_torch._core.compiling import clock
from textclf_torch._core.validation import refuse_non_default
from textclf_torch.data import Corpus, iter_corpus
from textclf_torch.data.corpus import LabelForm
from textclf_torch.data.newsgroups import load_newsgroups
from textclf_torch.data.table import Table
from textclf_torch.errors import InputError
from textclf_torch.runs import run_folder
from textclf_torch.runs.messages import collecting_warnings
from textclf_torch.runs.rows import dataset
from textclf_torch.runs.rows.sources import accepts_tables, checked_slices, require_sources
from textclf_torch.runs.saved_model import (
    load_text_model,
    options_like_training,
    with_training_hint,
)
from textclf_torch.settings.data import TRAINING_ONLY
from textclf_torch.settings.declaration import required
from textclf_torch.settings.run_config import RunConfig

if TYPE_CHECKING:
    from textclf_torch.model.model import Model
    from textclf_torch.runs.results.run import Run


@accepts_tables
def evaluate(model: Any = None, test: Any = None, folder: Any = None, **settings: Any) -> "Run":
    """Score a saved model on labelled rows, and write the scores and a report to a folder.

    Parameters
    ----------
    model : path
        The folder of a training run, or the model/ folder inside it.
    test : path, list of paths or table
        Labelled rows that the model was not trained on. A table is a DataFrame, an Arrow table or a
        Hugging Face Dataset.
    folder : path, optional
        The folder to write to. By default it is a new folder in outputs/.
    **settings
        The command's settings, as in `label="team", resamples=1000`.

    Examples
    --------
    >>> evaluate("outputs/tickets", "tickets.csv").evaluation.rows
    1100
    """
    config = RunConfig.of("evaluate", settings | {"model": model, "test": test})
    folder = run_folder.choose(folder, "evaluate")
    fix = "Name the labelled texts with `test=`."
    refuse_non_default(config.data, TRAINING_ONLY, "in evaluate", fix)
    checked_slices(config.scoring.slices, config.data, config.reading)
    with collecting_warnings() as notes:
        loaded = load_text_model(config.saved)
        require_sources(config.data)
        table = None
        if not config.data.newsgroups:
            table = Table.of(required(config.data.test, "test", "FILE"), config.reading)
            config = _with_training_columns(config, loaded, table)
        with run_folder.claiming(folder, run_folder.to_yaml(config)):
            # These imports are slow, so they wait until the settings have been checked.
            from textclf_torch.features.base import Inputs
            from textclf_torch.runs.results.run import Trained, write_results
            from textclf_torch.runs.results.tensorboard import tracking

            started = clock()
            data, options = config.data, config.reading
            like = LabelForm(loaded.labels.multilabel, classes=tuple(loaded.labels.names))
            like = like._replace(level_separator=loaded.settings.level_separator)
            with with_training_hint(config.saved.folder, options, "evaluate"):
                other = checked_slices(config.scoring.slices, data, options)
                other |= data.row_columns | loaded.other_columns
                rows = _test_rows(table, config, like, other)
            batches = ((part, Inputs(part.texts, columns=part.columns)) for part in rows)
            seconds = {"read": clock() - started, "features": 0.0, "fit": 0.0}
            with tracking(folder, config.scoring) as tracker:
                trained = Trained(loaded, batches, seconds)
                return write_results(trained, config, folder, notes, tracker)


def _with_training_columns(config: RunConfig, model: "Model", test: Table) -> RunConfig:
    """Choose the same text, label and group columns as in training, if the test file has them.

    Columns that the user named for this command take precedence.
    """
    data = config.data
    roles = [role for role in ("text", "label") if role not in config.given]
    reading = options_like_training(model, test, config.reading, roles)
    if model.settings.votes and len(reading.label_columns) > 1 and "votes" not in config.given:
        reading = replace(reading, votes=True)
    if reading.votes and data.streaming:
        raise InputError("`votes` needs all rows in memory. Run without `streaming=True`.")
    if "group" not in config.given and not data.streaming:
        present = test.columns_present(dict.fromkeys(model.columns.get("group", ()), "group"))
        data = replace(data, group=next(iter(present), None))
    return replace(config, data=data, reading=reading)


def _test_rows(
    test: Table | None, config: RunConfig, like: LabelForm, other: dataset.OtherColumns
) -> Iterable[Corpus]:
    """Return the test rows, as one corpus or in batches. `test` is None for 20 Newsgroups."""
    data, options = config.data, config.reading
    if test is None:
        return load_newsgroups(data.archive, data.strip)[1:]
    if not data.streaming:
        return filter(None, [dataset.read_held_out(test, data.test_labels, options, like, other)])
    batches = iter_corpus(
        test,
        options,
        training=False,
        batch_size=dataset.BATCH_ROWS,
        labels=data.test_labels,
        like=like,
        other=other,
    )
    # The first batch is read now, so that a mistake in the options raises its error here.
    return chain([next(batches)], batches)
