"""Estimate each class's share of a corpus, with intervals once a random sample is labelled.

    python -m textclf_torch.shares model=RUN input=texts.csv    a rough count, and sample.csv
    ... labelled=sample.csv                                     corrected shares, with intervals
    ... by=product                                              the shares for each product
    ... by=date period=month                                    the shares for each month
    ... by=product between=[phone,tablet]                       test one difference
    ... hydra.run.dir=DIR                                       choose the output folder

Counting a model's answers can be far off. Label sample.csv before you rely on a share.
"""

from textclf_torch.cli import run_command


def main(arguments: list[str] | None = None) -> int:
    return run_command("shares", __doc__, arguments)


if __name__ == "__main__":
    raise SystemExit(main())
