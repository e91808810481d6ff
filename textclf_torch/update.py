"""Train a new run on an earlier run's rows, together with new and corrected labels.

    python -m textclf_torch.update model=RUN add=more.csv    add rows, and correct labels
    ... add=[to_label.csv,suspects.csv]                      files that we wrote, once edited
    ... input=texts.csv                                      also choose the next texts to label
    ... model.name=auto features.min_df=2                    change any setting of train
    ... reuse_choices=true                                   keep what model=auto chose
    ... hydra.run.dir=DIR                                    choose the output folder

The earlier run and your files are never changed, and test rows stay test rows.
"""

from textclf_torch.cli import run_command


def main(arguments: list[str] | None = None) -> int:
    return run_command("update", __doc__, arguments)


if __name__ == "__main__":
    raise SystemExit(main())
