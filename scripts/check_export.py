"""Compare exports with their float32 models on the test rows of public data sets.

    python -m venv bare && bare/bin/pip install onnxruntime tokenizers
    python scripts/check_export.py DATA_FOLDER WORK_FOLDER bare/bin/python [CASE ...]

The exports run in the Python given as the third argument, which must not have PyTorch. Every model
is trained with `model="auto"`. A model with an encoder uses a random sample of the rows, and is
exported as int8 too. Trained models are kept in the work folder, and reused by later runs.

The exit status is 1 if a float32 export changes any label, or any probability by more than 1e-3.
"""

import argparse
import json
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from benchmark_accuracy import read

from textclf_torch import TextClassifier, load, runs
from textclf_torch.data import Corpus, ReadOptions, read_corpus
from textclf_torch.features.base import Inputs

_COLUMNS = {
    "numeric": ["Age", "Rating", "Positive Feedback Count"],
    "categorical": ["Division Name", "Department Name", "Class Name"],
}
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "banking77": ("banking77", {}),
    "goemotions": ("goemotions", {}),
    "chinese": ("hotel_reviews_zh", {}),
    "clothing_columns": ("clothing_reviews", _COLUMNS),
    "banking77_small": ("banking77", {"encoder": "small"}),
    "imdb_small": ("imdb", {"encoder": "small"}),
    "chinese_multilingual": ("hotel_reviews_zh", {"encoder": "multilingual"}),
}
# A review of this many characters is too long for the encoder to read in a single window.
_LONG = 2500
_TOLERANCE = 1e-3
_HAS_TORCH = "import importlib.util as u; raise SystemExit(u.find_spec('torch') is not None)"
_HEADER = (
    "| case | precision | test rows | same labels | largest difference | accuracy | export, MB |"
)


class Comparison(NamedTuple):
    n_rows: int
    n_same: int
    difference: float
    accuracy: float
    megabytes: float

    def __str__(self) -> str:
        counts = f"{self.n_rows:,} | {self.n_same:,}"
        return f"{counts} | {self.difference:.1e} | {self.accuracy:.3f} | {self.megabytes:.0f}"


def rows_of(case: str, arguments: argparse.Namespace) -> tuple[Corpus, ...]:
    """Return the training rows and the test rows."""
    name, settings = CASES[case]
    if name == "clothing_reviews":
        options = ReadOptions(text=["Title", "Review Text"], label="Recommended IND")
        other = {column: role for role, columns in _COLUMNS.items() for column in columns}
        files = (arguments.data / name / f"{part}.csv" for part in ("train", "test"))
        return tuple(read_corpus(file, options, training=False, other=other) for file in files)
    train, test = read(arguments.data, name)
    if name == "imdb":
        return tuple(sample(part, arguments.long_rows, _LONG) for part in (train, test))
    if "encoder" in settings:
        return sample(train, arguments.train_rows), sample(test, arguments.test_rows)
    return train, test


def sample(rows: Corpus, size: int, min_characters: int = 0) -> Corpus:
    eligible = [row for row, text in enumerate(rows.texts) if len(text) >= min_characters]
    return rows.take(sorted(np.random.default_rng(0).permutation(eligible)[:size].tolist()))


def compare(folder: Path, precision: str, test: Corpus, python: Path) -> Comparison:
    """Export the model in `folder`, run the export with `python`, and compare it on `test`."""
    model = load(folder / "model").model_
    if block := model.encoder_block:
        block.encoder.precision = "float32"
    expected = model.predict(Inputs(test.texts, columns=test.columns))
    exported = runs.export(folder / "model", folder / precision, precision=precision)
    table = {"text": test.texts, **test.columns}
    rows = (dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True))
    script = exported.folder / "predict.py"
    command = [str(python), "-I", str(script), "--jsonl", "--probabilities"]
    output = subprocess.check_output(command, input="\n".join(map(json.dumps, rows)).encode())
    answers = list(map(json.loads, output.splitlines()))
    labels = [answer["predicted"] for answer in answers]
    probabilities = np.array([list(answer["probabilities"].values()) for answer in answers])
    return Comparison(
        n_rows=len(test),
        n_same=count_equal(labels, expected.served),
        difference=np.abs(probabilities - expected.probabilities).max(),
        accuracy=count_equal(labels, test.labels) / len(test),
        megabytes=exported.megabytes,
    )


def count_equal(labels: list[Any], others: list[Any]) -> int:
    """Count the rows whose labels are equal in both lists. A row's labels may be in any order."""
    pairs = zip(labels, others, strict=True)
    return sum(set(a) == set(b) if isinstance(a, list) else a == b for a, b in pairs)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in "data", "work", "python":
        parser.add_argument(name, type=Path)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument(
        "--train-rows", type=int, default=1000, help="training rows for a model with an encoder"
    )
    parser.add_argument(
        "--test-rows", type=int, default=1000, help="test rows for a model with an encoder"
    )
    parser.add_argument(
        "--long-rows", type=int, default=200, help="long IMDB reviews to train on, and to test on"
    )
    arguments = parser.parse_intermixed_args()
    if unknown := [case for case in arguments.cases if case not in CASES]:
        parser.error(f"there is no case named {unknown[0]}. Choose from {', '.join(CASES)}.")
    python = arguments.python.absolute()
    if subprocess.call([python, "-I", "-c", _HAS_TORCH]):
        parser.error(f"{python} has PyTorch. Give a Python that has none.")
    warnings.filterwarnings("ignore", "The encoder read only")
    print(_HEADER, "| --- " * 7 + "|", sep="\n")
    failed = False
    for case in arguments.cases or CASES:
        _, settings = CASES[case]
        train, test = rows_of(case, arguments)
        folder = arguments.work / f"{case}_{len(train)}"
        if not (folder / "model").exists():
            classifier = TextClassifier(model="auto", **settings)
            classifier.fit({"text": train.texts, **train.columns}, train.labels)
            classifier.save(folder / "model")
        for precision in ("float32", "int8") if "encoder" in settings else ("float32",):
            result = compare(folder, precision, test, python)
            print(f"| {case} | {precision} | {result} |", flush=True)
            is_exact = result.n_same == result.n_rows and result.difference <= _TOLERANCE
            if precision == "float32" and not is_exact:
                failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
