import os
import re

import pytest

from textclf_torch.cli.messages import as_overrides, command_messages
from textclf_torch.runs.messages import respell_settings


@pytest.mark.parametrize(
    ("command", "python", "override"),
    [
        (
            "train",
            "Try `min_df=2`, or a smaller `C`.",
            "Try features.min_df=2, or a smaller penalty.C.",
        ),
        (
            "train",
            '`model="auto"` `lazy=True` `norm=None`',
            "model=auto optimizer.lazy=true features.norm=null",
        ),
        ("train", '`columns=["label", "text"]`', "data.columns=[label,text]"),
        (
            "train",
            '`label_separator="#"` `text=NAME` `label=`',
            "data.label_separator='#' data.text=NAME data.label=",
        ),
        ("train", '`class_weight={"spam": 5}`', "model.class_weight='{spam:5}'"),
        ("train", "`alpha=1` `seed=1` `metric`", "model.alpha=1 seed=1 model.metric"),
        ("compare", "`alpha=1` `bootstrap_seed=1` `metric`", "alpha=1 bootstrap.seed=1 metric"),
        ("explain", "`label`", "label"),
        ("predict", "`min_df` and `sample_weight`", "features.min_df and `sample_weight`"),
    ],
)
def test_python_arguments_become_the_commands_overrides(command, python, override):
    if os.name == "nt":  # Its shells take double quotes.
        override = re.sub(r"='([^'\"]+)'", r'="\1"', override)
    assert as_overrides(python, command) == override


def test_saved_messages_are_respelled_only_while_a_command_runs():
    with command_messages("train"):
        assert respell_settings("`min_df=2`") == "features.min_df=2"
    assert respell_settings("`min_df=2`") == "`min_df=2`"
