"""What an export returns, and the summary that the command prints."""

import shlex
from pathlib import Path
from typing import NamedTuple


class Agreement(NamedTuple):
    """How an int8 export compares with the float32 model.

    `same_labels` is the share of `n_texts` texts that got the same labels from both. `source` names
    the file of those texts, and is None if they were made up from the model's terms.
    """

    same_labels: float
    largest_difference: float
    n_texts: int
    source: str | None

    def summary(self) -> str:
        """Return the sentences that the command prints about the agreement."""
        texts = f"texts of {self.source}" if self.source else "made-up texts"
        advice = (
            " They are random strings of the model's terms, so real texts may agree more or less "
            "often. To measure that, give input=FILE."
        )
        return (
            f"As int8 it gives the float32 model's labels for {self.same_labels:.1%} of "
            f"{self.n_texts:,} {texts}, and a probability moves by up to "
            f"{self.largest_difference:.2g}.{'' if self.source else advice}"
        )


class Exported(NamedTuple):
    """The folder and its size, and how far its probabilities were from the model's in the check.

    The check comes before an encoder is quantized. `agreement` then gives the effect of that, and
    is None for an exact export.
    """

    folder: Path
    megabytes: float
    checked_texts: int
    largest_difference: float
    agreement: Agreement | None = None
    reads_columns: bool = False

    def summary(self) -> str:
        """Return the text that the command prints."""
        check = (
            f"{self.checked_texts} sample texts its probabilities are within "
            f"{self.largest_difference:.0e} of the model's."
        )
        if self.agreement:
            check = f"In float32, on {check}\n{self.agreement.summary()}"
        else:
            check = f"On {check}"
        script = shlex.quote(str(self.folder / "predict.py"))
        return (
            f"Wrote {self.folder} ({self.megabytes:.1f} MB). {check} To use it:\n"
            f"  python {script} < {'rows.jsonl' if self.reads_columns else 'texts.txt'}\n"
            "Its vocabulary holds words of the training texts. Training with features.min_df=2 or "
            "more drops the rare ones."
        )
