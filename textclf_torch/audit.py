"""Audit labelled rows for wrong labels, duplicates, leaks and confused classes, in one report.

    python -m textclf_torch.audit data.train=reviews.csv   every row, by 5 folds
    ... data.test=test.csv                                 look for leaks into this test set
    ... input=new.csv                                      also what to label next, and drift
    ... model=svm features.char_ngrams=[2,5] cv.folds=10   train's settings, as train takes them
    ... hydra.run.dir=DIR                                  choose the folder

Your files are only read.
"""

import sys

from textclf_torch.cli import run_command


def main(arguments: list[str] | None = None) -> int:
    return run_command("audit", __doc__, arguments)


if __name__ == "__main__":
    sys.exit(main())
