"""Score a saved model on labelled texts, and write the scores and a report to a new folder.

    python -m textclf_torch.evaluate model=DIR data.test=new.csv
    ... data.text=body data.label=stars              name the text and label columns
    ... 'data.test=parts/*.csv' data.streaming=true  a test set larger than memory
    ... hydra.run.dir=DIR                            choose the output folder

Use texts that the model was not trained on, or the scores will be too high.
"""

from textclf_torch.cli import run_command


def main(arguments: list[str] | None = None) -> int:
    return run_command("evaluate", __doc__, arguments)


if __name__ == "__main__":
    raise SystemExit(main())
