"""The evaluate command: a saved model on labelled rows."""

import time
from collections.abc import Iterable
from itertools import chain

from textclf_torch.cli import sections
from textclf_torch.cli.composition import Invocation, config_to_yaml
from textclf_torch.cli.folder import claiming, require_model
from textclf_torch.cli.help import FOR_TRAINING
from textclf_torch.cli.messages import collecting_warnings
from textclf_torch.cli.reminder import reminding_of_training
from textclf_torch.cli.sections import Data, Scoring, required
from textclf_torch.data import Corpus, LabelForm, ReadOptions, load_newsgroups, read_corpus

_SECTIONS = ("model", "data", "trainer", "bootstrap", "evaluation", "report")


def run(invocation: Invocation) -> None:
    config, folder = invocation.config, invocation.folder
    sections.refuse_unknown(config, _SECTIONS)
    source = require_model(str(required(config.get("model"), "model", "DIR")))
    options = sections.read_options(config, Data)
    data = sections.record(Data, config["data"], "data.")
    data.refuse(FOR_TRAINING, "in evaluate", "Name the labelled texts with data.test=.")
    if data.name == "files":
        required(data.test, "data.test", "FILE")
    device = sections.section_record(sections.Device, config, "trainer").device
    config = config | {"model": sections.absolute(source), "data": config["data"] | data.located()}
    scoring = Scoring.of(config)

    with claiming(folder, config_to_yaml(config)), collecting_warnings() as notes:
        from textclf_torch.cli.answers import load_text_model
        from textclf_torch.cli.results import Trained, conclude, tracking

        model = load_text_model(source, device)
        started = time.perf_counter()
        like = LabelForm(model.labels_.multilabel, classes=tuple(model.labels_.names))
        with reminding_of_training(source, options):
            test = _test_rows(data, options, like)
        seconds = {"read": time.perf_counter() - started, "features": 0.0, "fit": 0.0}
        with tracking(folder, scoring) as tracker:
            loaded = Trained(model, test, seconds, data.streaming)
            outcome = conclude(loaded, config, folder, scoring, notes, tracker)
    print(outcome.summary())


def _test_rows(data: Data, options: ReadOptions, like: LabelForm) -> Iterable[Corpus]:
    from textclf_torch.cli.stream import file_batches

    if data.test is None:
        return load_newsgroups(data.archive, data.strip)[1:]
    if data.streaming:
        batches = file_batches(data, options, like)
        # The first is read now, so that a mistake in the options shows here.
        return chain([next(batches)], batches)
    return [read_corpus(data.test, options, training=False, labels=data.test_labels, like=like)]
