"""Test whether one system is really better than another on the same test rows.

    python -m textclf_torch.compare 'runs=[DIR,DIR]'
    ... 'runs=[DIR,other_system.csv]'    any file with label and predicted columns
    ... metric=macro_f1                  use a paired permutation test instead of McNemar's
    ... metric=recall label=spam         test one label's precision, recall or f1
    ... fail_if_worse=true               exit with 3 if a later system is worse than the first
    ... hydra.run.dir=DIR                choose the folder for comparison.json and the report

Runs on one file with the same data.test_size and data.split_seed have the same test rows.
"""

from textclf_torch.cli import run_command


def main(arguments: list[str] | None = None) -> int:
    return run_command("compare", __doc__, arguments)


if __name__ == "__main__":
    raise SystemExit(main())
