"""Audit labelled rows for wrong labels, duplicates, leaks and confused classes, in one report.

    python -m textclf_torch.audit data.train=reviews.csv   check every row, using 5 folds
    ... data.test=test.csv                                 find test rows that copy training rows
    ... input=new.csv                                      report drift; pick texts to label next
    python -m textclf_torch.audit input=new.csv            pick the first texts to label
    ... model=svm features.char_ngrams=[2,5] cv.folds=10   any setting of the train command
    ... hydra.run.dir=DIR                                  choose the output folder

The audit never changes your files.
"""

from textclf_torch.cli import run_command


def main(arguments: list[str] | None = None) -> int:
    return run_command("audit", __doc__, arguments)


if __name__ == "__main__":
    raise SystemExit(main())
