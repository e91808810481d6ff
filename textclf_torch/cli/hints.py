"""Hydra's errors as one line, with a hint at what was meant."""

import difflib
import re
from collections.abc import Iterator
from contextlib import contextmanager

import yaml
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException

from textclf_torch._core.imports import how_to_install
from textclf_torch.cli.arguments import as_typed
from textclf_torch.cli.help import help_sections, options_of
from textclf_torch.errors import InputError

# Other libraries' names for our settings.
_SYNONYMS = {
    **dict.fromkeys(("max_iter", "max_epochs", "num_epochs", "epoch"), "epochs"),
    **dict.fromkeys(("ngram_range", "ngrams", "wordngrams"), "word_ngrams"),
    **{"learning_rate": "lr", "tol": "tolerance", "random_state": "seed", "n_splits": "folds"},
    **{"fit_intercept": "bias", "early_stopping": "patience", "sep": "delimiter"},
}
# Advice on a setting that the user knows from another command.
_ELSEWHERE = {
    ("predict", "text"): "Use input=FILE, input=- for standard input, or explain for one text.",
    ("predict", "data.test"): "Did you mean input?",
    ("evaluate", "input"): "Did you mean data.test?",
    ("train", "input"): "Did you mean data.train?",
    **{
        (name, "output"): "Did you mean hydra.run.dir?"
        for name in ("train", "evaluate", "compare", "audit")
    },
    ("train", "min_confidence"): "It is predict's. To save one, set decision.target_accuracy.",
    ("evaluate", "min_confidence"): "It is predict's. The report shows what each value gives.",
}


@contextmanager
def translated(command: str) -> Iterator[None]:
    """Turn Hydra's errors into ours."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise InputError(_explain(error, command)) from None


def _explain(error: Exception, command: str) -> str:
    message = str(error).partition("\nConfig search path")[0].partition("\nSearch path")[0].strip()
    if isinstance(error, OverrideParseException):
        return f"Cannot read {as_typed(error.override)}. Check its spelling, brackets and commas."
    if re.search(r"hydra/launcher/(joblib|submitit)", message):
        return f"This launcher needs the launchers extra. {how_to_install('launchers')}"
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        part = "train" if command in ("train", "audit") else "test"
        hint = {
            "encoder": f" For another, use encoder.model={option}.",
            "data": f" For a file, use data.{part}=FILE.",
        }.get(group, "")
        return f"There is no {group}={option}. Choose among: {', '.join(error.options)}.{hint}"
    if found := re.match(r"Could not override '(.+?)'", message):
        listed = [one.key for entries in help_sections(command).values() for one in entries]
        hint = _nearest(found[1], listed)
        return f"{command} has no setting {found[1]}. {_ELSEWHERE.get((command, found[1]), hint)}"
    if found := re.match(r"Ambiguous value for argument '(.+)'", message):
        return f"{found[1]} has several values. Add -m for a sweep, or write a list as [a,b]."
    cause = str(error.__cause__ or "").partition("\n")[0]
    return " ".join(f"{message.partition('    full_key')[0]} {cause}".split())


def _nearest(key: str, keys: list[str]) -> str:
    """Suggest a setting of the same name, an option of a group, or else a close spelling."""
    name = key.rpartition(".")[2].lower().replace("-", "_")
    name = _SYNONYMS.get(name, name)
    known: dict[str, list[str]] = {}
    for one in keys:
        known.setdefault(one.rpartition(".")[2].lower(), []).append(one)
    for group in keys:
        for option in options_of(group):
            known.setdefault(option, [f"{group}={option}"])
    # Only the last parts are compared: a shared group would make any two keys look alike.
    close = difflib.get_close_matches(name, known, 1, cutoff=0.75)
    return f"Did you mean {' or '.join(known[close[0]])}?" if close else "--help lists them all."
