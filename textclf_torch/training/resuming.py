"""Let an interrupted run resume with the behaviour of the release that started it.

Some defaults have changed since the first checkpoint format. A resumed run must extract terms,
split rows and set thresholds as it did before, or its checkpoint would not match. This module has
those migrations of the settings. What a checkpoint's own header lacks is filled in when
`Checkpoints` reads the header.
"""

import json
from dataclasses import replace
from typing import Any

from textclf_torch._core.labels import LabelSet, infer_positive_class
from textclf_torch.data.sources import SAMPLE_PATH
from textclf_torch.settings.fit import FitSettings, TextSettings
from textclf_torch.settings.instantiate import describe, is_custom
from textclf_torch.settings.ngrams import OLD_FORMAT_VALUES, NgramSettings
from textclf_torch.settings.run_config import RunConfig

# Before these settings existed, copies of a text were split like any other rows.
_OLD_FIT_DEFAULTS: dict[str, Any] = {"group_duplicates": False, "group_near_duplicates": False}
# The whole of the bundled sample up to 0.3.0.
_OLD_SAMPLE = SAMPLE_PATH.with_name("first_300_messages.csv")


def with_old_defaults(saved: dict[str, Any]) -> dict[str, Any]:
    """Complete the settings from a run's config.yaml, which an earlier release may have written.

    A setting that the file lacks gets the value that gives that release's behaviour.
    """
    settings = OLD_FORMAT_VALUES | _OLD_FIT_DEFAULTS | {"min_class_rows": 0} | saved
    if saved.get("train") and "merge_labels" not in saved:
        settings["merge_labels"] = False
        settings["skip_unlabelled"] = bool(saved.get("skip_unlabelled"))
    has_own_rows = (
        saved.get("train") or saved.get("label_names") or saved.get("data") == "newsgroups"
    )
    if not has_own_rows and "merge_labels" not in saved:
        settings["train"] = str(_OLD_SAMPLE)
    return settings


def with_old_positive(settings: FitSettings, labels: LabelSet) -> FitSettings:
    """Default `positive` to the second of two classes, if a threshold or `target_*` needs it.

    Version 0.2.0 assumed the second class. Later versions refuse to start such a run.
    """
    has_threshold = settings.threshold is not None or settings.targets.for_label is not None
    if not (has_threshold and labels.binary and settings.positive is None):
        return settings
    if infer_positive_class(labels.names) is not None:
        return settings
    return replace(settings, positive=labels.names[1])


def resume_key(config: RunConfig) -> str:
    """Return, as JSON, the settings that a resumed fit must share with the interrupted fit.

    A checkpoint stores a hash of this key. Settings that equal the defaults of the first checkpoint
    format are left out, so that adding a new setting does not change the key of an old checkpoint.
    """
    settings = replace(config.fit, loss=describe(config.fit.loss))
    if is_custom(settings.optimizer):
        optimizer = describe(settings.optimizer, lr=settings.lr)
        settings = replace(settings, optimizer=optimizer, lr=None)
    settings = replace(settings, device="auto", verbose=True, features=None)
    changes = [
        _differences(settings, TextSettings(**_OLD_FIT_DEFAULTS)),
        _differences(config.fit.features or NgramSettings(), NgramSettings(**OLD_FORMAT_VALUES)),
    ]
    return json.dumps([changes, config.streamed, config.data.streaming], sort_keys=True)


def _differences(settings: object, defaults: object) -> list[tuple[str, Any]]:
    values = vars(settings).items()
    return sorted((name, value) for name, value in values if value != getattr(defaults, name))
