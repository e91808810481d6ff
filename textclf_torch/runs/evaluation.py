"""The evaluate command: score a saved model on labelled rows."""

import time
from collections.abc import Iterable
from itertools import chain
from typing import TYPE_CHECKING, Any

from textclf_torch._core.validation import refuse_non_default
from textclf_torch.data import Corpus, ReadOptions
from textclf_torch.data.corpus import LabelForm
from textclf_torch.data.newsgroups import load_newsgroups
from textclf_torch.runs import run_folder
from textclf_torch.runs.config_file import absolute, to_yaml
from textclf_torch.runs.messages import collecting_warnings
from textclf_torch.runs.rows.dataset import OtherColumns, absolute_paths, iter_test, read_held_out
from textclf_torch.runs.rows.in_memory import accepts_tables
from textclf_torch.runs.rows.row_columns import checked_slices, columns_present
from textclf_torch.runs.saved_model import load_text_model, training_columns, with_training_hint
from textclf_torch.settings.command_settings import ScoringSettings, required
from textclf_torch.settings.commands import with_defaults
from textclf_torch.settings.data import TRAINING_ONLY, DataSettings
from textclf_torch.settings.declaration import pick

if TYPE_CHECKING:
    from textclf_torch.runs.results.run import Run


@accepts_tables
def evaluate(model: Any = None, test: Any = None, folder: Any = None, **settings: Any) -> "Run":
    """Score a saved model on labelled rows, and write the scores and a report to a folder.

    Parameters
    ----------
    model : path
        A run's folder, or its model/.
    test : path, list of paths or table
        Rows that the model was not trained on.
    folder : path, optional
        The folder to write to. By default it is a new folder in outputs/.
    **settings
        The command's settings, as in `label="team", resamples=1000`.

    Examples
    --------
    >>> evaluate("outputs/tickets", "tickets.csv").evaluation.rows
    300
    """
    values = with_defaults("evaluate", settings | {"model": model, "test": test})
    data, scoring = DataSettings.of(values), ScoringSettings.of(values)
    folder = run_folder.choose(folder, "evaluate")
    refuse_non_default(data, TRAINING_ONLY, "in evaluate", "Name the labelled texts with `test=`.")
    # This checks the options before the model is loaded.
    checked_slices(scoring.slices, data, pick(ReadOptions, values))
    with collecting_warnings() as notes:
        loaded = load_text_model(values)
        values |= {"model": absolute(values["model"]), **absolute_paths(data)}
        values["trained_decimals"] = loaded.decimals
        if not data.newsgroups:
            roles = [role for role in ("text", "label") if role not in settings]
            values |= training_columns(loaded, required(data.test, "test", "FILE"), values, roles)
            if "group" not in settings and not data.streaming:
                group_column = dict.fromkeys(loaded.columns.get("group", ()), "group")
                present = columns_present(data.test, pick(ReadOptions, values), group_column)
                values["group"] = next(iter(present), None)
        with run_folder.claiming(folder, to_yaml("evaluate", values)):
            from textclf_torch.features.base import Inputs
            from textclf_torch.runs.results.run import write_results
            from textclf_torch.runs.results.tensorboard import tracking
            from textclf_torch.runs.results.trained import Trained

            started, options = time.perf_counter(), pick(ReadOptions, values)
            like = LabelForm(loaded.labels.multilabel, classes=tuple(loaded.labels.names))
            with with_training_hint(values["model"], options, "evaluate"):
                other = checked_slices(scoring.slices, data, options)
                other |= DataSettings.of(values).row_columns | loaded.other_columns
                rows = _test_rows(data, options, like, other)
            batches = ((part, Inputs(part.texts, columns=part.columns)) for part in rows)
            seconds = {"read": time.perf_counter() - started, "features": 0.0, "fit": 0.0}
            with tracking(folder, scoring) as tracker:
                trained = Trained(loaded, batches, seconds)
                return write_results(trained, "evaluate", values, folder, notes, tracker)


def _test_rows(
    data: DataSettings, options: ReadOptions, like: LabelForm, other: OtherColumns
) -> Iterable[Corpus]:
    if data.test is None:
        return load_newsgroups(data.archive, data.strip)[1:]
    if not data.streaming:
        return filter(None, [read_held_out(data.test, data.test_labels, options, like, other)])
    batches = iter_test(data, options, like, other)
    # The first batch is read now, so that a mistake in the options raises its error here.
    return chain([next(batches)], batches)
