"""Test whether one classifier is significantly better than another on the same test rows.

    python -m textclf_torch.compare 'runs=[DIR,DIR]'
    ... 'runs=[DIR,other_system.csv]'    any file with label and predicted columns
    ... metric=macro_f1                  use a paired permutation test instead of McNemar's
    ... metric=recall label=spam         test one label's precision, recall or f1
    ... fail_if_worse=true               exit with status 3 if any is worse than the first
    ... hydra.run.dir=DIR                choose the folder for comparison.json and the report

Training runs have the same test rows if they use the same file, data.test_size and data.split_seed.
"""

from textclf_torch.cli import run_command


def main(arguments: list[str] | None = None) -> int:
    return run_command("compare", __doc__, arguments)


if __name__ == "__main__":
    raise SystemExit(main())
