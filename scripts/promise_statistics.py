"""Simulate whether scores, targets and intervals come true, for docs/methods/statistics.md.

    python scripts/promise_statistics.py DATA_FOLDER [PART ...]

Only `tags` reads a test set. The others draw their training rows and their fresh rows from the
training files. docs/methods/accuracy.md describes the data folder.
"""

import argparse
import sys
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from promises import holdouts, intervals, targets

PARTS = {
    "copies": holdouts.copies,
    "few_rows": holdouts.few_rows,
    "targets": targets.targets,
    "tags": targets.tags,
    "intervals": intervals.intervals,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="holds a folder for each set")
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"there is no part named {unknown[0]}. Choose from {', '.join(PARTS)}.")
    warnings.simplefilter("ignore")
    for name in arguments.parts or PARTS:
        for number, cells in enumerate(PARTS[name](arguments.data)):
            print(
                f"| {' | '.join(cells)} |" + f"\n{'| --- ' * len(cells)}|" * (not number),
                flush=True,
            )
        print()


if __name__ == "__main__":
    main()
